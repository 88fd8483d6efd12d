"""The trainer's evaluation: losses, summaries and ratings, with each review counted once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from transformers import EvalPrediction, Seq2SeqTrainingArguments, Trainer
from transformers.trainer_utils import PredictionOutput, denumpify_detensorize

from ..data.trained_texts import get_trained_mask, read_trained_digests
from ..layers import IGNORE_INDEX
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..reviews import UserInputError
from .dataset import ReviewDataset
from .losses import compute_mean_losses
from .settings import Keywords


@dataclass
class Evaluation:
    """The result of one pass over a data set. The arrays have a row for each review, in the data set's order.

    Args:
        outputs: The results of `predict_batch` by name.
        metrics: The built-in metrics, without a prefix.
        custom_metrics: Those of the user's `compute_metrics`.
    """

    dataset: ReviewDataset
    outputs: dict[str, np.ndarray]
    metrics: dict[str, float]
    custom_metrics: dict[str, float] = field(default_factory=dict)

    def get_prefixed_metrics(self, prefix: str) -> dict[str, float]:
        """Returns all metrics, named with `prefix`. A custom metric replaces a built-in one of the same name."""
        metrics = self.metrics | self.custom_metrics
        return {f"{prefix}_{name.removeprefix(f'{prefix}_')}": value for name, value in metrics.items()}

    def get_prediction_output(self, metrics: dict[str, float]) -> "ReviewPredictionOutput":
        # transformers' annotation omits that `predictions` is None under `prediction_loss_only`.
        output = ReviewPredictionOutput(self.outputs.get("token_ids"), self.outputs["labels"], metrics)  # type: ignore[arg-type]
        output.rating_logits, output.rating_labels = self.outputs.get("rating_logits"), self.outputs["rating_labels"]
        return output

    def get_held_out_metrics(self, model: HHRRSForConditionalGeneration) -> dict[str, float]:
        """Returns the built-in metrics, or none if `model` was trained on most of the evaluated reviews."""
        digests = read_trained_digests(model.private_files)
        is_trained = digests is not None and get_trained_mask(self.dataset.reviews, digests).mean() > 0.5
        return {} if is_trained else self.metrics


class ReviewEvalPrediction(EvalPrediction):
    """What `compute_metrics` gets: the summaries' token ids as `predictions` and `label_ids`, and the ratings."""

    def __init__(self, outputs: Mapping[str, np.ndarray]) -> None:
        super().__init__(outputs["token_ids"], outputs["labels"])
        self.rating_logits = outputs.get("rating_logits")  # (reviews, rating scale); None without the rating task
        self.rating_labels = outputs["rating_labels"]  # (reviews,), the rating minus 1, or -100


class ReviewPredictionOutput(PredictionOutput):
    """What `predict` returns: the three fields of `PredictionOutput`, and the attributes of `ReviewEvalPrediction`."""

    rating_logits: np.ndarray | None
    rating_labels: np.ndarray


def get_generation_options(args: Seq2SeqTrainingArguments, options: Mapping[str, object]) -> Keywords:
    """Returns the `options` that are not None, with the length and the number of beams of `args` as defaults."""
    defaults = {"num_beams": args.generation_num_beams}
    if options.get("max_new_tokens") is None:
        defaults["max_length"] = args.generation_max_length
    return {name: value for source in (defaults, options) for name, value in source.items() if value is not None}


def refuse_ignore_keys(name: str, keys: list[str] | None) -> None:
    if keys:
        raise UserInputError(f"{name} is not supported, since evaluation gathers only generated token ids; got {keys}.")


def predict_batch(
    model: HHRRSForConditionalGeneration,
    wrapped_model: nn.Module,
    inputs: Mapping[str, Tensor],
    generation_options: Keywords | None,
) -> dict[str, Tensor]:
    """Returns the targets, loss terms, rating logits and summaries of `inputs`, from one pass of the encoder.

    `generate` gets the encoder's output and nothing else, so a review's own rating cannot choose its summary.

    Args:
        wrapped_model: `model` inside any adapter or distributed wrapper.
        generation_options: The arguments of `generate`, or None to generate nothing.
    """
    outputs = wrapped_model(**inputs, return_logits=False)
    results = {
        "labels": inputs["labels"],
        "rating_labels": inputs["rating_labels"],
        "loss_sums": outputs.loss_sums,
        "loss_counts": outputs.loss_counts,
    }
    if outputs.rating_logits is not None:
        results["rating_logits"] = outputs.rating_logits.float()
    if generation_options is not None:
        if generation_options.get("use_rating"):
            raise UserInputError("HHRRSTrainer supports only use_rating=False, got True. Use hhrrs evaluate.")
        token_ids = model.generate(encoder_outputs=outputs.encoder_outputs, **generation_options)
        if not isinstance(token_ids, Tensor):
            raise UserInputError("HHRRSTrainer supports only return_dict_in_generate=False, got True.")
        if (sequence_count := len(token_ids) // len(inputs["labels"])) != 1:
            raise UserInputError(f"HHRRSTrainer supports only num_return_sequences=1, got {sequence_count}.")
        results["token_ids"] = token_ids
    return results


def score_outputs(
    model: HHRRSForConditionalGeneration,
    dataset: ReviewDataset,
    gathered: Mapping[str, np.ndarray],
    compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None,
) -> Evaluation:
    """Scores the `gathered` results of `predict_batch` on `dataset`, also with the user's `compute_metrics`."""
    outputs = {name: dataset.restore_order(values) for name, values in gathered.items()}
    evaluation = Evaluation(
        dataset, outputs, _compute_loss_metrics(model, outputs["loss_sums"], outputs["loss_counts"])
    )
    if (token_ids := outputs.get("token_ids")) is not None:
        outputs["token_ids"] = np.where(token_ids == IGNORE_INDEX, dataset.processor.tokenizer.pad_token_id, token_ids)
        evaluation.metrics |= _compute_prediction_metrics(model, dataset, outputs)
        if compute_metrics is not None:
            evaluation.custom_metrics = denumpify_detensorize(compute_metrics(ReviewEvalPrediction(outputs)))
    return evaluation


def _compute_loss_metrics(
    model: HHRRSForConditionalGeneration, sums: np.ndarray, counts: np.ndarray
) -> dict[str, float]:
    """Divides `sums` by `counts`. It omits each batch-dependent term of `model`, since `loss` ranks checkpoints."""
    terms = model.get_loss_terms()
    means = compute_mean_losses(terms, sums.sum(0, dtype=float).tolist(), counts.sum(0).tolist())
    weights = {f"{name}_loss": term.weight for name, term in terms.items() if not term.is_batch_dependent}
    metrics = {name: mean for name, mean in means.items() if name in weights}
    return metrics | {"loss": sum((weights[name] * mean for name, mean in metrics.items()), 0.0)}


def _compute_prediction_metrics(
    model: HHRRSForConditionalGeneration, dataset: ReviewDataset, outputs: Mapping[str, np.ndarray]
) -> dict[str, float]:
    from ..evaluation.metrics import compute_metrics  # slow to import

    columns: dict[str, list[str] | list[int]] = {"summary": dataset.processor.decode_summaries(outputs["token_ids"])}
    if "rating_logits" in outputs:
        rating_logits = torch.from_numpy(outputs["rating_logits"])
        columns["rating"] = model.predict_ratings(rating_logits).tolist()
        if model.config.rating_prior is not None:
            columns["balanced_rating"] = model.predict_ratings(rating_logits, balance_ratings=True).tolist()
    predictions = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    references = dataset.reviews.select(["summary", "rating"]).take(dataset.rows).to_pylist()
    return compute_metrics(predictions, references)


@contextmanager
def preserve_weights(trainer: Trainer) -> Iterator[None]:
    """Restores the weights of `trainer`, which transformers rounds in place for a half-precision evaluation."""
    model, args = trainer.model, trainer.args
    if model is None or trainer.is_in_train or not (args.bf16_full_eval or args.fp16_full_eval):
        yield
        return
    parameters = [(parameter, parameter.data) for parameter in model.parameters()]
    buffers = [(module, dict(module.named_buffers(recurse=False))) for module in model.modules()]
    try:
        yield
    finally:
        for parameter, data in parameters:
            parameter.data = data
        for module, named_buffers in buffers:
            for name, buffer in named_buffers.items():
                setattr(module, name, buffer)
