"""`hhrrs push`: uploads a checkpoint or an adapter to the Hub."""

import shutil
from pathlib import Path

from ..checkpoint_files import ADAPTER_CONFIG_NAME, CARD_NAME, ENDPOINT_FILE_NAMES
from ..checkpoint_stamps import is_card_edited, is_endpoint_file_edited, read_optional_text
from ..checkpoint_upload import explain_push_failure, upload_checkpoint
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..runtime.distributed import initialize_processes
from ..runtime.loading import load_trained_model, load_weights
from ..training.pushing import format_retry_advice
from .flags import Parser


def run(argv: list[str]) -> None:
    parser = Parser("push")
    parser.add_model_argument()
    parser.add_argument("repo", metavar="REPO", help="The repository, as owner/name.")
    parser.add_argument("--public", action="store_true", help="Push to a public repository, without the customer ids.")
    parser.add_argument("--revision", help="The branch to commit to. Default: main.")
    parser.add_argument("--create_pr", action="store_true", help="Open a pull request instead of committing.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the code of a subclass's checkpoint.")
    args = parser.parse_args(argv)

    initialize_processes()
    # Loading checks the checkpoint, and saving it again moves an earlier format's customer ids out of the weights.
    if Path(args.model, ADAPTER_CONFIG_NAME).is_file():
        model = load_weights(HHRRSForConditionalGeneration, args.model, args.trust_remote_code)
    else:
        model = load_trained_model(args.model, args.trust_remote_code)
    destination = {"revision": args.revision, "create_pr": args.create_pr}
    retry_advice = format_retry_advice(args.model, args.repo, public=args.public, **destination)
    with model.save_temporarily() as directory, explain_push_failure(retry_advice):
        _copy_edited_files(Path(args.model), directory)
        commit = upload_checkpoint(directory, args.repo, private=not args.public, **destination)
    print(commit.pr_url or commit.repo_url)


def _copy_edited_files(source_directory: Path, target_directory: Path) -> None:
    names = [name for name in ENDPOINT_FILE_NAMES if is_endpoint_file_edited(source_directory / name)]
    if is_card_edited(read_optional_text(source_directory / CARD_NAME)):
        names.append(CARD_NAME)
    for name in names:
        shutil.copyfile(source_directory / name, target_directory / name)
