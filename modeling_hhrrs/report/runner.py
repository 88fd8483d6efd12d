"""`hhrrs report` as functions: reads the reviews, builds each product's report, and writes the file."""

import json
from collections import defaultdict
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path

import numpy as np
import pyarrow as pa
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from tqdm import tqdm

from ..data.near_copies import get_distinct_review_mask
from ..data.read_options import ReadOptions
from ..data.reading import Reader
from ..data.scales import check_scale, infer_scale, resolve_rating_scale
from ..data.tables import create_table
from ..data.writers import write_atomically
from ..history_timelines import get_timestamp
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..reviews import COLUMN_FIELDS, UserInputError
from ..runtime.loading import load_trained_model
from ..runtime.logging import log_message
from ..store.snapshot import StoreSnapshot, replace_rows
from .builder import build_product_reports, find_latest_period, sort_by_priority
from .encoders import TextEncoders, check_report_support
from .opinions import OpinionFinder
from .options import ReportOptions
from .schema import Report, ReportedReview

_FORMATS = (".html", ".json")


def create_report(
    model: HHRRSForConditionalGeneration | str | PathLike[str],
    data: object,
    read_options: ReadOptions | None = None,
    options: ReportOptions | None = None,
) -> Report:
    """Reports what the reviews in `data` say about each product, as `hhrrs report` does.

    Args:
        model: A trained model, or its directory or Hub repository.
        data: Anything that `load_reviews` reads.
        read_options: How to read `data`.
        options: The latest period's length, and the sentence encoder.
    """
    options = options or ReportOptions()
    if isinstance(model, str | PathLike):
        model = load_trained_model(fspath(model))
    check_report_support(model)
    reviews_by_product = _read_reviews_by_product(data, read_options or ReadOptions(), model)
    reviews = [review for product_reviews in reviews_by_product.values() for review in product_reviews]
    period = find_latest_period(np.array([get_timestamp(review.time) for review in reviews]), options.period_days)
    finder = OpinionFinder(TextEncoders(model, options.sentence_encoder))
    with tqdm(total=len(reviews), unit="review") as progress:
        products = list(build_product_reports(finder, reviews_by_product, period, progress.update))
    return {"products": sort_by_priority(products)}


def _read_reviews_by_product(
    data: object, options: ReadOptions, model: HHRRSForConditionalGeneration
) -> dict[str | None, list[ReportedReview]]:
    """Reads the distinct reviews of `data` that have a text, with any store of `options` applied."""
    model_scale = model.config.rating_scale
    scale = resolve_rating_scale(options.rating_scale, model_scale)
    options = replace(options, rating_scale=scale, model_columns=model.config.data_columns)
    store = StoreSnapshot(options.store) if options.store else None
    reader = Reader(data, store.add_alias_columns(options) if store else options)
    table = pa.concat_tables(map(reader.read_part_table, reader.source.parts))
    check_scale(reader.get_rating_scale() or infer_scale(table), model_scale)
    for message in (*(f"Not read: {name}." for name in reader.source.ignored_files), *reader.get_warnings()):
        log_message(message)
    if "product_id" not in reader.columns:
        log_message("No column is read as product_id, so all reviews count as one product's.")

    source_rows = np.arange(len(table))
    if store:
        changed_rows, posted_reviews = store.list_changes(table, reader.columns, model_scale)
        table, source_rows = replace_rows(table, changed_rows)
        table = pa.concat_tables([table, create_table(posted_reviews)])
        source_rows = np.pad(source_rows, (0, len(posted_reviews)))  # these have ids
    is_kept = get_distinct_review_mask(table)
    if not is_kept.any():
        raise UserInputError(f"None of the {len(table):,} rows has a text.")
    log_message(f"Reporting on {is_kept.sum():,} of {len(table):,} rows. Any others have no text, or are copies.")
    reviews_by_product = defaultdict(list)
    reviews = table.select(COLUMN_FIELDS).filter(is_kept).to_pylist()
    for review, row in zip(reviews, source_rows[is_kept].tolist(), strict=True):
        reviews_by_product[review["product_id"]].append(ReportedReview.from_review(review, row))
    return reviews_by_product


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise UserInputError(f"The output must be a file that ends in {' or '.join(_FORMATS)}, got {path}.")


def write_report(report: Report, path: str | PathLike[str]) -> None:
    """Writes `report` as one self-contained HTML page, or as JSON, by the suffix of `path`."""
    path = Path(path)
    check_report_path(path)
    if path.suffix.lower() == ".json":
        content = json.dumps(report, ensure_ascii=False, indent=2)
    else:
        loader = FileSystemLoader(Path(__file__).parent)
        environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        content = environment.get_template("template.html").render(report)
    with write_atomically(path) as (temporary_path,):
        temporary_path.write_text(content, encoding="utf-8")
