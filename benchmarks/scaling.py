"""Measures worst-case inputs at one and ten times a size, each in a separate process.

python benchmarks/scaling.py [CASE ...] [--timeout 120]

Prints one line of JSON for each: the task's CPU time, and how far it raised the process's peak memory.
"""

import argparse
import gzip
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np

from modeling_hhrrs.data.preparation import prepare_data
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.data.review_table import ReviewTable
from modeling_hhrrs.data.splits import Split
from modeling_hhrrs.evaluation.prediction_files import match_predictions
from modeling_hhrrs.review_cleaning import clean_review, clean_text
from modeling_hhrrs.reviews import UserInputError

Task = Callable[[], object]


def write_json_lines(path: Path, rows: Iterable[dict[str, object]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def create_unclosed_tag(size: int, directory: Path) -> Task:
    return lambda: clean_text("<a x=" + " " * size)


def create_combining_marks(size: int, directory: Path) -> Task:
    return lambda: clean_text("a" + "\u0301\u0316" * (size // 2))


def create_new_json_keys(size: int, directory: Path) -> Task:
    path = write_json_lines(directory / "a.jsonl", ({"text": f"review {i}", f"key{i}": 1} for i in range(size)))
    return lambda: read_table(path)


def create_csv_columns(size: int, directory: Path) -> Task:
    names = (np.base_repr(i, 36) for i in range(size))  # short enough for the header's length limit
    (directory / "a.csv").write_text("text," + ",".join(names) + "\nreview" + ",1" * size)
    return lambda: read_table(directory / "a.csv")


def create_equal_predictions(size: int, directory: Path) -> Task:
    rows = [{"text": "Good", "customer_id": f"c{i}", "predicted_summary": f"summary {i}"} for i in range(size)]
    path, reviews = write_json_lines(directory / "a.jsonl", rows), list(map(clean_review, rows))
    return lambda: match_predictions(reviews, str(path))


def create_table_additions(size: int, directory: Path) -> Task:
    """Anonymous reviews of one product, in random order of time."""
    times = (datetime(2020, 1, 1) + timedelta(seconds=i * 7919 % size) for i in range(size))
    reviews = [{"product_id": "p", "text": f"review {i}", "time": time} for i, time in enumerate(times)]
    table = ReviewTable()
    return lambda: list(map(table.add, reviews))


def create_repost_candidates(size: int, directory: Path) -> Task:
    """Reviews by one customer of one product."""
    rows = ({"customer_id": "c", "product_id": "p", "text": f"review {i}"} for i in range(size))
    path = write_json_lines(directory / "a.jsonl", rows)
    return lambda: prepare_data(path, rule=Split())


def create_compressed_json(size: int, directory: Path) -> Task:
    """A list whose one review has `size` million characters."""
    members = [gzip.compress(b'[{"text": "'), gzip.compress(b"x" * 10**6) * size, gzip.compress(b'"}]')]
    (directory / "a.json.gz").write_bytes(b"".join(members))
    return lambda: read_table(directory / "a.json.gz")


def create_generation_option(name: str, size: int, directory: Path) -> Task:
    from modeling_hhrrs import HHRRSConfig, HHRRSForConditionalGeneration

    model = HHRRSForConditionalGeneration(HHRRSConfig(d_model=16, encoder_layers=1, decoder_layers=1)).eval()
    inputs = {"input_ids": model.dummy_inputs["input_ids"], name: size}
    return lambda: model.generate(**inputs)


CASES = {
    "unclosed_tag": (create_unclosed_tag, 40_000),
    "combining_marks": (create_combining_marks, 99_000),
    "new_json_keys": (create_new_json_keys, 2_000),
    "csv_columns": (create_csv_columns, 20_000),
    "equal_predictions": (create_equal_predictions, 2_000),
    "table_additions": (create_table_additions, 10_000),
    "repost_candidates": (create_repost_candidates, 2_000),
    "compressed_json": (create_compressed_json, 60),
    "max_length": (partial(create_generation_option, "max_length"), 100_000),
    "length_penalty": (partial(create_generation_option, "length_penalty"), 1_000),
    "num_beams": (partial(create_generation_option, "num_beams"), 20_000),
}


def measure_case(case: str, size: int, timeout: int) -> dict[str, object]:
    read_table(["Loads the modules that pyarrow imports on first use."])
    with tempfile.TemporaryDirectory() as directory:
        task, is_refused = CASES[case][0](size, Path(directory)), False
        start_peak, start_time = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        cpu_limit = int(start_time) + 1 + timeout
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_limit, cpu_limit))
        try:
            task()
        except UserInputError:
            is_refused = True
        cpu_seconds = time.process_time() - start_time
    added_peak_mb = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start_peak) * 1024 / 1e6
    return {"cpu_seconds": round(cpu_seconds, 4), "added_peak_mb": round(added_peak_mb), "refused": is_refused}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", metavar="CASE", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--timeout", type=int, default=120, help="CPU seconds for one measurement.")
    parser.add_argument("--size", type=int, help="Measure the first CASE at this size, in this process.")
    args = parser.parse_args()
    if args.size:
        print(json.dumps(measure_case(args.cases[0], args.size, args.timeout)))
        return
    for case in args.cases:
        for size in CASES[case][1], 10 * CASES[case][1]:
            command = [sys.executable, __file__, case, "--size", str(size), "--timeout", str(args.timeout)]
            process = subprocess.run(command, stdout=subprocess.PIPE)
            if process.returncode > 0:
                sys.exit(process.returncode)
            result = (
                json.loads(process.stdout) if process.returncode == 0 else {"killed": True, "timeout": args.timeout}
            )
            print(json.dumps({"case": case, "size": size} | result), flush=True)


if __name__ == "__main__":
    main()
