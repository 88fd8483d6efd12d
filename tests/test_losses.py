import math

import pytest
import torch
from support.factories import create_randomized_model, generate_reviews
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from modeling_hhrrs import UserInputError
from modeling_hhrrs.losses import LossTerm, compute_contrastive_loss, compute_ordinal_loss


def test_contrastive_loss_matches_a_worked_example():
    # Two reviews, each with (h_u, h_p). The second has no product history.
    graphs = torch.tensor([[[1.0, 0.0], [1.0, 1.0]], [[0.0, 2.0], [9.0, 9.0]]])
    views = torch.tensor([[[2.0, 0.0], [0.0, 2.0]], [[0.0, 0.0], [9.0, 9.0]]])
    graph_mask = torch.tensor([[True, True], [True, False]])

    def compute_info_nce(positive, *negatives):
        return -math.log(math.exp(positive / 2) / sum(math.exp(score / 2) for score in (positive, *negatives)))

    expected = [compute_info_nce(2, 1) + compute_info_nce(2, 1, 2), compute_info_nce(0, 2)]
    assert compute_contrastive_loss(graphs, views, graph_mask, temperature=2.0).tolist() == pytest.approx(expected)


def test_contrastive_loss_without_histories_is_zero_with_finite_gradients():
    graphs = torch.randn(3, 2, 4, requires_grad=True)
    loss = compute_contrastive_loss(graphs, graphs, torch.zeros(3, 2, dtype=torch.bool), 1.0).sum()
    loss.backward()
    assert loss == 0 and not graphs.grad.any()


def test_ordinal_loss_matches_a_worked_example():
    logits = torch.tensor([[0.5, 0.3, 0.2]] * 3).log()
    expected = [-math.log(0.5 * 0.8) / 2, -math.log(0.5 * 0.2) / 2, 0]
    assert compute_ordinal_loss(logits, torch.tensor([0, 2, -100])).tolist() == pytest.approx(expected)


def test_ordinal_loss_has_finite_gradients_for_a_confident_error():
    logits = torch.tensor([[500.0, 0.0, 0.0]], requires_grad=True)
    compute_ordinal_loss(logits, torch.tensor([2])).backward()
    assert logits.grad.isfinite().all()


def test_the_ordinal_term_is_for_training_only(bart):
    model = create_randomized_model(bart)
    inputs = model.processor(generate_reviews(6))
    evaluation, training = model(**inputs), model.train()(**inputs)
    ordinal_term = model.config.ordinal_weight * compute_ordinal_loss(evaluation.rating_logits, inputs["rating_labels"])
    torch.testing.assert_close(training.loss_sums[:, 1], evaluation.loss_sums[:, 1] + ordinal_term)


def test_loss_is_the_weighted_sum_of_its_terms(bart):
    model = create_randomized_model(bart)
    reviews = generate_reviews(6)
    reviews[0]["summary"] = reviews[1]["rating"] = None
    inputs = model.processor(reviews)
    output = model(**inputs)
    generation = torch.nn.functional.cross_entropy(output.logits.transpose(1, 2), inputs["labels"])
    rating = torch.nn.functional.cross_entropy(output.rating_logits, inputs["rating_labels"])
    contrastive = output.loss_sums[:, 2].sum() / output.loss_counts[:, 2].sum()
    assert contrastive > 0.05, "the temperature must leave a loss to minimise"
    summary_rating = output.loss_sums[2:, 3].mean()  # of the reviews that have both targets
    copy_losses = torch.nn.functional.binary_cross_entropy_with_logits(
        output.encoder_outputs.copy_logits, inputs["copy_mask"].float(), reduction="none"
    )
    copy = ((copy_losses * inputs["review_mask"]).sum(1) / inputs["review_mask"].sum(1))[1:].mean()
    torch.testing.assert_close(output.loss, generation + 0.2 * (rating + summary_rating) + 0.1 * contrastive + copy)
    torch.testing.assert_close(model(**inputs, return_logits=False).loss, output.loss)


def test_the_loss_with_all_labels_ignored_has_no_generation_term(bart):
    model = create_randomized_model(bart, contrastive_weight=0)
    inputs = model.processor(generate_reviews(4))
    inputs["labels"].fill_(-100)
    output = model(**inputs)
    expected = torch.nn.functional.cross_entropy(output.rating_logits, inputs["rating_labels"])
    torch.testing.assert_close(output.loss, 0.2 * expected)


def add_loss_term(model, term):
    builtin_terms = model.get_loss_terms()
    model.get_loss_terms = lambda: builtin_terms | {"added": term}


def test_an_added_term_is_a_weighted_mean_over_the_labelled_reviews(bart):
    model = create_randomized_model(bart)
    inputs = model.processor([{"text": "amp", "summary": "good"}, {"text": "case", "rating": 2}, {"text": ""}])
    builtin_loss = model(**inputs).loss
    add_loss_term(model, LossTerm(weight=0.5, compute_sums=lambda inputs: torch.tensor([1.0, 3.0, 100.0])))
    torch.testing.assert_close(model(**inputs).loss, builtin_loss + 0.5 * 2)


def test_a_term_that_returns_a_scalar_is_refused_by_name(bart):
    model = create_randomized_model(bart)
    add_loss_term(model, LossTerm(weight=1, compute_sums=lambda inputs: inputs.logits.mean()))
    with pytest.raises(ValueError, match=r"'added' .* shape \(2,\), got \(\)"):
        model(**model.processor(generate_reviews(2)))


@pytest.mark.parametrize("method_name", ["train", "evaluate"])
@pytest.mark.parametrize("has_decoder_inputs", [False, True])
def test_the_stock_trainers_label_smoothing_is_refused_by_name(bart, tmp_path, method_name, has_decoder_inputs):
    model, reviews = create_randomized_model(bart), generate_reviews(4)

    def collate(reviews):
        batch = model.processor(reviews)
        if has_decoder_inputs:  # with these, the trainer would run without the rating and contrastive losses
            batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
        return batch

    args = Seq2SeqTrainingArguments(tmp_path, label_smoothing_factor=0.1, remove_unused_columns=False)
    trainer = Seq2SeqTrainer(model, args, collate, train_dataset=reviews, eval_dataset=reviews)
    with pytest.raises(UserInputError, match=r"label_smoothing_factor.*use HHRRSTrainer"):
        getattr(trainer, method_name)()
