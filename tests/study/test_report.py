import json

import pytest
from matplotlib.figure import Figure

from modeling_hhrrs.evaluation.significance import Scores
from modeling_hhrrs.study.plan import read_study
from modeling_hhrrs.study.report import write_report

ROWS_WITH_SEEDS = "base: {seed: [1, 2, 3]}, other: {}"


@pytest.fixture
def write_rouge1_report(write_study, tmp_path):
    """Writes the report of `rows`, whose first runs have the ROUGE-1 `values`."""

    def write(rows, values):
        tables = read_study(write_study(rows))
        scores = {
            run.name: Scores("reviews", [], {"rouge1": [value] * 2})
            for run, value in zip(tables["t"], values, strict=False)
        }
        return write_report(tables, lambda run: scores.get(run.name), tmp_path)

    return write


def test_report_files_hold_the_comparison_over_seeds(write_rouge1_report, tmp_path):
    markdown = write_rouge1_report(ROWS_WITH_SEEDS, [1.0, 2.0, 3.0, 6.0])
    assert "| base | 2.00 ± 1.00 |" in markdown
    assert (tmp_path / "tables.md").read_text(encoding="utf-8") == markdown
    assert json.loads((tmp_path / "tables.json").read_text())["t"]["over_seeds"]["other"]["rouge1"]["difference"] == 4


def test_report_links_its_plot(write_rouge1_report, tmp_path):
    assert "![](1-t.png)" in write_rouge1_report("a: {}", [1.0])
    assert (tmp_path / "1-t.png").is_file()


def test_row_names_are_not_parsed_as_markdown_or_math(write_rouge1_report):
    markdown = write_rouge1_report("a|b $_$: {}, c*: {}", [1.0])
    assert "| a\\|b $\\_$ |" in markdown
    assert "Not run yet: c\\*." in markdown


def test_plot_shows_the_interval_over_seeds(write_rouge1_report, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *args, **kwargs: figures.append(figure))
    write_rouge1_report(ROWS_WITH_SEEDS, [1.0, 2.0, 3.0, 6.0])
    axes = figures[0].axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["base", "other"]
    (segment,) = axes.collections[0].get_segments()
    assert segment[:, 0] == pytest.approx([6 - 4.968, 6 + 4.968], abs=1e-3)
