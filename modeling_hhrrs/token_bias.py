"""The bias by which the search prefers the review's own words, so that fewer of its results invent something."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .scoring_inputs import ReviewContext

# In units of log probability: for a token that neither the review nor the customer's style supports.
_NOVEL_TOKEN_BIAS = -1.0
# Times the copy probability: for the tokens of each of the review's `_BIASED_WORD_COUNT` most probable words.
_COPY_BIAS = 1.5
_BIASED_WORD_COUNT = 16
_PUNCTUATION = (",", ".", "!")


def compute_token_bias(
    tokenizer: PreTrainedTokenizerBase, reviews: Sequence[ReviewContext], vocab_size: int, device: torch.device
) -> Tensor:
    """Computes what the search adds to each token's log probability, for each of `reviews`: (batch, vocabulary)."""
    top_words = [Counter(review.copy_probabilities).most_common(_BIASED_WORD_COUNT) for review in reviews]
    # A word's tokens differ at the start of a summary, inside it, and in title case.
    texts = {word: f"{word.capitalize()} {word} {word.capitalize()}" for words in top_words for word, _ in words}
    texts |= {mark: mark for mark in _PUNCTUATION}
    encoding = tokenizer(
        list(texts.values()), add_special_tokens=False, split_special_tokens=True, return_attention_mask=False
    )
    ids_by_word = dict(zip(texts, encoding["input_ids"], strict=True))
    neutral_ids = [tokenizer.bos_token_id, tokenizer.eos_token_id]
    neutral_ids += [token_id for mark in _PUNCTUATION for token_id in ids_by_word[mark]]

    indices: list[int] = []
    values: list[float] = []
    for row, (review, words) in enumerate(zip(reviews, top_words, strict=True)):
        habit_ids = [token_id for token_id, count in Counter(review.earlier_summary_ids).items() if count > 1]
        biases = dict.fromkeys([*neutral_ids, *review.token_ids, *habit_ids], 0.0)
        for word, probability in reversed(words):
            biases |= dict.fromkeys(ids_by_word[word], _COPY_BIAS * probability)
        indices += [row * vocab_size + token_id for token_id in biases]
        values += biases.values()
    token_bias = torch.full((len(reviews), vocab_size), _NOVEL_TOKEN_BIAS, device=device)
    return token_bias.put_(torch.tensor(indices).to(device), torch.tensor(values).to(device))
