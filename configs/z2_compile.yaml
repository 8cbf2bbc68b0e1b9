# yaml-language-server: $schema=mylaunch.schema.json
# ZeRO-2 shards gradients and optimizer state, and every rank keeps all the weights.
# It communicates less than ZeRO-3, so prefer it when the weights fit one device.
dynamo:
  backend: inductor

deepspeed:
  zero_optimization:
    stage: 2
