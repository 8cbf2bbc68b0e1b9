"""One DeepSpeed value against its type. Gives the value in clean form, or says what is expected."""

import enum
import inspect
import math
import typing
from typing import Annotated, Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from ...config.reading.yaml_text import plain_scalar
from ...config.settings import Setting, as_text
from ...config.wording import expectation
from .deepspeed_layout import Layout, field_name

# The parser's default for these is None, which shows no type.
_NUMBERS = {
    "steps_per_print", "sequence_parallel_size", "data_parallel_size", "total_num_steps", "T_max",
}  # fmt: skip


class WrongValue(Exception):
    pass


def clean_value(section: Layout, name: str, setting: Setting) -> Any:
    """The key's type decides whether "1.10" is that text or the number 1.1."""
    value = setting.value
    if section.model:
        info = section.model.model_fields[field_name(section.model, name)]
        return _by_model(
            section.model, name, as_text(setting) if _is_text(info.annotation) else value
        )
    default = 0 if name in _NUMBERS else section.keys.get(name)
    if isinstance(default, str):
        return as_text(setting)
    if isinstance(default, bool):
        if value not in (True, False):
            raise WrongValue("expected true or false.")
        return bool(value)
    if isinstance(default, int | float):
        # Schedulers take a rate for each parameter group.
        numbers = value if isinstance(value, list) and name.endswith("_lr") else [value]
        if not all(map(_is_number, numbers)):
            raise WrongValue("expected a number.")
        if name in ("gradient_clipping", "lr", "eps", "weight_decay") and value < 0:
            raise WrongValue("expected a number from 0.")
    elif isinstance(default, tuple):
        pair = isinstance(value, list | tuple) and len(value) == len(default)
        if not pair or not all(_is_number(item) or item == "auto" for item in value):
            raise WrongValue(f"expected {len(default)} numbers, as in {list(default)}.")
    return value


def _is_text(annotation: Any) -> bool:
    """Whether it takes nothing but text, or lists of it."""
    parts = [part for part in typing.get_args(annotation) if part is not type(None)]
    return all(map(_is_text, parts)) if parts else annotation is str


def _is_number(value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return isinstance(value, int) or not math.isnan(value)


def _by_model(model: type[BaseModel], name: str, value: Any) -> Any:
    info = model.model_fields[field_name(model, name)]
    kinds = (info.annotation, *typing.get_args(info.annotation))
    numeric = any(
        inspect.isclass(k) and k is not bool and issubclass(k, int | float) for k in kinds
    )
    if bool in kinds and value in (0, 1) and not numeric:
        return bool(value)
    if isinstance(value, float) and value.is_integer() and numeric and float not in kinds:
        value = int(value)
    spellings = [value]
    if isinstance(value, str):
        spellings.append(value.strip().lower())
        if numeric and str not in kinds:  # its name made it text, as `topk_group` does
            spellings.insert(0, plain_scalar(value))
    elif value is False and any(isinstance(kind, enum.EnumType) for kind in kinds):
        spellings.append("none")  # `device: off`
    elif isinstance(value, int | float) and str in kinds:
        spellings.append(str(value))
    complaint = None
    if not (isinstance(value, bool) and numeric and bool not in kinds):
        for spelling in spellings:
            complaint = _complaint(model, name, spelling)
            if complaint is None:
                return spelling
    if complaint and complaint.startswith("Value error, "):
        raise WrongValue(complaint.removeprefix("Value error, ").rstrip(".") + ".")
    try:
        kind: Any = Annotated[info.annotation, *info.metadata] if info.metadata else info.annotation
        schema = TypeAdapter(kind).json_schema()
    except Exception:  # a type that has no JSON form, such as torch.dtype
        raise WrongValue(f"{complaint}.") from None
    raise WrongValue(expectation(_inlined(schema, schema.get("$defs", {})), value))


def _complaint(model: type[BaseModel], name: str, value: Any) -> str | None:
    """What the model has against this one field. What it has against the rest is for later."""
    try:
        model(**{name: value})
    except ValidationError as error:
        return next((p["msg"] for p in error.errors() if p["loc"][:1] == (name,)), None)
    except Exception:
        return None
    return None


def _inlined(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    if "$ref" in schema:
        return dict(definitions[schema["$ref"].rpartition("/")[2]])
    if "anyOf" in schema:
        return {"anyOf": [_inlined(part, definitions) for part in schema["anyOf"]]}
    return schema
