"""Who decides: each case runs in a fork of its own, since the first engine fixes the block."""

import argparse
import copy
import inspect
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import deepspeed
import models
import torch
from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin, DummyOptim, DynamoBackend, TorchDynamoPlugin
from harness import CASES, case, compile_counts, engine_for, message_of, sgd, write_results
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

LAUNCHER = sys.modules["_mylaunch"]


def with_file(*overrides, **config):
    """As if the job had been started with this config."""
    Path("case.yaml").write_text(json.dumps(config or {"launch": {}}))
    load = __import__("_mylaunch.config.load", fromlist=["load_plan"]).load_plan
    LAUNCHER.worker.session.start(load("case.yaml", overrides))


def prepared(accelerator, optimizer=sgd, model=None):
    model = model or models.Net(layers=2)
    return accelerator.prepare(model, optimizer(model), DataLoader(range(8), 2))[0]


def spy_on_compile():
    calls, optimize = [], torch._dynamo.optimize

    def spy(**kwargs):
        backend = kwargs["backend"]
        calls.append({k: kwargs[k] for k in ("nopython", "dynamic")} | {"config": backend.config})
        return optimize(**kwargs)

    torch._dynamo.optimize = spy
    return calls


EAGER = {"backend": "eager"}
STAGE_3 = {"zero_optimization": {"stage": 3}}


@case
def no_backend_anywhere():
    with_file(deepspeed=STAGE_3)
    return {"block": prepared(Accelerator()).config["compile"]}


@case
def every_field_reaches_compile():
    with_file(dynamo={"backend": "inductor", "options": {"epilogue_fusion": False}})
    calls = spy_on_compile()
    accelerator = Accelerator(dynamo_plugin=TorchDynamoPlugin(fullgraph=True, dynamic=False))
    prepared(accelerator)
    return {"calls": calls, "plugin": accelerator.state.dynamo_plugin.to_dict()}


@case
def mode_reaches_compile():
    with_file(dynamo={"backend": "inductor"})
    calls = spy_on_compile()
    engine_for(models.Net(layers=2)).compile(compile_kwargs={"mode": "max-autotune"})
    return {"calls": calls}


@case
def disable():
    with_file(dynamo=EAGER)
    engine = prepared(Accelerator(dynamo_plugin=TorchDynamoPlugin(disable=True)))
    engine(**models.vectors(0))
    return {"block": engine.config["compile"]}


@case
def plugin_changed_later():
    with_file(deepspeed=STAGE_3)
    accelerator = Accelerator()
    accelerator.state.dynamo_plugin.backend = DynamoBackend.EAGER
    return {"block": prepared(accelerator).config["compile"]}


@case
def variable_set_by_the_script():
    with_file(deepspeed=STAGE_3)
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = "EAGER"
    return {"block": prepared(Accelerator()).config["compile"]}


@case
def two_backends():
    with_file(dynamo=EAGER)
    return {"message": message_of(Accelerator, dynamo_backend="aot_eager")}


@case
def set_beats_the_script():
    with_file("dynamo.backend=eager", "deepspeed.zero_optimization.stage=1")
    plugin = DeepSpeedPlugin(zero_stage=2)
    engine = prepared(Accelerator(dynamo_backend="inductor", deepspeed_plugin=plugin))
    return {"block": engine.config["compile"], "stage": engine.zero_optimization_stage()}


@case
def too_late():
    with_file(deepspeed=STAGE_3)
    with deepspeed.zero.Init():
        models.Net(layers=2)
    return {"message": message_of(Accelerator, dynamo_backend="eager")}


@case
def library_defaults_yield():
    config = {**STAGE_3, "steps_per_print": 7, "gradient_accumulation_steps": 2}
    with_file(dynamo=EAGER, deepspeed=config)
    plugins = {"deepspeed_plugin": DeepSpeedPlugin(), "dynamo_plugin": TorchDynamoPlugin()}
    accelerator = Accelerator(**plugins)
    steps = accelerator.gradient_accumulation_steps
    engine = prepared(accelerator)
    by_block = "forward" in vars(engine.module.blocks[0])
    return {"config": engine.config, "accumulation": steps, "by_block": by_block}


@case
def two_stages():
    with_file(deepspeed=STAGE_3)
    return {"message": message_of(DeepSpeedPlugin, zero_stage=2)}


@case
def two_accumulations():
    with_file(deepspeed={"gradient_accumulation_steps": 2})
    return {"message": message_of(Accelerator, gradient_accumulation_steps=4)}


@case
def two_precisions():
    with_file(deepspeed={"fp16": {"enabled": True}})
    return {"message": message_of(Accelerator, mixed_precision="bf16")}


@case
def fp16_casts_its_inputs():
    with_file(deepspeed=STAGE_3, mixed_precision="fp16")
    return {"loss": str(prepared(Accelerator())(**models.vectors(0)).dtype)}


@case
def fp16_of_the_trainer():
    with_file(deepspeed=STAGE_3)
    return TrainingArguments("trainer", fp16=True).hf_deepspeed_config.config["fp16"]


@case
def fp16_section_of_the_user():
    with_file(deepspeed={"fp16": {"enabled": "auto"}}, mixed_precision="fp16")
    return {"section": prepared(Accelerator()).config["fp16"]}


@case
def accumulation_of_the_script():
    with_file(deepspeed=STAGE_3)
    accelerator = Accelerator(gradient_accumulation_steps=4)
    engine = prepared(accelerator)
    accelerator.clip_grad_norm_(engine.parameters(), 0.25)
    return {"config": {k: v for k, v in engine.config.items() if k != "steps_per_print"}}


@case
def old_compile_keys():
    with_file(deepspeed=STAGE_3)
    block = {"enabled": True, "backend": "eager"}
    return {"block": engine_for(models.Net(layers=2), compile=block).config["compile"]}


@case
def config_in_args():
    with_file(dynamo=EAGER, deepspeed=STAGE_3)
    own = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.5, "betas": "auto", "torch_adam": True}}
    }
    Path("own.json").write_text(json.dumps(own | {"train_batch_size": "auto"}))
    args = argparse.Namespace(deepspeed_config="own.json")
    engine, *_ = deepspeed.initialize(args=args, model=models.Net(layers=2))
    return {"config": engine.config, "args": args.deepspeed_config}


@case
def autos_without_the_trainer():
    adam = {"lr": "auto", "betas": "auto", "eps": "auto", "torch_adam": True}
    zero = {"stage": 3, "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
    optimizer = {"type": "AdamW", "params": adam}
    with_file(deepspeed={"zero_optimization": zero, "optimizer": optimizer})
    engine = prepared(Accelerator(), lambda m: DummyOptim(m.parameters(), lr=0.5, eps=1e-5))
    return {"config": {k: v for k, v in engine.config.items() if k != "steps_per_print"}}


@case
def tuning_fills_only_what_is_open():
    with_file(deepspeed={"zero_optimization": {"stage": 3, "prefetch_bucket_size": 123}})
    model = models.Net(layers=2)
    engine = engine_for(model, torch.optim.AdamW(model.parameters(), foreach=True))
    return {"zero": engine.config["zero_optimization"], **engine.optimizer.param_groups[0]}


@case
def tuning_off():
    # `collectives` stays on, since without it DeepSpeed builds an op for most of a minute.
    with_file(deepspeed=STAGE_3, tuning=dict.fromkeys(["blocks", "buckets", "optimizer"], False))
    model = models.Net(layers=2)
    engine = engine_for(model, torch.optim.AdamW(model.parameters()))
    leaf = hasattr(model.blocks[0], "_z3_leaf")
    return {
        "zero": engine.config["zero_optimization"],
        "leaf": leaf,
        **engine.optimizer.param_groups[0],
    }


@case
def instruction_sets():
    from torch._inductor import cpu_vec_isa as isa

    isa.VecISA.check_build = lambda self, code: True
    ours, upstream = isa.valid_vec_isa_list(), inspect.unwrap(isa.valid_vec_isa_list)()
    return {"ours": list(map(str, ours)), "upstream": list(map(str, upstream))}


@case
def bare_init_takes_the_dtype():
    with_file(deepspeed=STAGE_3, mixed_precision="bf16")
    with deepspeed.zero.Init():
        return {"dtype": str(torch.nn.Linear(2, 2).weight.dtype)}


@case
def whole_model():
    with_file(dynamo={**EAGER, "use_regional_compilation": False}, deepspeed=STAGE_3)
    engine = prepared(Accelerator())
    engine(**models.vectors(0))
    return {"by_block": "forward" in vars(engine.module.blocks[0])}


@case
def copy_of_a_compiled_model():
    with_file(dynamo=EAGER)
    model = engine_for(models.Net(layers=2)).module
    twin = copy.deepcopy(model.blocks[0])
    torch.nn.init.zeros_(twin.down.weight), torch.nn.init.zeros_(twin.down.bias)
    x = models.vectors(0)["x"]
    return {"own_weights": torch.equal(twin(x), x), "other": torch.equal(model.blocks[0](x), x)}


class Breaks(models.Block):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


@case
def block_that_cannot_be_compiled():
    with_file(dynamo={**EAGER, "fullgraph": True})
    message = message_of(engine_for(models.Net(block=Breaks, layers=2)), **models.vectors(0))
    with_file(dynamo={**EAGER, "fullgraph": True}, eager_blocks=["Breaks"])
    eager = message_of(engine_for(models.Net(block=Breaks, layers=2)), **models.vectors(0))
    return {"message": message, "with_the_setting": eager}


@case
def reasons():
    with_file(dynamo=EAGER)
    engine = engine_for(models.Net(block=Breaks, layers=2))
    torch._dynamo.config.recompile_limit = 2
    for x in torch.zeros(4, 15), torch.zeros(5, 15), torch.zeros(2, 2, 15), torch.zeros(1, 15):
        engine(x.requires_grad_())
    recorder = LAUNCHER.worker.recording.recorder
    recorder.write()
    return recorder.record.model_dump(exclude={"graphs", "breaks"})


def trained(**arguments):
    arguments = TrainingArguments("trainer", max_steps=1, save_strategy="no", **arguments)
    data = [{k: v[0] for k, v in models.tokens(0).items()}] * 64
    trainer = Trainer(models.llama(2), arguments, train_dataset=data)
    trainer.train()
    config = trainer.model_wrapped.config
    return trainer, {k: v for k, v in config.items() if k != "steps_per_print"}


@case
def trainer_asks_for_compile_only():
    with_file(dynamo=EAGER, deepspeed={"gradient_clipping": 0.5, "gradient_accumulation_steps": 2})
    trainer, config = trained(torch_compile=True, deepspeed=STAGE_3)
    return {"config": config, "accumulation": trainer.args.gradient_accumulation_steps}


@case
def trainer_conflict():
    with_file(deepspeed={"gradient_clipping": 0.5})
    return {"message": message_of(trained, max_grad_norm=1.0)}


@case
def trainer_in_bf16_on_cpu():
    with_file(deepspeed=STAGE_3, mixed_precision="bf16")
    trainer, config = trained(max_grad_norm=0.3)
    return {"dtype": str(trainer.model.lm_head.weight.dtype), "config": config}


@case
def trainer_saves_with_gather_off():
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": False}
    with_file(deepspeed={"zero_optimization": zero | {"stage3_param_persistence_threshold": 0}})
    trained()[0].save_model("gather-off")
    model = type(models.llama(2)).from_pretrained("gather-off")
    return {"shape": list(model.lm_head.weight.ds_shape)}


@case
def trainer_evaluates_first_at_stage_2():
    with_file(dynamo=EAGER, deepspeed={"zero_optimization": {"stage": 2}})
    data = [{k: v[0] for k, v in models.tokens(0).items()}] * 8
    arguments = TrainingArguments("trainer", max_steps=2, learning_rate=0.01, save_strategy="no")
    trainer = Trainer(models.llama(2), arguments, train_dataset=data, eval_dataset=data)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    stage = trainer.model_wrapped.zero_optimization_stage()
    return {"before": before, "after": trainer.evaluate()["eval_loss"], "stage": stage}


def in_a_fork(name, results):
    try:
        results.put(json.dumps({**CASES[name](), **compile_counts()}, default=str))
    except Exception:
        results.put(json.dumps({"crash": traceback.format_exc()}))


if __name__ == "__main__":
    models.llama(1)  # imported once, not in each fork
    context, found = multiprocessing.get_context("fork"), {}
    for name in sys.argv[1:] or CASES:
        queue = context.Queue()
        process = context.Process(target=in_a_fork, args=(name, queue))
        process.start()
        found[name] = json.loads(queue.get(timeout=120))
        process.join()
        write_results(found)
