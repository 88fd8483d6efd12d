"""A study's tables and plots."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..evaluation.significance import Scores, Table, compare_systems, escape_markdown, format_markdown
from .plan import Run, Tables
from .seeds import compare_over_seeds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKDOWN_FILE_NAME = "tables.md"
_JSON_FILE_NAME = "tables.json"
REPORT_FILE_NAMES = (_MARKDOWN_FILE_NAME, _JSON_FILE_NAME)
_PLOTTED_METRICS = {"rouge1": "ROUGE-1", "macro_f1_balanced": "Macro F1, balanced ratings"}


def write_report(tables: Tables, read_scores: Callable[[Run], Scores | None], output_directory: Path) -> str:
    """Writes `tables.md`, `tables.json` and a plot of each table, and returns the Markdown.

    Args:
        tables: All the study's runs.
        read_scores: Returns a run's scores, or None if it has no result yet.
        output_directory: An existing directory.
    """
    paragraphs, comparisons = [], {}
    for table_number, (table_name, runs) in enumerate(tables.items(), 1):
        paragraphs.append(f"## {escape_markdown(table_name)}")
        scores_by_name = {run.name: scores for run in runs if (scores := read_scores(run)) is not None}
        if scores_by_name:
            run_table = compare_systems(scores_by_name)
            seed_table = compare_over_seeds(run_table, {run.name: run.condition for run in runs})
            comparisons[table_name] = {"runs": run_table, "over_seeds": seed_table}
            paragraphs.append(format_markdown(run_table))
            if seed_table:
                paragraphs.append("Over seeds: the mean ± the standard deviation, and the difference:")
                paragraphs.append(format_markdown(seed_table))
                plot = _create_plot(seed_table, f"{table_name}, over seeds")
            else:
                plot = _create_plot(run_table, table_name)
            plot_file_name = f"{table_number}-{re.sub(r'[^a-z0-9]+', '-', table_name.lower())[:60]}.png"
            plot.savefig(output_directory / plot_file_name, dpi=130)
            paragraphs.append(f"![]({plot_file_name})")
        if pending_names := [escape_markdown(run.name) for run in runs if run.name not in scores_by_name]:
            paragraphs.append(f"Not run yet: {', '.join(pending_names)}.")
    markdown = "\n\n".join(paragraphs) + "\n"
    (output_directory / _MARKDOWN_FILE_NAME).write_text(markdown, encoding="utf-8")
    (output_directory / _JSON_FILE_NAME).write_text(json.dumps(comparisons, indent=1) + "\n")
    return markdown


def _create_plot(table: Table, title: str) -> "Figure":
    """Plots each row's value, with the 95% interval of its difference from the first row, which is the dotted line."""
    from matplotlib.figure import Figure  # an optional dependency

    figure = Figure((9, 1.2 + 0.3 * len(table)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    subplots = figure.subplots(1, len(_PLOTTED_METRICS), sharey=True, squeeze=False)[0]
    subplots[0].set_yticks(range(len(table)), list(table), parse_math=False)
    subplots[0].set_ylim(len(table) - 0.5, -0.5)
    for axes, (metric, label) in zip(subplots, _PLOTTED_METRICS.items(), strict=True):
        axes.set_xlabel(label)
        for row_index, estimates in enumerate(table.values()):
            if (estimate := estimates.get(metric)) is None:
                continue
            axes.plot(estimate["value"], row_index, "o", color="C0")
            if row_index == 0:
                axes.axvline(estimate["value"], color="grey", linestyle=":")
            elif "interval" in estimate:
                baseline_value = estimate["value"] - estimate["difference"]
                low, high = estimate["interval"]
                axes.hlines(row_index, baseline_value + low, baseline_value + high)
    return figure
