# yaml-language-server: $schema=mylaunch.schema.json
# ZeRO-3 with each repeated block compiled by Inductor. Runs as it is on CPUs and on GPUs.
dynamo:
  backend: inductor

memory_budget: auto  # spend spare memory on speed; or a size, such as 60GiB

deepspeed:
  compile: {enabled: auto, backend: auto}  # filled from the dynamo section
  zero_optimization:
    stage: 3
