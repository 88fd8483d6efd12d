"""Converts between texts and token ids, with the tokenizer of any supported backbone."""

import re
from array import array

from transformers import BertTokenizer, PreTrainedTokenizerBase

from .review_cleaning import remove_part_labels
from .review_collation import TOKEN_DTYPE
from .reviews import UserInputError

# No token is longer in practice, so a text is truncated to this many characters per token before it is tokenised.
MAX_CHARACTERS_PER_TOKEN = 32
MAX_CHARACTER_BYTES = 4
# CJK punctuation, kana, ideographs and full-width forms, with the quotes, dash and ellipsis of Chinese text.
UNSPACED_CHARACTER = (
    "[\u2014\u2018-\u201d\u2026\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0002ffff]"
)
# WordPiece decodes with a space around each such character, and around each punctuation mark.
_INSERTED_SPACE = re.compile(
    rf"(?<={UNSPACED_CHARACTER}) | (?={UNSPACED_CHARACTER})|"
    r" (?=[.,!?:;%)'/-])|(?<=[('/-]) |(?<=\d[.,:]) (?=\d)|(?<=\d [.,:]) (?=\d)"
)


def adapt_tokenizer(tokenizer: PreTrainedTokenizerBase) -> None:
    """Makes `bos_token` and `eos_token` the tokens between which `tokenizer` puts a text, as they are for BART.

    These are [CLS] and [SEP] for a `BertTokenizer`, and the language code and </s> for mBART-50.
    """
    # Without its vocabulary file, transformers builds a tokenizer that has only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserInputError(f"{tokenizer.name_or_path} lacks tokenizer.json, the tokenizer's vocabulary.")
    boundary_tokens = list(tokenizer.convert_ids_to_tokens(tokenizer("")["input_ids"]))
    end_token = tokenizer.eos_token or tokenizer.sep_token
    if len(boundary_tokens) == 2 and boundary_tokens[1] == end_token:
        tokenizer.bos_token, tokenizer.eos_token = boundary_tokens
    elif tokenizer.bos_token is None or end_token is None or hasattr(tokenizer, "src_lang"):
        raise UserInputError(
            f"The {type(tokenizer).__name__} of {tokenizer.name_or_path} does not put a text between a start token and "
            "an end token. Those of BART, BERT, BARThez and mBART-50 do."
        )
    # A `BertTokenizer` would add `token_type_ids`, also after it is saved and loaded.
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]


def tokenize_texts(tokenizer: PreTrainedTokenizerBase, texts: list[str], max_length: int) -> list[bytes]:
    """Tokenises each of `texts` to at most `max_length` ids, including its start and end tokens.

    A "<pad>" or "</s>" that a customer typed never becomes that token.
    """
    if not texts:
        return []
    max_length = min(max_length, tokenizer.model_max_length)
    encoded = tokenizer(
        [text[: max_length * MAX_CHARACTERS_PER_TOKEN] for text in texts],
        add_special_tokens=False,
        split_special_tokens=True,
        return_attention_mask=False,
        verbose=False,
    )
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    reserved_ids = {bos, eos, tokenizer.pad_token_id}
    rows = []
    for text, token_ids in zip(texts, encoded["input_ids"], strict=True):
        if not reserved_ids.isdisjoint(token_ids):  # a SentencePiece vocabulary has them as ordinary pieces
            token_ids = [token_id for token_id in token_ids if token_id not in reserved_ids]
        count = max_length - 2
        if len(token_ids) > count and not text.isascii():  # the last token may hold only part of a character
            while count > 1 and tokenizer.decode(token_ids[:count][-MAX_CHARACTER_BYTES:])[-1:] == "\ufffd":
                count -= 1
        rows.append(array(TOKEN_DTYPE.char, [bos, *token_ids[:count], eos]).tobytes())
    return rows


def decode_texts(tokenizer: PreTrainedTokenizerBase, token_ids: list[list[int]]) -> list[str]:
    """Decodes each row of `token_ids`, without its padding and its start and end tokens. An unknown token stays."""
    omitted_ids = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    texts = tokenizer.batch_decode([[item for item in row if item not in omitted_ids] for row in token_ids])
    if isinstance(tokenizer, BertTokenizer):
        texts = [_INSERTED_SPACE.sub("", text) for text in texts]
    return texts


def decode_summaries(tokenizer: PreTrainedTokenizerBase, token_ids: list[list[int]]) -> list[str]:
    """Decodes the generated `token_ids` of each summary."""
    unknown_id = tokenizer.unk_token_id
    texts = decode_texts(tokenizer, [[item for item in row if item != unknown_id] for row in token_ids])
    # `max_length` can end a summary inside a character.
    return [remove_part_labels(text.rstrip("\ufffd").strip()) for text in texts]
