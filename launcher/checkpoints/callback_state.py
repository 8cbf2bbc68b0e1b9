"""What a Trainer's callbacks have noted, so that a restarted job goes on with it."""

import contextlib
import pickle
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..errors import Refusal

# A callback's class, and one of its attributes.
Key = tuple[str, str]


def restore_exported(trainer: Any) -> None:
    """In place: the script may hold them. The Trainer lists each save of a class that repeats."""
    callbacks = trainer.callback_handler.callbacks
    for name, count in Counter(type(callback).__name__ for callback in callbacks).items():
        stored = trainer.state.stateful_callbacks.get(name, [])
        states = stored[-count:] if isinstance(stored, list) else [stored]
        alike = (callback for callback in callbacks if type(callback).__name__ == name)
        for callback, state in zip(alike, states, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def _unexported(trainer: Any) -> Iterator[tuple[str, Any]]:
    """The script's callbacks that the Trainer does not save, each with a name of its own."""
    from transformers.trainer_callback import ExportableState

    seen: Counter[str] = Counter()
    for callback in trainer.callback_handler.callbacks:
        is_a_librarys = type(callback).__module__.startswith(("transformers.", __package__))
        if not (is_a_librarys or isinstance(callback, ExportableState)):
            name = type(callback).__name__
            yield f"{name}{seen[name] or ''}", callback
            seen[name] += 1


def summary(trainer: Any) -> dict[Key, Any]:
    """Their plain attributes. Of a container, only its size."""
    return {
        (name, attribute): len(value) if isinstance(value, list | dict | set) else value
        for name, callback in _unexported(trainer)
        for attribute, value in vars(callback).items()
        if value is None or isinstance(value, int | float | str | list | dict | set)
    }


def pickled(trainer: Any, keys: list[Key]) -> dict[str, bytes]:
    """One that is no data must not fail the save."""
    callbacks, found = dict(_unexported(trainer)), {}
    for name, attribute in keys:
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            found[f"{name}.{attribute}"] = pickle.dumps(vars(callbacks[name])[attribute])
    return found


def restore(trainer: Any, saved: dict[str, Any], folder: Any) -> None:
    """`saved` is a progress file. Under "lost" it names what the Trainer's own files lack."""
    callbacks, values = dict(_unexported(trainer)), saved.get("callbacks", {})
    if lost := [key for key in saved["lost"] if key not in values]:
        raise Refusal(
            f"{folder} does not hold {', '.join(lost)}, so the restarted run could differ. To go "
            f"on with new callbacks, pass resume_from_checkpoint={str(folder)!r} to train()."
        )
    for key, value in values.items():
        name, attribute = key.split(".", 1)
        setattr(callbacks[name], attribute, pickle.loads(value))
