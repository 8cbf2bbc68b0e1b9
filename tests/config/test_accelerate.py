import json

import pytest

from launcher.config.deepspeed import script_settings
from launcher.config.plan import Plan
from launcher.config.settings import merge

HEAD = "distributed_type: DEEPSPEED\n"
STAGE = ("deepspeed", "zero_optimization", "stage")


def test_keys_mean_what_they_mean_to_accelerate(files):
    plan = files.plan("""
        compute_environment: LOCAL_MACHINE
        distributed_type: DEEPSPEED
        debug: false
        deepspeed_config:
          zero_stage: 3
          gradient_accumulation_steps: 4
          offload_optimizer_device: cpu
          offload_param_device: none
          zero3_init_flag: false
          zero3_save_16bit_model: true
        dynamo_config: {dynamo_backend: INDUCTOR, dynamo_use_dynamic: true}
        mixed_precision: no
        gpu_ids: 0,1
        machine_rank: 1
        main_process_ip: node0
        main_process_port: 1234
        num_machines: 2
        num_processes: 4
        tpu_env: []
        same_network: true
    """)
    config = plan.config
    assert config.deepspeed == {
        "gradient_accumulation_steps": 4,
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu"},
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }
    assert (config.dynamo.backend, config.dynamo.dynamic) == ("inductor", True)
    assert config.mixed_precision == "no"
    assert config.launch.model_dump(exclude_unset=True) == {
        "nnodes": 2,
        "nproc_per_node": 2,
        "node_rank": 1,
        "rdzv_endpoint": "node0:1234",
        "env": {"CUDA_VISIBLE_DEVICES": "0,1", "ACCELERATE_DEEPSPEED_ZERO3_INIT": "false"},
    }
    (note,) = plan.notes
    assert note.count("same_network") == 1


def test_an_old_json_config(files):
    old = {"distributed_type": "DEEPSPEED", "fp16": True, "dynamo_backend": "EAGER"}
    config = files.plan(json.dumps(old | {"main_process_ip": None})).config
    assert (config.mixed_precision, config.dynamo.backend) == ("fp16", "eager")


def test_the_default_stage_is_2_and_yields_to_the_script(files):
    plan = Plan.from_json(files.plan(HEAD).to_json())
    assert plan.settings[STAGE].value == 2
    script = script_settings({"zero_optimization": {"stage": 3}}, "the script")
    merged, overrides = merge(plan.settings, script)
    assert (merged[STAGE].value, overrides) == (3, [])


def test_a_deepspeed_file_and_the_keys_beside_it(files):
    files.write('{"zero_optimization": {"stage": 1}, "gradient_clipping": "auto"}', "a/ds.json")
    text = HEAD + "deepspeed_config:\n  deepspeed_config_file: ds.json\n  gradient_clipping: 0.5\n"
    assert files.values(text, name="a/acc.yaml")["deepspeed"] == {
        "zero_optimization": {"stage": 1},
        "gradient_clipping": 0.5,
    }
    assert "two values: 1 (a/ds.json:1)" in files.problem(text + "  zero_stage: 3", name="a/acc")


@pytest.mark.parametrize(
    ("flags", "per_node", "nodes"),
    [
        ([("--nnodes", "launch.nnodes", "4")], 8, 4),
        ([("--num_machines", "machines.num_machines", "4")], 4, 4),
        ([("--num_processes", "machines.num_processes", "2")], 1, 2),
        ([("--nproc-per-node", "launch.nproc_per_node", "3")], 3, 2),
    ],
)
def test_flags_on_top_of_the_machine_keys(files, flags, per_node, nodes):
    plan = files.plan(HEAD + "num_machines: 2\nnum_processes: 16", flags=flags)
    assert (plan.config.launch.nproc_per_node, plan.config.launch.nnodes) == (per_node, nodes)
    assert any("overrides" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("distributed_type: FSDP", "an FSDP job"),
        ("distributed_type: MULTI_GPU", "a plain DDP job"),
        ("distributed_type: NO", "one process without DeepSpeed"),
        ("distributed_type: DEEPSPED", "Did you mean DEEPSPEED?"),
        (HEAD + "compute_environment: AMAZON_SAGEMAKER", "LOCAL_MACHINE"),
        (HEAD + "num_proceses: 2", "Did you mean num_processes?"),
        (HEAD + "deepspeed_config: {zero_stge: 2}", "Did you mean zero_stage?"),
        (HEAD + "deepspeed_config: {deepspeed_config_file: gone.json}", "no such file"),
        (HEAD + "num_processes: 3\nnum_machines: 2", "a multiple of 2"),
        (HEAD + "num_processes: many", "a whole number"),
        (HEAD + "mixed_precision: fp8", "bf16, fp16"),
    ],
)
def test_refusals_name_the_real_cause(files, text, cause):
    assert cause in files.problem(text)
