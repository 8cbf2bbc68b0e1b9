"""Read or write a whole ZeRO-3 weight: in a collective if all ranks come, else through `exchange`.

The ranks find out which through the job's store. A read is right either way, so it waits only a
moment. A write must land once, so it waits until each rank has come or is known to have passed.
"""

import math
from typing import Any

import torch

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.callers import in_script
from ..runtime.zero import is_gathered, name_of
from . import shard_server, shard_writes, side_stream
from .rank_rendezvous import all_come, forget_earlier_keys, polls

# A read's patience is halved whenever it was in vain, so a rank that logs alone is not slowed.
MOST_PATIENCE, LEAST_PATIENCE = 1.0, 0.001
ROLL_CALL_SECONDS = 0.2
_patience = MOST_PATIENCE
_wrote_alone = False


def read(weight: Any) -> torch.Tensor:
    shard_writes.finish_prefetch(weight)
    if is_gathered(weight):
        return weight.data
    # A tensor that is made in inference mode does not count its writes.
    with torch.inference_mode(False):
        if not _all_read(weight):
            return shard_server.current().fetch([weight])[0].to(weight.device, copy=True)
        placeholder = weight.data
        weight.all_gather()
        whole = weight.data.to(placeholder.dtype)
        weight.partition()
        if whole.dtype != weight.dtype:
            weight.data = placeholder
        # safetensors refuses a tensor that covers only part of its storage.
        return whole.clone() if weight.padding_size() else whole


def write(weight: Any, whole: torch.Tensor) -> None:
    """If several ranks write, they must end with one value, and that is the first rank's."""
    global _wrote_alone
    hub, dist = shard_server.current(), torch.distributed
    with ranks.waiting():
        steps, is_first, all_came = hub.steps, *_meet_to_write(hub, weight)
    _wrote_alone = not all_came
    if all_came and dist.is_initialized():
        whole, group = whole.detach().to(weight.device).contiguous(), weight.ds_process_group
        dist.broadcast(whole, dist.get_global_rank(group, 0), group)
        shard_writes.write(weight, whole)
        shard_server.weights_changed()
    elif not shard_server.can_fetch(weight):
        raise _needs_all_ranks(weight)
    elif is_first:
        hub.push(weight, whole)
    for _ in polls(hub.timeout):
        if hub.steps > steps:
            return


def all_come_soon(call: str) -> bool:
    """For a read that one rank could also make alone."""
    global _patience
    if ranks.world_size() == 1:
        return True
    have_come = all_come(call, _patience)
    _patience = MOST_PATIENCE if have_come else max(_patience / 2, LEAST_PATIENCE)
    return have_come


def _all_read(weight: Any) -> bool:
    if not torch.distributed.is_initialized() or shard_server.current().ranks == 1:
        return torch.distributed.is_initialized()
    if shard_server.can_fetch(weight):
        return all_come_soon(f"read/{weight.ds_id}")
    if not all_come(f"read/{weight.ds_id}"):
        raise _needs_all_ranks(weight)
    return True


def _meet_to_write(hub: shard_server.Exchange, weight: Any) -> tuple[bool, bool]:
    """Whether this rank came first, and whether all came."""
    key, own = hub.come_to_write(), str(weight.ds_id)
    what = f"{in_script('A write')} changes {name_of(weight)}"
    if key is None or hub.store.compare_set(f"{key}/weight", "", own).decode() != own:
        raise Refusal(
            f"{what}, while another rank changes another weight. ZeRO-3 keeps one value of each "
            "weight: make the same writes on all ranks, or on one rank alone."
        )
    side_stream.note_use()
    is_first = hub.store.add(f"{key}/present", 1) == 1
    keys = [f"{key}/{name}" for name in ("weight", "present", "passed") if is_first]
    has_called = not is_first
    for waited in polls(math.inf):
        present = hub.store.add(f"{key}/present", 0)
        if present == hub.ranks:
            forget_earlier_keys(keys)
            return is_first, True
        if hub.store.check([f"{key}/passed"]):
            everyone = present + hub.store.add(f"{key}/passed", 0) == hub.ranks
            if hub.store.check([f"{key}/busy"]):
                break
            if everyone:
                forget_earlier_keys(keys)
                return is_first, False
        if not has_called and (_wrote_alone or waited > ROLL_CALL_SECONDS):
            hub.call_the_roll()
            has_called = True
    raise Refusal(
        f"{what} on only some ranks, and the others have gone on without it. Make the write on "
        "all ranks, or follow it with a barrier, such as accelerator.wait_for_everyone()."
    )


def _needs_all_ranks(weight: Any) -> Refusal:
    return Refusal(
        f"{in_script('The script')} uses {name_of(weight)} on only some ranks. It is on NVMe, "
        "quantized, or sharded over a part of the job, so all ranks have to run that line."
    )
