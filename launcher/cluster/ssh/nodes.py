"""The launchers on a hostfile's hosts. No rank starts until all of them have answered."""

import time

from ...config.endpoint import format_endpoint
from ...config.plan import Job
from ...console import say, take_held
from ...errors import MylaunchError, Refusal
from ...supervision.control import SILENCE_SECONDS
from ...supervision.signals import STOPPING, on_signals
from ..layout import Layout
from ..node import exit_status
from .connection import Connection

POLL_SECONDS = 0.1
PROGRESS_SECONDS = 10
RECONNECT_SECONDS = 3
LOST = -1


class RemoteNodes:
    def __init__(self, job: Job, hosts: list[str], layouts: list[Layout]) -> None:
        self._job, self._launch = job, job.plan.config.launch
        self._hosts, self._layouts = hosts, layouts
        self._connections: list[Connection] = []
        self._endpoint = ""
        self._stop = 0
        # Node 0 says them, after the job's first line.
        self._notes = take_held()
        self._losses = [0] * len(hosts)
        self._next_try = [0.0] * len(hosts)

    def run(self, endpoint: str | None) -> int:
        with on_signals(self._forward):
            try:
                for host, layout in zip(self._hosts, self._layouts, strict=True):
                    self._connections.append(Connection(host, self._job, layout))
                self._await_answers()
                if self._stop:
                    return 128 + self._stop
                self._refuse_unless_all_ready()
                self._endpoint = endpoint or self._head_endpoint()
                for rank in range(len(self._connections)):
                    self._start(rank)
                return self._await_end()
            finally:
                self._disconnect()

    def _forward(self, number: int) -> None:
        # No script runs yet that could handle SIGUSR1, so any signal ends the job.
        if number in STOPPING or not self._endpoint:
            self._stop = self._stop or number
        for connection in self._connections:
            if connection.started:
                connection.control.send(signal=number)

    def _await_answers(self) -> None:
        began = reported = time.monotonic()
        timeout = self._launch.join_timeout
        while waiting := [
            connection
            for connection in self._connections
            if not connection.answer and connection.poll() is None
        ]:
            now = time.monotonic()
            if self._stop or now - began > timeout:
                return
            if now - reported > PROGRESS_SECONDS:
                reported, names = now, ", ".join(connection.host for connection in waiting)
                say(f"waiting for {names} to answer over ssh: {now - began:.0f} of {timeout:g} s")
            time.sleep(POLL_SECONDS)

    def _refuse_unless_all_ready(self) -> None:
        problems = []
        for connection in self._connections:
            if connection.answer:
                problems += [
                    f"{connection.host}: {problem}" for problem in connection.answer["problems"]
                ]
            else:
                problems.append(self._why_silent(connection))
        if problems:
            raise Refusal(*problems, "No rank was started.")

    def _why_silent(self, connection: Connection) -> str:
        host, status = connection.host, connection.poll()
        if status is None:
            timeout = self._launch.join_timeout
            return f"{host} did not answer over ssh within {timeout:g} s (launch.join_timeout)."
        connection.finish(0)
        said = " ".join(line.decode(errors="replace").strip() for line in connection.early_output)
        if connection.is_lost():
            return f"Cannot reach {host}: {said}\n  `ssh {host}` has to work without a prompt."
        return (
            f"Cannot start mylaunch on {host} (status {status}): {said}\n"
            "  Every host needs this Python and mylaunch at the same paths."
        )

    def _head_endpoint(self) -> str:
        answers = [connection.answer for connection in self._connections if connection.answer]
        head = answers[0]
        # With `localhost` first in the file, the other hosts need this machine's real name.
        only_local = head["loopback"] and not all(answer["loopback"] for answer in answers)
        return format_endpoint(head["name" if only_local else "address"], head["port"])

    def _start(self, rank: int) -> None:
        launch = {"nnodes": len(self._hosts), "node_rank": rank, "rdzv_endpoint": self._endpoint}
        connection = self._connections[rank]
        connection.control.send(launch=launch, hosts=self._hosts, notes=[] if rank else self._notes)
        connection.started = True
        if self._stop:
            connection.control.send(signal=self._stop)

    def _await_end(self) -> int:
        """Nodes stop by themselves when the job ends. Cut off only one that takes far too long."""
        statuses: dict[int, int] = {}
        deadline = float("inf")
        while len(statuses) < len(self._connections) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for rank, connection in enumerate(self._connections):
                if rank in statuses:
                    if statuses[rank] == LOST and self._reconnect(rank):
                        del statuses[rank]
                elif (status := connection.poll()) is not None:
                    statuses[rank] = LOST if connection.is_lost() else exit_status(status)
                    if statuses[rank] == LOST:
                        self._losses[rank] += 1
                        say(f"lost the ssh session to {connection.host} (node {rank})")
                    else:
                        patience = self._launch.grace + 2 * SILENCE_SECONDS
                        deadline = min(deadline, time.monotonic() + patience)
        ended = [status for _, status in sorted(statuses.items()) if status != LOST]
        if ended or self._stop:
            return next(filter(None, ended), 0) if ended else 128 + self._stop
        raise MylaunchError(f"The job has ended without a word from {', '.join(self._hosts)}.")

    def _reconnect(self, rank: int) -> bool:
        """Try to bring a lost host back while the others wait for it. True once it is."""
        connection = self._connections[rank]
        if self._stop or self._losses[rank] > self._launch.max_restarts:
            return False
        if connection.poll() is None:
            if not connection.answer or connection.answer["problems"]:
                return False
            say(f"{connection.host} is back, and joins again as node {rank}")
            self._start(rank)
            return True
        if time.monotonic() > self._next_try[rank]:
            self._next_try[rank] = time.monotonic() + RECONNECT_SECONDS
            connection.control.close()
            self._connections[rank] = Connection(connection.host, self._job, self._layouts[rank])
        return False

    def _disconnect(self) -> None:
        for connection in self._connections:
            connection.control.close()
        deadline = time.monotonic() + 5
        for connection in self._connections:
            connection.finish(max(0, deadline - time.monotonic()) if connection.answer else 0)
