"""Limits that are functions of the step count, which only optax's transformations follow."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import numpy as np

from clipcore._criteria._criterion import Criterion, checked_limit
from clipcore._rules._rule import PRESETS, HoldsRule, Rule
from clipcore._types import Array, Namespace

Schedule: TypeAlias = Callable[[Any], Any]
"""From the number of earlier steps to a limit, as in optax."""


def is_schedule(value: object) -> bool:
    """A criterion, its class, a preset and a clipper may be callable too, and are none."""
    if not callable(value) or isinstance(value, (type, Criterion, HoldsRule)):
        return False
    return getattr(value, "__wrapped__", value) not in PRESETS.values()


def or_schedule(check: Callable[[str, object], float], name: str, value: object) -> float:
    """A schedule passes for a number, as it is replaced by one before each step."""
    return cast(float, value) if is_schedule(value) else check(name, value)


def checked_limit_or_schedule(limit: Any) -> float | Criterion:
    return cast(float, limit) if is_schedule(limit) else checked_limit(limit)


def at_step(rule: Rule, xp: Namespace, earlier_steps: Callable[[], Array]) -> Rule:
    """`rule` with each schedule's present value, which may be traced."""

    def value_of(schedule: Schedule) -> Array:
        value = schedule(earlier_steps())
        if value is None or np.shape(value) != ():
            raise ValueError(f"a schedule must return one number, and {schedule!r} gave {value!r}")
        return xp.maximum(value, 0.0)  # A negative limit would reverse the gradient.

    resolved: Rule = _replaced(rule, value_of)
    return resolved


def refuse_schedules(rule: Rule) -> None:
    def refuse(schedule: Schedule) -> Array:
        raise ValueError(
            f"{rule!r} has a schedule, which only clipcore_jax follows: pass a number, and set "
            "the clipper's rule to change it during a run"
        )

    _replaced(rule, refuse)


def _replaced(setting: Any, value_of: Callable[[Schedule], Array]) -> Any:
    if type(setting) is tuple:
        items = tuple(_replaced(item, value_of) for item in setting)
        return setting if all(a is b for a, b in zip(items, setting, strict=True)) else items
    if not isinstance(setting, Rule):
        return value_of(setting) if is_schedule(setting) else setting
    old = {field.name: getattr(setting, field.name) for field in dataclasses.fields(setting)}
    new = {name: _replaced(value, value_of) for name, value in old.items()}
    is_same = all(new[name] is old[name] for name in old)
    return setting if is_same else dataclasses.replace(setting, **new)
