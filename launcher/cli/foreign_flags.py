"""The flags of torchrun, `accelerate launch` and `deepspeed`, which job scripts already hold.

Names are written with dashes. Each is also taken with underscores.
"""

_ZERO = "deepspeed.zero_optimization"

# Flag -> the key that it sets.
TRANSLATED = {
    "num-gpus": "launch.nproc_per_node",
    "num-accelerators": "launch.nproc_per_node",
    "num-nodes": "launch.nnodes",
    "machine-rank": "launch.node_rank",
    "max-restarts": "launch.max_restarts",
    "deepspeed-hostfile": "launch.hostfile",
    "num-processes": "machines.num_processes",
    "num-machines": "machines.num_machines",
    "master-addr": "machines.main_process_ip",
    "main-process-ip": "machines.main_process_ip",
    "master-port": "machines.main_process_port",
    "main-process-port": "machines.main_process_port",
    "mixed-precision": "mixed_precision",
    "dynamo-backend": "dynamo.backend",
    "dynamo-mode": "dynamo.mode",
    "deepspeed-config-file": "deepspeed",
    "zero-stage": f"{_ZERO}.stage",
    "offload-optimizer-device": f"{_ZERO}.offload_optimizer.device",
    "offload-param-device": f"{_ZERO}.offload_param.device",
    "zero3-save-16bit-model": f"{_ZERO}.stage3_gather_16bit_weights_on_model_save",
    "gradient-accumulation-steps": "deepspeed.gradient_accumulation_steps",
    "gradient-clipping": "deepspeed.gradient_clipping",
}
# Flag without a value -> the key that it turns on.
SWITCHES = {
    "dynamo-use-fullgraph": "dynamo.fullgraph",
    "dynamo-use-dynamic": "dynamo.dynamic",
    "dynamo-use-regional-compilation": "dynamo.use_regional_compilation",
}
# What mylaunch does anyway, or decides itself. Flag -> whether it takes a value.
NOT_NEEDED = {
    "standalone": False,
    "use-deepspeed": False,
    "no-local-rank": False,
    "same-network": False,
    "rdzv-backend": True,
    "rdzv-id": True,
    "monitor-interval": True,
    "zero3-init-flag": True,
    "deepspeed-multinode-launcher": True,
}

_GPUS = "Choose GPUs with CUDA_VISIBLE_DEVICES=0,1, and hosts by listing them in the --hostfile."
_LOGS = "Each rank's output is kept in the run directory: choose it with --run-dir DIR."
_NOT_DEEPSPEED = "mylaunch runs DeepSpeed jobs. Remove it; ZeRO stage 0 is plain data parallel."
_SCRIPTS = "Put it after the script if the script reads it, or pass the file as --config FILE."
# Flag -> what to do instead.
ADVICE = {
    **dict.fromkeys(("include", "exclude", "i", "e", "gpu-ids"), _GPUS),
    **dict.fromkeys(("deepspeed-inclusion-filter", "deepspeed-exclusion-filter"), _GPUS),
    **dict.fromkeys(("log-dir", "redirects", "tee", "r", "t", "local-ranks-filter"), _LOGS),
    "enable-each-rank-log": _LOGS,
    **dict.fromkeys(("multi-gpu", "use-fsdp", "use-megatron-lm", "tpu"), _NOT_DEEPSPEED),
    **dict.fromkeys(("deepspeed", "deepspeed-config"), _SCRIPTS),
    **dict.fromkeys(("launcher", "launcher-args"), "Use --hostfile FILE, srun or mylaunch submit."),
    "no-ssh": "Run on each node with --nnodes N --node-rank R --rdzv-endpoint HOST:PORT.",
    "ssh-port": "Set Port for these hosts in ~/.ssh/config.",
    "cpu": "Hide the GPUs with CUDA_VISIBLE_DEVICES= in the environment.",
    "no-python": "Name the Python script, or a module with -m MODULE.",
    "rdzv-conf": "Use --set launch.join_timeout=SECONDS.",
    "num-cpu-threads-per-process": "Use --set launch.env.OMP_NUM_THREADS=N.",
    "offload-optimizer-nvme-path": f"Use --set {_ZERO}.offload_optimizer.nvme_path=DIR.",
    "offload-param-nvme-path": f"Use --set {_ZERO}.offload_param.nvme_path=DIR.",
    "debug": "Use --set launch.env.ACCELERATE_DEBUG_MODE=true.",
    "local-rank": "To pass --local_rank to the script, use --set launch.local_rank_argument=true.",
}
