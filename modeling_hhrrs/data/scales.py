"""Infers and checks rating scales. A scale starts at 1, and is identified by its highest rating."""

import argparse

import pyarrow as pa
import pyarrow.compute as pc

from ..reviews import UserInputError

_MIN_HIGH_FRACTION = 0.05  # of ratings above 5, on a scale of 10


def parse_rating_scale(text: str) -> int:
    max_rating = text.removeprefix("1-")
    if not max_rating.isdecimal() or not 2 <= int(max_rating) <= 100:
        raise argparse.ArgumentTypeError(f"expected the highest rating, from 2 to 100, as in 7 or 1-7, got {text!r}")
    return int(max_rating)


def infer_scale(table: pa.Table) -> int | None:
    """5 or 10, whichever the ratings fit, or None if there are none."""
    ratings = pc.drop_null(table["rating"]).to_numpy()
    if not len(ratings):
        return None
    high_count = int((ratings > 5).sum())
    # A few ratings above 5 are more likely errors on a scale of 5 than evidence of a scale of 10.
    if ratings.max() > 10 or 0 < high_count < _MIN_HIGH_FRACTION * len(ratings):
        raise UserInputError(
            f"The ratings fit neither 1-5 nor 1-10: {high_count:,} of {len(ratings):,} are above 5, and the highest is "
            f"{ratings.max()}. Pass the highest possible rating as --rating_scale; any rating above it is then named."
        )
    return 10 if high_count else 5


def infer_scale_with_outliers(table: pa.Table, max_outlier_fraction: float) -> int | None:
    """5 or 10 if some ratings, but less than `max_outlier_fraction` of them, exceed that scale. Otherwise None."""
    ratings = pc.drop_null(table["rating"]).to_numpy()
    for scale in (5, 10):
        outlier_count = (ratings > scale).sum()
        if outlier_count < max_outlier_fraction * len(ratings):
            return scale if outlier_count else None
        if (ratings > 5).sum() < _MIN_HIGH_FRACTION * len(ratings):
            break
    return None


def resolve_rating_scale(explicit_scale: int | None, model_scale: int) -> int | None:
    """The scale on which to read data for a trained model, or None to infer it. Only 5 and 10 can be inferred."""
    return explicit_scale or (None if model_scale in (5, 10) else model_scale)


def check_scale(data_scale: int | None, model_scale: int) -> None:
    if data_scale is not None and data_scale != model_scale:
        remedy = f" If they are on its scale, pass --rating_scale {model_scale}." if data_scale < model_scale else ""
        raise UserInputError(
            f"The data are on the rating scale 1-{data_scale}, but the model is on 1-{model_scale}.{remedy}"
        )
