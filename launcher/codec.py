"""Dataclasses to JSON and back, for the messages between our processes."""

import functools
import json
from dataclasses import asdict
from typing import Any, TypeVar

from pydantic import TypeAdapter

Message = TypeVar("Message")
_adapter: Any = functools.cache(TypeAdapter)


def encode(message: Any) -> bytes:
    # pydantic's own JSON refuses the surrogates that stand for a file name's stray bytes.
    return json.dumps(asdict(message)).encode()


def decode(kind: type[Message], text: bytes | str) -> Message:
    return from_data(kind, json.loads(text))


def from_data(kind: type[Message], data: Any) -> Message:
    return _adapter(kind).validate_python(data)
