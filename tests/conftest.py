import json
import os
import tempfile
from contextlib import ExitStack

from support.mock_hub import Hub, run_server

# The Hub's client reads its settings on import. With these alone, no test can reach the real Hub or the user's cache.
for name in list(os.environ):
    if name.startswith(("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_")):
        del os.environ[name]
_session = ExitStack()
_hub = Hub()
_hub.url = _session.enter_context(run_server(_hub.create_handler()))
os.environ.update(
    HF_ENDPOINT=_hub.url,
    HF_HOME=_session.enter_context(tempfile.TemporaryDirectory()),
    HF_TOKEN="mock-token",
    HF_HUB_OFFLINE="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
)

import pytest
import torch
from hypothesis import settings
from support.factories import generate_reviews, write_jsonl
from tokenizers import ByteLevelBPETokenizer
from transformers import BartConfig, BartForConditionalGeneration, BartTokenizer

from modeling_hhrrs.cli import main

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models only lose by threads


@pytest.fixture(scope="session")
def bart(tmp_path_factory):
    """A tiny random BART without dropout, and its tokenizer."""
    directory = tmp_path_factory.mktemp("bart")
    bpe = ByteLevelBPETokenizer()
    texts = [review[name] for review in generate_reviews(200) for name in ("text", "summary")]
    bpe.train_from_iterator(texts, 450, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"], show_progress=False)
    bpe.save_model(str(directory))
    tokenizer = BartTokenizer.from_pretrained(directory)
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = BartConfig(
        vocab_size=len(tokenizer),
        d_model=32,
        max_position_embeddings=128,
        dropout=0.0,
        init_std=0.1,
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
    )
    BartForConditionalGeneration(config).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "reviews.jsonl", generate_reviews(120))


@pytest.fixture(scope="session")
def trained(bart, data, tmp_path_factory):
    """The output directory of a short run of `hhrrs train`."""
    directory = tmp_path_factory.mktemp("runs") / "trained"
    flags = ["--num_train_epochs", "6", "--learning_rate", "5e-3", "--bf16", "false", "--validation_size", "0.1"]
    flags += ["--customer_embedding", "true"]  # so that the tests of private files have customer ids to look for
    assert main(["train", str(data), "--output_dir", str(directory), "--model_name_or_path", bart, *flags]) == 0
    return directory


@pytest.fixture
def cli(capfd):
    """Runs `hhrrs` in this process."""

    class Result:
        def __init__(self, *argv, fails=False):
            capfd.readouterr()
            try:
                status = main([str(word) for word in argv])
            except SystemExit as exit:
                status = exit.code
            self.out, self.err = capfd.readouterr()
            assert bool(status) == fails, self.err

        @property
        def json(self):
            return json.loads(self.out)

        @property
        def rows(self):
            return [json.loads(line) for line in self.out.splitlines()]

    return Result


@pytest.fixture
def hub():
    _hub.reset()
    yield _hub
    _hub.is_responsive.set()


def pytest_unconfigure():
    _session.close()
