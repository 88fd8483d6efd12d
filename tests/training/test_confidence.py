import numpy as np
import pytest
import torch
from support.checkpoints import load_model
from support.factories import create_model, create_trainer, generate_reviews

from modeling_hhrrs import HHRRSPipeline
from modeling_hhrrs.scoring_consensus import compute_confidence
from modeling_hhrrs.training.confidence import _fit_weights


def train(model, directory, validation_count):
    validation = generate_reviews(validation_count, seed=1)
    trainer = create_trainer(model, directory, validation=validation, max_steps=2, generation_max_length=6)
    trainer.train()
    trainer.save_model()
    return directory


@pytest.fixture(scope="module")
def checkpoint(bart, tmp_path_factory):
    return train(create_model(bart), tmp_path_factory.mktemp("confidence"), 30)


def test_the_weights_recover_a_logistic_relation():
    features = np.random.default_rng(0).normal([0, 50], [1, 10], (2000, 2))
    targets = 1 / (1 + np.exp(1 - features[:, 0]))
    confidences = compute_confidence(_fit_weights(features, targets), torch.from_numpy(features))
    assert confidences.numpy() == pytest.approx(targets, abs=0.01)


def test_a_trained_model_gives_a_confidence(checkpoint):
    assert 0 < HHRRSPipeline(load_model(checkpoint))("good amp")[0]["confidence"] < 1


def test_greedy_decoding_gives_no_confidence(checkpoint):
    assert HHRRSPipeline(load_model(checkpoint))("good amp", num_beams=1)[0]["confidence"] is None


def test_the_card_shows_quality_against_coverage(checkpoint):
    assert "## Quality against coverage" in (checkpoint / "README.md").read_text()


def test_too_few_validation_reviews_give_no_confidence(bart, tmp_path):
    assert load_model(train(create_model(bart), tmp_path, 5)).config.confidence_weights is None


def test_fine_tuning_fits_the_confidence_again(checkpoint, tmp_path):
    fine_tuned = train(load_model(checkpoint), tmp_path, 30)
    assert load_model(fine_tuned).config.confidence_weights not in (
        None,
        load_model(checkpoint).config.confidence_weights,
    )


def test_fine_tuning_on_few_reviews_keeps_neither_the_confidence_nor_its_table(checkpoint, tmp_path):
    fine_tuned = train(load_model(checkpoint), tmp_path, 5)
    assert load_model(fine_tuned).config.confidence_weights is None
    assert "## Quality against coverage" not in (fine_tuned / "README.md").read_text()
