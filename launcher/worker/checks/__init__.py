"""The checks that need torch or DeepSpeed. They run in each rank, and in `explain`."""

from ...config.contradictions import settle
from ...config.findings import Findings
from ...config.settings import Settings


def check(
    settings: Settings, *, world_size: int | None, device: str | None
) -> tuple[Settings, list[str]]:
    """The cleaned settings and the warnings, or a refusal that lists every mistake."""
    findings = Findings()
    settings = settle(settings, findings)
    findings.raise_problems()
    return settings, findings.notes
