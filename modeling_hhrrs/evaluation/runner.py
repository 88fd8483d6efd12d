"""Scores a model, or a file of predictions, on held-out reviews."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

import pyarrow as pa
import torch

from ..data.overwriting import check_predictions_path
from ..data.preparation import prepare_data
from ..data.read_options import ReadOptions
from ..data.review_table import ReviewTable
from ..data.scales import check_scale
from ..data.splits import Split
from ..data.trained_texts import read_trained_digests
from ..data.writers import check_output_format, write_rows
from ..reviews import FIELDS, Prediction, UserInputError
from ..runtime.distributed import log_on_main_process, prepare_once
from ..runtime.logging import log_message
from .inference import InferenceOptions, Predictor
from .prediction_files import format_rating_warning, get_prediction_columns, match_predictions
from .report import Report, create_report
from .selection import Selection, add_unrecorded_digests, infer_trained_digests, select_reviews


@dataclass
class EvaluationJob:
    """The arguments of `hhrrs evaluate`."""

    data: str
    inference: InferenceOptions  # its `model` may also name a file of predictions
    read_options: ReadOptions = field(default_factory=ReadOptions)
    split: Literal["train", "validation", "test", "all"] | None = field(
        default=None, metadata={"help": "The reviews to score. Default: test."}
    )
    output: Path | None = field(
        default=None, metadata={"help": "Also write each review with its prediction to this file."}
    )


def run_evaluation(job: EvaluationJob) -> Report | None:
    """The report that `hhrrs evaluate` prints. For a model, it is None in every process but the main one."""
    if job.output:
        check_output_format(job.output)
        check_predictions_path(job.output, [job.data, job.inference.history], job.inference.model)
    return _evaluate_file(job) if Path(job.inference.model).is_file() else _evaluate_model(job)


def _evaluate_model(job: EvaluationJob) -> Report | None:
    predictor = Predictor(job.inference, job.read_options)
    model = predictor.model
    rule = Split(**model.config.data_split) if model.config.data_split and job.split != "all" else None
    prepared = prepare_once(
        lambda: prepare_data(
            job.data, predictor.read_options, rule, keep_near_copies=True, add_posted_reviews=not job.inference.history
        )
    )
    check_scale(prepared.rating_scale, model.config.rating_scale)
    log_on_main_process(prepared)
    predictor.report_missing_ids(prepared.report["columns"], job.data)
    explicit_history = predictor.read_history()[0] if job.inference.history else None
    trained_digests = read_trained_digests(model.private_files)
    if trained_digests is None and rule and prepared.rule and prepared.rule != rule:
        trained_digests = infer_trained_digests(prepared, rule)
    if model.config.has_unrecorded_training and job.split != "train":
        trained_digests = add_unrecorded_digests(trained_digests, prepared, explicit_history)
    selection = select_reviews(prepared, job.split, trained_digests)
    if selection.split == "all" and job.split != "all":
        log_on_main_process("The model has no split rule, so the data are scored as with --split all.")
    history = ReviewTable(selection.history if explicit_history is None else explicit_history)
    predictions = predict_reviews(predictor, selection.reviews, history)
    if not predictor.state.is_main_process:
        return None
    report = _report_predictions(
        job, predictions, selection, history, prepared.rating_scale, predictor.allow_later_reviews
    )
    return report | {"coverage": predictor.coverage.get_percentages()}


def _evaluate_file(job: EvaluationJob) -> Report:
    """Data that do not come split are split as `hhrrs prepare` does by default."""
    path = job.inference.model
    for option in fields(InferenceOptions):
        if option.name != "model" and getattr(job.inference, option.name) != option.default:
            raise UserInputError(f"--{option.name} applies to a model, but {path} is a file of predictions.")
    rule = None if job.split == "all" else Split()
    prepared = prepare_data(job.data, job.read_options, rule, keep_near_copies=True)
    log_message(prepared)
    selection = select_reviews(prepared, job.split)
    predictions = match_predictions(selection.reviews.to_pylist(), path)
    return _report_predictions(job, predictions, selection, ReviewTable(selection.history), prepared.rating_scale)


def _report_predictions(
    job: EvaluationJob,
    predictions: Sequence[Prediction],
    selection: Selection,
    history: ReviewTable,
    rating_scale: int | None,
    allow_later_reviews: bool = False,
) -> Report:
    """Writes `job.output`, and returns the report."""
    if job.output:
        pairs = zip(selection.reviews.select(FIELDS).to_pylist(), predictions, strict=True)
        write_rows((review | get_prediction_columns(prediction) for review, prediction in pairs), job.output)
    report: Report = {"split": selection.split, "left_out": selection.left_out}
    if warning := format_rating_warning(predictions, job.inference.model):
        log_message(warning)
        report["warning"] = warning
    return report | create_report(
        predictions,
        selection.reviews,
        history,
        rating_scale=rating_scale,
        allow_later_reviews=allow_later_reviews,
        is_held_out=selection.split != "train",
    )


def predict_reviews(predictor: Predictor, reviews: pa.Table, history: ReviewTable) -> list[Prediction]:
    """Predictions to be scored, with `balanced_rating`. `use_rating` is off unless the predictor's options set it."""
    model, use_rating = predictor.model, bool(predictor.options.use_rating)
    predictions = list(predictor.predict(reviews.to_pylist(), history, len(reviews), use_rating=use_rating))
    if model.config.rating_task and model.config.rating_prior is not None:
        logits = torch.tensor([prediction["rating_scores"] for prediction in predictions]).log()
        for prediction, rating in zip(predictions, model.predict_ratings(logits, True).tolist(), strict=True):
            prediction["balanced_rating"] = rating
    return predictions
