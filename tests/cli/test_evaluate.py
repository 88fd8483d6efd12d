import pytest
from support.factories import generate_reviews, write_jsonl
from support.mock_pipeline import install_mock_pipeline


@pytest.fixture
def mock_pipeline(monkeypatch):
    install_mock_pipeline(monkeypatch)


def test_the_metrics_agree_with_the_model_card(cli, trained, data):
    metrics = cli("evaluate", trained, data, "--split", "validation").json
    card = (trained / "README.md").read_text()
    assert f"| ROUGE-1 | {round(metrics['rouge1'], 2)} |" in card
    assert f"| Macro F1, balanced ratings | {round(metrics['macro_f1_balanced'], 2)} |" in card


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_the_output_file_scores_as_the_model_does(cli, trained, data, mock_pipeline, tmp_path, suffix):
    cli("prepare", data, "--output_dir", tmp_path / "data")
    output = tmp_path / f"predictions{suffix}"
    expected = cli("evaluate", trained, tmp_path / "data", "--output", output).json
    del expected["coverage"]
    assert "by_confidence" in expected
    assert cli("evaluate", output, tmp_path / "data").json == expected


def test_ratings_are_not_used_by_default(cli, trained, data, mock_pipeline):
    result = cli("evaluate", trained, data)
    assert result.json["rating_used"] is False and "warning" not in result.json and "protocol" not in result.err


def test_scores_that_used_ratings_carry_a_warning(cli, trained, data, mock_pipeline, tmp_path):
    output = tmp_path / "predictions.csv"
    for result in cli("evaluate", trained, data, "--use_rating", "--output", output), cli("evaluate", output, data):
        assert result.json["rating_used"] is True
        assert "do not follow the paper's protocol" in result.json["warning"]
        assert result.json["warning"] in result.err


@pytest.mark.parametrize("flags", [["--history", "a.jsonl"], ["--num_beams", 2], ["--use_rating", "false"]])
def test_a_model_option_is_refused_for_a_file(cli, data, flags):
    assert f"{flags[0]} applies to a model" in cli("evaluate", data, data, *flags, fails=True).err


def test_data_on_another_rating_scale_are_refused(cli, trained, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "rating": 9}])
    assert "scale 1-10" in cli("evaluate", trained, data, fails=True).err


@pytest.mark.parametrize(("split", "is_judged"), [("test", True), ("train", False)])
def test_the_sentiment_judge_is_fitted_on_held_out_reviews_only(cli, tmp_path, split, is_judged):
    reviews = generate_reviews(200)
    cli("prepare", write_jsonl(tmp_path / "a.jsonl", reviews), "--output_dir", tmp_path / "data", "--test_size", 0.5)
    predictions = write_jsonl(tmp_path / "b.jsonl", [review | {"predicted_summary": "superb"} for review in reviews])
    metrics = cli("evaluate", predictions, tmp_path / "data", "--split", split).json
    assert (metrics["positive_on_low_ratings"] is not None) == is_judged
