"""The NumPy adapter, which is also the reference for the others."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from clipcore._backend import Backend
from clipcore._criterion import Criterion, guarded_step
from clipcore._errors import warn
from clipcore._layout import Layout, first_listings
from clipcore._rule import Rule
from clipcore._scalars import SCALAR_XP, runs_on_scalars
from clipcore._state import State
from clipcore._stateful import StatefulClipper
from clipcore._step import clip_step, resolve_policy
from clipcore._types import Array, History, Tensor

K = TypeVar("K")


class NumPyBackend(Backend):
    def __init__(self) -> None:
        super().__init__(np, np.float64)

    def may_be_any(self, flags: Array) -> bool:
        return bool(flags if flags.size == 1 else np.count_nonzero(flags))

    def step(
        self, criterion: Criterion, history: History, x: Array
    ) -> tuple[Array, Array, History]:
        if x.shape != (1,) or not runs_on_scalars(criterion):
            return super().step(criterion, history, x)
        scalars = {key: array[0] for key, array in history.items()}
        boundary, target, scalars = guarded_step(criterion, SCALAR_XP, scalars, x[0])
        return boundary[None], target[None], {key: value[None] for key, value in scalars.items()}

    def any(self, flags: Array) -> Array:
        return flags if len(flags) == 1 else np.array([self.may_be_any(flags)])

    def total(self, norms: Array, p: Any) -> Array:
        # One call in the usual case, where the general form takes twenty.
        if p == 2 and 1e-200 < (squares := norms.dot(norms)) < 1e200:
            return np.array([math.sqrt(squares)])
        return super().total(norms, p)

    def widened(self, values: Array) -> Array:
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


class Clipper(StatefulClipper):
    """Applies a rule to a list or dict of NumPy gradients, and returns new arrays.

    >>> import numpy as np
    >>> import clipcore
    >>> clipper = clipcore.Clipper(clipcore.clip_norm(1.0))
    >>> clipper({"w": np.array([3.0]), "b": np.array([4.0])})
    {'w': array([0.6]), 'b': array([0.8])}
    >>> clipper.metrics()["norm"]
    5.0
    """

    _state: State

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self._policy = resolve_policy(
            rule, "NumPy has none, so use 'keep' and leave out the update when the norm is bad"
        )

    @overload
    def __call__(
        self, grads: Mapping[K, Any], params: Mapping[K, Any] | None = None
    ) -> dict[K, Any]: ...

    @overload
    def __call__(self, grads: Sequence[Any], params: Sequence[Any] | None = None) -> list[Any]: ...

    def __call__(self, grads: Any, params: Any = None) -> Any:
        """Clip one step's gradients. `params`, laid out like them, is needed only by `agc`."""
        keys, arrays, weights = _listed(grads, params)
        if not keys:
            warn("no gradients were passed, so nothing was clipped")
            return {} if isinstance(grads, Mapping) else []
        # One array can be the gradient of two parameters, so only `params` shows a repeat.
        pairs = zip(map(id, weights or ()), map(id, arrays), strict=False)
        firsts, slots = first_listings(pairs if weights else keys)
        distinct = [arrays[i] for i in firsts]
        weights = weights and [weights[i] for i in firsts]
        names = tuple(str(keys[i]) for i in firsts)
        aliases = tuple((str(keys[i]), slot) for i, slot in enumerate(slots) if firsts[slot] != i)
        shapes = self._shapes(names, weights or distinct)
        self._bind(Layout(shapes, names, aliases, stable_names=isinstance(grads, Mapping)))

        with np.errstate(all="ignore"):
            outcome = clip_step(
                NumPyBackend(),
                self._rule,
                self._plan,
                self._policy,
                self._state,
                distinct,
                weights,
            )
        self._state = outcome.state
        self._report(self._policy, bad=bool(outcome.bad[0]))
        clipped = [None if (g := outcome.grads[slot]) is None else np.array(g) for slot in slots]
        return dict(zip(keys, clipped, strict=True)) if isinstance(grads, Mapping) else clipped

    def _shapes(
        self, names: Sequence[str], arrays: Sequence[Tensor]
    ) -> tuple[tuple[int, ...] | None, ...]:
        """A missing gradient has the shape that it had before."""
        before = self._layout if self._waiting is None else self._waiting.layout
        keys = before.names or map(str, range(len(before.shapes)))
        known = dict(zip(keys, before.shapes, strict=True))
        pairs = zip(names, arrays, strict=True)
        return tuple(known.get(name) if array is None else array.shape for name, array in pairs)

    def _native_state(self) -> State:
        return self._state

    def _store(self, state: State) -> None:
        self._state = state


def _listed(grads: Any, params: Any) -> tuple[list[Any], list[Tensor], list[Tensor] | None]:
    if not isinstance(grads, (Mapping, list, tuple)):
        raise TypeError(f"grads must be a list or dict of arrays, got {type(grads).__name__}")
    keys = list(grads) if isinstance(grads, Mapping) else list(range(len(grads)))
    arrays = [None if grads[key] is None else _float_array(key, grads[key]) for key in keys]
    if params is None:
        return keys, arrays, None
    if set(keys) != set(params if isinstance(params, Mapping) else range(len(params))):
        raise ValueError("params must have the same keys, or the same length, as grads")
    weights = [np.asarray(params[key]) for key in keys]
    for key, grad, weight in zip(keys, arrays, weights, strict=True):
        if grad is not None and grad.shape != weight.shape:
            raise ValueError(f"gradient {key!r} has shape {grad.shape}, its weight {weight.shape}")
    return keys, arrays, weights


def _float_array(key: object, value: object) -> Array:
    array = np.asarray(value)
    # ml_dtypes' bfloat16 is a float that NumPy does not know as one.
    if array.dtype.kind not in "fc" and "float" not in array.dtype.name:
        raise TypeError(f"gradient {key!r} must be a float or complex array, got {array.dtype}")
    return array
