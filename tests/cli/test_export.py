import json
import re
import shutil

import ctranslate2
import pytest
import torch
from support.checkpoints import add_lora, load_model
from support.factories import ROOT, create_model, generate_reviews, run_without_project
from transformers import AutoTokenizer, BartConfig

from modeling_hhrrs import HHRRSForConditionalGeneration
from modeling_hhrrs.cli import main

MAX_REVIEW_LENGTH = 24
TEXTS = [*(review["text"] for review in generate_reviews(6, seed=1)), "good amp " * 40, "poor <mask> <pad> strap"]
STOCK_SCRIPT = """
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

directory, *texts = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
model = AutoModelForSeq2SeqLM.from_pretrained(directory, trust_remote_code=False)
assert type(model).__name__ == "BartForConditionalGeneration"
inputs = tokenizer(texts, truncation=True, padding=True, return_tensors="pt")
tokens = model.generate(**inputs)
logits = model(**inputs, decoder_input_ids=tokens).logits
torch.save({"input_ids": inputs["input_ids"], "tokens": tokens, "logits": logits}, "outputs.pt")
"""


class CustomModel(HHRRSForConditionalGeneration):
    pass


@pytest.fixture(scope="module")
def source(bart, data, tmp_path_factory):
    """A trained model that reads no history, and has a rating head, the scorer and private files."""
    directory = tmp_path_factory.mktemp("export") / "source"
    flags = f"--recipe bart-senti --consensus --copy_head --max_review_length {MAX_REVIEW_LENGTH}"
    flags += " --num_train_epochs 12 --learning_rate 5e-3 --bf16 false --save_strategy no"
    assert main(["train", str(data), "--output_dir", str(directory), "--model_name_or_path", bart, *flags.split()]) == 0
    return directory


@pytest.fixture(scope="module")
def exported(source):
    assert main(["export", str(source), str(source.with_name("exported"))]) == 0
    return source.with_name("exported")


def test_stock_transformers_gives_the_same_tokens_logits_and_summaries(source, exported, tmp_path):
    run_without_project(STOCK_SCRIPT, tmp_path, exported, *TEXTS)
    outputs = torch.load(tmp_path / "outputs.pt")
    model = load_model(source)
    batch = model.processor(TEXTS)
    assert outputs["input_ids"].shape[1] == MAX_REVIEW_LENGTH
    assert torch.equal(outputs["input_ids"], batch["input_ids"])
    torch.testing.assert_close(outputs["logits"], model(**batch, decoder_input_ids=outputs["tokens"]).logits)
    expected_summaries = model.processor.decode_summaries(model.generate(**batch, consensus=False))
    assert model.processor.decode_summaries(outputs["tokens"]) == expected_summaries


def test_the_export_has_no_code_private_file_or_hhrrs_field(source, exported):
    assert list(source.glob("_*.npy"))
    assert {path.name for path in exported.iterdir()} == {
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json"),
    }
    for path in exported.glob("*config.json"):
        assert not re.search(f"hhrrs|auto_map|{re.escape(str(source))}", path.read_text(), re.I), path.name
    config = json.loads((exported / "config.json").read_text())
    assert config.keys() - BartConfig().to_dict().keys() <= {"normalize_before", "tokenizer_class"}


def test_ctranslate2_gives_the_same_token_probabilities(source, exported, tmp_path):
    converted = ctranslate2.converters.TransformersConverter(str(exported)).convert(str(tmp_path / "converted"))
    translator, tokenizer = ctranslate2.Translator(converted), AutoTokenizer.from_pretrained(exported)
    model = load_model(source)
    for text in TEXTS:
        batch = model.processor({"text": text, "summary": "good amp"})
        source_tokens = tokenizer.convert_ids_to_tokens(tokenizer.encode(text, truncation=True))
        target_tokens = tokenizer.convert_ids_to_tokens(batch["labels"][0, :-1].tolist())  # it adds the end token
        (result,) = translator.score_batch([source_tokens], [target_tokens])
        expected = model(**batch).logits[0].log_softmax(-1).gather(1, batch["labels"].T)[:, 0]
        assert result.log_probs == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_documented_examples_print_the_summary_of_the_model(source, exported, tmp_path, monkeypatch, capfd):
    shutil.copytree(exported, tmp_path / "exported")
    monkeypatch.chdir(tmp_path)
    capfd.readouterr()
    for example in re.findall(r"```py\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S):
        exec(example, {})
    model = load_model(source)
    tokens = model.generate(**model.processor("The room was quiet, and the staff were kind."), consensus=False)
    assert capfd.readouterr().out.splitlines() == 2 * model.processor.decode_summaries(tokens)


@pytest.mark.parametrize(
    ("recipe", "settings", "expected_parts"),
    [
        ("bart", {}, ["text cleaning"]),
        ("bart", {"consensus": True}, ["the scorer, its quotes and its confidence", "text cleaning"]),
        ("bart-senti", {}, ["the rating head", "text cleaning"]),
        ("dualview", {}, ["the rating head", "text cleaning"]),
        ("hssc", {}, ["the rating head", "text cleaning"]),
    ],
)
def test_the_command_lists_what_it_leaves_out(cli, bart, tmp_path, recipe, settings, expected_parts):
    create_model(bart, recipe, **settings).save_pretrained(tmp_path / "model")
    (tmp_path / "empty").mkdir()
    messages = cli("export", tmp_path / "model", tmp_path / "empty").err
    assert re.findall(r"^- (.*?):", messages, re.M) == expected_parts


def assert_refused(cli, directory, expected_message):
    output_directory = directory.with_name("output")
    assert expected_message in cli("export", directory, output_directory, fails=True).err
    assert not list(output_directory.glob("*"))


@pytest.mark.parametrize("setting", ["customer_graph", "product_graph", "sentiment_gate", "rating_prompt"])
def test_a_setting_that_changes_the_logits_is_refused_by_name(cli, bart, tmp_path, setting):
    create_model(bart, "bart-senti", **{setting: True}).save_pretrained(tmp_path / "model")
    assert_refused(cli, tmp_path / "model", f"has {setting}=True, so")


def test_a_processor_that_appends_summaries_is_refused(cli, bart, tmp_path):
    model = create_model(bart, "bart")
    model.processor.customer_summaries = 2
    model.save_pretrained(tmp_path / "model")
    assert_refused(cli, tmp_path / "model", "customer_summaries=2")


def test_a_model_without_summaries_is_refused(cli, bart, tmp_path):
    model = create_model(bart, "bart-senti")
    model.config.is_rating_only = True
    model.save_pretrained(tmp_path / "model")
    assert_refused(cli, tmp_path / "model", "without summaries")


def test_a_subclass_is_refused_by_name(cli, bart, tmp_path):
    create_model(bart, "bart", model_class=CustomModel).save_pretrained(tmp_path / "model")
    assert_refused(cli, tmp_path / "model", "subclass CustomModel, whose code")


def test_an_adapter_is_exported_only_after_merging(cli, source, tmp_path):
    model = add_lora(load_model(source))
    model.save_pretrained(tmp_path / "adapter")
    assert_refused(cli, tmp_path / "adapter", "merge_and_unload")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    cli("export", tmp_path / "merged", tmp_path / "output")
    assert (tmp_path / "output/model.safetensors").is_file()


def test_a_tokenizer_that_truncates_differently_is_refused(cli, source, tmp_path):
    model = load_model(source)
    model.processor.tokenizer.truncation_side = model.processor.tokenizer.init_kwargs["truncation_side"] = "left"
    model.save_pretrained(tmp_path / "model")
    assert_refused(cli, tmp_path / "model", "truncates it elsewhere")


@pytest.mark.parametrize("output", ["occupied", "occupied/notes.txt"])
def test_nothing_is_overwritten(cli, source, tmp_path, output):
    notes = tmp_path / "occupied/notes.txt"
    notes.parent.mkdir()
    notes.write_text("original")
    assert "not an empty directory" in cli("export", source, tmp_path / output, fails=True).err
    assert list(notes.parent.iterdir()) == [notes] and notes.read_text() == "original"
