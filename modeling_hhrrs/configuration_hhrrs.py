"""The model's settings: BART's, plus one switch for each part of HHRRS."""

import math
from typing import TYPE_CHECKING

from huggingface_hub.dataclasses import strict
from transformers import BartConfig

from .reviews import EntityType, UserInputError

# Version 3 keeps the customer digests in a private file. Weights that hold them, as earlier ones do, load unchanged.
# Version 4 can hold summary statistics. A checkpoint without them predicts as it did.
# Version 5 can hold copy counts and the modules of the paper's baselines, which earlier code would ignore.
# Version 6 hashes words by their letters' order, and ties the customer ids file to its weights.
FORMAT_VERSION = 6
# The values that reproduce version 1, for the settings that version 2 added.
VERSION_1_SETTINGS = {"isolated_review": False, "habits_only": False, "ordinal_weight": 0, "consensus": False}
# Likewise for version 4. They are also the defaults.
VERSION_4_SETTINGS = {
    "dual_view": False,
    "joint_rating_head": False,
    "memory_network": False,
    "genericity_weight": 0.01,
    "copy_weight": 0,
}
TASK = "review-summarization"

_MINIMUM_VALUES = {
    "rating_scale": 2,
    "embedding_size": 1,
    "rgcn_layers": 0,
    "history_encoder_layers": -1,
    "contrastive_weight": 0,
    "rating_weight": 0,
    "ordinal_weight": 0,
    "genericity_weight": 0,
    "copy_weight": 0,
}
# For each of these fields, the values that others must have unless it is false or 0.
_REQUIRED_VALUES: dict[str, dict[str, bool | int]] = {
    "dual_view": {"rating_task": True, "joint_rating_head": False},
    "joint_rating_head": {"rating_task": True, "rating_bias": False},
    "memory_network": {"mixed_graph": True, "rgcn_layers": 0, "rating_embedding": False},
    "copy_weight": {"summary_statistics": True},
}


@strict
class HHRRSConfig(BartConfig):
    """Configuration of `HHRRSForConditionalGeneration`: the fields of `BartConfig`, and those below.

    The defaults are the default recipe; `configuration/paper.yaml` turns them into the paper's model.

    Args:
        customer_graph: Whether the model reads the customer's history.
        product_graph: Whether the model reads the product's history.
        mixed_graph: Whether both histories form one graph, which has no contrastive loss.
        rgcn_layers: The number of RGCN layers for each graph. 0 leaves the RGCN out.
        time_edges: Whether an edge links reviews that are adjacent in time.
        rating_edges: Whether an edge links reviews of equal rating.
        rating_embedding: Whether a node's features include an embedding of its rating.
        rating_task: Whether the model predicts the rating.
        sentiment_gate: Whether the pooled sentiment vector is added to the decoder's output, through a gate.
        embedding_size: The width of the id and rating embeddings.
        mean_pooling: Whether a text's vector is the mean of its token states, rather than its first token's state.
        history_encoder_layers: The number of encoder layers that encode a node's text. 0 uses the embeddings alone,
            and -1 all layers.
        phrase_bias: Whether token counts over the histories' summaries shift the token logits.
        rating_bias: Whether rating counts over the histories shift the rating logits.
        isolated_review: Whether the review's tokens are masked from attending to the customer's earlier summaries.
        habits_only: Whether the decoder attends only to those tokens of earlier summaries that the customer repeats.
        dual_view: Whether a second rating classifier reads the decoder's states in training, with an inconsistency
            loss between the two classifiers.
        joint_rating_head: Whether the rating classifier reads the decoder's states as well as the encoder's.
        memory_network: Whether a memory network reads the histories, in place of the graphs.
        history_gradients: Whether gradients flow into the encoder through the nodes.
        contrastive_weight: The weight of the contrastive loss, the paper's alpha.
        contrastive_dropout: The dropout rate that makes a graph vector's positive view.
        contrastive_temperature: The temperature of the contrastive loss. None means `d_model / 4`.
        rating_weight: The weight of the rating loss.
        ordinal_weight: The weight of the ordinal term within the rating loss, in training only.
        consensus: Whether `generate` reranks the finished beams.
        summary_statistics: Whether training fits the statistics by which the reranker avoids generic summaries,
            and those that contradict the rating.
        genericity_weight: The weight of the reranker's penalty for a summary that could head any review.
        copy_weight: The weight of the reranker's bonus for the review's words that customers often copy into a summary.
            Above 0, the summary statistics count such copies.
        rating_scale: The highest rating. The lowest is 1.
        rating_prior: Each rating's fraction of the training data, or None before training.
        num_customers: The number of customers that have an embedding.
        num_products: The number of products that have an embedding.
        data_split: The settings by which the training data were split, so that evaluation can repeat the split.
        data_columns: The `--columns` mapping that the model was trained with. Prediction applies it to files that have
            those columns.
        languages: The language codes for the model card, or None if they are unknown.
        has_summary_statistics: Whether the checkpoint holds fitted summary statistics.
        has_outdated_statistics: Whether those were fitted in format version 4 or 5, so that they must not be published.
        has_unrecorded_training: Whether another trainer than `HHRRSTrainer` has trained the weights, so that the
            record of the training reviews is incomplete.
        is_rating_only: Whether no training review had a summary. The pipeline then gives none.
        customer_id_keys: A random number for each addition of customers. The customer ids file must have one of them.
        confidence_weights: The logistic regression from the reranker's features to a summary's confidence, or None.
        confidence_coverage: Rows of `min_confidence`, `coverage` and `rouge1` on the validation reviews, or None.
        format_version: The version of the checkpoint format. An older one is migrated on loading, and a newer one is
            refused.
    """

    model_type = "hhrrs"
    keys_to_ignore_at_inference = [
        "cache",
        "past_key_values",
        "encoder_outputs",
        "encoder_last_hidden_state",
        "loss_sums",
        "loss_counts",
        "history_attention",
    ]

    # Architecture
    customer_graph: bool = True
    product_graph: bool = True
    mixed_graph: bool = False
    rgcn_layers: int = 2
    time_edges: bool = True
    rating_edges: bool = True
    rating_embedding: bool = True
    rating_task: bool = True
    sentiment_gate: bool = True
    embedding_size: int = 32
    mean_pooling: bool = True
    history_encoder_layers: int = 0
    phrase_bias: bool = True
    rating_bias: bool = True
    isolated_review: bool = True
    habits_only: bool = True

    # The mechanisms of the paper's baselines
    dual_view: bool = False
    joint_rating_head: bool = False
    memory_network: bool = False

    # Training
    history_gradients: bool = False
    contrastive_weight: float | int = 0.1
    contrastive_dropout: float | int = 0.6
    contrastive_temperature: float | int | None = None
    rating_weight: float | int = 1.0
    ordinal_weight: float | int = 4.0

    # Decoding
    consensus: bool = True
    summary_statistics: bool = True
    genericity_weight: float | int = 0.01
    copy_weight: float | int = 0

    # Taken from the training data
    rating_scale: int = 5
    rating_prior: list[float] | None = None
    num_customers: int = 0
    num_products: int = 0
    data_split: dict | None = None
    data_columns: str | None = None
    languages: list[str] | None = None
    has_summary_statistics: bool = False
    has_outdated_statistics: bool = False
    has_unrecorded_training: bool = False
    is_rating_only: bool = False
    customer_id_keys: list[int] | None = None
    confidence_weights: list[float] | None = None
    confidence_coverage: list[dict] | None = None

    format_version: int = FORMAT_VERSION

    if TYPE_CHECKING:
        # BART declares these as optional, but cannot be built without them.
        d_model: int = 1024
        decoder_attention_heads: int = 16
        dropout: float = 0.1
        pad_token_id: int = 1
        bos_token_id: int = 0
        eos_token_id: int = 2
        # The base class's attribute hooks would make a type checker accept any misspelt field.
        __getattribute__ = object.__getattribute__
        __setattr__ = object.__setattr__

    def __post_init__(self, **kwargs: object) -> None:
        if self.format_version > FORMAT_VERSION:
            raise UserInputError(
                f"This checkpoint has format version {self.format_version}, but this code reads versions up to "
                f"{FORMAT_VERSION}. Upgrade hhrrs to load it."
            )
        if self.format_version == 1:
            self.update(VERSION_1_SETTINGS)
        if self.format_version < 6:
            self.customer_id_keys = [0]  # the key of a file that has none
            has_no_summary_column = "summary=" in (self.data_columns or "").split(",")
            self.is_rating_only = has_no_summary_column and self.summary_statistics and not self.has_summary_statistics
        self.format_version = FORMAT_VERSION
        model_type = kwargs.pop("model_type", self.model_type)
        if model_type not in ("bart", HHRRSConfig.model_type, self.model_type):
            raise UserInputError(f"The checkpoint's model_type must be 'bart' or 'hhrrs', got {model_type!r}.")
        super().__post_init__(**kwargs)
        # Saving registers one Auto class only, so the whole map is set here.
        model_reference = "modeling_hhrrs.HHRRSForConditionalGeneration"
        self.auto_map = {
            "AutoConfig": "configuration_hhrrs.HHRRSConfig",
            "AutoModel": model_reference,
            "AutoModelForSeq2SeqLM": model_reference,
            "AutoProcessor": "processing_hhrrs.HHRRSProcessor",
        }
        self.custom_pipelines = {TASK: {"impl": "pipeline_hhrrs.HHRRSPipeline", "pt": ["AutoModelForSeq2SeqLM"]}}

    def validate_ranges(self) -> None:
        """Called by `@strict` on creation, and by the model, since `from_pretrained` sets fields afterwards."""
        for name, minimum in _MINIMUM_VALUES.items():
            if getattr(self, name) < minimum:
                raise UserInputError(f"{name} must be at least {minimum}, got {getattr(self, name)}.")
        for name in "rating_prior", "confidence_weights":
            if not all(map(math.isfinite, getattr(self, name) or ())):
                raise UserInputError(f"{name} must be finite, got {getattr(self, name)}.")
        if not 0 <= self.contrastive_dropout < 1:
            raise UserInputError(f"contrastive_dropout must be at least 0 and below 1, got {self.contrastive_dropout}.")
        if self.contrastive_temperature is not None and self.contrastive_temperature <= 0:
            raise UserInputError(f"contrastive_temperature must be above 0, got {self.contrastive_temperature}.")
        if self.rgcn_layers and not (self.time_edges or self.rating_edges):
            raise UserInputError(
                f"rgcn_layers={self.rgcn_layers} needs time_edges or rating_edges, but both are false. "
                "To leave the RGCN out, set rgcn_layers to 0."
            )
        for switch, required_values in _REQUIRED_VALUES.items():
            for name, value in required_values.items():
                if getattr(self, switch) and getattr(self, name) != value:
                    raise UserInputError(
                        f"{switch}={getattr(self, switch)} needs {name}={value}, got {getattr(self, name)}."
                    )
        if self.memory_network and not self.entity_types:
            raise UserInputError("memory_network=True needs customer_graph or product_graph, but both are false.")

    @property
    def entity_types(self) -> list[EntityType]:
        """The entity types whose histories the model reads, in the order of the input tensors."""
        is_enabled: dict[EntityType, bool] = {"customer": self.customer_graph, "product": self.product_graph}
        return [entity_type for entity_type in is_enabled if is_enabled[entity_type]]

    @property
    def num_graphs(self) -> int:
        return min(len(self.entity_types), 1) if self.mixed_graph else len(self.entity_types)

    @property
    def has_encoder_rating_head(self) -> bool:
        return self.rating_task and not self.joint_rating_head

    @property
    def has_contrastive_loss(self) -> bool:
        return self.num_graphs == 2 and self.contrastive_weight > 0


HHRRSConfig.register_for_auto_class()
