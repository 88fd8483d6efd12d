"""Measures the summaries of PGraphRAG's test targets as a shop's reader sees them.

python benchmarks/titles.py predict PGRAPHRAG MODEL SYSTEM.jsonl [--domain gap] [--sample 400] [--use_rating]
python benchmarks/titles.py score BASELINE.jsonl SYSTEM.jsonl [--nli]
python benchmarks/titles.py sheet SHEET.txt SYSTEM.jsonl OTHER.jsonl
python benchmarks/titles.py read SHEET.txt SYSTEM.jsonl OTHER.jsonl

The files of one command must hold the same targets. `sheet` shuffles their summaries under each review, with no system
named. A reader who follows benchmarks/title_labels.md labels them in SHEET.labels, which `read` then counts.
"""

import argparse
import json
import random
import re
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pandas as pd
import torch
from pgraphrag import DOMAINS, FIELDS, format_mean, read_pgraphrag
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from modeling_hhrrs import HHRRSPipeline, ReviewTable
from modeling_hhrrs.evaluation.metrics import compute_rouge_scores
from modeling_hhrrs.evaluation.summary_quality import compute_top_ten_percentage
from modeling_hhrrs.runtime.loading import load_trained_model
from modeling_hhrrs.runtime.memory import retain_freed_memory

NLI_MODEL, NLI_MAX_LENGTH = "facebook/bart-large-mnli", 200
MAX_LOW_RATING = 3


def write_predictions(args: argparse.Namespace) -> None:
    retain_freed_memory()
    reviews = read_pgraphrag(args.pgraphrag, args.split)
    targets = reviews[reviews.is_target & reviews.domain.isin(args.domain)][args.offset :: args.stride]
    if args.sample:
        targets = targets[targets.text != ""]
        targets = targets.groupby(targets.rating <= MAX_LOW_RATING).sample(args.sample // 2, random_state=0)
    summarize = HHRRSPipeline(load_trained_model(args.model), ReviewTable(reviews[FIELDS]), int8=args.int8)
    predictions = summarize(targets[FIELDS].to_dict("records"), use_rating=args.use_rating, **args.options)
    columns = {
        f"predicted_{name}": [prediction.get(name) for prediction in predictions]
        for name in ("summary", "confidence", "needs_review", "rating_scores")
    }
    targets.assign(**columns).to_json(args.output, orient="records", lines=True)


def read_systems(paths: list[Path]) -> dict[str, pd.DataFrame]:
    """Reads each file of `predict`, by its name. A summary is returned unless it needs review."""
    systems = {}
    for path in paths:
        rows = pd.read_json(path, lines=True, dtype=False).fillna({"summary": "", "predicted_summary": ""})
        systems[path.stem] = rows.assign(is_returned=~rows.predicted_needs_review.eq(True))
    if len({tuple(rows.customer_id) for rows in systems.values()}) > 1:
        raise SystemExit("The files hold different targets.")
    return systems


@torch.no_grad()
def find_contradictions(pairs: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Returns the `pairs` of a review and a summary that the NLI model finds contradictory."""
    tokenizer = AutoTokenizer.from_pretrained(NLI_MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(NLI_MODEL)

    def is_contradictory(text: str, summary: str) -> bool:
        inputs = tokenizer(text, summary, truncation="only_first", max_length=NLI_MAX_LENGTH, return_tensors="pt")
        return model(**inputs).logits.softmax(-1)[0, model.config.label2id["contradiction"]] > 0.5

    return {pair for pair in pairs if is_contradictory(*pair)}


def list_low_rated_pairs(rows: pd.DataFrame) -> list[tuple[str, str]]:
    rows = rows[rows.is_returned & (rows.rating <= MAX_LOW_RATING)]
    return list(zip(rows.text, rows.predicted_summary, strict=True))


def print_result(result: dict[str, object]) -> None:
    print(json.dumps({name: round(value, 2) if isinstance(value, float) else value for name, value in result.items()}))


def print_scores(args: argparse.Namespace) -> None:
    """Prints each system's metrics by domain. `rouge1_difference` is paired, from the first system."""
    systems = read_systems(args.predictions)
    for rows in systems.values():
        rows["rouge1"] = compute_rouge_scores(list(rows.predicted_summary), list(rows.summary), False)[:, 0, 2]
    pairs = {pair for rows in systems.values() for pair in list_low_rated_pairs(rows)}
    contradictions = find_contradictions(pairs) if args.nli else None
    baseline = next(iter(systems.values()))
    for name, rows in systems.items():
        for domain, group in [*rows.groupby("domain"), ("all", rows)]:
            result = {"system": name, "domain": domain, "rows": len(group), "rouge1": group.rouge1.mean()}
            if rows is not baseline:
                differences = group.rouge1 - baseline.rouge1[group.index]
                result["rouge1_difference"] = format_mean(differences.to_numpy(), "+.1f")
            result["top_ten"] = compute_top_ten_percentage(list(group.predicted_summary))
            result["top_ten_customers"] = compute_top_ten_percentage(list(group.summary))
            result["needs_review"] = 100 * (1 - group.is_returned.mean())
            if contradictions is not None:
                result["contradicted"] = 100 * np.mean([pair in contradictions for pair in list_low_rated_pairs(group)])
            print_result(result)


def list_sheet_summaries(systems: dict[str, pd.DataFrame]) -> list[list[str]]:
    """Lists each review's distinct summaries, in an order that does not tell their systems."""
    rng = random.Random(0)
    columns = [rows.predicted_summary for rows in systems.values()]
    distinct = [sorted(set(summaries)) for summaries in zip(*columns, strict=True)]
    return [rng.sample(summaries, len(summaries)) for summaries in distinct]


def write_sheet(args: argparse.Namespace) -> None:
    systems, sections = read_systems(args.predictions), []
    reviews = next(iter(systems.values())).itertuples()
    for review, summaries in zip(reviews, list_sheet_summaries(systems), strict=True):
        lines = [f"{review.Index}{letter}\t{text}" for letter, text in zip(ascii_lowercase, summaries, strict=False)]
        sections.append("\n".join([f"## {review.rating:g} of 5 stars: {' '.join(review.text.split())}", *lines]))
    random.Random(0).shuffle(sections)
    args.sheet.write_text("\n\n".join(sections), encoding="utf-8")


def print_reading(args: argparse.Namespace) -> None:
    """Prints each system's percentages among its returned summaries, and the AUC of its confidence among all."""
    systems = read_systems(args.predictions)
    labels = dict(re.findall(r"(\d+[a-z])=([PTW])", args.sheet.with_suffix(".labels").read_text()))
    sheet = list_sheet_summaries(systems)
    for name, rows in systems.items():
        letters = [ascii_lowercase[sheet[index].index(text)] for index, text in enumerate(rows.predicted_summary)]
        rows["label"] = [labels[f"{index}{letter}"] for index, letter in enumerate(letters)]
        returned = rows[rows.is_returned]
        middle = returned[returned.rating == MAX_LOW_RATING]
        result = {"system": name, "rows": len(rows), "returned": len(returned), "returned_3_stars": len(middle)}
        result["wrong"] = 100 * returned.label.eq("W").mean()
        result["wrong_3_stars"] = 100 * middle.label.eq("W").mean()
        result["publishable"] = 100 * returned.label.eq("P").mean()
        if rows.predicted_confidence.notna().all():
            result["auc"] = roc_auc_score(rows.label != "W", rows.predicted_confidence)
        print_result(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    predict = commands.add_parser("predict", help="Summarise the targets.")
    predict.set_defaults(run=write_predictions)
    predict.add_argument("pgraphrag", type=Path)
    predict.add_argument("model")
    predict.add_argument("output", type=Path)
    predict.add_argument("--split", choices=["dev", "test"], default="test")
    predict.add_argument("--domain", nargs="+", choices=DOMAINS, default=DOMAINS)
    predict.add_argument("--stride", type=int, default=1, help="Only every n-th target.")
    predict.add_argument("--offset", type=int, default=0, help="The first target.")
    predict.add_argument("--sample", type=int, help="Only this many targets, half of them with 1-3 stars.")
    predict.add_argument("--use_rating", action="store_true")
    predict.add_argument("--int8", action="store_true")
    predict.add_argument("--options", type=json.loads, default={}, help="Arguments of the pipeline, as JSON.")
    score = commands.add_parser("score", help="Score files of predictions.")
    score.set_defaults(run=print_scores)
    score.add_argument("predictions", type=Path, nargs="+")
    score.add_argument("--nli", action="store_true", help=f"Judge the summaries on 1-3 stars with {NLI_MODEL}.")
    for name, run in ("sheet", write_sheet), ("read", print_reading):
        command = commands.add_parser(name)
        command.set_defaults(run=run)
        command.add_argument("sheet", type=Path)
        command.add_argument("predictions", type=Path, nargs="+")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
