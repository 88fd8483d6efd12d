"""The peak memory of `hhrrs summarize` with one history, as its input grows.

python benchmarks/memory.py MODEL DATA_DIRECTORY [--rows 10000 100000]

A tiny model is sufficient. The input repeats the test split, with a number added to each text.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import pyarrow.parquet as pq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000, 100_000])
    args = parser.parse_args()
    reviews = pq.read_table(args.data / "test.parquet").to_pylist()
    for row_count in args.rows:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            for index, review in zip(range(row_count), cycle(reviews)):
                print(json.dumps(review | {"text": f"{index} {review['text'][:100]}"}, default=str), file=file)
            file.flush()
            flags = ["--history", str(args.data / "train.parquet"), "--max_length", "4", "--batch_size", "128"]
            command = [sys.executable, "-m", "modeling_hhrrs", "summarize", args.model, file.name, *flags]
            start_time = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("hhrrs summarize failed.")
        seconds = round(time.perf_counter() - start_time)
        print(json.dumps({"rows": row_count, "seconds": seconds, "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2)}))


if __name__ == "__main__":
    main()
