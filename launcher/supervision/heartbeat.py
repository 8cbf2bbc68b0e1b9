"""The heartbeat: each node's state goes to node 0's store, and the orders come back.

A store call on a cut link can block for long, so threads make the calls, and the agent only looks
at what they last heard. Each message starts with a counter: one that moves is a sign of life.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..codec import decode, encode
from ..runtime import running_time
from . import network
from .messages import Orders, Seen, State

PERIOD = 0.2
# The version keeps apart launchers that would misread each other.
TICKETS, ORDERS, STATE = "mylaunch/3/tickets", "mylaunch/3/orders", "mylaunch/3/state/{}"


class HeartbeatServer:
    """Node 0's end."""

    def __init__(self, endpoint: tuple[str, int], orders: Callable[[], Orders]) -> None:
        self.seen: dict[str, Seen] = {}
        self._store = network.serve(*endpoint)
        self._orders = orders
        self._store.set(ORDERS, b"0 " + encode(orders()))
        threading.Thread(target=self._exchange, daemon=True).start()

    def _exchange(self) -> None:
        latest: dict[str, bytes] = {}
        for beat in itertools.count(1):
            self._store.set(ORDERS, b"%d " % beat + encode(self._orders()))
            keys = [STATE.format(ticket + 1) for ticket in range(self._store.add(TICKETS, 0))]
            keys = [key for key in keys if key in latest or self._store.check([key])]
            seen = dict(self.seen)
            for key, text in zip(keys, self._store.multi_get(keys) if keys else [], strict=True):
                if text != latest.get(key):
                    latest[key], now = text, running_time.now()
                    with contextlib.suppress(ValueError, TypeError, KeyError):
                        state = decode(State, text.partition(b" ")[2])
                        first = seen[state.token].first if state.token in seen else now
                        seen[state.token] = Seen(state, first, now)
            self.seen = seen
            time.sleep(PERIOD / 2)


class HeartbeatClient:
    """Any other node's end. It keeps trying to connect, so nodes can start in any order."""

    def __init__(self, endpoint: tuple[str, int], state: Callable[[], State]) -> None:
        self.orders = Orders()
        self.heard: float | None = None
        self.sent: State | None = None
        self.addresses: tuple[str, str] | None = None  # ours and node 0's
        self.problem = "it does not answer as a launcher would"
        self._endpoint, self._state = endpoint, state
        self._closed = False
        self.thread = threading.Thread(target=self._keep_connected, daemon=True)
        self.thread.start()

    def close(self) -> None:
        self._closed = True

    def _keep_connected(self) -> None:
        while not self._closed:
            try:
                self.addresses = network.probe(*self._endpoint)
                self.problem = "it does not answer as a launcher would"
                self._exchange(network.connect(*self._endpoint), self.addresses[1])
            except OSError as error:
                self.problem = error.strerror or str(error)
            except (RuntimeError, ValueError, TypeError, KeyError):
                pass
            time.sleep(2 * PERIOD)

    def _exchange(self, store: Any, head_address: str) -> None:
        latest = store.get(ORDERS)
        key = STATE.format(store.add(TICKETS, 1))
        for beat in itertools.count():
            if self._closed:
                return
            state = replace(self._state(), head_address=head_address)
            store.set(key, b"%d " % beat + encode(state))
            text = store.get(ORDERS)
            self.sent = state
            if text != latest or not beat:
                latest = text
                self.orders, self.heard = (
                    decode(Orders, text.partition(b" ")[2]),
                    running_time.now(),
                )
            time.sleep(PERIOD)
