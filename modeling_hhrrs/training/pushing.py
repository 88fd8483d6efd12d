"""Uploading a trainer's checkpoints in the background, so that the Hub cannot stop or stall training."""

import logging
import os
import shlex
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypedDict

from huggingface_hub import CommitInfo
from transformers import Trainer

from ..checkpoint_files import CARD_NAME, create_staging_directory, list_checkpoint_files
from ..checkpoint_upload import explain_push_failure, upload_checkpoint

logger = logging.getLogger(__name__)


class UploadOptions(TypedDict, total=False):
    """The keyword arguments of `upload_checkpoint`, apart from `commit_message`."""

    private: bool | None
    token: str | None
    revision: str | None
    commit_description: str | None
    create_pr: bool
    tags: Sequence[str] | str | None


class CheckpointUploader:
    """Uploads snapshots of the checkpoints of `trainer` in order. `uploads_each_save` is its `push_to_hub`."""

    def __init__(self, trainer: Trainer, uploads_each_save: bool) -> None:
        self.uploads_each_save = uploads_each_save
        self._trainer = trainer
        self._last_upload: Future[CommitInfo] | None = None
        self._snapshot_cleanups: list[ExitStack] = []

    def wait_until_idle(self) -> None:
        if self._last_upload is not None:
            wait([self._last_upload])

    @contextmanager
    def wait_on_exit(self) -> Iterator[None]:
        """Waits for the uploads after the block. An interrupt ends their threads, so it deletes their snapshots."""
        try:
            yield
            self.wait_until_idle()
        except (KeyboardInterrupt, SystemExit):
            for cleanup in self._snapshot_cleanups:
                cleanup.close()
            raise

    def upload_in_background(self, checkpoint: Path) -> None:
        """Starts to upload `checkpoint` if the trainer's arguments ask for it. A failure is only logged."""
        args, state = self._trainer.args, self._trainer.state
        if not (self.uploads_each_save and state.is_world_process_zero) or args.hub_strategy == "end":
            return
        if self._last_upload is None or self._last_upload.done() or args.hub_always_push:
            upload = self.start_upload(checkpoint, f"Training in progress, step {state.global_step}", options={})
            upload.add_done_callback(_log_upload_failure)

    def start_upload(
        self, directory: Path, commit_message: str | None, options: UploadOptions, is_daemon: bool = True
    ) -> Future[CommitInfo]:
        """Uploads `directory` in a thread, after the previous upload. A failure is the future's `OSError`.

        Args:
            options: Where `private`, `token` or `revision` is None, the trainer's `hub_*` argument applies.
            is_daemon: Whether the process may exit before the upload ends.
        """
        trainer, args = self._trainer, self._trainer.args
        output_directory = Path(str(args.output_dir))
        repo_id = trainer.hub_model_id or args.hub_model_id or output_directory.resolve().name
        options = options | UploadOptions(
            private=args.hub_private_repo if options.get("private") is None else options["private"],
            token=args.hub_token if options.get("token") is None else options["token"],
            revision=options.get("revision") or args.hub_revision,
        )
        trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
        retry_advice = format_retry_advice(
            directory,
            repo_id,
            public=options.get("private") is False,
            revision=options.get("revision"),
            create_pr=options.get("create_pr", False),
        )
        # Training may replace or delete `directory` while the upload reads it.
        with ExitStack() as stack:
            snapshot = stack.enter_context(create_staging_directory(output_directory))
            _link_checkpoint(directory, snapshot)
            cleanup = stack.pop_all()
        self._snapshot_cleanups.append(cleanup)
        previous_upload = self._last_upload
        upload: Future[CommitInfo] = Future()

        def run_upload() -> None:
            try:
                with cleanup, explain_push_failure(retry_advice):
                    if previous_upload is not None:
                        wait([previous_upload])
                    commit = upload_checkpoint(snapshot, repo_id, commit_message=commit_message, **options)
            except OSError as error:
                upload.set_exception(error)
            else:
                upload.set_result(commit)

        threading.Thread(target=run_upload, daemon=is_daemon).start()
        self._last_upload = upload
        return upload


def _link_checkpoint(source: Path, target: Path) -> None:
    for name in list_checkpoint_files(source):
        try:
            os.link(source / name, target / name)
        except OSError:  # the file system has no hard links
            shutil.copyfile(source / name, target / name)
    if (source / CARD_NAME).is_file():
        shutil.copyfile(source / CARD_NAME, target / CARD_NAME)


def _log_upload_failure(upload: Future[CommitInfo]) -> None:
    if error := upload.exception():
        logger.warning("Training continues. %s", error)


def format_retry_advice(
    directory: Path | str, repo_id: str, *, public: bool, revision: str | None, create_pr: bool
) -> str:
    """Names the command that pushes `directory` to `repo_id` with the same `public`, `revision` and `create_pr`."""
    command = ["hhrrs", "push", str(directory), repo_id]
    if public:
        command.append("--public")
    if revision:
        command += ["--revision", revision]
    if create_pr:
        command.append("--create_pr")
    return f"the model is in {directory}. To retry, run: {shlex.join(command)}"
