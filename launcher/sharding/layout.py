"""Where ZeRO keeps this rank's part of each trained weight: its fp32 copy and its gradient.

A *piece* is a range of a flattened weight. The fp32 copies of a rank's pieces lie side by side in a
few *flat* tensors, which are all that the optimizer is given.
"""

import abc
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from ..runtime.zero import OPTIMIZER
from . import streams


@dataclass(eq=False)
class Piece:
    weight: Any
    # For each rank: where its piece starts in the weight, and its length, which may be 0.
    ranges: list[tuple[int, int]]
    start: int
    length: int
    # Which flat tensor has it, where, and its index among that flat tensor's weights.
    flat: int
    offset: int
    position: int

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.reshape(-1)[self.start : self.start + self.length]

    def within(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.detach()[self.offset : self.offset + self.length]


class Layout(abc.ABC):
    is_offloaded = False
    # Whether DeepSpeed adds a further backward to gradients that it has finished reducing.
    adds_to_finished_gradients = True

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.group = optimizer, optimizer.dp_process_group
        self.rank, self.ranks = self.group.rank(), self.group.size()
        self.pieces: dict[Any, Piece] = {}

    @property
    @abc.abstractmethod
    def flats(self) -> list[torch.Tensor]: ...

    def master(self, weight: Any) -> torch.Tensor:
        """This rank's piece of a weight in the fp32 copy."""
        piece = self.pieces[weight]
        return piece.within(self.flats[piece.flat])

    def group_of(self, flat: int) -> int:
        """The number of the optimizer's parameter group that a flat tensor belongs to."""
        return flat

    @property
    def loss_scale(self) -> float:
        return float(self.optimizer.loss_scale)

    @abc.abstractmethod
    def gradients(self, pieces: list[Piece]) -> list[torch.Tensor]:
        """What the step will read, times the loss scale. Only after a step's last backward."""

    @abc.abstractmethod
    def drop_gradients(self) -> None: ...

    @abc.abstractmethod
    def publish(self) -> None:
        """A collective: give the model the values of the fp32 copy."""

    def land_writes(self) -> None:
        """Before the fp32 copy is read."""
        return

    def gradients_changed(self, pieces: list[Piece]) -> None:
        """A collective, before the step. With offload, DeepSpeed has noted each piece's norm."""
        if self.is_offloaded:
            noted = self.optimizer.norm_for_param_grads
            for piece, gradient in zip(pieces, self.gradients(pieces), strict=True):
                # The gradient is on the host by now, and DeepSpeed adds the norms up on the device.
                device = next(iter(noted.values()), gradient).device
                noted[self.optimizer.get_param_id(piece.weight)] = (
                    gradient.float().norm().to(device)
                )

    def noted_norms(self) -> list[torch.Tensor | None]:
        noted, number = self.optimizer.norm_for_param_grads, self.optimizer.get_param_id
        return [noted.get(number(weight)) for weight in self.pieces]

    def _add(self, weight: Any, ranges: list[tuple[int, int]], *place: int) -> None:
        self.pieces[weight] = Piece(weight, ranges, *ranges[self.rank], *place)


class Stage3(Layout):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self.is_offloaded = bool(optimizer.offload_optimizer)
        for flat, weights in enumerate(optimizer.fp16_groups):
            for position, weight in enumerate(weights):
                size = weight.partition_numel()
                ends = [min(rank * size, weight.ds_numel) for rank in range(self.ranks + 1)]
                ranges = [(start, end - start) for start, end in itertools.pairwise(ends)]
                offset = optimizer.grad_position[optimizer.get_param_id(weight)][1]
                self._add(weight, ranges, flat, offset, position)

    @property
    def flats(self) -> list[torch.Tensor]:
        return self.optimizer.fp32_partitioned_groups_flat

    def group_of(self, flat: int) -> int:
        return self.optimizer.sub_group_to_group_id[flat]

    def gradients(self, pieces: list[Piece]) -> list[torch.Tensor]:
        if self.is_offloaded:
            return [piece.within(self.flats[piece.flat].grad) for piece in pieces]
        padded = (self.optimizer.averaged_gradients[p.flat][p.position] for p in pieces)
        pairs = zip(pieces, padded, strict=True)
        return [g if g.numel() == piece.length else g[: piece.length] for piece, g in pairs]

    def drop_gradients(self) -> None:
        self.optimizer.zero_grad()
        if self.is_offloaded:
            self.optimizer.reset_cpu_buffers()

    def land_writes(self) -> None:
        self.optimizer.checkpoint_event_prologue()

    def publish(self) -> None:
        self.optimizer.checkpoint_event_prologue()
        for flat in range(len(self.flats)):
            self.optimizer._reassign_or_swap_out_partitioned_parameters(flat)
        streams.follow_the_current(self.optimizer)
        self.optimizer.checkpoint_event_epilogue()


class Stage1And2(Layout):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self.is_offloaded = bool(optimizer.cpu_offload)
        self.adds_to_finished_gradients = not optimizer.use_grad_accum_attribute
        for flat, weights in enumerate(optimizer.bit16_groups):
            size = int(optimizer.partition_size[flat])
            positions = {w: n for n, w in enumerate(optimizer.params_in_partition[flat])}
            starts = optimizer.grad_start_offset[flat]
            offsets = optimizer.grad_partition_insertion_offset[flat]
            for weight in weights:
                number, ranges = optimizer.get_param_id(weight), [(0, 0)] * self.ranks
                for rank in optimizer.param_to_partition_ids[flat].get(number, ()):
                    start = int(starts[rank][number])
                    ranges[rank] = (
                        start,
                        min(weight.numel() - start, size - int(offsets[rank][number])),
                    )
                offset = int(offsets[self.rank].get(number, 0))
                self._add(weight, ranges, flat, offset, positions.get(weight, -1))

    @property
    def flats(self) -> list[torch.Tensor]:
        return self.optimizer.single_partition_of_fp32_groups

    def gradients(self, pieces: list[Piece]) -> list[torch.Tensor]:
        if self.is_offloaded:
            self.optimizer._wait_for_offload_copies()
            return [piece.within(self.flats[piece.flat].grad) for piece in pieces]
        parts = {
            flat: [
                g
                for g in self.optimizer.averaged_gradients[flat]
                if not hasattr(g, "_zero_padding")
            ]
            for flat in {piece.flat for piece in pieces}
        }
        return [parts[p.flat][p.position] if p.length else p.weight.new_empty(0) for p in pieces]

    def drop_gradients(self) -> None:
        """As DeepSpeed does after an overflow."""
        optimizer = self.optimizer
        optimizer.zero_grad()
        optimizer._release_preflattened_grad_buffers()
        for flat in range(len(self.flats)):
            optimizer.averaged_gradients[flat] = optimizer.all_grad_tensors[flat] = None
        if self.is_offloaded:
            optimizer.reset_cpu_buffers()
            for ids in "accumulated", "partition_only", "unpublished":
                getattr(optimizer, f"_offload_{ids}_param_ids").clear()

    def publish(self) -> None:
        self.optimizer.update_lp_params()


class Stage1WithFp32Gradients(Layout):
    """bf16 with `grad_accum_dtype: fp32`. Each rank has all gradients, and steps on its part."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        for flat, weights in enumerate(optimizer.bf16_groups):
            size, begin = self.flats[flat].numel(), 0
            for position, weight in enumerate(weights):
                ends = (rank * size - begin for rank in range(self.ranks + 1))
                within = [min(max(end, 0), weight.numel()) for end in ends]
                ranges = [(start, end - start) for start, end in itertools.pairwise(within)]
                self._add(weight, ranges, flat, max(begin - self.rank * size, 0), position)
                begin += weight.numel()

    @property
    def flats(self) -> list[torch.Tensor]:
        return self.optimizer.fp32_groups_flat_partition

    @property
    def loss_scale(self) -> float:
        return 1.0

    def gradients(self, pieces: list[Piece]) -> list[torch.Tensor]:
        own = self.optimizer.fp32_groups_gradient_flat_partition
        return [piece.within(own[piece.flat]) for piece in pieces]

    def gradients_changed(self, pieces: list[Piece]) -> None:
        """The step takes the norm from all gradients."""
        own = self.optimizer.fp32_groups_gradient_flat_partition
        for whole, part in zip(self.optimizer.fp32_groups_gradients_flat, own, strict=True):
            torch.distributed.all_gather_into_tensor(whole, part.clone(), self.group)

    def drop_gradients(self) -> None:
        self.optimizer.zero_grad()

    def publish(self) -> None:
        self.optimizer.update_lp_params()


PARALLELISM = "under model parallelism"
DEEPCOMPILE, FP16_AUTOCAST = "under DeepCompile", "with torch_autocast in fp16"
# Only DeepSpeed can step in these jobs, but their fp32 copy and state lie where they usually do.
WITH_A_PLAIN_LAYOUT = (DEEPCOMPILE, FP16_AUTOCAST)
LAYOUTS: dict[str, Any] = {
    OPTIMIZER: Stage3,
    "DeepSpeedZeroOptimizer": Stage1And2,
    "BF16_Optimizer": Stage1WithFp32Gradients,
}


def why_unknown(config: dict[str, Any], model: Any, *, is_parallel: bool) -> str | None:
    """Before the engine is built. In these jobs only DeepSpeed can tell where a gradient is."""
    from deepspeed.moe.utils import is_moe_param
    from deepspeed.runtime.tensor_parallel import init_utils

    zero = config["zero_optimization"]
    offload = zero.get("offload_optimizer") or {}
    is_parallel |= any(map(is_moe_param, model.parameters()))
    is_parallel |= (config.get("tensor_parallel") or {}).get("autotp_size", 0) > 1
    is_parallel |= (getattr(init_utils, "_TP_MODEL_INIT_ARGS", None) or {}).get("tp_size", 0) > 1
    is_parallel |= bool((config.get("expert_parallel") or {}).get("enabled"))
    autocast = config.get("torch_autocast") or {}
    scales_by_torch = autocast.get("enabled") and "bf" not in str(autocast.get("dtype"))
    reasons = {
        PARALLELISM: is_parallel,
        DEEPCOMPILE: config["compile"].get("deepcompile"),
        "with the optimizer on NVMe": offload.get("device") == "nvme",
        "with a partial offload": offload.get("ratio", 1) != 1,
        "with SuperOffload": offload.get("super_offload"),
        "with ZenFlow": zero.get("zenflow"),
        "with Reflow": zero.get("reflow"),
        "with MiCS": zero.get("mics_shard_size", -1) > 0,
        FP16_AUTOCAST: scales_by_torch,
        "with DeepSpeed's own Muon": any(getattr(w, "use_muon", False) for w in model.parameters())
        or str((config.get("optimizer") or {}).get("type")).lower() == "muon",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def layout_of(engine: Any) -> Layout | None:
    """None at stage 0, where each weight has a real `grad`."""
    kind = LAYOUTS.get(type(engine.optimizer).__name__) if engine.zero_optimization() else None
    return kind(engine.optimizer) if kind else None
