"""Each project's tests, and what lets them run on CPUs without a network. Both sides get that."""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch

MOST_RANKS = 2


@dataclass
class Suite:
    # Below the checkout's `tests`.
    folders: list[str]
    prepare: Callable[[], None]
    ranks_of: Callable[[Any], int] = lambda item: 1
    before_test: Callable[[Any], None] = lambda item: None


def _prepare_deepspeed_itself() -> None:
    import cpuinfo
    import deepspeed
    import torch._dynamo  # noqa: F401
    from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder
    from deepspeed.ops.op_builder.builder import OpBuilder

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # training never calls it
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True  # torch emulates it
    processor = cpuinfo.get_cpu_info()
    cpuinfo.get_cpu_info = lambda: processor  # it takes over a second a call
    built = {kind.NAME: kind().load(verbose=False) for kind in (CPUAdamBuilder, FusedAdamBuilder)}

    def load(builder: Any, verbose: bool = False) -> Any:
        return built.get(builder.name) or pytest.skip(f"it would build {builder.name}")

    for kind in {OpBuilder, *CPUAdamBuilder.__mro__, *FusedAdamBuilder.__mro__}:
        if "jit_load" in vars(kind):
            kind.jit_load = load


def _prepare_deepspeed() -> None:
    _prepare_deepspeed_itself()
    import deepspeed
    from unit import common, util

    def on_this_rank(test: Any, request: Any, world_size: Any) -> None:
        if test.init_distributed:
            deepspeed.init_distributed("gloo")
        test.run(**test._fixture_kwargs)

    def over_ranks(flag: bool, op: Any = all) -> bool:
        """Theirs gathers a tensor without dimensions, which gloo refuses."""
        flags = [flag] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(flags, bool(flag))
        return op(flags)

    torch.multiprocessing.spawn = lambda *_, **__: pytest.skip("mylaunch would not see its ranks")
    common.DistributedExec._launch_with_file_store = on_this_rank
    common.reduce_boolean_flags = over_ranks
    common.get_master_port = lambda *_, **__: os.environ["MASTER_PORT"]
    util.bf16_required_version_check = lambda *_, **__: True
    # Tests of 0.19 read this, which 0.20 has removed.
    deepspeed.DeepSpeedEngine.sparse_tensor_module_names = ()
    _take_the_cpu_for_a_gpu(type(deepspeed.get_accelerator()))


def _take_the_cpu_for_a_gpu(accelerator: Any) -> None:
    """The tests pass a device's number where torch would take it for a GPU's."""
    tests, number = os.getcwd(), accelerator.current_device
    wrap = torch.nn.parallel.DistributedDataParallel.__init__

    def current_device(self: Any) -> Any:
        return "cpu" if sys._getframe(1).f_code.co_filename.startswith(tests) else number(self)

    def without_devices(*args: Any, device_ids: Any = 0, output_device: Any = 0, **kw: Any) -> None:
        wrap(*args, **kw)

    accelerator.current_device = current_device
    torch.nn.parallel.DistributedDataParallel.__init__ = without_devices


def _before_a_deepspeed_test(item: Any) -> None:
    """Some tests set torch's usual port, and two of them may run at once."""
    own, start = os.environ["MASTER_PORT"], torch.distributed.distributed_c10d.rendezvous

    def on_its_own_port(*args: Any, **kwargs: Any) -> Any:
        if os.getenv("MASTER_PORT") == "29500":
            os.environ["MASTER_PORT"] = own
        return start(*args, **kwargs)

    torch.distributed.distributed_c10d.rendezvous = on_its_own_port


def _ranks_of_a_deepspeed_test(item: Any) -> int:
    if not getattr(item.cls, "is_dist_test", False):
        return 1
    mark, given = item.get_closest_marker("world_size"), getattr(item, "callspec", None)
    size = mark.args[0] if mark else given and given.params.get("world_size")
    size = size or item.cls.world_size or MOST_RANKS
    return min(max(size) if isinstance(size, list) else size, MOST_RANKS)


def _prepare_accelerate() -> None:
    _prepare_deepspeed_itself()
    from accelerate import utils
    from accelerate.test_utils import testing

    testing.require_non_cpu = testing.require_fp16 = lambda test: test
    utils.is_fp16_available = utils.is_bf16_available = lambda *_, **__: True


def _before_an_accelerate_test(item: Any) -> None:
    """A local model stands for the Hub's, and tests that run at once need ports of their own."""
    import transformers

    folder = tempfile.mkdtemp(dir=".")
    shape = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=1000)
    transformers.GPT2LMHeadModel(shape).save_pretrained(folder)
    item.module.GPT2_TINY = str(Path(folder).absolute())
    if patch := getattr(item.module, "patch_environment", None):
        port = {"MASTER_PORT": os.environ["MASTER_PORT"], "MASTER_ADDR": "127.0.0.1"}
        item.module.patch_environment = lambda **variables: patch(**variables | port)


SUITES = {
    "deepspeed": Suite(
        [
            *("unit/runtime", "unit/checkpoint", "unit/v1/zero", "unit/v1/half_precision"),
            *("unit/v1/compile", "unit/v1/moe", "unit/pipe", "unit/model_parallelism"),
            *("unit/utils", "unit/comm", "unit/profiling", "unit/linear", "unit/elasticity"),
            *("unit/ulysses_alst", "unit/sequence_parallelism", "unit/ops/adam", "unit/ops/muon"),
        ],
        _prepare_deepspeed,
        _ranks_of_a_deepspeed_test,
        _before_a_deepspeed_test,
    ),
    "accelerate": Suite(["deepspeed"], _prepare_accelerate, before_test=_before_an_accelerate_test),
}
