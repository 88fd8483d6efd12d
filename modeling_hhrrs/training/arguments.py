"""`Seq2SeqTrainingArguments` with defaults that suit HHRRS, and the few settings that it lacks."""

import copy
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from transformers import Seq2SeqTrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig

from ..backbone_cpu_kernels import has_fast_bf16
from ..reviews import UserInputError

Value = TypeVar("Value")
Arguments = TypeVar("Arguments", bound=Seq2SeqTrainingArguments)

# Each default is `multiplier` times the rate before it, up to `maximum`, and never below that rate. A bias has few
# weights, each of which must move far.
_DERIVED_LEARNING_RATES = {"new_module_learning_rate": (10, 5e-4), "bias_learning_rate": (40, 0.02)}
_REQUIRED_VALUES = {
    # Another value would hand `compute_metrics` something other than every review's token ids, in the data's order.
    "batch_eval_metrics": False,
    "eval_do_concat_batches": True,
    "include_for_metrics": [],
    "dataloader_in_order": True,
    # Such a checkpoint is saved without notifying the callbacks, so it would get no manifest and never be resumed.
    "enable_jit_checkpoint": False,
}


def _create_flag(default: Value, help: str) -> Value:
    return field(default=default, metadata={"help": help})


@dataclass
class HHRRSTrainingArguments(Seq2SeqTrainingArguments):
    """The arguments of `HHRRSTrainer`. docs/training.md lists those that are new, or have another default."""

    new_module_learning_rate: float | None = _create_flag(
        None, "For the modules that BART lacks. By default 10 times learning_rate, up to 5e-4, and never below it."
    )
    bias_learning_rate: float | None = _create_flag(
        None, "For the phrase and rating biases. By default 40 times the new modules', up to 0.02, and never below it."
    )
    freeze_embeddings: bool = _create_flag(True, "Freeze the token embeddings, and with them the LM head.")
    frozen_encoder_share: float = _create_flag(0.7, "The fraction of the encoder's layers to freeze, from the bottom.")
    early_stopping_patience: int | None = _create_flag(
        None, "Stop after this many evaluations without improvement, and keep the best checkpoint."
    )
    cuda_graphs: bool = _create_flag(False, "On one GPU, replay each forward and backward pass as a CUDA graph.")

    num_train_epochs: float = _create_flag(2.0, "Passes over the training reviews.")
    learning_rate: float = _create_flag(6e-5, "The peak learning rate of BART's own weights.")
    warmup_steps: float = _create_flag(0.05, "A number of steps or, below 1, a fraction of all steps.")
    per_device_train_batch_size: int = _create_flag(16, "Reviews in a training batch, on each device.")
    per_device_eval_batch_size: int = _create_flag(16, "Reviews in an evaluation batch, on each device.")
    train_sampling_strategy: str = _create_flag("group_by_length", "group_by_length, random or sequential.")
    bf16: bool | None = _create_flag(None, "By default, true where the hardware computes in bf16.")  # type: ignore[assignment]
    use_cpu: bool = _create_flag(False, "Train on the CPU even where there is an accelerator.")
    eval_strategy: str = _create_flag("no", "no, steps or epoch. hhrrs train always evaluates the final weights.")
    logging_steps: float = _create_flag(20, "The number of steps between two logs of the losses.")
    logging_nan_inf_filter: bool = _create_flag(False, "Hide non-finite losses. It synchronizes the GPU at each step.")
    save_total_limit: int | None = _create_flag(2, "The number of checkpoints to keep.")
    restore_callback_states_from_checkpoint: bool = _create_flag(True, "Restore early stopping's counter on resume.")

    def __post_init__(self) -> None:
        if not 0 <= self.frozen_encoder_share <= 1:
            raise UserInputError(f"frozen_encoder_share must be between 0 and 1, got {self.frozen_encoder_share}.")
        for name in "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps":
            if getattr(self, name) < 1:
                raise UserInputError(f"{name} must be >= 1, got {getattr(self, name)}.")
        for name in "learning_rate", *_DERIVED_LEARNING_RATES:
            if (getattr(self, name) or 0) < 0:
                raise UserInputError(f"{name} must be >= 0, got {getattr(self, name)}.")
        if self.bf16 is None:
            is_accelerator_unused = self.use_cpu and torch.accelerator.is_available()
            self.bf16 = has_fast_bf16() and not is_accelerator_unused and not self.fp16
        if not torch.accelerator.is_available():
            self.use_cpu = True  # without it, torchrun's processes would each train alone
            self.dataloader_pin_memory = False
        self.derived_learning_rates: dict[str, float] = {}
        self.derive_learning_rates()
        if self.early_stopping_patience is not None:
            self.load_best_model_at_end = True
        if self.load_best_model_at_end and self.eval_strategy == "no":
            self.eval_strategy = self.save_strategy = "epoch"
        has_default_accelerator_config = self.accelerator_config is None
        super().__post_init__()
        if has_default_accelerator_config and self.dataloader_pin_memory and self.device.type == "cuda":
            assert isinstance(self.accelerator_config, AcceleratorConfig)
            self.accelerator_config.non_blocking = True  # the host prepares a batch while the GPU computes

    def derive_learning_rates(self) -> None:
        """Sets the rates that were not given from `learning_rate`, which a hyperparameter search changes."""
        rate, previous_rates = self.learning_rate, self.derived_learning_rates
        self.derived_learning_rates = {}  # a copy of the arguments shares the previous dict
        for name, (multiplier, maximum) in _DERIVED_LEARNING_RATES.items():
            if getattr(self, name) in (None, previous_rates.get(name)):
                self.derived_learning_rates[name] = max(rate, min(multiplier * rate, maximum))
                setattr(self, name, self.derived_learning_rates[name])
            rate = getattr(self, name)


def copy_arguments(args: Arguments, **changes: object) -> Arguments:
    """Copies `args` with `changes`. `dataclasses.replace` would set up the devices and derive the defaults again."""
    copied = copy.copy(args)
    vars(copied).update(changes)
    return copied


def create_base_arguments(args: Arguments) -> Arguments:
    """Checks `args`, and returns the copy that the base class of `HHRRSTrainer` gets."""
    for name, required in _REQUIRED_VALUES.items():
        if (value := getattr(args, name, required)) != required:
            raise UserInputError(f"HHRRSTrainer supports only {name}={required}, got {value}.")
    # transformers minimizes only a metric whose name ends in "loss".
    is_error_metric = (args.metric_for_best_model or "").removesuffix("_balanced").endswith("mae")
    return copy_arguments(
        args,
        greater_is_better=False if is_error_metric else args.greater_is_better,
        remove_unused_columns=False,  # the collator needs the reviews' fields
        hub_private_repo=args.hub_private_repo is not False,
        # `CheckpointCallback` deletes and uploads instead, once the new checkpoint is complete.
        save_total_limit=None,
        push_to_hub=False,
    )
