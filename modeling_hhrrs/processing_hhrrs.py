"""Converts reviews to the model's input tensors."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeGuard, cast

import numpy as np
from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from .history_selection import HistorySelector, RecentSelector, select_reviews
from .history_timelines import HistorySource, IndexedReview, ReviewIndex, find_inline_history, get_timestamp
from .review_cleaning import clean_rating, clean_review
from .review_collation import (
    TOKEN_SIZE,
    Example,
    HistoryEntry,
    collate_copy_mask,
    collate_graphs,
    collate_labels,
    collate_long_histories,
    collate_processed_rows,
    collate_reviews,
)
from .review_tokens import adapt_tokenizer, decode_summaries, tokenize_texts
from .reviews import HISTORY_FIELD, HISTORY_FIELDS, ID_FIELD, Review, UserInputError, compute_id_digest

RawReview = Mapping[str, object] | str
# <s>, one token and </s>.
_MIN_TEXT_LENGTH = 3
_TRAINING_INPUTS = ("labels", "rating_labels", "copy_mask", "missing_history")


def convert_to_rows(reviews: Iterable[RawReview] | RawReview) -> Iterable[RawReview]:
    """Converts a review, or a mapping of fields to lists as `Dataset.map(batched=True)` passes it, to a list."""
    if type(reviews).__name__ == "DataFrame":  # iterating one would give its column names
        raise UserInputError("The reviews are a DataFrame: pass its rows, as in frame.to_dict('records').")
    if not isinstance(reviews, Mapping):
        return [reviews] if isinstance(reviews, str) else reviews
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
        selector_name: The class name of the model's own history selector, if it has one. `attach_selector` sets it.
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
        selector_name: str | None = None,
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
        adapt_tokenizer(tokenizer)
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
        self.selector_name = selector_name
        self._selector: HistorySelector | None = None if selector_name else RecentSelector()
        self._history: HistorySource | None = None

    @property
    def history(self) -> HistorySource | None:
        """Where a review without inline histories gets them. It can be set to a list or a `Dataset` of reviews."""
        return self._history

    @history.setter
    def history(self, reviews: HistorySource | Iterable[RawReview] | None) -> None:
        if isinstance(reviews, str | PathLike):
            raise UserInputError(
                f"history must be a list, a Dataset or a ReviewTable, got the path {reviews!r}. "
                "modeling_hhrrs.ReviewTable(path) reads a file."
            )
        if reviews is not None and not isinstance(reviews, HistorySource):
            reviews = ReviewIndex(convert_to_rows(reviews))
        self._history = reviews

    @property
    def selector(self) -> HistorySelector:
        if self._selector is None:
            raise UserInputError(
                f"This checkpoint chooses its histories with {self.selector_name}, which its model creates. "
                "Use model.processor, or the pipeline."
            )
        return self._selector

    def attach_selector(self, selector: HistorySelector) -> None:
        """Chooses the histories with a model's `selector`, unless that is the default one."""
        # By name, since a checkpoint's remote code has its own copy of the class.
        if not f"{type(selector).__module__}.{type(selector).__name__}".endswith(".history_selection.RecentSelector"):
            self._selector, self.selector_name = selector, type(selector).__name__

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
        """The most reviews that the model reads of one history."""
        return max(self.history_size, self.long_history_size, self.customer_summaries)

    def __call__(self, reviews: Iterable[RawReview] | RawReview, return_tensors: str = "pt") -> BatchFeature:
        """Creates a batch for the model. If any review has a `summary` or `rating` field, it holds the labels too.

        Args:
            reviews: A review (a text or a mapping), an iterable of reviews, or a mapping of fields to lists. Rows that
                `Dataset.map(processor)` has made are only collated.
        """
        if return_tensors != "pt":
            raise UserInputError(f"return_tensors must be 'pt', got {return_tensors!r}.")
        rows = list(convert_to_rows(reviews))
        field_names = {name for row in rows if isinstance(row, Mapping) for name in row}
        if "review_mask" in field_names:
            names = [*self.model_input_names, *field_names.intersection(_TRAINING_INPUTS)]
            processed_rows = cast(list[Mapping[str, object]], rows)
            return BatchFeature(collate_processed_rows(processed_rows, names, self.tokenizer.pad_token_id))
        labelled = not field_names.isdisjoint(("summary", "rating"))
        batch = self.collate(self.tokenize_reviews([self.prepare(row) for row in rows]), labelled)
        lacks_histories = self.history is None and field_names.isdisjoint(HISTORY_FIELDS)
        # The model predicts for a review with ids and no histories, but refuses to train on it.
        if labelled and lacks_histories and not field_names.isdisjoint(ID_FIELD.values()):
            batch["missing_history"] = batch["id_digests"].any(-1).long()
        return batch

    def prepare(self, review: RawReview) -> Review:
        """Cleans `review`, and gives it the histories that the model will read: inline ones, or else from `history`."""
        return self.select_histories(clean_review(review, self.rating_scale), self.history)

    def select_histories(self, review: Review, source: HistorySource | None) -> Review:
        """Selects each history of a clean `review` from its inline one or, where it has none, from `source`."""
        size, allow_later = self.max_history_size, self.allow_later_reviews
        candidate_count = max(size, self.selector.candidate_count)
        selected: Review = {**review}
        for entity_type, name in HISTORY_FIELD.items():
            if review.get(name) is not None or source is None:
                selected[name] = find_inline_history(review, entity_type, candidate_count, allow_later)
        if source is not None:
            selected = source.attach_histories(selected, candidate_count, allow_later)
        if candidate_count > size:
            selected["customer_history"], selected["product_history"] = self._select_from_histories(selected, size)
        return selected

    def get_graph_reviews(self, review: Review) -> list[list[Review]]:
        """Returns the nodes of the two graphs of a prepared `review`."""
        return self._select_from_histories(review, self.history_size)

    def _select_from_histories(self, review: Review, size: int) -> list[list[Review]]:
        return [select_reviews(self.selector, review, review[name], size) for name in HISTORY_FIELDS]

    def tokenize_reviews(self, reviews: Sequence[Review]) -> list[Example]:
        """Tokenises prepared `reviews`. An earlier review in `history` is tokenised only the first time it is read."""
        graph_pairs = [self.get_graph_reviews(review) for review in reviews]
        entries = self._tokenize_earlier_reviews(
            [earlier for review in reviews for name in HISTORY_FIELDS for earlier in review[name]],
            nodes=[node for graphs in graph_pairs for graph in graphs for node in graph],
        )

        def get_entries(history: list[Review]) -> list[HistoryEntry]:
            return [entries[id(earlier)] for earlier in history]

        texts = tokenize_texts(self.tokenizer, [review["text"] for review in reviews], self.max_review_length)
        summaries = zip(self._tokenize_summaries(reviews), self._tokenize_summary_words(reviews), strict=True)
        rating_texts = [f" {rating + 1}" for rating in range(self.rating_scale)]
        ratings = tokenize_texts(self.tokenizer, rating_texts, self.max_summary_length)
        # Without <s> and </s>. An unrated review has no such tokens.
        rating_ids = [b"", *(token_ids[TOKEN_SIZE:-TOKEN_SIZE] for token_ids in ratings)]
        max_size = self.tokenizer.model_max_length * TOKEN_SIZE
        examples = []
        for review, text_ids, (label_ids, copied_ids), graphs in zip(
            reviews, texts, summaries, graph_pairs, strict=True
        ):
            # After the review come the customer's earlier ratings and summaries, newest first, up to `max_size`.
            appended = select_reviews(self.selector, review, review["customer_history"], self.customer_summaries)
            earlier_ids = [
                rating_ids[entry.rating] + entry.summary_ids for entry in get_entries(appended) if entry.summary_ids
            ]
            example = Example(
                input_ids=b"".join([text_ids, *reversed(earlier_ids)])[:max_size],
                review_length=len(text_ids) // TOKEN_SIZE,
                label_ids=label_ids,
                copied_ids=copied_ids,
                rating=clean_rating(review["rating"], self.rating_scale) or 0,
                id_digests=(compute_id_digest(review["customer_id"]), compute_id_digest(review["product_id"])),
                graphs=tuple(map(get_entries, graphs)),
                long_histories=tuple(map(get_entries, self._select_from_histories(review, self.long_history_size))),
            )
            examples.append(example)
        return examples

    def collate(self, examples: Sequence[Example], labelled: bool = False) -> BatchFeature:
        """Collates `examples`, the results of `tokenize_reviews`, with their labels where `labelled`."""
        if not examples:
            raise UserInputError("There are no reviews to process.")
        pad_token_id = self.tokenizer.pad_token_id
        batch = collate_reviews(examples, pad_token_id)
        batch |= collate_graphs(examples, self.history_size, pad_token_id, self.separate_summaries)
        batch |= collate_long_histories(examples, self.rating_scale, pad_token_id)
        if labelled:
            batch |= collate_labels(examples) | collate_copy_mask(examples, batch["input_ids"])
        return BatchFeature(batch)

    def _tokenize_earlier_reviews(self, reviews: list[Review], nodes: list[Review]) -> dict[int, HistoryEntry]:
        """Returns the entry of each of `reviews` by its `id`. Those that are also in `nodes` have `node_ids`."""
        cache_key = (
            self.tokenizer,
            self.tokenizer.model_max_length,
            self.rating_scale,
            self.max_summary_length,
            self.max_history_length,
            self.summaries_in_nodes,
        )
        entries: dict[int, HistoryEntry] = {}
        new_reviews = []
        # By identity, since an index gives the same object for a review in each history that holds it.
        for key, review in {id(review): review for review in reviews}.items():
            if (entry := getattr(review, "token_ids", None)) is not None and entry.cache_key == cache_key:
                entries[key] = entry
            else:
                new_reviews.append(review)
        for review, summary_ids in zip(new_reviews, self._tokenize_summaries(new_reviews), strict=True):
            rating = clean_rating(review["rating"], self.rating_scale) or 0
            entries[id(review)] = HistoryEntry(cache_key, summary_ids, rating, get_timestamp(review["time"]))
            if hasattr(review, "token_ids"):  # an inline review is a plain dict, and has no cache
                cast(IndexedReview, review).token_ids = entries[id(review)]

        new_nodes = {id(node): node for node in nodes if entries[id(node)].node_ids is None}
        texts = [self._get_node_text(node) for node in new_nodes.values()]
        for key, node_ids in zip(
            new_nodes, tokenize_texts(self.tokenizer, texts, self.max_history_length), strict=True
        ):
            entries[key].node_ids = node_ids
        return entries

    def _get_node_text(self, review: Review) -> str:
        summary = review["summary"] if self.summaries_in_nodes else None
        text = f"{summary} | {review['text']}" if summary else review["text"]
        # No token spans two words, so further words would be tokenised only to be truncated.
        return " ".join(text.split(" ", self.max_history_length)[: self.max_history_length])

    def _tokenize_summaries(self, reviews: Sequence[Review]) -> list[bytes]:
        """Tokenises the summary of each of `reviews`. One without a summary gets no token."""
        summaries = [review["summary"] for review in reviews]
        distinct = list(set(filter(None, summaries)))
        token_ids = dict(zip(distinct, tokenize_texts(self.tokenizer, distinct, self.max_summary_length), strict=True))
        return [token_ids[summary] if summary else b"" for summary in summaries]

    def _tokenize_summary_words(self, reviews: Sequence[Review]) -> list[bytes]:
        """Tokenises the words of the summary of each of `reviews` in each case that they can have in a text."""
        summaries = [review["summary"] or "" for review in reviews]
        texts = [summary and f"{summary} {summary.lower()} {summary.title()}" for summary in summaries]
        return tokenize_texts(self.tokenizer, texts, 3 * self.max_summary_length)

    def decode_summaries(self, tokens: Tensor | np.ndarray) -> list[str]:
        """Decodes generated `tokens` (summaries, steps) to texts."""
        return decode_summaries(self.tokenizer, tokens.tolist())

    def to_dict(self) -> dict[str, object]:
        # The base class deep-copies every attribute, which would include an attached table of reviews.
        without_history = copy.copy(self)
        without_history._history = without_history._selector = None
        return ProcessorMixin.to_dict(without_history)

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **kwargs: Any) -> str:
        """Pushes as in transformers, but a new repository is private unless `private=False`."""
        return super().push_to_hub(repo_id, private=private is not False, **kwargs)


HHRRSProcessor.register_for_auto_class()
