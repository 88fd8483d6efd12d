"""Loading, saving and pushing a model together with its code, processor, card and private files."""

import copy
import io
import json
import logging
import re
import secrets
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
import torch
from huggingface_hub import CommitInfo, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, PROCESSOR_NAME

from .backbone_cpu_kernels import align_weights
from .checkpoint_cards import build_card, is_card_edited, read_card
from .checkpoint_files import (
    ADAPTER_CONFIG_NAME,
    CARD_NAME,
    CUSTOMER_IDS_NAME,
    EXTENSION_MODULE,
    build_extension_auto_map,
    compute_weights_digest,
    copy_code_files,
    create_staging_directory,
    has_weights,
    read_private_files,
    replace_checkpoint,
    write_endpoint_files,
    write_private_files,
)
from .checkpoint_upload import explain_push_failure, upload_checkpoint
from .configuration_hhrrs import HHRRSConfig
from .id_embeddings import WITHHELD_DIGEST, IdTable
from .processing_hhrrs import HHRRSProcessor
from .review_cleaning import clean_id
from .reviews import UserInputError, compute_id_digest
from .scoring_statistics import SummaryStatistics

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_PUSH_ARGUMENTS = ("private", "commit_message", "commit_description", "create_pr", "revision", "tags")
_MAX_SHARD_SIZE = "50GB"
# Trained weights are smaller by orders of magnitude, and larger ones overflow the forward pass.
_MAX_WEIGHT = torch.finfo(torch.float16).max

if TYPE_CHECKING:
    from transformers.utils.loading_report import LoadStateDictInfo

_JsonObject = dict[str, Any]

logger = logging.getLogger(__name__)


def create_generation_config(config: PreTrainedConfig, max_summary_length: int = 32) -> GenerationConfig:
    """Beam search for short summaries. A backbone's own settings, such as `min_length=56` for news, do not fit."""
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
    """Whether any of this process's values is NaN, infinite, or so large that only a diverged run gives it."""
    shards = (parameter.to_local() if hasattr(parameter, "to_local") else parameter for parameter in parameters)
    extrema: dict[torch.device, list[Tensor]] = {}
    for shard in shards:
        if shard.is_floating_point() and shard.numel() and not shard.is_meta:
            extrema.setdefault(shard.device, []).extend(shard.aminmax())
    return not all((torch.stack(values).float().abs() <= _MAX_WEIGHT).all() for values in extrema.values())


class _CheckpointSource:
    """A local directory or a Hub repository, with the arguments of `from_pretrained` that locate its files."""

    def __init__(self, name: str | PathLike[str], arguments: Mapping[str, Any]) -> None:
        self.name = str(name)
        self.hub_arguments = {key: arguments[key] for key in _HUB_ARGUMENTS if arguments.get(key) is not None}

    def find_file(self, filename: str) -> Path | None:
        if Path(self.name).is_dir():
            path = Path(self.name, self.hub_arguments.get("subfolder", ""), filename)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, **self.hub_arguments))
        except (EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError, HFValidationError):
            return None  # transformers reports a missing repository itself

    def read_json(self, filename: str) -> _JsonObject:
        """The object in a JSON file, which is empty if the file is missing."""
        path = self.find_file(filename)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise UserInputError(f"{filename} of {self.name} is truncated or damaged ({error}).") from None

    def is_hhrrs(self) -> bool:
        """False for a BART. A subclass of the config can have any `model_type`."""
        return "format_version" in self.read_json(CONFIG_NAME)

    def find_base_model(self) -> "_CheckpointSource":
        """The checkpoint that has the config: this one, or the base model of an adapter."""
        if self.find_file(CONFIG_NAME) is not None:
            return self
        base_name = self.read_json(ADAPTER_CONFIG_NAME).get("base_model_name_or_path")
        return _CheckpointSource(base_name, self.hub_arguments) if base_name else self

    def load_processor(self, trust_remote_code: bool) -> HHRRSProcessor:
        try:
            return HHRRSProcessor.from_pretrained(self.name, trust_remote_code=trust_remote_code, **self.hub_arguments)
        except ValueError as error:  # a damaged file, or a tokenizer that needs `trust_remote_code`
            raise UserInputError(f"The processor of {self.name} cannot be loaded: {error}") from error

    def read_adapter_weights(self) -> dict[str, Tensor] | None:
        if path := self.find_file("adapter_model.safetensors"):
            return load_file(path)
        path = self.find_file("adapter_model.bin")
        return torch.load(path, map_location="cpu", weights_only=True) if path else None

    def read_private_files(self) -> dict[str, bytes]:
        if Path(self.name).is_dir():
            return read_private_files(Path(self.name, self.hub_arguments.get("subfolder", "")))
        path = self.find_file(CUSTOMER_IDS_NAME)
        return {CUSTOMER_IDS_NAME: path.read_bytes()} if path else {}


class CheckpointMixin(PreTrainedModel):
    """A model that is loaded, saved and pushed together with its processor, its card and its private files."""

    config: HHRRSConfig
    config_class: type[HHRRSConfig]
    processor: HHRRSProcessor | None = None
    summary_statistics: SummaryStatistics | None
    card: str | None = None
    is_int8 = False
    # File name (`_*.npy`) to content. The files are saved beside the weights and never uploaded.
    private_files: Mapping[str, bytes] = {}

    @property
    def new_modules(self) -> list[str]:
        """The names of the modules that BART lacks."""
        raise NotImplementedError

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | PathLike[str] | None,
        *args: object,
        **kwargs: Any,
    ) -> Self:
        """As in transformers, but an incomplete or diverged checkpoint is refused, and a BART loads in fp32.

        A checkpoint of a subclass that `cls` does not inherit from loads as that subclass under
        `trust_remote_code=True`, and is refused otherwise.
        """
        name = pretrained_model_name_or_path
        if name is not None and (subclass := cls._import_saved_subclass(name, kwargs)):
            config = kwargs.get("config")
            if isinstance(config, PreTrainedConfig):  # an Auto class made it with the installed config class
                kwargs["config"] = subclass.config_class.from_dict(
                    config.to_dict(), attn_implementation=config._attn_implementation
                )
            return subclass.from_pretrained(name, *args, **kwargs)
        # On a GPU, transformers would otherwise download code for the activation function, and fail without a network.
        if kwargs.get("use_kernels") is None:
            kwargs["use_kernels"] = kwargs.get("kernel_config") is not None
        output_loading_info = kwargs.pop("output_loading_info", False)
        # The annotation in transformers omits the tuple that `output_loading_info` returns.
        loaded = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
        model, loading_info = cast(tuple[Self, _JsonObject], loaded)
        if name is not None:
            # Where `name` is an adapter, `name_or_path` is its base model. The Auto classes pass them separately.
            base = _CheckpointSource(model.config.name_or_path or name, kwargs)
            adapter_path = (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path")
            source = _CheckpointSource(adapter_path or name, kwargs)
            is_hhrrs = base.is_hhrrs()
            model._check_weights(source.name, loading_info["missing_keys"], is_hhrrs)
            if is_hhrrs:
                model._load_companion_files(source, base, kwargs)
            else:
                model._initialize_from_backbone(kwargs)
            align_weights(model)
        return loaded if output_loading_info else model

    @classmethod
    def _import_saved_subclass(cls, name: str | PathLike[str], arguments: Mapping[str, object]) -> type[Self] | None:
        """The class that saved the checkpoint `name`, from its remote code, or None if `cls` can load it."""
        source = _CheckpointSource(name, arguments).find_base_model()
        if not source.is_hhrrs():
            return None
        config = source.read_json(CONFIG_NAME)
        class_name = next(iter(config.get("architectures") or ()), cls.__name__)
        if any(base.__name__ == class_name for base in cls.__mro__):
            return None
        reference = f"{EXTENSION_MODULE}.{class_name}"
        has_code = config.get("auto_map", {}).get("AutoModel") == reference
        if has_code and arguments.get("trust_remote_code"):
            return get_class_from_dynamic_module(reference, source.name, **source.hub_arguments)
        alternative = ", or with AutoModel.from_pretrained(..., trust_remote_code=True)" if has_code else ""
        raise UserInputError(
            f"{source.name} was saved by the subclass {class_name}, so {cls.__name__} cannot load it. "
            f"Load it in Python with {class_name}.from_pretrained{alternative}."
        )

    def _check_weights(self, source: str, missing_keys: Iterable[str], is_hhrrs: bool) -> None:
        # A subclass may add modules of its own, and a BART lacks all of `new_modules`.
        new_modules = tuple(self.new_modules)
        required_keys = [
            key for key in missing_keys if key.startswith(("model.", "lm_head.", "summary_statistics.", *new_modules))
        ]
        if not is_hhrrs:
            required_keys = [key for key in required_keys if not key.removeprefix("model.").startswith(new_modules)]
        if required_keys:
            raise UserInputError(f"{source} is an incomplete checkpoint: it lacks the weight {min(required_keys)}.")
        if has_diverged_weights([*self.parameters(), *self.buffers()]):
            raise UserInputError(
                f"{source} has weights that are NaN or beyond ±{_MAX_WEIGHT:.0f}: its training diverged."
            )

    def _initialize_from_backbone(self, arguments: Mapping[str, object]) -> None:
        if arguments.get("generation_config") is None:
            self.generation_config = create_generation_config(self.config)
        # transformers takes the stored dtype, and AdamW turns fp16 weights into NaN.
        if not (arguments.get("dtype") or arguments.get("torch_dtype") or getattr(self, "is_quantized", False)):
            self.float().config.dtype = torch.float32

    def _load_companion_files(
        self, source: _CheckpointSource, base: _CheckpointSource, arguments: Mapping[str, object]
    ) -> None:
        """Loads all but the weights. `source` differs from `base` where it is an adapter."""
        if arguments.get("generation_config") is None:
            # transformers falls back on greedy defaults where this file is missing or cannot be parsed.
            if base.find_file(GENERATION_CONFIG_NAME) is None:
                raise UserInputError(f"{base.name} is an incomplete checkpoint: it lacks {GENERATION_CONFIG_NAME}.")
            GenerationConfig.from_pretrained(base.name, **base.hub_arguments)
        private_files = base.read_private_files()
        if (customer_ids := _read_customer_ids(private_files, base.name)) is not None:
            self._check_customer_ids(customer_ids, base.name)
            for table in self._get_customer_tables():
                table.restore_digests(customer_ids.row_digests)
        self.private_files = private_files | dict(self.private_files)  # an adapter's are already loaded
        for candidate in source, base:
            if candidate.find_file(PROCESSOR_NAME):
                self.processor = candidate.load_processor(bool(arguments.get("trust_remote_code")))
                break
        else:
            # `AutoProcessor` would follow this entry, and build a processor with default settings.
            if "AutoProcessor" in base.read_json("tokenizer_config.json").get("auto_map", ()):
                raise UserInputError(f"{base.name} is an incomplete checkpoint: it lacks {PROCESSOR_NAME}.")
        if card_path := source.find_file(CARD_NAME):
            self.card = read_card(card_path)

    def _check_customer_ids(self, customer_ids: "_CustomerIds", source: str) -> None:
        """A Hub repository can have the shorter file of an earlier push, since the stock trainer uploads none."""
        id_count, expected_count = len(customer_ids.row_digests), self.config.num_customers
        has_valid_count = id_count == expected_count or (id_count < expected_count and not Path(source).is_dir())
        if customer_ids.key not in (self.config.customer_id_keys or ()) or not has_valid_count:
            raise UserInputError(
                f"{CUSTOMER_IDS_NAME} of {source} was saved with another model. Restore this model's own file, or "
                "delete it to treat every customer as unknown."
            )

    def load_adapter(
        self,
        peft_model_id: str | None = None,
        adapter_name: str | None = None,
        peft_config: _JsonObject | None = None,
        adapter_state_dict: dict[str, Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> "LoadStateDictInfo":
        """As in transformers, with the adapter's private files, and id tables of another size than the model's."""
        adapter_name = adapter_name or "default"
        private_files = {}
        modules_to_save = getattr(peft_config, "modules_to_save", None)
        if peft_model_id is not None:
            load_config = kwargs.get("load_config")  # passed by `from_pretrained`
            download_arguments = kwargs.get("download_kwargs") or getattr(load_config, "download_kwargs", {})
            adapter_arguments = kwargs.get("adapter_kwargs") or {}
            source = _CheckpointSource(peft_model_id, kwargs | download_arguments | adapter_arguments)
            private_files = source.read_private_files()
            if peft_config is None:
                modules_to_save = source.read_json(ADAPTER_CONFIG_NAME).get("modules_to_save")
            if adapter_state_dict is None:
                adapter_state_dict = source.read_adapter_weights()
        if adapter_state_dict is None:  # transformers reports what is missing
            return super().load_adapter(peft_model_id, adapter_name, peft_config, None, *args, **kwargs)

        # transformers cannot resize a table. It gets each table's current tensors, and the adapter's are loaded after.
        weights = {key.removeprefix("base_model.model."): tensor for key, tensor in adapter_state_dict.items()}
        placeholders = {
            f"{name}.{key}": tensor.clone()
            for name, table in self._get_adapter_id_tables(adapter_name).items()
            for key, tensor in table.state_dict().items()
            if f"{name}.{key}" in weights
        }
        loadable_weights = {
            _get_adapter_parameter_name(key, modules_to_save or (), adapter_name): tensor
            for key, tensor in (weights | placeholders).items()
        }
        loading_info = super().load_adapter(peft_model_id, adapter_name, peft_config, loadable_weights, *args, **kwargs)

        customer_ids = _read_customer_ids(private_files, str(peft_model_id))
        for name, table in self._get_adapter_id_tables(adapter_name).items():
            if f"{name}.weight" in weights:
                table_weights = {key: weights.get(f"{name}.{key}", value) for key, value in table.state_dict().items()}
                table.load_state_dict(table_weights)
                if table in self._get_customer_tables():
                    _replace_customer_ids([table], customer_ids)
        self.private_files = dict(self.private_files) | private_files
        return loading_info

    def _get_adapter_id_tables(self, adapter_name: str) -> dict[str, IdTable]:
        """Each id table by its name in an adapter's file: the adapter's copy where it has one, else the model's."""
        wrapper_infix = re.compile(rf"\.(original_module|modules_to_save\.{re.escape(adapter_name)})(?=\.|$)")
        return {
            wrapper_infix.sub("", name): module for name, module in self.named_modules() if isinstance(module, IdTable)
        }

    def save_pretrained(
        self,
        save_directory: str | PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        max_shard_size: int | str = _MAX_SHARD_SIZE,
        variant: str | None = None,
        token: str | bool | None = None,
        save_peft_format: bool = True,
        save_original_format: bool = True,
        distributed_checkpoint: bool = False,
        **kwargs: Any,
    ) -> None:
        """As in transformers, with the processor and the private files. It replaces a checkpoint in the directory.

        A processor that the caller has saved into a directory without weights is kept. So is an edited card or handler.
        """
        if self.is_int8:
            raise UserInputError(
                "An int8 model cannot be saved. Keep its checkpoint, and call to_int8() after loading."
            )
        if distributed_checkpoint:
            raise UserInputError(
                "distributed_checkpoint=True is not supported: an HHRRS checkpoint holds unsharded tensors."
            )
        directory = Path(save_directory)
        push_arguments = {name: kwargs.pop(name) for name in _PUSH_ARGUMENTS if name in kwargs}
        repo_id = kwargs.pop("repo_id", directory.resolve().name)
        kwargs |= {
            "state_dict": state_dict,
            "max_shard_size": max_shard_size,
            "variant": variant,
            "save_peft_format": save_peft_format,
            "save_original_format": save_original_format,
        }
        if not self.should_save_on_this_rank(is_main_process):  # this rank only takes part in gathering the weights
            super().save_pretrained(directory, is_main_process=False, **kwargs)
            return
        for entity_type, table in self.get_id_tables():  # loading an adapter can resize a table
            setattr(self.config, f"num_{entity_type}s", len(table.digests))
        self.config.has_outdated_statistics = (
            self.summary_statistics is not None and self.summary_statistics.is_outdated
        )
        with create_staging_directory(directory) as staging:
            with self._disable_code_copying():
                super().save_pretrained(staging, **kwargs)
            copy_code_files(staging)
            self._save_subclass_code(staging)
            write_endpoint_files(staging)
            self.save_private_files(staging)
            if self.processor is not None and (has_weights(directory) or not (directory / PROCESSOR_NAME).exists()):
                self.processor.save_pretrained(staging)
            self._refresh_card(directory, staging)
            is_trainer_checkpoint = re.fullmatch(r"checkpoint-\d+", directory.name) is not None
            replace_checkpoint(staging, directory, exclude_private_files=is_trainer_checkpoint)
        if push_to_hub:
            self.push_to_hub(repo_id, token=token, max_shard_size=max_shard_size, **push_arguments)

    @contextmanager
    def _disable_code_copying(self) -> Iterator[None]:
        """transformers would copy the entire module of each class: the user's for a subclass, torch's under FSDP2."""
        vars(self)["is_remote_code"] = lambda: False
        vars(self.config)["_auto_class"] = None
        try:
            yield
        finally:
            del vars(self)["is_remote_code"], vars(self.config)["_auto_class"]

    def _refresh_card(self, directory: Path, staging: Path) -> None:
        """Writes a card into `staging` if `directory` has a generated one, whose metrics can be of other weights."""
        old_card = read_card(directory / CARD_NAME)
        if old_card is not None and not is_card_edited(old_card):
            name, weights_digest = directory.resolve().name, compute_weights_digest(staging)
            card = build_card(self.card, name, weights_digest, previous_card=old_card)
            (staging / CARD_NAME).write_text(card, encoding="utf-8")

    def _save_subclass_code(self, directory: Path) -> None:
        """Writes the code of a user's model or config subclass, and points the saved config's `auto_map` at it."""
        model_class = next(cls for cls in type(self).__mro__ if not cls.__module__.startswith("torch."))  # FSDP2
        config_class = type(self.config) if _is_user_class(type(self.config)) else self.config_class
        if not (_is_user_class(model_class) or _is_user_class(config_class)):
            return
        try:
            _write_extension_files(directory, model_class, config_class)
        except (UserInputError, ImportError) as error:  # raising would lose a training run's weights
            logger.warning(
                "The checkpoint lacks the code of %s: %s. Only %s.from_pretrained can load it.",
                model_class.__name__,
                error,
                model_class.__name__,
            )
            return
        if (directory / CONFIG_NAME).is_file():  # an adapter has none
            config = copy.deepcopy(self.config)
            config.auto_map |= build_extension_auto_map(model_class, config_class)
            config.to_json_file(directory / CONFIG_NAME)

    def save_private_files(self, directory: Path) -> None:
        """Writes `private_files`, and the customer digests that the weights withhold."""
        files = dict(self.private_files)
        if tables := self._get_customer_tables():
            row_digests = max(tables, key=lambda table: len(table.digests)).get_row_digests().cpu()
            if (row_digests != WITHHELD_DIGEST).any():
                buffer = io.BytesIO()
                np.save(buffer, row_digests.numpy())
                np.save(buffer, (self.config.customer_id_keys or [0])[-1])
                files[CUSTOMER_IDS_NAME] = buffer.getvalue()
        write_private_files(directory, files)

    def load_private_files(self, directory: Path) -> None:
        """Loads the private files of `directory`, after its weights were loaded with `load_state_dict`."""
        files = read_private_files(directory)
        _replace_customer_ids(self._get_customer_tables(), _read_customer_ids(files, str(directory)))
        self.private_files = dict(self.private_files) | files

    def add_ids(self, reviews: Iterable[Mapping[str, object]], min_count: int = 2) -> None:
        """Adds an embedding for each new customer and product with `min_count` reviews or more.

        Call it before the optimiser is created. `HHRRSTrainer` does so itself. A PEFT adapter gets new products only:
        PEFT saves and loads nothing but weights, which hold no customer ids.
        """
        counts: dict[str, Counter[str | None]] = {entity_type: Counter() for entity_type in self.config.entity_types}
        for review in reviews:
            for entity_type, counter in counts.items():
                counter[clean_id(review.get(f"{entity_type}_id"), entity_type)] += 1
        if len(self._get_customer_tables()) > 1:
            counts["customer"].clear()
        customer_count = self.config.num_customers
        for entity_type, table in self.get_id_tables():
            frequent_ids = [key for key, count in counts[entity_type].items() if key and count >= min_count]
            table.add(torch.tensor([compute_id_digest(key) for key in frequent_ids], dtype=torch.long))
            setattr(self.config, f"num_{entity_type}s", len(table.digests))
        if self.config.num_customers > customer_count:  # a checksum instead of the key would let anyone test for ids
            self.config.customer_id_keys = [*(self.config.customer_id_keys or ()), secrets.randbits(48)]

    def get_id_tables(self) -> list[tuple[str, IdTable]]:
        """Each entity type's table, and after it any copy that PEFT has made."""
        return [
            (name.rpartition(".")[2], module) for name, module in self.named_modules() if isinstance(module, IdTable)
        ]

    def _get_customer_tables(self) -> list[IdTable]:
        return [table for entity_type, table in self.get_id_tables() if entity_type == "customer"]

    def push_to_hub(self, repo_id: str, *, max_shard_size: int | str | None = None, **kwargs: Any) -> CommitInfo:
        """Uploads the complete checkpoint. The repository must be private unless `private=False`.

        `kwargs` are those of `upload_checkpoint`.
        """
        if self.processor is None:
            logger.warning("model.processor is None, so the push has no processor. Call processor.push_to_hub too.")
        with (
            self.save_temporarily(max_shard_size or _MAX_SHARD_SIZE) as directory,
            explain_push_failure("the model is unchanged; call push_to_hub again"),
        ):
            return upload_checkpoint(directory, repo_id, **kwargs)

    @contextmanager
    def save_temporarily(self, max_shard_size: int | str = _MAX_SHARD_SIZE) -> Iterator[Path]:
        """Saves the complete checkpoint, with its card, in a temporary directory."""
        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(directory, max_shard_size=max_shard_size)
            if self.card is not None:
                Path(directory, CARD_NAME).write_text(self.card, encoding="utf-8")
            yield Path(directory)


def _get_adapter_parameter_name(key: str, modules_to_save: Iterable[str], adapter_name: str) -> str:
    """Where `key` is of one of `modules_to_save`, its name in the adapter's copy. transformers 5.17 omits this step."""
    for module_name in modules_to_save:
        if match := re.fullmatch(rf"((?:.+\.)?{re.escape(module_name)})\.(.+)", key):
            return f"{match[1]}.modules_to_save.{adapter_name}.{match[2]}"
    return key


def _is_user_class(cls: type) -> bool:
    return not cls.__module__.endswith((".modeling_hhrrs", ".configuration_hhrrs"))


def _write_extension_files(directory: Path, model_class: type, config_class: type) -> None:
    if __package__ == "modeling_hhrrs":
        # An import statement would make the exporter part of the remote code.
        exporter = import_module("modeling_hhrrs.runtime.source_export")
        for name, source in exporter.export_subclass(model_class, config_class).items():
            (directory / name).write_text(source, encoding="utf-8")
        return
    # A subclass that was loaded as remote code has been copied with the rest of that code.
    is_copied = model_class.__module__.startswith(f"{__package__}.") and (directory / f"{EXTENSION_MODULE}.py").exists()
    if not is_copied:
        raise UserInputError("its base class must be imported from the modeling_hhrrs package")


class _CustomerIds(NamedTuple):
    """The customer ids file: two arrays in NumPy's format, or before format version 6 the first alone."""

    row_digests: Tensor
    key: int  # one of `config.customer_id_keys`


def _read_customer_ids(private_files: dict[str, bytes], source: str) -> _CustomerIds | None:
    """Removes the customer ids file from the `private_files` of the checkpoint `source`, and parses it."""
    if (content := private_files.pop(CUSTOMER_IDS_NAME, None)) is None:
        return None
    stream = io.BytesIO(content)
    try:
        row_digests = torch.from_numpy(np.load(stream, allow_pickle=False))
        key = int(np.load(stream, allow_pickle=False)) if stream.tell() < len(content) else 0
    except (ValueError, EOFError) as error:
        raise UserInputError(f"{CUSTOMER_IDS_NAME} of {source} is truncated or damaged ({error}).") from None
    return _CustomerIds(row_digests, key)


def _replace_customer_ids(tables: list[IdTable], customer_ids: _CustomerIds | None) -> None:
    if customer_ids is not None:
        for table in tables:
            table.clear_digests()
            table.restore_digests(customer_ids.row_digests)
