import pytest

from tests.worker.jobs import COMPILED, launch

SITUATIONS = [
    "init_leaves_torch_alone",
    "class_defined_inside_init",
    "nested_from_pretrained",
    "compiled_call_inside_init",
    "linear_function",
    "set_tensor",
    "unprepared",
    "deepcompile_on_cpu",
    "saves",
    "adapter",
    "placeholders",
    "checkpoint",
]


@pytest.fixture(scope="session")
def everyday(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("everyday"), COMPILED, "everyday.py")


@pytest.fixture(scope="session")
def situations(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("situations"), COMPILED, "situations.py", *SITUATIONS)


@pytest.fixture(scope="session")
def decisions(tmp_path_factory):
    config = {"launch": {"nproc_per_node": 1}, "deepspeed": {"zero_optimization": {"stage": 3}}}
    return launch(tmp_path_factory.mktemp("decisions"), config, "decisions.py")
