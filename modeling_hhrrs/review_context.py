"""Converts the encoder's output to the text and the Python values that the scorer reads."""

from collections.abc import Sequence
from itertools import groupby

from torch import Tensor

from .encoder_output import HHRRSEncoderOutput
from .processing_hhrrs import HHRRSProcessor
from .quotes import WORD
from .rating_prompt import get_rating_distribution
from .review_tokens import MAX_CHARACTER_BYTES, decode_summaries, decode_texts
from .scoring_inputs import ReviewContext, split_words


def create_review_contexts(
    processor: HHRRSProcessor, encoded: HHRRSEncoderOutput, rating_labels: Tensor | None, has_customer_history: bool
) -> list[ReviewContext]:
    """Creates the context of each review in `encoded`.

    Args:
        rating_labels: (batch,) under `use_rating`: each review's rating minus 1, or -100.
        has_customer_history: Whether the first of `encoded.summaries` is the customer's.
    """
    tokenizer, review_count = processor.tokenizer, len(encoded.memory_mask)
    pad_token_id = tokenizer.pad_token_id  # the property is slow

    def list_rows(tensor: Tensor | None) -> list:
        return [None] * review_count if tensor is None else tensor.tolist()

    def remove_padding(token_ids: list[int] | None) -> list[int]:
        return [token_id for token_id in token_ids or () if token_id != pad_token_id]

    review_ids = [remove_padding(row) for row in list_rows(encoded.review_ids)]
    summaries = encoded.summaries[:, 0] if has_customer_history and encoded.summaries is not None else None
    summary_ids = [remove_padding(row) for row in list_rows(summaries)]
    logits = encoded.rating_logits
    ratings = list_rows(None if logits is None else get_rating_distribution(logits, rating_labels))
    predictions = list_rows(None if logits is None else get_rating_distribution(logits, None))
    copy_probabilities = list_rows(None if encoded.copy_logits is None else encoded.copy_logits.float().sigmoid())

    texts = decode_texts(tokenizer, review_ids)
    token_spans = tokenizer(texts, split_special_tokens=True, return_offsets_mapping=True, verbose=False)[
        "offset_mapping"
    ]
    max_length = min(processor.max_review_length, tokenizer.model_max_length)
    return [
        ReviewContext(
            text=texts[row],
            # The processor also drops the last tokens that hold only part of a character.
            is_truncated=len(review_ids[row]) >= max_length - (0 if texts[row].isascii() else MAX_CHARACTER_BYTES - 1),
            copy_probabilities=_pool_copy_probabilities(texts[row], token_spans[row], copy_probabilities[row]),
            rating_probabilities=ratings[row],
            predicted_probabilities=predictions[row],
            earlier_summaries=_decode_earlier_summaries(processor, summary_ids[row]),
            token_ids=review_ids[row],
            earlier_summary_ids=summary_ids[row],
        )
        for row in range(review_count)
    ]


def _pool_copy_probabilities(
    text: str, token_spans: Sequence[tuple[int, int]], probabilities: Sequence[float] | None
) -> dict[str, float]:
    """Gives each word of `text` the highest of the `probabilities` of the tokens that start it."""
    if probabilities is None:  # without a copy head, only a token's position is known
        probabilities = [0.05 + 1 / (5 + index) for index in range(len(token_spans))]
    by_position = {
        position: probability
        for (start, end), probability in zip(token_spans, probabilities, strict=False)
        for position in range(start, end)
    }
    by_word: dict[str, float] = {}
    for match, word in zip(WORD.finditer(text), split_words(text), strict=True):
        by_word[word] = max(by_word.get(word, 0.0), by_position.get(match.start(), 0.0))
    return by_word


def _decode_earlier_summaries(processor: HHRRSProcessor, token_ids: list[int]) -> list[str]:
    boundary_ids = {processor.tokenizer.bos_token_id, processor.tokenizer.eos_token_id}
    summaries = [list(run) for is_boundary, run in groupby(token_ids, boundary_ids.__contains__) if not is_boundary]
    return decode_summaries(processor.tokenizer, summaries) if summaries else []
