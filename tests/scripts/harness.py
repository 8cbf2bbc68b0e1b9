"""Helpers for code that runs in a rank: engines, and training against plain eager torch."""

import contextlib
import copy
import importlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
from torch._dynamo.utils import counters

# The defaults serve the pytest process, which only collects the tests that ranks will run.
RANK, RANKS = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
LOCAL_RANK = int(os.getenv("LOCAL_RANK", 0))
DEVICE = torch.device("cuda", LOCAL_RANK) if torch.cuda.is_available() else "cpu"


def ours(module):
    """A module of the mylaunch that runs in this rank."""
    return importlib.import_module(f"_mylaunch.{module}")


def start_anew(config, *overrides):
    """Put this rank as if its job had just been started with this config, and these --set."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    file = Path(f"job-{RANK}.yaml")
    file.write_text(json.dumps({"launch": {"timeout": 200}, **config}))
    ours("integration.patches").apply_the_rest()  # as the job's own config says, which has all on
    plan = ours("config.load").load_plan(file, overrides)
    ours("integration.session").start(plan, supervised=True)
    ours("runtime.ranks").tell.cache_clear()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    # DeepSpeed refuses fp16 on a CPU without native support, though torch can compute it there.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    torch.manual_seed(0)
    _forget_compiles()


def _forget_compiles():
    torch._dynamo.reset()
    counters.clear()
    torch._dynamo.utils.clear_compilation_metrics()
    ours("runs.coverage")._outcomes.clear()
    ours("runs.recorder")._whole_models.clear()
    ours("runs.recorder").record = ours("runs.records").Record(rank=RANK)


def compile_counts():
    return {
        "graphs": counters["stats"]["unique_graphs"],
        "breaks": sum(counters["graph_break"].values()),
        "backward_captures": counters["compiled_autograd"]["captures"],
    }


@contextlib.contextmanager
def refused(*parts):
    try:
        yield
    except ours("errors").Refusal as refusal:
        assert all(part in str(refusal) for part in parts), refusal
    else:
        raise AssertionError("It was not refused.")


def said(capsys, text):
    """Whether the job has printed `text`. Only rank 0 prints."""
    return RANK != 0 or text in capsys.readouterr().err


def whole(model):
    """The weights, through DeepSpeed's own gather."""
    named, weights = list(model.named_parameters()), {}
    # There are only a few buffers for weights that are on NVMe.
    swapped = any(getattr(p, "nvme_swapper", None) for _, p in named)
    for group in [[pair] for pair in named] if swapped else [named]:
        with deepspeed.zero.GatheredParameters([p for _, p in group]):
            weights |= {name: p.detach().float().cpu().clone() for name, p in group}
    return weights


def distance(first, second):
    return sum(float((first[k].cpu() - second[k].cpu()).square().sum()) for k in first) ** 0.5


def on_device(batch):
    return {name: value.to(DEVICE) for name, value in batch.items()}


def default_loss(model, batch):
    output = model(**batch)
    return getattr(output, "loss", output)


def sgd(model):
    # Adam would hide a gradient that is off by a factor.
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)


def engine_for(model, optimizer=None, **config):
    config["zero_allow_untested_optimizer"] = True
    # ZeRO-3 formats each small weight in full, for a log line that it drops. That takes time.
    with torch._tensor_str.printoptions(threshold=0, edgeitems=1):
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, batch, steps=2):
    losses = []
    for _ in range(steps):
        loss = default_loss(engine, on_device(batch))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def parity(
    model,
    batch,
    *,
    loss=default_loss,
    optimizer=sgd,
    before_step=None,
    between=None,
    wrap=None,
    steps=3,
    **config,
):
    """Some steps on an engine, against plain eager torch on the batches of all ranks.

    The `error` is their distance over the size of the update. `between` is called after each step.
    `before_step(model, step)` may change the gradients, and says whether to take the step.
    """
    _forget_compiles()
    accumulation = config.get("gradient_accumulation_steps", 1)
    clipping = config.setdefault("gradient_clipping", 0)
    plain, start = copy.deepcopy(model).to(DEVICE).train(), whole(model)
    plain_optimizer = optimizer(plain)
    engine = engine_for(wrap(model) if wrap else model, optimizer(model), **config)
    engine.train()
    for step in range(steps):
        for micro in range(accumulation):
            seed = (step * accumulation + micro) * RANKS
            engine.backward(loss(engine, on_device(batch(seed + RANK))))
            if micro < accumulation - 1 or not before_step or before_step(model, step):
                engine.step()
            else:
                model.zero_grad()
                engine.micro_steps += 1
            for rank in range(RANKS):
                (loss(plain, on_device(batch(seed + rank))) / RANKS / accumulation).backward()
        if not before_step or before_step(plain, step):
            if clipping:
                torch.nn.utils.clip_grad_norm_(plain.parameters(), clipping)
            plain_optimizer.step()
        plain_optimizer.zero_grad()
        if between:
            between(engine, plain)
    recorder = ours("runs.recorder")
    recorder.write()
    return SimpleNamespace(
        error=distance(whole(model), whole(plain)) / distance(whole(plain), start),
        block=engine.config["compile"],
        record=recorder.record,
        compiled=recorder.record.compiled,
        warnings=ours("runs.summary").warnings(recorder.record),
        **compile_counts(),
    )
