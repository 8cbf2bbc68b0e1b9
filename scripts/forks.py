"""Run many small jobs from one process that has imported the libraries: each rank is a fork.

A launch costs over ten seconds of imports. A fork costs none, starts from a clean state, and can
be killed when it hangs. The parent must not have made a process group or run a threaded kernel.
"""

import contextlib
import faulthandler
import gc
import hashlib
import importlib
import itertools
import json
import multiprocessing
import os
import random
import re
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

# A job's outcome is the first of these that one of its ranks has.
OUTCOMES = ("died", "crashed", "refused", "failed", "timed out", "skipped", "passed")
# Once a rank has not passed, the others have this long: they may wait for it for ever.
SECONDS_AFTER_A_FAILURE = 1.5
# What a rank has had to import, the ranks of later jobs inherit. A model serves only one job.
SHARED_IMPORTS = re.compile(r"(?!transformers\.models\.(?!auto))(?!__)")


@dataclass
class Result:
    outcome: str
    message: str = ""
    seconds: float = 0


@dataclass
class Job:
    name: str
    ranks: int
    # Runs in each rank, in a folder that they share. It may return a result, or raise.
    body: Callable[[], Result | None]


def result_of(error: BaseException) -> Result:
    """`failed` is a check that does not hold, and `refused` one of mylaunch's messages."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    place = next(file for file in reversed(files) if not file.endswith("/nn/modules/module.py"))
    is_a_check = isinstance(error, AssertionError | AttributeError | LookupError)
    is_a_check &= not any(folder in place for folder in ("/site-packages/", "/launcher/"))
    is_a_check |= type(error).__name__ == "Failed"  # pytest's
    is_ours = any(kind.__name__ == "MylaunchError" for kind in type(error).__mro__)
    outcome = "refused" if is_ours else "failed" if is_a_check else "crashed"
    return Result(outcome, f"{type(error).__name__}: {error}"[:600])


# Below those that the kernel hands out, which another job could take before rank 0 listens.
_ports = itertools.cycle(random.sample(range(20000, 32000), 4000))


def _is_free(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def log_of(folder: Path, name: str, rank: int) -> Path:
    return folder / f"{hashlib.sha1(name.encode()).hexdigest()[:12]}.{rank}.log"


class Running:
    def __init__(self, job: Job, logs: Path, seconds: float) -> None:
        self.job, self.began = job, time.monotonic()
        self.deadline = self.began + seconds
        self._folder = tempfile.TemporaryDirectory(prefix="fork-", ignore_cleanup_errors=True)
        port = next(filter(_is_free, _ports))
        context = multiprocessing.get_context("fork")
        self.processes = [
            context.Process(target=self._run, args=(rank, port, logs, seconds))
            for rank in range(job.ranks)
        ]
        for process in self.processes:
            process.start()

    def _report(self, rank: int) -> Path:
        return Path(self._folder.name, f"{rank}.json")

    def _run(self, rank: int, port: int, logs: Path, seconds: float) -> None:
        os.setpgrp()  # so that its children end with it
        log = os.open(log_of(logs, self.job.name, rank), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1), os.dup2(log, 2)
        faulthandler.dump_traceback_later(seconds - 1, file=2)
        (work := Path(self._folder.name, "work")).mkdir(exist_ok=True)
        os.chdir(work)
        os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        sizes = "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"
        os.environ |= dict.fromkeys(sizes, str(self.job.ranks))
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        os.environ |= {"TORCHELASTIC_USE_AGENT_STORE": "False"}
        os.environ.pop("MYLAUNCH_RUN_DIR", None)
        inherited = set(sys.modules)
        try:
            result = self.job.body() or Result("passed")
            if result.outcome == "passed" and "_mylaunch.worker" in sys.modules:
                sys.modules["_mylaunch.worker"].finish(success=True)
        except BaseException as error:
            traceback.print_exc()
            result = result_of(error)
        imports = [name for name in list(sys.modules) if name not in inherited]
        draft = self._report(rank).with_suffix(".draft")
        draft.write_text(json.dumps({"result": asdict(result), "imports": imports}))
        draft.rename(self._report(rank))
        sys.stdout.flush(), sys.stderr.flush()
        # Rank 0 holds the store, which the others may need until they end.
        while result.outcome == "passed" and not all(map(Path.exists, self._reports())):
            time.sleep(0.01)
        os._exit(0)

    def _reports(self) -> list[Path]:
        return [self._report(rank) for rank in range(self.job.ranks)]

    def has_ended(self) -> bool:
        alive = [process.is_alive() for process in self.processes]
        if not all(alive):
            self.deadline = min(self.deadline, time.monotonic() + SECONDS_AFTER_A_FAILURE)
        return not any(alive) or time.monotonic() > self.deadline

    def close(self) -> tuple[Result, list[str]]:
        """The job's result, and the modules that it had to import."""
        results, imports = [], []
        for process, file in zip(self.processes, self._reports(), strict=True):
            status = process.exitcode
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            if file.exists():
                report = json.loads(file.read_text())
                results.append(Result(**report["result"]))
                imports += report["imports"]
            else:
                outcome = {None: "timed out", 2: "refused"}.get(status, "died")
                results.append(Result(outcome, f"status {status}"))
        self._folder.cleanup()
        result = min(results, key=lambda each: (_is_an_echo(each), OUTCOMES.index(each.outcome)))
        result.seconds = round(time.monotonic() - self.began, 1)
        return result, imports


def _is_an_echo(result: Result) -> bool:
    """A rank that has passed, or has lost its peer, says nothing of the cause."""
    lost = ("Connection closed", "Connection reset", "DistNetworkError", "gloo/transport")
    return result.outcome in ("passed", "timed out") or any(t in result.message for t in lost)


def run(jobs: Iterable[Job], logs: Path, seconds: float) -> Iterator[tuple[str, Result]]:
    """Each job's name and result, as it ends. As many run at once as there are cores."""
    logs.mkdir(parents=True, exist_ok=True)
    waiting, running = iter(jobs), list[Running]()
    tried: set[str] = set()
    while True:
        while len(running) < len(os.sched_getaffinity(0)) and (job := next(waiting, None)):
            gc.freeze()  # or a collection in each fork would copy all pages
            running.append(Running(job, logs.absolute(), seconds))
        if not running:
            return
        processes: list[Any] = [p for each in running for p in each.processes if p.is_alive()]
        wait([process.sentinel for process in processes], 0.1)
        for ended in [each for each in running if each.has_ended()]:
            running.remove(ended)
            result, imports = ended.close()
            for name in imports:
                if SHARED_IMPORTS.match(name) and name not in tried:
                    tried.add(name)
                    with contextlib.suppress(Exception):  # some modules are made at run time
                        importlib.import_module(name)
            yield ended.job.name, result
