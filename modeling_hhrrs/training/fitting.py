"""The state that a model takes from its training data before the first step."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..configuration_hhrrs import HHRRSConfig
from ..data.scales import check_scale, infer_scale, resolve_rating_scale
from ..data.tables import count_values, list_ids
from ..data.trained_texts import add_trained_digests
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..processing_hhrrs import HHRRSProcessor
from ..reviews import UserInputError


def fit_to_reviews(
    model: HHRRSForConditionalGeneration,
    reviews: pa.Table,
    extra_history: pa.Table | None = None,
    starter_reviews: pa.Table | None = None,
) -> None:
    """Fits the rating prior, adds id embeddings, and records which reviews are read.

    Args:
        reviews: The training reviews.
        extra_history: Reviews that are not targets. The model reads their summaries, so evaluation must skip them too.
        starter_reviews: The starter corpus, if it is trained on too. Its ratings are the prior only if `reviews` have
            none.
    """
    config, summary_count = model.config, count_values(reviews, "summary")
    has_summaries = bool(summary_count) or starter_reviews is not None
    is_trained = config.rating_prior is not None or config.has_unrecorded_training or has_adapter(model)
    config.is_rating_only = not has_summaries and (config.is_rating_only or not is_trained)
    if model.is_recorded_before_adapter and _is_untrained_lora(model):
        config.has_unrecorded_training = False
    if starter_reviews is None:
        config.own_summary_count = None
    else:
        config.own_summary_count = (config.own_summary_count or 0) + summary_count
        _fit_rating_prior(config, starter_reviews)
    _fit_rating_prior(config, reviews)
    id_pairs = zip(list_ids(reviews, "customer"), list_ids(reviews, "product"), strict=True)
    model.add_ids({"customer_id": customer_id, "product_id": product_id} for customer_id, product_id in id_pairs)
    model.private_files = add_trained_digests(model.private_files, reviews)
    if extra_history is not None:
        model.private_files = add_trained_digests(model.private_files, extra_history)


def has_adapter(model: HHRRSForConditionalGeneration) -> bool:
    return hasattr(model, "peft_config")


def _is_untrained_lora(model: HHRRSForConditionalGeneration) -> bool:
    """Returns whether each LoRA matrix B of `model` still has its initial value of zero."""
    matrices = [parameter for name, parameter in model.named_parameters() if ".lora_B." in name]
    return bool(matrices) and not any(matrix.any() for matrix in matrices)


def check_rating_scales(
    config: HHRRSConfig, processor: HHRRSProcessor, reviews: pa.Table | None, declared_scale: int | None
) -> None:
    """Refuses a processor on another scale than the model's and, if the model is trained, such `reviews`."""
    if processor.rating_scale != config.rating_scale:
        raise UserInputError(
            f"The processor's rating_scale is {processor.rating_scale}, but the model's is {config.rating_scale}."
        )
    if reviews is not None and config.rating_prior is not None:
        data_scale = resolve_rating_scale(declared_scale, config.rating_scale) or infer_scale(reviews)
        check_scale(data_scale, config.rating_scale)


def _fit_rating_prior(config: HHRRSConfig, reviews: pa.Table) -> None:
    ratings = pc.drop_null(reviews["rating"]).to_numpy()
    if not len(ratings):
        return
    if ratings.max() > config.rating_scale:
        raise UserInputError(
            f"The data have ratings up to {ratings.max()}, but the model's rating_scale is {config.rating_scale}."
        )
    config.rating_prior = (np.bincount(ratings - 1, minlength=config.rating_scale) / len(ratings)).tolist()
