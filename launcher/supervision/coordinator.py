"""Node 0's decisions: when an attempt starts, when it is halted, and what its cause was.

It does no I/O and is given the time, so that any order of events can be tested.
"""

import secrets
import signal
from collections.abc import Callable
from dataclasses import replace

from ..config.plan import Placement
from ..config.schema import Launch
from ..console import say
from ..runs.cause import Cause
from ..runs.directory import new_run_name
from .diagnosis import explain_failure, explain_stop, listed
from .hangs import HangWatch
from .messages import UNNUMBERED, Orders, Seen, State

# Wait for the first cause: with `finally: destroy_process_group()`, a rank's peers fail before it.
ECHO_PATIENCE = 5
# Two launchers with one rank are both alive if both are heard this long after the second came.
OVERLAP = 1.5


def silence_limit(launch: Launch) -> float:
    """After how many seconds without a word a node counts as lost."""
    return min(max(launch.timeout, 10), 30)


def lost_node(node: int, host: str, how: str) -> Cause:
    return Cause("lost-node", 1, f"node {node} ({host}) was lost: {how}", host)


class Coordinator:
    def __init__(self, launch: Launch, placement: Placement, open_store: Callable[[], int]) -> None:
        self.orders = Orders(run_name=new_run_name())
        self._launch, self._placement, self._open_store = launch, placement, open_store
        self._hosts = dict(enumerate(placement.hosts))
        self._lost: dict[int, Cause] = {}
        self._hangs: HangWatch | None = None
        self._first_echo: float | None = None

    def step(self, now: float, seen: list[Seen]) -> Orders:
        limit = silence_limit(self._launch)
        present = [s for s in seen if s.state.phase != "left" and now - s.last < limit]
        present = [s for s in present if s.state.token not in self.orders.rejected]
        if self.orders.round and not self.orders.decided:
            self._reject_latecomers(present)
            self._supervise(now, {s.state.token: s for s in seen})
        elif not self.orders.abort and (self.orders.retry or not self.orders.round):
            self._gather(present)
        return self.orders

    def _order(self, **changes: object) -> None:
        # A new object each time, since the heartbeat's thread may be sending the old one.
        self.orders = replace(self.orders, **changes)  # type: ignore[arg-type]

    def _gather(self, present: list[Seen]) -> None:
        nnodes = self._placement.nnodes
        claims: dict[int, list[Seen]] = {}
        self._number([s.state for s in present])
        for s in (s for s in present if s.state.node != UNNUMBERED):
            claims.setdefault(s.state.node, []).append(s)
            self._hosts[s.state.node] = s.state.host
        if problem := _misfit(present, nnodes) or next(
            filter(None, map(_clash, claims.values())), None
        ):
            self._order(abort=Cause("join", 2, problem))
            return
        ready = {
            node: found[0].state
            for node, found in sorted(claims.items())
            if len(found) == 1 and found[0].state.phase == "joining"
        }
        if len(ready) == nnodes:
            self._start(list(ready.values()))
            return
        missing = self._name([node for node in range(nnodes) if node not in ready])
        self._order(missing=missing)
        if any(state.out_of_patience for state in ready.values()):
            self._order(
                abort=never_joined(missing, self._launch, self._placement, self.orders.cause)
            )

    def _number(self, states: list[State]) -> None:
        """Only once all have come, since a later one may bring a number of its own."""
        numbers = dict(self.orders.numbers)
        taken = {numbers.get(state.token, state.node) for state in states}
        free = [node for node in range(self._placement.nnodes) if node not in taken]
        waiting = [s for s in states if s.node == UNNUMBERED and s.token not in numbers]
        if len(waiting) >= len(free):
            tokens = (state.token for state in sorted(waiting, key=lambda state: state.host))
            self._order(numbers=numbers | dict(zip(tokens, free, strict=False)))

    def _start(self, states: list[State]) -> None:
        self._lost, self._first_echo, self._hangs = {}, None, None
        self.orders = Orders(
            round=secrets.token_hex(8),
            tokens=[state.token for state in states],
            slots=[state.slots for state in states],
            port=self._open_store(),
            attempt=max(state.attempt for state in states),
            restarts=max(state.restarts for state in states),
            run_name=self.orders.run_name,
            head_address=states[-1].head_address,
            rejected=self.orders.rejected,
            signal_counts=self.orders.signal_counts,
        )

    def _reject_latecomers(self, present: list[Seen]) -> None:
        """Turn away a launcher that joins a running job, unless it can replace a silent node."""
        nodes = {s.state.node: s for s in present if s.state.token in self.orders.tokens}
        for s in present:
            holder = nodes.get(s.state.node)
            if holder is s:
                continue
            if problem := _misfit([s], self._placement.nnodes) or (holder and _clash([holder, s])):
                say(f"turned a launcher away. {problem}")
                self._order(rejected={**self.orders.rejected, s.state.token: problem})

    def _supervise(self, now: float, seen: dict[str, Seen]) -> None:
        nodes = [seen[token] for token in self.orders.tokens]
        for node in nodes:
            if how := self._how_lost(now, node):
                state = node.state
                self._lost.setdefault(state.node, lost_node(state.node, state.host, how))
        remaining = [m.state for m in nodes if m.state.node not in self._lost]
        states = [state for state in remaining if state.round == self.orders.round]
        self._share_signals([node.state for node in nodes])
        if self.orders.stop:
            # Ranks that only wait for one that the signal has killed can never save. Stop them now.
            one_has_failed = self._lost or any(state.trouble for state in states)
            if (
                one_has_failed
                and len(states) == len(remaining)
                and all(state.stuck for state in states)
            ):
                self._order(halt="stuck")
        elif not self.orders.halt:
            self._order(halt=self._reason_to_halt(now, states))
        if len(states) == len(remaining) and all(state.phase == "ended" for state in states):
            self._decide(states)

    def _how_lost(self, now: float, node: Seen) -> str | None:
        state, limit = node.state, silence_limit(self._launch)
        if state.phase == "left":
            return "its launcher was killed"
        if state.phase == "joining" and state.round == self.orders.round:
            return "it could not hear node 0"
        if now - node.last >= limit:
            return f"nothing was heard from it for {limit:g} s; it is down or its link is cut"
        return None

    def _share_signals(self, states: list[State]) -> None:
        counts = dict(self.orders.signal_counts)
        for state in states:
            counts |= {k: n for k, n in state.signal_counts.items() if n > counts.get(k, 0)}
        stop = self.orders.stop or next((state.stop for state in states if state.stop), 0)
        self._order(stop=stop, kill=any(state.kill for state in states), signal_counts=counts)

    def _reason_to_halt(self, now: float, states: list[State]) -> str:
        troubles = {state.trouble for state in states}
        if "echo" in troubles and self._first_echo is None:
            self._first_echo = now
        echoed = self._first_echo is not None and now > self._first_echo + ECHO_PATIENCE
        if self._lost or "failure" in troubles or echoed:
            return "failure"
        self._hangs = self._hangs or HangWatch(self._launch.timeout, self._launch.hard_timeout, now)
        return "hang" if self._hangs.is_hung(now, states) else ""

    def _decide(self, states: list[State]) -> None:
        ends = [end for state in states for end in state.ends]
        errors = [state.error for state in states if state.error]
        cause = explain_failure(ends)
        if self.orders.halt == "hang" and ends and self._hangs:
            cause = self._hangs.explain(ends)
        elif self._lost and not any(end.failed and not end.is_echo for end in ends):
            cause = next(iter(self._lost.values()))
        elif errors:
            cause = min(errors, key=lambda error: error.kind != "refusal")
        if self.orders.stop:
            cause = explain_stop(self.orders.stop, ends)
        # A script that exits after a warning of pre-emption does so on purpose: don't restart it.
        warnings = [128 + signal.Signals[name] for name in self.orders.signal_counts]
        meant = cause and warnings and (cause.kind == "exit" or cause.status in warnings)
        final = not cause or cause.kind == "refusal" or errors or meant or self.orders.stop
        retry = not final and self.orders.restarts < self._launch.max_restarts
        self._order(decided=True, cause=cause, retry=retry)

    def _name(self, nodes: list[int]) -> str:
        if len(nodes) > 8:
            return listed("node", nodes)
        hosts = self._hosts
        return ", ".join(f"node {n} ({hosts[n]})" if n in hosts else f"node {n}" for n in nodes)


def never_joined(
    missing: str, launch: Launch, placement: Placement, earlier: Cause | None
) -> Cause:
    host, port = placement.endpoint or ("", 0)
    return Cause(
        "join",
        1,
        f"{missing} did not join within {launch.join_timeout:g} s (launch.join_timeout)",
        others=f"The job was restarting because {earlier.headline}." if earlier else "",
        hint=f"Check that every node was started, and that all can reach node 0 at {host}:{port}.",
    )


def _misfit(present: list[Seen], nnodes: int) -> str | None:
    for state in (s.state for s in present):
        if state.nnodes != nnodes:
            return (
                f"launch.nnodes differs: {nnodes} on node 0, {state.nnodes} on node {state.node} "
                f"({state.host}). Give every node the same --nnodes, and each job its own port."
            )
    return None


def _clash(claims: list[Seen]) -> str | None:
    second_came = max(s.first for s in claims)
    alive = [s.state for s in claims if s.last > second_came + OVERLAP]
    if len(alive) < 2:
        return None
    return (
        f"Two launchers claim node rank {alive[0].node}: one on {alive[0].host} and one on "
        f"{alive[1].host}. Give each node its own --node-rank, and each job its own port."
    )
