"""Measures the preparation of generated reviews and the selection of all their histories, at two sizes.

python benchmarks/prepare.py [--rows 1700000] [--format jsonl] [--train]

Prints one line of JSON for each task and size.
"""

import argparse
import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from modeling_hhrrs.reviews import EntityType

HISTORY_SIZES: dict[EntityType, int] = {"customer": 6, "product": 3}


def generate_reviews(row_count: int) -> Iterator[dict[str, object]]:
    """Reviews of 170 words in Amazon's layout. One in 17 is of the same product: 100,000 of 1.7 million."""
    generator = np.random.default_rng(0)
    words = ["".join(generator.choice(list("etaoinshrdlu"), size)) for size in generator.integers(2, 8, 5000)]
    phrases = [" ".join(generator.choice(words, 17)) for _ in range(5000)]
    for row, random_integers in enumerate(generator.integers(2**30, size=(row_count, 14))):
        customer, product, rating, day, *phrase_indices = random_integers.tolist()
        separator = "<br />" if row % 10 == 0 else " "
        yield {
            "reviewerID": f"A{customer % (row_count // 14):012}",
            "asin": f"B{product % (row_count // 34) if row % 17 else 0:09}",
            "reviewText": separator.join(phrases[index % 5000] for index in phrase_indices),
            "summary": phrases[phrase_indices[0] % 5000][:25],
            "overall": float(1 + rating % 5),
            "unixReviewTime": 1_000_000_000 + day % 5000 * 86400,
        }


def write_reviews(path: Path, row_count: int) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(review) + "\n" for review in generate_reviews(row_count))
        else:
            writer = csv.DictWriter(file, next(generate_reviews(row_count)))
            writer.writeheader()
            writer.writerows(generate_reviews(row_count))


def run_preparation(path: Path) -> dict[str, float]:
    # Imported here, so that the measurement includes the imports.
    from modeling_hhrrs.data.coverage import count_history_lengths
    from modeling_hhrrs.data.preparation import prepare_data, write_prepared
    from modeling_hhrrs.data.review_table import ReviewTable
    from modeling_hhrrs.data.splits import Split

    prepared = prepare_data(path, rule=Split())
    write_prepared(prepared, path.parent / "prepared")
    history = ReviewTable(prepared.splits["train"])
    entry_count = sum(
        int(count_history_lengths(table, history, entity_type, size).sum())
        for table in prepared.splits.values()
        for entity_type, size in HISTORY_SIZES.items()
    )
    return {"history_entries": entry_count}


def run_training_step(path: Path) -> dict[str, float]:
    """From the raw file to the end of the first step, including the save after it."""
    from modeling_hhrrs.training.runner import TrainingJob, run_training

    flags = {"max_steps": 1, "max_eval_samples": 0, "save_strategy": "no"}
    run_training(TrainingJob.from_flags({"data": str(path), "output_dir": str(path.parent / "run"), **flags}))
    return {}


TASKS = {"prepare": run_preparation, "train": run_training_step}


def measure_task(task: str, path: Path) -> dict[str, float]:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    metrics = TASKS[task](path)
    return {
        "seconds": round(time.perf_counter() - start_time, 1),
        "cpu_seconds": round(time.process_time() - start_cpu_time, 1),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
        **metrics,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_700_000)
    parser.add_argument("--format", choices=["jsonl", "csv"], default="jsonl")
    parser.add_argument("--train", action="store_true", help="Also measure the first training step on bart-base.")
    parser.add_argument("--measure", nargs=2, metavar=("TASK", "PATH"), help="Measure one task, in this process.")
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure_task(args.measure[0], Path(args.measure[1]))))
        return
    for row_count in args.rows // 10, args.rows:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"reviews.{args.format}")
            write_reviews(path, row_count)
            for task in TASKS if args.train and row_count == args.rows else ["prepare"]:
                # A separate process, so that the peak memory is the task's own.
                command = [sys.executable, __file__, "--measure", task, str(path)]
                metrics = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
                print(json.dumps({"task": task, "rows": row_count, "format": args.format} | metrics), flush=True)


if __name__ == "__main__":
    main()
