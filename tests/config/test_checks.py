"""The checks that ask the installed DeepSpeed and torch."""

import json

import pytest

from launcher.config.batches import why_not_data_parallel
from launcher.config.deepspeed import script_settings
from launcher.config.settings import nest
from launcher.errors import Refusal
from launcher.integration.checks import check

pytestmark = pytest.mark.filterwarnings("ignore")


def checked(config, world_size=None, device=None):
    settings = script_settings(config, "ds.json:1")
    settings, warnings = check(settings, world_size=world_size, device=device)
    return nest(settings, ("deepspeed",)), warnings


def problems(config, **job):
    with pytest.raises(Refusal) as refusal:
        checked(config, **job)
    return refusal.value.problems


def zero(**keys):
    return {"zero_optimization": keys}


def adam(**params):
    return {"optimizer": {"type": "AdamW", "params": params}}


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ({"zero_optimisation": {"stage": 3}}, "Did you mean zero_optimization?"),
        ({"zero": {"stage": 3}}, "Did you mean zero_optimization?"),
        ({"bf61": {"enabled": True}}, "Did you mean bf16?"),
        ({"stage": 3}, "its place is zero_optimization.stage"),
        (zero(gradient_clipping=1), "at the top"),
        (zero(stgae=3), "Did you mean stage?"),
        (zero(offload_param={"pinmemory": True}), "Did you mean pin_memory?"),
        ({"tensorboard": {"enable": True}}, "Did you mean enabled?"),
        ({"aio": {"blocksize": 1}}, "Did you mean block_size?"),
        ({"timers": {"throughput": {"synchronised": True}}}, "Did you mean synchronized?"),
        (adam(learning_rate=0.1), "Did you mean lr?"),
        (adam(betas=0.9), "2 numbers"),
        (adam(lr="fast"), "a number"),
        ({"optimizer": {"type": "AdamWW"}}, "Did you mean AdamW?"),
        ({"scheduler": {"type": "WarmUpLR"}}, "Did you mean WarmupLR?"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 1}}}, "warmup_num_steps?"),
        (zero(stage=5), "one of 0, 1, 2, 3."),
        (zero(stage=True), "one of 0, 1, 2, 3."),
        (zero(overlap_comm="maybe"), "true or false"),
        (zero(reduce_bucket_size=1.5), "a whole number above 0"),
        (zero(offload_param={"device": "gpu"}), "none, cpu, nvme"),
        (zero(offload_param="cpu"), "expected a section"),
        (zero(stage={"a": 1}), "not a section"),
        (zero(stage3_max_live_parameters=1, max_live_parameters=2), "two values"),
        (zero(stage=2, offload_optimizer={"ratio": 0.5}), "DeepSpeed rejects this"),
        ({"fp16": True}, "expected a section"),
        ({"gradient_clipping": "much"}, "a number"),
        ({"train_batch_size": 0}, "a whole number from 1"),
        ({"communication_data_type": "fp4"}, "DeepSpeed rejects this"),
        ({"gradient_allreduce_op": "sum", **zero(stage=3)}, "DeepSpeed rejects this config"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "one precision"),
        ({"compile": {"backend": "tensorrt"}}, "no such backend"),
    ],
)
def test_mistakes(config, advice):
    (problem,) = problems(config)
    assert "ds.json:1" in problem
    assert advice in problem


def test_mistakes_come_together():
    assert len(problems({"train_batch_size": 0, **zero(stage=7, stgae=1)}, world_size=2)) == 3


def test_a_feature_that_deepspeed_has_removed_is_refused_if_it_is_on():
    [problem] = problems({"progressive_layer_drop": {"enabled": True}})
    assert "DeepSpeed has removed this feature" in problem


def test_unknown_keys_warn_and_go_only_where_deepspeed_would_reject_them():
    config, warnings = checked({
        "_comment": "mine",
        "my_fork": {"a": 1, "b": 2},
        "batch_size": 4,
        "progressive_layer_drop": {"enabled": False},
        "bf16": {"enabled": True, "loss_scale": 0},
        **zero(stage=3, my_fork_option=1),
    })  # fmt: skip
    assert config == {
        "_comment": "mine",
        "my_fork": {"a": 1, "b": 2},
        "batch_size": 4,
        "bf16": {"enabled": True},
        **zero(stage=3),
    }
    assert ["taken out" in warning for warning in warnings] == [False, False, True, True, True]


def test_keys_come_from_the_installed_deepspeed(monkeypatch):
    from deepspeed.runtime import config

    from launcher.integration.checks.deepspeed_layout import layout

    monkeypatch.setattr(config, "get_dump_state", lambda given: given.get("brand_new_key", False))
    layout.cache_clear()
    try:
        assert checked({"brand_new_key": True}) == ({"brand_new_key": True}, [])
        assert "Did you mean brand_new_key?" in problems({"brand_new_kye": True})[0]
    finally:
        layout.cache_clear()


def test_a_valid_config_passes_unchanged():
    config = {
        "train_batch_size": "auto",
        "steps_per_print": float("inf"),
        "sequence_parallel_size": 1,
        "pipeline": {"seed_layers": True},
        "activation_checkpointing": {"number_checkpoints": 4},
        "data_efficiency": {"data_routing": {"random_ltd": {"total_layer_num": 2}}},
        "bf16": {"enabled": "auto"},
        "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}},
        **adam(lr="auto", betas=[0.9, 0.95], torch_adam=True, bias_correction=True),
        # Valid only with the stage and the precision that the script has yet to give.
        **zero(stage="auto", reflow={}, offload_optimizer={"device": "cpu"}, max_reuse_distance=0),
    }
    assert checked(config, world_size=2, device="cpu") == (config, [])


def test_values_take_the_form_that_deepspeed_needs():
    config, _ = checked(zero(stage=3.0, overlap_comm=1, offload_param={"device": "CPU"}))
    assert json.dumps(config) == json.dumps(
        zero(stage=3, overlap_comm=True, offload_param={"device": "cpu"})
    )


@pytest.mark.parametrize(
    ("total", "micro", "steps", "extra", "world_size", "fix"),
    [
        (16, 4, 2, {}, 2, None),
        (16, 4, 2, {}, 4, "Set it to 32"),
        (16, 4, 2, {}, None, None),
        (12, 4, 2, {}, None, "Set it to 16"),
        (16, 4, "auto", {}, 2, None),
        (6, "auto", "auto", {}, 4, "Set it to 8"),
        ("auto", 3, 5, {}, 7, None),
        (2, 1, 1, {"sequence_parallel_size": 2}, 4, None),
        (2, 1, 1, {"tensor_parallel": {"autotp_size": 2}}, 4, None),
        (4, 1, 1, {"tensor_parallel": {"autotp_size": 2}}, 4, None),
        (3, 1, 1, {"tensor_parallel": {"autotp_size": 2}}, 4, "Set it to 4"),
        (2, 1, 1, {"tensor_parallel": {"autotp_size": 2}}, 3, "groups of 2"),
    ],
)
def test_batch_sizes(total, micro, steps, extra, world_size, fix):
    config = extra | {
        "train_batch_size": total,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": steps,
    }
    try:
        assert checked(config, world_size)[0] == config
    except Refusal as refusal:
        assert fix and fix in refusal.problems[0]
    else:  # a pipeline may have them, so the ranks refuse them once they know the script
        problem = why_not_data_parallel(script_settings(config, "here"), world_size)
        assert fix in problem if fix else problem is None


@pytest.mark.parametrize(
    ("overrides", "device", "cause"),
    [
        ([], None, None),
        ([], "cuda", None),
        ([], "cpu", "needs CUDA"),
        (["dynamo.backend=aot_eager"], None, "inductor or eager"),
        (["deepspeed.zero_optimization.stage=0"], None, "stage 1, 2 or 3"),
        (["compiled_autograd=true"], None, "compiled_autograd"),
        (["dynamo.use_regional_compilation=true"], None, "whole model"),
        (["deepspeed.compile={offload_parameters: true, offload_opt_states: true}"], None, "one"),
        (["dynamo.options.max_autotun=true"], None, "Did you mean max_autotune?"),
        (["dynamo.options.max_autotune=2.5"], None, "should be bool"),
    ],
)
def test_deepcompile_and_options(files, overrides, device, cause):
    text = "dynamo: {backend: inductor}\ndeepspeed: {compile: {deepcompile: true}}"
    settings = files.plan(text, *overrides).settings
    if cause:
        with pytest.raises(Refusal, match=cause):
            check(settings, world_size=None, device=device)
    else:
        assert check(settings, world_size=None, device=device) == (settings, [])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (
            "activation_checkpointing: {profile: false}",
            {"activation_checkpointing": {"profile": False}},
        ),
        ("csv_monitor: {job_name: 1.10}", {"csv_monitor": {"job_name": "1.10"}}),
        (
            "zero_optimization: {leaf_module: {name_suffixes: ['1.10']}}",
            {"zero_optimization": {"leaf_module": {"name_suffixes": ["1.10"]}}},
        ),
        ("my_release: '1.10'", {"my_release": "1.10"}),
        ("gradient_clipping: '1.10'", {"gradient_clipping": 1.1}),
    ],
)
def test_a_keys_type_decides_between_text_and_a_reading_of_it(files, typed, meant):
    settings, _ = check(files.plan(f"deepspeed: {{{typed}}}").settings, world_size=1, device="cpu")
    assert nest(settings, ("deepspeed",)) == meant
