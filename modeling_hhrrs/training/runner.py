"""A complete training run: reading the data, initializing the model, training, evaluating and saving."""

from argparse import ArgumentTypeError
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from os import PathLike

import pyarrow as pa
from transformers import TrainerCallback, set_seed
from transformers.hf_argparser import string_to_bool

from ..configuration_hhrrs import HHRRSConfig
from ..data.coverage import Coverage
from ..data.preparation import PreparedData, prepare_data
from ..data.read_options import ReadOptions
from ..data.review_table import ReviewTable
from ..data.scales import resolve_rating_scale
from ..data.splits import Split
from ..data.tables import count_values, sample_evenly
from ..data.trained_texts import get_trained_mask, read_trained_digests
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..reviews import UserInputError
from ..runtime.distributed import initialize_processes, prepare_once, redirect_stdout_to_stderr
from ..runtime.loading import get_processor, read_config
from ..runtime.logging import log_message
from ..runtime.memory import ReleaseMemoryCallback, retain_freed_memory
from .arguments import HHRRSTrainingArguments
from .flags import JobOptions, load_recipe
from .history import select_history_reviews
from .initialization import initialize_model
from .runs import RunDirectory
from .settings import MODEL_SETTINGS, Keywords
from .starter_corpus import (
    STARTER_LANGUAGE,
    STARTER_RATING_SCALE,
    has_few_summaries,
    read_starter_corpus,
)
from .text_fit import check_tokenizer_fit, fit_length_limits, read_card_languages
from .trainer import HHRRSTrainer


@dataclass
class TrainingJob(JobOptions):
    """Everything that `hhrrs train` takes. The fields of `JobOptions` are keyword arguments.

    Args:
        data: The reviews: anything that `load_reviews` reads.
        training_arguments: The trainer's arguments, with `output_dir`.
        model_settings: The fields of the config and the processor that differ from the checkpoint's or the defaults.
        read_options: How to read `data` and `history`.
        split_settings: The fields of `Split` that differ from the rule of the model to fine-tune, or the defaults.
    """

    data: object
    training_arguments: HHRRSTrainingArguments
    model_settings: Mapping[str, object] = field(default_factory=dict)
    read_options: ReadOptions = field(default_factory=ReadOptions)
    split_settings: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def from_flags(cls, flags: Mapping[str, object], recipe: str | PathLike[str] | None = None) -> "TrainingJob":
        """Builds a job from typed values by flag name, which override those of `recipe`.

        `data` and `output_dir` are required. `convert_flags` gives typed values for strings.
        """
        remaining: Keywords = (load_recipe(recipe) if recipe else {}) | dict(flags)
        if remaining.get("data") is None or not remaining.get("output_dir"):
            raise UserInputError("DATA and --output_dir are required.")

        def pop_fields(dataclass_type: type) -> Keywords:
            return {item.name: remaining.pop(item.name) for item in fields(dataclass_type) if item.name in remaining}

        data = remaining.pop("data")
        options, read_options, split_settings = pop_fields(JobOptions), pop_fields(ReadOptions), pop_fields(Split)
        arguments = pop_fields(HHRRSTrainingArguments)
        if unknown_names := remaining.keys() - MODEL_SETTINGS.keys():
            raise UserInputError(f"{min(unknown_names)} is not a flag of hhrrs train.")
        with _report_as_user_error(), redirect_stdout_to_stderr():  # joining a process group prints
            training_arguments = HHRRSTrainingArguments(**arguments)
        return cls(data, training_arguments, remaining, ReadOptions(**read_options), split_settings, **options)


def run_training(job: TrainingJob, callbacks: Sequence[TrainerCallback] = ()) -> tuple[HHRRSTrainer, dict[str, float]]:
    """Trains, or resumes an interrupted run of `job`, with `callbacks`, and saves the model in `output_dir`.

    Returns:
        The trainer, and the training metrics together with those of the final weights on the validation split.
    """
    retain_freed_memory()
    with redirect_stdout_to_stderr():
        output_directory = str(job.training_arguments.output_dir)
        resume = _parse_resume_flag(job.training_arguments.resume_from_checkpoint)
        if RunDirectory(output_directory).has_model and not resume:  # fail before the data are read
            raise UserInputError(f"{output_directory} already holds a model. Choose another --output_dir.")
        trainer = create_job_trainer(job, callbacks)
        # Another command may have finished in the directory while the data were read.
        is_interrupted = RunDirectory(output_directory).is_interrupted(trainer.get_run_identity())
        metrics = trainer.train(resume or is_interrupted).metrics
        if trainer.last_evaluation is not None:  # training has evaluated the final weights
            metrics |= trainer.last_evaluation.get_prefixed_metrics("eval")
        elif trainer.eval_dataset is not None:
            metrics |= trainer.evaluate()
        trainer.save_model()
    return trainer, metrics


def create_job_trainer(job: TrainingJob, callbacks: Sequence[TrainerCallback] = ()) -> HHRRSTrainer:
    """Reads the data of `job`, initializes its model, and creates a trainer with `callbacks`."""
    config, _ = read_config(job.model_name_or_path)
    read_options = replace(
        job.read_options,
        rating_scale=resolve_rating_scale(job.read_options.rating_scale, config.rating_scale),
        model_columns=config.data_columns,
    )
    rule = Split(**config.data_split or {}).for_fine_tuning(**job.split_settings)
    initialize_processes()
    # With a history, DATA holds only the new targets, so a posted review that it lacks joins the history.
    data = prepare_once(
        lambda: prepare_data(job.data, read_options, rule, ("text", "summary"), add_posted_reviews=job.history is None)
    )
    _log_on_main_process(data)

    model = initialize_job_model(job, data.rating_scale)
    starter_corpus = _resolve_starter_corpus(job, model, data.splits["train"])
    if starter_corpus and data.rating_scale is None and not read_config(job.model_name_or_path)[1]:
        model = initialize_job_model(job, STARTER_RATING_SCALE)  # with a rating head, which checks the summaries
    _adapt_to_texts(job, model, data.splits["train"])
    extra_history = None if job.history is None else _read_history(job.history, read_options, data, model.config)
    model.config.data_split = asdict(data.rule) if data.rule else None
    model.config.data_columns = read_options.merge_columns()

    with _report_as_user_error():
        trainer = HHRRSTrainer(
            model,
            job.training_arguments,
            train_dataset=data.splits["train"],
            eval_dataset=_select_validation_reviews(data, model, job.max_eval_samples),
            callbacks=[ReleaseMemoryCallback(), *callbacks],
            extra_history=extra_history,
            rating_scale=data.rating_scale,
            starter_corpus=starter_corpus,
        )
    assert isinstance(trainer.history, ReviewTable)
    # First, so that it logs before the progress bar opens.
    trainer.callback_handler.callbacks.insert(0, _CoverageCallback(model, trainer.history, data.splits["train"]))
    return trainer


def initialize_job_model(job: TrainingJob, rating_scale: int | None) -> HHRRSForConditionalGeneration:
    """Creates the model that `job` starts from. `rating_scale` is that of its data, or None without ratings."""
    settings = _get_fixed_settings(job)
    _, is_trained = read_config(job.model_name_or_path)
    if rating_scale is None and not is_trained:
        settings["rating_task"] = False
    set_seed(job.training_arguments.seed)
    return initialize_model(
        job.model_name_or_path,
        rating_scale=rating_scale,
        inner_dropout=job.inner_dropout,
        language=job.language,
        trust_remote_code=job.trust_remote_code,
        **settings,
    )


def _get_fixed_settings(job: TrainingJob) -> Keywords:
    """Returns the model's settings that `job` sets, or inherits from the run that it resumes."""
    return RunDirectory(str(job.training_arguments.output_dir)).get_inherited_settings() | dict(job.model_settings)


def _resolve_starter_corpus(job: TrainingJob, model: HHRRSForConditionalGeneration, reviews: pa.Table) -> bool:
    """Returns whether `job` adds the starter corpus to its training `reviews`, and logs what follows from that."""
    is_added, is_trained = job.starter_corpus, read_config(job.model_name_or_path)[1]
    if is_added is None:
        is_added = RunDirectory(str(job.training_arguments.output_dir)).get_inherited_starter_corpus()
    if is_added is None:
        is_added = has_few_summaries(model.config, is_trained, reviews) and _has_starter_language(job, model, reviews)
    summary_count = count_values(reviews, "summary")
    if is_added:
        _log_on_main_process(
            f"{summary_count:,} of the training reviews have a summary. The model also trains on the starter corpus of "
            "model-written English reviews; --starter_corpus false leaves it out."
        )
    elif not summary_count and (model.config.is_rating_only or not is_trained):
        _log_on_main_process(
            "No training review has a summary, so the model will predict only ratings. "
            "With --starter_corpus true, it would learn summaries from model-written English reviews."
        )
    return is_added


def _has_starter_language(job: TrainingJob, model: HHRRSForConditionalGeneration, reviews: pa.Table) -> bool:
    """Returns whether `reviews` are in the starter corpus's language, as far as `job` and the backbone show it."""
    if job.language:
        return STARTER_LANGUAGE in job.language.split(",")
    tokenizer = get_processor(model).tokenizer
    if not check_tokenizer_fit(tokenizer, reviews):
        return False
    if languages := model.config.languages or read_card_languages(job.model_name_or_path):
        return STARTER_LANGUAGE in languages
    return check_tokenizer_fit(tokenizer, read_starter_corpus())


def _adapt_to_texts(job: TrainingJob, model: HHRRSForConditionalGeneration, reviews: pa.Table) -> None:
    """Sets the processor's length limits and the card's languages from the training `reviews`."""
    name = job.model_name_or_path
    fits_tokenizer = check_tokenizer_fit(get_processor(model).tokenizer, reviews)
    if not fits_tokenizer:
        _log_on_main_process(
            f"The tokenizer of {name} splits most words or characters of these reviews, so summaries will be slower "
            "and worse. Pass a BART that was pretrained on their language as --model_name_or_path."
        )
    for setting, limit in fit_length_limits(model, reviews, _get_fixed_settings(job), fits_tokenizer).items():
        _log_on_main_process(f"{setting} is raised to {limit} tokens to fit the training reviews.")
    if job.language:
        model.config.languages = job.language.split(",")
    elif fits_tokenizer and not read_config(name)[1]:
        model.config.languages = read_card_languages(name)


def _read_history(source: str, read_options: ReadOptions, data: PreparedData, config: HHRRSConfig) -> pa.Table:
    """Reads the reviews of `source` that may serve as history. `config` has the split rule of any earlier training."""
    rule = data.rule or (Split(**config.data_split) if config.data_split else None)
    options = replace(read_options, columns_are_hints=True)
    history = prepare_once(lambda: prepare_data(source, options, rule, keep_near_copies=True))
    if history.rating_scale not in (None, config.rating_scale):
        raise UserInputError(
            f"history={source} is on the rating scale 1-{history.rating_scale}, but the model is on "
            f"1-{config.rating_scale}. If it is on the model's scale, pass --rating_scale {config.rating_scale}."
        )
    reviews = select_history_reviews(history, data)
    _log_on_main_process(f"History: {history}\n{len(reviews):,} of its training reviews serve as history.")
    return reviews


def _select_validation_reviews(
    data: PreparedData, model: HHRRSForConditionalGeneration, max_count: int
) -> pa.Table | None:
    """Samples up to `max_count` validation reviews of `data` that `model` was not trained on, or returns None."""
    reviews = data.splits["validation"]
    if (trained_digests := read_trained_digests(model.private_files)) is not None:
        reviews = reviews.filter(~get_trained_mask(reviews, trained_digests))
    reviews = sample_evenly(reviews, max_count)
    return reviews if len(reviews) else None


@dataclass
class _CoverageCallback(TrainerCallback):
    """Logs how many training reviews can be personalized, once the model has their embeddings."""

    model: HHRRSForConditionalGeneration
    history: ReviewTable
    reviews: pa.Table

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        allow_later_reviews = get_processor(self.model).allow_later_reviews
        _log_on_main_process(Coverage(self.model, self.history, allow_later_reviews).add(self.reviews))


def _log_on_main_process(message: object) -> None:
    if initialize_processes().is_main_process:
        log_message(message)


def _parse_resume_flag(value: str | bool | None) -> str | bool:
    """Converts `value` to True, False or a checkpoint's path."""
    try:
        return string_to_bool(value or False)
    except ArgumentTypeError:
        return str(value)


@contextmanager
def _report_as_user_error() -> Iterator[None]:
    """Converts transformers' `ValueError` for a bad argument, and its `ImportError` for a missing package."""
    try:
        yield
    except (ValueError, ImportError) as error:
        raise UserInputError(str(error)) from error
