"""Uploads a saved checkpoint as one commit, without the files that must stay private."""

import logging
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_session

from .checkpoint_files import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_FILE,
    BASE_MODEL_FILE,
    CARD_NAME,
    CUSTOMER_IDS_NAME,
    ENDPOINT_FILE_NAMES,
    PROCESSOR_FILE,
    compute_weights_digest,
    list_checkpoint_files,
    list_code_files,
)
from .checkpoint_generated import build_card
from .checkpoint_source import CheckpointSource
from .checkpoint_stamps import is_card_edited, is_endpoint_file_edited, read_optional_text

logger = logging.getLogger(__name__)

# How long a request may go without sending or receiving a byte.
REQUEST_TIMEOUT_SECONDS = 60.0
# poll(2) takes a 32-bit count of milliseconds, so the HTTP client raises OverflowError for a longer timeout.
_MAX_TIMEOUT_SECONDS = 2_000_000


def clamp_hub_timeouts() -> None:
    """Limits the timeouts that huggingface_hub has read from the environment to `_MAX_TIMEOUT_SECONDS` (23 days)."""
    for name in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":
        if getattr(constants, name, 0) > _MAX_TIMEOUT_SECONDS:
            setattr(constants, name, _MAX_TIMEOUT_SECONDS)


clamp_hub_timeouts()


class VisibilityError(OSError):
    """The visibility that the push asked for is not the repository's, or is not safe for the checkpoint."""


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
    """Uploads the checkpoint in `directory`, as one commit that replaces the model of `repo_id`.

    Only a private repository receives the customer ids. A card or an Endpoint file that was edited on the Hub is kept.
    The arguments are those of `PreTrainedModel.push_to_hub`, but `private=None` means private.

    Raises:
        VisibilityError: The repository is public and `private` is not False, or it is private and `private` is False.
    """
    api, is_private = HfApi(token=token), private is not False
    source = CheckpointSource(directory)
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
        if source.read_json(ADAPTER_CONFIG_NAME).get("base_model_name_or_path") == repo_id:
            superseded = set(filter(ADAPTER_FILE.fullmatch, superseded))
        contents: dict[str, Path | bytes] = {name: directory / name for name in names}

        for name in sorted(names.intersection(ENDPOINT_FILE_NAMES, remote_names)):
            remote_path = download_file(name)
            if is_endpoint_file_edited(remote_path) and remote_path.read_bytes() != (directory / name).read_bytes():
                del contents[name]
                _log_edited_file(name, repo_id)

        remote_card = read_optional_text(download_file(CARD_NAME)) if CARD_NAME in remote_names else None
        card = read_optional_text(directory / CARD_NAME)
        if card is None or not is_card_edited(card):
            tags = [tags] if isinstance(tags, str) else tags or ()
            card = build_card(card, remote_card, repo_id, compute_weights_digest(directory), tags)
        if not is_card_edited(remote_card):
            contents[CARD_NAME] = card.encode()
        elif remote_card != card:
            _log_edited_file(CARD_NAME, repo_id)

        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, contents[name]) for name in sorted(contents)),
            *(CommitOperationDelete(name) for name in sorted(superseded)),
        ]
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


def _log_edited_file(name: str, repo_id: str) -> None:
    logger.warning(
        "%s of %s has been edited, so this push does not replace it. To replace it, delete it.", name, repo_id
    )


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
    """Lists those of `remote_names` that belong to the repository's model, and not, for example, its licence."""
    patterns = [BASE_MODEL_FILE, ADAPTER_FILE]
    if "processor_config.json" in new_names:  # a model without a processor is pushed beside one
        patterns.append(PROCESSOR_FILE)
    names = {name for name in remote_names if any(pattern.fullmatch(name) for pattern in patterns)}
    names |= {CUSTOMER_IDS_NAME, "training_args.bin"}.intersection(remote_names)
    if any(name.endswith(".py") and name not in new_names for name in remote_names):
        names |= list_code_files(remote_names, download_file)
    return names


class _Request(Protocol):
    """A request of the HTTP library that this release of huggingface_hub uses."""

    extensions: dict[str, dict[str, float | None]]


@contextmanager
def _set_request_timeout() -> Iterator[None]:
    """Gives a timeout to each request that has none. Most methods of `HfApi` take no such argument."""

    def set_timeout(request: _Request) -> None:
        timeouts = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: value or REQUEST_TIMEOUT_SECONDS for phase, value in timeouts.items()}

    hooks = get_session().event_hooks["request"]
    hooks.append(set_timeout)
    try:
        yield
    finally:
        hooks.remove(set_timeout)
