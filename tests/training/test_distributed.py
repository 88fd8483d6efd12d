"""Two gloo ranks on loopback. One launch runs many commands, since starting the ranks is the slow part."""

import json

import pytest
from support.factories import assert_same_weights, run_python

RANK_SCRIPT = """
import json, os, sys
from modeling_hhrrs.cli import main
from modeling_hhrrs.data import preparation

read_parts = preparation._read_parts
def record_reading(reader):
    open(f"read-by-{os.environ['RANK']}", "w").close()
    return read_parts(reader)
preparation._read_parts = record_reading

for argv in json.loads(sys.argv[1]):
    assert main(argv) == 0
    if os.environ["RANK"] == "0":
        print("=====", flush=True)
"""
DETERMINISTIC_FLAGS = (
    "--optim sgd --learning_rate 0.1 --contrastive_weight 0 --num_train_epochs 2 --bf16 false --validation_size 7"
)
DETERMINISTIC_FLAGS += " --logging_steps 1"
RECIPES = ["paper", "bart", "bart-senti", "mixed-graph", "no-rating-task", "dualview", "hssc", "memattr"]


@pytest.fixture(scope="module")
def two_ranks(bart, data, trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    train = ["train", str(data), "--model_name_or_path", bart, "--per_device_train_batch_size", "4", "--output_dir"]
    commands = {
        "train": [
            *train,
            "two",
            *DETERMINISTIC_FLAGS.split(),
            "--per_device_eval_batch_size",
            "2",
            "--save_steps",
            "17",
        ],
        "resume": [*train, "resumed", *DETERMINISTIC_FLAGS.split(), "--resume_from_checkpoint", "two/checkpoint-17"],
        "evaluate": ["evaluate", str(trained), str(data), "--split", "all"],
        "summarize": ["summarize", str(trained), str(data), "--batch_size", "1", "--num_beams", "1", "--dtype=float32"],
    }
    for recipe in RECIPES:
        flags = ["--recipe", recipe, "--max_steps", "2", "--max_eval_samples", "3", "--gradient_checkpointing"]
        commands[recipe] = [*train, recipe, *flags]
    (directory / "rank.py").write_text(RANK_SCRIPT)
    launch = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--rdzv_backend", "c10d"]
    launch += ["--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1"]
    on_cpu = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    out = run_python(*launch, "rank.py", json.dumps(list(commands.values())), cwd=directory, **on_cpu)
    return directory, commands, dict(zip(commands, out.split("=====\n"), strict=False))


def test_two_ranks_match_one_process_in_weights_and_validation_metrics(two_ranks, cli):
    directory, commands, outputs = two_ranks
    single = cli(*commands["train"], "--output_dir", directory / "one", "--per_device_train_batch_size", 8).json
    assert_same_weights(directory / "one", directory / "two", 1e-4)
    metrics = json.loads(outputs["train"])
    assert metrics["eval_summaries_scored"] == 7
    for name in "train_loss", "eval_loss", "eval_rouge1", "eval_macro_f1":
        assert metrics[name] == pytest.approx(single[name], abs=1e-3)


def test_two_ranks_resume_to_the_same_weights(two_ranks):
    assert_same_weights(two_ranks[0] / "two", two_ranks[0] / "resumed", 1e-6)


def test_sharded_commands_print_what_one_process_prints(two_ranks, cli):
    _, commands, outputs = two_ranks
    assert json.loads(outputs["evaluate"]) == cli(*commands["evaluate"]).json
    rows = [json.loads(line) for line in outputs["summarize"].splitlines()]
    expected = cli(*commands["summarize"]).rows
    assert rows == [row | {"rating_scores": pytest.approx(row["rating_scores"], abs=1e-5)} for row in expected]


def test_data_are_prepared_by_one_rank_and_every_recipe_trains(two_ranks):
    directory = two_ranks[0]
    assert [path.name for path in directory.glob("read-by-*")] == ["read-by-0"]
    assert all((directory / recipe / "model.safetensors").exists() for recipe in RECIPES)
