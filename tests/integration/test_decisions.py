"""The six rules of who decides, with the real libraries in a real rank."""

import argparse
import copy
import json
import pickle
from pathlib import Path

import deepspeed
import models
import pytest
import torch
import yaml
from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin, DummyOptim, DynamoBackend, TorchDynamoPlugin
from harness import (
    DEVICE,
    compile_counts,
    engine_for,
    on_device,
    ours,
    refused,
    said,
    sgd,
    start_anew,
)
from models import Net, vectors
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from tests.jobs import OFF

EAGER = {"backend": "eager"}
ON = {"enabled": True, "backend": "eager"}
STAGE_3 = {"zero_optimization": {"stage": 3}}


def with_file(**config):
    return pytest.mark.ranks(config, count=1)


def prepared(accelerator, optimizer=sgd):
    model = Net(layers=2)
    return accelerator.prepare(model, optimizer(model), DataLoader(range(8), 2))[0]


def block_of(engine):
    assert compile_counts()["graphs"] == 0  # nothing compiles before the first forward
    return engine.config["compile"]


def is_compiled_by_block(engine):
    return "forward" in vars(engine.module.blocks[0])


def spy_on_compile(monkeypatch):
    calls, optimize = [], torch._dynamo.optimize

    def spy(**kwargs):
        config = kwargs["backend"].config
        calls.append({name: kwargs[name] for name in ("nopython", "dynamic")} | {"config": config})
        return optimize(**kwargs)

    monkeypatch.setattr(torch._dynamo, "optimize", spy)
    return calls


def trainer_with(**arguments):
    arguments = TrainingArguments("trainer", save_strategy="no", **{"max_steps": 1, **arguments})
    data = [{name: value[0] for name, value in models.tokens(0).items()}] * 64
    return Trainer(models.llama(2), arguments, train_dataset=data, eval_dataset=data[:8])


def trained(**arguments):
    trainer = trainer_with(**arguments)
    trainer.train()
    return trainer


@with_file(deepspeed=STAGE_3)
def test_with_no_backend_anywhere_compile_is_off():
    assert block_of(prepared(Accelerator())) == OFF


@with_file(dynamo={"backend": "inductor", "options": {"epilogue_fusion": False}})
def test_every_field_reaches_torch_compile(monkeypatch):
    calls, options = spy_on_compile(monkeypatch), {"epilogue_fusion": False}
    accelerator = Accelerator(dynamo_plugin=TorchDynamoPlugin(fullgraph=True, dynamic=False))
    prepared(accelerator)
    assert calls == [{"nopython": True, "dynamic": False, "config": options}]
    assert accelerator.state.dynamo_plugin.options == options


@with_file(dynamo={"backend": "inductor"})
def test_the_mode_of_engine_compile_reaches_torch_compile(monkeypatch):
    calls = spy_on_compile(monkeypatch)
    engine_for(Net(layers=2)).compile(compile_kwargs={"mode": "max-autotune"})
    assert calls[-1]["config"]["max_autotune"]


@with_file(dynamo=EAGER)
def test_disable():
    engine = prepared(Accelerator(dynamo_plugin=TorchDynamoPlugin(disable=True)))
    engine(**on_device(vectors(0)))
    assert block_of(engine) == {"enabled": False, "backend": "eager"}


@with_file(deepspeed=STAGE_3)
def test_the_plugin_is_changed_later():
    accelerator = Accelerator()
    accelerator.state.dynamo_plugin.backend = DynamoBackend.EAGER
    assert block_of(prepared(accelerator)) == ON


@with_file(dynamo=EAGER)
def test_all_plugins_of_a_process_are_the_live_one():
    own, accelerator = TorchDynamoPlugin(), Accelerator()
    own.dynamic = True
    assert own.backend == DynamoBackend.EAGER
    assert accelerator.state.dynamo_plugin.to_kwargs().items() >= {
        ("dynamic", True),
        ("backend", "eager"),
    }


@with_file(deepspeed=STAGE_3)
def test_the_script_sets_a_variable(monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    assert block_of(prepared(Accelerator())) == ON


@with_file(deepspeed=STAGE_3)
def test_old_compile_keys_are_inputs():
    assert block_of(engine_for(Net(layers=2), compile=dict(ON))) == ON


@with_file()
def test_set_beats_the_script_and_a_line_says_so(capsys):
    start_anew({}, "dynamo.backend=eager", "deepspeed.zero_optimization.stage=1")
    plugin = DeepSpeedPlugin(zero_stage=2)
    engine = prepared(Accelerator(dynamo_backend="inductor", deepspeed_plugin=plugin))
    assert (block_of(engine), engine.zero_optimization_stage()) == (ON, 1)
    assert said(capsys, 'overrides "inductor" (TorchDynamoPlugin at test_decisions.py')


@with_file(dynamo=EAGER)
def test_two_backends():
    with refused('"eager" (job-0.yaml', '"aot_eager" (TorchDynamoPlugin at '):
        Accelerator(dynamo_backend="aot_eager")


@with_file(deepspeed=STAGE_3)
def test_two_stages():
    with refused("3 (job-0.yaml", "2 (DeepSpeedPlugin(zero_stage=) at "):
        DeepSpeedPlugin(zero_stage=2)


@with_file(deepspeed={"gradient_accumulation_steps": 2})
def test_two_accumulations():
    with refused("2 (job-0.yaml", "4 (Accelerator(gradient_accumulation_steps=)"):
        Accelerator(gradient_accumulation_steps=4)


@with_file(deepspeed={"fp16": {"enabled": True}})
def test_two_precisions():
    with refused("job-0.yaml", "Accelerator(mixed_precision=)"):
        Accelerator(mixed_precision="bf16")


@with_file(deepspeed={"gradient_clipping": 0.5})
def test_two_clippings():
    with refused("0.5 (job-0.yaml", "1.0 (TrainingArguments(max_grad_norm=)"):
        trainer_with(max_grad_norm=1.0)


@with_file(deepspeed=STAGE_3)
def test_a_backend_after_the_first_init_is_too_late():
    with deepspeed.zero.Init():
        Net(layers=2)
    with refused("zero.Init at test_decisions.py:", "--set dynamo.backend=eager"):
        Accelerator(dynamo_backend="eager")


def test_a_conflict_ends_the_job_with_status_2(launch, tmp_path):
    config = {"dynamo": {"backend": "eager"}}
    job = launch(tmp_path, config, "styles.py", "accelerate", "none", "--backend", "aot_eager")
    assert job.status == 2
    assert job.stderr.count("dynamo.backend has two values") == 1
    assert "Traceback" not in job.stderr


@with_file(dynamo=EAGER, deepspeed=STAGE_3)
def test_a_users_config_that_equals_ours_is_still_the_users():
    """A frozen model's copy of our config may change the stage, as TRL's does."""
    issued = copy.deepcopy(Accelerator().deepspeed_plugin.deepspeed_config)
    issued["zero_optimization"]["stage"] = 0
    with refused("deepspeed.zero_optimization.stage has two values"):
        deepspeed.initialize(model=Net(layers=1), config=json.loads(json.dumps(issued)))
    engine, *_ = deepspeed.initialize(model=Net(layers=1), config=issued)
    assert engine.zero_optimization_stage() == 0


@with_file(dynamo=EAGER)
def test_a_change_to_the_block_that_we_issued_is_an_input():
    config = copy.deepcopy(Accelerator().deepspeed_plugin.deepspeed_config)
    config["compile"]["backend"] = "aot_eager"
    with refused("dynamo.backend has two values"):
        deepspeed.initialize(model=Net(layers=1), config=copy.deepcopy(config))


@with_file(dynamo=EAGER)
def test_the_mark_on_our_config_is_not_written_anywhere():
    config = prepared(Accelerator()).config
    assert b"mylaunch" not in pickle.dumps(config)
    assert yaml.safe_load(yaml.safe_dump(config))["compile"] == ON


@with_file(
    dynamo=EAGER, deepspeed={**STAGE_3, "steps_per_print": 7, "gradient_accumulation_steps": 2}
)
def test_a_librarys_defaults_yield():
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(), dynamo_plugin=TorchDynamoPlugin())
    assert accelerator.gradient_accumulation_steps == 2
    engine = prepared(accelerator)
    assert engine.config["zero_optimization"]["stage"] == 3
    assert engine.config["steps_per_print"] == 7
    assert is_compiled_by_block(engine)


@with_file(deepspeed=STAGE_3, mixed_precision="fp16")
def test_fp16_casts_its_inputs_as_under_accelerate():
    assert prepared(Accelerator())(vectors(0)["x"].to(DEVICE)).dtype == torch.float16


@with_file(deepspeed=STAGE_3)
def test_the_trainers_fp16_casts_its_inputs_too():
    assert TrainingArguments("trainer", fp16=True).hf_deepspeed_config.config["fp16"]["auto_cast"]


@with_file(deepspeed={"fp16": {"enabled": "auto"}}, mixed_precision="fp16")
def test_a_users_fp16_section_gets_no_cast():
    assert "auto_cast" not in prepared(Accelerator()).config["fp16"]


@with_file(deepspeed=STAGE_3)
def test_absent_sizes_mean_auto_and_an_absent_limit_means_none():
    accelerator = Accelerator(gradient_accumulation_steps=4)
    engine = prepared(accelerator)
    assert engine.config["gradient_accumulation_steps"] == 4
    assert engine.config["train_micro_batch_size_per_gpu"] == 2
    assert engine.config["gradient_clipping"] == 0


@with_file(dynamo=EAGER, deepspeed=STAGE_3)
def test_the_scripts_config_is_merged():
    adam = {"type": "AdamW", "params": {"lr": 0.5, "betas": "auto", "torch_adam": True}}
    Path("own.json").write_text(json.dumps({"optimizer": adam, "train_batch_size": "auto"}))
    args = argparse.Namespace(deepspeed_config="own.json")
    config = deepspeed.initialize(args=args, model=Net(layers=2))[0].config
    assert (config["zero_optimization"]["stage"], config["compile"]) == (3, ON)
    assert config["optimizer"]["params"] == {"lr": 0.5, "betas": [0.9, 0.999], "torch_adam": True}
    assert '"auto"' not in json.dumps(config)
    assert args.deepspeed_config == "own.json"


@with_file()
def test_no_auto_reaches_deepspeed_without_the_trainer():
    adam = {"lr": "auto", "betas": "auto", "eps": "auto", "torch_adam": True}
    zero = {"stage": 3, "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
    optimizer = {"type": "AdamW", "params": adam}
    start_anew({"deepspeed": {"zero_optimization": zero, "optimizer": optimizer}})
    config = prepared(Accelerator(), lambda m: DummyOptim(m.parameters(), lr=0.5, eps=1e-5)).config
    assert '"auto"' not in json.dumps(config)
    assert config["optimizer"]["params"] == adam | {"lr": 0.5, "betas": [0.9, 0.999], "eps": 1e-5}


@with_file(deepspeed=STAGE_3, mixed_precision="bf16")
def test_a_bare_init_takes_the_configs_dtype():
    with deepspeed.zero.Init():
        assert torch.nn.Linear(2, 2).weight.dtype == torch.bfloat16


@with_file(dynamo={**EAGER, "use_regional_compilation": False}, deepspeed=STAGE_3)
def test_the_whole_model_as_upstream():
    engine = prepared(Accelerator())
    engine(**on_device(vectors(0)))
    assert not is_compiled_by_block(engine)
    assert compile_counts()["breaks"] > 0


@with_file(dynamo=EAGER)
def test_a_copy_of_a_compiled_block_runs_on_its_own_weights():
    block, x = engine_for(Net(layers=2)).module.blocks[0], vectors(0)["x"].to(DEVICE)
    twin = copy.deepcopy(block)
    torch.nn.init.zeros_(twin.down.weight), torch.nn.init.zeros_(twin.down.bias)
    assert torch.equal(twin(x), x)
    assert not torch.equal(block(x), x)


@pytest.mark.ranks({"dynamo": EAGER, "deepspeed": {"zero_optimization": {"stage": 2}}})
def test_a_copy_of_a_prepared_model():
    model, batch = Net(layers=2), on_device(vectors(0))
    engine = engine_for(model, sgd(model))
    twin = copy.deepcopy(model)
    assert not [name for part in twin.modules() for name in vars(part) if "mylaunch" in name]
    torch.testing.assert_close(twin(**batch), engine(**batch))


@with_file(dynamo=EAGER)
def test_a_pickled_model_needs_no_mylaunch():
    model, batch = models.llama(2), on_device(models.tokens(0))
    engine = engine_for(model, sgd(model))
    expected = engine(**batch).loss
    # DeepSpeed's own two hooks cannot be pickled at all.
    engine.module_forward_pre_hook.remove(), engine.module_forward_post_hook.remove()
    pickled = pickle.dumps(model)
    assert b"_mylaunch." not in pickled
    torch.testing.assert_close(pickle.loads(pickled)(**batch).loss, expected)


class Breaks(models.Block):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


@with_file(dynamo={**EAGER, "fullgraph": True})
def test_a_block_that_cannot_be_compiled(capsys):
    advice = r"(?s)blocks.0 \(Breaks\) cannot be compiled.*eager_blocks=\[Breaks\]"
    with pytest.raises(ours("errors").MylaunchError, match=advice):
        engine_for(Net(block=Breaks, layers=2))(**on_device(vectors(0)))
    start_anew({"dynamo": {**EAGER, "fullgraph": True}, "eager_blocks": ["Breaks"]})
    engine_for(Net(block=Breaks, layers=2))(**on_device(vectors(0)))
    assert said(capsys, "Breaks runs eager")


@with_file(dynamo=EAGER)
def test_breaks_and_recompiles_have_a_reason_and_a_line():
    engine, recorder = engine_for(Net(block=Breaks, layers=2)), ours("runs.recorder")
    with torch._dynamo.config.patch(recompile_limit=2):
        for shape in (4, 15), (5, 15), (2, 2, 15), (1, 15):
            engine(torch.zeros(shape, device=DEVICE, requires_grad=True))
    recorder.write()
    record = recorder.record
    assert any("test_decisions.py:" in reason.place for reason in record.break_reasons)
    assert any("size mismatch" in reason.text for reason in record.recompile_reasons)
    assert all(".py:" in reason.place for reason in record.recompile_reasons)
    assert record.recompile_limit_hit


@with_file(dynamo=EAGER, deepspeed={"gradient_clipping": 0.5, "gradient_accumulation_steps": 2})
def test_the_trainer_follows_the_config():
    trainer = trained(torch_compile=True, deepspeed=STAGE_3)
    config = trainer.model_wrapped.config
    assert (config["compile"], config["zero_optimization"]["stage"]) == (ON, 3)
    assert config["gradient_clipping"] == 0.5
    assert trainer.args.gradient_accumulation_steps == 2


@with_file(deepspeed=STAGE_3, mixed_precision="bf16")
def test_the_trainer_in_bf16_on_a_cpu():
    trainer = trained(max_grad_norm=0.3)
    assert trainer.model.lm_head.weight.dtype == torch.bfloat16
    assert trainer.model_wrapped.config["gradient_clipping"] == 0.3


@with_file()
def test_the_trainer_saves_with_gather_off(capsys):
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": False}
    start_anew(
        {"deepspeed": {"zero_optimization": zero | {"stage3_param_persistence_threshold": 0}}}
    )
    trainer = trained()
    trainer.save_model("gather-off")
    assert type(trainer.model).from_pretrained("gather-off").lm_head.weight.ds_shape == (61, 16)
    assert said(capsys, "but the script asks for the whole model")


@with_file(dynamo=EAGER, deepspeed={"zero_optimization": {"stage": 2}})
def test_the_trainer_evaluates_first_at_stage_2():
    trainer = trainer_with(max_steps=2, learning_rate=0.01)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == 2
    assert trainer.evaluate()["eval_loss"] < before
