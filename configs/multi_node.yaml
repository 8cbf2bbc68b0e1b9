# yaml-language-server: $schema=mylaunch.schema.json
# Compiled ZeRO-3 on two nodes. The same file serves every way of starting it:
#   mylaunch submit --config configs/multi_node.yaml train.py
#   mylaunch --config configs/multi_node.yaml --hostfile hosts train.py
#   mylaunch --config configs/multi_node.yaml --node-rank R --rdzv-endpoint node0:29500 train.py
# To try it on one node, add --nnodes 1.
dynamo:
  backend: inductor

deepspeed:
  zero_optimization:
    stage: 3

launch:
  nnodes: 2
  join_timeout: 600  # seconds until a node that has not come is named
  max_restarts: 0    # raise it for a script that resumes from its checkpoints
  env: {}            # such as NCCL_SOCKET_IFNAME: ib0

slurm:               # any of sbatch's long options
  job-name: mylaunch
  time: "01:00:00"
  # partition: gpu
  # gpus-per-node: 8
