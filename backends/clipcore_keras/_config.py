"""Converts rules to JSON data for a `.keras` file, and back. Later releases must read this form.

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
from clipcore._rules._rule import find_builtin, rule_to_call

_BUILT_IN_PREFIX = "clipcore>"


def to_json(value: object) -> object:
    """Encode a rule, or any of its settings. What JSON lacks becomes a dict with a tag."""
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
    if isinstance(value, Mapping):  # It is stored as pairs, because the order counts.
        return {"dict": [to_json(list(pair)) for pair in value.items()]}
    if isinstance(value, Rule):
        name, settings = rule_to_call(value)
        return {"rule": _BUILT_IN_PREFIX + name, "settings": _settings_to_json(settings)}
    if isinstance(value, Criterion):
        settings = _get_settings(value)
        return {"criterion": _get_name(type(value)), "settings": _settings_to_json(settings)}
    if inspect.isfunction(value) and value.__name__ != "<lambda>":
        return {"function": _get_name(value)}
    raise TypeError(
        f"{value!r} in a rule cannot be saved: use plain data, or a named function with the "
        "decorator keras.saving.register_keras_serializable()"
    )


def _settings_to_json(settings: Mapping[str, object]) -> dict[str, object]:
    return {key: to_json(setting) for key, setting in settings.items()}


def from_json(data: Any, custom_objects: Mapping[str, object] | None) -> Any:
    match data:
        case list():
            return [from_json(item, custom_objects) for item in data]
        case {"rule": name, "settings": settings} | {"criterion": name, "settings": settings}:
            build = _find_by_name(name, custom_objects)
            arguments = {key: from_json(value, custom_objects) for key, value in settings.items()}
            if hasattr(build, "from_config"):
                return build.from_config(arguments)
            return build(**arguments)
        case {"function": name}:
            return _find_by_name(name, custom_objects)
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(from_json(items, custom_objects))
        case {"dict": pairs}:
            return dict(from_json(pairs, custom_objects))
        case dict():
            raise ValueError(f"cannot read {data!r} in a saved rule: is it from a newer clipcore?")
    return data


def _get_settings(value: Criterion) -> dict[str, object]:
    if hasattr(value, "get_config"):
        return dict(value.get_config())
    if not dataclasses.is_dataclass(value):
        raise TypeError(
            f"{type(value).__name__} cannot be saved: give it a get_config() that returns its "
            "constructor's arguments, and the decorator keras.saving.register_keras_serializable()"
        )
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}


def _get_name(definition: Callable[..., object]) -> str:
    if find_builtin(definition.__name__) is definition:
        return _BUILT_IN_PREFIX + definition.__name__
    return str(keras.saving.get_registered_name(definition))


def _find_by_name(name: str, custom_objects: Mapping[str, object] | None) -> Any:
    definition = None
    if name.startswith(_BUILT_IN_PREFIX):
        definition = find_builtin(name.removeprefix(_BUILT_IN_PREFIX))
    definition = definition or keras.saving.get_registered_object(name, custom_objects)
    if definition is None:
        raise ValueError(
            f"a saved rule needs {name!r}: import the module that registers it with "
            "keras.saving.register_keras_serializable(), or pass it in custom_objects"
        )
    return definition
