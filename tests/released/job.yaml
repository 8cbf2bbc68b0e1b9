dynamo: {backend: eager}
deepspeed:
  zero_optimization: {stage: 3, stage3_param_persistence_threshold: 0}
launch: {nproc_per_node: 2}
