"""A rank's record in a few lines: the closing summary, and the head of `mylaunch report`."""

import json
import math

from .records import Blocks, Budget, Record, Step, of_the_job, steady_seconds

PURPOSES = {
    "weights": "keeping whole weights, to send them less often",
    "gradients": "adding up gradients here, to send them once a step",
    "activations": "keeping activations, to skip their recompute",
}


def summary_lines(record: Record, steps: list[Step], *, is_running: bool = False) -> list[str]:
    steps = of_the_job(steps)
    engine, init = json.dumps(record.engine_block), json.dumps(record.init_block)
    if init == engine:
        lines = [f"compile block of zero.Init and the engine: {engine}"]
    else:
        before = f"zero.Init: {init}" if record.init_block else "no zero.Init"
        lines = [f"compile block of the engine: {engine} ({before})"]
    stage = record.deepspeed.get("zero_optimization", {}).get("stage")
    clipping = record.deepspeed.get("gradient_clipping") or "off"
    lines.append(
        f"ZeRO stage {stage}, gradient clipping {clipping}; "
        f"compiled: {'; '.join(record.compiled) or 'nothing'}"
    )
    cached = f" ({record.cache_hits} from the cache)" if record.cache_hits else ""
    lines.append(
        f"graphs {record.graphs}, breaks {record.breaks}, recompiles {record.recompiles}, "
        f"compile time {record.compile_seconds:.1f} s{cached}"
    )
    steady = steady_seconds(steps)
    times = [f"steps {len(steps)}"]
    times += [f"first {steps[0].seconds:.3g} s"] if steps else []
    times += [f"then {steady:.3g} s each (median)"] if steady else []
    lines.append(
        f"{', '.join(times)}; peak {record.memory_kind} memory {record.peak_bytes / 2**20:.0f} MiB"
    )
    lines += _budget_lines(record.budget) if record.budget else []
    found = warnings(record, may_yet=is_running and not steps)
    return lines + [f"warning: {warning}" for warning in found]


def _budget_lines(budget: Budget) -> list[str]:
    need = (
        f"training needs {budget.frugal >> 20} MiB of it" if budget.frugal else "not measured yet"
    )
    lines = []
    for spent in budget.spent:
        if spent.count:
            more = f"; {spent.limit} allows no more" if spent.limit else ""
            share = f"{spent.count} of {spent.of} modules{more}"
            lines.append(f"  {math.ceil(spent.bytes / 2**20)} MiB {PURPOSES[spent.kind]} ({share})")
        elif spent.limit:
            lines.append(f"  {spent.limit} rules out {PURPOSES[spent.kind]}")
    is_spent = any(spent.count for spent in budget.spent)
    rest = "Spare memory makes it faster:" if is_spent else "No spare memory is in use."
    return [f"memory budget {budget.limit >> 20} MiB; {need}. {rest}", *lines]


def warnings(record: Record, *, may_yet: bool = False) -> list[str]:
    """`may_yet` if the job is still before the end of its first step, and so may yet compile."""
    found = record.eager + [_shortfall(b) for b in record.blocks if b.in_parts or b.eager]
    explained = any(blocks.cause for blocks in record.blocks)
    if (record.engine_block or {}).get("enabled") and not (record.graphs or explained or may_yet):
        found.append(
            "Compile was asked for, but nothing compiled. Either the model never ran, or "
            "TORCH_COMPILE_DISABLE or TORCHDYNAMO_DISABLE is set."
        )
    if record.recompile_limit_hit:
        found.append(
            "The recompile limit was hit, so some calls ran eager. `mylaunch report` gives the "
            "reasons; for varying shapes, set dynamo.dynamic to true."
        )
    return found


def _shortfall(blocks: Blocks) -> str:
    ways = {"compiled only in parts": blocks.in_parts, "eager in some or all calls": blocks.eager}
    counts = " and ".join(f"{count} ran {way}" for way, count in ways.items() if count)
    line = f"Of {blocks.count} x {blocks.name}, {counts}."
    if blocks.cause:
        place = f" at {blocks.cause.place}" if blocks.cause.place else ""
        line += f" The cause{place}: {blocks.cause.text.rstrip('.')}."
    return line
