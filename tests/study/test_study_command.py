from modeling_hhrrs.cli.study import parse_job


def test_domain_sets_the_data_and_split_but_not_the_model():
    job = parse_job(["paper", "--domain", "toys", "--output_dir", "output", "--test_size", "5"])
    assert job.data.endswith("Toys_and_Games_5.json.gz")
    assert (job.split_rule.length_filter, job.split_rule.validation_size, job.split_rule.test_size) == (True, 8000, 5)
    assert job.overrides == {}


def test_other_flags_become_overrides():
    job = parse_job(["paper", "reviews.csv", "--output_dir", "output", "--bf16", "--max-steps=3", "--seed", "1"])
    assert job.overrides == {"bf16": [], "max_steps": ["3"], "seed": ["1"]}


def test_data_or_domain_is_required(cli):
    assert "DATA or a --domain" in cli("study", "paper", "--output_dir", "output", fails=True).err


def test_a_misspelt_flag_is_refused_by_name(cli):
    assert "--max_step" in cli("study", "paper", "reviews.csv", "--output_dir", "out", "--max_step", 3, fails=True).err
