"""Checks of a model's gain over a baseline: whether it is visible to a reader, and how much the histories contribute.

python benchmarks/personalisation.py MODEL DATA PREDICTIONS BASELINE_PREDICTIONS [--checks ...]

The two files come from `hhrrs evaluate --output`, on the same reviews. Prints one line of JSON for each check.
"""

import argparse
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

import transformers

from modeling_hhrrs import HHRRSPipeline, ReviewTable, load_reviews
from modeling_hhrrs.evaluation.prediction_files import format_rating_warning, match_predictions, read_predictions
from modeling_hhrrs.evaluation.significance import Scores, Table, compare_systems
from modeling_hhrrs.reviews import ENTITY_TYPES, HISTORY_FIELDS, Prediction, Review
from modeling_hhrrs.runtime.loading import load_trained_model
from modeling_hhrrs.runtime.memory import retain_freed_memory

NLI_MODEL = "facebook/bart-large-mnli"
NLI_SAMPLE_SIZE = 300

Result = Mapping[str, object]
Systems = Mapping[str, Sequence[Prediction]]


def split_words(text: str | None) -> list[str]:
    return re.findall(r"[^\W_]+", (text or "").lower())


def collect_words(reviews: Iterable[Review]) -> set[str]:
    return {word for review in reviews for word in split_words(review["text"]) + split_words(review["summary"])}


class Benchmark:
    def __init__(self, model: str, data: str, predictions_path: str, baseline_path: str) -> None:
        self.training_reviews = load_reviews(data, "train")
        self.history = ReviewTable(self.training_reviews)
        self.pipeline = HHRRSPipeline(load_trained_model(model), self.history, use_rating=False)
        reviews, self.predictions = read_predictions(predictions_path)
        self.systems = {"baseline": match_predictions(reviews, baseline_path), "ours": self.predictions}
        for name, predictions in self.systems.items():
            if warning := format_rating_warning(predictions, name):
                raise SystemExit(warning)
        self.reviews = [self.prepare_review(review) for review in reviews]

    def prepare_review(self, review: Mapping[str, object]) -> Review:
        return self.pipeline.processor.prepare(review)

    def compare_rows(self, rows: Sequence[int], systems: Systems) -> Table:
        reviews = [self.reviews[row] for row in rows]
        return compare_systems(
            {
                name: Scores.from_predictions(reviews, [predictions[row] for row in rows])
                for name, predictions in systems.items()
            }
        )

    def compare_rouge1(self, rows: Sequence[int], systems: Systems) -> Result:
        """The second system's ROUGE-1 against the first's."""
        table = self.compare_rows(rows, systems)
        return {"rows": len(rows)} | {name: estimates["rouge1"] for name, estimates in table.items()}

    def predict_changed_reviews(self, reviews: Sequence[Review]) -> list[Prediction]:
        """Predictions for `reviews`. The stored one is reused for each review that equals its original."""
        changed_rows = [row for row, review in enumerate(reviews) if review != self.reviews[row]]
        new_predictions = dict(zip(changed_rows, self.pipeline([reviews[row] for row in changed_rows]), strict=True))
        return [new_predictions.get(row, stored) for row, stored in enumerate(self.predictions)]

    def measure_variety(self) -> Result:
        """The percentage of summaries that are distinct, and that equal the most frequent one."""
        result = {}
        for name, predictions in self.systems.items():
            counts = Counter((prediction["summary"] or "").lower() for prediction in predictions)
            result[name] = {
                "distinct": 100 * len(counts) / counts.total(),
                "commonest": 100 * max(counts.values()) / counts.total(),
            }
        return result

    def compare_new_customers(self) -> Result:
        rows = [row for row, review in enumerate(self.reviews) if not review["customer_history"]]
        return self.compare_rouge1(rows, self.systems)

    def compare_without_repeats(self) -> Result:
        """Excludes each review whose own summary occurs verbatim in one of its histories."""

        def is_repeat(review: Review) -> bool:
            history_summaries = [split_words(earlier["summary"]) for name in HISTORY_FIELDS for earlier in review[name]]
            return split_words(review["summary"]) in history_summaries

        rows = [row for row, review in enumerate(self.reviews) if not is_repeat(review)]
        return self.compare_rouge1(rows, self.systems)

    def compare_without_same_day(self) -> Result:
        """Excludes from each history the reviews of the review's own date."""

        def remove_same_day_reviews(review: Review) -> Review:
            histories = {
                f"{entity_type}_history": [
                    earlier
                    for earlier in self.history.reviews_of(entity_type, review.get(f"{entity_type}_id"))
                    if earlier["time"] and review["time"] and earlier["time"].date() < review["time"].date()
                ]
                for entity_type in ENTITY_TYPES
            }
            return self.prepare_review({**review, **histories})

        predictions = self.predict_changed_reviews([remove_same_day_reviews(review) for review in self.reviews])
        return self.compare_rouge1(range(len(predictions)), self.systems | {"ours": predictions})

    def compare_swapped_histories(self) -> Result:
        """Each review that has a customer history gets another customer's id and history."""
        rows = [row for row, review in enumerate(self.reviews) if review["customer_history"]]
        reviews, rng = list(self.reviews), random.Random(0)
        for row in rows:
            customer_id = reviews[row]["customer_id"]
            other = self.reviews[
                rng.choice([index for index in rows if self.reviews[index]["customer_id"] != customer_id])
            ]
            # Without a time, no review is excluded for being later.
            history: list[Review] = [{**earlier, "time": None} for earlier in other["customer_history"]]
            reviews[row] = {**reviews[row], "customer_id": other["customer_id"], "customer_history": history}
        return self.compare_rouge1(rows, {"own": self.predictions, "swapped": self.predict_changed_reviews(reviews)})

    def compare_without_histories(self) -> Result:
        """Removes each review's ids and both its histories."""
        reviews = [self.prepare_review({"text": review["text"]}) for review in self.reviews]
        predictions = self.predict_changed_reviews(reviews)
        table = self.compare_rows(range(len(reviews)), {"own": self.predictions, "alone": predictions})
        pairs = zip(self.predictions, predictions, strict=True)
        unchanged_count = sum(stored["summary"] == new["summary"] for stored, new in pairs)
        return {"rows": len(reviews), "same_summary": unchanged_count, "alone": table["alone"]}

    def count_borrowed_names(self) -> Result:
        """Summaries with a name from the customer's history that is not in the review or the product's history.

        A word counts as a name if the training texts capitalise it, within a sentence, more often than not.
        """
        word_counts = Counter(
            word for text in self.training_reviews["text"] for word in re.findall(r"(?<=[a-z,] )[^\W_]{2,}", text)
        )
        names = {word.lower() for word, count in word_counts.items() if count > word_counts[word.lower()]}
        history_names, unsupported_names = [], []
        for review in self.reviews:
            supported_words = collect_words(review["product_history"]) | set(split_words(review["text"]))
            history_names.append((names & collect_words(review["customer_history"])) - supported_words)
            unsupported_names.append(history_names[-1] - set(split_words(review["summary"])))

        def count_summaries_with(names_by_row: Sequence[set[str]]) -> dict[str, int]:
            return {
                system_name: sum(
                    not row_names.isdisjoint(split_words(prediction["summary"]))
                    for row_names, prediction in zip(names_by_row, predictions, strict=True)
                )
                for system_name, predictions in self.systems.items()
            }

        return {
            "rows": len(self.reviews),
            **count_summaries_with(history_names),
            "not_in_the_customers_own_summary": count_summaries_with(unsupported_names),
        }

    def count_contradictions(self) -> Result:
        """Model-labelled: summaries for which the NLI model, given the review, ranks contradiction first."""
        classifier = transformers.pipeline("text-classification", NLI_MODEL, truncation="only_first", max_length=440)

        @cache
        def is_contradiction(text: str, summary: str) -> bool:
            return bool(classifier([{"text": text, "text_pair": summary}])[0]["label"] == "contradiction")

        rows = random.Random(0).sample(range(len(self.reviews)), min(NLI_SAMPLE_SIZE, len(self.reviews)))
        return {"rows": len(rows)} | {
            name: sum(is_contradiction(self.reviews[row]["text"], predictions[row]["summary"]) for row in rows)
            for name, predictions in self.systems.items()
        }


CHECKS: dict[str, Callable[[Benchmark], Result]] = {
    "variety": Benchmark.measure_variety,
    "new_customers": Benchmark.compare_new_customers,
    "no_repeats": Benchmark.compare_without_repeats,
    "borrowed_names": Benchmark.count_borrowed_names,
    # These run a model.
    "no_same_day": Benchmark.compare_without_same_day,
    "swapped": Benchmark.compare_swapped_histories,
    "no_history": Benchmark.compare_without_histories,
    "contradictions": Benchmark.count_contradictions,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "model", "data", "predictions", "baseline":
        parser.add_argument(name)
    parser.add_argument("--checks", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    args = parser.parse_args()
    retain_freed_memory()
    benchmark = Benchmark(args.model, args.data, args.predictions, args.baseline)
    for name in args.checks:
        print(json.dumps({"check": name, **CHECKS[name](benchmark)}), flush=True)


if __name__ == "__main__":
    main()
