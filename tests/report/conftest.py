import pytest
from support.checkpoints import load_model
from support.mock_encoders import MockEncoders
from transformers import AutoTokenizer, BertConfig, BertModel

from modeling_hhrrs.report import runner
from modeling_hhrrs.serving import reports


@pytest.fixture(scope="session")
def model(trained):
    return load_model(trained)


@pytest.fixture
def mock_encoders(monkeypatch):
    for module in runner, reports:
        monkeypatch.setattr(module, "TextEncoders", MockEncoders)


@pytest.fixture(scope="session")
def sentence_encoder(bart, tmp_path_factory):
    """A tiny random BERT."""
    directory, tokenizer = tmp_path_factory.mktemp("sentence-encoder"), AutoTokenizer.from_pretrained(bart)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)
