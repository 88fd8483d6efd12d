"""Loads a model together with its processor, card and private files, and refuses a damaged checkpoint."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Self, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, PROCESSOR_NAME

from .backbone_cpu_kernels import align_weights
from .checkpoint_adapters import AdapterMixin
from .checkpoint_files import CARD_NAME, ENDPOINT_FILE_NAMES, EXTENSION_MODULE
from .checkpoint_generated import IS_PACKAGE
from .checkpoint_saving import SavingMixin
from .checkpoint_source import CheckpointSource
from .checkpoint_stamps import read_optional_text
from .checkpoint_subclasses import list_unsaved_methods, restore_constructor_values
from .processing_hhrrs import HHRRSProcessor
from .reviews import UserInputError

# Trained weights are smaller by orders of magnitude, and larger ones overflow the forward pass.
_MAX_WEIGHT = torch.finfo(torch.float16).max


def create_generation_config(config: PreTrainedConfig, max_summary_length: int = 32) -> GenerationConfig:
    """Configures beam search for `max_summary_length` tokens, with the special tokens of `config`.

    A backbone's own settings, such as `min_length=56` for news, do not fit.
    """
    return GenerationConfig(
        bos_token_id=config.bos_token_id,
        eos_token_id=config.eos_token_id,
        pad_token_id=config.pad_token_id,
        decoder_start_token_id=config.decoder_start_token_id,
        forced_bos_token_id=config.bos_token_id,
        forced_eos_token_id=config.eos_token_id,
        min_length=3,  # the start token, <s>, and a word
        max_length=min(max_summary_length + 1, config.max_position_embeddings),
        num_beams=4,
        no_repeat_ngram_size=3,
        early_stopping=True,
        use_cache=True,
    )


@torch.no_grad()
def has_diverged_weights(parameters: Iterable[Tensor]) -> bool:
    """Checks this process's shards of `parameters` for a value that is NaN, or that only a diverged run gives."""
    shards = (parameter.to_local() if hasattr(parameter, "to_local") else parameter for parameter in parameters)
    extrema: dict[torch.device, list[Tensor]] = {}
    for shard in shards:
        if shard.is_floating_point() and shard.numel() and not shard.is_meta:
            extrema.setdefault(shard.device, []).extend(shard.aminmax())
    return not all((torch.stack(values).float().abs() <= _MAX_WEIGHT).all() for values in extrema.values())


class CheckpointMixin(AdapterMixin, SavingMixin):
    """A model that is loaded, saved and pushed together with its processor, its card and its private files."""

    unsaved_methods: Sequence[str] = ()  # from `list_unsaved_methods`

    @property
    def new_modules(self) -> list[str]:
        """Lists the names of the modules that BART lacks."""
        raise NotImplementedError

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | PathLike[str] | None,
        *args: object,
        **kwargs: Any,
    ) -> Self:
        """Loads a complete checkpoint, or a BART in fp32. The parameters are those of transformers.

        A checkpoint of a subclass that `cls` does not inherit from loads as that subclass under
        `trust_remote_code=True`, and is refused otherwise.
        """
        name = pretrained_model_name_or_path
        if name is not None:
            base = CheckpointSource(name, kwargs).find_base_model()
            if class_name := base.find_subclass_name(cls, bool(kwargs.get("trust_remote_code"))):
                reference = f"{EXTENSION_MODULE}.{class_name}"
                subclass: type[Self] = get_class_from_dynamic_module(reference, base.name, **base.hub_arguments)
                if isinstance(config := kwargs.get("config"), PreTrainedConfig):
                    # An Auto class made it with the installed class, whose format can be newer than the checkpoint's.
                    values = config.to_dict() | {"format_version": base.read_json(CONFIG_NAME)["format_version"]}
                    attention = config._attn_implementation
                    kwargs["config"] = subclass.config_class.from_dict(values, attn_implementation=attention)
                return subclass.from_pretrained(name, *args, **kwargs)
        # On a GPU, transformers would otherwise download code for the activation function, and fail without a network.
        if kwargs.get("use_kernels") is None:
            kwargs["use_kernels"] = kwargs.get("kernel_config") is not None
        output_loading_info = kwargs.pop("output_loading_info", False)
        # The annotation in transformers omits the tuple that `output_loading_info` returns.
        loaded = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
        model, loading_info = cast(tuple[Self, dict[str, Collection[str]]], loaded)
        if name is not None:
            # Where `name` is an adapter, `name_or_path` is its base model. The Auto classes pass them separately.
            base = CheckpointSource(model.config.name_or_path or name, kwargs)
            adapter_path = (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path")
            source = CheckpointSource(adapter_path or name, kwargs)
            is_hhrrs = base.is_hhrrs()
            model._check_missing_keys(source.name, loading_info["missing_keys"], is_hhrrs)
            restore_constructor_values(model, loading_info["missing_keys"])
            if has_diverged_weights([*model.parameters(), *model.buffers()]):
                raise UserInputError(
                    f"{source.name} has weights that are NaN or beyond ±{_MAX_WEIGHT:.0f}: its training diverged."
                )
            if is_hhrrs:
                model.unsaved_methods = list_unsaved_methods(model)
                model._load_companion_files(source, base, kwargs)
            else:
                model._initialize_from_backbone(kwargs)
            align_weights(model)
        return loaded if output_loading_info else model

    def _check_missing_keys(self, source: str, missing_keys: Iterable[str], is_hhrrs: bool) -> None:
        # A subclass may add modules of its own, and a BART lacks all of `new_modules`.
        new_modules = tuple(self.new_modules)
        required_keys = [key for key in missing_keys if key.startswith(("model.", "lm_head.", *new_modules))]
        if not is_hhrrs:
            required_keys = [key for key in required_keys if not key.removeprefix("model.").startswith(new_modules)]
        if required_keys and is_hhrrs and type(self).__name__ not in (self.config.architectures or ()):
            raise UserInputError(
                f"{source} lacks the weight {min(required_keys)} of {type(self).__name__}. "
                "A subclass with its own history reader or rating head starts from a BART."
            )
        if required_keys:
            raise UserInputError(f"{source} is an incomplete checkpoint: it lacks the weight {min(required_keys)}.")

    def _initialize_from_backbone(self, arguments: Mapping[str, object]) -> None:
        if arguments.get("generation_config") is None:
            self.generation_config = create_generation_config(self.config)
        # transformers takes the stored dtype, and AdamW turns fp16 weights into NaN.
        if not (arguments.get("dtype") or arguments.get("torch_dtype") or getattr(self, "is_quantized", False)):
            self.float().config.dtype = torch.float32

    def _load_companion_files(
        self, source: CheckpointSource, base: CheckpointSource, arguments: Mapping[str, object]
    ) -> None:
        """Loads all but the weights. `source` differs from `base` where it is an adapter."""
        if arguments.get("generation_config") is None:
            # transformers falls back on greedy defaults where this file is missing or cannot be parsed.
            if base.find_file(GENERATION_CONFIG_NAME) is None:
                raise UserInputError(f"{base.name} is an incomplete checkpoint: it lacks {GENERATION_CONFIG_NAME}.")
            GenerationConfig.from_pretrained(base.name, **base.hub_arguments)
        self._restore_private_files(base)
        for candidate in source, base:
            if candidate.find_file(PROCESSOR_NAME):
                self.processor = _load_processor(candidate, bool(arguments.get("trust_remote_code")))
                break
        else:
            # `AutoProcessor` would follow this entry, and build a processor with default settings.
            if "AutoProcessor" in base.read_json("tokenizer_config.json").get("auto_map", ()):
                raise UserInputError(f"{base.name} is an incomplete checkpoint: it lacks {PROCESSOR_NAME}.")
        self.card = read_optional_text(source.find_file(CARD_NAME))
        if not IS_PACKAGE:
            texts = {name: read_optional_text(base.find_file(name)) for name in ENDPOINT_FILE_NAMES}
            self.endpoint_files = {name: text for name, text in texts.items() if text is not None}


def _load_processor(source: CheckpointSource, trust_remote_code: bool) -> HHRRSProcessor:
    try:
        return HHRRSProcessor.from_pretrained(source.name, trust_remote_code=trust_remote_code, **source.hub_arguments)
    except ValueError as error:  # a damaged file, or a tokenizer that needs `trust_remote_code`
        raise UserInputError(f"The processor of {source.name} cannot be loaded: {error}") from error
