"""The stand-in GPU fails where a GPU would. Each check gets a planted fault, and then its cure."""

import importlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import deepspeed
import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, RANK, RANKS
from torch.nn.functional import scaled_dot_product_attention

pytestmark = [pytest.mark.standin, pytest.mark.ranks]
MIB = 2**20


@pytest.fixture(autouse=True)
def _on_an_idle_device():
    if DEVICE != "cpu" and RANKS > 1:
        deepspeed.init_distributed()
        torch.cuda.set_device(DEVICE)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    yield
    if DEVICE != "cpu" and RANKS > 1:
        torch.cuda.synchronize()


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


def mebibytes(count):
    return torch.empty(count * MIB, dtype=torch.uint8, device=DEVICE)


def waits():
    return importlib.import_module("_mylaunch_standin.waits").take()


@pytest.mark.ranks(count=3)
def test_three_ranks_compute_through_nccl():
    assert (dist.get_backend(), deepspeed.get_accelerator().device_name()) == ("nccl", "cuda")
    dist.all_reduce(total := ones(2) * RANK)
    dist.all_gather_into_tensor(everyones := ones(6), ones(1, 2) * RANK)
    assert (total.device.index, total.tolist()) == (RANK, [3, 3])
    assert everyones.tolist() == [0, 0, 1, 1, 2, 2]


def test_a_cpu_tensor_in_a_collective():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))
    with pytest.raises(ValueError, match="must be CUDA"):
        dist.all_gather_into_tensor(ones(4), torch.ones(2))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(ones(4)[::2])


def test_a_cpu_tensor_in_an_op():
    mixed = [
        lambda: ones(2) + torch.ones(2),
        lambda: torch.cat([ones(2), torch.ones(2)]),
        lambda: torch.nn.functional.embedding(torch.zeros(2, dtype=torch.long), ones(2, 2)),
        lambda: ones(2) + torch.ones(2, device=f"cuda:{1 - RANK}"),
    ]
    for op in mixed:
        with pytest.raises(RuntimeError, match="same device"):
            op()
    assert (ones(3)[torch.tensor([0, 2])] * torch.tensor(2.0)).tolist() == [2, 2]


def test_the_backward_has_its_own_thread_and_a_new_thread_is_on_gpu_0():
    threads, x = [], ones(2).requires_grad_()
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    x.square().sum().backward()
    assert threads and threads != [threading.current_thread()]
    assert ThreadPoolExecutor().submit(torch.cuda.current_device).result() == 0


def write_the_buffer():
    return ones(8)


def test_a_read_that_is_not_ordered_after_its_write():
    side, flat = torch.cuda.Stream(), write_the_buffer()
    both_stacks = r"(?s)no event.*fill_ writes.*write_the_buffer.*sum reads.*flat\[2:\]"
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match=both_stacks):
        flat[2:].sum()
    side.wait_stream(torch.cuda.current_stream())
    flat[:2].zero_()
    with torch.cuda.stream(side):
        assert flat[2:].sum() == 6


def test_a_write_that_is_not_ordered_after_a_read():
    side, x = torch.cuda.Stream(), ones(8)
    torch.cuda.current_stream().record_event().wait(side)
    with torch.cuda.stream(side):
        x.sum()
    with pytest.raises(RuntimeError, match=r"(?s)sum reads.*zero_ writes"):
        x.zero_()


def test_a_collective_that_nobody_waits_for():
    work = dist.all_reduce(x := ones(2), async_op=True)
    with pytest.raises(RuntimeError, match=r"(?s)allreduce_ writes.*sum reads"):
        x.sum()
    work.wait()
    assert x.sum() == 4


@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_that_is_reused_too_early(is_recorded):
    side, x = torch.cuda.Stream(), mebibytes(12).zero_()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x[:8].sum()
    if is_recorded:
        x.record_stream(side)
    address = x.data_ptr()
    del x
    other = mebibytes(12)
    assert (other.data_ptr() == address) != is_recorded
    if is_recorded:
        other.zero_()
    else:
        with pytest.raises(RuntimeError, match=r"(?s)Memory is reused.*sum reads.*zero_ writes"):
            other.zero_()


def test_a_wait_for_a_stream_that_holds_a_collective_blocks():
    store, x = dist.distributed_c10d._get_default_store(), ones(2)
    if RANK == 1:
        store.wait(["may come"])
    dist.all_reduce(x)  # which returns at once
    if RANK == 0:
        pool, side = ThreadPoolExecutor(), torch.cuda.Stream()
        held = pool.submit(torch.cuda.current_stream().synchronize)
        pool.submit(side.synchronize).result(20)
        was_held = not wait([held], 0.5).done and not torch.cuda.current_stream().query()
        store.set("may come", "")
        held.result(20)
        assert was_held
    assert x.tolist() == [2, 2]


def test_each_stream_has_its_own_pool():
    before = torch.cuda.memory_reserved()
    mebibytes(12), mebibytes(0)
    mebibytes(12)
    assert torch.cuda.memory_reserved() - before == 12 * MIB
    with torch.cuda.stream(torch.cuda.Stream()):
        mebibytes(12)
    assert torch.cuda.memory_reserved() - before == 24 * MIB


def test_a_recorded_block_is_held_until_the_device_catches_up():
    def held():
        mebibytes(1)  # the allocator looks at its events when it is asked for memory
        stats = torch.cuda.memory_stats()
        return stats["active_bytes.all.current"] - stats["allocated_bytes.all.current"]

    def fill_the_queue():
        for _ in range(2100):
            counter.zero_()

    counter = ones(1)
    for catch_up in torch.cuda.synchronize, fill_the_queue:
        with torch.cuda.stream(torch.cuda.Stream()):
            block = mebibytes(12)
        block.zero_().record_stream(torch.cuda.current_stream())
        del block
        time.sleep(0.05)
        assert held() == 12 * MIB
        catch_up()
        assert held() == 0


def test_out_of_memory_after_the_cache_has_been_emptied():
    total, retries = torch.cuda.mem_get_info()[1], torch.cuda.memory_stats()["num_alloc_retries"]
    mebibytes(total // MIB // 2)
    most = mebibytes(total // MIB * 3 // 4)
    assert torch.cuda.memory_stats()["num_alloc_retries"] == retries + 1
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty_like(most)
    del most
    torch.cuda.empty_cache()


def test_waits_are_counted_by_line():
    x, pinned = ones(4), torch.ones(4).pin_memory()
    waits()
    (x + 1).sum(), pinned.copy_(x, non_blocking=True), x.copy_(pinned, non_blocking=True)
    dist.all_reduce(x, async_op=True).wait()
    assert not waits()
    for _ in range(3):
        x.sum().item()
    x.cpu(), x[x > 0], x.nonzero(), torch.ones(4).to(DEVICE), torch.cuda.synchronize()
    counts = waits()
    assert list(counts.values()) in ([3, 5], [5, 3])
    assert all(place.startswith("standin/test_checks.py:") for place in counts)


def test_the_device_has_random_numbers_of_its_own():
    host, device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.nn.functional.dropout(torch.rand(64, device=DEVICE))
    assert torch.equal(torch.get_rng_state(), host)
    torch.cuda.set_rng_state(device)
    assert torch.equal(torch.nn.functional.dropout(torch.rand(64, device=DEVICE)), first)


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"attn_mask": torch.ones(5, 5).triu().bool()}]
)
@pytest.mark.parametrize("shared", [4, 2])
def test_attention_is_fused_as_on_cuda_and_gives_the_cpus_gradients(options, shared):
    """In fp32 no fused kernel shares keys among heads."""

    def gradients(device):
        torch.manual_seed(0)
        inputs = [
            torch.randn(2, heads, 5, 8).to(device).requires_grad_() for heads in (4, shared, shared)
        ]
        moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
        output = scaled_dot_product_attention(*inputs, enable_gqa=True, **moved)
        assert ("Efficient" in output.grad_fn.name()) == (device != "cpu" and shared == 4)
        return [g.cpu() for g in torch.autograd.grad(output.square().sum(), inputs)]

    torch.testing.assert_close(gradients(DEVICE), gradients("cpu"))


def test_fused_adam_steps_as_torchs_does():
    weights = [torch.nn.Parameter(torch.arange(4.0, device=device)) for device in (DEVICE, "cpu")]
    kinds = deepspeed.ops.adam.FusedAdam, torch.optim.AdamW
    for weight, kind in zip(weights, kinds, strict=True):
        optimizer = kind([weight], lr=0.1, weight_decay=0.1)
        for _ in range(3):
            weight.grad = weight.detach().sin()
            optimizer.step()
    torch.testing.assert_close(weights[0].cpu(), weights[1])
