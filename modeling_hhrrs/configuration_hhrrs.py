"""The model's settings: BART's, plus one switch for each part of HHRRS."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, TypeVar

from huggingface_hub.dataclasses import strict
from transformers import BartConfig

from .reviews import EntityType, UserInputError

Value = TypeVar("Value")

# Version 3 keeps the customer digests in a private file. Weights that hold them, as earlier ones do, load unchanged.
# Version 4 can hold summary statistics.
# Version 5 can hold copy counts and the modules of the paper's baselines, which earlier code would ignore.
# Version 6 hashes words by their letters' order, and ties the customer ids file to its weights.
# Version 7 can lack the customer embeddings, and can have an mBART backbone or a history selector of its own.
# Version 8 can have a rating prompt and a copy head. It has no summary statistics, and ignores stored ones.
FORMAT_VERSION = 8
TASK = "review-summarization"
BACKBONE_TYPES = ("bart", "mbart")
# The fields that format versions 4 to 7 store for their reranker.
RERANKER_FIELDS = (
    "summary_statistics",
    "has_summary_statistics",
    "has_outdated_statistics",
    "genericity_weight",
    "copy_weight",
    "confidence_weights",
    "confidence_coverage",
)


@dataclass(frozen=True)
class Setting:
    """The metadata of a config field that is a flag of `hhrrs train`, and a key of a recipe.

    Args:
        minimum: The lowest valid value.
        requires: The values that other fields must have unless this one is false or 0.
        is_changeable: Whether fine-tuning may change it. The other settings decide which weights there are, or what
            they mean.
        added_in: The format version that added the field.
        earlier_value: The value that reproduces the checkpoints of earlier format versions.
    """

    minimum: int | None = None
    requires: Mapping[str, bool | int] = field(default_factory=dict)
    is_changeable: bool = False
    added_in: int = 1
    earlier_value: object = False

    def create_field(self, default: Value) -> Value:
        return field(default=default, metadata={"setting": self})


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
        customer_embedding: Whether each frequent customer has an embedding, as each frequent product does.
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
        rating_prompt: Whether the decoder reads a rating: the review's own or, without one, the predicted distribution.
        copy_head: Whether a classifier estimates which of the review's words its summary has. The scorer reads it.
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
        rating_prompt_dropout: The fraction of training reviews whose prompt is the prediction in place of their rating.
        summary_rating: Whether the rating head also learns to rate a summary alone, as the scorer has it do. A training
            summary then has less weight where that rating contradicts its review's.
        consensus: Whether `generate` lets the model's scorer check the candidates for a summary, and choose among them.
        backbone_type: The `model_type` of the pretrained backbone, one of `BACKBONE_TYPES`.
        rating_scale: The highest rating. The lowest is 1.
        rating_prior: Each rating's fraction of the training data, or None before training.
        num_customers: The number of customers that have an embedding.
        num_products: The number of products that have an embedding.
        data_split: The settings by which the training data were split, so that evaluation can repeat the split.
        data_columns: The `--columns` mapping that the model was trained with. Prediction applies it to files that have
            those columns.
        languages: The language codes for the model card, or None if they are unknown.
        has_unrecorded_training: Whether another trainer than `HHRRSTrainer` has trained the weights, so that the
            record of the training reviews is incomplete.
        is_rating_only: Whether no training review had a summary. The pipeline then gives none.
        own_summary_count: The number of summaries that the model has learnt besides those of the starter corpus, or
            None if its latest training lacked that corpus.
        customer_id_keys: A random number for each addition of customers. The customer ids file must have one of them.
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
    customer_graph: bool = Setting().create_field(True)
    product_graph: bool = Setting().create_field(True)
    mixed_graph: bool = Setting().create_field(False)
    rgcn_layers: int = Setting(minimum=0).create_field(2)
    time_edges: bool = Setting().create_field(True)
    rating_edges: bool = Setting().create_field(True)
    rating_embedding: bool = Setting().create_field(True)
    customer_embedding: bool = Setting(added_in=7, earlier_value=True).create_field(False)
    rating_task: bool = Setting().create_field(True)
    sentiment_gate: bool = Setting().create_field(True)
    embedding_size: int = Setting(minimum=1).create_field(32)
    mean_pooling: bool = Setting().create_field(True)
    history_encoder_layers: int = Setting(minimum=-1).create_field(0)
    phrase_bias: bool = Setting().create_field(True)
    rating_bias: bool = Setting().create_field(True)
    isolated_review: bool = Setting(added_in=2).create_field(True)
    habits_only: bool = Setting(added_in=2).create_field(True)
    rating_prompt: bool = Setting(added_in=8).create_field(True)
    copy_head: bool = Setting(added_in=8).create_field(True)

    # The mechanisms of the paper's baselines
    dual_view: bool = Setting(
        requires={"rating_task": True, "joint_rating_head": False},
        added_in=5,
    ).create_field(False)
    joint_rating_head: bool = Setting(
        requires={"rating_task": True, "rating_bias": False},
        added_in=5,
    ).create_field(False)
    memory_network: bool = Setting(
        requires={"mixed_graph": True, "rgcn_layers": 0, "rating_embedding": False},
        added_in=5,
    ).create_field(False)

    # Training
    history_gradients: bool = Setting(is_changeable=True).create_field(False)
    contrastive_weight: float | int = Setting(minimum=0, is_changeable=True).create_field(0.1)
    contrastive_dropout: float | int = Setting(is_changeable=True).create_field(0.6)
    contrastive_temperature: float | int | None = Setting(is_changeable=True).create_field(None)
    rating_weight: float | int = Setting(minimum=0, is_changeable=True).create_field(0.2)
    ordinal_weight: float | int = Setting(minimum=0, is_changeable=True, added_in=2, earlier_value=0).create_field(4.0)
    rating_prompt_dropout: float | int = Setting(
        minimum=0,
        is_changeable=True,
        added_in=8,
        earlier_value=0.3,
    ).create_field(0.3)
    summary_rating: bool = Setting(is_changeable=True, added_in=8).create_field(True)

    # Decoding
    consensus: bool = Setting(is_changeable=True, added_in=2).create_field(True)

    # Taken from the backbone and the training data
    backbone_type: str = "bart"
    rating_scale: int = 5
    rating_prior: list[float] | None = None
    num_customers: int = 0
    num_products: int = 0
    data_split: dict | None = None
    data_columns: str | None = None
    languages: list[str] | None = None
    has_unrecorded_training: bool = False
    is_rating_only: bool = False
    own_summary_count: int | None = None
    customer_id_keys: list[int] | None = None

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
        self.update(get_earlier_settings(self.format_version))
        if self.format_version < 6:
            self.customer_id_keys = [0]  # the key of a file that has none
            has_no_summary_column = "summary=" in (self.data_columns or "").split(",")
            lacks_statistics = kwargs.get("summary_statistics", True) and not kwargs.get("has_summary_statistics")
            self.is_rating_only = has_no_summary_column and bool(lacks_statistics)
        if self.format_version < 8:
            kwargs = {name: value for name, value in kwargs.items() if name not in RERANKER_FIELDS}
        self.format_version = FORMAT_VERSION
        model_type = kwargs.pop("model_type", self.model_type)
        if model_type in BACKBONE_TYPES:
            self.backbone_type = str(model_type)
            if self.decoder_start_token_id is None:  # mBART starts with the last token of the labels
                self.decoder_start_token_id = self.eos_token_id
        elif model_type not in (HHRRSConfig.model_type, self.model_type):
            raise UserInputError(
                "The checkpoint's model_type must be 'bart' (any BART), 'mbart' (mBART-50, BARThez) or 'hhrrs', "
                f"got {model_type!r}."
            )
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
        """Refuses invalid values. `@strict` calls it, and the model too, since `from_pretrained` sets fields later."""
        for name, setting in SETTINGS.items():
            value = getattr(self, name)
            if setting.minimum is not None and value < setting.minimum:
                raise UserInputError(f"{name} must be at least {setting.minimum}, got {value}.")
            for other_name, required_value in setting.requires.items():
                if value and getattr(self, other_name) != required_value:
                    raise UserInputError(
                        f"{name}={value} needs {other_name}={required_value}, got {getattr(self, other_name)}."
                    )
        if self.rating_scale < 2:
            raise UserInputError(f"rating_scale must be at least 2, got {self.rating_scale}.")
        if not all(map(math.isfinite, self.rating_prior or ())):
            raise UserInputError(f"rating_prior must be finite, got {self.rating_prior}.")
        if not 0 <= self.contrastive_dropout < 1:
            raise UserInputError(f"contrastive_dropout must be at least 0 and below 1, got {self.contrastive_dropout}.")
        if self.rating_prompt_dropout > 1:
            raise UserInputError(f"rating_prompt_dropout must be at most 1, got {self.rating_prompt_dropout}.")
        if self.contrastive_temperature is not None and self.contrastive_temperature <= 0:
            raise UserInputError(f"contrastive_temperature must be above 0, got {self.contrastive_temperature}.")
        if self.rgcn_layers and not (self.time_edges or self.rating_edges):
            raise UserInputError(
                f"rgcn_layers={self.rgcn_layers} needs time_edges or rating_edges, but both are false. "
                "To leave the RGCN out, set rgcn_layers to 0."
            )
        if self.memory_network and not self.entity_types:
            raise UserInputError("memory_network=True needs customer_graph or product_graph, but both are false.")

    @property
    def entity_types(self) -> list[EntityType]:
        """The entity types whose histories the model reads, in the order of the input tensors."""
        is_enabled: dict[EntityType, bool] = {"customer": self.customer_graph, "product": self.product_graph}
        return [entity_type for entity_type in is_enabled if is_enabled[entity_type]]

    @property
    def embedded_entity_types(self) -> list[EntityType]:
        """Those of `entity_types` whose ids have embeddings."""
        return [entity_type for entity_type in self.entity_types if entity_type == "product" or self.customer_embedding]

    @property
    def num_graphs(self) -> int:
        return min(len(self.entity_types), 1) if self.mixed_graph else len(self.entity_types)

    @property
    def has_contrastive_loss(self) -> bool:
        return self.num_graphs == 2 and self.contrastive_weight > 0


SETTINGS: dict[str, Setting] = {
    item.name: item.metadata["setting"] for item in fields(HHRRSConfig) if "setting" in item.metadata
}


def get_earlier_settings(format_version: int) -> dict[str, object]:
    """Returns the settings that were added after `format_version`, with the values that reproduce that version."""
    return {name: setting.earlier_value for name, setting in SETTINGS.items() if setting.added_in > format_version}


HHRRSConfig.register_for_auto_class()
