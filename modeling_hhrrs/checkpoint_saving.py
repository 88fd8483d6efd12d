"""Saves and pushes a model together with its code, processor, card and private files."""

import copy
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from torch import Tensor
from transformers.utils import CONFIG_NAME, PROCESSOR_NAME

from .checkpoint_files import (
    CARD_NAME,
    build_extension_auto_map,
    compute_weights_digest,
    copy_code_files,
    create_staging_directory,
    has_weights,
    replace_checkpoint,
)
from .checkpoint_generated import build_card, get_endpoint_files, get_extension_files
from .checkpoint_ids import IdMixin
from .checkpoint_stamps import is_card_edited, read_card_stamp, read_optional_text
from .checkpoint_upload import explain_push_failure, upload_checkpoint
from .configuration_hhrrs import HHRRSConfig
from .processing_hhrrs import HHRRSProcessor
from .reviews import UserInputError

_PUSH_ARGUMENTS = ("private", "commit_message", "commit_description", "create_pr", "revision", "tags")
_MAX_SHARD_SIZE = "50GB"

logger = logging.getLogger(__name__)


class SavingMixin(IdMixin):
    """A model that is saved and pushed as a complete checkpoint."""

    config_class: type[HHRRSConfig]
    processor: HHRRSProcessor | None = None
    card: str | None = None
    endpoint_files: Mapping[str, str] = {}  # file name to text; loaded only without the package
    is_int8 = False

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
        """Replaces the checkpoint in `save_directory`. The parameters are those of transformers.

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
        with create_staging_directory(directory) as staging:
            with self._disable_code_copying():
                super().save_pretrained(staging, **kwargs)
            self._save_subclass_code(staging)
            copy_code_files(staging)
            _write_text_files(staging, get_endpoint_files(self.endpoint_files))
            self.save_private_files(staging)
            if self.processor is not None and (has_weights(directory) or not (directory / PROCESSOR_NAME).exists()):
                self.processor.save_pretrained(staging)
            old_card = read_optional_text(directory / CARD_NAME)
            if old_card is not None and not is_card_edited(old_card):  # its metrics can be of other weights
                self._write_card(staging, directory.resolve().name, old_card)
            is_trainer_checkpoint = re.fullmatch(r"checkpoint-\d+", directory.name) is not None
            replace_checkpoint(staging, directory, exclude_private_files=is_trainer_checkpoint)
        if push_to_hub:
            self.push_to_hub(repo_id, token=token, max_shard_size=max_shard_size, **push_arguments)

    @contextmanager
    def _disable_code_copying(self) -> Iterator[None]:
        """Keeps transformers from copying each class's module, which can be a script, or torch's under FSDP2."""
        vars(self)["is_remote_code"] = lambda: False
        vars(self.config)["_auto_class"] = None
        try:
            yield
        finally:
            del vars(self)["is_remote_code"], vars(self.config)["_auto_class"]

    def _write_card(self, directory: Path, name: str, previous_card: str | None) -> None:
        """Writes the card of the weights in `directory`. An edited card is copied, unless its stamp names others."""
        card, stamp, weights_digest = self.card, read_card_stamp(self.card), compute_weights_digest(directory)
        if card is None or not is_card_edited(card) or (stamp and stamp.weights_digest != weights_digest):
            card = build_card(card, previous_card, name, weights_digest)
        _write_text_files(directory, {CARD_NAME: card})

    def _save_subclass_code(self, directory: Path) -> None:
        """Writes the code of a user's model or config class into `directory`, and points `auto_map` at it."""
        model_class = next(cls for cls in type(self).__mro__ if not cls.__module__.startswith("torch."))  # FSDP2
        config_class = type(self.config) if _is_user_class(type(self.config)) else self.config_class
        if not (_is_user_class(model_class) or _is_user_class(config_class)):
            return
        try:
            _write_text_files(directory, get_extension_files(model_class, config_class))
        except (ValueError, ImportError, OSError, SyntaxError) as error:  # raising would lose a training run's weights
            logger.warning(
                "The checkpoint lacks the code of %(name)s: %(error)s. Only %(name)s.from_pretrained can load it. To "
                "save the code, define the class at the top level of a module without training code, and import it.",
                {"name": model_class.__name__, "error": error},
            )
            return
        if (directory / CONFIG_NAME).is_file():  # an adapter has none
            config = copy.deepcopy(self.config)
            config.auto_map |= build_extension_auto_map(model_class, config_class)
            config.to_json_file(directory / CONFIG_NAME)

    def push_to_hub(self, repo_id: str, *, max_shard_size: int | str | None = None, **kwargs: Any) -> CommitInfo:
        """Uploads the complete checkpoint to `repo_id`, which must be private unless `private=False`.

        `max_shard_size` is that of `save_pretrained`, and `kwargs` are those of `upload_checkpoint`.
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
        """Saves the complete checkpoint in a temporary directory, with its card, in shards of `max_shard_size`."""
        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(directory, max_shard_size=max_shard_size)
            self._write_card(Path(directory), name="", previous_card=None)  # the upload inserts the repository's name
            yield Path(directory)


def _is_user_class(cls: type) -> bool:
    return not cls.__module__.endswith((".modeling_hhrrs", ".configuration_hhrrs"))


def _write_text_files(directory: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        (directory / name).write_text(text, encoding="utf-8")
