import random

import pytest
import torch
from support.factories import WORDS, create_model, create_randomized_model, create_trainer

CUSTOMER_SUMMARY_IDS = [0, 10, 11, 2, 0, 10, 12, 2]
PRODUCT_SUMMARY_IDS = [0, 11, 11, 2, 1, 1, 1, 1]


def apply_phrase_bias(phrase_bias, previous_id):
    return phrase_bias(
        torch.zeros(1, 20),
        previous_ids=torch.tensor([previous_id]),
        row_indices=torch.tensor([0]),
        summary_ids=torch.tensor([[CUSTOMER_SUMMARY_IDS, PRODUCT_SUMMARY_IDS]]),
    )[0]


def test_the_phrase_bias_shifts_only_the_tokens_of_earlier_summaries(bart):
    shifts = apply_phrase_bias(create_randomized_model(bart).phrases, previous_id=10)
    assert shifts.nonzero().flatten().tolist() == [2, 10, 11, 12]


def test_the_phrase_bias_reads_unigram_and_bigram_counts(bart):
    phrase_bias, features = create_model(bart).phrases, []
    phrase_bias.hidden.register_forward_hook(lambda module, args, output: features.extend(args[0]))
    apply_phrase_bias(phrase_bias, previous_id=10)
    counts = features[0][:, :4].expm1().round().tolist()
    # For tokens 2, 10, 11 and 12: in the customer's summaries, in the product's, and after token 10 in each.
    assert [row for row in counts if any(row)] == [[2, 1, 0, 0], [2, 0, 0, 0], [1, 2, 1, 0], [1, 0, 1, 0]]


def generate_reviews_with_constant_labels(count, seed):
    """Each customer always gives one rating and one summary, which are independent of the text."""
    generator, reviews = random.Random(seed), []
    for index in range(count):
        labels = {"summary": " ".join(generator.sample(WORDS, 2)), "rating": generator.randint(1, 5)}
        history = [labels | {"text": f"{index} {position}"} for position in range(5)]
        reviews.append(labels | {"text": "fine", "customer_history": history})
    return reviews


@pytest.mark.parametrize("has_biases", [True, False])
def test_the_biases_alone_predict_a_new_customers_constant_labels(bart, tmp_path, has_biases):
    model = create_model(bart, history_size=0, customer_summaries=0, phrase_bias=has_biases, rating_bias=has_biases)
    trainer = create_trainer(model, tmp_path, generate_reviews_with_constant_labels(800, seed=0), num_train_epochs=1)
    trainer.train()
    metrics = trainer.evaluate(generate_reviews_with_constant_labels(40, seed=1), max_length=8)
    scores = metrics["eval_rouge2"], metrics["eval_accuracy"]
    assert min(scores) > 70 if has_biases else max(scores) < 45, scores
