"""The model card of a training run, from `model_cards/template.md`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ..checkpoint_files import CARD_NAME
from ..checkpoint_stamps import add_card_stamp, is_card_edited, read_optional_text
from ..configuration_hhrrs import HHRRSConfig
from ..data.tables import count_values
from ..hub.cards import CARD_FOOTER, merge_cards
from .recipes import get_shipped_path

# By each metric's key: its type on the Hub, and its name.
_CARD_METRICS = {
    "rouge1": ("rouge", "ROUGE-1"),
    "rouge2": ("rouge", "ROUGE-2"),
    "rougeL": ("rouge", "ROUGE-L"),
    "macro_f1": ("f1", "Macro F1"),
    "macro_f1_balanced": ("f1", "Macro F1, balanced ratings"),
    "balanced_accuracy": ("balanced_accuracy", "Balanced accuracy"),
    "balanced_accuracy_balanced": ("balanced_accuracy", "Balanced accuracy, balanced ratings"),
}


@dataclass
class TrainingSummary:
    """What a card reports. Of `reviews`, only counts appear: no text, id, file name or path.

    Args:
        settings: The training arguments and the model's settings.
        reviews: The training reviews, if there are any.
        metrics: The built-in validation metrics of the saved weights, or none.
        is_adapter: Whether only an adapter is saved.
    """

    config: HHRRSConfig
    settings: Mapping[str, object]
    reviews: pa.Table | None
    metrics: Mapping[str, float]
    step_count: int
    is_adapter: bool = False


def write_model_card(directory: Path, summary: TrainingSummary, weights_digest: str) -> None:
    """Writes `summary` as the card of the weights with `weights_digest`, unless `directory` has an edited card."""
    old_card, model_name = read_optional_text(directory / CARD_NAME), directory.resolve().name
    if is_card_edited(old_card):
        return
    stamped_card = add_card_stamp(render_model_card(model_name, summary), weights_digest)
    card = merge_cards(stamped_card, old_card, model_name, weights_digest)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / CARD_NAME).write_text(card, encoding="utf-8")


def render_model_card(model_name: str, summary: TrainingSummary) -> str:
    model_name = re.sub(r"[^\w. -]", "_", model_name)  # it is inserted into Markdown
    config, metrics = summary.config, summary.metrics
    eval_results = [
        EvalResult(
            task_type="summarization",
            dataset_type="custom",
            dataset_name="Held-out reviews",
            metric_type=metric_type,
            metric_name=metric_name,
            metric_value=round(metrics[key], 2),
        )
        for key, (metric_type, metric_name) in _CARD_METRICS.items()
        if key in metrics
    ]
    base_name = config.name_or_path or ""
    is_base_on_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", base_name) and not Path(base_name).exists()
    metadata = ModelCardData(
        language=config.languages,
        library_name="transformers",
        tags=["hhrrs", "custom_code"],
        base_model=base_name if is_base_on_hub else None,
        model_name=model_name,
        eval_results=eval_results or None,
    )
    settings = {key: value for key, value in summary.settings.items() if value is not None}
    card = ModelCard.from_template(
        metadata,
        template_path=str(get_shipped_path("model_cards") / "template.md"),
        name=model_name,
        rating_scale=config.rating_scale if config.rating_task else None,
        results={result.metric_name: result.metric_value for result in eval_results},
        scored=int(metrics.get("summaries_scored") or metrics.get("ratings_scored") or 0),
        steps=summary.step_count,
        recipe=yaml.safe_dump(settings, sort_keys=False),
        data=_compute_data_statistics(summary.reviews) if summary.reviews else {},
        has_starter_corpus=config.own_summary_count is not None,
        about=CARD_FOOTER,
    )
    return str(card)


def _compute_data_statistics(reviews: pa.Table) -> dict[str, str]:
    counts = {
        "Reviews": len(reviews),
        "With a summary": count_values(reviews, "summary"),
        "With a rating": count_values(reviews, "rating"),
        "Customers": pc.count_distinct(reviews["customer_id"]).as_py(),
        "Products": pc.count_distinct(reviews["product_id"]).as_py(),
    }
    statistics = {name: f"{count:,}" for name, count in counts.items()}
    for column in "text", "summary":
        if (mean_space_count := pc.mean(pc.count_substring(reviews[column], " ")).as_py()) is not None:
            statistics[f"Mean words in a {column}"] = f"{mean_space_count + 1:.1f}"
    return statistics
