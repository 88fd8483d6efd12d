import pytest
import torch
from support.checkpoints import load_model
from support.factories import create_model, create_trainer, create_training_arguments, generate_reviews
from transformers import AutoTokenizer, BartForConditionalGeneration

from modeling_hhrrs import HHRRSForConditionalGeneration, HHRRSProcessor, HHRRSTrainer, UserInputError


def test_frozen_weights_are_unchanged_and_new_modules_have_their_own_rate(bart, tmp_path):
    model, before = create_model(bart), create_model(bart).state_dict()
    create_trainer(model, tmp_path, max_steps=1, learning_rate=1e-5).train()
    updates = {
        name: (p - before[name]).abs().max() for name, p in model.cpu().named_parameters() if ".ids." not in name
    }
    assert updates["model.shared.weight"] == updates["model.encoder.layers.0.fc1.weight"] == 0
    assert updates["model.encoder.layers.1.fc1.weight"].item() == pytest.approx(1e-5, rel=0.05)
    assert updates["fusion.gate.output.weight"].item() == pytest.approx(1e-4, rel=0.05)


@pytest.mark.parametrize("arguments", [{}, {"dtype": "float16"}])
def test_a_backbone_stored_in_fp16_trains_in_fp32(bart, tmp_path, arguments):
    BartForConditionalGeneration.from_pretrained(bart).half().save_pretrained(tmp_path / "bart")
    model = load_model(tmp_path / "bart", **arguments)
    model.processor = HHRRSProcessor(AutoTokenizer.from_pretrained(bart))
    create_trainer(model, tmp_path / "run", generate_reviews(16), max_steps=2).train()
    assert all(parameter.dtype == torch.float32 and parameter.isfinite().all() for parameter in model.parameters())


def get_learning_rate(trainer, parameter):
    (group,) = (group for group in trainer.optimizer.param_groups if any(p is parameter for p in group["params"]))
    return group["lr"]


def test_the_biases_have_their_own_learning_rate(bart, tmp_path):
    model = create_model(bart)
    trainer = create_trainer(model, tmp_path, bias_learning_rate=0.3)
    trainer.create_optimizer()
    assert all(any(part in name for name, _ in model.named_parameters()) for part in ("phrases.", "from_counts."))
    for name, parameter in model.named_parameters():
        is_bias = "phrases." in name or "from_counts." in name
        assert (get_learning_rate(trainer, parameter) == 0.3) == is_bias


def test_a_learning_rate_pattern_that_matches_no_parameter_is_refused(bart, tmp_path):
    class WithMisspeltModule(HHRRSForConditionalGeneration):
        @property
        def new_modules(self):
            return [*super().new_modules, "fusoin"]

    trainer = create_trainer(create_model(bart, model_class=WithMisspeltModule), tmp_path)
    with pytest.raises(UserInputError, match="'fusoin' of new_module_learning_rate matches no parameter"):
        trainer.train()


@pytest.mark.parametrize("arguments", [{}, {"bias_learning_rate": 0.3}])
def test_an_explicit_rate_for_absent_modules_gives_a_warning(bart, tmp_path, caplog, arguments):
    create_trainer(create_model(bart, "paper"), tmp_path, **arguments).create_optimizer()
    assert ("bias_learning_rate" in caplog.text) == bool(arguments)


def test_a_given_optimizer_trains_the_embeddings_that_training_adds(bart, tmp_path):
    model = create_model(bart)
    optimizers = (torch.optim.AdamW(model.parameters(), lr=0.01), None)
    args = create_training_arguments(tmp_path, max_steps=3)
    HHRRSTrainer(model, args, train_dataset=generate_reviews(40), optimizers=optimizers).train()
    assert model.state_dict()["model.encoder.graphs.ids.product.weight"][1:].any()
