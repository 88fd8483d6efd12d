"""A study's output directory: each run's model and result."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..data.writers import write_atomically
from ..evaluation.significance import Scores
from ..training.runs import RunDirectory
from .plan import Run

_PRECISION_FLAGS = {"bf16", "fp16", "use_cpu"}


class StudyDirectory:
    """The files of a study's runs on one data set, scored on one set of reviews.

    Args:
        path: The study's `output_dir`.
        data_fingerprint: The fingerprint of the training and validation splits.
        result_suffix: Identifies the scored reviews in the name of a result file.
        true_ratings: The ratings of the scored reviews, which result files omit.
    """

    def __init__(self, path: Path, data_fingerprint: str, result_suffix: str, true_ratings: list[int]) -> None:
        self.path = path
        self.data_fingerprint = data_fingerprint
        self.result_suffix = result_suffix
        self.true_ratings = true_ratings
        self._scores: dict[Path, Scores] = {}  # `compare_systems` caches its bootstrap by the identity of the scores

    def get_model_path(self, run: Run) -> Path:
        return self.path / run.compute_key(self.data_fingerprint)

    def get_result_path(self, run: Run) -> Path:
        return self.path / "results" / f"{run.compute_key(self.data_fingerprint)}-{self.result_suffix}.json"

    def has_model(self, run: Run) -> bool:
        return RunDirectory(self.get_model_path(run)).has_model

    def has_result(self, run: Run) -> bool:
        return self.get_result_path(run).exists()

    def write_training_metrics(self, run: Run, metrics: Mapping[str, object]) -> None:
        """Stores them beside the model, for each result that the model is scored for."""
        self._get_training_metrics_path(run).write_text(json.dumps(metrics))

    def write_result(self, run: Run, metrics: Mapping[str, object], scores: Scores) -> None:
        """The file holds no review text, id, true rating or Hub token, so it can be published."""
        flags = {flag: values for flag, values in run.flags.items() if not flag.endswith(("hub_token", "hub-token"))}
        result: dict[str, object] = {"reference": run.reference, "flags": flags}
        if not run.reference:
            path = self._get_training_metrics_path(run)
            result["training"] = json.loads(path.read_bytes()) if path.exists() else None
        result |= {"figures": metrics, "scores": {"reviews": scores.reviews, "samples": scores.samples}}
        with write_atomically(self.get_result_path(run)) as (temporary_path,):
            temporary_path.write_text(json.dumps(result, separators=(",", ":")) + "\n")

    def read_scores(self, run: Run) -> Scores | None:
        """The run's score on each review, or None if it has no result."""
        path = self.get_result_path(run)
        if path not in self._scores and path.exists():
            stored = json.loads(path.read_bytes())["scores"]
            # Release 0.2.0 stored each predicted rating as a pair with the true rating.
            samples = {
                metric: [value[0] if isinstance(value, list) else value for value in values]
                for metric, values in stored["samples"].items()
            }
            self._scores[path] = Scores(stored["reviews"], self.true_ratings, samples)
        return self._scores.get(path)

    def find_inherited_bf16(self, run: Run, all_runs: Iterable[Run]) -> bool | None:
        """The value of `bf16` that keeps `run` in the study's precision, whatever this machine would choose.

        It is that of the run's own saved state, or else of the first of `all_runs` that has any and sets no precision
        flag. It is None if there is no such run, or if `run` sets a precision flag.
        """
        if run.typed_flags.keys() & _PRECISION_FLAGS:
            return None
        for candidate in (run, *all_runs):
            if not candidate.typed_flags.keys() & _PRECISION_FLAGS and (bf16 := self._read_bf16(candidate)) is not None:
                return bf16
        return None

    def _read_bf16(self, run: Run) -> bool | None:
        model_path = self.get_model_path(run)
        run_directory = RunDirectory(model_path)
        if run_directory.identity and (run_directory.has_model or run_directory.complete_checkpoints):
            return bool(run_directory.identity["training"]["bf16"])
        for path in self.path.glob(f"results/{model_path.name}-*.json"):  # a scored run's model may be deleted
            training_metrics = json.loads(path.read_bytes()).get("training") or {}
            if "precision" in training_metrics:
                return training_metrics["precision"] == "bf16"
        return None

    def _get_training_metrics_path(self, run: Run) -> Path:
        return self.get_model_path(run) / "train_results.json"
