"""Whether what a trial has seen fits its target, and what it would cost."""

from dataclasses import dataclass
from typing import Any

from .cards import GIB
from .observation import Observation, Part
from .target import Target

# Above this share of a GPU or a node, the model's own error could decide.
MARGINAL_SHARE = 0.95
# What CUDA's and NCCL's libraries add to a process on the host.
HOST_ALLOWANCE = GIB
# Each is the fast end and the slow end of a step's time.
SHARE_OF_PEAK_FLOPS = 0.55, 0.3
GB_BETWEEN_NODES = 200, 25
GB_TO_THE_HOST = 50, 12
BILLIONS_STEPPED_ON_THE_HOST = 1, 0.2
HEADLINES = {"yes": "Fits", "marginal": "Marginal", "no": "Does not fit"}
MOMENTS = {
    "loading": "while loading",
    "forward": "in the forward",
    "backward": "in the backward",
    "step": "in the optimizer's step",
    "evaluation": "in an evaluation",
    "saving": "while saving",
    "between": "between two steps",
}


def size(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:.0f} MiB"


@dataclass(frozen=True)
class Verdict:
    seen: Observation
    target: Target

    @property
    def allocated(self) -> int:
        return max(peaks.allocated for peaks in self.seen.moments.values())

    @property
    def reserved(self) -> int:
        return max(self.allocated, *(peaks.reserved for peaks in self.seen.moments.values()))

    @property
    def peak(self) -> int:
        return self.reserved + self.target.allowance

    @property
    def moment(self) -> str:
        return max(self.seen.moments, key=lambda name: self.seen.moments[name].allocated)

    @property
    def parts(self) -> dict[str, int]:
        parts = {part.name.lower(): self.seen.parts[part] for part in Part}
        # An evaluation's outputs, whose growth has been carried on to its last batch.
        parts["logits"] += self.allocated - sum(parts.values())
        return parts | {"allocator": self.reserved - self.allocated, "cuda": self.target.allowance}

    @property
    def host_by_moment(self) -> dict[str, int]:
        """For a node. In a save only its first rank holds more than it does in training."""
        ranks, moments = self.target.per_node, self.seen.moments
        each = {n: p.host + self.seen.process_bytes + HOST_ALLOWANCE for n, p in moments.items()}
        node = {name: size * ranks for name, size in each.items()}
        if "saving" in each:
            others = min(each.get("forward", 0), each["saving"])
            node["saving"] = each["saving"] + others * (ranks - 1)
        return node

    @property
    def host(self) -> int:
        return max(self.host_by_moment.values())

    @property
    def is_short_of_gpu(self) -> bool:
        return self.seen.ooms > 0 or self.allocated + self.target.allowance > self.target.card.bytes

    @property
    def is_short_of_host(self) -> bool:
        return self.host > (self.target.host_bytes or self.host)

    @property
    def doubts(self) -> list[str]:
        """Why a job that did not run out of memory is only marginal."""
        doubts = [f"not in the figures: {what}" for what in self.seen.unsized]
        if self.seen.retries:
            doubts.append("the allocator has to empty its cache to find room")
        elif self.peak > MARGINAL_SHARE * self.target.card.bytes:
            doubts.append(f"less than {1 - MARGINAL_SHARE:.0%} of the GPU is left")
        if self.target.host_bytes and self.host > MARGINAL_SHARE * self.target.host_bytes:
            doubts.append(f"less than {1 - MARGINAL_SHARE:.0%} of the node's memory is left")
        return doubts

    @property
    def fits(self) -> str:
        if self.is_short_of_gpu or self.is_short_of_host:
            return "no"
        return "marginal" if self.doubts else "yes"

    @property
    def headline(self) -> str:
        card = self.target.card
        return (
            f"{HEADLINES[self.fits]}: a rank needs {size(self.peak)} of {size(card.bytes)} "
            f"{MOMENTS[self.moment]}, on {self.target.ranks} x {card.name}."
        )

    @property
    def sent(self) -> float:
        """By one rank in a step, if collectives go round a ring."""
        return self.seen.step_work.sent * (1 - 1 / self.target.ranks)

    def bandwidths(self) -> list[float]:
        link = self.target.card.link
        return [min(link, gb) for gb in GB_BETWEEN_NODES] if self.target.nodes > 1 else [link] * 2

    @property
    def step_seconds(self) -> list[float]:
        """At the fast end all traffic hides behind compute, and at the slow end none does."""
        work, card = self.seen.step_work, self.target.card
        at_peak = (work.flops - work.fp32_flops) / card.half_teraflops
        at_peak = (at_peak + work.fp32_flops / card.fp32_teraflops) / 1e12
        on_host = (
            self.seen.trained_weights / self.target.ranks * ("optimizer" in self.seen.offloads)
        )
        seconds = []
        combinations: list[Any] = [max, sum]
        for end, combine in enumerate(combinations):
            both = at_peak / SHARE_OF_PEAK_FLOPS[end], self.sent / self.bandwidths()[end] / 1e9
            offload = (
                work.copied / GB_TO_THE_HOST[end] + on_host / BILLIONS_STEPPED_ON_THE_HOST[end]
            )
            seconds.append(combine(both) + offload / 1e9)
        return seconds

    def as_data(self) -> dict[str, Any]:
        seen, target = self.seen, self.target
        steps = seen.planned_steps
        return {
            "fits": self.fits,
            "doubts": self.doubts,
            "gpu": target.card.name,
            "gpu_bytes": target.card.bytes,
            "nodes": target.nodes,
            "ranks": target.ranks,
            "peak_allocated_bytes": self.allocated,
            "peak_reserved_bytes": self.reserved,
            "peak_moment": self.moment,
            "parts": self.parts,
            "allocated_by_moment": {name: peaks.allocated for name, peaks in seen.moments.items()},
            "host_bytes": self.host,
            "checkpoint_bytes": seen.checkpoint_bytes,
            "model_bytes": seen.model_bytes,
            "batch": seen.batch,
            "step_flops": seen.step_work.flops,
            "step_sent_bytes": self.sent,
            "step_seconds": self.step_seconds,
            "job_seconds": [steps * seconds for seconds in self.step_seconds] if steps else None,
            "graphs": seen.graphs,
            "breaks": seen.breaks,
            "budget_buys": [spent.model_dump() for spent in seen.kept],
            "assumptions": seen.assumptions,
            "warnings": seen.warnings,
        }
