"""`hhrrs demo`. The sample and the reviews below are model-written: they show the mechanics, not the quality."""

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
    "This toaster browns bread evenly and is easy to clean. I use it every morning.",
    "The tent leaked on the first night and a pole snapped in the wind.",
]
_OUTPUT_DIRECTORY = "run-demo"
# 110 reviews need many steps and a high learning rate. At their default rate, the new modules would overfit.
_TRAINING_FLAGS = {
    "data": str(SAMPLE_PATH),
    "num_train_epochs": 5,
    "per_device_train_batch_size": 5,
    "validation_size": 0,
    "test_size": 0,
    "learning_rate": 1e-4,
    "new_module_learning_rate": 5e-5,
    "bias_learning_rate": 0.02,
    "save_strategy": "no",
}


def run(argv: list[str]) -> None:
    parser = Parser("demo", parents=[get_flag_parser()])
    parser.usage = f"%(prog)s [--output_dir DIR (default: {_OUTPUT_DIRECTORY})] [flag of hhrrs train ...]"
    parser.add_flag("recipe", str, "As in hhrrs train.")
    flags = vars(parser.parse_args(argv, argparse.Namespace(output_dir=_find_unused_directory(), **_TRAINING_FLAGS)))
    recipe = flags.pop("recipe", None)

    log_message("Training on 110 model-written reviews by five customers, each with a style of their own.")
    trainer, _ = run_training(TrainingJob.from_flags(flags, recipe))
    _print_predictions(trainer.model.eval())
    _print_next_commands(flags["output_dir"])


def _find_unused_directory() -> str:
    names = (_OUTPUT_DIRECTORY if number == 1 else f"{_OUTPUT_DIRECTORY}-{number}" for number in count(1))
    return next(name for name in names if not lexists(name))


def _print_predictions(model: HHRRSForConditionalGeneration) -> None:
    history = ReviewTable(SAMPLE_PATH)
    pipeline = HHRRSPipeline(model, history, device=model.device)
    customer_ids = [*sorted(history.list_ids("customer")), None]
    for text in UNSEEN_TEXTS:
        print(f"\nAn unseen review: {text}")
        predictions = pipeline([{"text": text, "customer_id": customer_id} for customer_id in customer_ids])
        for customer_id, prediction in zip(customer_ids, predictions, strict=True):
            print(f"  {customer_id or 'no history':<10}  rating {prediction['rating']}  {prediction['summary']}")


def _print_next_commands(model_directory: str) -> None:
    # Under `make demo`, the virtual environment is not on the PATH.
    program = "hhrrs" if shutil.which("hhrrs") else shlex.join([sys.executable, "-m", "modeling_hhrrs"])
    model, sample = shlex.quote(model_directory), shlex.quote(str(SAMPLE_PATH))
    print(f"\nThe model is in {model_directory}. To summarise a file with it, such as the sample:")
    print(f"  {program} summarize {model} {sample} --history {sample}")
    print("To open the page:")
    print(f"  {program} app {model} --history {sample}")
    if list_missing_modules():
        print(f"The page needs the extra `serve`. {INSTALL_ADVICE}")
