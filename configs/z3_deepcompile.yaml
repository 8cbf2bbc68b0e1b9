# yaml-language-server: $schema=mylaunch.schema.json
# DeepCompile puts ZeRO-3's gathers and reductions into one graph of the whole model.
# It needs CUDA, and the inductor or eager backend. This file has not been run on a GPU.
dynamo:
  backend: inductor

deepspeed:
  compile:
    deepcompile: true
  zero_optimization:
    stage: 3
