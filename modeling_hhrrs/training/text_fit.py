"""How well a backbone's tokenizer fits the training texts, and the length limits and card language that follow."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import yaml
from huggingface_hub import ModelCard
from transformers import PreTrainedTokenizerBase

from ..checkpoint import create_generation_config
from ..checkpoint_files import CARD_NAME
from ..checkpoint_source import CheckpointSource
from ..data.tables import sample_evenly
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..review_tokens import UNSPACED_CHARACTER
from ..runtime.loading import get_processor

_SAMPLE_SIZE = 2000
_MAX_CHARACTER_COUNT = 2000  # of a text in the sample
_MAX_SUMMARY_LENGTH = 128
_MAX_TRUNCATED_FRACTION = 0.01
# bart-base has about 1.2 tokens for a word of English, and 2 or more for one of Portuguese or German.
_MAX_TOKENS_PER_WORD = 1.75
_MAX_WORD_LENGTH = 15  # on average; beyond it the script has no spaces
_MAX_FRAGMENT_FRACTION = 0.2  # of the tokens, which are part of a character or unknown


def fit_length_limits(
    model: HHRRSForConditionalGeneration, reviews: pa.Table, fixed_names: Collection[str], fits_tokenizer: bool
) -> dict[str, int]:
    """Raises each of the processor's limits that would truncate over 1% of `reviews`, and returns the new ones.

    Args:
        fixed_names: The settings that the user has set.
        fits_tokenizer: The result of `check_tokenizer_fit`. If true, a long review is truncated as usual.
    """
    processor, limits = get_processor(model), {}
    max_positions = min(processor.tokenizer.model_max_length, model.config.max_position_embeddings)
    ceilings = {"summary": min(_MAX_SUMMARY_LENGTH, max_positions - 1)}
    if not fits_tokenizer:
        ceilings["text"] = max_positions * 3 // 4  # the customer's earlier summaries follow the review
    for column, ceiling in ceilings.items():
        name = "max_summary_length" if column == "summary" else "max_review_length"
        token_ids = _tokenize(processor.tokenizer, _sample_texts(reviews, column))
        lengths = np.array([len(ids) + 2 for ids in token_ids])  # with <s> and </s>
        is_truncated = lengths > getattr(processor, name)
        if name not in fixed_names and is_truncated.sum() > _MAX_TRUNCATED_FRACTION * len(lengths):
            limits[name] = min(2 ** int(lengths.max()).bit_length(), ceiling)  # new texts can exceed the sample's
    limits = {name: limit for name, limit in limits.items() if limit > getattr(processor, name)}
    vars(processor).update(limits)
    if "max_summary_length" in limits:
        model.generation_config = create_generation_config(model.config, processor.max_summary_length)
    return limits


def check_tokenizer_fit(tokenizer: PreTrainedTokenizerBase, reviews: pa.Table) -> bool:
    """Checks whether `tokenizer` keeps most characters and most words of `reviews` in one piece."""
    texts = _sample_texts(reviews, "text")
    token_ids, counts = np.unique([index for ids in _tokenize(tokenizer, texts) for index in ids], return_counts=True)
    pieces = tokenizer.batch_decode(token_ids[:, None].tolist())
    is_fragment = np.array(["\ufffd" in piece or piece == tokenizer.unk_token for piece in pieces], dtype=bool)
    word_count = sum(len(re.sub(UNSPACED_CHARACTER, " x ", text).split()) for text in texts)  # each counts as a word
    has_spaces = sum(map(len, texts)) <= _MAX_WORD_LENGTH * word_count
    splits_words = has_spaces and counts.sum() > _MAX_TOKENS_PER_WORD * word_count
    return not splits_words and counts[is_fragment].sum() <= _MAX_FRAGMENT_FRACTION * counts.sum()


def read_card_languages(name: str) -> list[str] | None:
    """Returns the languages in the card of the checkpoint `name`, or None if it has no readable card or names none."""
    try:
        path = CheckpointSource(name).find_file(CARD_NAME)
        language = ModelCard.load(path, ignore_metadata_errors=True).data.get("language") if path else None
    except (OSError, ValueError, yaml.YAMLError):
        return None
    return [language] if isinstance(language, str) else language


def _sample_texts(reviews: pa.Table, column: str) -> list[str]:
    values = reviews.select([column]).drop_null()
    return [text[:_MAX_CHARACTER_COUNT] for text in sample_evenly(values, _SAMPLE_SIZE)[column].to_pylist()]


def _tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    if not texts:
        return []
    return list(tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"])
