"""An estimate as one screen of text, the verdict first."""

import textwrap

from ..runs.records import Spent
from ..runs.summary import PURPOSES
from . import verdict as model
from .remedies import Suggestion
from .trial import has_triton
from .verdict import MOMENTS, Verdict, size

WIDTH = 100
PARTS = {
    "buffers": "buffers: gathered weights, and what is on its way",
    "allocator": "lost between the allocator's blocks",
    "cuda": "allowance for CUDA and NCCL",
}


def rounded(number: float) -> str:
    return f"{float(f'{number:.2g}'):,g}"


def span(seconds: list[float]) -> str:
    units: list[tuple[str, float]] = [
        ("days", 86400),
        ("h", 3600),
        ("min", 60),
        ("s", 1),
        ("ms", 1e-3),
    ]
    name, unit = next((u for u in units if seconds[1] >= 3 * u[1]), units[-1])
    return " to ".join(rounded(end / unit) for end in seconds) + f" {name}"


def as_text(verdict: Verdict) -> str:
    target, parts = verdict.target, verdict.parts
    lines = [verdict.headline]
    if verdict.is_short_of_host:
        lines.append(f"A node needs {size(verdict.host)} of its {size(target.host_bytes or 0)}.")
    elif verdict.fits == "marginal":
        lines += textwrap.wrap(f"Why: {'; '.join(verdict.doubts)}.", WIDTH)
    lines += [f"  {size(n):>11}  {PARTS.get(name, name)}" for name, n in parts.items() if n >> 19]
    lines.append("")
    for label, text in _facts(verdict):
        indents = {"initial_indent": f"{label:<9}", "subsequent_indent": " " * 9}
        lines += textwrap.wrap(text, WIDTH, break_on_hyphens=False, **indents)  # type: ignore[arg-type]
    return "\n".join(lines)


def _facts(verdict: Verdict) -> list[tuple[str, str]]:
    seen, by_moment = verdict.seen, verdict.host_by_moment
    host = f"{size(verdict.host)} a node, {MOMENTS[max(by_moment, key=by_moment.__getitem__)]}"
    disk = f"{size(seen.checkpoint_bytes)} a checkpoint, {size(seen.model_bytes)} the model alone"
    facts = [("Batch", _batch(verdict)), ("Budget", _budget(verdict))]
    facts += [("Host", host), ("Disk", disk), ("Time", _time(verdict))]
    facts += [("Compile", _compile(verdict)), *(("Warning", text) for text in seen.warnings)]
    if seen.is_bf16 and not verdict.target.card.has_bf16:
        facts.append(("Warning", f"A {verdict.target.card.name} has no bf16. Use fp16."))
    assumed = list(seen.assumptions)
    if verdict.target.is_count_assumed:
        assumed.append(f"A node has {verdict.target.per_node} GPUs; --nproc-per-node changes that.")
    if missing := [name for name in ("evaluation", "saving") if name not in seen.moments]:
        assumed.append(f"The script came to no {' and no '.join(missing)} in these steps.")
    assumed.append("Reserved memory and time are a model's, which no real GPU has checked.")
    return [fact for fact in [*facts, ("Assumed", " ".join(assumed))] if fact[1]]


def _batch(verdict: Verdict) -> str:
    seen = verdict.seen
    if not seen.batch:
        return ""
    text = f"The verdict is for {' x '.join(f'{n:,}' for n in seen.batch)}, the largest "
    if not seen.samples_seen:
        return f"{text}of the first batches. Later ones may be larger."
    if seen.samples_seen == seen.samples:
        return f"{text}that all {seen.samples:,} samples give."
    return f"{text}that {seen.samples_seen:,} of {seen.samples:,} samples give."


def _use(spent: Spent) -> str:
    purpose = PURPOSES[spent.kind].partition(",")[0]
    # A block's activations are priced at an upper bound until a job has kept them once.
    may_be_more = spent.kind == "activations" and spent.count < spent.of
    count = f"at least {spent.count}" if may_be_more else spent.count
    return f"{size(spent.bytes)} on {purpose} ({count} of {spent.of} modules)"


def _budget(verdict: Verdict) -> str:
    seen = verdict.seen
    if not seen.budget_limit or verdict.fits == "no":
        return ""
    uses = [_use(spent) for spent in seen.kept if spent.count]
    spending = f"spends {', '.join(uses)}" if uses else "spends nothing on speed"
    return f"That is the least that the job needs. Within {size(seen.budget_limit)}, it {spending}."


def _time(verdict: Verdict) -> str:
    seen, steps = verdict.seen, verdict.seen.planned_steps
    if not seen.steps:
        return ""
    seconds = verdict.step_seconds
    job = f", {span([steps * end for end in seconds])} for {steps:,} steps" if steps else ""
    shares = " to ".join(f"{share:.0%}" for share in reversed(model.SHARE_OF_PEAK_FLOPS))
    links = " to ".join(f"{gb:g}" for gb in sorted(set(verdict.bandwidths())))
    host = ""
    if seen.offloads:
        rates = " to ".join(map(str, reversed(model.GB_TO_THE_HOST)))
        host = f", and copies {size(seen.step_work.copied)} to and from the host at {rates} GB/s"
    return (
        f"{span(seconds)} a step{job}, without compiles, evaluations and saves. A rank computes "
        f"{rounded(seen.step_work.flops / 1e12)} TFLOP at {shares} of the card's peak, and sends "
        f"{size(verdict.sent)} at {links} GB/s{host}."
    )


def _compile(verdict: Verdict) -> str:
    seen = verdict.seen
    if not (seen.graphs or seen.wants_inductor):
        return "off"
    text = f"{'; '.join(seen.compiled) or 'nothing'}; graphs {seen.graphs}, breaks {seen.breaks}."
    if seen.wants_inductor and not has_triton():
        text += (
            " Triton is missing, so this ran without Inductor's kernels, which need less memory."
        )
    return text


def suggestions_as_text(verdict: Verdict, suggestions: list[Suggestion]) -> str:
    if not suggestions:
        return "\nNone of the changes that were tried fits." if verdict.fits == "no" else ""
    lines = ["", "What would fit, each checked by a run:" if verdict.fits == "no" else "Faster:"]
    for suggestion in suggestions:
        new, change = suggestion.verdict, suggestion.change
        facts = [size(new.peak) + " (marginal)" * (new.fits == "marginal")]
        facts += [f"{size(new.host)} a node"] if new.seen.offloads else []
        facts += [f"{span(new.step_seconds)} a step"]
        lines += [f"  {change.title}: {', '.join(facts)}", f"      {change.words}"]
    return "\n".join(lines)
