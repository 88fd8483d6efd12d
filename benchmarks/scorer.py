"""Fits the weights of the summary scorer.

python benchmarks/scorer.py collect MODEL DATA SET.jsonl [--count N] [--use_rating]
python benchmarks/scorer.py features SET.jsonl [SET.jsonl ...] --output benchmarks/results/scorer.csv.xz
python benchmarks/scorer.py fit benchmarks/results/scorer.csv.xz --output modeling_hhrrs/scoring_weights.py

`collect` writes the candidates of DATA's validation reviews, and beside them the sheet SET.txt. A reader who follows
benchmarks/title_labels.md labels that sheet in SET.labels, as "0a=P 0b=W ...". A set without labels serves only the
estimate of ROUGE. The table of features holds no text.
"""

import argparse
import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from modeling_hhrrs import Candidate, HHRRSPipeline, ReviewContext, ReviewTable, Score, SummaryScorer, load_reviews
from modeling_hhrrs.evaluation.metrics import compute_rouge_scores
from modeling_hhrrs.quotes import Quote
from modeling_hhrrs.runtime.loading import load_trained_model
from modeling_hhrrs.scoring_features import compute_features

ID_COLUMNS = ["set", "review", "label", "is_reversed", "rouge1"]
# Real candidates seldom oppose their stars outright, so this fraction of the reviews is added with the stars reversed.
REVERSED_FRACTION = 0.15
# A history lends its style, and is no evidence that a summary is true. Few labelled candidates have one, too.
HABIT_FEATURES = ["habit_fraction", "log_earlier_use_count"]
# The confidence must not depend on the other candidates, which differ with `summary_style`.
NOT_FOR_TRUTH = [*HABIT_FEATURES, "consensus"]
Weights = dict[str, tuple[float, ...]]


class RecordingScorer(SummaryScorer):
    """Keeps each review's candidates, and returns their index in `records` as each one's value."""

    def __init__(self) -> None:
        self.records: list[tuple[ReviewContext, Sequence[Candidate]]] = []

    def score(self, review: ReviewContext, candidates: Sequence[Candidate]) -> list[Score]:
        self.records.append((review, candidates))
        return [Score(len(self.records) - 1, confidence=1.0)] * len(candidates)


def write_set(path: Path, rows: Sequence[tuple[dict, ReviewContext, Sequence[Candidate]]]) -> None:
    """Writes each review of `rows` with its context and candidates to `path`, and the sheet for the reader."""
    records, sheet_lines, rng = [], [], random.Random(0)
    for index, (review, context, candidates) in enumerate(rows):
        record = {"summary": review["summary"], "review": asdict(context), "candidates": list(map(asdict, candidates))}
        records.append(json.dumps(record))
        lines = [f"{index}{letter}\t{item.text}" for letter, item in zip(ascii_lowercase, candidates, strict=False)]
        rng.shuffle(lines)
        rating_scale = len(context.rating_probabilities)
        sheet_lines += [f"\n## {review['rating']} of {rating_scale} stars: {context.text}", *lines]
    path.write_text("\n".join(records), encoding="utf-8")
    path.with_suffix(".txt").write_text("\n".join(sheet_lines), encoding="utf-8")


def collect_candidates(args: argparse.Namespace) -> None:
    model, scorer = load_trained_model(args.model), RecordingScorer()
    model.get_scorer = lambda: scorer
    summarize = HHRRSPipeline(model, ReviewTable(load_reviews(args.data, "train")), int8=args.int8)
    reviews = [row for row in load_reviews(args.data, "validation") if row["summary"] and row["rating"]][: args.count]
    predictions = summarize(reviews, num_return_sequences=2, use_rating=args.use_rating)
    records = [scorer.records[int(prediction["summary_score"])] for prediction in predictions]
    write_set(args.output, [(review, *record) for review, record in zip(reviews, records, strict=True)])


def list_feature_rows(path: Path) -> Iterator[dict[str, object]]:
    """Yields a row for each candidate in the set `path`, and one for each that is wrong under reversed stars."""
    label_path, rng = path.with_suffix(".labels"), random.Random(0)
    labels = dict(re.findall(r"(\d+[a-z])=([PTW])", label_path.read_text())) if label_path.exists() else {}
    for index, record in enumerate(map(json.loads, path.read_text(encoding="utf-8").split("\n"))):
        review = ReviewContext(**record["review"])
        stars = review.rating_probabilities
        is_reversed = stars[0] + stars[-1] == 1 and rng.random() < REVERSED_FRACTION  # the lowest or the highest rating
        candidates = [
            Candidate(**item | {"quote": item["quote"] and Quote(*item["quote"])}) for item in record["candidates"]
        ]
        for letter, candidate in zip(ascii_lowercase, candidates, strict=False):
            if not candidate.words:
                continue
            row = {"set": path.stem, "review": index, "label": labels.get(f"{index}{letter}"), "is_reversed": False}
            rouge1 = compute_rouge_scores([candidate.text], [record["summary"]], use_stemmer=False)[0, 0, 2] / 100
            yield row | {"rouge1": rouge1} | compute_features(review, candidate, candidates)
            if is_reversed and row["label"] == "P":
                features = compute_features(replace(review, rating_probabilities=stars[::-1]), candidate, candidates)
                yield row | {"label": "W", "is_reversed": True, "rouge1": None} | features


def write_features(args: argparse.Namespace) -> None:
    table = pd.DataFrame(row for path in args.sets for row in list_feature_rows(path))
    table = table.astype({name: float for name in table.columns if name not in ID_COLUMNS})
    table.to_csv(args.output, index=False, float_format="%.3g")


def create_classifier() -> Pipeline:
    return make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-8, max_iter=1000))


def fit_weights(table: pd.DataFrame, names: list[str]) -> Weights:
    """Fits, for each of the features `names`, its weights for being true, for being publishable, and for ROUGE-1."""
    labelled, scored = table[table.label.notna()], table[table.rouge1.notna()]
    # ROUGE only ranks the candidates of one review, so it is fitted to their differences from that review's mean.
    columns = [*names, "rouge1"]
    centered = scored[columns] - scored.groupby(["set", "review"])[columns].transform("mean")
    models = [
        create_classifier().fit(labelled[names].assign(**dict.fromkeys(NOT_FOR_TRUTH, 0)), labelled.label != "W"),
        create_classifier().fit(labelled[names].assign(**dict.fromkeys(HABIT_FEATURES, 0)), labelled.label == "P"),
        make_pipeline(StandardScaler(), Ridge(100)).fit(centered[names], centered.rouge1),
    ]
    weights = []
    for scaler, regression in models:
        coefficients = regression.coef_.ravel() / scaler.scale_
        weights.append([*coefficients, np.ravel(regression.intercept_)[0] - coefficients @ scaler.mean_])
    rows = (np.transpose(weights).round(3) + 0.0).tolist()  # without negative zeros
    return dict(zip([*names, "intercept"], map(tuple, rows), strict=True))


def fit_all_weights(table: pd.DataFrame) -> dict[str, Weights]:
    """Fits the constants of `scoring_weights.py`, by name."""
    review, candidate = ReviewContext("a", False, {}, None, None), Candidate("a", [])
    return {
        "WEIGHTS": fit_weights(table, [name for name in table.columns if name not in ID_COLUMNS]),
        "WEIGHTS_WITHOUT_RATINGS": fit_weights(table[~table.is_reversed], list(compute_features(review, candidate))),
    }


def print_cross_validation(table: pd.DataFrame) -> None:
    """Prints each set's AUC of true against wrong candidates, by weights that were fitted without that set."""
    labelled = table[table.label.notna()]
    probabilities = cross_val_predict(
        create_classifier(),
        labelled.drop(columns=[*ID_COLUMNS, *NOT_FOR_TRUTH]),
        labelled.label != "W",
        groups=labelled.set,
        cv=GroupKFold(labelled.set.nunique()),
        method="predict_proba",
    )
    for name, rows in labelled.assign(confidence=probabilities[:, 1]).query("not is_reversed").groupby("set"):
        is_true = rows.label != "W"
        result = {"true": is_true.mean(), "confidence": rows.confidence.mean()}
        result["auc"] = roc_auc_score(is_true, rows.confidence)
        print(json.dumps({"set": name, "candidates": len(rows)} | {key: round(x, 3) for key, x in result.items()}))


def write_weights(args: argparse.Namespace) -> None:
    table = pd.read_csv(args.features)
    print_cross_validation(table)
    lines = [
        '"""The scorer\'s weights, which benchmarks/scorer.py fits to model-labelled candidates.',
        "",
        "Each feature has three: in the log odds of being true, in those of being publishable, and in ROUGE-1.",
        '"""',
    ]
    for constant, weights in fit_all_weights(table).items():
        lines += ["", f"{constant} = {{", *(f'    "{name}": {row},' for name, row in weights.items()), "}"]
    args.output.write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    collect = commands.add_parser("collect", help="Write a model's candidates, and a sheet to label.")
    collect.set_defaults(run=collect_candidates)
    collect.add_argument("model")
    collect.add_argument("data")
    collect.add_argument("output", type=Path)
    collect.add_argument("--count", type=int, help="Only the first reviews.")
    collect.add_argument("--use_rating", action="store_true", help="Give the model the stars, as a labelled set needs.")
    collect.add_argument("--int8", action="store_true")
    features = commands.add_parser("features", help="Write the table of features and labels.")
    features.set_defaults(run=write_features)
    features.add_argument("sets", type=Path, nargs="+")
    features.add_argument("--output", type=Path, required=True)
    fit = commands.add_parser("fit", help="Write the module of weights.")
    fit.set_defaults(run=write_weights)
    fit.add_argument("features", type=Path)
    fit.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
