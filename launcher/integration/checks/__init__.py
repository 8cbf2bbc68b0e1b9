"""The checks that need torch or DeepSpeed. They run in each rank, and in `explain`.

A config may be incomplete here, since the script can add to it, so nothing is refused for what is
absent or `auto`.
"""

import contextlib
import logging
from collections.abc import Iterator

from ...config.batches import check_batches
from ...config.contradictions import settle
from ...config.findings import Findings
from ...config.settings import Settings, below
from ...errors import Refusal
from .compile import check_compile


def check(
    settings: Settings, *, world_size: int | None, device: str | None
) -> tuple[Settings, list[str]]:
    """The cleaned settings and the warnings, or a refusal that lists every mistake.

    None stands for a world size or a device that is not known yet.
    """
    findings = Findings()
    settings, refusal = settle(settings, findings), Refusal
    if below(settings, "deepspeed"):
        with quiet():
            from .deepspeed_keys import check_keys
            from .deepspeed_parser import RefusedConfig, check_by_parsing

            settings, refusal = check_keys(settings, findings), RefusedConfig
            check_by_parsing(settings, findings)
        check_batches(settings, world_size, findings)
    check_compile(settings, device, findings)
    findings.raise_problems(refusal)
    return settings, list(dict.fromkeys(findings.notes))


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """DeepSpeed logs to stdout, and the engine will repeat its warnings about the config."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
