import pytest
from support.factories import generate_reviews

from modeling_hhrrs import HHRRSTrainer, ReviewTable
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.study import time_estimate
from modeling_hhrrs.training.runner import TrainingJob, run_training


@pytest.fixture
def estimate_seconds(bart, tmp_path, monkeypatch):
    """Estimates a run on 100 reviews, with a clock by which each micro-batch takes 10 s."""
    clock, training_step = [0], HHRRSTrainer.training_step

    def run_timed_step(*args):
        clock[0] += 10
        return training_step(*args)

    def estimate(**flags):
        reviews = generate_reviews(100)
        job = TrainingJob.from_flags(
            {"data": reviews, "output_dir": str(tmp_path / "run"), "model_name_or_path": bart, **flags}
        )
        return time_estimate.estimate_training_seconds(job, read_table(reviews), ReviewTable(reviews), 5)

    monkeypatch.setattr(HHRRSTrainer, "training_step", run_timed_step)
    monkeypatch.setattr(time_estimate, "monotonic", lambda: clock[0])
    return estimate


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"num_train_epochs": 3}, 3 * 7 * 10),
        ({"max_steps": 1}, 10),
        ({"max_steps": 500, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}, 500 * 2 * 10),
    ],
)
def test_the_estimate_extrapolates_the_measured_steps(estimate_seconds, flags, expected):
    assert estimate_seconds(**flags) == expected


def test_the_estimate_omits_the_steps_before_the_last_checkpoint(estimate_seconds, bart, data, tmp_path):
    flags = {"data": str(data), "output_dir": str(tmp_path / "run"), "model_name_or_path": bart, "max_eval_samples": 0}
    run_training(TrainingJob.from_flags(flags | {"max_steps": 2}))
    assert estimate_seconds(max_steps=9) == 7 * 10


def test_the_estimate_writes_prints_and_uploads_nothing(estimate_seconds, tmp_path, hub, capfd):
    estimate_seconds(push_to_hub=True, hub_model_id="user/model", save_steps=1, early_stopping_patience=1)
    assert (list(tmp_path.iterdir()), capfd.readouterr().out, hub.repos) == ([], "", {})
