"""Runs the examples of docs/extending.md, with the tiny BART in place of bart-base."""

import re
import runpy
import shutil
import sys

import pytest
import torch
from support.factories import (
    ROOT,
    assert_same_weights,
    create_model,
    create_randomized_model,
    create_trainer,
    generate_reviews,
    run_without_project,
)

from modeling_hhrrs import HHRRSForConditionalGeneration

# Each example starts with its file name as a comment.
EXAMPLES = dict(re.findall(r"```py\n# (\S+)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S))


@pytest.fixture(scope="module")
def examples(bart, data, tmp_path_factory):
    """The working directory, which holds the examples as importable files."""
    directory = tmp_path_factory.mktemp("examples")
    shutil.copy(data, directory / "reviews.jsonl")
    for name, source in EXAMPLES.items():
        (directory / name).write_text(source.replace('"facebook/bart-base"', repr(bart)))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.syspath_prepend(directory)
        yield directory
    for name in EXAMPLES:
        sys.modules.pop(name.removesuffix(".py"), None)


def test_the_training_example_saves_a_model_with_its_settings(examples):
    runpy.run_path("train.py")
    assert HHRRSForConditionalGeneration.from_pretrained("run").processor.history_size == 4


def test_trained_subclasses_reload_in_a_process_without_the_project(examples, tmp_path):
    runpy.run_path("train_subclasses.py")
    for checkpoint in "penalized", "close-ratings":
        shutil.move(checkpoint, tmp_path)
    print_hooks = "    print(list(summarize.model.get_loss_terms())[-1], list(summarize.model.get_edge_types())[-1])"
    lines = run_without_project(EXAMPLES["predict.py"] + print_hooks, tmp_path).splitlines()
    assert re.match(r"PenalizedModel \[\{'summary': ", lines[0]) and lines[1] == "negative_entropy rating"
    assert re.match(r"CloseRatingsModel \[\{'summary': ", lines[2]) and lines[3] == "contrastive close_ratings"


def train_one_step(bart, directory, model_class, batch_size):
    """An optimiser step of 8 reviews, without the contrastive loss, whose negatives depend on the micro-batch."""
    trainer = create_trainer(
        create_model(bart, model_class=model_class, contrastive_weight=0),
        directory,
        generate_reviews(8),
        max_steps=1,
        logging_steps=1,
        optim="sgd",
        learning_rate=0.1,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=8 // batch_size,
    )
    trainer.train()
    return trainer


@pytest.fixture(scope="module")
def penalized_trainer(bart, examples):
    from penalized_model import PenalizedModel

    return train_one_step(bart, examples / "one-step", PenalizedModel, batch_size=8)


def test_an_added_loss_term_changes_the_update(bart, penalized_trainer, tmp_path):
    base_trainer = train_one_step(bart, tmp_path, HHRRSForConditionalGeneration, batch_size=8)
    weights = [trainer.model.get_decoder().layers[0].fc1.weight for trainer in (penalized_trainer, base_trainer)]
    assert not torch.allclose(*weights, rtol=0, atol=1e-6)


def test_an_added_loss_term_is_exact_under_gradient_accumulation(bart, penalized_trainer, tmp_path):
    accumulating_trainer = train_one_step(bart, tmp_path, type(penalized_trainer.model), batch_size=2)
    assert_same_weights(accumulating_trainer.model, penalized_trainer.model, tolerance=1e-6)


def test_an_added_loss_term_is_logged_by_name(penalized_trainer):
    log = penalized_trainer.state.log_history[0]
    expected = log["generation_loss"] + log["rating_loss"] + 0.1 * log["negative_entropy_loss"]
    assert log["negative_entropy_loss"] < -1 and log["loss"] == pytest.approx(expected, abs=1e-3)


def test_an_added_loss_term_is_evaluated_by_name(penalized_trainer):
    assert penalized_trainer.evaluate(generate_reviews(4), max_length=4)["eval_negative_entropy_loss"] < -1


@pytest.mark.parametrize(("ratings", "has_edges"), [((2, 3), True), ((2, 4), False)])
def test_an_added_edge_types_weights_get_gradients_only_from_its_edges(bart, examples, ratings, has_edges):
    from close_ratings_model import CloseRatingsModel

    model = create_randomized_model(bart, model_class=CloseRatingsModel)
    history = [{"text": f"amp {rating}", "rating": rating} for rating in ratings]
    model(**model.processor({"text": "case", "rating": 5, "customer_history": history})).loss.backward()
    _, _, gradient = model.get_encoder().graphs.rgcns[0][0].relations.weight.grad.chunk(3, dim=1)
    assert gradient.any() == has_edges
