"""What the starter corpus is worth to a shop with few titles: 3,000 reviews of PGraphRAG's `gap`, with n titles kept.

python benchmarks/starter.py PGRAPHRAG OUTPUT_DIR [--titles 0 100] [--systems with] [--split dev]

It trains one model for each number of titles and each system, predicts the targets of the split in int8, and prints a
JSON line for each. If it is repeated, it keeps the models and predictions that OUTPUT_DIR already holds.

`self-trained` fine-tunes the model `with` the corpus on its own confident titles for the untitled reviews.
"""

import argparse
import json
from pathlib import Path

import pandas as pd
from pgraphrag import FIELDS, compute_median_ratings, format_mean, predict_targets, read_pgraphrag

from modeling_hhrrs import HHRRSPipeline
from modeling_hhrrs.checkpoint_files import has_weights
from modeling_hhrrs.evaluation.inference import InferenceOptions
from modeling_hhrrs.evaluation.metrics import compute_rouge_scores
from modeling_hhrrs.runtime.loading import load_trained_model
from modeling_hhrrs.training.runner import TrainingJob, run_training

SYSTEMS = ("without", "with", "self-trained")
REVIEW_COUNT, TARGET_COUNT = 3000, 1000
TRAINING_FLAGS = {"num_train_epochs": 1, "validation_size": 0, "test_size": 0, "save_strategy": "no"}


def read_gap(directory: Path, split: str) -> pd.DataFrame:
    reviews = read_pgraphrag(directory, split)
    return reviews[reviews.domain == "gap"].reset_index(drop=True)


def add_own_titles(reviews: pd.DataFrame, model_directory: Path) -> pd.DataFrame:
    """Gives each untitled review the model's title, where that passes the check, and drops the other untitled ones."""
    summarize = HHRRSPipeline(load_trained_model(str(model_directory)), int8=True)
    predictions = pd.DataFrame(summarize(reviews[["text", "rating"]].to_dict("records")), index=reviews.index)
    titles = predictions.summary.where(predictions.needs_review.eq(False))
    return reviews.assign(summary=reviews.summary.fillna(titles)).dropna(subset="summary")


def train_system(output_directory: Path, reviews: pd.DataFrame, title_count: int, system: str) -> Path:
    model_directory = output_directory / f"{system}-{title_count}"
    if has_weights(model_directory):
        return model_directory
    reviews = reviews.assign(summary=reviews.summary[:title_count])
    flags = {**TRAINING_FLAGS, "output_dir": str(model_directory), "starter_corpus": system == "with"}
    if system == "self-trained":
        teacher_directory = train_system(output_directory, reviews, title_count, "with")
        reviews = add_own_titles(reviews, teacher_directory)
        flags["model_name_or_path"] = str(teacher_directory)
    run_training(TrainingJob.from_flags({**flags, "data": reviews[FIELDS], "disable_tqdm": True}))
    return model_directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pgraphrag", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--titles", nargs="+", type=int, default=[0, 100, 300, 1000, REVIEW_COUNT])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS[:2])
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    args = parser.parse_args()

    reviews = read_gap(args.pgraphrag, "train").query("text != ''").sample(REVIEW_COUNT, random_state=0)
    held_out = read_gap(args.pgraphrag, args.split)
    target_indices = held_out[held_out.is_target & (held_out.text != "")].sample(TARGET_COUNT, random_state=0).index
    held_out["is_target"] = held_out.index.isin(target_indices)
    targets = held_out[held_out.is_target]
    for title_count in args.titles:
        # The shop has as few titles in its histories as in its training reviews.
        is_titled = held_out.index % REVIEW_COUNT < title_count
        history = held_out.assign(summary=held_out.summary.where(is_titled, ""))
        for system in args.systems:
            model_directory = train_system(args.output_dir, reviews, title_count, system)
            path = args.output_dir / f"{model_directory.name}-{args.split}.jsonl"
            predictions = predict_targets(path, history, InferenceOptions(str(model_directory), dtype="int8"))
            rouge1 = compute_rouge_scores(list(predictions.summary.fillna("")), list(targets.summary), False)[:, 0, 2]
            errors = abs(compute_median_ratings(predictions, default_rating=5) - targets.rating.to_numpy())
            result = {"split": args.split, "titles": title_count, "system": system}
            result |= {"rouge1": format_mean(rouge1, ".1f"), "mae": format_mean(errors, ".3f")}
            print(json.dumps(result | {"needs_review": round(100 * predictions.needs_review.eq(True).mean(), 1)}))


if __name__ == "__main__":
    main()
