"""No operator mixes CPU tensors with an accelerator's, as far as a machine without one can show."""

from support.factories import ROOT, run_python

SCRIPT = """
import sys
import pytest, torch
from support.factories import create_randomized_model, generate_reviews
from support.mock_device import DEVICE, enable_mock_device
from modeling_hhrrs import history_graph
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.training.fitting import fit_to_reviews

history_graph.torch_scatter = None  # its compiled operators have no kernel for the mock device
models = [create_randomized_model(sys.argv[1], recipe) for recipe in (None, "paper", "dualview", "hssc", "memattr")]
fit_to_reviews(models[0], read_table(generate_reviews(60)))
batches = [model.processor(generate_reviews(3)) for model in models]
expected = [model.generate(**batch, max_length=6) for model, batch in zip(models, batches)]
with enable_mock_device():
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=DEVICE).gather(0, torch.tensor([0]))
    for model, batch, tokens in zip(models, batches, expected):
        model, batch = model.to(DEVICE), batch.to(DEVICE)
        assert model.generate(**batch, max_length=6).tolist() == tokens.tolist()
        model.train()(**batch).loss.backward()
print("passed")
"""


def test_generation_and_training_run_on_a_mock_device(bart):
    assert run_python("-c", SCRIPT, bart, PYTHONPATH=ROOT / "tests").strip() == "passed"
