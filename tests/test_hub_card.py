"""The content of the model card, and when it is replaced."""

import re

import pytest
from huggingface_hub import ModelCard, ModelCardData
from support.checkpoints import add_lora, load_model, push_with_stock_trainer
from support.factories import ROOT, create_model, create_trainer, generate_reviews
from support.mock_hub import Repo


def test_card_has_valid_results_and_an_example_that_runs(cli, hub, trained, capfd):
    cli("push", trained, "me/model")
    card = ModelCard(hub.repos["me/model"].files["README.md"].decode())
    results = {result.metric_name: result.metric_value for result in card.data.eval_results}
    assert results["ROUGE-1"] > 0 and f"| ROUGE-1 | {results['ROUGE-1']} |" in card.text
    for expected_text in (
        "2301.11682",
        "independent implementation",
        "memorise",
        "learning_rate: 0.005",
        "| Customers | 10 |",
    ):
        assert expected_text in card.text
    assert str(trained.parent) not in card.content and card.data.base_model is None
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1], {})
    assert "'summary':" in capfd.readouterr().out


def test_edited_card_is_replaced_neither_on_disk_nor_on_the_hub(hub, bart, tmp_path):
    trainer = create_trainer(create_model(bart), tmp_path, max_steps=1, hub_model_id="me/model")
    trainer.push_to_hub()
    trainer.evaluate(generate_reviews(2))
    trainer.push_to_hub()
    files = hub.repos["me/model"].files
    assert b"model-index" in files["README.md"], "a card that nobody edited is kept up to date"

    edited = (tmp_path / "README.md").read_text().replace("## Limits", "## Our limits")
    (tmp_path / "README.md").write_text(edited)
    trainer.push_to_hub()
    assert (tmp_path / "README.md").read_text() == files["README.md"].decode() == edited
    files["README.md"] = b"Edited on the Hub."
    trainer.push_to_hub()
    assert files["README.md"] == b"Edited on the Hub."


@pytest.mark.parametrize("writer", ["hub", "template", "peft", "stock-trainer"])
def test_boilerplate_card_is_replaced_and_its_licence_is_kept(hub, trained, tmp_path, writer):
    if writer == "peft":
        add_lora(load_model(trained)).push_to_hub("me/model")
    elif writer == "stock-trainer":
        push_with_stock_trainer(load_model(trained), tmp_path)
    files = hub.repos.setdefault("me/model", Repo()).files
    card = ModelCard(files.get("README.md", b"---\n{}\n---\n").decode())
    if writer == "template":
        card = ModelCard.from_template(ModelCardData())
    card.data["license"] = "mit"
    model = load_model(trained)

    files["README.md"] = edited = f"{card}\nTrained on our shop's reviews.".encode()
    model.push_to_hub("me/model", private=False)
    assert files["README.md"] == edited

    files["README.md"] = str(card).encode()
    for _ in range(2):
        model.push_to_hub("me/model", private=False)
        card = ModelCard(files["README.md"].decode())
        assert card.data["license"] == "mit" and "ROUGE-1" in card.text


def test_pushed_card_does_not_name_the_summarization_pipeline(hub, trained):
    hub.repos["me/model"] = Repo(private=True, files={"README.md": b"---\npipeline_tag: summarization\n---\n"})
    load_model(trained).push_to_hub("me/model")
    card = ModelCard(hub.repos["me/model"].files["README.md"].decode())
    assert card.data.eval_results
    assert "pipeline_tag" not in card.content


def render_template(**variables):
    template_path = ROOT / "model_cards" / "template.md"
    return ModelCard.from_template(ModelCardData(), template_path=str(template_path), **variables).text


def test_template_has_a_row_for_each_confidence_threshold():
    rows = [
        {"min_confidence": 0, "coverage": 1, "rouge1": 15.812},
        {"min_confidence": 0.3, "coverage": 0.25, "rouge1": 31},
    ]
    assert "|---|\n| 0.00 | 100 | 15.81 |\n| 0.30 | 25 | 31.00 |\n\n" in render_template(confidence_coverage=rows)


@pytest.mark.parametrize("variables", [{}, {"confidence_coverage": None}])
def test_template_omits_the_coverage_section_without_a_fitted_confidence(variables):
    assert "coverage" not in render_template(**variables)
