# With DeepSpeed's defaults a tiny model's weights are never released, which would prove nothing.
deepspeed:
  zero_optimization: {stage: 3, stage3_param_persistence_threshold: 0, stage3_max_reuse_distance: 0}
launch: {nproc_per_node: 1, env: {OMP_NUM_THREADS: "1", HF_HUB_OFFLINE: "1"}}
