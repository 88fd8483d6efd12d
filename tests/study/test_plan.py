import pytest
from support.factories import ROOT

from modeling_hhrrs.reviews import UserInputError
from modeling_hhrrs.study.plan import read_study, select_runs


def test_lists_expand_to_every_combination(write_study):
    runs = read_study(write_study("a: {history_size: [1, 2], seed: [7, 8]}"))["t"]
    assert [run.name for run in runs] == [f"a history_size={size} seed={seed}" for size in (1, 2) for seed in (7, 8)]
    assert [run.condition for run in runs] == ["a history_size=1"] * 2 + ["a history_size=2"] * 2


def test_precedence_is_row_overrides_table_study_recipe(tmp_path):
    (tmp_path / "study.yaml").write_text("""
        flags: {max_steps: 2, seed: 2, rgcn_layers: 2, history_size: 2}
        tables:
          t:
            flags: {max_steps: 3, seed: 3, rgcn_layers: 3}
            rows: {a: {recipe: paper, max_steps: 5}}
    """)
    (run,) = read_study(str(tmp_path / "study.yaml"), {"max_steps": ["4"], "seed": ["4"]})["t"]
    expected = {"max_steps": 5, "seed": 4, "rgcn_layers": 3, "history_size": 2, "mean_pooling": False}
    assert {name: run.typed_flags[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a: {learning_rate: fast}", "row a sets learning_rate to 'fast'"),
        ("a: {recipe: papr}", "no recipe 'papr'"),
        ("a: {reference: oracle}", "no reference 'oracle'"),
        ("a: {test_size: 5}", "test_size, but all runs share their data"),
        ("a: {output_dir: other}", "output_dir, which a study's runs do not accept"),
        ("a: {history: older.csv}", "history, which a study's runs do not accept"),
        ("a: {seed: []}", "a list of values"),
        ("a: [seed]", "`flag: value`"),
        ("", "must have `rows`"),
    ],
)
def test_invalid_row_is_refused(write_study, rows, message):
    with pytest.raises(UserInputError, match=message):
        read_study(write_study(rows))


def test_row_name_selects_all_its_runs(write_study):
    tables = read_study(write_study("a: {seed: [1, 2]}, ab: {}"))
    assert [run.name for run in select_runs(tables, ["a"])["t"]] == ["a seed=1", "a seed=2"]


def test_selecting_an_unknown_name_is_refused(write_study):
    with pytest.raises(UserInputError, match="no table or row named 'b'"):
        select_runs(read_study(write_study("a: {}")), ["a", "b"])


def test_paper_study_has_every_ablation():
    ablations = {path.stem for path in (ROOT / "configuration/ablations").iterdir()}
    assert {run.label for run in read_study("paper")["ablations"]} == {"paper"} | ablations


def test_scale_study_compares_the_papers_model_with_each_baseline():
    labels = [run.label for run in read_study("scale")["systems"]]
    assert labels == ["bart-senti", "paper", "paper", "dualview", "hssc", "memattr", "default"]
