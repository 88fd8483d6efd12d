"""Renames the runs in a study directory of release 0.2, whose keys hashed the flags as they were spelled."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..training.settings import MODEL_SETTINGS
from .plan import Flags, Run
from .settings import ADDED_SETTINGS, Settings, resolve_settings

# A run that relied on one of these defaults is stale once it changes. New settings belong in `ADDED_SETTINGS`.
_RELEASE_0_2_DEFAULTS: Settings = {
    **dict.fromkeys(["customer_graph", "product_graph", "time_edges", "rating_edges", "rating_embedding"], True),
    **dict.fromkeys(["rating_task", "sentiment_gate", "mean_pooling", "phrase_bias", "rating_bias"], True),
    **dict.fromkeys(["isolated_review", "habits_only", "consensus", "summaries_in_nodes", "freeze_embeddings"], True),
    **dict.fromkeys(["mixed_graph", "history_gradients", "allow_later_reviews", "inner_dropout"], False),
    "rgcn_layers": 2,
    "embedding_size": 32,
    "history_encoder_layers": 0,
    "contrastive_weight": 0.1,
    "contrastive_dropout": 0.6,
    "contrastive_temperature": None,
    "rating_weight": 1,
    "ordinal_weight": 4,
    "history_size": 3,
    "long_history_size": 16,
    "customer_summaries": 3,
    "max_review_length": 400,
    "max_history_length": 20,
    "max_summary_length": 32,
    "model_name_or_path": "facebook/bart-base",
    "num_train_epochs": 2,
    "per_device_train_batch_size": 16,
    "learning_rate": 6e-5,
    "new_module_learning_rate": 5e-4,
    "bias_learning_rate": 0.02,
    "warmup_steps": 0.05,
    "frozen_encoder_share": 0.7,
    "train_sampling_strategy": "group_by_length",
}
# Flag: (its default in the key, the value at which the key omitted it).
_KEYED_MODEL_FLAGS = {
    "isolated_review": ("true", "false"),
    "habits_only": ("true", "false"),
    "ordinal_weight": ("4.0", "0"),
    "consensus": ("true", "false"),
    "rating_weight": ("1", "1"),  # its recipes did not spell what was then the default
}
_NON_ASCII_LETTER = re.compile(r"[^\W\x00-\x7f]")
_MAX_NON_ASCII_FRACTION = 0.01


def migrate_study(directory: Path, runs: Iterable[Run], data_fingerprint: str, summaries: list[str | None]) -> None:
    """Renames each run's model and results to its current key, unless they are stale.

    Args:
        directory: The study's `output_dir`.
        runs: All the study's runs.
        data_fingerprint: The fingerprint of the training and validation splits.
        summaries: The held-out summaries. ROUGE in 0.2 ignored non-ASCII letters, so where those are common, the
            results keep their names and the models are scored again.
    """
    defaults = resolve_settings({}, is_reference=False)
    changed_defaults = {name for name, value in _RELEASE_0_2_DEFAULTS.items() if defaults.get(name) != value}
    non_ascii_count = sum(bool(_NON_ASCII_LETTER.search(summary or "")) for summary in summaries)
    is_rouge_valid = non_ascii_count <= _MAX_NON_ASCII_FRACTION * len(summaries)
    for run in runs:
        unused_settings = set(MODEL_SETTINGS) if run.reference else set()
        uses_changed_default = changed_defaults - run.flags.keys() - unused_settings
        uses_added_setting = run.settings.keys() & ADDED_SETTINGS.keys()
        if uses_changed_default or uses_added_setting:
            continue
        old_key = run.compute_key(data_fingerprint, _get_release_0_2_flags(run))
        new_key = run.compute_key(data_fingerprint)
        result_paths = list(directory.glob(f"results/{old_key}-*.json")) if is_rouge_valid else []
        for path in (directory / old_key, *result_paths):
            new_path = path.with_name(path.name.replace(old_key, new_key))
            if not new_path.exists():
                with suppress(FileNotFoundError):  # never run, or renamed by a concurrent process
                    path.rename(new_path)


def _get_release_0_2_flags(run: Run) -> Flags:
    """Returns the flags that release 0.2 hashed for `run`."""
    later_names = {*ADDED_SETTINGS, "trust_remote_code"}
    flags = {"num_train_epochs": ["2"]} | {name: run.flags[name] for name in run.flags if name not in later_names}
    for name, (default, omitted_value) in _KEYED_MODEL_FLAGS.items():
        if not run.reference:
            flags.setdefault(name, [default])
        if flags.get(name) == [omitted_value]:
            del flags[name]
    return flags
