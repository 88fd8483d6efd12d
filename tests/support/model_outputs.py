"""Inputs and outputs for the tests of the model's modules."""

import torch
from support.factories import generate_reviews

DECODER_INPUT_IDS = torch.tensor([[2, 0, 20, 30]])


def generate_unlabelled_reviews(count):
    fields = ("text", "customer_id", "product_id", "time")
    return [{name: review[name] for name in fields} for review in generate_reviews(count)]


def concatenate_logits(output):
    return torch.cat([logits.flatten(1) for logits in (output.logits, output.rating_logits) if logits is not None], 1)


def compute_logits(model, reviews):
    """Each review's token logits for `DECODER_INPUT_IDS`, followed by any rating logits."""
    inputs = {name: value for name, value in model.processor(reviews).items() if "label" not in name}
    return concatenate_logits(model(**inputs, decoder_input_ids=DECODER_INPUT_IDS.expand(len(reviews), -1)))


def compute_loss_and_gradients(model, inputs, return_logits=False):
    loss = model(**inputs, return_logits=return_logits).loss
    return [loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]
