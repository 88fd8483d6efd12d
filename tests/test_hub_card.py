"""The content of the model card, and when it is replaced."""

import re
import shutil

from huggingface_hub import ModelCard
from support.checkpoints import load_model, push_with_stock_trainer
from support.factories import create_model, create_trainer, generate_reviews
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


def test_card_with_only_metadata_is_replaced_and_its_licence_is_kept(hub, trained):
    files = hub.repos.setdefault("me/model", Repo()).files
    card = ModelCard("---\nlicense: mit\n---\n")
    model = load_model(trained)

    files["README.md"] = edited = f"{card}\nTrained on our shop's reviews.".encode()
    model.push_to_hub("me/model", private=False)
    assert files["README.md"] == edited

    files["README.md"] = str(card).encode()
    for _ in range(2):
        model.push_to_hub("me/model", private=False)
        card = ModelCard(files["README.md"].decode())
        assert card.data["license"] == "mit" and "ROUGE-1" in card.text


def test_card_of_another_library_is_kept_with_a_warning(hub, trained, tmp_path, caplog):
    push_with_stock_trainer(load_model(trained), tmp_path)
    expected = hub.repos["me/model"].files["README.md"]
    load_model(trained).push_to_hub("me/model", private=False)
    assert hub.repos["me/model"].files["README.md"] == expected
    assert "README.md of me/model has been edited" in caplog.text


def test_edited_card_is_pushed_only_with_the_weights_that_it_describes(cli, hub, trained, tmp_path):
    directory = shutil.copytree(trained, tmp_path / "model", ignore=shutil.ignore_patterns("checkpoint-*"))
    edited = (directory / "README.md").read_text().replace("library_name:", "license: mit\nlibrary_name:")
    (directory / "README.md").write_text(edited)
    cli("push", directory, "me/command")
    model = load_model(directory)
    model.push_to_hub("me/same")
    model.lm_head.weight.data += 1
    model.push_to_hub("me/other")
    cards = {name: hub.repos[f"me/{name}"].files["README.md"].decode() for name in ("command", "same", "other")}
    assert cards["command"] == cards["same"] == edited
    assert "license: mit" in cards["other"] and "ROUGE" not in cards["other"]


def test_pushed_card_does_not_name_the_summarization_pipeline(hub, trained):
    hub.repos["me/model"] = Repo(private=True, files={"README.md": b"---\npipeline_tag: summarization\n---\n"})
    load_model(trained).push_to_hub("me/model")
    card = ModelCard(hub.repos["me/model"].files["README.md"].decode())
    assert card.data.eval_results
    assert "pipeline_tag" not in card.content
