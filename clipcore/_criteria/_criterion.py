"""The base class of criteria, the checks around a user's own, and the parsing of saved arrays."""

import abc
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clipcore import _settings
from clipcore._errors import StateError
from clipcore._numerics import NUMPY
from clipcore._types import Array, History, Namespace

HostHistory: TypeAlias = dict[str, NDArray[Any]]
"""A history in NumPy, outside any step."""

_KINDS: dict[str, tuple[set[type], type, str]] = {
    "f": ({int, float}, np.float64, "finite numbers"),
    "i": ({int}, np.int32, "32-bit integers"),
    "u": ({int}, np.int32, "32-bit integers"),
    "b": ({bool}, np.bool_, "booleans"),
}
"""Maps a NumPy dtype kind to the JSON types that it takes, its dtype, and its name in errors."""


class Memory(abc.ABC):
    """Describes the arrays that a rule keeps from step to step, and their saved form.

    The keys of an optax state hold the name of the subclass, so a subclass can never be renamed.
    """

    @abc.abstractmethod
    def init(self, xp: Namespace, groups: int) -> History:
        """Return the starting state: finite arrays whose first axis has length `groups`."""

    def _init_on_host(self, groups: int) -> HostHistory:
        return {key: np.asarray(array) for key, array in self.init(NUMPY, groups).items()}

    def _to_saved(self, history: HostHistory) -> dict[str, Any]:
        return {key: array.tolist() for key, array in history.items()}

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        template = self._init_on_host(1)
        require_keys("history", saved, set(template))
        return {
            key: parse_array(key, saved[key], (groups, *like.shape[1:]), like.dtype.kind)
            for key, like in template.items()
        }


class Criterion(Memory):
    """Turns a stream of norms into a limit. Subclass it to write your own.

    Both methods are pure, use only `xp`'s functions and operators, keep shapes fixed and never
    branch in Python on an array's value. docs/criteria.md is the guide.
    """

    @abc.abstractmethod
    def step(self, xp: Namespace, state: History, x: Array) -> tuple[Array, Array, History]:
        """Observe `x`, one positive norm a group, and return `(limit, target, state)`.

        A norm over its limit is scaled to its target. A limit of inf means that there is none yet.
        """

    def __repr__(self) -> str:
        public = ((name, value) for name, value in vars(self).items() if not name.startswith("_"))
        settings = (f"{name}={_settings.to_source(value)}" for name, value in public)
        return f"{type(self).__name__}({', '.join(settings)})"

    def _needs_checks(self) -> bool:
        """Return False if `step` surely keeps its dtypes and finite values, to skip the checks."""
        return True

    # The next three allow fast paths in NumPy. A user's subclass may break what those assume, so
    # the public criteria allow them only for their exact type.

    def _runs_on_scalars(self) -> bool:
        """Return whether `step` works element by element, and so needs no group axis."""
        return False

    def _runs_on_floats(self) -> bool:
        """Return whether `step` also runs on Python floats, which raise where NumPy gives NaN."""
        return False

    def _raw_window(self) -> int | None:
        """Return the window's length, if the history is nothing but the last raw norms."""
        return None


def check_criterion(criterion: Criterion) -> Criterion:
    """Try a criterion's `init` in NumPy, so that its mistakes surface when the rule is built."""
    if not criterion._needs_checks():
        return criterion
    name = type(criterion).__name__
    groups = 3
    history = criterion.init(NUMPY, groups)
    if not isinstance(history, dict) or not all(isinstance(key, str) for key in history):
        raise ValueError(f"{name}.init must return a dict of named arrays, got {history!r}")
    for key, array in history.items():
        if not isinstance(array, np.ndarray) or array.shape[:1] != (groups,):
            raise ValueError(f"{name}.init: {key!r} must be an array with `groups` rows")
        if array.dtype.kind not in _KINDS or not np.isfinite(array).all():
            raise ValueError(f"{name}.init: {key!r} must hold finite real numbers")
    return criterion


def step_criterion(
    criterion: Criterion, xp: Namespace, history: History, x: Array
) -> tuple[Array, Array, History]:
    """Run `criterion.step`, hold its dtypes fixed, and keep NaN and inf out of its state."""
    if not criterion._needs_checks():
        return criterion.step(xp, history, x)
    limit, target, proposed = criterion.step(xp, dict(history), x)
    name = type(criterion).__name__
    if set(proposed) != set(history):
        raise ValueError(f"{name}.step returned keys {sorted(proposed)}, not {sorted(history)}")
    accepted = {}
    for key, old in history.items():
        new = xp.asarray(proposed[key], dtype=old.dtype)
        if tuple(new.shape) != tuple(old.shape):
            shapes = f"from {tuple(old.shape)} to {tuple(new.shape)}"
            raise ValueError(f"{name}.step changed the shape of {key!r} {shapes}")
        # This always copies: `new` may be another key's old array, which an adapter overwrites.
        accepted[key] = xp.where(xp.isfinite(new), new, old)
    limit = xp.asarray(limit, dtype=x.dtype)
    target = xp.asarray(target, dtype=x.dtype)
    limit = xp.where(xp.isnan(limit), xp.full_like(x, math.inf), limit)
    # A NaN or negative target would poison or reverse the gradient.
    return limit, xp.where(target >= 0, target, xp.maximum(limit, 0.0)), accepted


def require_keys(what: str, saved: object, expected: set[str]) -> None:
    """Raise `StateError` unless `saved` is a dict with exactly the `expected` keys."""
    if not isinstance(saved, Mapping):
        raise StateError(f"damaged state: {what} must be a dict, got {type(saved).__name__}")
    if missing := expected - set(saved):
        raise StateError(f"damaged state: {what} lacks {sorted(missing)}")
    if unknown := set(saved) - expected:
        raise StateError(f"damaged state: {what} has unknown keys {sorted(map(str, unknown))}")


def parse_array(name: str, saved: object, shape: tuple[int, ...], kind: str) -> NDArray[Any]:
    """Build an array from saved nested lists, which must have this shape and NumPy dtype kind."""
    types, dtype, expected = _KINDS[kind]
    wrong_values = StateError(f"damaged state: {name!r} must hold {expected}")
    try:
        cells = np.array(saved, dtype=object)
        # An empty list stands for any shape that has no rows.
        if cells.shape != shape and not (cells.shape == (0,) and shape[:1] == (0,)):
            raise StateError(f"damaged state: {name!r} has shape {cells.shape}, not {shape}")
        if not set(map(type, cells.flat)) <= types:
            raise wrong_values
        array: NDArray[Any] = np.array(cells.tolist(), dtype=dtype).reshape(shape)
    except OverflowError:
        raise wrong_values from None
    if not np.isfinite(array).all():
        raise wrong_values
    return array


def require_non_negative(history: HostHistory, *keys: str) -> HostHistory:
    """Return `history`, or raise `StateError` if it has a negative value under one of `keys`."""
    for key in keys:
        if key in history and (history[key] < 0).any():
            raise StateError(f"damaged state: {key!r} is negative")
    return history
