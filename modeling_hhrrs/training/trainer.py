"""`Seq2SeqTrainer` for HHRRS. The class overrides the hooks, and this package's other modules do the work."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
import pyarrow as pa
import torch
from accelerate import DistributedType
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Dataset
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
from transformers.trainer_utils import BestRun, EvalLoopOutput, TrainOutput, denumpify_detensorize, rotate_checkpoints

from ..backbone_cuda_attention import exclude_cudnn_attention
from ..backbone_cuda_graphs import is_on_gpu
from ..checkpoint_files import CARD_NAME, compute_weights_digest, create_staging_directory, replace_checkpoint
from ..data.reading import read_table
from ..data.review_table import ReviewTable
from ..data.tables import compute_table_fingerprint
from ..data.trained_texts import get_trained_mask, read_trained_digests
from ..generation import check_adapter_type
from ..history_timelines import HistorySource
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..processing_hhrrs import HHRRSProcessor
from ..reviews import UserInputError
from .arguments import HHRRSTrainingArguments
from .attributes import override_attributes
from .dataset import ExampleCollator, ReviewDataset, TrainingSampler, select_labelled_rows
from .divergence import check_losses, check_weights
from .fitting import check_rating_scales, fit_to_reviews, has_adapter
from .graphed_step import GraphedStep, check_cuda_graph_support
from .losses import compute_mean_losses, compute_undeclared_loss, sum_loss_terms
from .model_card import TrainingSummary, write_model_card
from .optimization import (
    apply_learning_rates,
    freeze_parameters,
    get_learning_rate_patterns,
    track_replaced_parameters,
    upcast_fp16_weights,
)
from .pushing import CheckpointUploader, UploadOptions, log_upload_failure
from .runs import OutputLock, RunDirectory, RunIdentity, remove_manifest, write_manifest
from .settings import get_model_settings, get_training_settings
from .validation import (
    Evaluation,
    ReviewEvalPrediction,
    ReviewPredictionOutput,
    check_evaluation_arguments,
    predict_batch,
    preserve_weights,
    refuse_ignore_keys,
    score_outputs,
)

if TYPE_CHECKING:
    import optuna

Trial: TypeAlias = "optuna.Trial | dict[str, object] | None"
Batch = dict[str, Tensor]
# The arguments that an override passes on to transformers unread. They differ between its releases.
Forwarded = Any

logger = logging.getLogger(__name__)


class HHRRSTrainer(Seq2SeqTrainer):
    """A `Seq2SeqTrainer` that reads reviews, looks up their histories, and scales each loss term exactly.

    A data set is anything that `load_reviews` reads, such as a list, `Dataset` or DataFrame. Training first adds
    embeddings for new customers and products, and fits the rating prior and the summary statistics. It ends by
    fitting the confidence on `eval_dataset`. Evaluation always generates summaries.

    Args:
        processing_class: The `HHRRSProcessor`. By default, `model.processor`.
        compute_metrics: Gets a `ReviewEvalPrediction`. Its results are added to the built-in metrics.
        preprocess_logits_for_metrics: Not supported, since evaluation gives token ids and no logits.
        history: Where a review without inline histories gets them. By default, the training reviews.
        extra_history: Reviews that join the training reviews as history, but are not targets.
        rating_scale: The data's highest possible rating, where a trained model would infer another.

    The other arguments are those of `Seq2SeqTrainer`.
    """

    args: Seq2SeqTrainingArguments
    model: PreTrainedModel
    processing_class: HHRRSProcessor
    train_dataset: ReviewDataset | None
    hub_model_id: str | None  # type: ignore[assignment]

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
        history: HistorySource | None = None,
        extra_history: object = None,
        rating_scale: int | None = None,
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
        check_evaluation_arguments(args)
        if (args.metric_for_best_model or "").removesuffix("_balanced").endswith("mae"):
            args.greater_is_better = False  # transformers minimizes only a metric whose name ends in "loss"
        args.remove_unused_columns = False  # the collator needs the reviews' fields
        self._train_reviews = None if train_dataset is None else read_table(train_dataset)
        self._extra_history = None if extra_history is None else read_table(extra_history)
        super().__init__(
            model=model,
            args=args,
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
        self.model_accepts_loss_kwargs = True  # `compute_loss` scales for gradient accumulation itself
        if processing_class is None and isinstance(data_collator, ProcessorMixin):
            processing_class = data_collator
        self._processor_argument = processing_class
        self._has_custom_collator = data_collator not in (None, self._get_processor())
        self._data_rating_scale = rating_scale
        self.history = self._create_history() if history is None else history
        self._attach_model()

        self.graphed_step: GraphedStep | None = None
        self._last_outputs: dict[str, np.ndarray] = {}  # of the last evaluation loop, for `predict`
        self._uploader = CheckpointUploader()
        self._output_lock = OutputLock()  # held from the start of training until the final save
        self._run_identities: dict[Path, RunIdentity] = {}  # of the directories that this trainer has trained in
        if isinstance(args, HHRRSTrainingArguments) and args.early_stopping_patience is not None:
            self.add_callback(EarlyStoppingCallback(args.early_stopping_patience))

    # The model and the data

    @property
    def hhrrs(self) -> HHRRSForConditionalGeneration:
        """The model inside any wrapper, such as PEFT's."""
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

    def _create_history(self) -> HistorySource:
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
        if (reviews := self._train_reviews) is not None:
            rows = select_labelled_rows(reviews, config.rating_task)
            self.train_dataset = ReviewDataset(reviews, self.history, processor, rows)
        model.processor = self.processing_class = self.callback_handler.processing_class = processor
        if not self._has_custom_collator:
            # DataParallel splits each input by rows, which the indices of a packing plan do not survive.
            has_static_shapes = self.args.device.type == "cuda" and self.args.n_gpu == 1
            self.data_collator = ExampleCollator(processor, config if has_static_shapes else None)
        if self.args.generation_config is not None:
            model.generation_config = self.load_generation_config(self.args.generation_config)  # type: ignore[arg-type]
        self.last_evaluation: Evaluation | None = None  # of `evaluate`, as long as the weights are unchanged
        self._parameter_count: int | None = None
        self._loaded_step: int | None = None  # of the best checkpoint, once training has loaded it
        # The sum and the count of each term since the last log.
        self._loss_totals = torch.zeros(2, len(model.get_loss_terms()), device=self.args.device)

    def _get_dataloader(self, dataset: object, *args: Forwarded, **kwargs: Forwarded) -> DataLoader[object]:
        if not isinstance(dataset, ReviewDataset):
            dataset = ReviewDataset(read_table(dataset), self.history, self.processing_class)
        dataset.yields_examples = isinstance(self.data_collator, ExampleCollator)
        # `dataloader_drop_last` is for training: an evaluation scores every review.
        drop_last = self.args.dataloader_drop_last and kwargs.get("is_training", False)
        with override_attributes(self.args, dataloader_drop_last=drop_last):
            return super()._get_dataloader(dataset, *args, **kwargs)

    def _get_train_sampler(self, train_dataset: ReviewDataset) -> TrainingSampler:  # type: ignore[override]
        args = self.args
        global_batch_size = self._train_batch_size * args.world_size
        return TrainingSampler(
            train_dataset,
            args.train_sampling_strategy,
            step_size=global_batch_size * args.gradient_accumulation_steps,
            length_multiple=global_batch_size if args.world_size > 1 else 1,
            seed=args.seed if args.data_seed is None else args.data_seed,
            get_epoch=lambda: self.state.epoch or 0.0,
        )

    def _get_eval_sampler(self, eval_dataset: ReviewDataset) -> list[int]:  # type: ignore[override]
        if not len(eval_dataset):
            raise UserInputError("There are no reviews to evaluate on.")
        eval_dataset.evaluation_order = eval_dataset.sort_by_length(np.arange(len(eval_dataset))).tolist()
        return eval_dataset.evaluation_order

    # Training

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Trial = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """As in transformers. `resume_from_checkpoint=True` takes the last complete checkpoint, if there is one."""
        if self.train_dataset is None:
            raise UserInputError("Training needs a train_dataset.")
        refuse_ignore_keys("ignore_keys_for_eval", ignore_keys_for_eval)
        # The base class would set up the trial and the model only after the checkpoint is chosen, which needs both.
        self._hp_search_setup(trial)
        if self.model_init is not None:
            self._reinitialize_model(trial)
        self._acquire_output_lock()
        try:
            self._prepare_model()
            checkpoint = self._initialize_run(Path(self._get_output_dir(trial)), resume_from_checkpoint)
            with (
                override_attributes(self, model_init=None),
                override_attributes(self.hhrrs, is_training_recorded=True),
                self._uploader.delete_snapshots_on_interrupt(),
            ):
                output = super().train(str(checkpoint) if checkpoint else None, trial)
        except BaseException:
            self._output_lock.release()
            raise
        finally:
            self.graphed_step = None
        if self.args.load_best_model_at_end and self.state.best_global_step not in (None, self.state.global_step):
            self.last_evaluation, self._loaded_step = None, self.state.best_global_step
        if trial is None:
            self._fit_confidence()
        return output

    def _fit_confidence(self) -> None:
        model = self.hhrrs
        is_reranked = (
            model.config.consensus and model.summary_statistics is not None and not self.args.prediction_loss_only
        )
        if not is_reranked or self.eval_dataset is None or isinstance(self.eval_dataset, dict):
            return
        from .confidence import fit_confidence  # slow to import

        if self.last_evaluation is None:
            self.evaluate()
        assert self.last_evaluation is not None
        fit_confidence(model.config, self.last_evaluation)

    def hyperparameter_search(
        self,
        hp_space: Callable[..., dict[str, float]] | None = None,
        compute_objective: Callable[[dict[str, float]], float] | None = None,
        *args: Forwarded,
        **kwargs: Forwarded,
    ) -> BestRun | list[BestRun]:
        """As in transformers: by default, the objective is `eval_loss`, or the sum of `compute_metrics`'s results."""
        try:
            return super().hyperparameter_search(
                hp_space, compute_objective or self._compute_objective, *args, **kwargs
            )
        finally:
            self._output_lock.release()

    def _compute_objective(self, metrics: dict[str, float]) -> float:
        """The base class would add up the built-in metrics too."""
        if self.last_evaluation is None:
            raise UserInputError("With several data sets as eval_dataset, pass compute_objective.")
        custom_metrics = self.last_evaluation.custom_metrics
        return sum(custom_metrics.values()) if custom_metrics else metrics["eval_loss"]

    def _reinitialize_model(self, trial: Trial) -> None:
        set_seed(self.args.seed)
        self.model = self.model_wrapped = cast(PreTrainedModel, self.call_model_init(trial))
        self.optimizer = self.lr_scheduler = None
        if self.place_model_on_device:
            self._move_model_to_device(self.model, self.args.device)
        self._attach_model()

    def _prepare_model(self) -> None:
        assert self.train_dataset is not None
        self.train_dataset.examples.clear()  # the history or the processor may have changed since the last call
        self.last_evaluation = self._parameter_count = self._loaded_step = None
        self._loss_totals.zero_()
        with track_replaced_parameters(self.model, self.optimizer):
            fit_to_reviews(self.hhrrs, self.train_dataset.reviews, self._extra_history)
        if isinstance(self.args, HHRRSTrainingArguments):
            self.args.derive_learning_rates()
            freeze_parameters(self.hhrrs, self.args)
            if self.args.cuda_graphs:
                self.graphed_step = self._create_graphed_step()
        if not self.is_deepspeed_enabled:
            upcast_fp16_weights(self.model)

    def _create_graphed_step(self) -> GraphedStep:
        overrides_loss = getattr(self.compute_loss, "__func__", None) is not HHRRSTrainer.compute_loss
        conflicts = {
            "several devices": self.accelerator.distributed_type != DistributedType.NO or self.args.n_gpu > 1,
            "a custom loss": overrides_loss or self.compute_loss_func is not None,
            f"device={self.args.device}": not is_on_gpu(self.hhrrs),
        }
        check_cuda_graph_support(self.model, self.args, conflicts)
        return GraphedStep(self.model, self.compute_loss)

    def _prepare_for_training(self, *args: Forwarded, **kwargs: Forwarded) -> tuple[nn.Module, DataLoader[object]]:
        """Keeps the token embeddings in the root FSDP group.

        accelerate gives the input and output embeddings a group of their own. BART's encoder and decoder hold the same
        weight in two further modules, and FSDP2 refuses a parameter that is in two groups.
        """
        getter_names = ("get_input_embeddings", "get_output_embeddings") if self.is_fsdp_enabled else ()
        with override_attributes(self.hhrrs, **dict.fromkeys(getter_names, lambda: None)):
            return super()._prepare_for_training(*args, **kwargs)

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        """As in transformers, with the rates of `HHRRSTrainingArguments` for the new modules and the biases."""
        is_new = self.optimizer is None
        try:
            optimizer = super().create_optimizer(model)
        except ImportError as error:
            raise UserInputError(f"optim={self.args.to_dict()['optim']} needs another package: {error}") from error
        if is_new and isinstance(self.args, HHRRSTrainingArguments):
            apply_learning_rates(optimizer, model or self.model, get_learning_rate_patterns(self.hhrrs), self.args)
        return optimizer

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | None]:
        """One optimizer step's micro-batches, and each loss term's count over all of them on all ranks."""
        if self.state.global_step >= self.state.max_steps:  # resumed from the last step
            return [], None
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        counts = torch.zeros_like(self._loss_totals[0], dtype=torch.long)
        for batch in batches:
            counts += self.hhrrs.count_loss_terms(batch).sum(0).to(device)
        return batches, self.accelerator.reduce(counts, "sum")

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        self.last_evaluation = None
        if self.graphed_step is not None and isinstance(num_items_in_batch, Tensor) and self.graphed_step.prepare():
            if self.optimizer is not None and hasattr(self.optimizer, "train"):  # a schedule-free optimizer
                self.optimizer.train()
            return self.graphed_step.run(self._prepare_inputs(inputs), num_items_in_batch)
        with exclude_cudnn_attention(self.args.device):  # activation checkpointing runs the layers again in `backward`
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor | tuple[Tensor, object]:
        """The weighted sum of the model's loss terms, each divided by its own count in the whole optimizer step.

        What a subclass adds to `loss` in `forward` counts as a mean over its micro-batch. A `compute_loss_func`
        replaces all of this; it gets the outputs, the labels and the number of label tokens in the step.

        Args:
            num_items_in_batch: The step's counts (terms,), from `get_batch_samples`. By default, those of `inputs`.
        """
        needs_logits = return_outputs or self.compute_loss_func is not None
        outputs = model(**inputs, smoothing=self.args.label_smoothing_factor, return_logits=needs_logits)
        sums, counts = sum_loss_terms(outputs)
        if model.training:
            self._loss_totals += torch.stack([sums.detach(), counts])
        rank_count = batch_count = 1
        if isinstance(num_items_in_batch, Tensor):  # the ranks' gradients are averaged, where they should be summed
            counts, rank_count = num_items_in_batch, self.accelerator.num_processes
            batch_count = self.current_gradient_accumulation_steps
        if self.compute_loss_func is not None:
            loss = self.compute_loss_func(outputs, inputs["labels"], num_items_in_batch=counts[0]) * rank_count
        else:
            loss = self.hhrrs.combine_losses(sums * rank_count / counts.clamp(min=1))
            loss = loss + compute_undeclared_loss(self.hhrrs, outputs) / batch_count
        return (loss, outputs) if return_outputs else loss

    def floating_point_ops(self, inputs: Batch) -> int:
        """As in transformers, but the parameters are counted once for a run, not in each step."""
        if self._parameter_count is None:
            self._parameter_count = self.model.num_parameters(exclude_embeddings=True)
        return 6 * inputs["input_ids"].numel() * self._parameter_count if "input_ids" in inputs else 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Adds each loss term. Logging synchronizes with the device anyway, so divergence is checked here."""
        if "loss" in logs:
            sums, counts = self.accelerator.reduce(self._loss_totals, "sum").tolist()
            logs |= compute_mean_losses(self.hhrrs.get_loss_terms(), sums, counts)
            self._loss_totals.zero_()
        check_losses(self, logs)
        if "loss" in logs or "train_loss" in logs:
            check_weights(self)
        super().log(logs, start_time)

    # Evaluation

    def evaluate(
        self,
        eval_dataset: object = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: Forwarded,
    ) -> dict[str, float]:
        """As in transformers, which would drop `gen_kwargs` for a dict of data sets."""
        datasets = self.eval_dataset if eval_dataset is None else eval_dataset
        if not isinstance(datasets, dict):
            return super().evaluate(cast(Dataset[object], eval_dataset), ignore_keys, metric_key_prefix, **gen_kwargs)
        metrics: dict[str, float] = {}
        for name, dataset in datasets.items():
            key_or_dataset = name if eval_dataset is None else dataset
            metrics |= self.evaluate(key_or_dataset, ignore_keys, f"{metric_key_prefix}_{name}", **gen_kwargs)
        return metrics

    def predict(self, test_dataset: object, *args: Forwarded, **kwargs: Forwarded) -> ReviewPredictionOutput:
        """As in transformers: `predictions` are the summaries' token ids. The ratings are further attributes."""
        output = ReviewPredictionOutput(*super().predict(cast(Dataset[object], test_dataset), *args, **kwargs))
        output.rating_logits = self._last_outputs.get("rating_logits")
        output.rating_labels = self._last_outputs["rating_labels"]
        return output

    def evaluation_loop(
        self,
        dataloader: DataLoader[object],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Lets the base class gather the results of `predict_batch`, and scores them in the data set's order.

        `prediction_loss_only` is true wherever there is no `compute_metrics`, so only that of `args` applies.
        """
        refuse_ignore_keys("ignore_keys", ignore_keys)
        if self.graphed_step is not None:
            self.graphed_step.release_if_large()
        with ExitStack() as stack:
            if (self.args.bf16_full_eval or self.args.fp16_full_eval) and not self.is_in_train:
                stack.enter_context(preserve_weights(self.model))
            stack.enter_context(override_attributes(self, compute_metrics=None))
            gathered = super().evaluation_loop(dataloader, description, metric_key_prefix=metric_key_prefix)
        dataset = cast(ReviewDataset, dataloader.dataset)
        evaluation = score_outputs(self.hhrrs, dataset, cast(dict[str, np.ndarray], gathered.predictions))
        outputs = self._last_outputs = evaluation.outputs
        if self.compute_metrics is not None and "token_ids" in outputs:
            evaluation.custom_metrics = denumpify_detensorize(self.compute_metrics(ReviewEvalPrediction(outputs)))
        if metric_key_prefix == "eval":
            self.last_evaluation = evaluation
        metrics = (gathered.metrics or {}) | evaluation.get_prefixed_metrics(metric_key_prefix)
        # transformers' annotation omits that `predictions` is None under `prediction_loss_only`.
        return EvalLoopOutput(outputs.get("token_ids"), outputs["labels"], metrics, len(dataset))  # type: ignore[arg-type]

    def prediction_step(  # type: ignore[override]
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[None, dict[str, Tensor], None]:
        """The results of `predict_batch`, as the logits that the base class gathers."""
        options = {name: value for name, value in self._gen_kwargs.items() if value is not None}
        with torch.no_grad(), self.accelerator.autocast():
            inputs = self._prepare_inputs(inputs)
            return None, predict_batch(self.hhrrs, model, inputs, None if prediction_loss_only else options), None

    # Saving and resuming

    def get_run_identity(self) -> RunIdentity:
        """The data and the settings, by which a resume recognizes its run."""
        model_settings = get_model_settings(self.hhrrs.config, self.processing_class)
        del model_settings["summary_statistics"]  # no trained weight depends on it
        return RunIdentity(
            data=self._data_fingerprint,
            model=model_settings,
            training=get_training_settings(self.args),
        )

    @cached_property
    def _data_fingerprint(self) -> str:
        tables = (self._train_reviews, self._extra_history)
        return "+".join(compute_table_fingerprint(table) for table in tables if table is not None)

    def _acquire_output_lock(self) -> None:
        if self.is_world_process_zero():
            self._output_lock.acquire(self._output_directory)

    @property
    def _output_directory(self) -> Path:
        return Path(str(self.args.output_dir))

    def _initialize_run(self, directory: Path, resume_from_checkpoint: str | Path | bool | None) -> Path | None:
        """Records the run in `directory`, and returns the checkpoint to resume from."""
        identity, run = self.get_run_identity(), RunDirectory(directory)
        checkpoint = None
        if resume_from_checkpoint or directory not in self._run_identities:
            checkpoint = run.select_checkpoint(identity, resume_from_checkpoint)
        self._run_identities[directory] = identity
        self._uploader.wait_until_idle()  # its snapshot would be deleted as an unfinished save
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            run.initialize_run(identity)
        if checkpoint and self.is_world_process_zero():
            logger.warning("Resuming from %s.", checkpoint)
        return checkpoint

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self.hhrrs.load_private_files(Path(resume_from_checkpoint))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As in transformers, with the processor, the private files and the card. Diverged weights are refused."""
        check_weights(self)
        is_output_directory = output_dir is None or Path(output_dir).resolve() == self._output_directory.resolve()
        is_final = is_output_directory and not self.is_in_train
        if is_final:
            self._acquire_output_lock()
        try:
            super().save_model(output_dir, _internal_call)
        finally:
            if is_final:
                self._output_lock.release()

    def _save_checkpoint(self, model: nn.Module, trial: Trial) -> None:
        run_directory = Path(self._get_output_dir(trial))
        checkpoint = run_directory / f"checkpoint-{self.state.global_step}"
        if self.args.should_save:
            remove_manifest(checkpoint)
        # Older checkpoints are deleted, and this one is pushed, only once it is complete.
        with override_attributes(self.args, save_total_limit=None, push_to_hub=False):
            super()._save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            write_manifest(checkpoint, self._run_identities.get(run_directory) or self.get_run_identity())
            best_checkpoint = self.state.best_model_checkpoint
            rotate_checkpoints(str(run_directory), self.args.save_total_limit, best_checkpoint, use_mtime=True)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        """The weights are moved in last, so a directory that has them is complete."""
        directory = Path(output_dir or self._output_directory)
        if not self.args.should_save:
            super()._save(str(directory), state_dict)
            return
        with create_staging_directory(directory) as staging:
            super()._save(str(staging), state_dict)
            if self.model is not self.hhrrs:  # PEFT saves nothing but the adapter's weights
                self.hhrrs.save_private_files(staging)
            for name in "training_args.bin", CARD_NAME:  # a pickle that can hold a token, and PEFT's boilerplate
                (staging / name).unlink(missing_ok=True)
            write_model_card(directory, self._summarize_training(), compute_weights_digest(staging))
            replace_checkpoint(staging, directory)

    def create_model_card(self) -> None:  # type: ignore[override]
        """Writes the card from its template, unless the one in `output_dir` has been edited."""
        if self.is_world_process_zero():
            directory = self._output_directory
            write_model_card(directory, self._summarize_training(), compute_weights_digest(directory))

    def _get_held_out_metrics(self) -> dict[str, float]:
        """Those of the last evaluation, unless most of its reviews are training reviews."""
        evaluation, trained_digests = self.last_evaluation, read_trained_digests(self.hhrrs.private_files)
        if evaluation is None:
            return {}
        is_trained = (
            trained_digests is not None and get_trained_mask(evaluation.dataset.reviews, trained_digests).mean() > 0.5
        )
        return {} if is_trained else evaluation.metrics

    def _summarize_training(self) -> TrainingSummary:
        return TrainingSummary(
            config=self.hhrrs.config,
            settings=get_training_settings(self.args) | get_model_settings(self.hhrrs.config, self.processing_class),
            reviews=self._train_reviews,
            metrics=self._get_held_out_metrics(),
            step_count=self._loaded_step or self.state.global_step,
            is_adapter=has_adapter(self.hhrrs),
        )

    # The Hub

    def init_hf_repo(self) -> None:  # type: ignore[override]
        """The first push creates the repository, so a Hub that is down cannot stop training."""
        self.hub_model_id = self.args.hub_model_id or self._output_directory.resolve().name

    def push_to_hub(  # type: ignore[override]
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        *,
        commit_description: str | None = None,
        create_pr: bool = False,
        tags: Sequence[str] | str | None = None,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Saves the model, and uploads its files and card. With `blocking=False` it returns a future.

        The repository must be private unless `private` or `hub_private_repo` is False.
        """
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        options = UploadOptions(
            private=private,
            token=token,
            revision=revision,
            commit_message=commit_message,
            commit_description=commit_description,
            create_pr=create_pr,
            tags=tags,
        )
        upload = self._uploader.start_upload(self, self._output_directory, options, is_daemon=blocking)
        with self._uploader.delete_snapshots_on_interrupt():
            return upload.result() if blocking else upload

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        if self._uploader.is_idle or self.args.hub_always_push:
            options = UploadOptions(commit_message=f"Training in progress, step {self.state.global_step}")
            self._uploader.start_upload(self, Path(checkpoint_folder), options).add_done_callback(log_upload_failure)

    def _finish_current_push(self) -> None:
        self._uploader.wait_until_idle()
