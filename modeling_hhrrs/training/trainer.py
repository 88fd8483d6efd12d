"""`Seq2SeqTrainer` for HHRRS. The class overrides the hooks, and its callbacks log, check and upload."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Unpack, cast

import numpy as np
import pyarrow as pa
import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Dataset, Sampler
from transformers import (
    DataCollator,
    EarlyStoppingCallback,
    EvalPrediction,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TrainerCallback,
    set_seed,
)
from transformers.trainer_utils import TrainOutput, default_compute_objective, number_of_arguments, speed_metrics

from ..backbone_cuda_attention import exclude_cudnn_attention
from ..checkpoint_files import compute_weights_digest
from ..data.reading import read_table
from ..data.review_table import ReviewTable
from ..data.tables import compute_table_fingerprint
from ..generation import check_adapter_type
from ..history_timelines import HistorySource
from ..modeling_hhrrs import HHRRSForConditionalGeneration, HHRRSOutput
from ..processing_hhrrs import HHRRSProcessor
from ..reviews import UserInputError
from .arguments import HHRRSTrainingArguments, create_base_arguments
from .dataset import ExampleCollator, ReviewDataset, TrainingSampler, select_labelled_rows
from .divergence import DivergenceCallback, check_weights
from .fitting import check_rating_scales, fit_to_reviews, has_adapter
from .graphed_step import GraphedStep, check_cuda_graph_support
from .losses import LossTermCallback, sum_loss_terms
from .model_card import TrainingSummary, write_model_card
from .optimization import (
    apply_learning_rates,
    freeze_parameters,
    share_token_embeddings,
    track_replaced_parameters,
    upcast_fp16_weights,
)
from .pushing import CheckpointUploader, UploadOptions
from .runs import OutputLock, RunIdentity, remove_manifest
from .saving import CheckpointCallback, check_deepspeed_config, stage_checkpoint
from .settings import get_model_settings, get_training_settings
from .starter_corpus import read_starter_corpus
from .validation import (
    Evaluation,
    ReviewPredictionOutput,
    get_generation_options,
    predict_batch,
    preserve_weights,
    refuse_ignore_keys,
    score_outputs,
)

if TYPE_CHECKING:
    import optuna

Trial: TypeAlias = "optuna.Trial | dict[str, object] | None"
Batch = dict[str, Tensor]


class HHRRSTrainer(Seq2SeqTrainer):
    """A `Seq2SeqTrainer` that reads reviews, looks up their histories, and scales each loss term exactly.

    A data set is anything that `load_reviews` reads, such as a list, `Dataset` or DataFrame. Training first adds
    embeddings for new customers and products, and fits the rating prior. Evaluation always generates summaries.

    Args:
        args: The trainer keeps a copy, so make any later change to `trainer.args`.
        processing_class: The `HHRRSProcessor`. By default, `model.processor`.
        compute_metrics: Gets a `ReviewEvalPrediction`. Its results are added to the built-in metrics.
        preprocess_logits_for_metrics: Not supported, since evaluation gives token ids and no logits.
        history: The reviews, or their `ReviewTable`, that histories are looked up in. By default, the training reviews.
        extra_history: Reviews that join the training reviews as history, but are not targets.
        rating_scale: The data's highest possible rating, where a trained model would infer another.
        starter_corpus: Whether to train on the package's model-written English reviews as well as on `train_dataset`.

    The other arguments are those of `Seq2SeqTrainer`.
    """

    args: Seq2SeqTrainingArguments
    model: PreTrainedModel
    processing_class: HHRRSProcessor
    train_dataset: ReviewDataset | None

    def __init__(
        self,
        model: nn.Module | None = None,
        args: Seq2SeqTrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: ProcessorMixin | PreTrainedTokenizerBase | None = None,
        model_init: Callable[..., PreTrainedModel] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LambdaLR | None] = (None, None),
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        history: object = None,
        extra_history: object = None,
        rating_scale: int | None = None,
        starter_corpus: bool = False,
    ) -> None:
        if (model is None) == (model_init is None):
            raise UserInputError("HHRRSTrainer needs either model or model_init, and not both.")
        if history is not None and extra_history is not None:
            raise UserInputError("Pass either history or extra_history, not both.")
        if preprocess_logits_for_metrics is not None:
            raise UserInputError(
                "preprocess_logits_for_metrics is not supported: compute_metrics gets generated token ids, not logits."
            )
        args = args or HHRRSTrainingArguments()
        self._train_reviews = None if train_dataset is None else read_table(train_dataset)
        self._extra_history = None if extra_history is None else read_table(extra_history)
        super().__init__(
            model=model,
            args=create_base_arguments(args),
            data_collator=data_collator,
            train_dataset=self._train_reviews,
            eval_dataset=cast(Dataset[object], eval_dataset),  # `_get_dataloader` converts it
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        if self.is_deepspeed_enabled:
            check_deepspeed_config(self.accelerator.state.deepspeed_plugin.deepspeed_config)
        self._passed_args, self._passed_values = args, dict(vars(args))
        self._model_init = model_init
        if model_init is not None:  # `train` creates and fits each run's model before the base class asks for it
            self.model_init = lambda: self.model
        self.model_accepts_loss_kwargs = True  # `compute_loss` scales for gradient accumulation itself
        if processing_class is None and isinstance(data_collator, ProcessorMixin):
            processing_class = data_collator
        self._processor_argument = processing_class
        self._has_custom_collator = data_collator not in (None, self._get_processor())
        self._data_rating_scale = rating_scale
        self._uses_starter_corpus = starter_corpus
        self.history = history if isinstance(history, HistorySource) else self._create_history(history)
        self.graphed_step: GraphedStep | None = None

        self._output_lock = OutputLock()  # held from the start of training until the final save
        self._uploader = CheckpointUploader(self, uploads_each_save=args.push_to_hub)
        self._checkpoints = CheckpointCallback(args.save_total_limit, self._uploader)
        self._loss_terms = LossTermCallback()
        # They come first, so that the other callbacks get complete logs and complete checkpoints.
        self.callback_handler.callbacks[:0] = [self._loss_terms, DivergenceCallback(self), self._checkpoints]
        if isinstance(args, HHRRSTrainingArguments) and args.early_stopping_patience is not None:
            self.add_callback(EarlyStoppingCallback(args.early_stopping_patience))
        self._attach_model()

    # The model and the data

    @property
    def hhrrs(self) -> HHRRSForConditionalGeneration:
        """Returns the model inside any wrapper, such as PEFT's."""
        for module in self.model.modules():
            if hasattr(type(module), "get_loss_terms"):  # remote code has its own copy of the class
                return cast(HHRRSForConditionalGeneration, module)
        raise UserInputError(f"model must be an HHRRS model, got a {type(self.model).__name__}.")

    def _get_processor(self) -> HHRRSProcessor:
        processor = self._processor_argument
        if processor is None or processor is getattr(self.hhrrs.processor, "tokenizer", None):
            processor = self.hhrrs.processor
        if not isinstance(processor, ProcessorMixin):
            raise UserInputError(f"processing_class must be an HHRRSProcessor, got {type(processor).__name__}.")
        return cast(HHRRSProcessor, processor)

    def _create_history(self, reviews: object) -> HistorySource:
        if reviews is not None:
            return ReviewTable(reviews)
        if tables := [table for table in (self._train_reviews, self._extra_history) if table is not None]:
            return ReviewTable(pa.concat_tables(tables))
        attached_history = self._get_processor().history
        return ReviewTable() if attached_history is None else attached_history

    def _attach_model(self) -> None:
        """Sets all that depends on `self.model`, which `model_init` replaces for each run."""
        model, processor = self.hhrrs, self._get_processor()
        config = model.config
        check_adapter_type(self.model)
        check_rating_scales(config, processor, self._train_reviews, self._data_rating_scale)
        self._starter_reviews = read_starter_corpus(config.rating_scale) if self._uses_starter_corpus else None
        if (reviews := self._train_reviews) is not None:
            if self._starter_reviews is not None:
                reviews = pa.concat_tables([reviews, self._starter_reviews])
            rows = select_labelled_rows(reviews, config.rating_task)
            self.train_dataset = ReviewDataset(reviews, self.history, processor, rows)
        model.processor = self.processing_class = self.callback_handler.processing_class = processor
        if not self._has_custom_collator:
            # DataParallel splits each input by rows, which the indices of a packing plan do not survive.
            has_static_shapes = self.args.device.type == "cuda" and self.args.n_gpu == 1
            self.data_collator = ExampleCollator(processor, config if has_static_shapes else None)
        if self.args.generation_config is not None:
            model.generation_config = self.load_generation_config(self.args.generation_config)  # type: ignore[arg-type]
        if self.is_fsdp_enabled:
            share_token_embeddings(model)
        self._loss_terms.set_terms(model.get_loss_terms(), self.args.device)
        self.last_evaluation: Evaluation | None = None  # of `evaluate`, as long as the weights are unchanged
        self._loaded_step: int | None = None  # of the best checkpoint, once training has loaded it

    def _get_dataloader(
        self,
        dataset: object,
        description: str,
        batch_size: int,
        sampler_fn: object = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader[object]:
        """Creates the loader of the reviews in `dataset`, with this package's sampler in place of `sampler_fn`."""
        if not isinstance(dataset, ReviewDataset):
            dataset = ReviewDataset(read_table(dataset), self.history, self.processing_class)
        dataset.yields_examples = isinstance(self.data_collator, ExampleCollator)
        if is_training:
            sampler: Sampler[int] = TrainingSampler(dataset, self.args, batch_size, lambda: self.state.epoch or 0.0)
        else:
            sampler = cast(Sampler[int], dataset.get_evaluation_indices(self.args))
        return super()._get_dataloader(dataset, description, batch_size, lambda _: sampler, is_training, dataloader_key)

    # Training

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Trial = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Fits the model to the training reviews, and trains it.

        Args:
            resume_from_checkpoint: A checkpoint of the same run, or True for the last complete one, if there is one.
            trial: The trial of a hyperparameter search.
            ignore_keys_for_eval: Not supported.
        """
        if self.train_dataset is None:
            raise UserInputError("Training needs a train_dataset.")
        if self.args.push_to_hub:  # the base class would upload the arguments and the optimizer's state
            raise UserInputError("Set push_to_hub before the trainer is created, not in trainer.args.")
        for name, value in self._passed_values.items():
            if (new_value := getattr(self._passed_args, name)) != value and new_value != getattr(self.args, name):
                raise UserInputError(f"args.{name} has changed since the trainer copied it. Set trainer.args.{name}.")
        refuse_ignore_keys("ignore_keys_for_eval", ignore_keys_for_eval)
        self._set_up_trial(trial)
        self._output_lock.acquire(self.args)
        try:
            self._prepare_model()
            run_directory = Path(self._get_output_dir(trial))
            checkpoint = self._checkpoints.start_run(
                self.args, self.hhrrs, run_directory, self.get_run_identity(), resume_from_checkpoint
            )
            self.hhrrs.is_training_recorded = True
            # The exclusion covers `backward`, in which activation checkpointing runs the layers again.
            with self._uploader.wait_on_exit(), exclude_cudnn_attention(self.args.device):
                output = super().train(str(checkpoint) if checkpoint else None, trial)
        except BaseException:
            self._output_lock.release()
            raise
        finally:
            self.hhrrs.is_training_recorded = False
            self.graphed_step = None
        if self.args.load_best_model_at_end and self.state.best_global_step not in (None, self.state.global_step):
            self.last_evaluation, self._loaded_step = None, self.state.best_global_step
        if trial is not None:  # no final save follows a trial
            self._output_lock.release()
        return output

    def _set_up_trial(self, trial: Trial) -> None:
        """Sets the arguments, the objective and the model of `trial`, since the run's identity depends on them."""
        self._hp_search_setup(trial)
        if trial is not None and getattr(self, "compute_objective", None) is default_compute_objective:
            self.compute_objective: Callable[[dict[str, float]], float] = self._compute_objective
        if self._model_init is not None:
            set_seed(self.args.seed)
            self.model = self._model_init(trial) if number_of_arguments(self._model_init) else self._model_init()
            if self.place_model_on_device:
                self._move_model_to_device(self.model, self.args.device)
            self._attach_model()

    def _compute_objective(self, metrics: dict[str, float]) -> float:
        """Returns the sum of the results of `compute_metrics` or, without any, the `eval_loss` of `metrics`."""
        if self.last_evaluation is None:
            raise UserInputError("With several data sets as eval_dataset, pass compute_objective.")
        custom_metrics = self.last_evaluation.custom_metrics
        return sum(custom_metrics.values()) if custom_metrics else metrics["eval_loss"]

    def _prepare_model(self) -> None:
        """Adds and freezes parameters, which must precede the optimizer and any distributed wrapper."""
        assert self.train_dataset is not None and self._train_reviews is not None
        self.train_dataset.examples.clear()  # the history or the processor may have changed since the last call
        self.last_evaluation = self._loaded_step = None
        with track_replaced_parameters(self.model, self.optimizer):
            fit_to_reviews(self.hhrrs, self._train_reviews, self._extra_history, self._starter_reviews)
        if isinstance(self.args, HHRRSTrainingArguments):
            self.args.derive_learning_rates()
            freeze_parameters(self.hhrrs, self.args)
            if self.args.cuda_graphs:
                overrides_loss = getattr(self.compute_loss, "__func__", None) is not HHRRSTrainer.compute_loss
                check_cuda_graph_support(self, has_custom_loss=overrides_loss or self.compute_loss_func is not None)
                self.graphed_step = GraphedStep(self.model, self._compute_scaled_loss)
        if not self.is_deepspeed_enabled:
            upcast_fp16_weights(self.model)

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        """Creates the optimizer of `model`, with the rates of `HHRRSTrainingArguments` for new modules and biases."""
        is_new = self.optimizer is None
        try:
            optimizer = super().create_optimizer(model)
        except ImportError as error:
            raise UserInputError(f"optim={self.args.to_dict()['optim']} needs another package: {error}") from error
        if is_new and isinstance(self.args, HHRRSTrainingArguments):
            apply_learning_rates(optimizer, self.hhrrs, self.args)
        return optimizer

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | None]:
        """Takes `num_batches` from `epoch_iterator`, and counts each loss term's targets on all ranks, on `device`."""
        if self.state.global_step >= self.state.max_steps:  # resumed from the last step
            return [], None
        self.last_evaluation = None
        batches = list(islice(epoch_iterator, num_batches))
        counts = torch.zeros(len(self._loss_terms.names), dtype=torch.long, device=device)
        for batch in batches:
            counts += self.hhrrs.count_loss_terms(batch).sum(0).to(device)
        return batches, self.accelerator.reduce(counts, "sum")

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor | tuple[Tensor, HHRRSOutput]:
        """Computes the loss of `model` on `inputs`, with each term divided by its count in the whole optimizer step.

        A `compute_loss_func` replaces this loss. It gets the outputs, the labels and the step's number of label tokens.

        Args:
            return_outputs: Whether to return the model's outputs too.
            num_items_in_batch: The step's counts (terms,), from `get_batch_samples`. By default, those of `inputs`.
        """
        step_counts = num_items_in_batch if isinstance(num_items_in_batch, Tensor) else None
        if step_counts is not None and self.graphed_step is not None and self.graphed_step.prepare():
            # The graph adds the gradients itself, so the base class's `backward` gets a leaf tensor.
            return self.graphed_step.run(inputs, step_counts).requires_grad_()
        loss, outputs = self._compute_scaled_loss(model, inputs, step_counts, return_logits=return_outputs)
        return (loss, outputs) if return_outputs else loss

    def _compute_scaled_loss(
        self, model: nn.Module, inputs: Batch, step_counts: Tensor | None, return_logits: bool = False
    ) -> tuple[Tensor, HHRRSOutput]:
        return_logits = return_logits or self.compute_loss_func is not None
        outputs = model(**inputs, smoothing=self.args.label_smoothing_factor, return_logits=return_logits)
        sums, counts = sum_loss_terms(outputs)
        if model.training:
            self._loss_terms.add(sums, counts)
        if step_counts is None:
            step_counts, rank_count, batch_count = counts.sum(0), 1, 1
        else:  # the ranks' gradients are averaged, where they should be summed
            rank_count, batch_count = self.accelerator.num_processes, self.current_gradient_accumulation_steps
        if self.compute_loss_func is not None:
            loss = self.compute_loss_func(outputs, inputs["labels"], num_items_in_batch=step_counts[0])
            return loss * rank_count, outputs
        # Correcting the divisors of `outputs.loss`, in place of computing it again, keeps what a subclass added to it.
        mean_count = outputs.loss.numel() * batch_count
        corrections = sums * (rank_count / step_counts.clamp(min=1) - 1 / (mean_count * counts.clamp(min=1)))
        return outputs.loss.sum() / mean_count + self.hhrrs.combine_losses(corrections.sum(0)), outputs

    # Evaluation

    def evaluate(
        self,
        eval_dataset: object = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: object,
    ) -> dict[str, float]:
        """Generates with `gen_kwargs` for `eval_dataset`, and logs its metrics under `metric_key_prefix`.

        `eval_dataset` can be a dict of data sets. `ignore_keys` is not supported.
        """
        refuse_ignore_keys("ignore_keys", ignore_keys)
        datasets = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(datasets, dict):
            metrics: dict[str, float] = {}
            for name, dataset in datasets.items():
                key_or_dataset = name if eval_dataset is None else dataset
                metrics |= self.evaluate(key_or_dataset, ignore_keys, f"{metric_key_prefix}_{name}", **gen_kwargs)
            return metrics
        self._memory_tracker.start()
        dataloader = self.get_eval_dataloader(cast(Dataset[object], eval_dataset))
        evaluation, metrics = self._run_evaluation(dataloader, metric_key_prefix, gen_kwargs)
        if metric_key_prefix == "eval":
            self.last_evaluation = evaluation
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        self._memory_tracker.stop_and_update_metrics(metrics)
        return metrics

    def predict(
        self,
        test_dataset: object,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **gen_kwargs: object,
    ) -> ReviewPredictionOutput:
        """Returns the summaries' token ids and the ratings for `test_dataset`. The arguments are as in `evaluate`."""
        refuse_ignore_keys("ignore_keys", ignore_keys)
        self._memory_tracker.start()
        dataloader = self.get_test_dataloader(cast(Dataset[object], test_dataset))
        evaluation, metrics = self._run_evaluation(dataloader, metric_key_prefix, gen_kwargs)
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        self._memory_tracker.stop_and_update_metrics(metrics)
        return evaluation.get_prediction_output(metrics)

    def _run_evaluation(
        self, dataloader: DataLoader[object], prefix: str, gen_kwargs: dict[str, object]
    ) -> tuple[Evaluation, dict[str, float]]:
        """Scores the reviews of `dataloader`, and returns the result with its metrics, whose names have `prefix`."""
        start_time = time.time()
        if self.graphed_step is not None:
            self.graphed_step.release_if_large()
        self._gen_kwargs = get_generation_options(self.args, gen_kwargs)
        self.gather_function = self.accelerator.gather
        with preserve_weights(self):
            gathered = self.evaluation_loop(dataloader, "Evaluation", metric_key_prefix=prefix)
        dataset, outputs = cast(ReviewDataset, dataloader.dataset), cast(dict[str, np.ndarray], gathered.predictions)
        evaluation = score_outputs(self.hhrrs, dataset, outputs, self.compute_metrics)
        speeds = speed_metrics(prefix, start_time, num_samples=len(dataset), num_steps=len(dataloader))
        return evaluation, evaluation.get_prefixed_metrics(prefix) | speeds

    def prediction_step(  # type: ignore[override]
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[None, dict[str, Tensor], None]:
        """Runs `model` on `inputs`, and returns the results of `predict_batch` as the logits to gather."""
        options = None if prediction_loss_only else self._gen_kwargs
        with torch.no_grad(), self.accelerator.autocast():
            return None, predict_batch(self.hhrrs, model, self._prepare_inputs(inputs), options), None

    # Saving and pushing

    def get_run_identity(self) -> RunIdentity:
        """Returns the data's fingerprint and the settings, by which a resume recognizes its run."""
        model_settings = get_model_settings(self.hhrrs.config, self.processing_class)
        return RunIdentity(data=self._data_fingerprint, model=model_settings, training=self._get_training_settings())

    def _get_training_settings(self) -> dict[str, object]:
        return get_training_settings(self.args) | ({"starter_corpus": True} if self._uses_starter_corpus else {})

    @cached_property
    def _data_fingerprint(self) -> str:
        tables = (self._train_reviews, self._extra_history, self._starter_reviews)
        return "+".join(compute_table_fingerprint(table) for table in tables if table is not None)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model, its processor, private files and card in `output_dir`. Diverged weights are refused.

        Under `push_to_hub` it then pushes, unless `_internal_call` is set.
        """
        check_weights(self)
        directory = Path(str(output_dir or self.args.output_dir))
        is_output_directory = directory.resolve() == Path(str(self.args.output_dir)).resolve()
        is_final = is_output_directory and not self.is_in_train
        if is_final:
            self._output_lock.acquire(self.args)
        try:
            if self.args.should_save:
                if _internal_call and not is_output_directory:  # a resumed run can write a checkpoint again
                    remove_manifest(directory)
                with stage_checkpoint(directory, self.hhrrs, self._summarize_training()) as staging:
                    super().save_model(str(staging), _internal_call=True)
            else:  # this rank only takes part in gathering the weights
                super().save_model(str(directory), _internal_call=True)
        finally:
            if is_final:
                self._output_lock.release()
        if self._uploader.uploads_each_save and not _internal_call:
            self.push_to_hub("Model save")

    def create_model_card(self) -> None:  # type: ignore[override]
        """Writes the card from its template, unless the one in `output_dir` has been edited."""
        if self.is_world_process_zero():
            directory = Path(str(self.args.output_dir))
            write_model_card(directory, self._summarize_training(), compute_weights_digest(directory))

    def _summarize_training(self) -> TrainingSummary:
        return TrainingSummary(
            config=self.hhrrs.config,
            settings=self._get_training_settings() | get_model_settings(self.hhrrs.config, self.processing_class),
            reviews=self._train_reviews,
            metrics=self.last_evaluation.get_held_out_metrics(self.hhrrs) if self.last_evaluation else {},
            step_count=self._loaded_step or self.state.global_step,
            is_adapter=has_adapter(self.hhrrs),
        )

    def push_to_hub(  # type: ignore[override]
        self, commit_message: str | None = "End of training", blocking: bool = True, **options: Unpack[UploadOptions]
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Saves the model, and uploads it with `commit_message` and `options`. It returns a future unless `blocking`.

        The repository must be private unless `private` or `hub_private_repo` is False.
        """
        if unknown_names := options.keys() - UploadOptions.__optional_keys__:
            raise TypeError(f"push_to_hub has no argument named {min(unknown_names)}.")
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        directory = Path(str(self.args.output_dir))
        upload = self._uploader.start_upload(directory, commit_message, options, is_daemon=blocking)
        if not blocking:
            return upload
        with self._uploader.wait_on_exit():
            return upload.result()
