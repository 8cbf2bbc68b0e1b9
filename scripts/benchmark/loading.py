"""The start from a checkpoint of 1B weights in bf16. Run as a script, this is one rank of that."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from launching import CONFIG, TORCHRUN, on_link
from workloads import LLAMA_3_2_1B, in_4_bits

CONTENDERS = ("stock-eager", "mylaunch", "fsdp2", "unsharded")


def load(work: str, contender: str, folder: str) -> Any:
    """Each returns a function, so that imports and the ranks' meeting are not timed."""
    import deepspeed
    import torch._dynamo  # its first import fails inside an open Init
    from transformers import LlamaForCausalLM

    options = in_4_bits() if work == "load4bit" else {"dtype": torch.bfloat16}
    held: Any = None
    if contender == "mylaunch":
        from accelerate import Accelerator

        held = Accelerator()
    elif contender == "stock-eager":
        from transformers.integrations import HfDeepSpeedConfig

        config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
        held = HfDeepSpeedConfig(config | {"zero_optimization": {"stage": 3}})
    deepspeed.init_distributed()
    if work == "load4bit":
        import bitsandbytes  # noqa: F401

    def from_pretrained() -> Any:
        model = LlamaForCausalLM.from_pretrained(folder, **options)
        if contender == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            for module in (*model.model.layers, model):
                fully_shard(module)
        elif contender == "unsharded":  # transformers only maps the files
            model.to(deepspeed.get_accelerator().current_device_name())._apply(torch.clone)
        return model, held

    return from_pretrained


def one_rank(work: str, contender: str, folder: str) -> None:
    """The peak is of the memory that is this rank's alone, and leaves out the mapped files."""
    from_pretrained, process, sizes = load(work, contender, folder), psutil.Process(), []

    def watch() -> None:
        while True:
            sizes.append((memory := process.memory_info()).rss - memory.shared)
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    torch.distributed.barrier()
    began, sent = time.perf_counter(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    model = from_pretrained()
    torch.distributed.barrier()
    seconds = time.perf_counter() - began
    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - sent
    found = {"seconds": seconds, "sent": sent, "peak": max(sizes) - sizes[0]}
    Path(folder, f"rank-{os.environ['RANK']}.json").write_text(json.dumps(found))
    del model


def run_once(
    work: str, contender: str, folder: str, ranks: int, link: str | None
) -> dict[str, float]:
    ours = ["launcher", "--config", CONFIG, "--set=mixed_precision=bf16"]
    launcher = ours if contender == "mylaunch" else TORCHRUN
    command = [
        sys.executable,
        "-m",
        *launcher,
        "--nproc-per-node",
        ranks,
        __file__,
        work,
        contender,
        folder,
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    words = list(map(str, on_link(link, command)))
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, timeout=1800)
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stderr.decode()[-3000:]}")
    found = [json.loads(Path(folder, f"rank-{n}.json").read_text()) for n in range(ranks)]
    return {key: max(rank[key] for rank in found) for key in found[0]}


def compete(work: str, contenders: list[str], ranks: int, rounds: int, link: str | None) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    names = [name for name in CONTENDERS if name in contenders]
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("meta"):
            model = LlamaForCausalLM(LlamaConfig(**LLAMA_3_2_1B)).bfloat16()
        model.to_empty(device="cpu").tie_weights()
        model.save_pretrained(folder)
        size = sum(weight.nbytes for weight in model.parameters())
        if work == "load4bit":  # a layer's matrices take a quarter
            size -= sum(w.nbytes for w in model.model.layers.parameters() if w.dim() == 2) * 3 // 4
        del model
        for number in range(rounds):
            for name in names[:: -1 if number % 2 else 1]:
                runs[name].append(run_once(work, name, folder, ranks, link))
    print(f"\n{work}, {size >> 20} MiB, {ranks} ranks{f', at {link}' if link else ''}\n")
    print("| | s (range) | sent, in models | a rank's peak, in shares |\n" + "|---" * 4 + "|")
    for name, own in runs.items():
        seconds = [run["seconds"] for run in own]
        sent, peak = (max(run[key] for run in own) / size for key in ("sent", "peak"))
        times = f"{statistics.median(seconds):.3g} ({min(seconds):.3g}-{max(seconds):.3g})"
        print(f"| {name} | {times} | {sent:.3f} | {peak * ranks:.2f} |", flush=True)


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
