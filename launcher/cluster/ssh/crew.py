"""The launchers on a hostfile's hosts. No rank starts until all of them have answered."""

import time

from ...config.plan import Job
from ...config.schema import Launch
from ...console import say
from ...errors import MylaunchError, Refusal
from ..agent.signals import STOPPING
from ..entry import exit_status
from ..local import format_endpoint
from ..tether import SILENCE_SECONDS, on_signals
from .link import Link

POLL_SECONDS = 0.1
PROGRESS_SECONDS = 10
REDIAL_SECONDS = 3
LOST = -1


class Crew:
    def __init__(self, launch: Launch, hosts: list[str], jobs: list[Job]) -> None:
        self._launch, self._hosts, self._jobs = launch, hosts, jobs
        self._links: list[Link] = []
        self._endpoint = ""
        self._stop = 0
        self._losses = [0] * len(hosts)
        self._next_dial = [0.0] * len(hosts)

    def run(self, endpoint: str | None) -> int:
        with on_signals(self._forward):
            try:
                for host, job in zip(self._hosts, self._jobs, strict=True):
                    self._links.append(Link(host, job))
                self._await_answers()
                if self._stop:
                    return 128 + self._stop
                self._refuse_unless_all_ready()
                self._endpoint = endpoint or self._head_endpoint()
                for rank in range(len(self._links)):
                    self._start(rank)
                return self._await_end()
            finally:
                self._hang_up()

    def _forward(self, number: int) -> None:
        # Before the start there is no script to hear a warning, so any signal ends the job.
        if number in STOPPING or not self._endpoint:
            self._stop = self._stop or number
        for link in self._links:
            if link.started:
                link.tether.send(signal=number)

    def _await_answers(self) -> None:
        began = reported = time.monotonic()
        timeout = self._launch.join_timeout
        while waiting := [link for link in self._links if not link.answer and link.poll() is None]:
            now = time.monotonic()
            if self._stop or now - began > timeout:
                return
            if now - reported > PROGRESS_SECONDS:
                reported, names = now, ", ".join(link.host for link in waiting)
                say(f"waiting for {names} to answer over ssh: {now - began:.0f} of {timeout:g} s")
            time.sleep(POLL_SECONDS)

    def _refuse_unless_all_ready(self) -> None:
        problems = []
        for link in self._links:
            if link.answer:
                problems += [f"{link.host}: {problem}" for problem in link.answer["problems"]]
            else:
                problems.append(self._why_silent(link))
        if problems:
            raise Refusal(*problems, "No rank was started.")

    def _why_silent(self, link: Link) -> str:
        host, status = link.host, link.poll()
        if status is None:
            timeout = self._launch.join_timeout
            return f"{host} did not answer over ssh within {timeout:g} s (launch.join_timeout)."
        link.finish(0)
        said = " ".join(line.decode(errors="replace").strip() for line in link.early_output)
        if link.is_lost():
            return f"Cannot reach {host}: {said}\n  `ssh {host}` has to work without a prompt."
        return (
            f"Cannot start mylaunch on {host} (status {status}): {said}\n"
            "  Every host needs this Python and mylaunch at the same paths."
        )

    def _head_endpoint(self) -> str:
        answers = [link.answer for link in self._links if link.answer]
        head = answers[0]
        # With `localhost` first in the file, the others need a name that means something to them.
        only_local = head["loopback"] and not all(answer["loopback"] for answer in answers)
        return format_endpoint(head["name" if only_local else "address"], head["port"])

    def _start(self, rank: int) -> None:
        launch = {"nnodes": len(self._hosts), "node_rank": rank, "rdzv_endpoint": self._endpoint}
        link = self._links[rank]
        link.tether.send(launch=launch, hosts=self._hosts)
        link.started = True
        if self._stop:
            link.tether.send(signal=self._stop)

    def _await_end(self) -> int:
        """The nodes end one another. Only one that outlasts that by far is cut off here."""
        statuses: dict[int, int] = {}
        deadline = float("inf")
        while len(statuses) < len(self._links) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for rank, link in enumerate(self._links):
                if rank in statuses:
                    if statuses[rank] == LOST and self._redial(rank):
                        del statuses[rank]
                elif (status := link.poll()) is not None:
                    statuses[rank] = LOST if link.is_lost() else exit_status(status)
                    if statuses[rank] == LOST:
                        self._losses[rank] += 1
                        say(f"lost the ssh session to {link.host} (node {rank})")
                    else:
                        patience = self._launch.grace + 2 * SILENCE_SECONDS
                        deadline = min(deadline, time.monotonic() + patience)
        ended = [status for _, status in sorted(statuses.items()) if status != LOST]
        if ended or self._stop:
            return next(filter(None, ended), 0) if ended else 128 + self._stop
        raise MylaunchError(f"The job has ended without a word from {', '.join(self._hosts)}.")

    def _redial(self, rank: int) -> bool:
        """Try to bring a lost host back while the others wait for it. True once it is."""
        link = self._links[rank]
        if self._stop or self._losses[rank] > self._launch.max_restarts:
            return False
        if link.poll() is None:
            if not link.answer or link.answer["problems"]:
                return False
            say(f"{link.host} is back, and joins again as node {rank}")
            self._start(rank)
            return True
        if time.monotonic() > self._next_dial[rank]:
            self._next_dial[rank] = time.monotonic() + REDIAL_SECONDS
            link.tether.close()
            self._links[rank] = Link(link.host, self._jobs[rank])
        return False

    def _hang_up(self) -> None:
        for link in self._links:
            link.tether.close()
        deadline = time.monotonic() + 5
        for link in self._links:
            link.finish(max(0, deadline - time.monotonic()) if link.answer else 0)
