"""`hhrrs train`."""

from ..runtime.logging import log_message
from ..training.flags import get_flag_parser
from ..training.recipes import list_recipes
from ..training.runner import TrainingJob, run_training
from .flags import DATA_HELP, Parser, print_json


def run(argv: list[str]) -> None:
    job = parse_job(argv)
    trainer, metrics = run_training(job)
    if trainer.is_world_process_zero():
        log_message(f"The model is in {job.training_arguments.output_dir}.")
        print_json(metrics)


def parse_job(argv: list[str]) -> TrainingJob:
    parser = Parser("train", parents=[get_flag_parser()])
    parser.usage = "%(prog)s DATA --output_dir DIR [--recipe NAME_OR_YAML] [--model_name_or_path M] [flag ...]"
    parser.add_argument("data", metavar="DATA", nargs="?", help=f"{DATA_HELP}; a recipe may name its own")
    parser.add_argument("--recipe", help=f"A YAML file of flags, or one of {', '.join(list_recipes())}.")
    flags = {name: value for name, value in vars(parser.parse_args(argv)).items() if value is not None}
    recipe = flags.pop("recipe", None)
    return TrainingJob.from_flags(flags, recipe)
