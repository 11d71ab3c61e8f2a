"""Checks of the settings that users pass.

Each check takes the setting's name, for the error message, and returns the value as a plain Python
object. A value that JAX is tracing cannot be checked yet, and is returned as it is.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from clipcore._numerics import MAX_COUNT

MAX_WINDOW = 1_000_000

T = TypeVar("T", bound=str)


def is_traced(value: object) -> bool:
    """Return whether `value` is a JAX tracer, without importing JAX."""
    return any(base.__name__ == "Tracer" for base in type(value).__mro__)


def invalid(name: str, value: object, expected: str) -> ValueError:
    """Return the error for a setting that is not what was `expected`."""
    return ValueError(f"{name} must be {expected}, got {value!r}")


def _to_python(value: Any) -> object:
    # optax.inject_hyperparams turns every number into a 0-d array.
    if isinstance(value, (int, float)):
        return value
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value


def number(name: str, value: object, expected: str, accepts: Callable[[float], bool]) -> float:
    """Check a real number for which `accepts` is true. `expected` says so in words."""
    if is_traced(value):
        return cast(float, value)
    plain = _to_python(value)
    if isinstance(plain, bool) or not isinstance(plain, (int, float)) or not accepts(plain):
        if inspect.isfunction(plain):
            expected += " (optax.inject_hyperparams puts any setting on a schedule)"
        raise invalid(name, plain, expected)
    return float(plain)


def limit(name: str, value: object, expected: str = "a number above 0 (inf is allowed)") -> float:
    return number(name, value, expected, lambda v: v > 0)


def positive(name: str, value: object) -> float:
    return number(name, value, "a finite number above 0", lambda v: 0 < v < math.inf)


def non_negative(name: str, value: object) -> float:
    return number(name, value, "a finite number, 0 or above", lambda v: 0 <= v < math.inf)


def decay(name: str, value: object) -> float:
    expected = "a number between 0 and 1, both excluded"
    if getattr(getattr(value, "dtype", None), "itemsize", None) == 2:
        expected += " (16-bit floats round it: pass hyperparam_dtype to inject_hyperparams)"
    return number(name, value, expected, lambda v: 0 < v < 1)


def norm_type(value: object) -> float:
    if isinstance(value, str) and value == "inf":
        return math.inf
    return limit("norm_type", value, "a number above 0, inf or 'inf'")


def count(name: str, value: object, low: int, high: int = MAX_COUNT) -> int:
    if is_traced(value):
        return cast(int, value)
    plain = _to_python(value)
    if isinstance(plain, bool) or not isinstance(plain, int) or not low <= plain <= high:
        raise invalid(name, plain, f"an integer from {low:,} to {high:,}")
    return plain


def size(name: str, value: object, low: int, high: int = MAX_WINDOW) -> int:
    """Check an integer that sets an array's shape, and so must be known while tracing."""
    if is_traced(value):
        raise ValueError(
            f"{name} sets an array's shape, so it cannot be traced: pass static_args=({name!r},) "
            "to optax.inject_hyperparams"
        )
    return int(count(name, value, low, high))


def flag(name: str, value: object) -> bool:
    plain = _to_python(value)
    if not isinstance(plain, bool):
        raise invalid(name, value, "True or False")
    return plain


def choice(name: str, value: T, options: tuple[str, ...]) -> T:
    if not isinstance(value, str) or value not in options:
        raise invalid(name, value, "one of " + ", ".join(map(repr, options)))
    return value


def patterns(name: str, value: object) -> tuple[str, ...]:
    """Check one name pattern or several, and return them as a tuple."""
    if isinstance(value, Mapping) and any(isinstance(v, bool | Mapping) for v in value.values()):
        raise invalid(name, value, "the names of the tensors to leave out, and not a mask")
    items: tuple[Any, ...] = (value,)
    if isinstance(value, Iterable) and not isinstance(value, str):
        items = tuple(value)
    if not all(isinstance(pattern, str) and pattern for pattern in items):
        raise invalid(name, value, "a name pattern or several, as non-empty strings")
    return items


def store(frozen: object, **checked: object) -> None:
    """Put checked values back on a frozen dataclass."""
    for name, value in checked.items():
        object.__setattr__(frozen, name, value)


def to_source(value: object) -> str:
    """Return a setting as Python source text, which `repr` does not give for inf or a function."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if inspect.isfunction(value) and value.__name__.isidentifier():
        return value.__name__
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {to_source(item)}" for key, item in value.items()) + "}"
    return repr(value)
