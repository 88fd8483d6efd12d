"""Times the server's start and its changes to the history, for stores of several sizes.

python benchmarks/store.py [--export_rows 170000] [--posted_counts 1000 10000 100000]

Prints one line of JSON for each size. The store is in the temporary directory, whose disk decides part of the time.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path

import pyarrow as pa
from prepare import generate_reviews

from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.data.review_table import clean_for_storage, clean_query
from modeling_hhrrs.reviews import Review, batched
from modeling_hhrrs.serving.store import ReviewStore

REPEAT_COUNT = 5


def time_median(function: Callable[..., object], arguments: Iterable[object]) -> float:
    """The median seconds of `function` over the first `REPEAT_COUNT` of `arguments`."""
    durations = []
    for argument in islice(arguments, REPEAT_COUNT):
        start_time = time.perf_counter()
        function(argument)
        durations.append(time.perf_counter() - start_time)
    return round(statistics.median(durations), 4)


def time_store(path: Path, export: pa.Table, reviews: list[Review]) -> dict[str, float]:
    """Posts all `reviews` but the last `REPEAT_COUNT`, restarts, and times each kind of change."""
    stored_reviews, new_reviews = reviews[:-REPEAT_COUNT], reviews[-REPEAT_COUNT:]
    with closing(ReviewStore(path)) as store:
        store.load_table(export, rating_scale=5)
        for batch in batched(stored_reviews, 256):
            store.add_reviews(batch)
    start_time = time.perf_counter()
    with closing(ReviewStore(path)) as store:
        store.load_table(export, rating_scale=5)
        start_seconds = round(time.perf_counter() - start_time, 1)
        deletions = ([clean_query({"review_id": review["review_id"]})] for review in new_reviews)
        return {
            "posted_reviews": len(stored_reviews),
            "megabytes": round(path.stat().st_size / 1e6, 1),
            "start_seconds": start_seconds,
            "post_seconds": time_median(store.add_reviews, ([review] for review in new_reviews)),
            "delete_seconds": time_median(store.delete_reviews, deletions),
            "erase_seconds": time_median(store.delete_customer, (review["customer_id"] for review in new_reviews)),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export_rows", type=int, default=170_000)
    parser.add_argument("--posted_counts", type=int, nargs="+", default=[1000, 10_000, 100_000])
    args = parser.parse_args()
    rows = generate_reviews(args.export_rows + max(args.posted_counts) + REPEAT_COUNT)
    table = read_table([row | {"review_id": f"r{index}"} for index, row in enumerate(rows)])
    for count in args.posted_counts:
        reviews = list(map(clean_for_storage, table.slice(args.export_rows, count + REPEAT_COUNT).to_pylist()))
        with tempfile.TemporaryDirectory() as directory:
            result = time_store(Path(directory, "store.sqlite"), table.slice(0, args.export_rows), reviews)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
