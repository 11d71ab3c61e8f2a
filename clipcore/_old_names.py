"""The modules and classes that pickles of earlier releases name, and that are gone or have moved.

Unpickling imports `clipcore` first, which calls `register`, and then finds the old module among
the loaded ones. Moving a class that a pickle can name takes an entry here.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_OLD_MODULES = """
    _agc _criterion _moving _norm_rule _presets _responses _rule _skip_spikes _spike_guard _state
    _tensor_rules _windowed
"""
_PRIVATE_CLASSES = {
    "LogZStat": "clipcore._criteria._moving",
    "SpikeWindow": "clipcore._criteria._windowed",
    "State": "clipcore._engine._state",
}
"""The present module of each private class that an old module had."""
_RULE_CLASSES = {
    "AGC": "agc",
    "ClipValue": "clip_value",
    "NoOp": "no_op",
    "Normalize": "normalize",
    "NormRule": "clip_norm",
    "SkipSpikes": "skip_spikes",
    "Standardize": "standardize",
}
"""Format 1's pickles hold a rule as an instance of one of these classes. Each has its preset."""


class _PickledRule:
    """Receives the fields of a rule from format 1, and turns into the `Rule` that they describe."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        name = _RULE_CLASSES[type(self).__name__]
        arguments = dict(fields)
        if type(fields.get("limit")).__name__ == "LogZStat":
            name = "spike_guard"
            arguments.update(vars(arguments.pop("limit")))
        if "spikes" in fields:
            arguments.update(vars(arguments.pop("spikes")))
        if hasattr(fields.get("unit_axis"), "entries"):
            arguments["unit_axis"] = dict(fields["unit_axis"].entries)
        rule = getattr(sys.modules["clipcore"], name)(**arguments)
        vars(self).update(vars(rule))
        self.__class__ = type(rule)


def register(public: dict[str, Any]) -> None:
    """Add the old modules to `sys.modules`. Each holds the `public` names and all of the above."""
    contents = {**public, "AxesByName": type("AxesByName", (), {})}
    for name, module in _PRIVATE_CLASSES.items():
        contents[name] = getattr(importlib.import_module(module), name)
    for name in _RULE_CLASSES:
        contents[name] = type(name, (_PickledRule,), {})
    for name in _OLD_MODULES.split():
        alias = sys.modules[f"clipcore.{name}"] = ModuleType(f"clipcore.{name}")
        vars(alias).update(contents)
