"""A checkpoint is self-contained: it works with only torch and transformers, and holds no private text."""

import json
from datetime import date
from importlib.util import find_spec

import torch
from support.checkpoints import REQUIRED_FILES, assert_no_private_text, remove_private_files
from support.factories import generate_reviews, run_python, run_without_project
from support.mock_hub import Repo

from modeling_hhrrs import HHRRSForConditionalGeneration, ReviewTable

USER_SCRIPT = """
import json, torch
sys.dont_write_bytecode = True
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoProcessor, pipeline
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments
repo, local, reviews = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
results = {}
for source in local, repo:
    processor = AutoProcessor.from_pretrained(source, trust_remote_code=True)
    inputs = processor(reviews, return_tensors="pt")
    for auto_class in AutoModel, AutoModelForSeq2SeqLM:
        model = auto_class.from_pretrained(source, trust_remote_code=True)
        assert type(model).__module__.startswith("transformers_modules")
        summaries = processor.batch_decode(model.generate(**inputs), skip_special_tokens=True)
        results.setdefault("model", []).append([summaries, model(**inputs).rating_logits.tolist()])
results["pipeline"] = pipeline(model=repo, trust_remote_code=True)(reviews)
sys.path.insert(0, local)  # as an Inference Endpoint does
from handler import EndpointHandler
results["handler"] = EndpointHandler(local)({"inputs": reviews})

model.add_ids(reviews + [{"customer_id": "new-customer"}] * 2)
args = Seq2SeqTrainingArguments("work", remove_unused_columns=False, max_steps=2, learning_rate=1e-2, use_cpu=True)
trainer = Seq2SeqTrainer(model, args, train_dataset=reviews, data_collator=processor)
trainer.train()
trainer.save_model("tuned")
results["tuned"] = model.eval()(**inputs).rating_logits.softmax(-1).tolist()
AutoModel.from_pretrained("tuned", trust_remote_code=True).push_to_hub("me/tuned")
results["reloaded"] = pipeline(model="me/tuned", trust_remote_code=True)(reviews)
print(json.dumps(results))
"""


def convert_to_json(value):
    return str(value) if isinstance(value, date) else dict(value)


def test_no_file_in_an_output_directory_holds_review_text_or_a_customer_id(trained):
    files = [path for path in trained.rglob("*") if path.is_file()]
    assert_no_private_text(path.read_bytes() for path in files)
    for directory in trained, *trained.glob("checkpoint-*"):
        assert {path.name for path in directory.iterdir()} >= REQUIRED_FILES


def test_checkpoint_loads_predicts_trains_and_pushes_without_the_project(cli, hub, trained, tmp_path):
    cli("push", trained, "me/model")
    table = ReviewTable(generate_reviews(120))
    model = HHRRSForConditionalGeneration.from_pretrained(trained)
    model.processor.history = table
    prepared = [model.processor.prepare(review) for review in generate_reviews(6)]
    reviews = json.loads(json.dumps(prepared, default=convert_to_json))
    inputs = model.processor(generate_reviews(6))
    summaries = model.processor.batch_decode(model.generate(**inputs), skip_special_tokens=True)
    expected = model(**inputs).rating_logits.detach()

    results = json.loads(
        run_without_project(USER_SCRIPT, tmp_path, "me/model", trained, json.dumps(reviews)).splitlines()[-1]
    )
    for generated_summaries, rating_logits in results["model"]:
        assert generated_summaries == summaries
        torch.testing.assert_close(torch.tensor(rating_logits), expected, atol=1e-5, rtol=0)
    rated_summaries = model.processor.decode_summaries(model.generate(**inputs, use_rating=True))
    assert [prediction["summary"] for prediction in results["pipeline"]] == rated_summaries
    assert results["handler"] == results["pipeline"]
    reloaded_scores = torch.tensor([prediction["rating_scores"] for prediction in results["reloaded"]])
    torch.testing.assert_close(reloaded_scores, torch.tensor(results["tuned"]), atol=1e-5, rtol=0)
    assert not torch.allclose(reloaded_scores, expected.softmax(-1), atol=1e-3)

    tuned = hub.repos["me/tuned"]
    assert tuned.private and tuned.files.keys() == hub.repos["me/model"].files.keys()
    assert b"model-index" not in tuned.files["README.md"], "the first model's results are not the second's"
    assert tuned.files["handler.py"] == hub.repos["me/model"].files["handler.py"]
    assert_no_private_text(hub.received)


def test_push_without_the_project_keeps_what_the_owner_wrote(cli, hub, trained, tmp_path):
    hub.repos["me/generated"] = Repo(private=True, files={"README.md": b"---\nlicense: mit\n---\n"})
    cli("push", trained, "me/generated")
    owner_files = {"README.md": b"Our card.", "handler.py": b"# our handler"}
    hub.repos["me/edited"] = Repo(private=True, files=dict(owner_files))
    script = """
from transformers import AutoModel
model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
model.lm_head.weight.data += 1
model.push_to_hub("me/generated")
model.push_to_hub("me/edited")
"""
    run_without_project(script, tmp_path, trained)
    card = hub.repos["me/generated"].files["README.md"]
    assert b"license: mit" in card and b"ROUGE" not in card
    assert owner_files.items() <= hub.repos["me/edited"].files.items()


def test_checkpoint_predicts_from_inside_its_directory_without_undocumented_names(trained, tmp_path):
    script = """
import importlib
from transformers import pipeline
sys.modules["transformers.modelcard"] = None
del importlib.import_module("huggingface_hub.repocard").REGEX_YAML_BLOCK
print(pipeline(model=".", trust_remote_code=True)("good amp")[0]["rating"])
"""
    assert run_without_project(script, remove_private_files(trained, tmp_path / "model")).strip().isdecimal()


def test_no_remote_code_file_shadows_an_installed_module(trained):
    assert [path.name for path in trained.glob("*.py") if find_spec(path.stem) and "hhrrs" not in path.stem] == []


def test_hub_routes_work_under_a_timeout_that_overflows(hub, trained, data):
    hub.repos["me/reviews"] = Repo(files={"reviews.jsonl": data.read_bytes()})
    script = """
import sys
from modeling_hhrrs import load_reviews
from modeling_hhrrs.cli import main
assert len(load_reviews("hf://datasets/me/reviews/reviews.jsonl")) == 120
assert [main(["push", sys.argv[1], "me/model"]) for _ in range(2)] == [0, 0]
"""
    run_python("-c", script, trained, HF_HUB_ETAG_TIMEOUT=1_500_000_000, HF_HUB_DOWNLOAD_TIMEOUT=1_500_000_000)
    assert "model.safetensors" in hub.repos["me/model"].files
