"""Our own keys, and who decides between the file, the environment and the command line."""

import base64
import json
from pathlib import Path

import pytest

from launcher.config.deepspeed import script_settings
from launcher.config.plan import Plan
from launcher.config.schema import Tuning
from launcher.config.settings import merge, nest
from launcher.errors import Refusal

INDUCTOR = "dynamo: {backend: inductor}\n"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("no", "no"), ("NO", "no"), ('"No"', "no"), ("false", "no"), ("Inductor", "inductor")],
)
def test_backend_spellings(files, typed, meant):
    assert files.plan(f"dynamo:\n  backend: {typed}").config.dynamo.backend == meant


def test_auto_means_unset_in_every_key_of_ours(files):
    plan = files.plan("""
        dynamo: {backend: auto, mode: auto, fullgraph: Auto, options: auto}
        compiled_autograd: auto
        mixed_precision: auto
        tuning: auto
        launch: {nproc_per_node: auto, timeout: auto, hostfile: auto}
        deepspeed: {compile: {enabled: auto, backend: auto}}
    """)
    assert plan.settings == {}
    assert plan.config.launch.timeout == 1800


def test_tuning_false_turns_off_every_switch(files):
    tuning = files.plan("tuning: false", "tuning.blocks=true").config.tuning.model_dump()
    switches = [name for name, field in Tuning.model_fields.items() if field.annotation is bool]
    assert {name: tuning[name] for name in switches} == {n: n == "blocks" for n in switches}
    assert files.plan("tuning: false", "tuning=true").config.tuning == Tuning()


def test_one_pass_lists_every_mistake_with_place_value_and_fix(files):
    problems = files.problems(
        """
        dynamo:
          backend: inducter
          mode: fast
          fulgraph: true
        backend: eager
        launch:
          nproc_per_node: true
          timeout: -1
          timeout: 5
          rdzv_endpoint: "a b"
        zero_optimization: {stage: 3}
        deepspeed:
          zero_optimisation: {stage: 3}
          zero_optimization: {stage: three, overlap_com: true}
          fp16: {enabled: true}
          bf16: {enabled: "true"}
        """,
        "launch.grace=soon",
        "nothing",
    )
    expected = [
        ('job.yaml:2: dynamo.backend = "inducter"', "Did you mean inductor?"),
        ('job.yaml:3: dynamo.mode = "fast"', "reduce-overhead"),
        ("job.yaml:4: dynamo.fulgraph = true", "Did you mean dynamo.fullgraph?"),
        ("job.yaml:5: backend", "Did you mean dynamo.backend?"),
        ("job.yaml:7: launch.nproc_per_node = true", "a whole number from 1 or auto"),
        ("job.yaml:8: launch.timeout = -1", "above 0"),
        ("job.yaml:9: launch.timeout", "twice"),
        ("job.yaml:10: launch.rdzv_endpoint", "HOST:PORT"),
        ("job.yaml:11: zero_optimization.stage", "belongs in the deepspeed section"),
        ("job.yaml:15: deepspeed.fp16.enabled", "bf16.enabled = true (job.yaml:16)"),
        ("--set nothing", "KEY=VALUE"),
        ('--set: launch.grace = "soon"', "a number"),
    ]
    assert len(problems) == len(expected)
    for problem, (start, fix) in zip(problems, expected, strict=True):
        assert problem.startswith(start)
        assert fix in problem


@pytest.mark.parametrize("text", ["dynamoo: {backend: eager}", "name: CI", '{"hidden_size": 8}'])
def test_a_file_of_no_known_kind_is_not_taken_for_deepspeed(files, text):
    assert "unknown key" in files.problem(text)


@pytest.mark.parametrize(
    ("text", "environ"),
    [
        (INDUCTOR, {"ACCELERATE_DYNAMO_BACKEND": "EAGER"}),
        (INDUCTOR + "launch: {env: {ACCELERATE_DYNAMO_BACKEND: eager}}", {}),
        (INDUCTOR + "deepspeed: {compile: {backend: eager}}", {}),
    ],
)
def test_two_explicit_values_conflict_until_set_chooses(files, text, environ):
    problem = files.problem(text, environ=environ)
    assert all(part in problem for part in ('"inductor" (job.yaml:1)', '"eager"', "--set"))
    plan = files.plan(text, "dynamo.backend=aot_eager", environ=environ)
    assert plan.config.dynamo.backend == "aot_eager"
    assert ["inductor" in plan.notes[0], '"eager"' in plan.notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("text", "setting", "section", "left"),
    [
        (
            "mixed_precision: fp16\ndeepspeed: {bf16: {enabled: true}}",
            "mixed_precision=fp16",
            "deepspeed",
            {"bf16": {"enabled": False}},
        ),
        (
            "dynamo: {mode: max-autotune, options: {max_autotune: true}}",
            "dynamo.mode=lite",
            "dynamo",
            {"mode": "lite"},
        ),
        (
            "dynamo: {backend: no}\ndeepspeed: {compile: {enabled: true}}",
            "dynamo.backend=no",
            "dynamo",
            {"backend": "no"},
        ),
    ],
)
def test_keys_that_contradict_each_other(files, text, setting, section, left):
    assert "contradicts" in files.problem(text)
    plan = files.plan(text, setting)
    assert nest(plan.settings)[section] == left
    assert "overrides" in plan.notes[-1]


def test_the_environment_fills_what_the_file_leaves(files):
    environ = {"ACCELERATE_DYNAMO_USE_FULLGRAPH": "True", "ACCELERATE_MIXED_PRECISION": "NO"}
    plan = files.plan(INDUCTOR, environ=environ | {"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"})
    assert (plan.config.dynamo.fullgraph, plan.config.mixed_precision) == (True, "no")
    assert plan.settings["mixed_precision",].source == "environment ACCELERATE_MIXED_PRECISION"


@pytest.mark.parametrize(
    ("block", "meant"),
    [
        ({"enabled": False, "backend": "inductor"}, {"dynamo": {"backend": "no"}}),
        ({"enabled": True}, {"deepspeed": {"compile": {"enabled": True}}}),
        (
            {"disable": False, "backend": "Eager"},
            {"dynamo": {"disable": False, "backend": "eager"}},
        ),
        (
            {"kwargs": {"fullgraph": True, "options": {"triton.cudagraphs": True}}},
            {"dynamo": {"fullgraph": True, "options": {"triton.cudagraphs": True}}},
        ),
    ],
)
def test_old_compile_keys(files, block, meant):
    assert files.values(json.dumps({"compile": block})) == meant


def test_our_keys_inside_the_deepspeed_section(files):
    assert "take dynamo out" in files.problem("deepspeed: {dynamo: {backend: eager}}")
    assert "dynamo.fullgraph" in files.problem('{"compile": {"fullgraph": true}}')


def test_compile_enabled_false_conflicts_with_a_backend_unless_that_is_disabled(files):
    off = "deepspeed: {compile: {enabled: false}}"
    assert '"no" (job.yaml:2, compile.enabled)' in files.problem(INDUCTOR + off)
    assert files.plan("dynamo: {backend: eager, disable: true}\n" + off).config.dynamo.disable


def test_old_deepspeed_forms(files):
    assert files.values('{"zero_optimization": true, "bfloat16": {"enabled": true}}') == {
        "deepspeed": {"zero_optimization": {"stage": 1}, "bf16": {"enabled": True}}
    }


def test_set(files):
    plan = files.plan(
        "deepspeed: {scheduler: {type: WarmupLR}, bf16: {enabled: true}}\nlaunch: {env: {T: old}}",
        "deepspeed.scheduler=null",
        "deepspeed.optimizer.params.betas=[0.9, 0.95]",
        "deepspeed.zero_optimization={stage: 2}",
        "dynamo.options.triton.cudagraphs=true",
        "launch.env.T=[a=b: #c",
        "launch.run_dir=a: b #c",
        "eager_blocks=Head",
    )
    assert nest(plan.settings) == {
        "deepspeed": {
            "bf16": {"enabled": True},
            "optimizer": {"params": {"betas": [0.9, 0.95]}},
            "zero_optimization": {"stage": 2},
        },
        "dynamo": {"options": {"triton.cudagraphs": True}},
        "launch": {"env": {"T": "[a=b: #c"}, "run_dir": "a: b #c"},
        "eager_blocks": ["Head"],
    }
    assert plan.notes == (
        'deepspeed.scheduler.type: --set unsets "WarmupLR" (job.yaml:1)',
        "launch.env.T: --set overrides job.yaml:2",
    )
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))).settings == plan.settings


def test_a_path_is_looked_up_beside_the_file_then_in_the_working_directory(files):
    def stage():
        plan = files.plan("deepspeed: zéro 3.json", name="configs/job.yaml")
        return plan.settings["deepspeed", "zero_optimization", "stage"]

    assert "configs/zéro 3.json and" in files.problem("deepspeed: zéro 3.json", name="configs/j")
    files.write('{"zero_optimization": {"stage": 1}}', "zéro 3.json")
    assert stage().value == 1
    files.write('{\n"zero_optimization": {"stage": 3}}', "configs/zéro 3.json")
    assert (stage().value, stage().source) == (3, "configs/zéro 3.json:2")


def test_a_deepspeed_path_in_set_replaces_the_section(files):
    files.write('{"bf16": {"enabled": true}}', "ds.json")
    values = files.values("deepspeed: {fp16: {enabled: true}}", "deepspeed=ds.json")
    assert values == {"deepspeed": {"bf16": {"enabled": True}}}


def test_a_script_may_bring_its_config_in_any_form(files):
    config = {"zero_optimization": {"stage": "3", "reflow": {}}, "compile": {"backend": "EAGER"}}
    text = json.dumps(config)
    path = files.write(text, "ds.json")
    for form in (config, text, path, str(path), base64.urlsafe_b64encode(text.encode()).decode()):
        settings = script_settings(form, "the script")
        assert nest(settings) == {
            "deepspeed": {"zero_optimization": {"stage": 3, "reflow": {}}},
            "dynamo": {"backend": "eager"},
        }
        assert all("the script" in setting.source for setting in settings.values())
    assert merge(files.plan(text).settings, settings)[1] == []
    with pytest.raises(Refusal, match=r"the script: gone\.json: no such config file"):
        script_settings(Path("gone.json"), "the script")
