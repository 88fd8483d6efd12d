"""The review-title and rating tasks of PGraphRAG (arXiv 2501.02157), on its three English domains.

python benchmarks/pgraphrag.py PGRAPHRAG OUTPUT_DIR [--dtype int8] [flags of hhrrs train]

PGRAPHRAG is the directory `data_splits` of the benchmark's repository, or any that holds its dev and test files. The
command trains on the dev files, predicts the test targets, and prints the tables as Markdown. If it is repeated, it
keeps the models and predictions that OUTPUT_DIR already holds. docs/results.md has the protocol.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from modeling_hhrrs import ReviewTable
from modeling_hhrrs.checkpoint_files import has_weights
from modeling_hhrrs.data.writers import write_rows
from modeling_hhrrs.evaluation.inference import InferenceOptions, Predictor
from modeling_hhrrs.evaluation.metrics import compute_rouge_scores
from modeling_hhrrs.evaluation.summary_quality import compute_top_ten_percentage
from modeling_hhrrs.review_cleaning import clean_review
from modeling_hhrrs.study.baselines import get_first_words
from modeling_hhrrs.training.flags import get_flag_parser, load_recipe
from modeling_hhrrs.training.runner import TrainingJob, run_training

DOMAINS = ("amazon", "hotel", "gap")
FIELDS = ["customer_id", "product_id", "text", "summary", "rating"]
VALIDATION_SIZE = 900
BASELINE = "bart-senti"
# The baseline with all that HHRRS has for the scorer. Its other settings, such as `rating_weight`, are its own.
SCORED_BASELINE = "bart-senti-scored"
SCORER_SETTINGS = dict.fromkeys(("consensus", "rating_prompt", "summary_rating", "copy_head"), True)
SYSTEMS = {
    BASELINE: load_recipe(BASELINE),
    SCORED_BASELINE: load_recipe(BASELINE) | SCORER_SETTINGS,
    "hhrrs": {},
}
RATING_SYSTEM = "hhrrs-with-title"
# By domain, from tables 4 and 8 of the paper's second version. All are zero-shot.
PUBLISHED_ROUGE1 = {
    "Llama-3.1-8B, PGraphRAG retrieval": (13.1, 12.7, 14.9),
    "Llama-3.1-8B, no retrieval": (12.1, 12.2, 13.6),
    "GPT-4o-mini, PGraphRAG retrieval": (11.5, 11.6, 12.2),
    "GPT-4o-mini, no retrieval": (11.3, 11.4, 11.4),
}
PUBLISHED_MAE = {
    "Llama-3.1-8B, PGraphRAG retrieval": (0.340, 0.369, 0.348),
    "GPT-4o-mini, PGraphRAG retrieval": (0.383, 0.328, 0.348),
    "The best published row of each domain": (0.313, 0.328, 0.326),
}


def read_pgraphrag(directory: Path, split: str) -> pd.DataFrame:
    """Every review of a split. A user's first is a target. Ids get a prefix, since each domain has its own."""
    return pd.DataFrame(
        {
            "customer_id": f"{domain}:{split}:{user['id']}",
            "product_id": f"{domain}:{review['pid']}",
            "text": review["text"] or "",
            "summary": review["title"] or "",
            "rating": review["rating"],
            "domain": domain,
            "is_target": index == 0,
        }
        for domain in DOMAINS
        for user in json.loads((directory / f"{domain}_{split}.json").read_bytes())
        for index, review in enumerate(user["profile"])
    )


def split_dev_reviews(reviews: pd.DataFrame) -> dict[str, pd.DataFrame]:
    targets = reviews[reviews.is_target]
    validation = targets.sample(min(VALIDATION_SIZE, len(targets) // 4), random_state=0)
    return {"train": reviews.drop(validation.index), "validation": validation}


def move_titles_into_texts(reviews: pd.DataFrame) -> pd.DataFrame:
    """The rating task's input. HHRRS never reads a review's own summary, so the title becomes part of the text."""
    return reviews.assign(text=reviews.summary + " | " + reviews.text, summary=None)


def train_model(model_directory: Path, reviews: pd.DataFrame, flags: dict[str, object]) -> None:
    if has_weights(model_directory):
        return
    with tempfile.TemporaryDirectory() as data_directory:
        for name, split in split_dev_reviews(reviews).items():
            split[FIELDS].to_parquet(Path(data_directory, f"{name}.parquet"), index=False)
        run_training(TrainingJob.from_flags(flags | {"data": data_directory, "output_dir": str(model_directory)}))


def predict_targets(path: Path, reviews: pd.DataFrame, options: InferenceOptions) -> pd.DataFrame:
    """The predictions for the targets among `reviews`, all of which serve as history. `path` caches them."""
    if not path.exists():
        predictor = Predictor(options)
        history = ReviewTable(reviews[FIELDS].to_dict("records"))
        targets = reviews[reviews.is_target][FIELDS].to_dict("records")
        write_rows(predictor.predict(map(clean_review, targets), history, len(targets), use_rating=False), path)
    return pd.read_json(path, lines=True, dtype=False)


def compute_median_ratings(predictions: pd.DataFrame, default_rating: int) -> np.ndarray:
    """The median minimises the expected absolute error. A review with no text has no scores, and gets the default."""
    medians = predictions.rating_scores.map(lambda scores: np.searchsorted(np.cumsum(scores), 0.5) + 1, "ignore")
    return medians.fillna(default_rating).to_numpy(int)


def format_mean(values: np.ndarray, template: str) -> str:
    """The mean, with its 95% bootstrap interval."""
    interval = stats.bootstrap((values,), np.mean, n_resamples=1000, method="percentile", rng=0).confidence_interval
    return f"{values.mean():{template}} [{interval.low:{template}}, {interval.high:{template}}]"


def print_table(title: str, rows: dict[str, list[str]]) -> None:
    lines = [[title, *DOMAINS], ["---"] * (1 + len(DOMAINS)), *([name, *cells] for name, cells in rows.items())]
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", end="\n\n")


def print_summary_tables(targets: pd.DataFrame, summaries: dict[str, list[str]]) -> None:
    domain_masks = [(targets.domain == domain).to_numpy() for domain in DOMAINS]
    scores = {
        name: compute_rouge_scores(texts, list(targets.summary), use_stemmer=False)[..., 2]
        for name, texts in summaries.items()
    }
    rouge1, rouge_l = ({name: values[:, index] for name, values in scores.items()} for index in (0, 2))
    published = {name: [f"{value:.1f}" for value in values] for name, values in PUBLISHED_ROUGE1.items()}
    for title, table, first_rows in ("ROUGE-1", rouge1, published), ("ROUGE-L", rouge_l, {}):
        rows = {name: [f"{values[mask].mean():.2f}" for mask in domain_masks] for name, values in table.items()}
        print_table(title, first_rows | rows)
    pairs = [*((name, BASELINE) for name in summaries if name != BASELINE), ("hhrrs", SCORED_BASELINE)]
    print_table(
        "Paired difference in ROUGE-1",
        {
            f"{name} - {other}": [format_mean((rouge1[name] - rouge1[other])[mask], "+.1f") for mask in domain_masks]
            for name, other in pairs
        },
    )
    print_table(
        "Among the ten most frequent titles, %",
        {
            name: [f"{compute_top_ten_percentage(list(pd.Series(texts)[mask])):.1f}" for mask in domain_masks]
            for name, texts in ({"customers": list(targets.summary)} | summaries).items()
        },
    )


def print_rating_table(targets: pd.DataFrame, ratings: dict[str, np.ndarray]) -> None:
    rows = {name: [f"{value:.3f}" for value in values] for name, values in PUBLISHED_MAE.items()}
    for name, predicted in ratings.items():
        errors = (targets.rating - predicted).abs()
        rows[name] = [format_mean(errors[targets.domain == domain].to_numpy(), ".3f") for domain in DOMAINS]
    print_table("Rating MAE", rows)


def check_same_arguments(path: Path, arguments: dict[str, object]) -> None:
    """Records `arguments` in `path`, and exits if it holds others, since the results beside it would be reused."""
    record = json.dumps(arguments, sort_keys=True)
    if path.exists() and path.read_text() != record:
        raise SystemExit(f"{path.parent} was made with the arguments {path.read_text()}. Choose another OUTPUT_DIR.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(record)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pgraphrag", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--dtype", default="float32", choices=["auto", "float32", "bfloat16", "int8"])
    args, training_argv = parser.parse_known_args()
    flags = {"num_train_epochs": 1, "starter_corpus": False, **vars(get_flag_parser().parse_args(training_argv))}
    try:
        dev, test = (read_pgraphrag(args.pgraphrag, split) for split in ("dev", "test"))
    except FileNotFoundError as error:
        parser.error(f"PGRAPHRAG lacks {error.filename}.")
    output_directory = args.output_dir
    check_same_arguments(output_directory / "arguments.json", flags | {"dtype": args.dtype})

    for name, recipe_flags in SYSTEMS.items():
        train_model(output_directory / name, dev, recipe_flags | flags)
    fine_tuning = {"model_name_or_path": str(output_directory / "hhrrs"), "max_eval_samples": 0}
    rating_flags = {"frozen_encoder_share": 0, **flags, **fine_tuning}
    train_model(output_directory / RATING_SYSTEM, move_titles_into_texts(dev), rating_flags)

    predictions = {}
    for name in SYSTEMS:
        options = InferenceOptions(str(output_directory / name), dtype=args.dtype)
        predictions[name] = predict_targets(output_directory / f"{name}.jsonl", test, options)
    # The shortest possible summary, since only the rating is read.
    model_name = str(output_directory / RATING_SYSTEM)
    options = InferenceOptions(model_name, dtype=args.dtype, consensus=False, num_beams=1, max_length=3)
    path = output_directory / f"{RATING_SYSTEM}.jsonl"
    predictions[RATING_SYSTEM] = predict_targets(path, move_titles_into_texts(test), options)

    targets = test[test.is_target]
    summaries = {name: list(predictions[name].summary.fillna("")) for name in SYSTEMS}
    print_summary_tables(targets, {"first-words": list(targets.text.map(get_first_words)), **summaries})
    default_rating = int(dev.rating.median())
    names = (*SYSTEMS, RATING_SYSTEM)
    print_rating_table(targets, {name: compute_median_ratings(predictions[name], default_rating) for name in names})


if __name__ == "__main__":
    main()
