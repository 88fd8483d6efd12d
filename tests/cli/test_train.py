import gzip
import json

import pytest
import torch
from support.factories import ROOT, generate_reviews, run_python, write_jsonl
from support.mock_hub import serve_directory

from modeling_hhrrs import HHRRSForConditionalGeneration, load_reviews
from modeling_hhrrs.cli.train import parse_job
from modeling_hhrrs.training.recipes import list_recipes


@pytest.fixture
def train(cli, bart, tmp_path):
    def run_train(data, *flags, **kwargs):
        defaults = ["--output_dir", tmp_path / "run", "--model_name_or_path", bart, "--max_steps", 1]
        return cli("train", *[data] * bool(data), *defaults, "--max_eval_samples", 2, *flags, **kwargs)

    return run_train


def test_the_model_stores_its_split_rule_for_evaluate(cli, train, data, tmp_path):
    rule = ["--split_seed", 5, "--test_size", 0.3]
    cli("prepare", data, "--output_dir", tmp_path / "prepared", *rule)
    train(tmp_path / "prepared")
    metrics = cli("evaluate", tmp_path / "run", data, "--max_length", 5, "--output", tmp_path / "out.jsonl").json
    assert metrics == cli("evaluate", tmp_path / "run", tmp_path / "prepared", "--max_length", 5).json
    scored_texts = load_reviews(tmp_path / "out.jsonl")["text"]
    assert scored_texts == load_reviews(data, "test", split_seed=5, test_size=0.3)["text"]
    assert (
        sum(group["rows"] for group in metrics["by_customer_history"].values()) == metrics["rows"] == len(scored_texts)
    )


def test_fine_tuning_adds_embeddings_and_keeps_the_trained_ones(train, trained, tmp_path):
    data = write_jsonl(tmp_path / "new.jsonl", generate_reviews(60, seed=1))
    train(data, "--model_name_or_path", trained, "--warmup_steps", 0)
    old, new = (HHRRSForConditionalGeneration.from_pretrained(path) for path in (trained, tmp_path / "run"))
    assert new.config.num_products == 16 and new.config.data_split == old.config.data_split
    old_embeddings, new_embeddings = (dict(model.get_id_tables())["product"].weight for model in (old, new))
    assert torch.equal(new_embeddings[1:9], old_embeddings[1:])


def test_fine_tuning_refuses_another_rating_scale(train, trained, tmp_path):
    reviews = [review | {"rating": 2 * review["rating"]} for review in generate_reviews(60)]
    result = train(write_jsonl(tmp_path / "a.jsonl", reviews), "--model_name_or_path", trained, fails=True)
    assert "scale 1-10, but the model is on 1-5" in result.err


def test_fine_tuning_refuses_another_architecture(train, trained, data):
    result = train(data, "--model_name_or_path", trained, "--rgcn_layers", 1, fails=True)
    assert "rgcn_layers cannot change" in result.err


@pytest.mark.parametrize(
    ("max_rating", "flags", "scale"), [(3, [], 5), (10, [], 10), (20, ["--rating_scale", "1-20"], 20)]
)
def test_the_rating_scale_is_5_or_10_by_default(train, tmp_path, max_rating, flags, scale):
    reviews = [review | {"rating": 1 + index % max_rating} for index, review in enumerate(generate_reviews(40))]
    train(write_jsonl(tmp_path / "a.jsonl", reviews), *flags)
    assert json.loads((tmp_path / "run/config.json").read_text())["rating_scale"] == scale


def test_fine_tuning_a_model_split_by_time_trains_on_newer_reviews(train, data, tmp_path):
    train(data, "--split_by", "time", "--output_dir", tmp_path / "first")
    newer = [review | {"time": review["time"].replace("2020", "2024")} for review in generate_reviews(100, seed=1)]
    result = train(write_jsonl(tmp_path / "newer.jsonl", newer), "--model_name_or_path", tmp_path / "first")
    assert "Kept: train 8" in result.err


def test_data_without_ratings_give_a_model_that_predicts_none(cli, train, tmp_path):
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"text": r["text"], "summary": r["summary"]} for r in generate_reviews(30)]
    )
    train(data)
    assert cli("summarize", tmp_path / "run", data, "--max_length", 4).rows[0]["predicted_rating"] is None
    assert "macro_f1" not in cli("evaluate", tmp_path / "run", data, "--max_length", 4).json


def test_the_command_line_overrides_a_recipe(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("base: paper\nlearning_rate: 3e-5\nsave_strategy: no\nseed: 1\n")
    job = parse_job(["a.csv", "--output_dir", str(tmp_path), "--recipe", str(recipe), "--seed", "2"])
    arguments = job.training_arguments
    assert (arguments.learning_rate, arguments.save_strategy, arguments.seed) == (3e-5, "no", 2)
    assert job.model_settings["history_gradients"] is True


def test_no_recipe_of_the_paper_freezes_the_encoder(tmp_path):
    for name in list_recipes():
        job = parse_job(["a.csv", "--output_dir", str(tmp_path), "--recipe", name])
        assert job.training_arguments.frozen_encoder_share == 0


@pytest.mark.parametrize(
    ("recipe", "split_size"), [("toys", 8000), ("sports", 9000), ("home", 10000), ("movies", 20000)]
)
def test_a_domain_recipe_downloads_filters_and_splits(train, tmp_path, recipe, split_size):
    job = parse_job(["--recipe", recipe, "--output_dir", str(tmp_path)])
    assert job.split_settings["validation_size"] == job.split_settings["test_size"] == split_size
    assert job.data.startswith("https://snap.stanford.edu/")
    names = {"customer_id": "reviewerID", "product_id": "asin", "text": "reviewText", "rating": "overall"}
    rows = [review | {"text": review["text"] + " amp" * 15, "summary": "a good amp"} for review in generate_reviews(30)]
    dump = [{names.get(key, key): value for key, value in row.items()} for row in [*rows, {"text": "short"}]]
    name = job.data.rpartition("/")[2]
    (tmp_path / name).write_bytes(gzip.compress(write_jsonl(tmp_path / "x", dump).read_bytes()))
    with serve_directory(tmp_path) as url:
        (tmp_path / "local.yaml").write_text(f"base: {recipe}\ndata: {url}/{name}\nvalidation_size: 4\ntest_size: 4")
        result = train(None, "--recipe", tmp_path / "local.yaml")
    assert "train 22, validation 4, test 4. Left out: length_filter 1" in result.err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["missing.csv"], "missing.csv"),
        (["untitled.csv"], "no summary column, but 'Top' may hold"),
        (["DATA", "--recipe", "papr"], "'papr'"),
        (["DATA", "--recipe", "typo.yaml"], "learning_rat"),
        (["DATA", "--epochs", 1], "unrecognized arguments"),
        (["DATA", "--test_size", 500], "120 reviews"),
    ],
)
def test_bad_input_gives_one_line_and_no_output(train, data, tmp_path, monkeypatch, arguments, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.yaml").write_text("learning_rat: 1")
    (tmp_path / "untitled.csv").write_text("text,Top\na,b\n")
    result = train(*(data if argument == "DATA" else argument for argument in arguments), fails=True)
    assert expected in result.err and len(result.err.strip().splitlines()) == 1 and not result.out


def test_train_hf_is_hhrrs_train(bart, data, tmp_path):
    flags = ["--output_dir", tmp_path, "--model_name_or_path", bart, "--max_steps", 1, "--max_eval_samples", 0]
    assert json.loads(run_python(ROOT / "train_hf.py", data, *flags))["train_loss"] > 0
