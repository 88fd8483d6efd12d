"""The `review-summarization` pipeline: reviews in, summaries and ratings out."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple, cast, overload

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForSeq2SeqLM, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from .backbone import RECORD_OPTIONS
from .backbone_packing import ModelInputs, plan_packing
from .configuration_hhrrs import TASK, HHRRSConfig
from .encoder_output import HHRRSEncoderOutput
from .generation import PredictionMixin, check_adapter_type
from .generation_options import DEFAULT_MIN_CONFIDENCE, Options, resolve_options
from .history_timelines import HistorySource
from .layers import IGNORE_INDEX
from .processing_hhrrs import HHRRSProcessor, RawReview, convert_to_rows
from .review_collation import collate_labels
from .reviews import ENTITY_TYPES, Prediction, Review, UserInputError, batched

GraphReviews = list[list[dict[str, object]]]  # the nodes of each entity type

# Reviews are sorted by length within windows of this many batches, which bounds the memory for any input.
SORT_WINDOW_BATCHES = 32
_BATCH_SIZE = 32
_MAX_GPU_BATCH_SIZE = 256
# The default batch shrinks where each review has more beams, or more beams times tokens, than this.
_BEAM_BUDGET, _CACHE_BUDGET = 8, 1024
# Arguments of `generate` whose results a prediction has no key for.
_UNSUPPORTED_OPTIONS = (*RECORD_OPTIONS, "output_scores", "output_logits", "return_confidence")


class PreparedReview(dict[str, object]):
    """The result of the pipeline's `preprocess`, which the pipeline takes as it is."""


class _Batch(NamedTuple):
    indices: list[int]  # of its reviews in their window
    inputs: ModelInputs
    graph_reviews: list[GraphReviews] | None  # for each review, where attention is returned


class _Window(NamedTuple):
    review_count: int
    batches: list[_Batch]


class HHRRSPipeline(Pipeline):
    """Summarises and rates reviews.

    >>> summarize({"text": "Stays in tune for weeks.", "rating": 5, "customer_history": [...]})
    [{'summary': 'Verdict: stable', 'rating': 5, 'confidence': 0.97, 'needs_review': False, ...}]

    A string, a dict, a list, a `Dataset` or a dict of columns gives a list. A generator gives a generator, which reads
    one batch ahead. A review with an empty text gives nulls. All arguments but `model`, `history` and `int8` can also
    be passed to a call.

    Args:
        history: The reviews to look histories up in: a list, a `Dataset` or a `ReviewTable`.
        int8: Calls the model's `to_int8`, which runs on the CPU and changes some summaries.
        batch_size: The number of reviews that are decoded together. By default 32, and up to 256 on a GPU.
        num_workers: The number of processes that look up histories and tokenise. By default none.
        use_rating: Whether a summary agrees with the review's own `rating`, where it has one, in place of the
            predicted rating. By default true where it can change a result.
        balance_ratings: Chooses the rating after dividing by the training prior, which suits macro F1.
        return_attention: Adds `attention`: each graph's reviews, with the fraction of attention that each received.
        summary_style: "quote" for only the review's own clauses, "generate" for none, and by default "auto".
        min_confidence: A summary with a lower confidence is returned only with `needs_review`.
        kwargs: Arguments of `generate`. With `num_return_sequences`, the further summaries that reach `min_confidence`
            are in `alternatives`, and the scorer's values in `summary_score` and `alternative_scores`.
    """

    # The base class makes each component optional, which lets a model that is already loaded bring its own processor.
    _load_tokenizer = _load_image_processor = _load_video_processor = _load_feature_extractor = False  # type: ignore[assignment]

    model: PredictionMixin
    processor: HHRRSProcessor
    on_batch: Callable[[int], object] | None = None  # called with the size of each finished batch

    def __init__(
        self,
        model: PredictionMixin,
        history: HistorySource | Iterable[RawReview] | None = None,
        int8: bool = False,
        **kwargs: Any,
    ) -> None:
        if (int8 or model.is_int8) and kwargs.get("device") is None:  # transformers would move the model to a GPU
            kwargs["device"] = "cpu"
        check_adapter_type(model)
        kwargs.setdefault("processor", model.processor)
        super().__init__(model, **kwargs)
        if self.processor is None:
            raise UserInputError("The model has no processor: pass processor=, or load a complete checkpoint.")
        self.processor.attach_selector(self.model.create_history_selector())
        self.model.processor = self.processor  # the scorer reads text
        if int8:
            self.model.to_int8()
        if history is not None:
            self.processor.history = history

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[Options, Options, Options]:
        options = kwargs.pop("generate_kwargs", {}) | kwargs
        if (truncation := options.pop("truncation", None)) not in (None, True, "longest_first", "only_first"):
            raise UserInputError(
                f"truncation={truncation!r} is not supported: a review is always cut at processor.max_review_length."
            )
        for name in _UNSUPPORTED_OPTIONS:
            if options.get(name):
                raise UserInputError(f"{name}={options[name]!r} is not supported by the pipeline. Call generate.")
        return {}, options, {}

    def _resolve_options(self, arguments: Options) -> Options:
        """Resolves the options of a call with `arguments`, where `use_rating` is always set."""
        options = resolve_options(self.model, arguments.get("generation_config"), {**self._forward_params, **arguments})
        use_rating = self.model.resolve_use_rating(options.get("use_rating"), options)
        return options | {"use_rating": use_rating and not self.model.config.is_rating_only}

    def get_batch_size(self, **kwargs: Any) -> int:
        """Returns the batch size for a call with `kwargs`. It refuses an invalid argument as that call would."""
        return self._choose_batch_size(self._resolve_options(kwargs))

    def _choose_batch_size(self, options: Options) -> int:
        if (batch_size := options.get("batch_size", self._batch_size)) is not None:
            if batch_size < 1:
                raise UserInputError(f"batch_size must be >= 1, got {batch_size}.")
            return batch_size
        batch_size = _BATCH_SIZE
        if self.device.type == "cuda":  # 8 reviews for each GB, which leaves most of the memory free
            gigabytes = torch.cuda.get_device_properties(self.device).total_memory >> 30
            batch_size = min(2 ** max(gigabytes, 1).bit_length() * 4, _MAX_GPU_BATCH_SIZE)
        beam_count = max(options.get("num_beams", 1), options.get("num_return_sequences", 1))
        excess = max(beam_count / _BEAM_BUDGET, beam_count * options.get("max_length", 1) / _CACHE_BUDGET, 1)
        return max(int(batch_size / excess), 1)

    @overload  # type: ignore[override]
    def __call__(self, inputs: Iterator[RawReview], **kwargs: object) -> Iterator[Prediction]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, inputs: RawReview | Iterable[RawReview], **kwargs: object) -> list[Prediction]: ...

    def __call__(self, inputs: RawReview | Iterable[RawReview], **kwargs: Any) -> Iterable[Prediction]:
        requested_size, worker_count = kwargs.pop("batch_size", None), kwargs.pop("num_workers", self._num_workers)
        arguments = {**self._forward_params, **self._sanitize_parameters(**kwargs)[1]}
        options = self._resolve_options({**arguments, "batch_size": requested_size})
        batch_size, arguments["use_rating"] = self._choose_batch_size(options), options["use_rating"]
        reviews = convert_to_rows(inputs)
        if not isinstance(reviews, Sized) and requested_size is None and self._batch_size is None:
            batch_size = min(batch_size, _BATCH_SIZE)  # a stream's first result waits for a complete batch
        collate = partial(
            _collate_window,
            processor=self.processor,
            packing_config=self.model.config if self.device.type == "cuda" else None,
            batch_size=batch_size,
            use_rating=arguments["use_rating"],
            return_attention=arguments.get("return_attention", False),
        )
        if not isinstance(reviews, Sized):
            if worker_count:
                raise UserInputError(f"num_workers={worker_count} needs a list or a Dataset, but inputs is a stream.")
            return self._predict(map(collate, batched(reviews, batch_size)), arguments)
        windows = batched(reviews, batch_size * SORT_WINDOW_BATCHES)
        if not worker_count:
            return list(self._predict(map(collate, windows), arguments))
        dataset = cast(Dataset[list[RawReview]], list(windows))
        loader = DataLoader(dataset, batch_size=None, num_workers=worker_count, collate_fn=collate)
        return list(self._predict(loader, arguments))

    def _predict(self, windows: Iterable[_Window], arguments: Options) -> Iterator[Prediction]:
        for window in windows:
            predictions = [_create_empty_prediction() for _ in range(window.review_count)]
            for batch in window.batches:
                outputs = self.forward(batch.inputs, **arguments)
                for index, prediction in zip(
                    batch.indices, self.postprocess(outputs, batch.graph_reviews), strict=True
                ):
                    predictions[index] = prediction
                if self.on_batch is not None:
                    self.on_batch(len(batch.indices))
            yield from predictions

    def preprocess(self, review: RawReview, use_rating: bool | None = None) -> Review:  # type: ignore[override]
        """Cleans `review`, and attaches its histories. A call takes the result without looking them up again."""
        options = self._resolve_options({} if use_rating is None else {"use_rating": use_rating})
        return _prepare_review(review, self.processor, options["use_rating"])

    def _forward(  # type: ignore[override]
        self,
        inputs: ModelInputs,
        use_rating: bool = False,
        balance_ratings: bool = False,
        return_attention: bool = False,
        **options: Any,
    ) -> dict[str, Tensor]:
        rating_labels = cast(Tensor | None, inputs.pop("rating_labels", None))
        encoded = self.model.encode_reviews(inputs)
        generated, scores, confidences = self.model.generate(
            encoder_outputs=encoded,
            rating_labels=rating_labels,
            use_rating=use_rating,
            return_confidence=True,
            **options,
        )
        tokens = generated if isinstance(generated, Tensor) else generated.sequences
        outputs = {"tokens": tokens.unflatten(0, (len(encoded["memory_mask"]), -1))}
        if rating_labels is not None:
            outputs["rating_used"] = rating_labels != IGNORE_INDEX
        if scores is not None:
            outputs["scores"] = scores
        if confidences is not None and not self.model.config.is_rating_only:
            min_confidence = options.get("min_confidence")
            is_passed = confidences >= (DEFAULT_MIN_CONFIDENCE if min_confidence is None else min_confidence)
            outputs |= {"confidence": confidences[:, 0], "needs_review": ~is_passed[:, 0], "is_passed": is_passed}
        if (rating_logits := self.model.compute_rating_logits(encoded)) is not None:
            outputs["rating"] = self.model.predict_ratings(rating_logits, balance_ratings)
            outputs["rating_scores"] = rating_logits.float().softmax(-1)
        if return_attention:
            encoded = self.model.get_encoder().apply_ratings(encoded, rating_labels)
            outputs["attention"] = self._compute_history_attention(encoded, outputs["tokens"][:, 0])
        return outputs

    def _compute_history_attention(self, encoded: HHRRSEncoderOutput, tokens: Tensor) -> Tensor:
        """Averages the graph attention over the heads and the summary's `tokens`: (batch, entity types, history)."""
        entity_type_count = len(self.model.config.entity_types)
        if not entity_type_count:
            return torch.zeros(len(tokens), 0, 0)
        if encoded.read_weights is not None:
            return encoded.read_weights.float()
        output = self.model(encoder_outputs=encoded, decoder_input_ids=tokens[:, :-1], return_logits=False)
        token_mask = tokens[:, 1:] != self.model.config.pad_token_id
        token_mask[:, 0] = False  # <s> is forced
        attention = (output["history_attention"].float() * token_mask[..., None, None]).sum(1)
        return (attention / token_mask.sum(1).clamp(min=1)[:, None, None]).view(len(tokens), entity_type_count, -1)

    def postprocess(  # type: ignore[override]
        self, outputs: Mapping[str, Tensor], graph_reviews: Sequence[GraphReviews] | None = None
    ) -> list[Prediction]:
        review_count, summary_count = outputs["tokens"].shape[:2]
        texts = self.processor.decode_summaries(outputs["tokens"].flatten(0, 1))
        columns = {name: values.tolist() for name, values in outputs.items() if name != "tokens"}
        predictions = []
        for index in range(review_count):
            prediction = _create_empty_prediction()
            if not self.model.config.is_rating_only:  # an untrained decoder copies the start of the review
                summaries = texts[index * summary_count : (index + 1) * summary_count]
                prediction["summary"] = summaries[0]
                if summary_count > 1:
                    _add_alternatives(prediction, summaries, {name: rows[index] for name, rows in columns.items()})
            for name in "rating", "rating_scores", "confidence", "needs_review", "rating_used":
                if name in columns:
                    prediction[name] = columns[name][index]
            if graph_reviews is not None:
                graphs = dict(zip(ENTITY_TYPES, graph_reviews[index], strict=True))
                prediction["attention"] = {
                    entity_type: [
                        {**node, "attention": weight}
                        for node, weight in zip(graphs[entity_type], weights, strict=False)
                    ]
                    for entity_type, weights in zip(
                        self.model.config.entity_types, columns["attention"][index], strict=True
                    )
                }
            predictions.append(prediction)
        return predictions

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        self.model.processor = self.processor
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory)  # a PEFT model saves only its adapter

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **kwargs: Any) -> str:
        self.model.processor = self.processor
        # A PEFT model has its own `push_to_hub`, whose default is public.
        return self.model.push_to_hub(repo_id, private=private is not False, **kwargs)


def _create_empty_prediction() -> Prediction:
    return {
        "summary": None,
        "rating": None,
        "rating_scores": None,
        "confidence": None,
        "needs_review": None,
        "rating_used": False,
    }


def _add_alternatives(prediction: Prediction, summaries: list[str], outputs: Mapping[str, list[float]]) -> None:
    """Adds the `summaries` after the first. Under the scorer, `outputs` has `is_passed`, and only those are added."""
    indices = list(range(1, len(summaries)))
    if "is_passed" in outputs:  # `generate` repeats the last summary of a review that has too few
        indices = [
            index for index in indices if outputs["is_passed"][index] and summaries[index] != summaries[index - 1]
        ]
    scores = [score if math.isfinite(score) else None for score in outputs.get("scores", [math.nan] * len(summaries))]
    prediction["alternatives"] = [summaries[index] for index in indices]
    prediction["summary_score"], prediction["alternative_scores"] = scores[0], [scores[index] for index in indices]


def _prepare_review(review: RawReview, processor: HHRRSProcessor, use_rating: bool) -> Review:
    if not isinstance(review, PreparedReview):
        if isinstance(review, Mapping):  # a field that is not read cannot fail by being invalid
            review = {**review, "summary": None, "rating": review.get("rating") if use_rating else None}
        review = PreparedReview(processor.prepare(review))
    return cast(Review, review)


def _collate_window(
    inputs: list[RawReview],
    processor: HHRRSProcessor,
    packing_config: HHRRSConfig | None,
    batch_size: int,
    use_rating: bool,
    return_attention: bool,
) -> _Window:
    """Collates the `inputs` that have a text into batches. With `packing_config`, their shapes suit a GPU."""
    reviews = [_prepare_review(review, processor, use_rating) for review in inputs]
    indices = [index for index, review in enumerate(reviews) if review["text"]]
    examples = dict(zip(indices, processor.tokenize_reviews([reviews[index] for index in indices]), strict=True))
    # Longest first, so that later batches fit in the memory that earlier ones have freed.
    indices.sort(key=lambda index: -examples[index].input_length)
    batches = []
    for batch_indices in batched(indices, batch_size):
        batch_examples = [examples[index] for index in batch_indices]
        tensors = processor.collate(batch_examples)
        batch_inputs = dict(tensors) if packing_config is None else plan_packing(tensors, packing_config)
        if use_rating:
            batch_inputs["rating_labels"] = collate_labels(batch_examples)["rating_labels"]
        graph_reviews = None
        if return_attention:
            graphs = [processor.get_graph_reviews(reviews[index]) for index in batch_indices]
            # Copies, which do not hold the table's cached tokens.
            graph_reviews = [[[dict(node) for node in graph] for graph in pair] for pair in graphs]
        batches.append(_Batch(batch_indices, batch_inputs, graph_reviews))
    return _Window(len(reviews), batches)


# For `pipeline(TASK, model=loaded_model)`. Removing an earlier entry first avoids a warning for each checkpoint.
getattr(PIPELINE_REGISTRY, "supported_tasks", {}).pop(TASK, None)
PIPELINE_REGISTRY.register_pipeline(TASK, HHRRSPipeline, pt_model=AutoModelForSeq2SeqLM)
