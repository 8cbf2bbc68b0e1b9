"""Where a job's time goes, over all its ranks, and what to change where one part is large."""

import statistics
from typing import Any

from .records import Record

PARTS = {
    "data": "data loading and the script's own code",
    "compute": "compute",
    "waiting": "waiting for other ranks",
    "optimizer": "the optimizer",
}
# From these shares on, a change is worth a user's time.
LARGE, MUCH_PADDING, SLOW_RANK = 0.2, 0.2, 1.15


def time_split(records: list[Record]) -> dict[str, Any] | None:
    splits = {record.rank: record.split for record in records if record.split}
    if not splits:
        return None
    seconds = {part: statistics.mean(getattr(s, part) for s in splits.values()) for part in PARTS}
    # All ranks take as long as the slowest. It is the one that waits least.
    busy = {rank: split.seconds - split.waiting for rank, split in splits.items()}
    slowest = max(busy, key=lambda rank: busy[rank])
    others = [value for rank, value in busy.items() if rank != slowest] or [busy[slowest]]
    counted = [(s.tokens, s.padding) for s in splits.values() if s.tokens and s.padding is not None]
    tokens = sum(real for real, _ in counted)
    places = sum(real / (1 - padding) for real, padding in counted)
    split = {
        "steps": min(split.steps for split in splits.values()),
        "seconds": seconds,
        "slowest_rank": slowest,
        "slowest_over_others": busy[slowest] / statistics.median(others),
        "tokens_per_second": tokens / sum(seconds.values()) if counted else None,
        "padding": 1 - tokens / places if counted else None,
    }
    return split | {"advice": _advice(split, next(r for r in records if r.rank == slowest))}


def _advice(split: dict[str, Any], slowest: Record) -> list[str]:
    total = sum(split["seconds"].values())
    is_large = {part: seconds > LARGE * total for part, seconds in split["seconds"].items()}
    zero, own = slowest.deepspeed.get("zero_optimization", {}), slowest.split
    advice = []
    if is_large["data"] or (own and own.data > LARGE * total):
        advice.append(
            "Data loading is slow. Give the DataLoader workers (num_workers, or the Trainer's "
            "dataloader_num_workers), tokenize before the job, and log less often."
            if slowest.has_a_data_loader
            else "The script's own code between two batches is slow. Make the batches before the "
            "job, and log less often."
        )
    if split["slowest_over_others"] > SLOW_RANK and is_large["waiting"]:
        advice.append(
            f"The others wait for rank {slowest.rank}. Give all ranks batches of similar length, "
            "as the Trainer's train_sampling_strategy=batch_rebalance does, and check "
            "that rank's device and what it alone does."
        )
    elif is_large["waiting"]:
        more = "Raise memory_budget" if slowest.budget else "Set memory_budget: auto"
        budget = slowest.budget
        is_all_kept = budget and (budget.is_auto or all(s.count == s.of for s in budget.spent))
        first = "T" if is_all_kept or zero.get("stage") != 3 else f"{more}, or t"
        advice.append(f"Transfers are slow. {first}ake more or larger micro-batches a step.")
    if is_large["optimizer"]:
        is_offloaded = (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
        first = "Turn offload_optimizer off if memory allows, or take" if is_offloaded else "Take"
        advice.append(f"The optimizer is slow. {first} more micro-batches a step.")
    if (split["padding"] or 0) > MUCH_PADDING:
        advice.append(
            "Much of each batch is padding. Pad to a batch's longest sample, group samples by "
            "length, or pack them (DataCollatorWithFlattening, or TRL's packing=True)."
        )
    return advice


def as_lines(split: dict[str, Any]) -> list[str]:
    total = sum(split["seconds"].values())
    basis = "one step" if split["steps"] == 1 else f"medians of {split['steps']} steps"
    lines = [f"a step takes {total:.3g} s ({basis}, mean of the ranks):"]
    lines += [f"  {s / total:4.0%}  {PARTS[part]}" for part, s in split["seconds"].items()]
    lines.append(
        f"slowest: rank {split['slowest_rank']}, busy for "
        f"{split['slowest_over_others']:.2f}x as long as the others"
    )
    if split["tokens_per_second"]:
        lines.append(
            f"{split['tokens_per_second']:,.0f} tokens a second, without padding; "
            f"{split['padding']:.0%} of each batch is padding"
        )
    return lines + [f"advice: {line}" for line in split["advice"]]
