import inspect
import json
import random

import optuna
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support.factories import (
    WORDS,
    assert_same_weights,
    create_model,
    create_trainer,
    create_training_arguments,
    generate_reviews,
    get_logged_values,
)
from transformers import GenerationConfig, Seq2SeqTrainer, TrainerCallback, integrations

from modeling_hhrrs import HHRRSForConditionalGeneration, HHRRSTrainer, ReviewTable, UserInputError, initialize_model
from modeling_hhrrs.training.divergence import DivergenceError
from modeling_hhrrs.training.recipes import list_recipes
from modeling_hhrrs.training.saving import check_deepspeed_config

SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "logging_steps": 1}


@torch.no_grad()
def compute_logits(model, reviews):
    return model(**model.processor(reviews)).logits


def test_the_trainer_overrides_at_most_12_methods_and_one_private_one():
    assert HHRRSTrainer.__bases__ == (Seq2SeqTrainer,)
    names = {name for name in vars(HHRRSTrainer) if inspect.isroutine(getattr(Seq2SeqTrainer, name, None))}
    assert len(names) <= 12, names
    assert {name for name in names if name.startswith("_")} == {"__init__", "_get_dataloader"}


def test_training_leaves_the_callers_arguments_unchanged(bart, tmp_path):
    args = create_training_arguments(tmp_path, max_steps=1, metric_for_best_model="mae")
    expected = args.to_dict()
    trainer = HHRRSTrainer(create_model(bart), args, train_dataset=generate_reviews(8))
    trainer.args.learning_rate = 0.5
    trainer.train()
    args.derive_learning_rates()
    assert args.to_dict() == expected and args.derived_learning_rates["new_module_learning_rate"] == 1e-3


def test_push_to_hub_is_refused_where_the_base_class_would_upload(bart, tmp_path):
    trainer = create_trainer(create_model(bart), tmp_path)
    trainer.args.push_to_hub = True
    with pytest.raises(UserInputError, match="push_to_hub"):
        trainer.train()


@pytest.mark.parametrize(
    "recipe", [None, *(name for name, path in list_recipes().items() if path.parent.name != "domains")]
)
def test_every_new_parameter_has_a_gradient_by_the_third_step(bart, tmp_path, recipe):
    model, updated_names = create_model(bart, recipe), set()

    class RecordGradients(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            assert all(p.grad is not None for p in model.parameters() if p.requires_grad), "DDP needs every one"
            updated_names.update(name for name, p in model.named_parameters() if p.grad is not None and p.grad.any())

    create_trainer(model, tmp_path, callbacks=[RecordGradients()], max_steps=3).train()
    new_names = {name for name, _ in model.named_parameters() if any(part in name for part in model.new_modules)}
    assert new_names <= updated_names and bool(new_names) == (recipe != "bart")


def test_activation_checkpointing_changes_no_weight(bart, tmp_path):
    models = create_model(bart, "paper"), create_model(bart, "paper")
    for model, is_enabled in zip(models, (False, True), strict=True):
        create_trainer(model, tmp_path, max_steps=2, gradient_checkpointing=is_enabled, **SGD).train()
    assert models[1].get_decoder().layers[0].gradient_checkpointing
    assert_same_weights(*models, 1e-6)


def test_early_stopping_keeps_the_best_checkpoint(bart, tmp_path, monkeypatch):
    reports = []

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reports.extend(logs)

    monkeypatch.setitem(integrations.INTEGRATION_TO_CALLBACK, "tensorboard", Reporter)
    inverted_reviews = [review | {"rating": 6 - review["rating"], "summary": None} for review in generate_reviews(40)]
    trainer = create_trainer(
        create_model(bart),
        tmp_path,
        validation=inverted_reviews,
        learning_rate=1e-2,
        num_train_epochs=30,
        early_stopping_patience=1,
        save_total_limit=1,
        prediction_loss_only=True,
        report_to="tensorboard",
        logging_steps=1,
    )
    trainer.train()
    losses = get_logged_values(trainer, "eval_loss")
    assert len(losses) < 30 and trainer.evaluate()["eval_loss"] == pytest.approx(min(losses)) != losses[-1]
    assert {"contrastive_loss", "eval_loss"} <= set(reports)
    trainer.save_model()
    assert trainer.state.best_global_step < trainer.state.global_step
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{trainer.state.best_global_step}"]
    assert f"Trained for {trainer.state.best_global_step} steps" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("metric_name", ["mae", "eval_mae_balanced"])
def test_the_best_checkpoint_has_the_lowest_mae(bart, tmp_path, metric_name):
    arguments = {"learning_rate": 1e-2, "num_train_epochs": 4, "generation_max_length": 3}
    arguments |= {"load_best_model_at_end": True, "metric_for_best_model": metric_name}
    trainer = create_trainer(create_model(bart), tmp_path, validation=generate_reviews(40), **arguments)
    trainer.train()
    errors = get_logged_values(trainer, f"eval_{metric_name.removeprefix('eval_')}")
    assert trainer.state.best_metric == min(errors) < max(errors)


def test_lora_trains_the_new_modules_saves_reloads_and_merges(trained, tmp_path):
    base = HHRRSForConditionalGeneration.from_pretrained(trained)
    before = {name: tensor.clone() for name, tensor in base.state_dict().items()}
    config = LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q_proj", "v_proj"], modules_to_save=base.new_modules)
    model, reviews = get_peft_model(base, config), generate_reviews(40, seed=1)
    trainer = create_trainer(model, tmp_path / "adapter", reviews, reviews[:4], max_steps=3, learning_rate=1e-2)
    trainer.train()
    assert "eval_rouge1" in trainer.evaluate()
    trainer.save_model()

    base.processor.history = trainer.history
    expected = compute_logits(model.cpu().eval(), reviews[:8])
    reloaded = PeftModel.from_pretrained(HHRRSForConditionalGeneration.from_pretrained(trained), tmp_path / "adapter")
    reloaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = HHRRSForConditionalGeneration.from_pretrained(tmp_path / "merged")
    merged.processor.history = trainer.history
    torch.testing.assert_close(compute_logits(merged, reviews[:8]), expected, atol=1e-4, rtol=1e-4)
    changed = {name for name, tensor in merged.state_dict().items() if not torch.equal(tensor, before[name])}
    assert {"fusion.gate.output.weight", "model.encoder.graphs.ids.customer.weight"} <= changed
    assert "model.decoder.layers.0.self_attn.q_proj.weight" in changed
    assert "model.decoder.layers.0.fc1.weight" not in changed


def test_a_trained_model_refuses_data_on_another_scale(trained, tmp_path):
    model = HHRRSForConditionalGeneration.from_pretrained(trained)
    with pytest.raises(UserInputError, match="scale 1-10, but the model is on 1-5"):
        create_trainer(model, tmp_path, [review | {"rating": 9} for review in generate_reviews(9)])
    model.config.rating_scale = model.processor.rating_scale = 10
    with pytest.raises(UserInputError, match="scale 1-5, but the model is on 1-10"):
        create_trainer(model, tmp_path)


def generate_history_task(count, seed):
    """The summary's first word occurs only in the customer's history, and its second only in the product's."""
    rng, reviews = random.Random(seed), []
    for index in range(count):
        words = {"customer": rng.choice(WORDS[:4]), "product": rng.choice(WORDS[4:8])}
        review = {"text": "fine", "summary": f"good {words['customer']} {words['product']}", "rating": 3}
        for entity_type, word in words.items():
            review[f"{entity_type}_id"] = f"{entity_type}-{seed}-{index // 2}"
            review[f"{entity_type}_history"] = [
                {"text": mood + f" {word}" * 4, "rating": rng.randint(1, 5)}
                for mood in rng.sample(["poor", "good", "awful"], 2)
            ]
        reviews.append(review)
    return reviews


@pytest.mark.parametrize(
    ("recipe", "is_predictable"),
    [("paper", [True, True]), ("no-customer-history", [False, True]), ("no-product-history", [True, False])],
)
def test_information_flows_through_each_graph_to_unseen_customers_and_products(bart, tmp_path, recipe, is_predictable):
    model, unseen = create_model(bart, recipe), generate_history_task(100, seed=1)
    no_freezing = {"freeze_embeddings": False, "frozen_encoder_share": 0}
    trainer = create_trainer(
        model, tmp_path, generate_history_task(1600, seed=0), learning_rate=2e-3, num_train_epochs=3, **no_freezing
    )
    trainer.train()
    summaries = model.processor.decode_summaries(trainer.predict(unseen).predictions)
    for position, is_expected in enumerate(is_predictable, 1):
        pairs = zip(summaries, unseen, strict=True)
        correct_count = sum(
            summary.split()[position] == review["summary"].split()[position] for summary, review in pairs
        )
        assert correct_count >= 95 if is_expected else correct_count <= 40  # chance is 25


@pytest.mark.parametrize("flags", [[], ["--max_steps", 1, "--max_eval_samples", 0, "--save_strategy", "no"]])
@pytest.mark.parametrize("learning_rate", [6e5, 1e12])
def test_a_diverged_run_fails_and_saves_no_model(cli, bart, data, tmp_path, learning_rate, flags):
    command = [
        "train",
        data,
        "--output_dir",
        tmp_path,
        "--model_name_or_path",
        bart,
        "--bf16",
        "false",
        "--max_steps",
        2,
    ]
    result = cli(*command, "--learning_rate", learning_rate, "--warmup_steps", 0, *flags, fails=True)
    assert "diverged" in result.err and not result.out
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("logging_nan_inf_filter", [False, True])
def test_divergence_keeps_the_last_finite_checkpoint(bart, tmp_path, logging_nan_inf_filter):
    class InsertNaN(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 2:
                model.model.decoder.layers[0].fc1.bias.data.fill_(torch.nan)

    arguments = {"max_steps": 5, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    arguments["logging_nan_inf_filter"] = logging_nan_inf_filter
    with pytest.raises(DivergenceError, match="diverged by step 3"):
        create_trainer(create_model(bart), tmp_path, callbacks=[InsertNaN()], **arguments).train()
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    assert all(tensor.isfinite().all() for tensor in load_file(checkpoint / "model.safetensors").values())


def test_model_init_gives_each_run_a_new_model(bart, tmp_path):
    args = create_training_arguments(tmp_path / "run", max_steps=2)
    trainer = HHRRSTrainer(
        args=args, train_dataset=generate_reviews(40), model_init=lambda: initialize_model(bart, contrastive_dropout=0)
    )
    torch.manual_seed(args.seed)
    expected = initialize_model(bart, contrastive_dropout=0)
    create_trainer(expected, tmp_path / "expected", max_steps=2).train()
    for _ in range(2):
        trainer.train()
        assert_same_weights(trainer.model, expected)


def test_model_init_keeps_the_generation_config_of_the_arguments(bart, tmp_path):
    args = create_training_arguments(tmp_path, max_steps=1, generation_config=GenerationConfig(max_length=7))
    trainer = HHRRSTrainer(args=args, train_dataset=generate_reviews(8), model_init=lambda: create_model(bart))
    trainer.train()
    assert trainer.model.generation_config.max_length == 7


def test_hyperparameter_search_varies_the_arguments_and_the_model(bart, tmp_path):
    def create_trial_model(trial):
        return create_model(bart, history_size=trial.suggest_int("history_size", 1, 2) if trial else 3)

    args = create_training_arguments(tmp_path, max_steps=2, save_strategy="steps", generation_max_length=4)
    trainer = HHRRSTrainer(None, args, None, generate_reviews(40), generate_reviews(4), model_init=create_trial_model)
    grid = {"history_size": [2], "learning_rate": [1e-6, 1e-2]}
    best_run = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-6, 1e-2)},
        n_trials=2,
        backend="optuna",
        sampler=optuna.samplers.GridSampler(grid),
    )
    assert best_run.hyperparameters["learning_rate"] == 1e-2, "it has the lowest eval_loss"
    assert 0 < best_run.objective < 10
    records = [json.loads(path.read_text()) for path in tmp_path.glob("run-*/checkpoint-2/manifest.json")]
    settings = {(record["model"]["history_size"], record["training"]["new_module_learning_rate"]) for record in records}
    assert settings == {(2, 10 * 1e-6), (2, 1e-2)}


@pytest.mark.parametrize(
    "arguments",
    [
        {"preprocess_logits_for_metrics": lambda logits, labels: logits},
        {"processing_class": "tokenizer"},
        {"model_init": lambda: None},
        {"extra_history": [], "history": ReviewTable()},
    ],
)
def test_an_unsupported_constructor_argument_is_refused_by_name(bart, tmp_path, arguments):
    with pytest.raises(UserInputError, match=next(iter(arguments))):
        HHRRSTrainer(create_model(bart), create_training_arguments(tmp_path), **arguments)


def test_ignore_keys_for_eval_is_refused_before_training(bart, tmp_path):
    with pytest.raises(UserInputError, match="ignore_keys_for_eval"):
        create_trainer(create_model(bart), tmp_path).train(ignore_keys_for_eval=["logits"])


def test_the_card_does_not_report_training_reviews_as_held_out(bart, tmp_path):
    trainer = create_trainer(create_model(bart), tmp_path, max_steps=1, generation_max_length=4)
    trainer.train()
    for seed, is_reported in (0, False), (1, True):
        trainer.evaluate(generate_reviews(8, seed))
        trainer.save_model()
        assert ("held-out reviews" in (tmp_path / "README.md").read_text()) == is_reported


def test_a_change_to_the_original_arguments_is_refused_by_name(bart, tmp_path):
    args = create_training_arguments(tmp_path, max_steps=1)
    trainer = HHRRSTrainer(create_model(bart), args, train_dataset=generate_reviews(8))
    args.max_steps = 2
    with pytest.raises(UserInputError, match=r"Set trainer\.args\.max_steps"):
        trainer.train()
    trainer.args.max_steps = 2
    assert trainer.train().global_step == 2


def test_create_model_card_keeps_an_edited_card(bart, tmp_path):
    trainer = create_trainer(create_model(bart), tmp_path)
    trainer.create_model_card()
    edited_card = (tmp_path / "README.md").read_text().replace("## Limits", "## Our limits")
    (tmp_path / "README.md").write_text(edited_card)
    trainer.create_model_card()
    assert "## Our limits" in (tmp_path / "README.md").read_text()


def test_deepspeed_stage_3_must_gather_the_weights_on_saving():
    check_deepspeed_config({"zero_optimization": {"stage": 2}})
    with pytest.raises(UserInputError, match="stage3_gather_16bit_weights_on_model_save"):
        check_deepspeed_config({"zero_optimization": {"stage": 3}})
