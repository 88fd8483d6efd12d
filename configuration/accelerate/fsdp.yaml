# For `accelerate launch --config_file`: shards a large backbone over the GPUs of one machine.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: BartEncoderLayer,BartDecoderLayer
  fsdp_reshard_after_forward: true
  # Whole weights in every checkpoint, so that each loads on its own.
  fsdp_state_dict_type: FULL_STATE_DICT
  # Every rank adds the data's ids to real tables before the model is sharded.
  fsdp_cpu_ram_efficient_loading: false
