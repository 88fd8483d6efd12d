"""Checks the model of `make demo` on what a new user tries first, and exits with 1 if a check fails.

python benchmarks/demo_check.py run-demo

A title is positive if a sentiment classifier that knows nothing of HHRRS says so.
"""

import argparse
import re
import sys
from importlib.resources import files

from transformers import pipeline

from modeling_hhrrs import HHRRSPipeline, ReviewTable
from modeling_hhrrs.cli.demo import SAMPLE_PATH, STYLED_CUSTOMER_IDS
from modeling_hhrrs.runtime.loading import load_trained_model

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PRAISE_TEXTS = [
    "I love it! Best purchase I have made all year.",
    "Great quality and very comfortable. Would buy again.",
]
MIXED_TEXTS = [
    "The sound is excellent and they are very comfortable. The battery is terrible and dies after an hour.",
    "Beautiful room with a great view. The staff were rude and the street was noisy.",
]


def read_page_example() -> str:
    page = (files("modeling_hhrrs.serving") / "static/index.html").read_text(encoding="utf-8")
    return re.findall(r"<textarea[^>]*>(.*)</textarea>", page)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    history = ReviewTable(SAMPLE_PATH)
    summarize = HHRRSPipeline(load_trained_model(parser.parse_args().model), history)
    classify = pipeline("text-classification", SENTIMENT_MODEL)
    product_id = history.list_ids("product")[0]  # the one that the page opens with

    def write_titles(text: str, customer_ids: list[str | None], rating: int | None = None) -> list[str]:
        review = {"text": text, "product_id": product_id, "rating": rating}
        return [row["summary"] for row in summarize([review | {"customer_id": name} for name in customer_ids])]

    results = []
    for text in read_page_example(), *PRAISE_TEXTS:
        titles = list(dict.fromkeys(write_titles(text, history.list_ids("customer"))))
        results.append((all(row["label"] == "POSITIVE" for row in classify(titles)), f"positive: {titles}"))
    for text in MIXED_TEXTS:
        customer_ids = [*STYLED_CUSTOMER_IDS, None]
        for low, high in zip(write_titles(text, customer_ids, 1), write_titles(text, customer_ids, 5), strict=True):
            results.append((low != high, f"1 star: {low!r}, 5 stars: {high!r}"))
    for is_passed, description in results:
        print("pass" if is_passed else "FAIL", description)
    sys.exit(not all(is_passed for is_passed, _ in results))


if __name__ == "__main__":
    main()
