"""`hhrrs demo`: trains the starter model. The sample and the reviews below are model-written."""

import argparse
import shlex
import shutil
import sys
from itertools import count
from os.path import lexists
from pathlib import Path

from ..data.review_table import ReviewTable
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..pipeline_hhrrs import HHRRSPipeline
from ..runtime.logging import log_message
from ..serving.server import INSTALL_ADVICE, list_missing_modules
from ..training.flags import get_flag_parser
from ..training.runner import TrainingJob, run_training
from .flags import Parser

SAMPLE_PATH = Path(__file__).with_name("sample_reviews.jsonl")
UNSEEN_TEXTS = [
    "We took it on a long trip with the kids last summer and it was really easy to use even when we were all tired.",
    "The tent leaked on the first night and a pole snapped in the wind.",
]
STYLED_CUSTOMER_IDS = ["dana", "ingrid", "milo", "omar", "victor"]
_OUTPUT_DIRECTORY = "run-demo"
_TRAINING_FLAGS = {
    "data": str(SAMPLE_PATH),
    "starter_corpus": True,
    "num_train_epochs": 1,
    "max_eval_samples": 0,
    "learning_rate": 1.5e-4,
    "rating_weight": 1,
    "save_strategy": "no",
}


def run(argv: list[str]) -> None:
    parser = Parser("demo", parents=[get_flag_parser()])
    parser.usage = f"%(prog)s [--output_dir DIR (default: {_OUTPUT_DIRECTORY})] [flag of hhrrs train ...]"
    parser.add_flag("recipe", str, "As in hhrrs train.")
    flags = vars(parser.parse_args(argv, argparse.Namespace(output_dir=_find_unused_directory(), **_TRAINING_FLAGS)))
    recipe = flags.pop("recipe", None)

    log_message("Training on model-written reviews. In the sample, five customers each have a style of their own.")
    trainer, _ = run_training(TrainingJob.from_flags(flags, recipe))
    _print_predictions(trainer.model.eval())
    _print_next_commands(flags["output_dir"])


def _find_unused_directory() -> str:
    names = (_OUTPUT_DIRECTORY if number == 1 else f"{_OUTPUT_DIRECTORY}-{number}" for number in count(1))
    return next(name for name in names if not lexists(name))


def _print_predictions(model: HHRRSForConditionalGeneration) -> None:
    pipeline = HHRRSPipeline(model, ReviewTable(SAMPLE_PATH), device=model.device)
    customer_ids = [*STYLED_CUSTOMER_IDS, None]
    for text in UNSEEN_TEXTS:
        print(f"\nAn unseen review: {text}")
        predictions = pipeline([{"text": text, "customer_id": customer_id} for customer_id in customer_ids])
        for customer_id, prediction in zip(customer_ids, predictions, strict=True):
            print(f"  {customer_id or 'no history':<10}  rating {prediction['rating']}  {prediction['summary']}")


def _print_next_commands(model_directory: str) -> None:
    # Under `make demo`, the virtual environment is not on the PATH.
    program = "hhrrs" if shutil.which("hhrrs") else shlex.join([sys.executable, "-m", "modeling_hhrrs"])
    model, sample = shlex.quote(model_directory), shlex.quote(str(SAMPLE_PATH))
    print(f"\nThe model is in {model_directory}. To fill in the missing titles of your own export:")
    print(f"  {program} summarize {model} export.csv --only_missing --output titles.csv")
    print("To open the page:")
    print(f"  {program} app {model} --history {sample}")
    if list_missing_modules():
        print(f"The page needs the extra `serve`. {INSTALL_ADVICE}")
