"""What shares a weight's or a gradient's memory in plain torch does so here, or its use stops."""

import copy

import pytest
import torch
from harness import RANK, refused
from loops import assert_same, sharded, steps
from torch import nn

pytestmark = pytest.mark.ranks({})


def before_each_step(work):
    def loop(job):
        for batch in range(2):
            job.backward(batch)
            work(job.model.head.weight, job.model.spare.weight)
            job.optimizer.step()
            job.optimizer.zero_grad()

    return loop


def assignments_that_keep_it(weight, _):
    gradient = weight.grad
    gradient.data = gradient.data * 2
    gradient.data += 0.01
    weight.grad = gradient.mul_(0.5)
    weight.grad = weight.grad.data
    gradient.mul_(3)


def through_one_buffer(*weights):
    for weight, part in zip(weights, weights[0].grad.new_empty(2, 5, 7), strict=True):
        weight.grad = part.copy_(weight.grad * 2)


EXACT = {
    "_grad": lambda weight, _: weight._grad.mul_(3),
    "set_": lambda weight, _: weight.grad.set_(torch.ones_like(weight.grad)),
    "a shallow copy": lambda weight, _: copy.copy(weight.grad).mul_(3),
    "a view by keyword": lambda weight, _: torch.flatten(input=weight.grad).mul_(3),
    "a second argument": lambda a, b: torch.broadcast_tensors(a.data, b.data)[1].mul_(0.5),
    "assignments": assignments_that_keep_it,
    "one buffer": through_one_buffer,
    "clipped twice": lambda a, b: nn.utils.clip_grad_norm_([a, b, a], 0.01),
}


@pytest.mark.parametrize("work", EXACT)
def test_as_in_plain_torch(work):
    assert_same(before_each_step(EXACT[work]))


def the_replaced_gradient(weight, _):
    old, weight.grad = weight.grad, torch.ones_like(weight.grad)
    weight.grad.add_(old)


def the_replaced_data(weight, _):
    old, weight.grad.data = weight.grad.data, torch.ones_like(weight.grad)
    weight.grad.add_(old)


def changing_the_assigned(name):
    def work(weight, _):
        setattr(weight, name, new := torch.ones_like(weight.grad))
        new.mul_(2)

    return work


STOPS = {
    "the replaced gradient": (the_replaced_gradient, "an assignment has used up"),
    "its replaced data": (the_replaced_data, "an assignment has used up"),
    "an assigned gradient": (changing_the_assigned("grad"), "later write to that copy is lost"),
    "an assigned weight": (changing_the_assigned("data"), "later write to that copy is lost"),
    "a shared gradient": (lambda a, b: setattr(a, "grad", b.grad), "clone()"),
    "a shared weight": (lambda a, b: setattr(a, "data", b.data), "in the same memory"),
    "a storage": (lambda a, _: a.grad.untyped_storage().fill_(0), "storage of head.weight"),
}


@pytest.mark.parametrize("case", STOPS)
def test_stops(case):
    work, words = STOPS[case]
    with refused("test_shared_memory.py", words):
        before_each_step(work)(sharded())


def test_a_state_dict_follows_the_weights_until_they_get_other_memory():
    def loop(job):
        state, seen = job.model.state_dict(), []
        for batch in range(3):
            steps(job, 1, first=batch)
            seen.append(state["head.weight"].mul_(0.9).cpu().clone())
            if batch == 1:
                job.model.head.weight.data = job.model.head.weight.data * 2
        return seen

    assert_same(loop)


def test_a_write_in_a_backward_to_a_released_weight():
    def loop(job):
        def halve(_):
            job.model.head.bias.data.mul_(0.5)

        def at_the_input(_, args):
            args[0].requires_grad_().register_hook(halve)

        job.model.blocks.register_forward_pre_hook(at_the_input)
        model = job.model if job.is_plain else job.engine
        for batch in range(2):
            model(batch).backward()
            job.optimizer.step()
            job.optimizer.zero_grad()

    assert_same(loop)


def test_a_model_that_is_cast_after_training_is_saved_and_trains_no_more():
    job = sharded()
    steps(job, 1)
    expected = job.model.head.weight.detach().bfloat16()
    job.model.bfloat16()
    assert job.model.head.weight.equal(expected)
    if RANK == 0:
        assert job.model.state_dict()["head.weight"].equal(expected.cpu())
    job.accelerator.wait_for_everyone()
    job.model.float()
    with refused("follows a cast", "mixed_precision"):
        steps(job, 1)
