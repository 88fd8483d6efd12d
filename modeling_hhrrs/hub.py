"""Uploading a checkpoint: to a private repository by default, as one commit that replaces the previous model."""

import json
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_session

from .checkpoint_files import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_FILE,
    BASE_MODEL_FILE,
    CUSTOMER_IDS_NAME,
    PROCESSOR_FILE,
    list_code_files,
)
from .model_card import CARD_NAME, build_card, is_edited, read_card, weights_digest

# How long a request may go without sending or receiving a byte.
REQUEST_TIMEOUT_SECONDS = 60.0

logger = logging.getLogger(__name__)


class VisibilityError(OSError):
    """The repository exists, with another visibility than the push asked for."""


def list_checkpoint_files(directory: Path) -> set[str]:
    """The names of the weights, configs, tokenizer, code and customer ids in `directory`."""
    names = os.listdir(directory)
    weights = ADAPTER_FILE if ADAPTER_CONFIG_NAME in names else BASE_MODEL_FILE
    return list_code_files(names, directory.joinpath) | {
        name
        for name in names
        if weights.fullmatch(name)
        or PROCESSOR_FILE.fullmatch(name)
        or name in ("generation_config.json", CUSTOMER_IDS_NAME)
    }


def upload_checkpoint(
    directory: Path,
    repo_id: str,
    *,
    private: bool | None = None,
    token: bool | str | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    tags: Sequence[str] | str | None = None,
) -> CommitInfo:
    """Uploads a checkpoint that this code has saved. Only a private repository receives the customer ids.

    Raises:
        VisibilityError: The repository is public and `private` is not False, or it is private and `private` is False.
    """
    api, is_private = HfApi(token=token), private is not False
    with _set_request_timeout(), tempfile.TemporaryDirectory() as cache_directory:
        repo_id = api.create_repo(repo_id, private=is_private, exist_ok=True).repo_id
        _check_visibility(api, repo_id, is_private)
        if revision and not revision.startswith("refs/pr/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)

        def download_file(name: str) -> Path:
            return Path(str(api.hf_hub_download(repo_id, name, revision=revision, cache_dir=cache_directory)))

        names = list_checkpoint_files(directory)
        if not is_private:
            names.discard(CUSTOMER_IDS_NAME)
        remote_names = api.list_repo_files(repo_id, revision=revision)
        superseded = _list_replaceable_files(remote_names, names, download_file) - names
        if ADAPTER_CONFIG_NAME in names and _read_base_model_name(directory) == repo_id:
            superseded = set(filter(ADAPTER_FILE.fullmatch, superseded))
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, directory / name) for name in sorted(names)),
            *(CommitOperationDelete(name) for name in sorted(superseded)),
        ]

        remote_card = read_card(download_file(CARD_NAME)) if CARD_NAME in remote_names else None
        card = build_card(
            read_card(directory / CARD_NAME),
            repo_id,
            weights_digest(directory),
            tags=[tags] if isinstance(tags, str) else tags or (),
            previous_card=remote_card,
        )
        if not is_edited(remote_card):
            operations.append(CommitOperationAdd(CARD_NAME, card.encode()))
        elif remote_card != card:
            logger.warning("The card of %s has been edited, so it stays as it is on the Hub.", repo_id)
        return api.create_commit(
            repo_id,
            operations,
            commit_message=commit_message or "Upload HHRRS",
            commit_description=commit_description,
            revision=revision,
            create_pr=create_pr,
        )


@contextmanager
def explain_push_failure(retry_advice: str) -> Iterator[None]:
    """Turns any error of a push into an `OSError` that ends with `retry_advice`, unless a retry cannot succeed."""
    try:
        yield
    except VisibilityError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors, which share no base with its own
        reason = " ".join(str(error).split()) or type(error).__name__
        raise OSError(f"The push failed ({reason}). Nothing is lost: {retry_advice}") from error


def _check_visibility(api: HfApi, repo_id: str, is_private: bool) -> None:
    if bool(api.model_info(repo_id).private) == is_private:
        return
    if is_private:
        raise VisibilityError(
            f"{repo_id} is public, so nothing was uploaded. Push to another repository, or publish with "
            "private=False (hhrrs push --public, hhrrs train --hub_private_repo false)."
        )
    raise VisibilityError(
        f"{repo_id} is private, so the public push uploaded nothing. Its earlier commits can hold customer ids: "
        "publish to a new repository."
    )


def _list_replaceable_files(
    remote_names: Collection[str], new_names: Collection[str], download_file: Callable[[str], Path]
) -> set[str]:
    """The repository's files that belong to its model. The owner's other files, such as a licence, are not listed."""
    patterns = [BASE_MODEL_FILE, ADAPTER_FILE]
    if "processor_config.json" in new_names:  # a model without a processor is pushed beside one
        patterns.append(PROCESSOR_FILE)
    names = {name for name in remote_names if any(pattern.fullmatch(name) for pattern in patterns)}
    names |= {CUSTOMER_IDS_NAME, "training_args.bin"}.intersection(remote_names)
    if any(name.endswith(".py") and name not in new_names for name in remote_names):
        names |= list_code_files(remote_names, download_file)
    return names


def _read_base_model_name(adapter_directory: Path) -> str | None:
    name: str | None = json.loads((adapter_directory / ADAPTER_CONFIG_NAME).read_bytes())["base_model_name_or_path"]
    return name


@contextmanager
def _set_request_timeout() -> Iterator[None]:
    """Gives a timeout to each request that has none. Most methods of `HfApi` take no such argument."""

    def set_timeout(request: Any) -> None:  # the request's class depends on the release of huggingface_hub
        timeouts = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: value or REQUEST_TIMEOUT_SECONDS for phase, value in timeouts.items()}

    hooks = get_session().event_hooks["request"]
    hooks.append(set_timeout)
    try:
        yield
    finally:
        hooks.remove(set_timeout)
