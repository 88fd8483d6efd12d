import pytest
from support.factories import ROOT

from modeling_hhrrs import HHRRSConfig
from modeling_hhrrs.study.plan import read_study
from modeling_hhrrs.study.settings import ADDED_SETTINGS
from modeling_hhrrs.training.settings import CONFIG_SETTINGS

FILMS_SMALL_FINGERPRINT = (
    "bfcc1cc08bd76f28e3441599f9f196c313087c6b15a43226ed7c248206a1f6a6"
    "2658f407272055c4ac16facdb4fe656d364af73ab78f126e2d73b1d7d744d462"
)


@pytest.fixture
def compute_key(create_run):
    return lambda flags="": create_run(flags).compute_key("fingerprint")


@pytest.mark.parametrize(
    ("flags", "equivalent_flags"),
    [
        ("learning_rate: 3e-5", "learning_rate: 0.00003"),
        ("consensus: no", "consensus: False"),
        ("rgcn_layers: 2, ordinal_weight: 4, history_size: 3, weight_decay: 0, new_module_learning_rate: 5e-4", ""),
        ("hub_token: secret", ""),
    ],
)
def test_key_does_not_depend_on_spelling(compute_key, flags, equivalent_flags):
    assert compute_key(flags) == compute_key(equivalent_flags)


@pytest.mark.parametrize("flags", ["learning_rate: 1e-3", "seed: 1", "history_size: 1", "max_eval_samples: 0"])
def test_key_changes_with_a_flag(compute_key, flags):
    assert compute_key(flags) != compute_key()


def test_key_changes_with_a_default(compute_key, monkeypatch):
    original_key = compute_key()
    monkeypatch.setattr(HHRRSConfig, "rgcn_layers", 1)
    assert compute_key() != original_key
    assert compute_key("rgcn_layers: 2") == original_key


@pytest.mark.parametrize(("value", "is_key_kept"), [(False, True), (True, False)])
def test_added_setting_keeps_the_key_only_at_its_earlier_value(compute_key, monkeypatch, value, is_key_kept):
    original_key = compute_key()
    monkeypatch.setattr(HHRRSConfig, "new_switch", value, raising=False)
    monkeypatch.setitem(CONFIG_SETTINGS, "new_switch", bool)
    monkeypatch.setitem(ADDED_SETTINGS, "new_switch", False)
    assert (compute_key() == original_key) == is_key_kept


def test_fine_tuning_key_distinguishes_an_inherited_setting_from_an_explicit_one(compute_key, trained):
    flags = f"model_name_or_path: {trained}"
    assert compute_key(flags) != compute_key(f"{flags}, history_size: 3")


def test_each_published_result_has_its_present_key():
    """If a new setting fails this, list it in `ADDED_SETTINGS`, and give the published rows its earlier value."""
    keys = {run.compute_key(FILMS_SMALL_FINGERPRINT) for runs in read_study("paper").values() for run in runs}
    published_keys = {path.name.rsplit("-", 2)[0] for path in (ROOT / "benchmarks/results/study/results").iterdir()}
    assert published_keys and published_keys - keys == set()
