"""The parts of the model that the scorer relies on: the rating prompt, the rating of a summary, and the copy head."""

import pytest
import torch
from support.factories import create_model, create_randomized_model, create_trainer, generate_reviews

from modeling_hhrrs import HHRRSPipeline
from modeling_hhrrs.rating_prompt import drop_rating_labels

REVIEW = {"text": "amp case", "summary": "good amp"}


def compute_logits(model, rating):
    return model(**model.processor(REVIEW | {"rating": rating})).logits


def test_the_decoder_reads_the_reviews_rating_only_in_training(bart):
    model = create_randomized_model(bart, rating_prompt_dropout=0)
    assert torch.equal(compute_logits(model, 1), compute_logits(model, 5))
    assert not torch.allclose(compute_logits(model.train(), 1), compute_logits(model, 5))


def test_a_dropped_rating_gives_the_prompt_of_an_unrated_review(bart):
    model = create_randomized_model(bart, rating_prompt_dropout=1).train()
    assert torch.equal(compute_logits(model, 1), compute_logits(model, None))


def test_the_dropped_ratings_are_the_set_fraction_in_any_batch(bart):
    model, reviews = create_model(bart), generate_reviews(300)

    def find_dropped(reviews):
        inputs = model.processor(reviews)
        return drop_rating_labels(inputs["rating_labels"], model(**inputs).encoder_outputs, 0.3) == -100

    is_dropped = find_dropped(reviews)
    assert is_dropped.float().mean() == pytest.approx(0.3, abs=0.06)
    assert torch.equal(find_dropped(reviews[:5]), is_dropped[:5])


def test_the_rating_steers_a_search_without_the_scorer(bart, tmp_path):
    """The text does not tell the rating, so only the prompt can."""
    reviews = [review | {"text": review["text"].partition(" ")[2]} for review in generate_reviews(200)]
    model = create_model(bart, "bart-senti", rating_prompt=True)
    create_trainer(model, tmp_path, reviews, learning_rate=1e-2, num_train_epochs=8, freeze_embeddings=False).train()
    predictions = HHRRSPipeline(model.eval())([{"text": "amp case 1", "rating": rating} for rating in (1, 5)])
    assert [prediction["summary"].split()[0] for prediction in predictions] == ["awful", "superb"]


@pytest.mark.parametrize(("rating", "expected_weight"), [(5, 1), (4, 1), (3, 0), (1, 0), (None, 1)])
def test_a_training_summary_that_contradicts_its_rating_has_no_weight(bart, rating, expected_weight):
    model = create_model(bart)
    model.get_encoder().sentiment.classifier[-1].bias.data[4] = 100  # each text reads as 5 stars
    inputs = model.processor(REVIEW | {"rating": rating})
    training_loss, evaluation_loss = (model.train(mode)(**inputs).loss_sums[0, 0].item() for mode in (True, False))
    assert training_loss == pytest.approx(expected_weight * evaluation_loss, abs=1e-4)


def test_the_summary_rating_term_is_the_rating_loss_of_the_summary_as_a_review(bart):
    model = create_randomized_model(bart).train()
    names = list(model.get_loss_terms())
    with_summary = model(**model.processor(REVIEW | {"rating": 2})).loss_sums[0]
    as_review = model(**model.processor({"text": REVIEW["summary"], "rating": 2})).loss_sums[0]
    torch.testing.assert_close(with_summary[names.index("summary_rating")], as_review[names.index("rating")])


def test_the_counts_of_the_loss_terms_do_not_depend_on_the_mode(bart):
    """The trainer counts a step's targets before it switches to training mode."""
    model = create_model(bart)
    inputs = model.processor(generate_reviews(4))
    assert torch.equal(model.eval().count_loss_terms(inputs), model.train().count_loss_terms(inputs))


def test_the_copy_mask_marks_the_summarys_words_in_any_case(bart):
    processor = create_model(bart).processor
    batch = processor({"text": "good cable strap amp", "summary": "AMP Cable"})
    copied_ids = batch["input_ids"][batch["copy_mask"].bool()]
    assert processor.decode(copied_ids, skip_special_tokens=True) == " cable amp"
