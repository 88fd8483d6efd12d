"""Converts reviews to the model's input tensors.

Token ids are held as bytes of `TOKEN_DTYPE`: these are compact, and a whole batch is concatenated in one call.
"""

import copy
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from .history_selection import get_timestamp, select_history
from .review_cleaning import clean_rating, clean_review, remove_part_labels
from .review_collation import (
    TOKEN_DTYPE,
    TOKEN_SIZE,
    Example,
    HistoryEntry,
    collate_graphs,
    collate_labels,
    collate_long_histories,
    collate_reviews,
    take_last,
)
from .reviews import ENTITY_TYPES, HISTORY_FIELDS, Review, UserInputError, compute_id_digest

RawReview = Mapping[str, object] | str
# No token is longer in practice, so a text is truncated to this many characters per token before it is tokenised.
_CHARACTERS_PER_TOKEN = 32
# <s>, one token and </s>.
_MIN_TEXT_LENGTH = 3
_MAX_CHARACTER_BYTES = 4


def split_columns(reviews: Mapping[str, object]) -> list[Mapping[str, object]]:
    """The rows of a columnar batch, as `Dataset.map(batched=True)` passes it. A single review gives a list of one."""
    texts = reviews.get("text")
    if not _is_column(texts):
        return [reviews]
    columns = {}
    for name, values in reviews.items():
        if not _is_column(values):
            raise UserInputError(f"In a columnar batch, {name} must be a list like text, got {type(values).__name__}.")
        if len(values) != len(texts):
            raise UserInputError(f"In a columnar batch, {name} has {len(values)} values, but text has {len(texts)}.")
        columns[name] = values
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_column(value: object) -> TypeGuard[Collection[object]]:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)


def _cache_entry(review: object, entry: HistoryEntry) -> None:
    """Stores `entry` in a table's review. An inline review is a plain dict, and has no cache."""
    if hasattr(review, "token_ids"):
        review.token_ids = entry


class HistorySource(Protocol):
    """What can be attached as `processor.history`, such as `modeling_hhrrs.ReviewTable`."""

    def attach_histories(self, review: Review, size: int, allow_later: bool) -> Review:
        """`review`, with up to `size` clean reviews, oldest first, for each history that it lacks."""


class HHRRSProcessor(ProcessorMixin):
    """Cleans reviews, selects their histories, and collates them into a batch. It is also the Trainer's data collator.

    >>> earlier = {"text": "Dead in a week.", "summary": "Rubbish", "rating": 1}
    >>> batch = processor([{"text": "Stays in tune.", "customer_id": "ann", "customer_history": [earlier]}])
    >>> processor.decode(batch["input_ids"][0])
    '<s>Stays in tune.</s> 1<s>Rubbish</s>'

    Args:
        rating_scale: The highest rating.
        history_size: The number of reviews in each graph.
        long_history_size: The number of reviews in each history whose summaries' words and ratings are counted.
        customer_summaries: The number of the customer's latest reviews whose summaries are appended to the input.
        summaries_in_nodes: Whether a node's text begins with its review's summary.
        allow_later_reviews: Lets a history hold reviews written after the one being summarised.
        max_review_length: The number of tokens to which a review is truncated.
        max_history_length: The number of tokens to which a node's text is truncated.
        max_summary_length: The number of tokens to which a summary is truncated.
        separate_summaries: Whether a batch has `node_summary_ids`, which a model with `memory_network` needs.
    """

    tokenizer: PreTrainedTokenizerBase

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        rating_scale: int = 5,
        history_size: int = 3,
        long_history_size: int = 16,
        customer_summaries: int = 3,
        summaries_in_nodes: bool = True,
        allow_later_reviews: bool = False,
        max_review_length: int = 400,
        max_history_length: int = 20,
        max_summary_length: int = 32,
        separate_summaries: bool = False,
    ) -> None:
        for name, value, minimum in (
            ("history_size", history_size, 0),
            ("long_history_size", long_history_size, 0),
            ("customer_summaries", customer_summaries, 0),
            ("max_review_length", max_review_length, _MIN_TEXT_LENGTH),
            ("max_history_length", max_history_length, _MIN_TEXT_LENGTH),
            ("max_summary_length", max_summary_length, _MIN_TEXT_LENGTH),
        ):
            if value < minimum:
                raise UserInputError(f"{name} must be at least {minimum}, got {value}.")
        super().__init__(tokenizer)
        # Without its vocabulary file, transformers builds a tokenizer that has only the special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise UserInputError(f"{tokenizer.name_or_path} lacks tokenizer.json, the tokenizer's vocabulary.")
        self.rating_scale = rating_scale
        self.history_size = history_size
        self.long_history_size = long_history_size
        self.customer_summaries = customer_summaries
        self.summaries_in_nodes = summaries_in_nodes
        self.allow_later_reviews = allow_later_reviews
        self.max_review_length = max_review_length
        self.max_history_length = max_history_length
        self.max_summary_length = max_summary_length
        self.separate_summaries = separate_summaries
        self.history: HistorySource | None = None

    @property
    def model_input_names(self) -> list[str]:
        return [
            "input_ids",
            "attention_mask",
            "review_mask",
            "history_input_ids",
            "history_ratings",
            "history_order",
            "history_summary_ids",
            "history_rating_counts",
            "id_digests",
            *(["node_summary_ids"] if self.separate_summaries else []),
        ]

    @property
    def max_history_size(self) -> int:
        """The most reviews that any one history needs."""
        return max(self.history_size, self.long_history_size, self.customer_summaries)

    def __call__(self, reviews: Iterable[RawReview] | RawReview, return_tensors: str = "pt") -> BatchFeature:
        """A batch for the model. If any review has a `summary` or `rating` field, it holds the labels too.

        Args:
            reviews: A review (a text or a mapping), an iterable of reviews, or a mapping of fields to lists.
        """
        if return_tensors != "pt":
            raise UserInputError(f"return_tensors must be 'pt', got {return_tensors!r}.")
        raw_reviews: Sequence[RawReview]
        if isinstance(reviews, Mapping):
            raw_reviews = split_columns(reviews)
        else:
            raw_reviews = [reviews] if isinstance(reviews, str) else list(reviews)
        field_names = {name for review in raw_reviews if isinstance(review, Mapping) for name in review}
        labelled = not field_names.isdisjoint(("summary", "rating"))
        batch = self.collate(self.tokenize_reviews([self.prepare(review) for review in raw_reviews]), labelled)
        lacks_histories = self.history is None and field_names.isdisjoint(HISTORY_FIELDS)
        # The model predicts for such a batch, but refuses to train on it.
        if labelled and lacks_histories and batch["id_digests"].any():
            batch["missing_history"] = torch.ones(len(raw_reviews), dtype=torch.long)
        return batch

    def prepare(self, review: RawReview) -> Review:
        """The clean review with the histories that the model will read: its inline ones, or else from `history`."""
        return self.select_histories(clean_review(review, self.rating_scale), self.history)

    def select_histories(self, review: Review, source: HistorySource | None) -> Review:
        """A clean review with each history selected from its inline one or, where it has none, from `source`."""
        selected: Review = {**review}
        for entity_type, name in zip(ENTITY_TYPES, HISTORY_FIELDS, strict=True):
            if review.get(name) is not None or source is None:
                selected[name] = select_history(review, entity_type, self.max_history_size, self.allow_later_reviews)
        if source is None:
            return selected
        return source.attach_histories(selected, self.max_history_size, self.allow_later_reviews)

    def get_graph_reviews(self, review: Review) -> list[list[Review]]:
        """The reviews that are the nodes of a prepared review's two graphs."""
        return [take_last(review[name], self.history_size) for name in HISTORY_FIELDS]

    def tokenize_reviews(self, reviews: Sequence[Review]) -> list[Example]:
        """Tokenises prepared reviews. An earlier review from a table is tokenised only the first time it is read."""
        histories = self._tokenize_histories([review[name] for review in reviews for name in HISTORY_FIELDS])
        texts = self._tokenize([review["text"] for review in reviews], self.max_review_length)
        summaries = self._tokenize_summaries(reviews)
        # Without <s> and </s>. An unrated review has no such tokens.
        ratings = self._tokenize([f" {rating + 1}" for rating in range(self.rating_scale)], self.max_summary_length)
        rating_ids = [b"", *(token_ids[TOKEN_SIZE:-TOKEN_SIZE] for token_ids in ratings)]
        max_size = self.tokenizer.model_max_length * TOKEN_SIZE
        examples = []
        for index, (review, text_ids, label_ids) in enumerate(zip(reviews, texts, summaries, strict=True)):
            customer_history, product_history = histories[2 * index : 2 * index + 2]
            # After the review come the customer's earlier ratings and summaries, newest first, up to `max_size`.
            entries = reversed(take_last(customer_history, self.customer_summaries))
            earlier_ids = [rating_ids[entry.rating] + entry.summary_ids for entry in entries if entry.summary_ids]
            example = Example(
                input_ids=b"".join([text_ids, *earlier_ids])[:max_size],
                review_length=len(text_ids) // TOKEN_SIZE,
                label_ids=label_ids,
                rating=clean_rating(review["rating"], self.rating_scale) or 0,
                id_digests=(compute_id_digest(review["customer_id"]), compute_id_digest(review["product_id"])),
                histories=(customer_history, product_history),
            )
            examples.append(example)
        return examples

    def collate(self, examples: Sequence[Example], labelled: bool = False) -> BatchFeature:
        """A batch of the results of `tokenize_reviews`."""
        if not examples:
            raise UserInputError("There are no reviews to process.")
        pad_token_id = self.tokenizer.pad_token_id
        batch = collate_reviews(examples, pad_token_id)
        batch |= collate_graphs(examples, self.history_size, pad_token_id, self.separate_summaries)
        batch |= collate_long_histories(examples, self.long_history_size, self.rating_scale, pad_token_id)
        if labelled:
            batch |= collate_labels(examples)
        return BatchFeature(batch)

    def _tokenize_histories(self, histories: list[list[Review]]) -> list[list[HistoryEntry]]:
        cache_key = (
            self.tokenizer,
            self.tokenizer.model_max_length,
            self.rating_scale,
            self.max_summary_length,
            self.max_history_length,
            self.summaries_in_nodes,
        )
        # By identity, since a table gives the same object for a review in each history that holds it.
        reviews = {id(review): review for history in histories for review in history}
        entries: dict[int, HistoryEntry] = {}
        for key, review in reviews.items():
            if (entry := getattr(review, "token_ids", None)) is not None and entry.cache_key == cache_key:
                entries[key] = entry
        new_reviews = [review for key, review in reviews.items() if key not in entries]
        for review, summary_ids in zip(new_reviews, self._tokenize_summaries(new_reviews), strict=True):
            rating = clean_rating(review["rating"], self.rating_scale) or 0
            entries[id(review)] = HistoryEntry(cache_key, summary_ids, rating, get_timestamp(review["time"]))
            _cache_entry(review, entries[id(review)])

        node_keys = {id(review) for history in histories for review in take_last(history, self.history_size)}
        new_keys = [key for key in node_keys if entries[key].node_ids is None]
        texts = [self._get_node_text(reviews[key]) for key in new_keys]
        for key, node_ids in zip(new_keys, self._tokenize(texts, self.max_history_length), strict=True):
            entries[key].node_ids = node_ids
        return [[entries[id(review)] for review in history] for history in histories]

    def _get_node_text(self, review: Review) -> str:
        summary = review["summary"] if self.summaries_in_nodes else None
        text = f"{summary} | {review['text']}" if summary else review["text"]
        # No token spans two words, so further words would be tokenised only to be truncated.
        return " ".join(text.split(" ", self.max_history_length)[: self.max_history_length])

    def _tokenize_summaries(self, reviews: Sequence[Review]) -> list[bytes]:
        """Each review's summary, or no token where it has none."""
        summaries = [review["summary"] for review in reviews]
        distinct = list(set(filter(None, summaries)))
        token_ids = dict(zip(distinct, self._tokenize(distinct, self.max_summary_length), strict=True))
        return [token_ids[summary] if summary else b"" for summary in summaries]

    def _tokenize(self, texts: list[str], length: int) -> list[bytes]:
        """Each text between <s> and </s>. A "<pad>" or "</s>" that a customer typed stays text."""
        if not texts:
            return []
        length = min(length, self.tokenizer.model_max_length)
        encoded = self.tokenizer(
            [text[: length * _CHARACTERS_PER_TOKEN] for text in texts],
            add_special_tokens=False,
            split_special_tokens=True,
            return_attention_mask=False,
            verbose=False,
        )
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        rows = (self._truncate(ids, length - 2, text) for ids, text in zip(encoded["input_ids"], texts, strict=True))
        return [array(TOKEN_DTYPE.char, [bos, *ids, eos]).tobytes() for ids in rows]

    def _truncate(self, token_ids: list[int], count: int, text: str) -> list[int]:
        """At most `count` of the tokens of `text`, which do not end inside a character of several bytes."""
        if len(token_ids) > count and not text.isascii():
            while count > 1 and "\ufffd" in self.tokenizer.decode(token_ids[:count][-_MAX_CHARACTER_BYTES:])[-1:]:
                count -= 1
        return token_ids[:count]

    def decode_summaries(self, tokens: Tensor | np.ndarray) -> list[str]:
        """The text of generated summaries (summaries, tokens)."""
        texts = self.tokenizer.batch_decode(tokens.tolist(), skip_special_tokens=True)
        # `max_length` can end a summary inside a character.
        return [remove_part_labels(text.rstrip("\ufffd").strip()) for text in texts]

    def to_dict(self) -> dict[str, object]:
        # The base class deep-copies every attribute, which would include an attached table of reviews.
        without_history = copy.copy(self)
        without_history.history = None
        return ProcessorMixin.to_dict(without_history)

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **kwargs: Any) -> str:
        """As in transformers, but a new repository is private unless `private=False`."""
        return super().push_to_hub(repo_id, private=private is not False, **kwargs)


HHRRSProcessor.register_for_auto_class()
