"""`hhrrs push`: uploads a checkpoint or an adapter to the Hub."""

from pathlib import Path

from ..checkpoint_files import ADAPTER_CONFIG_NAME, copy_edited_endpoint_files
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
    args = parser.parse_args(argv)

    initialize_processes()
    # Loading checks the checkpoint, and saving it again moves an earlier format's customer ids out of the weights.
    if Path(args.model, ADAPTER_CONFIG_NAME).is_file():
        model = load_weights(HHRRSForConditionalGeneration, args.model)
    else:
        model = load_trained_model(args.model)
    destination = {"revision": args.revision, "create_pr": args.create_pr}
    retry_advice = format_retry_advice(args.model, args.repo, public=args.public, **destination)
    with model.save_temporarily() as directory, explain_push_failure(retry_advice):
        copy_edited_endpoint_files(Path(args.model), directory)
        commit = upload_checkpoint(directory, args.repo, private=not args.public, **destination)
    print(commit.pr_url or commit.repo_url)
