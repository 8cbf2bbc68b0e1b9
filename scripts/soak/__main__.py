import argparse
import collections
import math
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from .faults import FAULTS, Fault
from .job import RANKS, ROOT, Job, Stuck

HERE = Path(__file__).parent
SAVE_EVERY = 3
END_WITHIN = 120
# A chain of rounds begins anew when fewer steps than this are left.
HEADROOM = 30
SHARDED = "deepspeed: {zero_optimization: {stage: 3, stage3_param_persistence_threshold: 0}}\n"
COUNTED = ("wrong exit statuses", "wrong messages", "orphans", "leftover files", "lost checkpoints")


class Soak:
    def __init__(self, folder: Path, script: Path) -> None:
        train, sharded = script.name == "train.py", script.name == "sharded.py"
        self.folder, self.script, self.steps = folder, script, 60 if train else 120
        folder.mkdir()
        self.config = ROOT / "configs" / "z3_compile.yaml" if train else folder / "plain.yaml"
        (folder / "plain.yaml").write_text("launch: {grace: 60}\n" + SHARDED * sharded)
        self.reference: dict[int, float] = {}
        # The last step that is known to be in a whole checkpoint, and the last one seen.
        self.saved = self.reached = 0

    def start(
        self, name: str, settings: tuple[str, ...] = (), nodes: int = 1, ranks: int = RANKS
    ) -> Job:
        options = [f"--config={self.config}", *(f"--set={setting}" for setting in settings)]
        own = [f"--steps={self.steps}", f"--save-every={SAVE_EVERY}", "--output=output"]
        command = [*options, str(HERE / "inject.py"), str(self.script), *own]
        return Job(self.folder, name, command, nodes, ranks)

    def run_undisturbed(self, name: str) -> list[tuple[str, str]]:
        job = self.start(name)
        try:
            statuses = job.wait(900)
        finally:
            job.orphans(0)
        self.reference = self.reference or dict(job.losses())
        findings = self.check_losses(job, saves=False)
        if statuses != [0] or self.reached != self.steps:
            findings.append(("wrong exit statuses", f"{statuses} at step {self.reached}"))
        shutil.rmtree(self.folder / "output", ignore_errors=True)
        self.saved = self.reached = 0
        return findings

    def run_round(self, name: str, fault: Fault, rng: random.Random) -> list[tuple[str, str]]:
        findings = []
        job = self.start(
            name, fault.settings, rng.choice(fault.nodes), rng.choice(fault.sharded_on or [RANKS])
        )
        try:
            if fault.early:
                time.sleep(rng.uniform(0, 6))
            else:
                job.wait_for_steps(rng.randint(1, 2 * SAVE_EVERY))
                time.sleep(rng.uniform(0, 0.15))
            fault.action(job, rng)
            ends = job.wait(END_WITHIN)
            statuses = [128 - end if end and end < 0 else end for end in ends]
            if set(statuses) != {fault.status}:
                findings.append(("wrong exit statuses", f"{statuses}, not {fault.status}"))
            elif fault.says not in job.output():
                findings.append(("wrong messages", f"no {fault.says!r}"))
            elif fault.name.startswith(("SIG", "Ctrl-C")) and "Traceback" in job.output():
                findings.append(("wrong messages", "a traceback after a signal"))
        except Stuck as stuck:
            findings.append(("wrong exit statuses", str(stuck)))
        finally:
            findings += [("orphans", command) for command in job.orphans(10)]
        findings += [("leftover files", file) for file in job.leftover_files()]
        return findings + self.check_losses(job, saves=fault.saves)

    def check_losses(self, job: Job, *, saves: bool) -> list[tuple[str, str]]:
        findings = []
        for step, loss in job.losses():
            if not self.saved < step <= self.reached + 2:
                findings.append(f"step {step} followed step {self.reached}; {self.saved} was saved")
            if not math.isclose(loss, self.reference.get(step, math.nan), abs_tol=2e-4):
                findings.append(f"step {step} has loss {loss}, not {self.reference.get(step)}")
            # A step begins only once the save before it is whole.
            self.reached, self.saved = step, (step - 1) // SAVE_EVERY * SAVE_EVERY
        if saves:
            self.saved = self.reached
        return [("lost checkpoints", finding) for finding in findings[:1]]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.soak")
    parser.add_argument("--rounds", type=int, default=len(FAULTS), help="default: each fault once")
    parser.add_argument("--first", type=int, default=0, help="the round to begin with")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", action="store_true", help="use train.py, compiled under ZeRO-3")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    plain = Soak(folder / "plain", ROOT / "train.py" if args.train else HERE / "counting.py")
    sharded, began = Soak(folder / "sharded", HERE / "sharded.py"), time.monotonic()
    counts = collections.Counter(dict.fromkeys(COUNTED, 0))

    def report(title: str, findings: list[tuple[str, str]]) -> None:
        print(f"{time.monotonic() - began:4.0f} s  {title}: {'WRONG' if findings else 'ok'}")
        for kind, detail in findings:
            counts[kind] += 1
            print(f"        {kind}: {detail}")
        sys.stdout.flush()

    order = random.Random(args.seed).sample(FAULTS, len(FAULTS))
    rounds = range(args.first, args.first + args.rounds)
    for number in rounds:
        fault, rng = order[number % len(order)], random.Random(f"{args.seed}/{number}")
        soak = sharded if fault.sharded_on else plain
        if not soak.reference:
            report("an undisturbed run", soak.run_undisturbed("reference"))
        report(f"round {number}, {fault.name}", soak.run_round(f"round{number}", fault, rng))
        if soak.reached > soak.steps - HEADROOM:
            report("resumed to the end", soak.run_undisturbed(f"after{number}"))
    for soak in plain, sharded:
        if soak.reached:
            report("resumed to the end", soak.run_undisturbed("last"))
    totals = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    print(f"{len(rounds)} rounds with seed {args.seed}: {totals}")
    if counts.total():
        print(f"The logs are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
