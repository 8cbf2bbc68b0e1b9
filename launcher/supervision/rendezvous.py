"""This node among the job's nodes: it joins each attempt, posts its state, and gets the orders."""

import contextlib
import os
import socket
import time
from dataclasses import replace
from typing import Any

from ..config.agreement import agree
from ..config.plan import Placement
from ..config.schema import Launch
from ..console import say
from ..errors import Refusal
from ..runs.cause import Cause
from ..runtime import running_time
from . import network
from .coordinator import Coordinator, lost_node, never_joined, silence_limit
from .diagnosis import explain_stop
from .heartbeat import PERIOD, HeartbeatClient, HeartbeatServer
from .messages import UNNUMBERED, Orders, Seen, State
from .network import LOOPBACK, LOOPBACK_ONLY
from .signals import Signals

TICK = 0.1
FIRST_PROGRESS_LINE, PROGRESS_EVERY = 2, 30


class Ended(Exception):
    """The job is over for this node, without an attempt to decide on."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Rendezvous:
    def __init__(self, launch: Launch, placement: Placement, token: str, signals: Signals) -> None:
        node, nnodes, slots = placement.node_rank, placement.nnodes, placement.nproc_per_node
        self.state = State(token, node, nnodes, socket.gethostname(), slots)
        self.orders = Orders()
        alone = placement.nnodes == 1 or placement.endpoint is None
        self.endpoint = (LOOPBACK, 0) if alone or not placement.endpoint else placement.endpoint
        self._launch, self._placement, self._signals = launch, placement, signals
        self._coordinator: Coordinator | None = None
        self._server: HeartbeatServer | None = None
        self._client: HeartbeatClient | None = None
        self._ranks_store: Any = None

    def connect(self) -> None:
        if self._placement.is_unnumbered and not self._client and self._becomes_head():
            return
        if self.state.node or self._another_node_0_listens():
            self._client = HeartbeatClient(self.endpoint, lambda: self.state)
            return
        self._coordinator = Coordinator(self._launch, self._placement, self._open_ranks_store)
        if self.state.nnodes > 1:
            self._server = HeartbeatServer(self.endpoint, self._published)

    def _becomes_head(self) -> bool:
        """Of the launchers on the endpoint's host, the one that gets the port."""
        if network.is_here(self.endpoint[0]):
            self._coordinator = Coordinator(self._launch, self._placement, self._open_ranks_store)
            with contextlib.suppress(Refusal):
                self._server = HeartbeatServer(self.endpoint, self._published)
                return True
        self._coordinator = None
        self.post(node=UNNUMBERED)
        return False

    def narrate(self, message: str) -> None:
        """Print a line, but on node 0 alone where srun or ssh gives all nodes one console."""
        if not (self.state.node and self._placement.hosts):
            say(message)

    def post(self, **changes: Any) -> None:
        # A new object each time, since the heartbeat's thread may be sending the old one.
        self.state = replace(self.state, **changes)

    def exchange(self) -> Orders:
        signals, now = self._signals, running_time.now()
        self.post(stop=signals.stop, kill=signals.kill, signal_counts=signals.counts)
        if self._coordinator:
            others = list(self._server.seen.values()) if self._server else []
            self.orders = self._coordinator.step(now, [Seen(self.state, 0, now), *others])
        elif self._client:
            self.orders = self._client.orders
            if self.state.node == UNNUMBERED:
                self.post(node=self.orders.numbers.get(self.state.token, UNNUMBERED))
        if self.state.token in self.orders.tokens:
            signals.adopt(self.orders.stop, self.orders.kill, self.orders.signal_counts)
        return self.orders

    def join(self, attempt: int, restarts: int) -> Orders:
        """Wait until all nodes are ready for an attempt."""
        self.post(phase="joining", attempt=attempt, restarts=restarts, out_of_patience=False)
        self.post(trouble="", stuck=False, waited=0, busy=None, ends=[])
        began, next_line = running_time.now(), FIRST_PROGRESS_LINE
        while True:
            orders, waited = self.exchange(), running_time.now() - began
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
        if not self._client or (orders.round == self.state.round and orders.decided):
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
        """The old heartbeat's thread may be stuck in a call."""
        if self._client:
            self._client.close()
            self.connect()

    @property
    def ranks_address(self) -> tuple[str, int]:
        """Where this attempt's ranks find their store."""
        return self.endpoint[0], self.orders.port

    def compare(self, facts: dict[str, Any]) -> None:
        """Refuse the job unless all nodes have these same facts."""
        from torch.distributed import PrefixStore

        state = self.state
        if state.nnodes > 1:
            store = self._ranks_store or network.connect(*self.ranks_address)
            timeout = network.STORE_TIMEOUT.total_seconds()
            agree(
                PrefixStore("mylaunch/nodes", store),
                state.node,
                state.nnodes,
                state.host,
                facts,
                timeout,
            )

    def network_variables(self) -> dict[str, str]:
        if network.is_loopback(self.endpoint[0]):
            wanted = LOOPBACK_ONLY
        else:
            own = self._client.addresses[0] if self._client and self._client.addresses else None
            interface = network.gloo_interface(own or self.orders.head_address)
            wanted = {"GLOO_SOCKET_IFNAME": interface} if interface else {}
        return {name: value for name, value in wanted.items() if name not in os.environ}

    def leave(self, patience: float) -> None:
        """Tell node 0 that we leave. Node 0 itself stays until all have read its last orders."""
        self.post(phase="left")
        deadline = running_time.now() + patience
        while running_time.now() < deadline and not self._may_leave():
            time.sleep(TICK)

    def _may_leave(self) -> bool:
        if self._server:
            heard = [
                s for s in self._server.seen.values() if running_time.now() - s.last < 25 * PERIOD
            ]
            return all(s.state.phase == "left" for s in heard)
        if (
            self._client
            and self._client.heard
            and running_time.now() - self._client.heard < 10 * PERIOD
        ):
            return self._client.sent is not None and self._client.sent.phase == "left"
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
        if not self._client:
            return True
        heard = self._client.heard
        recent = heard is not None and running_time.now() - heard < silence_limit(self._launch)
        return recent and not self.orders.head_left

    def _describe_head(self) -> str:
        assert self._client
        return f"node 0 ({self.endpoint[0]}:{self.endpoint[1]}: {self._client.problem})"

    def _another_node_0_listens(self) -> bool:
        """If another node 0 has the port, we join it, and it reports that two claim that rank."""
        if network.is_elsewhere(self.endpoint[0]):
            with contextlib.suppress(OSError):
                return bool(network.probe(*self.endpoint))
        return False
