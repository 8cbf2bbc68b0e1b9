"""Runs many cases in one launch, since a launch costs more than a case."""

import copy
import gc
import importlib
import json
import os
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
from torch._dynamo.utils import counters

# The defaults serve the pytest process, which only collects the tests that ranks will run.
RANK, RANKS = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
LOCAL_RANK = int(os.getenv("LOCAL_RANK", 0))
DEVICE = torch.device("cuda", LOCAL_RANK) if torch.cuda.is_available() else "cpu"
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def run_cases():
    results = {}
    for name in sys.argv[1:] or CASES:
        torch._dynamo.reset()
        counters.clear()
        torch.manual_seed(0)
        began = time.time()
        try:
            results[name] = {**CASES[name](), **compile_counts()}
        except Exception:
            results[name] = {"crash": traceback.format_exc()}
        results[name]["seconds"] = time.time() - began
        write_results(results)
        gc.collect()
        gc.freeze()  # or each collection walks all of the libraries again


def write_results(results):
    Path(f"results-{RANK}.json").write_text(json.dumps(results, indent=1))


def compile_counts():
    return {
        "graphs": counters["stats"]["unique_graphs"],
        "breaks": sum(counters["graph_break"].values()),
        "backward_captures": counters["compiled_autograd"]["captures"],
    }


def ours(module):
    """A module of the mylaunch that runs in this rank."""
    return importlib.import_module(f"_mylaunch.{module}")


def compiled_parity(model, batch, **options):
    """`parity` from a fresh start, with dynamo's counts and what the summary would say."""
    torch._dynamo.reset()
    counters.clear()
    ours("worker.recording.coverage")._outcomes.clear()
    result = parity(model, batch, **options)
    recorder = ours("worker.recording.recorder")
    recorder.write()
    record = recorder.record.model_copy(update={"eager": []})
    warnings = ours("runs.summary").warnings(record)
    return SimpleNamespace(
        **result, **compile_counts(), compiled=record.compiled, warnings=warnings, record=record
    )


def message_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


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
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def parity(model, batch, *, loss=default_loss, optimizer=sgd, between=None, wrap=None, **config):
    """Three steps on an engine, against plain eager torch on the batches of all ranks."""
    accumulation = config.get("gradient_accumulation_steps", 1)
    clipping = config.setdefault("gradient_clipping", 0)
    plain, start = copy.deepcopy(model).to(DEVICE).train(), whole(model)
    plain_optimizer = optimizer(plain)
    engine = engine_for(wrap(model) if wrap else model, optimizer(model), **config)
    engine.train()
    extra = {}
    for step in range(3):
        for micro in range(accumulation):
            seed = (step * accumulation + micro) * RANKS
            engine.backward(loss(engine, on_device(batch(seed + RANK))))
            engine.step()
            for rank in range(RANKS):
                (loss(plain, on_device(batch(seed + rank))) / RANKS / accumulation).backward()
        if clipping:
            torch.nn.utils.clip_grad_norm_(plain.parameters(), clipping)
        plain_optimizer.step()
        plain_optimizer.zero_grad()
        if between:
            extra[f"after step {step}"] = between(engine, plain)
    return {
        "error": distance(whole(model), whole(plain)) / distance(whole(plain), start),
        "block": engine.config["compile"],
        **extra,
    }
