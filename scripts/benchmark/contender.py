"""One rank of one contender: train for some steps, and write down what that took."""

import argparse
import json
import os
import resource
import time
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from workloads import WORKLOADS, Batch, Workload

RANK = int(os.environ["RANK"])
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
LEARNING_RATE, CLIPPING = 1e-4, 1.0
# Runs a micro-batch, which may be the last of its step, and returns its loss.
Step = Callable[[Batch, bool], torch.Tensor]
# The model, as a script would call it, and its step.
Contender = tuple[Any, Step]


def trained(model: Any) -> list[Any]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def optimizers_for(model: Any, name: str) -> list[Any]:
    """Muon takes the blocks' matrices, and AdamW the rest."""
    if name != "muon":
        kind = torch.optim.Adafactor if name == "adafactor" else torch.optim.AdamW
        return [kind(trained(model), lr=LEARNING_RATE)]
    weights = dict(model.named_parameters())
    matrices = [weights.pop(n) for n, w in list(weights.items()) if w.dim() == 2 and ".layer" in n]
    return [
        torch.optim.Muon(matrices, lr=LEARNING_RATE),
        torch.optim.AdamW(weights.values(), lr=LEARNING_RATE),
    ]


def accelerate_script(workload: Workload, args: argparse.Namespace) -> Contender:
    """What a user would write. mylaunch and its config do the rest."""
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=workload.micro_batches)
    model = workload.build()
    optimizers = optimizers_for(model, args.contender.rpartition("-")[2])
    model, *optimizers = accelerator.prepare(model, *optimizers)

    def step(batch: Batch, is_last: bool) -> torch.Tensor:
        with accelerator.accumulate(model):
            loss = workload.loss(model, batch)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), CLIPPING)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return loss

    return model, step


def stock(workload: Workload, args: argparse.Namespace) -> Contender:
    """DeepSpeed alone, with the sizes that accelerate and the Trainer put in for `auto`."""
    import deepspeed
    import torch._dynamo  # its first import fails inside an open Init
    from accelerate.utils import compile_regions_deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    hidden = workload.config["hidden_size"]
    config = {
        "train_micro_batch_size_per_gpu": workload.sequences,
        "gradient_accumulation_steps": workload.micro_batches,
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
    optimizer = torch.optim.AdamW(trained(model), lr=LEARNING_RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if args.contender == "accelerate-regional":
        # All that `Accelerator.prepare` does for it. On CPUs accelerate alone finds no ranks.
        compile_regions_deepspeed(engine.module, backend="inductor")
    elif args.contender != "stock-eager":
        engine.compile(backend="inductor")

    def step(batch: Batch, is_last: bool) -> torch.Tensor:
        loss = workload.loss(engine, batch, use_cache=False)
        engine.backward(loss)
        engine.step()
        return loss

    return engine, step


def compiled_for_training(forward: Any) -> Any:
    """With a key-value cache each layer would need a graph of its own."""
    compiled = torch.compile(forward)
    return lambda *a, **k: (forward if k.get("past_key_values") is not None else compiled)(*a, **k)


def without_padding() -> Any:
    """TRL's `padding_free` joins a batch's texts into one row."""
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    collator = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)

    def collate(batch: Batch) -> Batch:
        names, lengths = ("input_ids", "labels"), batch["attention_mask"].sum(1).tolist()
        texts = [
            {n: batch[n][row, :end].tolist() for n in names} for row, end in enumerate(lengths)
        ]
        joined = collator(texts)
        return {name: joined[name].to(DEVICE) for name in (*names, "position_ids")}

    return collate


def plain_torch(workload: Workload, args: argparse.Namespace) -> Contender:
    """FSDP2 as it comes or with all that memory can buy, or no sharding and no recompute."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    dist.init_process_group("nccl" if ON_GPU else "gloo")
    is_at_its_best = args.contender in ("fsdp2-best", "fsdp2-padding-free")
    collate = without_padding() if args.contender == "fsdp2-padding-free" else dict
    with DEVICE:
        model = workload.build(checkpointed=args.contender == "fsdp2")
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    blocks = attrgetter(workload.blocks)(model.get_base_model() if workload.adapter else model)
    for block in blocks:
        block.forward = compiled_for_training(block.forward)
    if model.config.vocab_size >= 10_000:  # as `tuning.loss` does
        base = model.get_base_model() if workload.adapter else model
        base.loss_function = torch.compile(base.loss_function)
    if args.contender != "unsharded":
        policy = MixedPrecisionPolicy(torch.bfloat16 if args.dtype == "bf16" else None)
        mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
        for module in (*blocks, model):
            options = {"reshard_after_forward": False} if is_at_its_best else {}
            fully_shard(module, mesh=mesh, mp_policy=policy, **options)
    elif args.dtype == "bf16":
        model.bfloat16()
    optimizer = torch.optim.AdamW(trained(model), lr=LEARNING_RATE, fused=True)

    def step(batch: Batch, is_last: bool) -> torch.Tensor:
        if is_at_its_best:
            model.set_requires_gradient_sync(is_last)
            model.set_reshard_after_backward(is_last)
        loss = workload.loss(model, collate(batch), use_cache=False)
        (loss / workload.micro_batches).backward()
        if is_last:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return model, step


BUILDERS = {"mylaunch": accelerate_script, "fsdp2": plain_torch, "unsharded": plain_torch}


def timed(step: Step, batches: list[Batch]) -> tuple[float, int, float]:
    """The seconds of a step, the bytes that all ranks sent over loopback, and its last loss."""
    dist.barrier()
    began, sent = time.perf_counter(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    losses = [step(batch, batch is batches[-1]).item() for batch in batches]
    if ON_GPU:
        torch.cuda.synchronize()
    dist.barrier()
    seconds = time.perf_counter() - began
    return seconds, psutil.net_io_counters(pernic=True)["lo"].bytes_sent - sent, losses[-1]


def generation(model: Any, workload: Workload) -> Step:
    """It makes the batch longer, in place."""

    def generate(batch: Batch, is_last: bool) -> torch.Tensor:
        options = dict.fromkeys(("min_new_tokens", "max_new_tokens"), workload.generated)
        ids, unwrapped = batch["input_ids"], getattr(model, "module", model)
        ids = unwrapped.generate(
            ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options
        )
        batch["input_ids"] = batch["labels"] = ids
        return ids.sum()

    return generate


def scored_first(model: Any, step: Step) -> Step:
    def score_and_train(batch: Batch, is_last: bool) -> torch.Tensor:
        with torch.no_grad():
            model(**batch, use_cache=False)
        return step(batch, is_last)

    return score_and_train


def print_profile(step: Step, batches: list[Batch]) -> None:
    with torch.profiler.profile() as profile:
        seconds, *_ = timed(step, batches)
    if RANK == 0:
        order = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
        print(f"a step of {seconds:.3f} s")
        print(profile.key_averages().table(sort_by=order, row_limit=25))


def measure(args: argparse.Namespace) -> dict[str, Any]:
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dtype = torch.bfloat16 if args.dtype == "bf16" else torch.float32
    workload = replace(WORKLOADS[args.workload], dtype=dtype)
    torch.manual_seed(0)
    model, step = BUILDERS.get(args.contender.partition("-")[0], stock)(workload, args)
    torch.backends.cuda.matmul.allow_tf32 = True  # accelerate turns it on with compile
    generator = torch.Generator().manual_seed(RANK)

    def batches() -> list[Batch]:
        made = (workload.batch(generator) for _ in range(workload.micro_batches))
        return [{name: value.to(DEVICE) for name, value in batch.items()} for batch in made]

    masks: list[torch.Tensor] = []

    def whole_step() -> tuple[float, int, float, float, int]:
        data = batches()
        masks.extend(
            batch["attention_mask"].flatten() for batch in data if "attention_mask" in batch
        )
        if not workload.generated:
            return *timed(step, data), 0, 0
        generating, generate_sent, _ = timed(generation(model, workload), data)
        training = scored_first(model, step)
        seconds, sent, loss = timed(training, data) if workload.trains else (0, 0, 0)
        return generating + seconds, generate_sent + sent, loss, generating, generate_sent

    measured = (whole_step() for _ in range(args.steps))
    seconds, sent, losses, generating, generate_sent = zip(*measured, strict=True)
    if args.profile:
        print_profile(step, batches())
    counters = torch._dynamo.utils.counters
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "seconds": seconds,
        "sent_bytes": sent[-1],
        "generate_seconds": generating,
        "generate_sent_bytes": generate_sent[-1],
        "losses": losses,
        "padding": 1 - torch.cat(masks).float().mean().item() if masks else 0,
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
