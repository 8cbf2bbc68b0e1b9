"""What is known of a job's nodes: the user's `launch` settings, and what a scheduler granted."""

from dataclasses import dataclass, replace
from typing import Any

from ..config.plan import Job
from ..config.settings import Setting
from ..console import say
from ..errors import Refusal

KEYS = ("nproc_per_node", "nnodes", "node_rank", "rdzv_endpoint", "hostfile", "num_processes")


@dataclass(frozen=True)
class Layout:
    # By the name of the `launch` key. Only those that somebody has given a value.
    settings: dict[str, Setting]
    # Host names by node rank, where the scheduler or a hostfile gives them.
    hosts: tuple[str, ...] = ()
    # This node's CUDA_VISIBLE_DEVICES, where --include or --exclude has chosen them.
    devices: str | None = None

    @classmethod
    def of(cls, job: Job) -> "Layout":
        found = {name: job.plan.settings.get(("launch", name)) for name in KEYS}
        return cls({name: s for name, s in found.items() if s and s.explicit and not s.fallback})

    def given(self, name: str) -> Setting | None:
        return self.settings.get(name)

    def forced(self, name: str) -> Any:
        """The value that a flag or --set gave to this key, or None."""
        setting = self.given(name)
        return setting.value if setting and setting.forced else None

    @property
    def nnodes(self) -> int:
        setting = self.given("nnodes")
        return setting.value if setting else 1

    def without(self, *names: str) -> "Layout":
        return replace(self, settings={n: s for n, s in self.settings.items() if n not in names})

    def with_total_shared(self) -> "Layout":
        """`--num_processes` counts all nodes, whose number is known only now."""
        if not (total := self.given("num_processes")):
            return self
        each, rest = divmod(total.value, self.nnodes)
        if rest:
            raise Refusal(
                f"launch.num_processes is {total}, and does not divide among the nodes, "
                f"{self.given('nnodes')}. Use a multiple of {self.nnodes}, or fewer nodes."
            )
        settings = self.without("num_processes").settings
        return replace(self, settings=settings | {"nproc_per_node": replace(total, value=each)})

    def granted(self, source: str, *, quiet: bool = False, **values: Any) -> "Layout":
        """With a scheduler's values. They beat a file's, and flags beat them."""
        settings = dict(self.settings)
        for name, value in values.items():
            if value is None:
                continue
            old, new = self.given(name), Setting(value, source)
            winner, loser = (old, new) if old and old.forced else (new, old)
            if loser and loser.value != winner.value and not quiet:
                say(f"launch.{name}: {winner} overrides {loser}")
            settings[name] = winner
        return replace(self, settings=settings)
