"""Measures the summaries of PGraphRAG's test targets as a shop's reader sees them.

python benchmarks/titles.py predict PGRAPHRAG MODEL predictions.jsonl [--use_rating] [--consensus_only]
python benchmarks/titles.py score PGRAPHRAG predictions.jsonl --judge_data HOTELS INSTRUMENTS

MODEL is `OUTPUT_DIR/hhrrs` of benchmarks/pgraphrag.py. It predicts with the default recipe's reranker.
"""

import argparse
import json
from pathlib import Path

import pandas as pd
from pgraphrag import DEFAULT_RERANKER, FIELDS, read_pgraphrag, split_dev_reviews
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from modeling_hhrrs import HHRRSPipeline, ReviewTable
from modeling_hhrrs.evaluation.metrics import compute_rouge_scores
from modeling_hhrrs.evaluation.summary_quality import compute_top_ten_percentage, label_positive
from modeling_hhrrs.runtime.loading import load_trained_model
from modeling_hhrrs.runtime.memory import retain_freed_memory


def write_predictions(args: argparse.Namespace) -> None:
    retain_freed_memory()
    reviews = read_pgraphrag(args.pgraphrag, "test")
    targets = reviews[reviews.is_target & (reviews.rating <= args.max_rating)][:: args.stride]
    model = load_trained_model(args.model)
    model.config.update(DEFAULT_RERANKER)
    if args.consensus_only:
        model.summary_statistics = model.config.confidence_weights = None
    summarize = HHRRSPipeline(model, ReviewTable(reviews[FIELDS].to_dict("records")), int8=args.int8)
    predictions = summarize(targets[FIELDS].to_dict("records"), use_rating=args.use_rating)
    columns = {name: [prediction[name] for prediction in predictions] for name in ("summary", "confidence")}
    targets = targets.assign(predicted_summary=columns["summary"], confidence=columns["confidence"])
    targets.to_json(args.output, orient="records", lines=True)


def print_scores(args: argparse.Namespace) -> None:
    dev = split_dev_reviews(read_pgraphrag(args.pgraphrag, "dev"))["train"]
    training = pd.concat([dev, *(pd.read_parquet(directory / "train.parquet") for directory in args.judge_data)])
    training = training[training.summary.notna() & (training.rating != 3)]
    judge = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression(C=4, class_weight="balanced", max_iter=300)
    ).fit(training.summary, training.rating > 3)
    for path in args.predictions:
        rows = pd.read_json(path, lines=True, dtype=False).fillna({"summary": "", "predicted_summary": ""})
        rows["rouge1"] = compute_rouge_scores(list(rows.predicted_summary), list(rows.summary), False)[:, 0, 2]
        for domain, group in [*rows.groupby("domain"), ("all", rows)]:
            result = {"file": path.name, "domain": domain, "rows": len(group), "rouge1": group.rouge1.mean()}
            for system, column in ("predicted", "predicted_summary"), ("customers", "summary"):
                result[f"top_ten_{system}"] = compute_top_ten_percentage(list(group[column]))
                result[f"positive_{system}"] = 100 * label_positive(judge, group[group.rating <= 2][column]).mean()
            if group.confidence.notna().any():
                is_confident = group.confidence > group.confidence.median()
                for half, members in ("confident", group[is_confident]), ("other", group[~is_confident]):
                    result[f"rouge1_{half}"] = members.rouge1.mean()
                    result[f"top_ten_{half}"] = compute_top_ten_percentage(list(members.predicted_summary))
            print(json.dumps({name: round(x, 2) if isinstance(x, float) else x for name, x in result.items()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    predict = commands.add_parser("predict", help="Summarise the test targets.")
    predict.set_defaults(run=write_predictions)
    predict.add_argument("pgraphrag", type=Path)
    predict.add_argument("model")
    predict.add_argument("output", type=Path)
    predict.add_argument("--use_rating", action="store_true")
    predict.add_argument("--consensus_only", action="store_true", help="Rerank without the summary statistics.")
    predict.add_argument("--int8", action="store_true")
    predict.add_argument("--max_rating", type=int, default=5, help="Only the targets with at most this rating.")
    predict.add_argument("--stride", type=int, default=1, help="Only every n-th target.")
    score = commands.add_parser("score", help="Score files of predictions.")
    score.set_defaults(run=print_scores)
    score.add_argument("pgraphrag", type=Path)
    score.add_argument("predictions", type=Path, nargs="+")
    score.add_argument("--judge_data", type=Path, nargs="+", required=True, help="Directories with a train.parquet.")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
