"""Loading, wrapping and rewriting the checkpoints under test."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from support.factories import PLANTED_CUSTOMER, PLANTED_SENTENCE, generate_reviews
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from modeling_hhrrs import HHRRSForConditionalGeneration
from modeling_hhrrs.reviews import compute_digest

CUSTOMER_DIGEST = compute_digest(PLANTED_CUSTOMER).to_bytes(8, "little", signed=True)
REQUIRED_FILES = {
    *("model.safetensors", "config.json", "processor_config.json", "tokenizer.json"),
    *("README.md", "handler.py", "requirements.txt"),
    *("modeling_hhrrs.py", "configuration_hhrrs.py", "processing_hhrrs.py", "pipeline_hhrrs.py"),
}
# The ids of seed 0 are those of the `trained` fixture; those of seed 1 are new to it.
REVIEWS = [
    review | {"time": None, "customer_history": generate_reviews(3), "product_history": generate_reviews(2, seed=2)}
    for review in generate_reviews(6) + generate_reviews(6, seed=1)
]


def load_model(source, **kwargs):
    return HHRRSForConditionalGeneration.from_pretrained(source, **kwargs)


def remove_private_files(model, destination):
    return shutil.copytree(model, destination, ignore=shutil.ignore_patterns("_*", "checkpoint-*"))


def add_lora(model):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q_proj"], modules_to_save=model.new_modules)
    return get_peft_model(model, config)


@torch.no_grad()
def compute_rating_logits(model):
    return model.cpu().eval()(**model.processor(REVIEWS)).rating_logits


def assert_same_predictions(first, second):
    torch.testing.assert_close(compute_rating_logits(first), compute_rating_logits(second), atol=1e-5, rtol=0)


def assert_no_private_text(blobs):
    for blob in blobs:
        assert PLANTED_SENTENCE.encode() not in blob
        assert PLANTED_CUSTOMER.encode() not in blob


def push_with_stock_trainer(model, directory, **arguments):
    arguments |= {"hub_model_id": "me/model", "remove_unused_columns": False, "max_steps": 1, "use_cpu": True}
    args = Seq2SeqTrainingArguments(str(directory), **arguments)
    trainer = Seq2SeqTrainer(model, args, train_dataset=REVIEWS, data_collator=model.processor)
    trainer.train()
    trainer.push_to_hub()


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def update_weights(path, update):
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    update(weights)
    save_file(weights, path, {"format": "pt"})


def rewrite_as_version_2(directory):
    """Moves the customer digests into the weights of a model or an adapter, where format version 2 stored them."""
    ids_path = directory / "_customer_ids.npy"

    def insert_digests(weights):
        (prefix,) = (name.removesuffix("digests") for name in weights if name.endswith("customer.digests"))
        digests, order = torch.from_numpy(np.load(ids_path)).sort()
        weights |= {f"{prefix}digests": digests, f"{prefix}rows": order + 1}

    if ids_path.exists():
        update_weights(next(directory.glob("*model.safetensors")), insert_digests)
        ids_path.unlink()
    if (directory / "config.json").exists():
        update_json(directory / "config.json", format_version=2)
    return directory
