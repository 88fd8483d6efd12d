"""Runs the examples of docs/extending.md, with the tiny BART in place of bart-base."""

import ast
import importlib
import re
import runpy
import shutil
import sys

import pytest
import torch
from support.checkpoints import add_lora
from support.factories import (
    ROOT,
    assert_same_weights,
    create_model,
    create_randomized_model,
    create_trainer,
    generate_reviews,
    run_without_project,
)
from support.model_outputs import compute_logits, generate_unlabelled_reviews
from torch_geometric.nn import RGCNConv
from transformers import AutoModel

from modeling_hhrrs import (
    HHRRSForConditionalGeneration,
    HHRRSPipeline,
    HHRRSProcessor,
    RatingHead,
    ReviewGraphs,
    ReviewTable,
    Score,
    SummaryScorer,
    UserInputError,
)
from modeling_hhrrs.history_graph import build_adjacency
from modeling_hhrrs.study.settings import resolve_settings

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


@pytest.fixture(scope="module")
def checkpoints(examples):
    """The directory of each trained subclass, by its name."""
    runpy.run_path("train_subclasses.py")
    return {path.name: path for path in sorted((examples / "runs").iterdir())}


def load_with_own_class(checkpoint):
    (module,) = (name for name, source in EXAMPLES.items() if f"class {checkpoint.name}(" in source)
    return getattr(importlib.import_module(module.removesuffix(".py")), checkpoint.name).from_pretrained(checkpoint)


def test_trained_subclasses_predict_the_same_in_a_process_without_the_project(checkpoints, examples, tmp_path):
    shutil.copytree(examples / "runs", tmp_path / "runs")
    reviews = [
        review | {"time": None, "product_history": generate_reviews(9, seed=1)} for review in generate_reviews(4)
    ]
    script = EXAMPLES["predict.py"] + f"    print(summarize({reviews!r}, num_return_sequences=2))"
    lines = run_without_project(script, tmp_path).splitlines()
    assert [line.split()[0] for line in lines[::2]] == list(checkpoints) and len(checkpoints) == 6
    for checkpoint, line in zip(checkpoints.values(), lines[1::2], strict=True):
        expected = HHRRSPipeline(load_with_own_class(checkpoint), device="cpu")(reviews, num_return_sequences=2)
        for actual_row, expected_row in zip(ast.literal_eval(line), expected, strict=True):
            assert actual_row["summary"] == expected_row["summary"]
            for name in "rating_scores", "alternative_scores":
                assert actual_row[name] == pytest.approx(expected_row[name], abs=1e-4)


def test_evaluate_scores_each_subclass_under_trust_remote_code(checkpoints, cli, data):
    for checkpoint in checkpoints.values():
        assert cli("evaluate", checkpoint, data, "--trust_remote_code", "--max_length", 5).json["summaries_scored"]


@pytest.fixture
def similar_history_model(bart, examples):
    from similar_history_model import SimilarHistoryModel

    return create_model(bart, model_class=SimilarHistoryModel)


@pytest.mark.parametrize("source", ["inline", "list", "table"])
def test_similar_reviews_become_nodes_in_order_of_time(similar_history_model, source):
    processor = similar_history_model.processor
    texts = [
        "amp cable pedal x",
        "amp y",
        "amp cable z",
        *(f"strap {index}" for index in range(20)),
        "amp cable pedal later",
    ]
    history = [{"text": text, "product_id": "p", "time": f"2020-01-{day:02}"} for day, text in enumerate(texts, 1)]
    review = {"text": "amp cable pedal", "product_id": "p", "time": "2020-01-23"}
    if source == "inline":
        review["product_history"] = history
    else:
        processor.history = history if source == "list" else ReviewTable(history)
    inputs = processor(review)
    assert processor.batch_decode(inputs["history_input_ids"][0, 1], skip_special_tokens=True) == texts[:3]
    order = inputs["history_order"][0, 1]
    edges = build_adjacency(similar_history_model.config, order, torch.zeros(3), torch.ones(3, dtype=torch.bool))
    assert edges["time"].triu().nonzero().tolist() == [[0, 1], [1, 2]]


def test_a_processor_without_its_models_selector_refuses_to_select(checkpoints):
    with pytest.raises(UserInputError, match=r"SimilarSelector.*model\.processor"):
        HHRRSProcessor.from_pretrained(checkpoints["SimilarHistoryModel"])("amp")


def test_a_selector_sees_neither_the_summary_nor_the_rating(similar_history_model):
    processor, seen_labels = similar_history_model.processor, set()
    processor.selector.select = lambda review, *_: seen_labels.update([review["summary"], review["rating"]]) or [0]
    processor({"text": "amp", "summary": "good", "rating": 5, "customer_history": ["case"]})
    assert seen_labels == {None}


@pytest.mark.parametrize("indices", [[-1], [20], range(17)])
def test_a_selection_out_of_range_is_refused_by_name(similar_history_model, indices):
    similar_history_model.processor.selector.select = lambda *_: indices
    with pytest.raises(ValueError, match=r"SimilarSelector\.select must return at most 16 indices from 0 to 19"):
        similar_history_model.processor({"text": "amp", "customer_history": list(map(str, range(20)))})


def test_a_gat_replaces_the_rgcn_and_reads_only_its_own_graph(checkpoints):
    model = load_with_own_class(checkpoints["GATModel"])
    assert not any(".relations." in name for name in model.state_dict())
    model.processor.history = generate_reviews(60)
    reviews = generate_unlabelled_reviews(5)
    expected = torch.cat([compute_logits(model, [review]) for review in reviews])
    torch.testing.assert_close(compute_logits(model, reviews), expected, atol=1e-4, rtol=1e-4)


def create_subclass(layer_class):
    def create_history_reader(self):
        return ReviewGraphs(self.config, self.get_edge_types(), layer_class)

    return type("LayerModel", (HHRRSForConditionalGeneration,), {"create_history_reader": create_history_reader})


def test_another_librarys_layer_is_initialised_once_and_runs_with_static_shapes(bart, tmp_path, monkeypatch):
    model_class = create_subclass(lambda size, num_relations: RGCNConv(size, size, num_relations))
    torch.use_deterministic_algorithms(True)  # turns uninitialised memory into NaN
    try:
        model = create_model(bart, model_class=model_class).eval()
    finally:
        torch.use_deterministic_algorithms(False)
    model.save_pretrained(tmp_path)
    assert_same_weights(model_class.from_pretrained(tmp_path), model)
    model.processor.history = generate_reviews(60)
    inputs = model.processor(generate_reviews(4))
    expected = model(**inputs).rating_logits
    monkeypatch.setattr("modeling_hhrrs.history_graph.can_read_values", lambda tensor: False)
    torch.testing.assert_close(model(**inputs).rating_logits, expected)


class ConstantHead(RatingHead):
    def __init__(self, width=5):
        super().__init__()
        self.linear = torch.nn.Linear(1, width)
        torch.nn.init.zeros_(self.linear.weight)
        self.linear.bias.data.fill_(1)
        self.scale = torch.nn.Parameter(torch.tensor(2.0))
        self.register_buffer("levels", torch.arange(width))
        self.register_buffer("temperature", torch.tensor(4.0), persistent=False)
        self.offset = torch.tensor(0.5)

    def forward(self, encoded, summary):
        return self.linear(encoded.sentiment[:, :1]) * self.scale * self.levels / self.temperature + self.offset


class ConstantModel(HHRRSForConditionalGeneration):
    def __init__(self, config):
        super().__init__(config)
        self.mixture = torch.nn.Parameter(torch.tensor([1.0, 0.5]))

    def create_rating_head(self):
        return ConstantHead()


def test_tensors_that_the_checkpoint_lacks_have_their_constructors_values(bart, tmp_path):
    model = create_model(bart, model_class=ConstantModel)
    model.mixture.data[0] = 3
    model.save_pretrained(tmp_path)
    for candidate in model, ConstantModel.from_pretrained(tmp_path):
        assert candidate(**model.processor("amp")).rating_logits.tolist() == [[0.5, 1, 1.5, 2, 2.5]]
        assert candidate.mixture.tolist() == [3, 0.5]


def test_a_subclass_with_a_new_head_is_told_to_start_from_a_bart(trained):
    with pytest.raises(UserInputError, match=r"of ConstantModel.*starts from a BART"):
        ConstantModel.from_pretrained(trained)


def test_a_head_whose_logits_would_be_broadcast_is_refused_by_name(bart):
    model = create_model(bart)
    model.get_encoder().sentiment.classifier = ConstantHead(width=1)
    with pytest.raises(ValueError, match=r"logits of ConstantHead must have the shape \(1, 5\), got \(1, 1\)"):
        model(**model.processor("amp"))


@pytest.mark.parametrize(
    ("create_result", "message"),
    [
        (lambda count: [0.5] * count, r"must return a Score\(value, confidence\) for each"),
        (lambda count: [Score(0, 1)] * (count + 1), r"must return a Score\(value, confidence\) for each"),
        (lambda count: [Score(torch.nan, 1)] * count, "must return a value and a confidence from 0 to 1, got nan"),
        (lambda count: [Score(0, 85)] * count, "must return a value and a confidence from 0 to 1, got 0 and 85"),
    ],
)
def test_a_wrong_result_of_a_scorer_is_refused_by_name(bart, create_result, message):
    model, scorer = create_model(bart), SummaryScorer()
    scorer.score = lambda review, candidates: create_result(len(candidates))
    model.get_scorer = lambda: scorer
    with pytest.raises((TypeError, ValueError), match=f"SummaryScorer.score {message}"):
        model.generate(**model.processor(["amp", "case"]), max_length=5)


def test_an_adapter_needs_a_base_checkpoint_that_has_the_subclasss_scorer(examples, trained, tmp_path):
    from extractive_model import ExtractiveModel

    with pytest.raises(UserInputError, match=r"get_scorer\. Save the model first"):
        add_lora(ExtractiveModel.from_pretrained(trained))
    ExtractiveModel.from_pretrained(trained).save_pretrained(tmp_path / "base")
    add_lora(ExtractiveModel.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
    assert type(AutoModel.from_pretrained(tmp_path / "adapter", trust_remote_code=True)).__name__ == "ExtractiveModel"


def test_a_studys_key_changes_with_the_code_of_a_subclass(checkpoints, tmp_path):
    directory = shutil.copytree(checkpoints["ExtractiveModel"], tmp_path / "model")
    flags, path = {"model_name_or_path": str(directory)}, directory / "extension_extractive_model.py"
    original_settings = resolve_settings(flags, is_reference=False)
    path.write_text(path.read_text().replace("0.1", "0.2"))
    assert resolve_settings(flags, is_reference=False) != original_settings


def test_a_custom_rating_head_gives_the_rating(checkpoints):
    model = load_with_own_class(checkpoints["MaxPoolingModel"])
    model.get_encoder().sentiment.classifier.classifier.bias.data[1] = 100
    assert HHRRSPipeline(model, device="cpu")("superb amp")[0]["rating"] == 2


def test_a_custom_scorer_chooses_the_summaries_of_a_trained_model(examples, trained):
    from extractive_model import ExtractiveModel

    summarize = HHRRSPipeline(ExtractiveModel.from_pretrained(trained), device="cpu", min_confidence=0)
    built_in = HHRRSPipeline(HHRRSForConditionalGeneration.from_pretrained(trained), device="cpu", min_confidence=0)
    custom_scores, built_in_scores = (
        [row["summary_score"] for row in pipeline(generate_reviews(12), num_return_sequences=2)]
        for pipeline in (summarize, built_in)
    )
    assert all(custom > score for custom, score in zip(custom_scores, built_in_scores, strict=True))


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
    expected = log["generation_loss"] + 0.2 * (log["rating_loss"] + log["summary_rating_loss"]) + log["copy_loss"]
    expected += 0.1 * log["negative_entropy_loss"]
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
