"""What holds for every input. The examples are seeded, so a failure repeats."""

import contextlib
import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher.config.kinds import DEEPSPEED_MARKS
from launcher.config.own_keys import FIELDS
from launcher.config.settings import nest
from launcher.errors import Refusal
from launcher.integration.checks import check
from launcher.integration.resolve import resolve

pytestmark = pytest.mark.filterwarnings("ignore")
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)


def section(**keys):
    return st.fixed_dictionaries({}, optional=keys)


def auto_or(*values):
    return st.sampled_from(["auto", *values])


backends = auto_or("no", "inductor", "eager")
configs = section(
    dynamo=section(
        backend=backends,
        mode=auto_or("default", "max-autotune"),
        fullgraph=auto_or(True, False),
        disable=auto_or(True, False),
    ),
    mixed_precision=auto_or("no", "bf16"),
    deepspeed=section(
        compile=section(enabled=auto_or(True, False), backend=backends),
        bf16=section(enabled=auto_or(True, False)),
        gradient_clipping=auto_or(0, 0.5),
        train_micro_batch_size_per_gpu=auto_or(1, 4),
        zero_optimization=section(stage=auto_or(0, 1, 2, 3), reduce_bucket_size=auto_or(1000)),
    ),
).map(lambda config: {"launch": {"grace": 1}} | config)

names = st.sampled_from([
    *{key[-1]: None for key in FIELDS}, *DEEPSPEED_MARKS, "stage", "enabled", "type", "params",
    "kwargs", "passes", "deepcompile", "offload_param", "device", "lr", "betas", "", "<<", "a.b",
    "distributed_type", "deepspeed_config", "deepspeed_config_file", "num_processes", "machines",
    "num_machines", "main_process_ip", "main_process_port", "dynamo_config", "parallelism_config",
])  # fmt: skip
words = st.sampled_from(["auto", "no", "inductor", "DEEPSPEED", "Adam", "cpu", "²", "1e999", "~"])
scalars = st.none() | st.booleans() | st.integers() | st.floats() | words | st.text(max_size=5)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=3)
)
trees = st.dictionaries(names, values, max_size=3)


def resolved(plan):
    return resolve(check(plan.settings, world_size=2, device="cpu")[0])


@seeded
@given(config=configs)
def test_resolution(files, config):
    try:
        plan = files.plan(yaml.safe_dump(config))
        first = resolved(plan)
    except Refusal:
        return
    backend = first.dynamo["backend"]
    enabled = backend != "no" and not first.dynamo["disable"]
    assert first.deepspeed["compile"] == {"enabled": enabled, "backend": backend}

    def holds(typed, found):
        if isinstance(typed, dict):
            return all(holds(value, found.get(name, {})) for name, value in typed.items())
        return typed in ("auto", found)

    typed = {name: part for name, part in config.get("deepspeed", {}).items() if name != "compile"}
    assert holds(config | {"deepspeed": typed}, nest(first.settings))

    assert resolve(first.settings).deepspeed == first.deepspeed
    again = resolved(files.plan(json.dumps({"dynamo": first.dynamo, "deepspeed": first.deepspeed})))
    assert (again.dynamo, again.deepspeed) == (first.dynamo, first.deepspeed)


@seeded
@given(tree=trees, kind=st.sampled_from([{}, {"bf16": {}}, {"distributed_type": "DEEPSPEED"}]))
def test_any_tree_gives_a_result_or_a_refusal(files, tree, kind):
    for dump in (json.dumps, yaml.safe_dump):
        with contextlib.suppress(Refusal):
            plan = files.plan(dump(tree | kind).encode())
            assert plan.config
            assert "auto" not in resolved(plan).deepspeed["compile"].values()


@seeded
@given(key=st.lists(names, min_size=1, max_size=4), value=values)
def test_any_set_gives_a_result_or_a_refusal(files, key, value):
    for prefix in ("", "deepspeed."):
        with contextlib.suppress(Refusal):
            plan = files.plan("launch: {}", f"{prefix}{'.'.join(key)}={json.dumps(value)}")
            assert plan.config
            assert "auto" not in resolved(plan).deepspeed["compile"].values()


@seeded
@given(
    pieces=st.lists(
        st.sampled_from([*"{}[]:,\"'\n\t #&*!-?|>%\\", "/*", "//", "'''", "bf16", "dynamo", "<<"])
        | st.text(max_size=2)
    ),
    junk=st.binary(max_size=20),
)
def test_any_text_gives_a_result_or_a_refusal(files, pieces, junk):
    text = "".join(pieces).encode()
    for data in (text, b"{" + text, b'{"bf16": ' + text, junk):
        with contextlib.suppress(Refusal):
            assert files.plan(data).config
