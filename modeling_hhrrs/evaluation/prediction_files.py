"""Files of predictions, from any system: reviews with a `predicted_summary`, a `predicted_rating`, or both."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Literal

from ..data.reading import Reader
from ..review_cleaning import MISSING_STRINGS, clean_rating
from ..reviews import FieldName, Prediction, Review, UserInputError

_COLUMN_NAMES = {"summary": "predicted_summary", "rating": "predicted_rating", "confidence": "summary_confidence"}
_OPTIONAL_KEY_FIELDS: tuple[FieldName, ...] = ("customer_id", "product_id", "time")
_BOOLEAN_COLUMNS: tuple[Literal["rating_used", "needs_review"], ...] = ("rating_used", "needs_review")
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def get_prediction_columns(prediction: Prediction) -> dict[str, object]:
    """The prediction under the names that it has in a file."""
    return {_COLUMN_NAMES.get(name, name): value for name, value in prediction.items()}


def read_predictions(path: str) -> tuple[list[Review], list[Prediction]]:
    """The reviews in a file, and the prediction for each."""
    reviews, predictions = [], []
    for row_number, (row, review) in enumerate(Reader(path), 1):
        reviews.append(review)
        try:
            predictions.append(_parse_prediction(row))
        except UserInputError as error:
            raise UserInputError(f"{path}: prediction {row_number:,}: {error}.") from None
    if not any(prediction["summary"] or prediction["rating"] for prediction in predictions):
        raise UserInputError(
            f"{path} has no predicted_summary or predicted_rating. hhrrs evaluate --output writes them."
        )
    return reviews, predictions


def _parse_prediction(row: Mapping[str, object]) -> Prediction:
    summary = row.get("predicted_summary")
    prediction: Prediction = {
        "summary": None if summary in (None, "") else str(summary),
        "rating": clean_rating(row.get("predicted_rating")),
        "balanced_rating": clean_rating(row.get("balanced_rating")),
    }
    if (confidence := _get_cell_text(row, "summary_confidence")) is not None:
        prediction["confidence"] = _parse_confidence(confidence)
    for name in _BOOLEAN_COLUMNS:
        if (text := _get_cell_text(row, name)) is not None:
            if text not in _BOOLEANS:
                raise UserInputError(f"{name} must be true or false, got {text[:40]!r}")
            prediction[name] = _BOOLEANS[text]
    return prediction


def _get_cell_text(row: Mapping[str, object], name: str) -> str | None:
    text = str(row.get(name)).strip().lower()
    return None if text in MISSING_STRINGS else text


def _parse_confidence(text: str) -> float:
    error = UserInputError(f"summary_confidence must be a number from 0 to 1, got {text[:40]!r}")
    try:
        confidence = float(text)
    except ValueError:
        raise error from None
    if not 0 <= confidence <= 1:
        raise error
    return confidence


def match_predictions(reviews: Sequence[Review], path: str) -> list[Prediction]:
    """The file's prediction for each review: the one for its text and, where several have that text, for its ids."""
    predictions_by_key: dict[tuple[object, ...], list[Prediction]] = defaultdict(list)
    for review, prediction in zip(*read_predictions(path), strict=True):
        distinct = predictions_by_key[(review["text"], *(review[name] for name in _OPTIONAL_KEY_FIELDS))]
        # Two distinct predictions for a key suffice to show a conflict.
        if not distinct or (len(distinct) == 1 and _is_conflict(prediction, distinct[0])):
            distinct.append(prediction)
    predictions = []
    for review in reviews:
        keys = product([review["text"]], *({review[name], None} for name in _OPTIONAL_KEY_FIELDS))
        matches = [prediction for key in keys for prediction in predictions_by_key.get(key, ())]
        if not matches or any(_is_conflict(prediction, matches[0]) for prediction in matches):
            problem = "predictions that differ, and no ids that distinguish them," if matches else "no prediction"
            raise UserInputError(f"{path} has {problem} for the review {review['text'][:60]!r}.")
        predictions.append(matches[0])
    return predictions


def _is_conflict(first: Prediction, second: Prediction) -> bool:
    """The confidences are not compared, since their last digits depend on the batch."""
    return {**first, "confidence": None} != {**second, "confidence": None}


def format_rating_warning(predictions: Sequence[Prediction], system_name: str) -> str | None:
    """The warning for scores of summaries that were chosen with the true rating, or None if none was."""
    count = sum(prediction.get("rating_used", False) for prediction in predictions)
    if not count:
        return None
    return (
        f"{count:,} of the {len(predictions):,} summaries of {system_name} were chosen with the review's true rating "
        "(use_rating). These scores do not follow the paper's protocol, in which the rating is unknown."
    )
