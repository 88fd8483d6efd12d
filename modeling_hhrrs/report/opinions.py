"""Finds the praise and the complaints among the reviews' statements, and the rating that each review's text implies."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ..rating_heads import balance_logits
from ..reviews import batched
from .encoders import TextEncoders
from .points import StatementTable, concatenate_tables
from .schema import ReportedReview
from .statements import split_statements

# Model-written statements, each of the kind "praise", "complaint" or "background".
EXAMPLES_PATH = Path(__file__).with_name("statement_examples.jsonl")
# An opinion needs both: the classifier's probability of its kind, and the rating head's of its side of the scale.
_MIN_KIND_PROBABILITY = 0.55
_MIN_PRAISE_PROBABILITY, _MIN_COMPLAINT_PROBABILITY = 0.5, 0.7
_WINDOW_SIZE = 500  # in reviews


@dataclass
class Opinions:
    """What some reviews say."""

    rating_probabilities: np.ndarray  # (reviews, rating scale)
    praise: StatementTable
    complaints: StatementTable

    def select_reviews(self, start: int, end: int) -> "Opinions":
        """Returns the opinions of the reviews from the index `start` up to `end`, which are numbered from 0 again."""
        praise, complaints = (table.select_reviews(start, end) for table in (self.praise, self.complaints))
        return Opinions(self.rating_probabilities[start:end], praise, complaints)


class OpinionFinder:
    """Classifies statements by a logistic regression on the model's encoder, which it fits to the examples.

    The rating head alone would take "I have very dry skin" for a complaint.
    """

    def __init__(self, encoders: TextEncoders) -> None:
        self._encoders = encoders
        examples = [json.loads(line) for line in EXAMPLES_PATH.read_bytes().splitlines()]
        _, vectors = encoders.encode_texts([example["text"] for example in examples])
        self._classifier = make_pipeline(StandardScaler(), LogisticRegression(C=0.003, max_iter=1000))
        self._classifier.fit(vectors, [example["kind"] for example in examples])

    def find_opinions(
        self, reviews: Sequence[ReportedReview], on_progress: Callable[[int], object] | None = None
    ) -> Opinions:
        """Reads `reviews`, of which there is at least one. `on_progress` gets each number of newly read ones."""
        windows = []
        for index, window in enumerate(batched(reviews, _WINDOW_SIZE)):
            windows.append(self._read_window(window, start=index * _WINDOW_SIZE))
            if on_progress is not None:
                on_progress(len(window))
        return Opinions(
            np.concatenate([window.rating_probabilities for window in windows]),
            concatenate_tables([window.praise for window in windows]),
            concatenate_tables([window.complaints for window in windows]),
        )

    def _read_window(self, reviews: Sequence[ReportedReview], start: int) -> Opinions:
        """Reads `reviews`, the first of which has the index `start`."""
        texts = [f"{review.summary}. {review.text}" if review.summary else review.text for review in reviews]
        logits, _ = self._encoders.encode_texts(texts)
        ratings = np.array([review.rating or row.argmax() + 1 for review, row in zip(reviews, logits, strict=True)])
        pairs = [(index, item) for index, review in enumerate(reviews) for item in split_statements(review.text)]
        indices = np.array([index for index, _ in pairs], int)
        statement_texts = np.array([item.text for _, item in pairs], object)
        is_quotable = np.array([item.is_quotable for _, item in pairs], bool)
        is_praise, is_complaint = self._classify_statements(statement_texts.tolist())
        # Praise in a low-rated review is often sarcasm, or is of a rival or an earlier version.
        is_praise &= 2 * ratings[indices] > self._encoders.config.rating_scale

        def create_table(mask: np.ndarray) -> StatementTable:
            vectors = self._encoders.embed_sentences(statement_texts[mask].tolist())
            return StatementTable(statement_texts[mask], start + indices[mask], is_quotable[mask], vectors)

        return Opinions(
            torch.from_numpy(logits).softmax(-1).numpy(), create_table(is_praise), create_table(is_complaint)
        )

    def _classify_statements(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns which of `texts` are praise, and which are complaints."""
        if not texts:
            return np.zeros(0, bool), np.zeros(0, bool)
        logits, vectors = self._encoders.encode_texts(texts)
        kinds = dict(zip(self._classifier.classes_, self._classifier.predict_proba(vectors).T, strict=True))
        config, scores = self._encoders.config, torch.from_numpy(logits)
        if config.rating_prior is not None:  # most ratings are high, which would make a neutral statement positive
            scores = balance_logits(scores, config.rating_prior)
        above_middle = scores.softmax(-1)[:, (config.rating_scale + 1) // 2 :].sum(-1).numpy()
        return (
            (kinds["praise"] > _MIN_KIND_PROBABILITY) & (above_middle > _MIN_PRAISE_PROBABILITY),
            (kinds["complaint"] > _MIN_KIND_PROBABILITY) & (1 - above_middle > _MIN_COMPLAINT_PROBABILITY),
        )
