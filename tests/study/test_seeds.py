import pytest

from modeling_hhrrs.study.seeds import compare_over_seeds


def compare_rouge1(**values_by_condition):
    table, conditions = {}, {}
    for condition, values in values_by_condition.items():
        for seed, value in enumerate(values):
            table[f"{condition} seed={seed}"] = {"rouge1": {"value": value}}
            conditions[f"{condition} seed={seed}"] = condition
    return {condition: estimates["rouge1"] for condition, estimates in compare_over_seeds(table, conditions).items()}


def test_baseline_has_its_mean_and_sample_deviation():
    assert compare_rouge1(base=[1.0, 2.0, 3.0]) == {"base": {"value": 2.0, "seeds": 3, "deviation": 1.0}}


def test_single_run_is_compared_with_the_pooled_variance():
    estimate = compare_rouge1(base=[1.0, 2.0, 3.0], other=[6.0])["other"]
    # The standard error is sqrt(1 + 1/3). With 2 degrees of freedom, p = 1 - t / sqrt(2 + t²), and t² = 12.
    half_width = 4.3027 * (4 / 3) ** 0.5
    assert estimate["difference"] == 4
    assert estimate["interval"] == pytest.approx([4 - half_width, 4 + half_width], abs=1e-3)
    assert estimate["p_value"] == pytest.approx(1 - (12 / 14) ** 0.5)


@pytest.mark.filterwarnings("error")
def test_constant_baseline_is_compared_without_a_warning():
    assert compare_rouge1(base=[0.1] * 3, other=[2.0, 4.0])["other"]["difference"] == pytest.approx(2.9)


def test_table_without_several_seeds_is_empty():
    assert compare_rouge1(base=[1.0], other=[2.0]) == {}


def test_conditions_without_variance_get_no_interval():
    estimates = compare_rouge1(base=[1.0], single=[2.0], constant=[0.1] * 3)
    assert "interval" not in estimates["single"] and "interval" not in estimates["constant"]
