"""train.py's habits without its cost: gloo, a DataLoader worker, checkpoints, saving on a signal.

It takes the same --steps, --save-every and --output, and prints the same `step N loss X` lines.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

STEP_SECONDS = 0.05


def whole_checkpoints(output):
    folders = [path for path in output.glob("step-*") if path.suffix != ".partial"]
    return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")))


def save(output, step, shard):
    partial = output / f"step-{step}.partial"
    partial.mkdir(parents=True, exist_ok=True)
    torch.save({"step": step, "shard": shard}, partial / f"rank-{dist.get_rank()}.pt")
    time.sleep(STEP_SECONDS)
    dist.barrier()
    if dist.get_rank() == 0:
        partial.rename(output / f"step-{step}")
        for old in whole_checkpoints(output)[:-2]:
            shutil.rmtree(old)
    dist.barrier()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--save-every", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    asked = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: asked.append(number))

    dist.init_process_group("gloo")
    rank, state = dist.get_rank(), {"step": 0, "shard": torch.ones(4)}
    if found := whole_checkpoints(args.output):
        state = torch.load(found[-1] / f"rank-{rank}.pt")
    shard, steps = state["shard"], range(state["step"] + 1, args.steps + 1)
    for batch in DataLoader(steps, num_workers=1):
        step = int(batch)
        shard = torch.sin(shard * (rank + 2) + step)
        shared = torch.tensor([shard.square().mean(), asked[0] if asked else 0])
        gathered = [torch.empty(2) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, shared)
        loss, stop = sum(row[0] for row in gathered), int(max(row[1] for row in gathered))
        if rank == 0:
            os.write(1, f"step {step} loss {loss:.6f}\n".encode())
        if stop or step % args.save_every == 0:
            save(args.output, step, shard)
        if stop:
            sys.exit(128 + stop)
        time.sleep(STEP_SECONDS)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
