"""`mylaunch estimate`: will this job fit, and if not, what would."""

import argparse
import json
import signal
import sys
from typing import TYPE_CHECKING

from .. import console
from ..errors import Refusal
from .options import job_from, job_parser
from .parser import Parser

if TYPE_CHECKING:
    from ..config.plan import Job
    from ..estimate.changes import Change
    from ..estimate.target import Target

_EXAMPLES = """\
examples:
  mylaunch estimate --config job.yaml --gpu h100 --nnodes 8 train.py --my-flag
  mylaunch estimate --config ds.json --gpu 48GiB --nproc-per-node 4 --json train.py

The exit status is 0 if the job fits or is marginal, 1 if it does not fit, 2 for a refusal, and
the script's own if that fails."""


def add_gpu_flag(parser: Parser) -> None:
    summary = "a card such as h100, or a size such as 48GiB (default: Slurm's, or this machine's)"
    parser.add_argument("--gpu", metavar="CARD", help=summary)
    add_unprotected_flag(parser)


def add_unprotected_flag(parser: Parser) -> None:
    summary = "run the script also where the kernel cannot keep it from changing real files"
    parser.add_argument("--unprotected", action="store_true", help=summary)


def main(argv: list[str]) -> int:
    parser = job_parser("mylaunch estimate", "Tell whether a job will fit its GPUs. Needs no GPU.")
    parser.epilog = _EXAMPLES
    add_gpu_flag(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, for tools")
    parser.add_argument("--verdict-only", action="store_true", help="try no changes to the job")
    args = parser.parse_args(argv)
    fits = estimate(job_from(args), parser, argv, as_json=args.json, suggest=not args.verdict_only)
    return 0 if fits else 1


def estimate(
    job: "Job", parser: Parser, argv: list[str], *, as_json: bool = False, suggest: bool = True
) -> bool:
    """Prints the estimate, and returns whether the job may fit."""
    from ..estimate import remedies, screen, trial
    from ..estimate.target import target_of
    from ..estimate.verdict import Verdict
    from ..isolation import kernel

    args = parser.parse_args(argv)
    _refuse_nvme(job)
    target = target_of(job, args.gpu)
    kernel.require(unprotected=args.unprotected)
    # As an exception, so that the trials end and their folders go.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    trial.prepare()
    with trial.started(job, target) as run:
        verdict = Verdict(run.result("estimate"), target)
    if as_json:
        console.say(verdict.headline)
    else:
        print(screen.as_text(verdict), flush=True)
    suggestions = []
    if suggest and (verdict.fits == "no" or not getattr(args, "estimate", False)):
        suggestions = remedies.suggest(job, verdict, lambda c: _retyped(parser, argv, args, c))
        if not as_json and (text := screen.suggestions_as_text(verdict, suggestions)):
            print(text, flush=True)
    if as_json:
        data = verdict.as_data() | {"suggestions": [each.as_data() for each in suggestions]}
        print(json.dumps(data, indent=2))
    return verdict.fits != "no"


def _retyped(
    parser: Parser, argv: list[str], args: argparse.Namespace, change: "Change"
) -> tuple["Job", "Target"]:
    """Through the parser, so that what is checked is what the user is told to type."""
    from ..estimate.target import target_of

    options = argv[: len(argv) - len(args.command)]
    console.hold()
    try:
        job = job_from(
            parser.parse_args([*options, *change.options, *args.command, *change.arguments])
        )
        return job, target_of(job, args.gpu)
    finally:
        console.take_held()


def _refuse_nvme(job: "Job") -> None:
    for key, setting in job.plan.settings.items():
        if key[0] == "deepspeed" and key[-1] == "device" and setting.value == "nvme":
            raise Refusal(
                "An estimate cannot size offload to NVMe. The GPU's share is about that of offload "
                f"to the host: add --set {'.'.join(key)}=cpu."
            )
