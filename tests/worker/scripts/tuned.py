"""What tuning changes in a step, each against the plain way."""

import functools
import inspect

import deepspeed
import models
import torch
from harness import (
    DEVICE,
    RANK,
    case,
    engine_for,
    message_of,
    on_device,
    parity,
    run_cases,
    sgd,
)
from models import Net, tokens, vectors

VOCABULARY = 10_000


def wide_llama():
    options = models.SMALL | {"vocab_size": VOCABULARY, "num_hidden_layers": 2}
    return models.hf.LlamaForCausalLM(models.hf.LlamaConfig(**options))


@case
def large_vocabulary():
    def loss(model, batch):
        labels = batch["labels"].clone()
        labels[0, :3] = -100
        count = torch.tensor(7, device=DEVICE)  # as the Trainer passes it
        return model(input_ids=batch["input_ids"], labels=labels, num_items_in_batch=count).loss

    return parity(wide_llama(), tokens, loss=loss, gradient_clipping=0.05)


@case
def wrong_labels():
    model, ids = wide_llama(), tokens(0)["input_ids"]
    engine_for(model, sgd(model))
    logits = torch.zeros(*ids.shape, VOCABULARY)

    def with_labels(labels):
        return message_of(model.loss_function, logits, labels, vocab_size=VOCABULARY)

    cases = {"right": ids, "negative": -ids, "large": ids + VOCABULARY, "short": ids[:, :3]}
    return {name: with_labels(labels) for name, labels in cases.items()}


@case
def the_scripts_own_loss():
    model = wide_llama()
    model.loss_function = own = functools.wraps(model.loss_function)(lambda logits: logits.mean())
    engine_for(model, sgd(model))
    return {"kept": model.loss_function is own}


@case
def packed_reduce():
    """NCCL's path, which CPU ranks take only when there are many."""
    from deepspeed.runtime.comm.coalesced_collectives import reduce_scatter_coalesced
    from deepspeed.runtime.zero import stage3

    deepspeed.init_distributed()
    group, ours = torch.distributed.group.WORLD, stage3.reduce_scatter_coalesced
    torch.manual_seed(RANK)
    tensors = [torch.randn(shape, device=DEVICE) for shape in [(1,), (3, 5), (2,), (6, 4), (7,)]]
    expected = reduce_scatter_coalesced([tensor.clone() for tensor in tensors], group)
    torch.testing.assert_close(ours(tensors, group), expected)
    return {"lengths": [len(part) for part in expected]}


@case
def uneven_shards():
    return parity(Net(layers=3), vectors, zero_optimization={"reduce_bucket_size": 500})


class Scales(torch.nn.Module):
    """257 elements, so that each block lies one element further off alignment."""

    def __init__(self):
        super().__init__()
        self.scale, self.shift = (torch.nn.Parameter(torch.ones(n, 1)) for n in (256, 1))

    def forward(self, x):
        return (x * self.scale.T).tanh() + self.shift


@case
def odd_offsets():
    model = torch.nn.Sequential(*(Scales() for _ in range(4)))

    def batch(seed):
        return {"x": torch.randn(8, 256, generator=torch.Generator().manual_seed(seed))}

    def loss(model, batch):
        return model(batch["x"].requires_grad_()).square().mean()

    result = parity(model, batch, loss=loss)
    return result | {"aligned": [block.scale.data_ptr() % 16 == 0 for block in model]}


@case
def walks():
    """How often DeepSpeed lists a block's weights in a step."""
    model, callers = Net(layers=2), []
    engine = engine_for(model, sgd(model))
    block = model.blocks[0]

    def counted(*args, **kwargs):
        callers.append(inspect.stack(0)[1].function)
        return torch.nn.Module.named_parameters(block, *args, **kwargs)

    block.named_parameters = counted
    for _ in range(3):
        callers.clear()
        engine.backward(engine(**on_device(vectors(RANK))))
        engine.step()
    return {"callers": callers}


@case
def fp16():
    def loss(model, batch):
        return model(x=batch["x"].to(next(model.parameters()).dtype))

    options = {"fp16": {"enabled": True, "initial_scale_power": 8}, "gradient_clipping": 0.05}
    return parity(Net(layers=2).half().float(), vectors, loss=loss, **options)


if __name__ == "__main__":
    run_cases()
