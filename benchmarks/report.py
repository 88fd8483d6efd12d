"""Measures `hhrrs report`.

python benchmarks/report.py space SPACE MODEL [--split dev]    # the digests' ROUGE
python benchmarks/report.py gap PGRAPHRAG MODEL SHEET.txt      # time, reversed ratings, and a sheet of points
python benchmarks/report.py read SHEET.txt                     # counts SHEET.labels
python benchmarks/report.py scaling                            # all but the encoders, on one large product

A reader labels the sheet by the instructions at its top.
"""

import argparse
import json
import lzma
import random
import re
import resource
import time
import tracemalloc
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
from pgraphrag import FIELDS, format_mean, read_pgraphrag
from rouge_score.rouge_scorer import RougeScorer

from modeling_hhrrs import create_report
from modeling_hhrrs.evaluation.inference import InferenceOptions, Predictor
from modeling_hhrrs.report.builder import Period, build_product_reports
from modeling_hhrrs.report.opinions import Opinions
from modeling_hhrrs.report.points import StatementTable
from modeling_hhrrs.report.schema import ProductReport, ReportedReview

GAP_REVIEW_COUNT, REVERSED_FRACTION = 10_000, 0.02
PRODUCT_COUNT, POINTS_PER_PRODUCT, MAX_COMPLAINT_COUNT, SHOWN_REVIEW_COUNT = 20, 5, 2, 8
MIN_SUPPORT_FRACTION = 0.75
INSTRUCTIONS = """Each section has a quote that a report lists as PRAISE or as a COMPLAINT, and reviews that it counts.
Label the section's number R if the quote is on the right side, and W if it is on the other one or is no opinion.
Label each review's id Y if that review makes the quote's point, in any words, and N if it does not.
Write a line for each section, such as "0=R 0a=Y 0b=N"."""


def score_digests(args: argparse.Namespace) -> None:
    splits = dict(map(str.split, (args.space / "space_summ_splits.txt").read_text().splitlines()))
    hotels = json.loads(lzma.decompress((args.space / "space_summ.json.xz").read_bytes()))
    hotels = {hotel["entity_id"]: hotel for hotel in hotels if splits[hotel["entity_id"]] == args.split}
    reviews = [
        {"product_id": hotel_id, "text": " ".join(review["sentences"]), "rating": review["rating"]}
        for hotel_id, hotel in hotels.items()
        for review in hotel["reviews"]
    ]
    products = create_report(Predictor(InferenceOptions(args.model, dtype=args.dtype)).model, reviews)["products"]
    result = {"split": args.split, "words": np.mean([len(product["digest"].split()) for product in products])}
    for name in "rouge1", "rouge2", "rougeL":
        scorer = RougeScorer([name], use_stemmer=True)
        scores = [
            [scorer.score(reference, product["digest"])[name].fmeasure for reference in references]
            for product in products
            for references in [hotels[product["product_id"]]["summaries"]["general"]]
        ]
        result[name] = format_mean(100 * np.mean(scores, axis=1), ".1f")
    print(json.dumps(result))


def measure_gap(args: argparse.Namespace) -> None:
    reviews = read_pgraphrag(args.pgraphrag, args.split).query("domain == 'gap' and text != ''")
    reviews = reviews.sample(min(GAP_REVIEW_COUNT, len(reviews)), random_state=0)[FIELDS].reset_index(drop=True)
    reviews.index += 1  # the report's row numbers
    reversed_rows = reviews[reviews.rating != 3].sample(round(REVERSED_FRACTION * len(reviews)), random_state=0).index
    reviews.loc[reversed_rows, "rating"] = 6 - reviews.rating[reversed_rows]

    start_time = time.perf_counter()
    products = create_report(Predictor(InferenceOptions(args.model, dtype=args.dtype)).model, reviews)["products"]
    result = {"reviews": len(reviews), "dtype": args.dtype, "seconds": round(time.perf_counter() - start_time)}
    result["peak_gb"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 1)
    mismatches = pd.DataFrame(item for product in products for item in product["rating_mismatches"])
    is_reversed = mismatches.sort_values("probability").review_id.isin(reversed_rows)
    result |= {"reversed": len(reversed_rows), "listed": len(mismatches), "reversed_listed": int(is_reversed.sum())}
    print(json.dumps(result | {"reversed_in_equally_long_list": int(is_reversed[: len(reversed_rows)].sum())}))
    args.sheet.with_suffix(".json").write_text(json.dumps({"products": products}))
    write_sheet(args.sheet, products, reviews.text)


def write_sheet(path: Path, products: Sequence[ProductReport], texts: pd.Series) -> None:
    """Writes the most frequent points of the products with most reviews, each with a sample of its counted reviews."""
    rng, points = random.Random(0), []
    for product in sorted(products, key=lambda product: -product["review_count"])[:PRODUCT_COUNT]:
        complaints = [("COMPLAINT", point) for point in product["complaints"][:MAX_COMPLAINT_COUNT]]
        points += [*complaints, *(("PRAISE", point) for point in product["praise"])][:POINTS_PER_PRODUCT]
    sections = [INSTRUCTIONS]
    for number, (side, point) in enumerate(rng.sample(points, len(points))):
        other_ids = [review_id for review_id in point["review_ids"] if review_id != point["quote_review_id"]]
        shown_ids = rng.sample(other_ids, min(len(other_ids), SHOWN_REVIEW_COUNT))
        lines = [f"{number}{chr(97 + index)}\t{' '.join(texts[row].split())}" for index, row in enumerate(shown_ids)]
        sections.append("\n".join([f"## {number} {side}: {point['quote']}", *lines]))
    path.write_text("\n\n".join(sections), encoding="utf-8")


def print_reading(args: argparse.Namespace) -> None:
    entries = re.findall(r"(\d+)([a-z]?)=([RWYN])", args.sheet.with_suffix(".labels").read_text())
    labels = pd.DataFrame(entries, columns=["point", "review", "label"]).set_index("point")
    is_right, is_support = labels.query("review == ''").label == "R", labels.query("review != ''").label == "Y"
    support = is_support.groupby("point").mean()
    result = {"points": len(is_right), "right_side": int(is_right.sum())}
    result["right_and_supported"] = int((is_right & (support >= MIN_SUPPORT_FRACTION)).sum())
    result["right_and_supported_by_all"] = int((is_right & (support == 1)).sum())
    print(json.dumps(result | {"reviews": len(is_support), "supporting_reviews": int(is_support.sum())}))


def measure_scaling(args: argparse.Namespace) -> None:
    """Times one product's report from random opinions: a statement of each kind in each review, on 50 topics."""
    rng, start = np.random.default_rng(0), datetime(2024, 1, 1)
    topics = rng.standard_normal((50, 384), np.float32)
    for count in 10_000, 100_000:
        vectors = topics[rng.integers(50, size=count)] + 0.4 * rng.standard_normal((count, 384), np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        table = StatementTable(np.full(count, "a b c", object), np.arange(count), np.ones(count, bool), vectors)
        opinions = Opinions(rng.dirichlet(np.ones(5), count), table, table)
        finder = SimpleNamespace(find_opinions=lambda *_, opinions=opinions: opinions)
        reviews = [ReportedReview(row, "a b c", None, 5, start + timedelta(row % 366)) for row in range(count)]
        period = Period(datetime(2024, 10, 1).date(), datetime(2024, 12, 31).date())
        tracemalloc.start()
        start_time = time.perf_counter()
        list(build_product_reports(finder, {"product": reviews}, period))
        seconds, (_, peak_bytes) = time.perf_counter() - start_time, tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(json.dumps({"reviews": count, "seconds": round(seconds, 1), "added_mb": round(peak_bytes / 1e6)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    space, gap, read, scaling = (commands.add_parser(name) for name in ("space", "gap", "read", "scaling"))
    space.add_argument("space", type=Path)
    space.add_argument("--split", choices=["dev", "test"], default="test")
    gap.add_argument("pgraphrag", type=Path)
    gap.add_argument("--split", choices=["dev", "train"], default="train")
    for command in space, gap:
        command.add_argument("model")
        command.add_argument("--dtype", choices=["float32", "int8"], default="float32")
    for command in gap, read:
        command.add_argument("sheet", type=Path)
    for command, run in (space, score_digests), (gap, measure_gap), (read, print_reading), (scaling, measure_scaling):
        command.set_defaults(run=run)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
