"""The shipped configs, the JSON Schema and the docs agree with the code and the installed stack."""

import typing

import pytest

from launcher.config import limits, schema
from launcher.config.load import load_plan
from launcher.config.own_keys import FIELDS
from launcher.config.reference import generated
from launcher.integration.checks import check
from launcher.integration.resolve import resolve
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")
PAGE = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")


def test_generated_files_are_current():
    for path, content in generated(ROOT).items():
        assert path.read_text(encoding="utf-8") == content, "run `make reference`"


def test_every_key_and_limit_is_documented():
    assert [key for key, field in FIELDS.items() if not field.description] == []
    for name, value in vars(limits).items():
        assert not name.startswith("MAX_") or f"| {value:,} " in PAGE


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_shipped_configs_resolve_without_a_warning(path):
    plan = load_plan(path, environ={})
    settings, warnings = check(plan.settings, world_size=2, device="cuda")
    assert (plan.notes, warnings) == ((), [])
    assert resolve(settings).block == {"enabled": True, "backend": "inductor"}
    assert f"`{path.name}`" in PAGE


def test_our_lists_hold_all_that_the_installed_stack_takes():
    import dataclasses

    import torch._inductor
    from accelerate.utils import DynamoBackend, TorchDynamoPlugin

    assert {backend.value.lower() for backend in DynamoBackend} <= {
        *typing.get_args(schema.Backend)
    }
    assert {*torch._inductor.list_mode_options()} <= {*typing.get_args(schema.Mode)}
    assert {f.name for f in dataclasses.fields(TorchDynamoPlugin)} == {*schema.Dynamo.model_fields}
