"""Why an attempt ended: what the launcher prints last, and what `report` reads back."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..codec import from_data
from .directory import FORMAT, RunDirectory, read_json, write_json


@dataclass(frozen=True)
class Cause:
    # exception, refusal, exit, signal, hang, early-exit, lost-node, join, stopped or launcher
    kind: str
    status: int
    headline: str
    host: str | None = None
    rank: int | None = None
    # The innermost frame of the user's own code, as "file:line in function".
    location: str | None = None
    message: str = ""
    stack: list[str] = field(default_factory=list)
    others: str = ""
    hint: str = ""
    log: str | None = None

    def render(self) -> str:
        body = [
            *self.stack,
            *([f"at {self.location}"] if self.location and not self.stack else []),
            *self.message.splitlines(),
            self.others,
            self.hint,
            f"log: {self.log}" if self.log else "",
        ]
        return "\n".join([self.headline, *(f"  {line}" for line in body if line)])


def record_end(run: RunDirectory, attempt: int, node: int, cause: Cause | None) -> None:
    # Nodes that lose each other record different causes, and may share the directory.
    name = f"end-node-{node}.json" if node else "end.json"
    end = {
        "format": FORMAT,
        "status": cause.status if cause else 0,
        "cause": cause and asdict(cause),
    }
    write_json(run.attempt_dir(attempt) / name, end)


def exit_status(run: RunDirectory, attempt: int | None = None) -> int | None:
    """The status of an attempt, by default the last. None if nobody has seen it end."""
    return _end(run, attempt).get("status")


def root_cause(run: RunDirectory, attempt: int | None = None) -> Cause | None:
    """Why an attempt failed, by default the last. None if it did not."""
    try:
        return from_data(Cause, _end(run, attempt)["cause"])
    except (KeyError, ValueError):
        return None


def _end(run: RunDirectory, attempt: int | None) -> dict[str, Any]:
    folder = run.attempt_dir(max(run.attempts(), default=0) if attempt is None else attempt)
    files = [folder / "end.json", *sorted(folder.glob("end-node-*.json"))]
    return next(filter(None, map(read_json, files)), {})
