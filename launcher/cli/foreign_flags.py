"""The flags of torchrun, `accelerate launch` and `deepspeed`, which job scripts already hold.

Names are written with dashes. Each is also taken with underscores.
"""

_ZERO, _ENV = "deepspeed.zero_optimization", "launch.env"
_PARALLELISM = (
    *("dp-replicate-size", "dp-shard-size", "tp-size", "sp-size", "sp-backend", "sp-seq-length"),
    *("sp-seq-length-is-variable", "sp-attn-implementation"),
)

# Flag -> the key that it sets.
TRANSLATED = {
    "num-gpus": "launch.nproc_per_node",
    "num-accelerators": "launch.nproc_per_node",
    "num-nodes": "launch.nnodes",
    "machine-rank": "launch.node_rank",
    "max-restarts": "launch.max_restarts",
    "shutdown-timeout": "launch.grace",
    "deepspeed-hostfile": "launch.hostfile",
    "include": "launch.include",
    "exclude": "launch.exclude",
    "deepspeed-inclusion-filter": "launch.include",
    "deepspeed-exclusion-filter": "launch.exclude",
    "ssh-port": "launch.ssh_port",
    "bind-core-list": "launch.core_list",
    "rdzv-backend": "launch.rdzv_backend",
    "rdzv-id": "launch.rdzv_id",
    "rdzv-conf": "launch.join_timeout",
    "log-dir": "launch.log_dir",
    "enable-each-rank-log": "launch.log_dir",
    "redirects": "launch.redirects",
    "tee": "launch.tee",
    "role": "launch.role",
    "local-ranks-filter": "launch.shown_ranks",
    "gpu-ids": f"{_ENV}.CUDA_VISIBLE_DEVICES",
    "num-cpu-threads-per-process": f"{_ENV}.OMP_NUM_THREADS",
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
    "offload-optimizer-nvme-path": f"{_ZERO}.offload_optimizer.nvme_path",
    "offload-param-device": f"{_ZERO}.offload_param.device",
    "offload-param-nvme-path": f"{_ZERO}.offload_param.nvme_path",
    "zero3-init-flag": f"{_ENV}.ACCELERATE_DEEPSPEED_ZERO3_INIT",
    "zero3-save-16bit-model": f"{_ZERO}.stage3_gather_16bit_weights_on_model_save",
    "deepspeed-moe-layer-cls-names": f"{_ENV}.ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES",
    "gradient-accumulation-steps": "deepspeed.gradient_accumulation_steps",
    "gradient-clipping": "deepspeed.gradient_clipping",
    **{
        f"parallelism-config-{name}": f"{_ENV}.PARALLELISM_CONFIG_{name.replace('-', '_').upper()}"
        for name in _PARALLELISM
    },
}
# Flag without a value -> the key that it sets, and to what.
SWITCHES = {
    "standalone": ("launch.nnodes", "1"),
    "no-ssh": ("launch.ssh", "false"),
    "no-local-rank": ("launch.local_rank_argument", "false"),
    "bind-cores-to-rank": ("launch.bind_cores", "true"),
    "use-deepspeed": ("launch.use_deepspeed", "true"),
    "cpu": (f"{_ENV}.DS_ACCELERATOR", "cpu"),
    "debug": (f"{_ENV}.ACCELERATE_DEBUG_MODE", "true"),
    "enable-cpu-affinity": (f"{_ENV}.ACCELERATE_CPU_AFFINITY", "1"),
    "use-parallelism-config": (f"{_ENV}.ACCELERATE_USE_PARALLELISM_CONFIG", "true"),
    "dynamo-use-fullgraph": ("dynamo.fullgraph", "true"),
    "dynamo-use-dynamic": ("dynamo.dynamic", "true"),
    "dynamo-use-regional-compilation": ("dynamo.use_regional_compilation", "true"),
}
SHORT = {"-H": "hostfile", "-i": "include", "-e": "exclude", "-r": "redirects", "-t": "tee"}
# What mylaunch does anyway, or decides itself. Flag -> whether it takes a value.
NOT_NEEDED = {
    **dict.fromkeys(("same-network", "multi-gpu", "no-python", "run-path", "quiet"), False),
    **dict.fromkeys(("force-multi", "no-ssh-check"), False),
    **dict.fromkeys(("monitor-interval", "start-method", "local-addr", "log-level"), True),
    **dict.fromkeys(("launcher", "deepspeed-multinode-launcher"), True),
}

_NOT_DEEPSPEED = "mylaunch runs DeepSpeed and DDP jobs. Remove it, or use accelerate launch."
_SCRIPTS = "Put it after the script if the script reads it, or pass the file as --config FILE."
# Flag -> what to do instead.
ADVICE = {
    **dict.fromkeys(("use-fsdp", "use-megatron-lm", "tpu"), _NOT_DEEPSPEED),
    **dict.fromkeys(("deepspeed", "deepspeed-config"), _SCRIPTS),
    "launcher-args": "Put ssh's options in ~/.ssh/config, or start mylaunch under srun or mpirun.",
    "autotuning": "DeepSpeed's autotuner starts jobs of its own. Use the deepspeed command for it.",
    "numa-binding": "Use --bind_cores_to_rank, or accelerate's --enable_cpu_affinity.",
    "local-rank": "To pass --local_rank to the script, use --set launch.local_rank_argument=true.",
}
