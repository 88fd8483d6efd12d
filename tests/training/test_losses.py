from types import SimpleNamespace

import pytest
import torch
from support.factories import (
    assert_same_weights,
    create_model,
    create_randomized_model,
    create_trainer,
    generate_partly_labelled_reviews,
    generate_reviews,
    get_logged_values,
)
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from modeling_hhrrs import HHRRSForConditionalGeneration, ReviewTable, UserInputError, load_reviews
from modeling_hhrrs.losses import LossTerm, count_label_tokens

SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "logging_steps": 1}


@pytest.mark.parametrize(
    ("recipe", "arguments"), [(None, {}), (None, {"label_smoothing_factor": 0.1}), ("dualview", {}), ("hssc", {})]
)
def test_micro_batches_change_neither_loss_nor_weights(bart, tmp_path, recipe, arguments):
    runs = []
    for size in 8, 2:
        model = create_model(bart, recipe, contrastive_weight=0)
        batching = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        trainer = create_trainer(
            model, tmp_path, generate_partly_labelled_reviews(21), num_train_epochs=2, **batching, **SGD, **arguments
        )
        trainer.train()
        runs.append((model, get_logged_values(trainer, "loss")))
    assert runs[0][1] == pytest.approx(runs[1][1], abs=1e-3)
    assert_same_weights(runs[0][0], runs[1][0], 1e-5)


def test_each_term_is_logged_and_label_smoothing_keeps_them_all(bart, tmp_path):
    first_losses = []
    for smoothing in 0, 0.3:
        trainer = create_trainer(
            create_model(bart), tmp_path, max_steps=1, logging_steps=1, label_smoothing_factor=smoothing
        )
        trainer.train()
        total, generation, rating, contrastive = (
            get_logged_values(trainer, name)[0]
            for name in ("loss", "generation_loss", "rating_loss", "contrastive_loss")
        )
        (summary_rating,), (copy,) = (get_logged_values(trainer, f"{name}_loss") for name in ("summary_rating", "copy"))
        assert total == pytest.approx(generation + 0.2 * (rating + summary_rating) + 0.1 * contrastive + copy, abs=1e-3)
        first_losses.append((generation, rating))
    assert first_losses[0][0] != first_losses[1][0] and first_losses[0][1] == first_losses[1][1]


def test_the_stock_trainer_gets_all_losses_at_the_right_scale_under_accumulation(bart, tmp_path):
    model = create_randomized_model(bart, contrastive_dropout=0).train()
    reviews = generate_reviews(4)
    expected = model(**model.processor(reviews))
    assert expected.loss_sums.sum(0).all()
    expected.loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    model.zero_grad()
    args = Seq2SeqTrainingArguments(
        str(tmp_path),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
        train_sampling_strategy="sequential",
        max_steps=1,
        logging_steps=1,
        remove_unused_columns=False,
        save_strategy="no",
        use_cpu=True,
    )
    trainer = Seq2SeqTrainer(model, args, data_collator=model.processor, train_dataset=reviews * 3)
    trainer.train()
    assert get_logged_values(trainer, "loss") + get_logged_values(trainer, "grad_norm") == pytest.approx(
        [expected.loss.item(), norm.item()], rel=1e-3
    )
    assert trainer.evaluate(reviews)["eval_loss"] > 0


def test_the_stock_trainer_refuses_reviews_whose_histories_it_cannot_look_up(bart, data, tmp_path):
    model, reviews = create_model(bart), load_reviews(data, "train")
    arguments = {"max_steps": 1, "remove_unused_columns": False, "save_strategy": "no", "use_cpu": True}
    trainer = Seq2SeqTrainer(model, Seq2SeqTrainingArguments(str(tmp_path), **arguments), model.processor, reviews)
    with pytest.raises(UserInputError, match=r"Set processor\.history to the training reviews"):
        trainer.train()
    model.processor.history = ReviewTable(reviews)
    assert trainer.train().global_step == 1


@pytest.mark.parametrize("accumulation_steps", [1, 4])
def test_a_loss_that_a_subclass_adds_in_forward_is_trained(bart, tmp_path, accumulation_steps):
    class WithPenalty(HHRRSForConditionalGeneration):
        def forward(self, **inputs):
            outputs = super().forward(**inputs)
            outputs["loss"] = outputs.loss + 3 * self.offset
            return outputs

    model = WithPenalty.from_pretrained(bart)
    model.processor, model.offset = create_model(bart).processor, torch.nn.Parameter(torch.zeros(()))
    batching = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": accumulation_steps}
    create_trainer(model, tmp_path, max_steps=1, **batching, **SGD).train()
    assert model.offset.item() == pytest.approx(-3 * SGD["learning_rate"])


def test_the_loss_does_not_depend_on_the_replicas_of_data_parallel(bart, tmp_path):
    model = create_model(bart, contrastive_weight=0).eval()
    trainer = create_trainer(model, tmp_path)
    reviews = generate_partly_labelled_reviews(7)
    examples = trainer.get_test_dataloader(reviews).dataset.get_examples(list(range(len(reviews))))

    class TwoReplicas(torch.nn.Module):
        def forward(self, **inputs):
            outputs = [model(**trainer.data_collator(rows)) for rows in (examples[:4], examples[4:])]
            names = "loss", "loss_sums", "loss_counts"
            gathered = {name: torch.cat([torch.atleast_1d(output[name]) for output in outputs]) for name in names}
            return SimpleNamespace(**gathered)

    batch = trainer.data_collator(examples)
    model.cpu()
    torch.testing.assert_close(trainer.compute_loss(TwoReplicas().eval(), batch), model(**batch).loss)


def test_compute_loss_func_replaces_the_loss(bart, tmp_path):
    def compute_token_loss(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits.mT, labels, reduction="sum") / num_items_in_batch

    batching = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    trainer = create_trainer(create_model(bart, summary_rating=False), tmp_path, max_steps=1, **batching, **SGD)
    trainer.compute_loss_func = compute_token_loss
    trainer.train()
    assert get_logged_values(trainer, "loss") == pytest.approx(get_logged_values(trainer, "generation_loss"), abs=1e-3)


class WithLogitPenalty(HHRRSForConditionalGeneration):
    """Its term has a target for each label token, so micro-batches have different counts."""

    def get_loss_terms(self):
        def compute_sums(inputs):
            penalties = inputs.layout.unpack(inputs.logits.float().square().mean(-1))
            return (penalties * (inputs.batch["labels"] != -100)).sum(-1)

        return super().get_loss_terms() | {"penalty": LossTerm(0.5, compute_sums, count_label_tokens)}


def test_a_declared_loss_term_is_trained_exactly_under_accumulation(bart, tmp_path):
    models = []
    for model_class, size in (WithLogitPenalty, 8), (WithLogitPenalty, 2), (HHRRSForConditionalGeneration, 8):
        models.append(create_model(bart, model_class=model_class, contrastive_weight=0))
        batching = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        create_trainer(
            models[-1], tmp_path, generate_partly_labelled_reviews(21), max_steps=3, **batching, **SGD
        ).train()
    assert_same_weights(models[0], models[1], 1e-5)
    with pytest.raises(AssertionError):
        assert_same_weights(models[0], models[2], 1e-3)


def test_a_declared_loss_term_is_logged_by_name_and_counts_in_eval_loss(bart, tmp_path):
    model = create_model(bart, "bart", model_class=WithLogitPenalty)
    trainer = create_trainer(model, tmp_path, max_steps=1, prediction_loss_only=True, **SGD)
    trainer.train()
    for prefix, metrics in ("", trainer.state.log_history[0]), ("eval_", trainer.evaluate(generate_reviews(5))):
        generation, penalty = metrics[f"{prefix}generation_loss"], metrics[f"{prefix}penalty_loss"]
        assert penalty > 0.01
        assert metrics[f"{prefix}loss"] == pytest.approx(generation + 0.5 * penalty, abs=1e-3)
