"""A rank's record in a few lines: the closing summary, and the head of `mylaunch report`."""

import json

from .records import Blocks, Budget, Record, Step, of_the_job, steady_seconds

BOUGHT = {
    "weights": "weights kept gathered",
    "gradients": "one reduce a step",
    "activations": "activations kept",
}


def summary_lines(record: Record, steps: list[Step]) -> list[str]:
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
    lines += [_budget_line(record.budget)] if record.budget else []
    return lines + [f"warning: {warning}" for warning in warnings(record)]


def _budget_line(budget: Budget) -> str:
    parts = []
    for spent in budget.spent:
        if spent.of or spent.limit:
            amount = f"{spent.bytes >> 20} MiB on {BOUGHT[spent.kind]}"
            share = f"{spent.count} of {spent.of} modules" if spent.of else "none"
            parts.append(
                f"{amount} ({share}{f', limited by {spent.limit}' if spent.limit else ''})"
            )
    frugal = f", frugal need {budget.frugal >> 20} MiB" if budget.frugal else ""
    spending = ", ".join(parts) or "nothing to spend it on"
    return f"memory budget {budget.limit >> 20} MiB{frugal}: {spending}"


def warnings(record: Record) -> list[str]:
    found = record.eager + [_shortfall(b) for b in record.blocks if b.in_parts or b.eager]
    explained = any(blocks.cause for blocks in record.blocks)
    if (record.engine_block or {}).get("enabled") and not (record.graphs or explained):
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
