"""Saying in words what a JSON Schema allows, for messages and for the reference."""

from typing import Any

from .findings import nearest

_TYPES = {
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "array": "a list",
    "object": "a section",
}


def choices(schema: dict[str, Any]) -> list[Any]:
    own = [schema["const"]] if "const" in schema else schema.get("enum", [])
    inner = (value for part in schema.get("anyOf", []) for value in choices(part))
    return list(dict.fromkeys([*own, *inner]))


def allowed(schema: dict[str, Any], *, upper_bounds: bool = False) -> str:
    if "anyOf" in schema:
        parts = [allowed(part, upper_bounds=upper_bounds) for part in schema["anyOf"]]
        return " or ".join(filter(None, parts))
    if values := choices(schema):
        return ("one of " if len(values) > 1 else "") + ", ".join(map(str, values))
    words = _TYPES.get(schema.get("type", ""), "")
    if examples := schema.get("examples"):
        words += f" such as {' or '.join(examples)}"
    if inner := choices(schema.get("items", {})):
        words += f" of {', '.join(map(str, inner))}"
    if "minimum" in schema:
        words += f" from {schema['minimum']:g}"
    if "exclusiveMinimum" in schema:
        words += f" above {schema['exclusiveMinimum']:g}"
    if "maximum" in schema and (upper_bounds or schema["maximum"] < 1000):
        words += f" up to {schema['maximum']:,.0f}"
    return words


def expectation(schema: dict[str, Any], found: Any) -> str:
    """What to write in place of `found`."""
    large = str(found).isdigit() and len(str(found)) > 3
    advice = f"expected {allowed(schema, upper_bounds=large) or 'another kind of value'}."
    match = nearest(str(found), map(str, choices(schema)), cutoff=0.7)
    return f"{advice} Did you mean {match}?" if match else advice
