# yaml-language-server: $schema=mylaunch.schema.json
# Evaluation or generation with sharded weights, for a script that prepares a model and no
# optimizer. Every rank must make the same number of forward calls.
dynamo:
  backend: inductor
  dynamic: true  # one graph for all prompt lengths

deepspeed:
  zero_optimization:
    stage: 3
