"""The memory that calls without gradients leave free, from those that were measured."""

import time
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from ...runs import compiles
from .forecast import Forecast, Measurement, Sizes, growth, sizes_of
from .meter import LIMIT_SECONDS, MARGIN, OVERHEAD, Meter, limit_of

# Up to this growth of the inputs, a measurement's bound is near enough to go by.
MOST_GROWTH = 1.5
# Without a cache, these grow with each token. The mask always does, and costs little.
TOKENS = ("input_ids", "inputs_embeds", "decoder_input_ids")


class FreeMemory:
    def __init__(self, meter: Meter, budget: int | None) -> None:
        self.meter, self._budget = meter, budget
        self._forecasts: defaultdict[Hashable, Forecast] = defaultdict(Forecast)
        self._limit, self._limit_at = 0, 0.0
        self._last: tuple[Hashable, Sizes] = None, {}
        # The memory in use, and the seconds compiled, when the measurement in progress began.
        self._measuring: tuple[int, float] | None = None
        # In use before the first of a run of calls.
        self._start: int | None = None
        # Before the last call, less the kept weights. None if memory has been given back since.
        self._footprint: int | None = None
        # In `generate`: the sizes of each module's first call, which has the whole prompt.
        self.prompts: dict[Hashable, Sizes] | None = None

    def for_call(
        self,
        module: Hashable,
        inputs: dict[Any, Any],
        *,
        held: int,
        wanted: int,
        growth_share: float,
    ) -> float | None:
        """The bytes that weights may take until the next call. None if it has to be measured.

        `held` of the `wanted` bytes are in use now. What the calls have left behind, such as a
        cache, needs `growth_share` of its size again while it is extended.
        """
        self._finish_measuring()
        if not self._limit:
            self.meter.shrink()
        if time.monotonic() > self._limit_at + LIMIT_SECONDS:
            self._limit, self._limit_at = limit_of(self.meter, self._budget), time.monotonic()
        used = self.meter.in_use() - held
        self._start = used if self._start is None else self._start
        free = self._limit * (1 - MARGIN) - used - max(used - self._start, 0) * growth_share

        is_decoding = self.prompts is not None and module in self.prompts
        sizes = self._sizes(module, inputs)
        self._last = module, sizes
        measured = self._forecasts[module].nearest(sizes)
        if measured is None:
            return wanted if wanted <= min(self._limit * MARGIN, free) else None
        need = measured.need(sizes)
        room = (free - need) / (1 + OVERHEAD)
        is_rough = growth(sizes, measured.sizes) > MOST_GROWTH or not measured.is_exact
        if is_rough and room < wanted and not is_decoding:
            return None
        if room > 0:
            self._shrink_if_needed(held, min(room, wanted), need)
        return max(room, 0)

    def _shrink_if_needed(self, held: int, to_hold: float, need: float) -> None:
        """On a GPU that waits for the device, and the next call has to get its memory anew.

        A call reuses the allocator's free blocks. But a growing cache splits them, so the footprint
        is taken to grow as it did in the last call.
        """
        footprint = self.meter.footprint()
        earlier, self._footprint = self._footprint, footprint - held
        gaps = 0 if earlier is None else max(self._footprint - earlier, 0)
        reusable = footprint - self.meter.in_use()
        if self._footprint + to_hold + max(need - reusable, 0) + gaps > self._limit:
            self.meter.shrink()
            self._footprint = None

    def measure(self) -> None:
        """The call that was last asked about, and what the script does until the next."""
        self.meter.watch_peak()
        self._footprint = None
        self._measuring = self.meter.in_use(), compiles.seconds()

    def end(self) -> None:
        """The run of calls is over. A measurement that is open has seen more than a call."""
        self._measuring = self._start = self._footprint = None

    def _sizes(self, module: Hashable, inputs: dict[Any, Any]) -> Sizes:
        if self.prompts is None:
            return sizes_of(inputs, ())
        if module not in self.prompts:
            return self.prompts.setdefault(module, sizes_of(inputs, ()))
        tokens = sizes_of({name: inputs.get(name) for name in TOKENS}, ())
        first = self.prompts[module]
        return {key: max(size, tokens.get(key, size)) for key, size in first.items()}

    def _finish_measuring(self) -> None:
        if self._measuring:
            (base, compiled), self._measuring = self._measuring, None
            module, sizes = self._last
            is_exact = compiles.seconds() == compiled
            self._forecasts[module].add(
                Measurement(sizes, base, self.meter.peak() - base, is_exact)
            )
