"""Step time and peak memory of each rank, as a picture."""

from pathlib import Path

from ..errors import Refusal
from .directory import RunDirectory
from .report import ranks_of

MOST_IN_LEGEND = 8


def draw(run: RunDirectory, file: Path) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter
    except ImportError:
        raise Refusal("--plot needs matplotlib. Install it: pip install matplotlib") from None
    ranks = [(record, steps) for record, steps in ranks_of(run) if steps]
    if not ranks:
        raise Refusal(f"{run.path} has no steps to plot.")

    figure = Figure(figsize=(8, 6), layout="constrained")
    times, memory = figure.subplots(2, sharex=True)
    for record, steps in ranks:
        numbers, label = range(1, len(steps) + 1), f"rank {record.rank}"
        style = {"linewidth": 1, "marker": "." if len(steps) < 200 else None}
        times.plot(numbers, [step.seconds for step in steps], label=label, **style)
        memory.plot(numbers, [step.peak_bytes / 2**20 for step in steps], **style)
    compiled = [(n, s.seconds) for n, s in enumerate(ranks[0][1], start=1) if s.compile_seconds]
    if compiled:
        times.plot(*zip(*compiled, strict=True), "ko", fillstyle="none", label="step that compiled")
    # On a linear scale a step that compiles flattens all the others.
    times.set(title=run.path.name, ylabel="step time (s)", yscale="log")
    times.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=FormatStrFormatter("%g"),
        minor_formatter=NullFormatter(),
    )
    memory.set(xlabel="step", ylabel=f"peak {ranks[0][0].memory_kind} memory (MiB)")
    memory.set_ylim(0, memory.get_ylim()[1] * 1.1)
    memory.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(ranks) <= MOST_IN_LEGEND:
        times.legend()
    for axes in (times, memory):
        axes.grid(alpha=0.3)
    try:
        figure.savefig(file, dpi=120)
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot write the plot {file}: {error}") from None
