"""FSDP2 through the trainer, on one gloo rank."""

import json

import pytest
from support.checkpoints import assert_same_predictions, load_model
from support.factories import run_python

# accelerate selects FSDP only where there is an accelerator, so the script selects it.
RANK_SCRIPT = """
import json, sys
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from torch import distributed
from modeling_hhrrs.cli import main

initialize, plugins = AcceleratorState.__init__, []
def initialize_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
    initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    plugins.extend(filter(None, [fsdp_plugin]))
    if plugins:
        self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, plugins[0]
AcceleratorState.__init__ = initialize_with_fsdp

distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
sys.exit(main(sys.argv[1:]))
"""
FSDP_CONFIG = {
    "version": 2,
    "transformer_layer_cls_to_wrap": ["BartEncoderLayer", "BartDecoderLayer"],
    "state_dict_type": "FULL_STATE_DICT",
    "cpu_ram_efficient_loading": False,
}


@pytest.mark.parametrize("flags", [["--contrastive_weight", 0], ["--recipe", "hssc"]], ids=["default", "hssc"])
def test_fsdp2_trains_and_saves_the_same_model_as_one_process(cli, bart, data, tmp_path, flags):
    command = ["train", data, "--model_name_or_path", bart, "--max_steps", 2, "--max_eval_samples", 2, "--use_cpu"]
    command += ["--bf16", "false", "--optim", "sgd", "--learning_rate", 0.1, *flags]
    cli(*command, "--output_dir", tmp_path / "plain")
    (tmp_path / "fsdp.json").write_text(json.dumps(FSDP_CONFIG))
    command += [
        "--output_dir",
        "sharded",
        "--fsdp",
        "full_shard",
        "--fsdp_config",
        "fsdp.json",
        "--ddp_backend",
        "gloo",
    ]
    environment = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    run_python("-c", RANK_SCRIPT, *command, cwd=tmp_path, **environment)

    assert (tmp_path / "sharded/checkpoint-2/pytorch_model_fsdp.bin").exists()
    code_names = [{path.name for path in (tmp_path / name).glob("*.py")} for name in ("sharded", "plain")]
    assert code_names[0] == code_names[1]
    assert_same_predictions(load_model(tmp_path / "sharded"), load_model(tmp_path / "plain"))
