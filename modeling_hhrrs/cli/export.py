"""`hhrrs export`."""

from pathlib import Path

from ..runtime.export import export_model
from ..runtime.logging import log_message
from .flags import Parser


def run(argv: list[str]) -> None:
    parser = Parser("export", epilog="The model must read no history, as those of the recipes bart and bart-senti.")
    parser.add_model_argument()
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", type=Path, help="a new or empty directory")
    args = parser.parse_args(argv)

    omitted_parts = export_model(args.model, args.output_dir)
    log_message(f"The stock checkpoint is in {args.output_dir}. It leaves out:")
    for part in omitted_parts:
        log_message(f"- {part}")
