"""One rank of one contender: train for some steps, and write down what that took."""

import argparse
import json
import os
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from workloads import BATCH, WORKLOADS, Workload

RANK = int(os.environ["RANK"])
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
LEARNING_RATE, CLIPPING = 1e-4, 1.0
Step = Callable[[torch.Tensor], torch.Tensor]


def accelerate_script(workload: Workload, args: argparse.Namespace) -> Step:
    """What a user would write. mylaunch and its config do the rest."""
    from accelerate import Accelerator

    accelerator = Accelerator()
    model = workload.build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    model, optimizer = accelerator.prepare(model, optimizer)

    def step(ids: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=ids, labels=ids).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def stock(workload: Workload, args: argparse.Namespace) -> Step:
    """DeepSpeed alone, with the sizes that accelerate and the Trainer put in for `auto`."""
    import deepspeed
    import torch._dynamo  # its first import fails inside an open Init
    from transformers.integrations import HfDeepSpeedConfig

    hidden = workload.config["hidden_size"]
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": CLIPPING,
        "bf16": {"enabled": args.dtype == "bf16"},
        "compile": {"deepcompile": args.contender == "deepcompile"},
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": hidden * hidden,
            "stage3_prefetch_bucket_size": int(0.9 * hidden * hidden),
            "stage3_param_persistence_threshold": 10 * hidden,
        },
    }
    deepspeed.init_distributed()
    sharded = HfDeepSpeedConfig(config)  # while it lives, transformers builds inside zero.Init
    model = workload.build()
    del sharded
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if args.contender != "stock-eager":
        engine.compile(backend="inductor")

    def step(ids: torch.Tensor) -> torch.Tensor:
        loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


def plain_torch(workload: Workload, args: argparse.Namespace) -> Step:
    """FSDP2 at its best settings, or the floor, which is the same without the sharding."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    dist.init_process_group("nccl" if ON_GPU else "gloo")
    with DEVICE:
        model = workload.build()
    blocks = model.get_submodule(workload.blocks)
    for block in blocks:
        block.forward = torch.compile(block.forward)
    if model.config.vocab_size >= 10_000:  # as `tuning.loss` does
        model.loss_function = torch.compile(model.loss_function)
    if args.contender == "fsdp2":
        policy = MixedPrecisionPolicy(torch.bfloat16 if args.dtype == "bf16" else None)
        mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=False, mp_policy=policy)
    elif args.dtype == "bf16":
        model.bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)

    def step(ids: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


BUILDERS = {
    "stock-eager": stock,
    "stock-compile": stock,
    "deepcompile": stock,
    "mylaunch-eager": accelerate_script,
    "mylaunch": accelerate_script,
    "fsdp2": plain_torch,
    "floor": plain_torch,
}


def timed(step: Step, ids: torch.Tensor) -> float:
    dist.barrier()
    began = time.perf_counter()
    step(ids).item()
    if ON_GPU:
        torch.cuda.synchronize()
    dist.barrier()
    return time.perf_counter() - began


def print_profile(step: Step, ids: torch.Tensor) -> None:
    with torch.profiler.profile() as profile:
        seconds = timed(step, ids)
    if RANK == 0:
        order = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
        print(f"a step of {seconds:.3f} s")
        print(profile.key_averages().table(sort_by=order, row_limit=25))


def measure(args: argparse.Namespace) -> dict[str, Any]:
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    workload = WORKLOADS[args.workload]
    torch.manual_seed(0)
    step = BUILDERS[args.contender](workload, args)
    torch.backends.cuda.matmul.allow_tf32 = True  # accelerate turns it on with compile
    generator = torch.Generator().manual_seed(RANK)
    batches = torch.randint(2048, (args.steps, BATCH, workload.length), generator=generator)
    seconds = [timed(step, ids) for ids in batches.to(DEVICE)]
    if args.profile:
        print_profile(step, batches[0].to(DEVICE))
    counters = torch._dynamo.utils.counters
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "seconds": seconds,
        "peak_bytes": torch.cuda.max_memory_allocated() if ON_GPU else resident,
        "graphs": counters["stats"]["unique_graphs"],
        "breaks": sum(counters["graph_break"].values()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("contender", "workload", "dtype", "result"):
        parser.add_argument(name)
    parser.add_argument("steps", type=int)
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    measured = measure(arguments)
    if RANK == 0:
        Path(arguments.result).write_text(json.dumps(measured))
