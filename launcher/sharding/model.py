"""An engine's model as blocks, with what they share."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from ..runtime import ranks
from ..runtime.zero import Module, callable_ancestors, engines, forget_notes
from . import barrier, check, optional, running
from .alone import Alone
from .block import Block, State, block_of, owner_of
from .held import HeldGradients
from .lead import Lead
from .weight import RECORD, Turns, WeightRecord, record_of

Context = Callable[[Block, Any, dict[str, Any]], contextlib.AbstractContextManager[Any]]


class ShardedModel:
    def __init__(
        self,
        root: Module,
        repeated: Iterable[Module],
        optional_paths: list[str],
        *,
        leaves: bool,
        trains: bool,
    ) -> None:
        """Before the engine is built. With `leaves`, ZeRO-3 gathers each repeated module as one.

        A module or weight that two engines share belongs to the newest one that trains.
        """
        from deepspeed.utils import set_z3_leaf_module

        self._trains = trains
        trainers = (engine for engine in engines() if engine.basic_optimizer is not None)
        taken = {} if trains else {m: block_of(m) for e in trainers for m in e.module.modules()}
        self.blocks = {
            module: taken.get(module) or Block(self, module) for module in root.modules()
        }
        self.root = self.blocks[root]
        self.forwards = 0
        self.turns, self.held = Turns(), HeldGradients()
        self.lead: Lead | None = None
        self.check: check.PathCheck | None = None
        # While it is set, it stands in for ZeRO-3's hooks.
        self.alone: Alone | None = None
        # ZeRO-3's hook that begins a forward of the root. It may run a collective.
        self.zero_hooks: OrderedDict[int, Any] = OrderedDict()
        self._depth = 0
        # Set by the step's owner: what is entered round each call with hooks, and what comes
        # before each call of the root.
        self.around_calls: list[Context] = []
        self.before_forward: Callable[[Any, dict[str, Any]], None] | None = None

        optional_modules = optional.find(root, optional_paths)
        for module in optional_modules:
            self.blocks[module].is_optional = True
        within = {part for module in optional_modules for part in module.modules()}
        repeated = list(repeated)
        self.repeated = [self.blocks[module] for module in repeated if module not in within]
        for block in self.repeated:
            block.is_repeated, block.is_leaf = True, leaves
            if leaves:
                set_z3_leaf_module(block.module, True)
        self._holders = optional.holders(root, optional_modules)
        # Under ZeRO-3 these have our hooks, so that a call past the engine is seen too.
        self.outer = {root, *repeated, *callable_ancestors(root, repeated), *self._holders}

    def start(self, engine: Any) -> None:
        """Have all ranks gather and reduce alike, whatever they do in these blocks."""
        stage = engine.zero_optimization_stage()
        self._assign_weights()
        self.check = check.watch(engine)
        if not stage:
            return
        if stage == 3:
            optional.gather_with(self._holders)
            running.take_off(self.root.module)
        reduces_in_backward = stage >= 2 or engine.zero_overlap_comm()
        can_differ = reduces_in_backward and ranks.world_size() > 1
        whole = [block for block in self.repeated if block.is_leaf or (can_differ and stage < 3)]
        inside = {part for block in whole for part in block.module.modules()}
        behind_barriers = {m: weights for m, weights in self._holders.items() if m not in inside}
        behind_barriers |= {block.module: list(block.module.parameters()) for block in whole}
        for module, weights in behind_barriers.items() if can_differ else ():
            self.blocks[module].barrier_weights = barrier.prepare(self.turns, weights)
            self.blocks[module].add_hooks()
        for block in self.repeated:
            if block.is_leaf or block.barrier_weights is not None:
                block.route_forward_through_hooks()

    def _assign_weights(self) -> None:
        seen: set[Any] = set()
        for block in self._repeated_first():
            weights = block.module.parameters(recurse=block.is_repeated)
            block.weights = [weight for weight in weights if weight not in seen]
            seen.update(block.weights)
            for weight in block.weights:
                if self._trains or record_of(weight) is None:
                    forget_notes(weight)  # those of an earlier engine
                    vars(weight)[RECORD] = WeightRecord(block.module, block.model.turns)

    def _repeated_first(self) -> list[Block]:
        return [*self.repeated, *(block for block in self.blocks.values() if not block.is_repeated)]

    def owners(self) -> list[Block]:
        return [block for block in self._repeated_first() if block.weights]

    def block_for(self, module: Module) -> Block:
        """A script may add a module later, and have DeepSpeed register its hooks anew."""
        if module not in self.blocks:
            self.blocks[module] = Block(self, module)
        return self.blocks[module]

    def call_begins(
        self, block: Block, contexts: contextlib.ExitStack, args: Any, kwargs: dict[str, Any]
    ) -> None:
        for around in self.around_calls:
            contexts.enter_context(around(block, args, kwargs))
        if not self._depth:
            contexts.enter_context(running.below_calls(self.root.module))
        self._depth += 1
        contexts.callback(self._call_ended)
        if block is self.root:
            for hook in () if self.alone else self.zero_hooks.values():
                hook(block.module, args)
            self.forwards += 1
            if self.before_forward:
                self.before_forward(args, kwargs)

    def _call_ended(self) -> None:
        self._depth -= 1

    @property
    def is_running(self) -> bool:
        return self._depth > 0

    def note_use(self, block: Block) -> None:
        if self.check and block.use is not None:
            self.check.note(block.use)

    def limit_lead(self) -> None:
        if self.lead:
            self.lead.module_ended()

    def backward_ended(self) -> None:
        """DeepSpeed has now released the blocks whose inputs needed no gradient."""
        for block in self.blocks.values():
            if block.state is State.BACKWARD:
                block.state = State.REDUCED


def model_of(root: Module) -> ShardedModel | None:
    block = block_of(root)
    return block.model if block and isinstance(block.model, ShardedModel) else None


def model_holding(weight: Any) -> ShardedModel | None:
    block = owner_of(weight)
    return model_of(block.module) if block else None
