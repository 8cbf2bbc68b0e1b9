"""The sbatch script of `mylaunch submit`, as a pure function of the job."""

import json
import math
import os
import re
import shlex
from pathlib import Path
from typing import Any

from ...config.plan import Job
from ...config.settings import dotted
from ...errors import Refusal
from ...redaction import holds_secret
from ..layout import Layout

FORMAT = 2
# The job's secrets go in this variable of sbatch's environment, and not in the script.
ENV_VARIABLE = "MYLAUNCH_SUBMITTED_ENV"
# Time to ask for the requeue, after the ranks have used up their grace.
REQUEUE_SECONDS = 10
_TASK_LAYOUT = {"ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus-per-task"}


def sbatch_options(job: Job) -> dict[str, Any]:
    """The user's `slurm` section, over what follows from the rest of the config."""
    launch, own = job.plan.config.launch, _own_options(job)
    options: dict[str, Any] = {
        "job-name": re.sub(r"\s", "_", job.script if job.is_module else Path(job.script).stem),
        "output": "slurm-%A_%a.out" if "array" in own else "slurm-%j.out",
    }
    if not _TASK_LAYOUT & own.keys():
        options["ntasks-per-node"] = 1
    if not {"ntasks", "nodelist", "gpus"} & own.keys():
        options["nodes"] = 1
    if launch.max_requeues:
        warning = math.ceil(launch.grace) + REQUEUE_SECONDS
        options |= {"requeue": True, "open-mode": "append", "signal": f"B:USR1@{warning}"}
        _check_requeue(own, warning)
    elif not own.get("requeue"):
        # Slurm's default is to run a job again from the start when one of its nodes fails.
        options["no-requeue"] = True
    # This variable would beat the script's own line, so it is read here and not passed on.
    options |= {"export": export} if (export := os.environ.get("SBATCH_EXPORT")) else {}
    options |= own
    if nnodes := Layout.of(job).given("nnodes"):
        if str(own.get("nodes", nnodes.value)) != str(nnodes.value) and not nnodes.forced:
            raise Refusal(
                f"launch.nnodes is {nnodes}, but slurm.nodes is "
                f"{job.plan.settings['slurm', 'nodes']}. Remove one."
            )
        options["nodes"] = nnodes.value
    if "export" in options and job.without_secrets()[1]:
        hidden = secret_exports(job)
        parts = (part for part in str(options["export"]).split(",") if part not in ("NONE", "NIL"))
        kept = [name if (name := part.partition("=")[0]) in hidden else part for part in parts]
        options["export"] = ",".join([*kept, ENV_VARIABLE])
    return {
        name: value
        for name, value in options.items()
        if value not in (None, "") and value is not False
    }


def secret_exports(job: Job) -> dict[str, str]:
    """The secrets in `slurm.export`. The script names them, and sbatch's environment has them."""
    pairs = (part.partition("=") for part in str(_own_options(job).get("export", "")).split(","))
    return {name: value for name, _, value in pairs if holds_secret(name, value)}


def _own_options(job: Job) -> dict[str, Any]:
    options, problems = {}, []
    for key, setting in job.plan.settings.items():
        if key[0] != "slurm" or len(key) == 1 or setting.value is None:
            continue
        name, value = key[1].removeprefix("--").replace("_", "-"), setting.value
        if isinstance(value, list):
            value = ",".join(map(str, value))
        place = f"{dotted(key)} ({setting.source})"
        if len(key) > 2 or not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            problems.append(f"{place} is not an sbatch option. Use long names, such as partition.")
        elif name == "wrap":
            problems.append(f"{place} would replace the job. Remove it.")
        elif re.search(r"[\0-\x1f\x7f]", str(value)):
            problems.append(f"{place} holds a line break or control character. Remove that.")
        options[name] = value
    if problems:
        raise Refusal(*problems)
    return options


def _check_requeue(own: dict[str, Any], warning: int) -> None:
    if own.get("no-requeue") or own.get("requeue") is False:
        raise Refusal("launch.max_requeues asks for requeues, and the slurm section forbids them.")
    limit = limit_seconds(str(own.get("time", "")))
    if limit and limit <= warning and "signal" not in own:
        raise Refusal(
            f"slurm.time is {limit} s, but the job is told to save {warning} s before its end, so "
            "it would never train. Raise slurm.time, or lower launch.grace."
        )


def limit_seconds(text: str) -> int | None:
    """One of sbatch's time formats: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", text):
        return None
    days, _, clock = text.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(n * unit for n, unit in zip(fields, units, strict=False))


def render(job: Job, batch_command: list[str]) -> str:
    directives = [_directive(name, value) for name, value in sbatch_options(job).items()]
    public, hidden = job.without_secrets()
    frozen = public.to_json()
    rows = ",\n".join(f"  {json.dumps(row)}" for row in frozen.pop("plan"))
    head = json.dumps({"format": FORMAT, **frozen, "hidden": list(hidden)})
    setup = job.plan.config.setup
    return "\n".join(
        [
            # Only a login shell knows `module`.
            "#!/bin/bash -l" if setup else "#!/bin/sh",
            *directives,
            "",
            *map(_setup_line, setup),
            "# The config as it was at submission: later changes to its file do not count.",
            f"exec {shlex.join(batch_command)} <<'END_OF_JOB'",
            f'{head[:-1]}, "plan": [\n{rows}\n]}}',
            "END_OF_JOB\n",
        ]
    )


def _setup_line(line: str) -> str:
    """As one quoted word, so that a stray quote in it cannot swallow the rest of the script."""
    message = shlex.quote(f"mylaunch: this line of setup failed: {line}")
    return f"eval {shlex.quote(line)} || {{ echo {message} >&2; exit 2; }}"


def _directive(name: str, value: Any) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    if not re.fullmatch(r"[\w%@:,./=+-]+", text):
        # sbatch reads quotes and backslashes here, and nothing else.
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}"
