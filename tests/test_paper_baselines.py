"""The recipes `dualview`, `hssc` and `memattr`. Each module has a case whose result is derived in its comments."""

import math

import pytest
import torch
from support.factories import (
    BASELINE_RECIPES,
    PLANTED_CUSTOMER,
    create_model,
    create_randomized_model,
    generate_reviews,
)
from transformers import AutoModel

from modeling_hhrrs import HHRRSConfig, HHRRSPipeline, UserInputError
from modeling_hhrrs.encoder_output import HHRRSEncoderOutput
from modeling_hhrrs.history_memory import MemoryNetwork
from modeling_hhrrs.history_readers import HistoryInputs
from modeling_hhrrs.losses import LossInputs
from modeling_hhrrs.rating_head_dual_view import SummaryViewHead, compute_inconsistency_loss
from modeling_hhrrs.rating_head_joint import JointRatingHead
from modeling_hhrrs.rating_heads import SummaryStates
from modeling_hhrrs.reviews import compute_id_digest

# Layer normalisation leaves these unchanged. They are orthogonal, and each has the squared norm 4, so that its scaled
# dot product with itself is 4 / sqrt(4) = 2.
A, B, C = torch.tensor([[1.0, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])
IDENTITY, ZEROS = torch.eye(4), torch.zeros(4, 4)


def create_module(module_class, weights, **settings):
    """A module of width 4 whose parameters are zero, apart from `weights`, and whose classifier returns its input."""
    module = module_class(HHRRSConfig(d_model=4, embedding_size=1, **settings)).requires_grad_(False)
    module.classifier = torch.nn.Identity()
    for name, parameter in module.named_parameters():
        parameter.copy_(weights.get(name, 0))
    return module


def stack_row(*vectors):
    return torch.stack(vectors)[None]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected), atol=2e-3, rtol=0)  # LayerNorm has an epsilon


def test_the_summary_view_matches_a_hand_computed_case():
    weights = {"glimpse.weight": A[None] * math.log(3) / 4, "query.weight": IDENTITY * math.log(4)}
    head = create_module(SummaryViewHead, weights)
    # The first hop's scores are (log 3, 0), so g = 3/4 A + 1/4 B. The second hop's are log 4 * 2 * (3/4, 1/4), which
    # differ by log 4. C is padding.
    summary = SummaryStates(stack_row(A, 5 * B, C), torch.tensor([[True, True, False]]))
    assert_close(head(None, summary)[0], 4 / 5 * A + 1 / 5 * B)


def test_the_inconsistency_loss_is_the_divergence_of_the_summary_view_from_the_source_view():
    source, summary = torch.tensor([[[0.5, 0.5]], [[0.75, 0.25]]]).log()
    inputs = LossInputs({}, None, None, None, 0.0, rating_logits=source, summary_view_logits=summary)
    assert_close(compute_inconsistency_loss(inputs), [0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5)])


def test_dualview_counts_only_the_reviews_that_have_each_terms_labels(bart):
    model = create_randomized_model(bart, "dualview")
    reviews = [{"text": "amp", "summary": "good", "rating": 4}, {"text": "amp", "summary": "good"}]
    counts = model(**model.processor([*reviews, {"text": "amp", "rating": 4}])).loss_counts
    terms = dict(zip(model.get_loss_terms(), counts.T.tolist(), strict=True))
    assert (terms["rating"], terms["summary_view"], terms["inconsistency"]) == ([1, 0, 1], [1, 0, 0], [1, 1, 0])


def test_the_joint_head_matches_a_hand_computed_case():
    weights = {"query.weight": IDENTITY * math.log(3) / 2, "view.weight": torch.cat([-IDENTITY, ZEROS], dim=1)}
    head = create_module(JointRatingHead, weights)
    mask = torch.tensor([[True, True, False]])
    encoded = HHRRSEncoderOutput(last_hidden_state=stack_row(A, B, -A), memory_mask=mask)
    actual = head(encoded, SummaryStates(stack_row(A, C), mask[:, 1:]))
    # The step A has the scores (log 3, 0), so its context is 3/4 A + 1/4 B = (1, 1/2, -1/2, -1). Its view is
    # tanh(-context) / 0.630 = (-1.209, -0.734, 0.734, 1.209). The maximum with A and B is (1, 1, 1, 1.209).
    assert_close(actual[0], torch.tensor([-1.0, -1, -1, 3]) / math.sqrt(3))


@pytest.mark.parametrize("recipe", ["dualview", "hssc"])
def test_the_predicted_rating_does_not_depend_on_the_reference_summary(bart, recipe):
    model = create_randomized_model(bart, recipe)
    reviews = generate_reviews(6)
    expected = torch.tensor([row["rating_scores"] for row in HHRRSPipeline(model, device="cpu")(reviews)])
    for rows in reviews, [review | {"summary": "other words"} for review in reviews]:
        torch.testing.assert_close(model(**model.processor(rows)).rating_logits.softmax(-1), expected)


def test_the_joint_head_predicts_as_it_is_trained_on_its_own_greedy_summary(bart):
    model = create_randomized_model(bart, "hssc")
    inputs = model.processor(generate_reviews(4))
    expected = model(**inputs).rating_logits
    assert not torch.allclose(model.train()(**inputs).rating_logits, expected, atol=1e-3)
    tokens = model.eval().generate(**inputs, num_beams=1)[:, 1:]
    inputs["labels"] = tokens.masked_fill(tokens == model.config.pad_token_id, -100)
    torch.testing.assert_close(model.train()(**inputs).rating_logits, expected)


def test_the_memory_network_matches_a_hand_computed_case():
    # The second hop's query is q + W r, where W maps C to `shift` * B.
    first_weight = 1 / (1 + math.exp(-2))
    shift = (1 + math.log(3) / 2) / (2 * first_weight - 1)
    weights = {
        "query_update.weight": torch.cat([ZEROS, shift * torch.outer(B, C) / 4], dim=1),
        "ids.product.weight": torch.tensor([[0.5]]),
        "projections.product.weight": A[:, None],
    }
    memory = create_module(MemoryNetwork, weights, customer_embedding=True)
    vectors_by_token = torch.stack([A, A, C, -C])  # token 1 is padding
    histories = HistoryInputs(
        text_vectors=torch.stack([stack_row(A, A), stack_row(B, A)], dim=1),
        ratings=None,
        order=None,
        mask=torch.tensor([[[True, False], [True, False]]]),
        id_digests=torch.zeros(1, 2, dtype=torch.long),
        summary_ids=torch.tensor([[[[2], [1]], [[3], [1]]]]),
        review_ids=torch.tensor([[0]]),
        encode_texts=lambda token_ids: vectors_by_token[token_ids[..., 0]],
    )
    actual = memory(histories)
    # The first hop's scores are (2, 0), so r = (2 * first_weight - 1) C, and the next query is A + (1 + log 3 / 2) B.
    # Its scores are (2, 2 + log 3). The product's node is 0.5 * sqrt(4) * A.
    assert_close(actual.read_weights[0], [[1 / 4, 0], [3 / 4, 0]])
    assert_close(actual.nodes[0], stack_row(0 * A, A, -C / 2))


def test_memattr_attends_to_the_most_similar_earlier_review_that_has_a_summary(bart):
    review = {
        "text": "superb heavy pedal",
        "customer_history": [{"text": "awful case", "summary": "awful"}, {"text": "pedal heavy superb"}],
        "product_history": [{"text": "superb heavy pedal amp", "summary": "superb"}],
    }
    (prediction,) = HHRRSPipeline(create_model(bart, "memattr").eval(), device="cpu")(review, return_attention=True)
    dissimilar, untitled, similar = (node["attention"] for nodes in prediction["attention"].values() for node in nodes)
    assert untitled == 0 and similar > dissimilar and similar + dissimilar == pytest.approx(1)


def test_memattr_refuses_a_batch_without_the_nodes_summaries(bart):
    model = create_model(bart, "memattr")
    model.processor.separate_summaries = False
    with pytest.raises(UserInputError, match="separate_summaries=True"):
        model(**model.processor("amp"))


@pytest.mark.parametrize("recipe", BASELINE_RECIPES)
def test_a_saved_baseline_predicts_the_same(bart, tmp_path, recipe):
    model = create_randomized_model(bart, recipe)
    model.save_pretrained(tmp_path)
    reviews, history = generate_reviews(6), model.processor.history
    loaded = HHRRSPipeline(AutoModel.from_pretrained(tmp_path), history=history, device="cpu")
    assert loaded(reviews) == HHRRSPipeline(model, device="cpu")(reviews)


@pytest.mark.parametrize(
    ("recipe", "name", "value"),
    [
        ("dualview", "rating_task", False),
        ("dualview", "joint_rating_head", True),
        ("hssc", "rating_task", False),
        ("hssc", "rating_bias", True),
        ("memattr", "mixed_graph", False),
        ("memattr", "rating_embedding", True),
    ],
)
def test_a_setting_that_a_baseline_cannot_follow_is_refused_by_name(bart, recipe, name, value):
    with pytest.raises(UserInputError, match=f"needs {name}={not value}, got {value}"):
        create_model(bart, recipe, **{name: value})


@pytest.mark.parametrize("recipe", BASELINE_RECIPES)
def test_the_commands_train_and_evaluate_a_recipe(cli, bart, data, tmp_path, recipe):
    flags = ["--recipe", recipe, "--model_name_or_path", bart, "--max_steps", 2, "--max_summary_length", 4]
    cli("train", data, "--output_dir", tmp_path, "--bf16", "false", *flags)
    metrics = cli("evaluate", tmp_path, data).json
    assert metrics["summaries_scored"] and ("macro_f1" in metrics) == (recipe != "memattr")


def test_the_weights_of_memattr_hold_no_customer_digest(bart, tmp_path):
    create_randomized_model(bart, "memattr").save_pretrained(tmp_path)
    digest = compute_id_digest(PLANTED_CUSTOMER).to_bytes(8, "little", signed=True)
    assert [path.name for path in tmp_path.iterdir() if digest in path.read_bytes()] == ["_customer_ids.npy"]
