"""`hhrrs study`."""

import argparse

from ..data.read_options import ReadOptions
from ..data.splits import Split
from ..study.plan import DATA_FLAGS, list_studies
from ..study.runner import StudyJob, run_study
from ..training.flags import get_flag_parser, load_recipe
from .flags import DATA_HELP, Parser, create_dataclass


def run(argv: list[str]) -> None:
    print(run_study(parse_job(argv)), end="")


def parse_job(argv: list[str]) -> StudyJob:
    parser = Parser("study", epilog="Any other flag goes to each run's hhrrs train, unless the row sets it itself.")
    parser.add_argument("study", metavar="STUDY", help=f"A YAML file, or one of {', '.join(list_studies())}.")
    parser.add_argument("data", metavar="DATA", nargs="?", help=DATA_HELP)
    parser.add_argument("--domain", help="Instead of DATA, a recipe that names data and their split, such as toys.")
    parser.add_argument("--output_dir", required=True, help="The directory for the models, results and report.")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="Run only these tables or rows.")
    parser.add_argument("--split", choices=["validation", "test"], default="test", help="The split to score.")
    parser.add_argument("--max_samples", type=int, help="The maximum number of reviews to score.")
    parser.add_fields(ReadOptions, Split)
    # These values stay strings, as in a study's file and its results. Each run converts and validates its own.
    override_names = {*get_flag_parser().flag_names, "recipe", "reference"} - {*parser.flag_names, "output_dir"}
    for name in override_names:
        parser.add_flag(name, str, argparse.SUPPRESS, nargs="*")
    args = parser.parse_args(argv)
    if args.domain:
        for name, value in load_recipe(args.domain).items():
            if name in DATA_FLAGS and getattr(args, name, None) is None:
                setattr(args, name, value)
    if not args.data:
        parser.error("DATA or a --domain that names data is required")
    return create_dataclass(
        StudyJob,
        args,
        overrides={name: texts for name, texts in vars(args).items() if name in override_names},
        read_options=create_dataclass(ReadOptions, args),
        split_rule=create_dataclass(Split, args),
    )
