"""The six rules of who decides, with the real libraries in a real rank."""

import json

import pytest

from tests.worker.jobs import OFF, launch

EAGER = {"enabled": True, "backend": "eager"}


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("no_backend_anywhere", OFF),
        ("plugin_changed_later", EAGER),
        ("variable_set_by_the_script", EAGER),
        ("set_beats_the_script", EAGER),
        ("old_compile_keys", EAGER),
        ("disable", {"enabled": False, "backend": "eager"}),
    ],
)
def test_block(decisions, name, block):
    assert decisions.case(name)["block"] == block
    assert decisions.case(name)["graphs"] == 0


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("two_backends", ['"eager" (case.yaml', '"aot_eager" (TorchDynamoPlugin at ']),
        ("two_stages", ["3 (case.yaml", "2 (DeepSpeedPlugin(zero_stage=) at "]),
        ("two_accumulations", ["2 (case.yaml", "4 (Accelerator(gradient_accumulation_steps=)"]),
        ("two_precisions", ["case.yaml", "Accelerator(mixed_precision=)"]),
        ("trainer_conflict", ["0.5 (case.yaml", "1.0 (TrainingArguments(max_grad_norm=)"]),
        ("too_late", ["zero.Init at decisions.py:", "--set dynamo.backend=eager"]),
    ],
)
def test_conflicts_name_both_sides(decisions, name, parts):
    message = decisions.case(name)["message"]
    assert message.startswith("Refusal")
    assert [part for part in parts if part not in message] == [], message


def test_a_conflict_ends_the_job_with_status_2(tmp_path):
    config = {"dynamo": {"backend": "eager"}}
    job = launch(tmp_path, config, "styles.py", "accelerate", "none", "--backend", "aot_eager")
    assert job.status == 2
    assert job.stderr.count("dynamo.backend has two values") == 1
    assert "Traceback" not in job.stderr


def test_every_field_reaches_torch_compile(decisions):
    result = decisions.case("every_field_reaches_compile")
    config = {"epilogue_fusion": False}
    assert result["calls"] == [{"nopython": True, "dynamic": False, "config": config}]
    assert result["plugin"]["options"] == config
    assert decisions.case("mode_reaches_compile")["calls"][-1]["config"]["max_autotune"]


def test_an_override_gets_a_line(decisions):
    assert decisions.case("set_beats_the_script")["stage"] == 1
    assert 'overrides "inductor" (TorchDynamoPlugin at decisions.py' in decisions.stderr


def test_a_librarys_defaults_yield(decisions):
    result = decisions.case("library_defaults_yield")
    assert result["config"]["zero_optimization"]["stage"] == 3
    assert result["config"]["steps_per_print"] == 7
    assert result["accumulation"] == 2
    assert result["by_block"]


def test_fp16_casts_inputs_where_accelerate_would(decisions):
    assert decisions.case("fp16_casts_its_inputs")["loss"] == "torch.float16"
    assert decisions.case("fp16_of_the_trainer")["auto_cast"]
    assert decisions.case("fp16_section_of_the_user")["section"] == {"enabled": True}


def test_absent_keys_mean_auto(decisions):
    config = decisions.case("accumulation_of_the_script")["config"]
    assert config["gradient_accumulation_steps"] == 4
    assert config["train_micro_batch_size_per_gpu"] == 2
    assert config["gradient_clipping"] == 1.0
    assert "--set deepspeed.gradient_clipping=0.25" in decisions.stderr


def test_the_scripts_config_is_merged(decisions):
    result = decisions.case("config_in_args")
    assert result["config"]["zero_optimization"]["stage"] == 3
    assert result["config"]["optimizer"]["params"]["lr"] == 0.5
    assert result["config"]["compile"] == EAGER
    assert result["args"] == "own.json"


@pytest.mark.parametrize("name", ["config_in_args", "autos_without_the_trainer"])
def test_no_auto_reaches_deepspeed(decisions, name):
    config = decisions.case(name)["config"]
    assert '"auto"' not in json.dumps(config)
    assert config["optimizer"]["params"]["betas"] == [0.9, 0.999]


def test_dummy_optimizer_fills_its_own_values(decisions):
    adam = decisions.case("autos_without_the_trainer")["config"]["optimizer"]["params"]
    assert (adam["lr"], adam["eps"]) == (0.5, 1e-5)


def test_tuning(decisions):
    tuned, off = decisions.case("tuning_fills_only_what_is_open"), decisions.case("tuning_off")
    assert tuned["zero"]["prefetch_bucket_size"] == 123
    assert "stage3_prefetch_bucket_size" not in tuned["zero"]
    assert tuned["zero"]["reduce_bucket_size"] == 4_000_000
    assert (tuned["foreach"], tuned["fused"]) == (True, None)
    assert ("reduce_bucket_size" in off["zero"], off["leaf"], off["fused"]) == (False, False, None)


def test_only_the_best_instruction_set_is_tried(decisions):
    result = decisions.case("instruction_sets")
    assert result["ours"] == result["upstream"][:1]


def test_a_bare_init_takes_the_configs_dtype(decisions):
    assert decisions.case("bare_init_takes_the_dtype")["dtype"] == "torch.bfloat16"


def test_the_whole_model_as_upstream(decisions):
    assert not decisions.case("whole_model")["by_block"]
    assert decisions.case("whole_model")["breaks"] > 0


def test_a_copy_of_a_compiled_block_runs_on_its_own_weights(decisions):
    result = decisions.case("copy_of_a_compiled_model")
    assert result["own_weights"] and not result["other"]


def test_a_block_that_cannot_be_compiled(decisions):
    result = decisions.case("block_that_cannot_be_compiled")
    assert "blocks.0 (Breaks) cannot be compiled" in result["message"]
    assert "eager_blocks=[Breaks]" in result["message"]
    assert result["with_the_setting"] == "no error"
    assert "Breaks runs eager" in decisions.stderr


def test_breaks_and_recompiles_have_a_reason_and_a_line(decisions):
    record = decisions.case("reasons")
    assert any("decisions.py:" in reason["place"] for reason in record["break_reasons"])
    assert any("size mismatch" in reason["text"] for reason in record["recompile_reasons"])
    assert all(".py:" in reason["place"] for reason in record["recompile_reasons"])
    assert record["recompile_limit_hit"]


def test_the_trainer_follows_the_config(decisions):
    result = decisions.case("trainer_asks_for_compile_only")
    assert result["config"]["compile"] == EAGER
    assert result["config"]["zero_optimization"]["stage"] == 3
    assert result["config"]["gradient_clipping"] == 0.5
    assert result["accumulation"] == 2


def test_the_trainer_in_bf16_on_a_cpu(decisions):
    result = decisions.case("trainer_in_bf16_on_cpu")
    assert result["dtype"] == "torch.bfloat16"
    assert result["config"]["gradient_clipping"] == 0.3


def test_the_trainer_saves_with_gather_off(decisions):
    assert decisions.case("trainer_saves_with_gather_off")["shape"] == [61, 16]
    assert "but the script asks for the whole model" in decisions.stderr


def test_the_trainer_evaluates_first_at_stage_2(decisions):
    result = decisions.case("trainer_evaluates_first_at_stage_2")
    assert result["after"] < result["before"]
    assert result["stage"] == 2
