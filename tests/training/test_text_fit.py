"""The length limits and the card's language, which `hhrrs train` takes from its data."""

import shutil

import pytest
from huggingface_hub import ModelCard
from support.checkpoints import load_model
from support.factories import generate_reviews, write_jsonl

JAPANESE_TITLE = "軽くて持ち運びやすく音も静かです"
JAPANESE_REVIEWS = [{"text": f"毎日使っています{index}", "summary": JAPANESE_TITLE, "rating": 5} for index in range(5)]
FITTING_REVIEWS = [
    review | {"text": " amp cable strap tuner" * 3 + f" {index}"} for index, review in enumerate(generate_reviews(5))
]


@pytest.fixture
def train(cli, bart, tmp_path):
    backbone = shutil.copytree(bart, tmp_path / "backbone")
    (backbone / "README.md").write_text("---\nlanguage: en\n---\nA backbone.\n")

    def run_train(reviews, *flags, name="run"):
        data = write_jsonl(tmp_path / "data.jsonl", reviews)
        defaults = ["--model_name_or_path", backbone, "--max_steps", 1, "--validation_size", 0, "--test_size", 0]
        result = cli("train", data, "--output_dir", tmp_path / name, *defaults, *flags)
        return result.err, ModelCard.load(tmp_path / name / "README.md").data.language

    return run_train


def test_no_title_is_truncated_and_the_badly_fitting_tokenizer_is_named_once(train, tmp_path):
    log, language = train(JAPANESE_REVIEWS)
    assert log.count("pretrained on their language") == 1 and language is None
    model = load_model(tmp_path / "run")
    longer_title = JAPANESE_TITLE + "ね"
    labels = model.processor([*JAPANESE_REVIEWS, {"text": "毎日", "summary": longer_title}])["labels"]
    assert model.processor.decode_summaries(labels.clamp(min=1)) == [JAPANESE_TITLE] * 5 + [longer_title]
    assert model.generation_config.max_length > labels.shape[1]


def test_an_explicit_limit_stays(train, tmp_path):
    train(JAPANESE_REVIEWS, "--max_summary_length", 32)
    assert load_model(tmp_path / "run").processor.max_summary_length == 32


def test_the_card_has_the_backbones_language_where_its_tokenizer_fits(train):
    log, language = train(FITTING_REVIEWS)
    assert "pretrained on their language" not in log and language == ["en"]


def test_an_explicit_language_is_kept_by_fine_tuning_and_replaces_that_on_the_hub(train, cli, hub, tmp_path):
    train(FITTING_REVIEWS, name="english")
    train(JAPANESE_REVIEWS, "--language", "ja")
    assert train(JAPANESE_REVIEWS, "--model_name_or_path", tmp_path / "run", name="tuned")[1] == ["ja"]
    for name in "english", "tuned":
        cli("push", tmp_path / name, "me/model")
    assert ModelCard(hub.repos["me/model"].files["README.md"].decode()).data.language == ["ja"]


def test_an_invalid_language_is_refused(cli, data, tmp_path):
    assert "ISO 639" in cli("train", data, "--output_dir", tmp_path, "--language", "Português", fails=True).err
