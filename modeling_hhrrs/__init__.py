"""HHRRS: personalised review summarisation.

The public names load on first use, so that `hhrrs --help` need not wait for torch. Using any of them registers the
model with transformers' Auto classes.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .configuration_hhrrs import HHRRSConfig as HHRRSConfig
    from .data.preparation import load_reviews as load_reviews
    from .data.review_table import ReviewTable as ReviewTable
    from .history_graph import GraphNodes as GraphNodes
    from .history_graph import ReviewGraphs as ReviewGraphs
    from .history_readers import EncodedHistories as EncodedHistories
    from .history_readers import HistoryInputs as HistoryInputs
    from .history_readers import HistoryReader as HistoryReader
    from .history_selection import HistorySelector as HistorySelector
    from .losses import LossInputs as LossInputs
    from .losses import LossTerm as LossTerm
    from .modeling_hhrrs import HHRRSForConditionalGeneration as HHRRSForConditionalGeneration
    from .pipeline_hhrrs import HHRRSPipeline as HHRRSPipeline
    from .processing_hhrrs import HHRRSProcessor as HHRRSProcessor
    from .rating_heads import RatingHead as RatingHead
    from .report.options import ReportOptions as ReportOptions
    from .report.runner import create_report as create_report
    from .report.runner import write_report as write_report
    from .reviews import Prediction as Prediction
    from .reviews import Review as Review
    from .reviews import UserInputError as UserInputError
    from .scoring import Score as Score
    from .scoring import SummaryScorer as SummaryScorer
    from .scoring_inputs import Candidate as Candidate
    from .scoring_inputs import ReviewContext as ReviewContext
    from .training.arguments import HHRRSTrainingArguments as HHRRSTrainingArguments
    from .training.initialization import initialize_model as initialize_model
    from .training.trainer import HHRRSTrainer as HHRRSTrainer

_MODULES = {
    "HHRRSConfig": "configuration_hhrrs",
    "HHRRSForConditionalGeneration": "modeling_hhrrs",
    "HHRRSPipeline": "pipeline_hhrrs",
    "HHRRSProcessor": "processing_hhrrs",
    "HHRRSTrainer": "training.trainer",
    "HHRRSTrainingArguments": "training.arguments",
    "Candidate": "scoring_inputs",
    "EncodedHistories": "history_readers",
    "HistoryInputs": "history_readers",
    "HistoryReader": "history_readers",
    "HistorySelector": "history_selection",
    "RatingHead": "rating_heads",
    "ReviewGraphs": "history_graph",
    "Score": "scoring",
    "SummaryScorer": "scoring",
    "ReviewContext": "scoring_inputs",
    "GraphNodes": "history_graph",
    "LossInputs": "losses",
    "LossTerm": "losses",
    "Prediction": "reviews",
    "Review": "reviews",
    "UserInputError": "reviews",
    "initialize_model": "training.initialization",
    "ReviewTable": "data.review_table",
    "load_reviews": "data.preparation",
    "ReportOptions": "report.options",
    "create_report": "report.runner",
    "write_report": "report.runner",
}
__all__ = list(_MODULES)


def _import_public_name(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    register_auto_classes()
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


if not TYPE_CHECKING:  # a module with `__getattr__` would hide a misspelt name from a type checker
    __getattr__ = _import_public_name


@cache
def register_auto_classes() -> None:
    """Lets `AutoModel` and its kin load a checkpoint with the installed code, without `trust_remote_code`."""
    from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, AutoProcessor

    from .configuration_hhrrs import HHRRSConfig
    from .modeling_hhrrs import HHRRSForConditionalGeneration
    from .processing_hhrrs import HHRRSProcessor

    AutoConfig.register(HHRRSConfig.model_type, HHRRSConfig, exist_ok=True)
    AutoModel.register(HHRRSConfig, HHRRSForConditionalGeneration, exist_ok=True)
    AutoModelForSeq2SeqLM.register(HHRRSConfig, HHRRSForConditionalGeneration, exist_ok=True)
    AutoProcessor.register(HHRRSConfig, HHRRSProcessor, exist_ok=True)
