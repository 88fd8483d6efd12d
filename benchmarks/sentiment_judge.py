"""How the sentiment judge of `hhrrs evaluate` behaves on few reviews. It reads customers' own summaries, and no model.

python benchmarks/sentiment_judge.py DATA [DATA ...]

For each size, prints one line of JSON with means over random samples of DATA's reviews.
"""

import argparse
import json

import numpy as np

from modeling_hhrrs.data.preparation import prepare_data
from modeling_hhrrs.evaluation.summary_quality import compute_positive_rates, get_polarities

REVIEW_COUNTS = (400, 1000, 4000)
SAMPLE_COUNT = 10


def measure_judge(data: str) -> None:
    prepared = prepare_data(data, required=("text", "summary", "rating"), keep_near_copies=True)
    rating_scale = prepared.rating_scale or 5
    rows = [
        row for table in prepared.splits.values() for row in table.select(["summary", "rating"]).drop_null().to_pylist()
    ]
    summaries, ratings = np.array([row["summary"] for row in rows], object), np.array([row["rating"] for row in rows])
    is_high_rated = get_polarities(ratings, rating_scale) > 0
    rng = np.random.default_rng(0)
    for review_count in REVIEW_COUNTS:
        results = []
        for _ in range(SAMPLE_COUNT):
            sample, other_rows = np.split(rng.permutation(len(rows)), [review_count])
            # A system that always contradicts a low rating: it copies the summary of an unseen high-rated review.
            contradictions = summaries[rng.choice(other_rows[is_high_rated[other_rows]], review_count)]
            rates = compute_positive_rates(
                contradictions.tolist(), summaries[sample].tolist(), ratings[sample].tolist(), rating_scale
            )
            if rates is not None:
                results.append([rates["rows"], rates["customers"], rates["predicted"]])
        line: dict[str, object] = {"data": data, "reviews": review_count, "null_results": SAMPLE_COUNT - len(results)}
        if results:
            means = np.mean(results, axis=0).round(1).tolist()
            line |= dict(zip(("low_rated", "positive_own", "positive_high_rated"), means, strict=True))
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="DATA", nargs="+")
    for name in parser.parse_args().data:
        measure_judge(name)
