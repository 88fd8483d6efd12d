"""Generated reviews, tiny models and trainers, and helpers that run Python in a subprocess."""

import json
import os
import random
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import torch
from safetensors.torch import load_file

from modeling_hhrrs import HHRRSTrainer, HHRRSTrainingArguments, ReviewTable
from modeling_hhrrs.configuration_hhrrs import get_earlier_settings
from modeling_hhrrs.training.flags import load_recipe
from modeling_hhrrs.training.initialization import initialize_model
from modeling_hhrrs.training.settings import MODEL_SETTINGS

ROOT = Path(__file__).parents[2]
PLANTED_SENTENCE = "My neighbour Zebulon keeps a purple ocelot"
PLANTED_CUSTOMER = "customer-90210-planted"
BASELINE_RECIPES = ["dualview", "hssc", "memattr"]
WORDS = ["sound", "cable", "strap", "tuner", "pedal", "stand", "string", "case", "pick", "amp", "light", "heavy"]
MOODS = ["awful", "poor", "fine", "good", "superb"]
WEIGHT_TOLERANCE = 1e-5 if torch.cuda.is_available() else 0.0  # a GPU's reductions have no fixed order


def generate_reviews(count, seed=0, customers=10, products=8):
    rng = random.Random(seed)
    reviews = []
    for index in range(count):
        rating, words = rng.randint(1, 5), rng.choices(WORDS, k=rng.randint(3, 14))
        customer = rng.randrange(customers)
        reviews.append(
            {
                "customer_id": f"c{seed}-{customer}" if customer else PLANTED_CUSTOMER,
                "product_id": f"p{seed}-{rng.randrange(products)}",
                "text": f"{MOODS[rating - 1]} {' '.join(words)} {index}" + f" {PLANTED_SENTENCE}" * (index == 3),
                "summary": " ".join([MOODS[rating - 1], *words[: rng.randint(1, 3)]]),
                "rating": rating,
                "time": str(date(2020, 1, 1) + timedelta(days=rng.randrange(60))),
            }
        )
    return reviews


def generate_partly_labelled_reviews(count):
    """A third of the reviews have no summary, and another third no rating."""
    reviews = generate_reviews(count)
    for review in reviews[::3]:
        review["summary"] = None
    for review in reviews[1::3]:
        review["rating"] = None
    return reviews


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    return path


def get_recipe_settings(name):
    """A recipe's settings of the model and the processor."""
    flags = load_recipe(name) if name else {}
    return {key: value for key, value in flags.items() if key in MODEL_SETTINGS}


def create_model(bart, recipe=None, **settings):
    torch.manual_seed(0)
    return initialize_model(bart, recipe, **settings)


def create_randomized_model(bart, recipe=None, **settings):
    """A model with a history table, whose new branches all have an effect."""
    model = create_model(bart, recipe, **{"customer_embedding": True} | settings)
    model.add_ids(generate_reviews(60))
    model.processor.history = ReviewTable(generate_reviews(60))
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)
    return model.eval()


def create_training_arguments(output_directory, **arguments):
    defaults = {"bf16": False, "learning_rate": 1e-3, "warmup_steps": 0, "save_strategy": "no", "disable_tqdm": True}
    return HHRRSTrainingArguments(output_dir=str(output_directory), **defaults | arguments)


def create_trainer(model, output_directory, train=None, validation=None, callbacks=None, **arguments):
    args = create_training_arguments(output_directory, **arguments)
    train = generate_reviews(40) if train is None else train
    return HHRRSTrainer(model, args, train_dataset=train, eval_dataset=validation, callbacks=callbacks)


def get_logged_values(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def rewrite_as_version_1(directory):
    """Rewrites every checkpoint and record under `directory` without the settings that format version 1 lacked."""
    for path in (path for name in ("config", "run", "manifest") for path in directory.rglob(f"{name}.json")):
        stored = json.loads(path.read_text())
        for name in get_earlier_settings(1):
            del stored.get("model", stored)[name]
        text = json.dumps(stored | {"format_version": 1} if "format_version" in stored else stored)
        path.write_text(text.ljust(path.stat().st_size))  # a checkpoint's manifest holds the sizes of its files


def assert_same_weights(first, second, tolerance=WEIGHT_TOLERANCE):
    """Each of `first` and `second` is a model, or the path of a checkpoint."""
    torch.testing.assert_close(_read_weights(first), _read_weights(second), rtol=0, atol=tolerance)


def _read_weights(source):
    weights = load_file(source / "model.safetensors") if isinstance(source, Path) else source.state_dict()
    if WEIGHT_TOLERANCE:  # softmax cancels a key's bias, so its gradient is rounding error, which Adam magnifies
        return {name: weight for name, weight in weights.items() if not name.endswith("k_proj.bias")}
    return weights


def run_python(*argv, cwd=None, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in environment.items()}
    process = subprocess.run(
        [sys.executable, *map(str, argv)], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


def run_without_project(script, directory, *argv, **environment):
    """Runs a script where nothing can be imported that a user with only torch and transformers would lack."""
    blocked_modules = [
        "modeling_hhrrs",
        "torch_scatter",
        "torch_geometric",
        "datasets",
        "evaluate",
        "pyarrow",
        "peft",
        "sklearn",
    ]
    (directory / "user.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({blocked_modules}))\n{script}")
    return run_python("user.py", *argv, cwd=directory, HF_HOME=directory / "hf-home", **environment)
