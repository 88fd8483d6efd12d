import pytest

from modeling_hhrrs import HHRRSConfig
from modeling_hhrrs.study.migration import migrate_study
from modeling_hhrrs.study.plan import read_study
from modeling_hhrrs.study.settings import ADDED_SETTINGS

FINGERPRINT = "d"
RELEASE_0_2_KEYS = {"paper": "paper-8353017485", "classifier": "classifier-7231ed05c9"}


def find_run(name, overrides=None):
    return next(run for run in read_study("paper", overrides)["systems"] if run.name == name)


def migrate_run(directory, run, summary="Good"):
    """Migrates a directory with the run's model and result, and returns the keys that they have afterwards."""
    old_key = RELEASE_0_2_KEYS[run.name]
    (directory / old_key).mkdir()
    (directory / "results").mkdir()
    (directory / "results" / f"{old_key}-test-45210c.json").touch()
    migrate_study(directory, [run], FINGERPRINT, [summary])
    (model_path,), (result_path,) = directory.glob("*-*"), directory.glob("results/*")
    return model_path.name, result_path.name.removesuffix("-test-45210c.json")


@pytest.mark.parametrize("name", RELEASE_0_2_KEYS)
def test_model_and_result_get_the_current_key(tmp_path, name):
    run = find_run(name)
    assert migrate_run(tmp_path, run) == (run.compute_key(FINGERPRINT),) * 2


def test_result_on_non_ascii_summaries_is_not_migrated(tmp_path):
    run = find_run("paper")
    assert migrate_run(tmp_path, run, summary="Отлично") == (run.compute_key(FINGERPRINT), RELEASE_0_2_KEYS["paper"])


def test_run_whose_default_has_changed_is_not_migrated(tmp_path, monkeypatch):
    monkeypatch.setattr(HHRRSConfig, "rgcn_layers", 1)
    assert migrate_run(tmp_path, find_run("paper")) == (RELEASE_0_2_KEYS["paper"],) * 2


@pytest.mark.parametrize(("dropout", "is_migrated"), [("0.1", True), ("0.2", False)])
def test_run_is_migrated_only_at_the_earlier_value_of_an_added_setting(tmp_path, monkeypatch, dropout, is_migrated):
    monkeypatch.setitem(ADDED_SETTINGS, "dropout", 0.1)
    run = find_run("paper", {"dropout": [dropout]})
    expected_key = run.compute_key(FINGERPRINT) if is_migrated else RELEASE_0_2_KEYS["paper"]
    assert migrate_run(tmp_path, run) == (expected_key,) * 2
