"""Compares a study's rows over their seeds, whose variance a bootstrap over reviews does not cover."""

import warnings
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from scipy import stats

from ..evaluation.significance import Estimate, Table


def compare_over_seeds(table: Table, conditions: Mapping[str, str]) -> Table:
    """Each condition's mean and its difference from the first condition's. It is empty if none has several seeds.

    The test is Student's t-test. It pools the variance, so a single run can be compared with several.

    Args:
        table: The metrics of each run.
        conditions: For each run's name, that name without the seed.
    """
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))  # by condition and metric
    for run_name, estimates in table.items():
        for metric, estimate in estimates.items():
            samples[conditions[run_name]][metric].append(estimate["value"])
    if all(len(values) == 1 for metrics in samples.values() for values in metrics.values()):
        return {}

    baseline = next(iter(samples.values()))
    seed_table: Table = {condition: {} for condition in samples}
    for condition, metrics in samples.items():
        for metric, values in metrics.items():
            estimate = seed_table[condition][metric] = Estimate(value=float(np.mean(values)), seeds=len(values))
            if len(values) > 1:
                estimate["deviation"] = float(np.std(values, ddof=1))
            if metrics is baseline or metric not in baseline or np.ptp(values) == np.ptp(baseline[metric]) == 0:
                continue
            with warnings.catch_warnings():  # scipy warns if one side is constant, as a deterministic baseline is
                warnings.filterwarnings("ignore", "Precision loss", RuntimeWarning)
                t_test = stats.ttest_ind(values, baseline[metric])
            estimate["difference"] = float(np.mean(values) - np.mean(baseline[metric]))
            estimate["interval"] = np.round(t_test.confidence_interval(0.95), 4).tolist()
            estimate["p_value"] = float(t_test.pvalue)
    return seed_table
