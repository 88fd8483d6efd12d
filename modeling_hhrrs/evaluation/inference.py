"""Loads a model and its history, and predicts over all processes. Every command that predicts uses this."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pyarrow as pa
from tqdm import tqdm

from ..backbone_cpu_kernels import has_fast_bf16
from ..backbone_cuda_graphs import is_on_gpu
from ..data.coverage import Coverage
from ..data.preparation import prepare_data
from ..data.read_options import ReadOptions
from ..data.review_table import ReviewTable
from ..data.scales import resolve_rating_scale
from ..data.tables import create_table
from ..generation_options import DEFAULT_MIN_CONFIDENCE, SCORER_OPTIONS, SummaryStyle
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..pipeline_hhrrs import SORT_WINDOW_BATCHES, HHRRSPipeline
from ..reviews import Prediction, Review, UserInputError, batched
from ..runtime.distributed import initialize_processes, log_on_main_process, map_across_processes, prepare_once
from ..runtime.loading import load_trained_model
from ..runtime.memory import retain_freed_memory

_GENERATION_HELP = {"help": "As in transformers' generate. By default the model's own."}
_PIPELINE_OPTIONS = ("batch_size", "num_beams", "max_length", "length_penalty", *SCORER_OPTIONS, "use_rating")


@dataclass
class InferenceOptions:
    """The model, its history and the generation options. A field that is None takes the model's own default."""

    model: str  # a directory or a Hub repository
    history: str | None = field(default=None, metadata={"help": "The reviews that histories are looked up in."})
    history_columns: str | None = field(
        default=None, metadata={"help": "As --columns, where the history's differ from DATA's."}
    )
    batch_size: int | None = field(
        default=None, metadata={"help": "Reviews decoded together. By default 32, and up to 256 on a GPU."}
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = field(
        default="float32",
        metadata={"help": "auto is bfloat16 where the hardware computes in it, and float32 elsewhere."},
    )
    num_beams: int | None = field(default=None, metadata=_GENERATION_HELP)
    max_length: int | None = field(default=None, metadata=_GENERATION_HELP)
    length_penalty: float | None = field(default=None, metadata=_GENERATION_HELP)
    consensus: bool | None = field(
        default=None,
        metadata={"help": "Let the scorer check and choose, instead of taking the best beam. By default as trained."},
    )
    summary_style: SummaryStyle | None = field(
        default=None,
        metadata={"help": "quote takes only the review's own clauses, and generate none. By default auto, for both."},
    )
    min_confidence: float | None = field(
        default=None,
        metadata={
            "help": f"From 0 to 1; by default {DEFAULT_MIN_CONFIDENCE}. A less confident summary has needs_review. "
            "In summarize, the flag also adds final_summary, which takes no such summary."
        },
    )
    use_rating: bool | None = field(
        default=None,
        metadata={
            "help": "Choose a summary that agrees with the review's own rating. "
            "By default on where the model supports it, but off in evaluate."
        },
    )
    cuda_graphs: bool | None = field(
        default=None, metadata={"help": "On a GPU, replay the encoder and each decoding step as CUDA graphs."}
    )
    trust_remote_code: bool = field(default=False, metadata={"help": "Run the code of a subclass's checkpoint."})


class Predictor:
    """A trained model on this process's device.

    Args:
        options: The model, its history and the generation options.
        read_options: How to read the data and the history.

    Attributes:
        read_options: With the columns that the model stores. Its `rating_scale` is None where it is to be inferred.
        strict_read_options: With the model's rating scale, so that a rating outside it is reported with its line.
    """

    def __init__(self, options: InferenceOptions, read_options: ReadOptions | None = None) -> None:
        retain_freed_memory()
        self.options = options
        self.state = initialize_processes()
        self.model = self._load_model()
        assert self.model.processor is not None  # `load_trained_model` refuses a checkpoint without one
        self.allow_later_reviews = self.model.processor.allow_later_reviews
        config = self.model.config
        read_options = read_options or ReadOptions()
        self.read_options = replace(
            read_options,
            rating_scale=resolve_rating_scale(read_options.rating_scale, config.rating_scale),
            model_columns=config.data_columns,
        )
        self.strict_read_options = replace(self.read_options, rating_scale=config.rating_scale)

    def _load_model(self) -> HHRRSForConditionalGeneration:
        options = self.options
        model: HHRRSForConditionalGeneration
        if options.dtype == "int8":
            model = load_trained_model(options.model, options.trust_remote_code, dtype="float32").to_int8()
        else:
            fastest_dtype = "bfloat16" if has_fast_bf16() else "float32"
            dtype = fastest_dtype if options.dtype == "auto" else options.dtype
            model = load_trained_model(options.model, options.trust_remote_code, dtype=dtype).to(self.state.device)
        if options.cuda_graphs and not is_on_gpu(model):
            raise UserInputError(f"--cuda_graphs needs a model on a CUDA GPU, but its device is {model.device}.")
        if options.cuda_graphs is not None:
            model.use_cuda_graphs = options.cuda_graphs
        return model

    def read_history(self, **changed_options: Any) -> tuple[pa.Table, dict[str, str]]:
        """Returns all the reviews of `options.history`, which must be set, and its column for each field.

        Args:
            changed_options: Fields of `ReadOptions` that differ from this predictor's.
        """
        history_columns = self.options.history_columns
        read_options = replace(
            self.strict_read_options,
            columns=history_columns or self.read_options.columns,
            columns_are_hints=not history_columns,
            **changed_options,
        )
        prepared = prepare_once(lambda: prepare_data(self.options.history, read_options, keep_all_rows=True))
        log_on_main_process(f"History: {prepared}")
        self.report_missing_ids(prepared.report["columns"], str(self.options.history))
        return pa.concat_tables(prepared.splits.values()), prepared.report["columns"]

    def report_missing_ids(self, columns: Collection[str], source: str) -> None:
        """Logs each id that the model reads, and that is not among the fields `columns` of `source`."""
        tables = dict(self.model.get_id_tables())
        for entity_type in self.model.config.entity_types:
            is_trained_without_ids = entity_type in tables and not len(tables[entity_type].digests)
            if f"{entity_type}_id" not in columns and not is_trained_without_ids:
                log_on_main_process(
                    f"No column of {source} is read as {entity_type}_id, so every {entity_type} is unknown and has no "
                    f"history. If a column holds it, pass --columns {entity_type}_id=NAME."
                )

    def create_pipeline(self, history: ReviewTable, **pipeline_options: object) -> HHRRSPipeline:
        """Creates a pipeline with this predictor's options. `pipeline_options` add to them, or override them."""
        options = {name: getattr(self.options, name) for name in _PIPELINE_OPTIONS} | pipeline_options
        explicit_options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        pipeline = HHRRSPipeline(self.model, history, device=self.model.device, **explicit_options)
        pipeline.get_batch_size()  # refuses an option that is out of range before any review arrives
        return pipeline

    def predict(
        self,
        reviews: Iterable[Review],
        history: ReviewTable,
        review_count: int | None = None,
        **pipeline_options: object,
    ) -> Iterator[Prediction]:
        """Yields each review's prediction, in order and in every process. Then logs `self.coverage`.

        Args:
            reviews: Clean reviews. They are read one sorting window ahead.
            history: The table that histories are looked up in.
            review_count: The length of the progress bar, where it is known.
            pipeline_options: As in `create_pipeline`.
        """
        pipeline = self.create_pipeline(history, **pipeline_options)
        process_count = self.state.num_processes
        self.coverage = Coverage(self.model, history, self.allow_later_reviews)
        with tqdm(total=review_count, unit="review", disable=not self.state.is_main_process) as progress:
            pipeline.on_batch = lambda batch_size: progress.update(batch_size * process_count)
            for window in batched(reviews, pipeline.get_batch_size() * SORT_WINDOW_BATCHES * process_count):
                self.coverage.add(create_table(review for review in window if review["text"]))
                window_end = progress.n + len(window)
                predictions: list[Prediction] = map_across_processes(pipeline, window)
                progress.update(window_end - progress.n)
                yield from predictions
        log_on_main_process(self.coverage)
