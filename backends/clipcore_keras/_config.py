"""Rules as JSON data, for a `.keras` file. Every later release must read what this writes.

A rule is stored as the public call that builds it, so loading checks its settings. Users' criteria
and functions are stored by the name that Keras knows them by; no code is stored or imported.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from clipcore import Criterion, Rule
from clipcore._rules._rule import built_in, call_behind

_OWN = "clipcore>"


def to_json(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": to_json(list(value))}
    if isinstance(value, Mapping):  # As pairs, because the order counts.
        return {"dict": [to_json(list(pair)) for pair in value.items()]}
    if isinstance(value, Rule):
        name, settings = call_behind(value)
        return {"rule": _OWN + name, "settings": _each_to_json(settings)}
    if isinstance(value, Criterion):
        return {"criterion": _name_of(type(value)), "settings": _each_to_json(_settings_of(value))}
    if inspect.isfunction(value) and value.__name__ != "<lambda>":
        return {"function": _name_of(value)}
    raise TypeError(
        f"{value!r} in a rule cannot be saved: use plain data, or a named function with the "
        "decorator keras.saving.register_keras_serializable()"
    )


def _each_to_json(settings: Mapping[str, object]) -> dict[str, object]:
    return {key: to_json(setting) for key, setting in settings.items()}


def from_json(data: Any, custom_objects: Mapping[str, object] | None) -> Any:
    match data:
        case list():
            return [from_json(item, custom_objects) for item in data]
        case {"rule": name, "settings": settings} | {"criterion": name, "settings": settings}:
            build = _named(name, custom_objects)
            arguments = {
                key: from_json(setting, custom_objects) for key, setting in settings.items()
            }
            if hasattr(build, "from_config"):
                return build.from_config(arguments)
            return build(**arguments)
        case {"function": name}:
            return _named(name, custom_objects)
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(from_json(items, custom_objects))
        case {"dict": pairs}:
            return dict(from_json(pairs, custom_objects))
        case dict():
            raise ValueError(f"cannot read {data!r} in a saved rule: is it from a newer clipcore?")
    return data


def _settings_of(value: Criterion) -> dict[str, object]:
    if hasattr(value, "get_config"):
        return dict(value.get_config())
    if not dataclasses.is_dataclass(value):
        raise TypeError(
            f"{type(value).__name__} cannot be saved: give it a get_config() that returns its "
            "constructor's arguments, and the decorator keras.saving.register_keras_serializable()"
        )
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}


def _name_of(definition: Callable[..., object]) -> str:
    if built_in(definition.__name__) is definition:
        return _OWN + definition.__name__
    return str(keras.saving.get_registered_name(definition))


def _named(name: str, custom_objects: Mapping[str, object] | None) -> Any:
    found = built_in(name.removeprefix(_OWN)) if name.startswith(_OWN) else None
    found = found or keras.saving.get_registered_object(name, custom_objects)
    if found is None:
        raise ValueError(
            f"a saved rule needs {name!r}: import the module that registers it with "
            "keras.saving.register_keras_serializable(), or pass it in custom_objects"
        )
    return found
