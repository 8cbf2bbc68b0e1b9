"""What shares the memory of a weight or a gradient in plain torch does so here too."""

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, RANKS, refused, whole
from loops import Net, assert_same, sharded, steps

pytestmark = pytest.mark.ranks({})


def with_aliases():
    model = Net().to(DEVICE)
    model.aliases = model.head.weight.data, model.state_dict()["blocks.0.0.weight"].T[1:]
    return model


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_an_alias_from_before_prepare(stage):
    def loop(job):
        written, read = job.model.aliases
        for batch in range(3):
            steps(job, 1, batch)
            written.clamp_(-0.2, 0.2)
        return read.clone()

    assert_same(loop, build=with_aliases, stage=stage)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_tensor_that_spans_several_weights_stops_when_it_is_used(stage):
    def from_a_vector():
        model = Net().to(DEVICE)
        model.vectors = [torch.nn.utils.parameters_to_vector(model.parameters()).detach()]
        torch.nn.utils.vector_to_parameters(model.vectors[0], model.parameters())
        return model

    steps(job := sharded(build=from_a_vector, stage=stage), 1)
    with refused("test_aliases.py", "Give the model a clone"):
        job.model.vectors[0].mul_(2)


@pytest.mark.skipif(DEVICE != "cpu", reason="A weight on a GPU has no NumPy array.")
@pytest.mark.parametrize("stage", [2, 3])
def test_a_write_to_an_early_numpy_array_is_an_error(stage):
    def with_arrays():
        model = Net()
        shared = model.head.weight.detach().numpy()
        model.arrays = {"rows": (shared[0], shared[1:]), "copy": shared.copy()}
        return model

    steps(job := sharded(build=with_arrays, stage=stage), 1)
    job.model.arrays["copy"][0] = 1
    for array in job.model.arrays["rows"]:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


def test_a_write_through_an_early_alias_reaches_the_fp32_copy():
    job = sharded(build=with_aliases, stage=2, bf16={"enabled": True})
    job.model.aliases[0].fill_(5)
    steps(job, 1)
    assert whole(job.model)["head.weight"].min() > 1


def test_a_write_that_torch_does_not_count_reaches_the_fp32_copy():
    job = sharded(stage=2, bf16={"enabled": True})
    steps(job, 1)
    weight = job.model.head.weight
    weight.new_empty(0).set_(weight.untyped_storage(), weight.storage_offset(), weight.shape).fill_(
        5
    )
    steps(job, 1)
    assert whole(job.model)["head.weight"].min() > 1


def add_the_gradient(weight):
    weight.data.add_(weight.grad, alpha=-0.5)


def add_the_weight(weight):
    weight.grad.add_(weight, alpha=0.5)


def through_views(weight):
    weight.data[0].addcmul_(weight.grad[1], weight.detach()[2])


@pytest.mark.parametrize("change", [add_the_gradient, add_the_weight, through_views])
def test_one_operation_on_a_weight_and_its_gradient(change):
    def loop(job):
        for batch in range(2):
            job.backward(batch)
            with torch.no_grad():
                change(job.model.head.weight)
            job.optimizer.step()
            job.optimizer.zero_grad()

    assert_same(loop)


def test_a_script_that_averages_a_weight_itself():
    def loop(job):
        steps(job, 1)
        dist.all_reduce(job.model.head.weight.data)
        job.model.head.weight.data /= RANKS
        steps(job, 1)

    assert_same(loop)
