# yaml-language-server: $schema=mylaunch.schema.json
# For a model that does not fit the GPUs: weights and optimizer state live in host memory.
# DeepSpeed builds its CPU Adam kernel on the first run.
dynamo:
  backend: inductor

deepspeed:
  zero_optimization:
    stage: 3
    offload_optimizer: {device: cpu, pin_memory: true}
    offload_param: {device: cpu, pin_memory: true}  # remove this line if the weights fit
