"""This node's place among the job's nodes: it posts its state, and gets the orders."""

import contextlib
import os
import socket
import time
from dataclasses import replace
from typing import Any

from ...config.schema import Launch
from ...console import say
from ...runs.cause import Cause
from ...runs.diagnosis import explain_stop
from ..placement import Placement
from . import network
from .coordinator import Coordinator, lost_node, never_joined, silence_limit
from .environment import LOOPBACK, LOOPBACK_ONLY
from .link import PERIOD, HeadLink, NodeLink
from .messages import Orders, Seen, State
from .signals import Signals

TICK = 0.1
FIRST_PROGRESS_LINE, PROGRESS_EVERY = 2, 30


class Ended(Exception):
    """The job is over for this node, without an attempt to decide on."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Team:
    def __init__(self, launch: Launch, placement: Placement, token: str, signals: Signals) -> None:
        self.state = State(token, placement.node_rank, placement.nnodes, socket.gethostname())
        self.orders = Orders()
        alone = placement.nnodes == 1 or placement.endpoint is None
        self.endpoint = (LOOPBACK, 0) if alone or not placement.endpoint else placement.endpoint
        self._launch, self._placement, self._signals = launch, placement, signals
        self._coordinator: Coordinator | None = None
        self._head: HeadLink | None = None
        self._link: NodeLink | None = None
        self._ranks_store: Any = None

    def connect(self) -> None:
        if self.state.node or self._another_head_listens():
            self._link = NodeLink(self.endpoint, lambda: self.state)
            return
        self._coordinator = Coordinator(self._launch, self._placement, self._open_ranks_store)
        if self.state.nnodes > 1:
            self._head = HeadLink(self.endpoint, self._published)

    def narrate(self, message: str) -> None:
        """Say what node 0 says too. Under srun and ssh (known hosts), all share a console."""
        if not (self.state.node and self._placement.hosts):
            say(message)

    def post(self, **changes: Any) -> None:
        # A new object each time, since the link's thread may be sending the old one.
        self.state = replace(self.state, **changes)

    def exchange(self) -> Orders:
        signals, now = self._signals, time.monotonic()
        self.post(stop=signals.stop, kill=signals.kill, signal_counts=signals.counts)
        if self._coordinator:
            others = list(self._head.seen.values()) if self._head else []
            self.orders = self._coordinator.step(now, [Seen(self.state, 0, now), *others])
        elif self._link:
            self.orders = self._link.orders
        if self.state.token in self.orders.tokens:
            signals.adopt(self.orders.stop, self.orders.kill, self.orders.signal_counts)
        return self.orders

    def join(self, attempt: int, restarts: int) -> Orders:
        """Wait until all nodes are ready for an attempt."""
        self.post(phase="joining", attempt=attempt, restarts=restarts, out_of_patience=False)
        self.post(trouble="", stuck=False, waited=0, busy=None, ends=[])
        began, next_line = time.monotonic(), FIRST_PROGRESS_LINE
        while True:
            orders, waited = self.exchange(), time.monotonic() - began
            if self.state.token in orders.tokens and orders.round != self.state.round:
                self.post(phase="running", round=orders.round)
                return orders
            if self._signals.stop:
                raise Ended(explain_stop(self._signals.stop))
            if problem := orders.rejected.get(self.state.token):
                raise Ended(Cause("join", 2, problem))
            if orders.abort:
                raise Ended(orders.abort)
            missing = orders.missing if self._hears_head() else self._describe_head()
            if waited > self._launch.join_timeout:
                # Node 0 knows who is missing, and ends the job for all.
                self.post(out_of_patience=True)
                if not self._hears_head() or waited > self._launch.join_timeout + 10:
                    raise Ended(
                        never_joined(missing or "node 0", self._launch, self._placement, None)
                    )
            elif waited > next_line and missing:
                next_line += PROGRESS_EVERY
                self.narrate(
                    f"waiting for {missing}: {waited:.0f} of {self._launch.join_timeout:g} s"
                )
            time.sleep(TICK)

    def head_lost(self) -> Cause | None:
        orders = self.orders
        if not self._link or (orders.round == self.state.round and orders.decided):
            return None
        if orders.head_left:
            how = "its launcher was killed"
        elif orders.round != self.state.round:
            how = "it has started again without this node"
        elif not self._hears_head():
            limit = silence_limit(self._launch)
            how = f"nothing was heard from it for {limit:g} s; it is down or its link is cut"
        else:
            return None
        return lost_node(0, orders.head_host, how)

    def reconnect(self) -> None:
        """The old link's thread may be stuck in a call."""
        if self._link:
            self._link.close()
            self.connect()

    def ranks_store(self) -> Any:
        return self._ranks_store or network.connect(self.endpoint[0], self.orders.port)

    def network_variables(self) -> dict[str, str]:
        if network.is_loopback(self.endpoint[0]):
            wanted = LOOPBACK_ONLY
        else:
            own = self._link.addresses[0] if self._link and self._link.addresses else None
            interface = network.gloo_interface(own or self.orders.head_address)
            wanted = {"GLOO_SOCKET_IFNAME": interface} if interface else {}
        return {name: value for name, value in wanted.items() if name not in os.environ}

    def leave(self, patience: float) -> None:
        """Say so. Node 0 stays until the others have read its last orders."""
        self.post(phase="left")
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and not self._may_leave():
            time.sleep(TICK)

    def _may_leave(self) -> bool:
        if self._head:
            heard = [s for s in self._head.seen.values() if time.monotonic() - s.last < 25 * PERIOD]
            return all(s.state.phase == "left" for s in heard)
        if self._link and self._link.heard and time.monotonic() - self._link.heard < 10 * PERIOD:
            return self._link.sent is not None and self._link.sent.phase == "left"
        return True

    def _published(self) -> Orders:
        assert self._coordinator
        orders, state = self._coordinator.orders, self.state
        if state.stop and state.phase == "left" and not orders.abort:
            orders = replace(orders, abort=explain_stop(state.stop))
        return replace(orders, head_host=state.host, head_left=state.phase == "left")

    def _open_ranks_store(self) -> int:
        # A new one for each attempt: the keys of the last would point ranks at dead peers.
        self._ranks_store = network.serve(self.endpoint[0])
        return self._ranks_store.port

    def _hears_head(self) -> bool:
        if not self._link:
            return True
        heard = self._link.heard
        recent = heard is not None and time.monotonic() - heard < silence_limit(self._launch)
        return recent and not self.orders.head_left

    def _describe_head(self) -> str:
        assert self._link
        return f"node 0 ({self.endpoint[0]}:{self.endpoint[1]}: {self._link.problem})"

    def _another_head_listens(self) -> bool:
        """If so we join it like any node, and it reports the two claims to rank 0."""
        if network.is_elsewhere(self.endpoint[0]):
            with contextlib.suppress(OSError):
                return bool(network.knock(*self.endpoint))
        return False
