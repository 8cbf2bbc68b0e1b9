"""The upstream failures that this project exists to end. BERT's and inference's are everyday."""

import pytest

from tests.worker.jobs import RELEASING, launch


def test_zero_linear_only_in_eager_code(situations):
    result = situations.case("linear_function")
    assert "LinearFunctionForZeroStage3" in result["eager"]
    assert "_nn.linear" in result["compiled"]
    assert "autograd_function" not in result["compiled"]


def test_compiled_autograd(tmp_path):
    config = {
        "dynamo": {"backend": "aot_eager"},
        "compiled_autograd": True,
        "deepspeed": {"zero_optimization": RELEASING},
    }
    # Inductor, which DeepSpeed would pick for the backward, cannot work without a compiler.
    job = launch(tmp_path, config, "situations.py", "layer_norm", "bert", env={"CXX": "false"})
    for name in ("layer_norm", "bert"):
        assert job.case(name)["error"] < 1e-3
        assert job.case(name)["backward_captures"] >= 1


def test_a_whole_value_lands_in_the_shards(situations):
    for rank in (0, 1):
        result = situations.case("set_tensor", rank)
        assert result["lands"] and result["survives_a_step"] and result["dispatch_in_place"]
        assert result["shard"] == 158


@pytest.mark.parametrize("call", ["meta", "disk", "cpu_offload", "disk_offload", "dtype"])
def test_moving_a_shard_is_refused_with_the_setting_to_use(situations, call):
    message = situations.case("set_tensor")[call]
    assert message.startswith("Refusal")
    assert ("bf16.enabled" if call == "dtype" else "offload_param.device") in message


def test_nested_from_pretrained(situations):
    result = situations.case("nested_from_pretrained")
    assert result["sharded"]
    assert result["losses"][0] == pytest.approx(result["expected"], rel=1e-5)
    assert result["losses"][1] < result["losses"][0]


def test_compiled_call_inside_an_open_init(situations):
    result = situations.case("compiled_call_inside_init")
    assert result["losses"][0] != result["losses"][1]
    assert result["values"] == [[1, 1, 1]] * 3
    assert result["still_open"]
    assert result["graphs"] >= 3


def test_dynamo_is_first_needed_inside_an_open_init(tmp_path):
    config = {"launch": {"nproc_per_node": 1}, "deepspeed": {"zero_optimization": RELEASING}}
    job = launch(tmp_path, config, "first_import.py")
    assert job.stdout == "LlamaForCausalLM\n", job.stderr


def test_torch_is_as_it_was_after_an_exception(situations):
    result = situations.case("init_leaves_torch_alone")
    assert result["same"] and result["later_is_whole"]


def test_a_class_defined_inside_init_keeps_its_decorator(situations):
    result = situations.case("class_defined_inside_init")
    assert result["decorated"] == [True, True, True]
    assert result["sharded"] == [True, False, True]


def test_deepcompile_is_refused_before_the_model_is_built(situations):
    assert "DeepCompile needs CUDA" in situations.case("deepcompile_on_cpu")["message"]


def test_a_model_that_was_never_prepared(situations):
    assert "never prepared" in situations.case("unprepared")["message"]
