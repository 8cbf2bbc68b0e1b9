"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    # "warning": some jobs fail or run slowly. "fatal": no job could run.
    level: Literal["ok", "warning", "fatal"] = "ok"
    fix: str = ""

    def __str__(self) -> str:
        line = f"{self.level:<8} {self.subject:<16} {self.state}"
        return f"{line}\n{'':<26}Fix: {self.fix}" if self.fix else line
