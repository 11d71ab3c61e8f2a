"""`clipcore.Clipper`, the NumPy adapter, which is also the reference for the other adapters."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._layout import (
    NO_STACKED_PART,
    UNKNOWN,
    Layout,
    Stacks,
    check_stacked,
    find_unique,
)
from clipcore._engine._resolved_rule import Needs
from clipcore._engine._state import State
from clipcore._engine._step import NonfinitePolicy, clip_step
from clipcore._errors import warn
from clipcore._ops._numpy import NUMPY_OPS
from clipcore._replay import check_norms_suffice
from clipcore._rules._rule import Rule, choose_policy
from clipcore._stateful import StatefulClipper
from clipcore._types import Tensor

K = TypeVar("K")

_WAY_TO_SKIP = "NumPy has none. Call decide(norm), which says whether to skip, or use an adapter"


class Decision(NamedTuple):
    """What an engine is to do with one step's gradients."""

    scale: float
    """The factor on the gradients, which is exactly 1 if they are to stay as they are."""
    skip: bool
    """True if the optimizer's step is to be left out."""


class Clipper(StatefulClipper):
    """Applies a rule to a list or dict of NumPy gradients, and returns new arrays.

    Args:
        rule: A rule from `clipcore`.
        stacked: Name patterns of arrays whose first axis counts layers or experts. Each slice is
            then a tensor of its own, named as in `layers.w[3]`.

    >>> import numpy as np
    >>> import clipcore
    >>> clipper = clipcore.Clipper(clipcore.clip_norm(1.0))
    >>> clipper({"w": np.array([3.0]), "b": np.array([4.0])})
    {'w': array([0.6]), 'b': array([0.8])}
    >>> clipper.metrics()["norm"]
    5.0
    """

    _state: State

    def __init__(self, rule: Rule, *, stacked: str | Sequence[str] = ()) -> None:
        super().__init__(rule)
        self._stacked = check_stacked(stacked)
        self._stacks = Stacks(UNKNOWN, ())

    @overload
    def __call__(
        self, grads: Mapping[K, Any], params: Mapping[K, Any] | None = None
    ) -> dict[K, Any]: ...

    @overload
    def __call__(self, grads: Sequence[Any], params: Sequence[Any] | None = None) -> list[Any]: ...

    def __call__(self, grads: Any, params: Any = None) -> Any:
        """Clip one step's gradients. `params`, laid out like them, is needed only by `agc`."""
        policy = choose_policy(self._rule, self._needs, _WAY_TO_SKIP)
        keys, arrays, weights = _flatten(grads, params)
        if not keys:
            warn("no gradients were passed, so nothing was clipped")
            return {} if isinstance(grads, Mapping) else []

        # A tensor that is listed twice counts once. One array can also be the gradient of two
        # parameters, so only `params` can show a repeat.
        pairs = zip(map(id, weights or ()), map(id, arrays), strict=False)
        firsts, slots = find_unique(pairs if weights else keys)
        unique = [arrays[i] for i in firsts]
        weights = weights and [weights[i] for i in firsts]
        names = tuple(str(keys[i]) for i in firsts)
        aliases = tuple((str(keys[i]), slot) for i, slot in enumerate(slots) if firsts[slot] != i)
        # A missing gradient has the shape that it had before.
        known = dict(zip(self._stacks.whole.names or (), self._stacks.whole.shapes, strict=True))
        named = zip(names, weights or unique, strict=True)
        shapes = tuple(known.get(name) if array is None else array.shape for name, array in named)
        layout = Layout(shapes, names, aliases, stable_names=isinstance(grads, Mapping))
        stacks = self._stacks if layout == self._stacks.whole else Stacks(layout, self._stacked)
        self._resolve(stacks.layout)
        self._stacks = stacks

        tensors = stacks.split(unique, _unstack)
        weights = weights and stacks.split(weights, _unstack)
        with np.errstate(all="ignore"):
            outcome = clip_step(NUMPY_OPS, self._resolved, policy, self._state, tensors, weights)
            written = stacks.join(outcome.gradients.written(), _restack)
        self._state = outcome.state
        is_missing = all(array is None for array in arrays)
        self._reporter.report(policy, np.asarray(outcome.norm).item(), is_missing=is_missing)
        clipped = [None if written[slot] is None else np.array(written[slot]) for slot in slots]
        return dict(zip(keys, clipped, strict=True)) if isinstance(grads, Mapping) else clipped

    def decide(self, norm: SupportsFloat, loss: SupportsFloat | None = None) -> Decision:
        """Observe one step of an engine that measures the global norm and scales by itself.

        It takes the rules that need no more than the global norm and the loss. Pass the same
        numbers on all ranks. Here `nonfinite="auto"` skips NaN or inf.

        Args:
            norm: A number, or any framework's tensor of one element, which the host waits for. A
                DTensor is reduced first, so all its ranks must call. It may be NaN or inf.
            loss: The loss, in the same forms. It is read only if the rule needs it.

        >>> import clipcore
        >>> clipper = clipcore.Clipper(clipcore.clip_norm(1.0))
        >>> clipper.decide(4.0)
        Decision(scale=0.25, skip=False)
        """
        check_norms_suffice(self._rule, self._needs, "run", has_loss=loss is not None)
        if self._rule.nonfinite == "zero":
            raise ValueError("no scale turns a NaN into 0: use nonfinite='skip' with decide")
        value = _to_float("norm", norm)
        if -math.inf < value < 0:
            raise ValueError(f"a norm cannot be negative, got {value}")
        losses = np.array([_to_float("loss", loss)]) if self._needs.loss else None
        # The norm stands in for a gradient of one element.
        self._resolve(Layout(((),), ("all",)))
        policy, grads = self._policy, [np.array([value])]
        with np.errstate(all="ignore"):
            outcome = clip_step(NUMPY_OPS, self._resolved, policy, self._state, grads, None, losses)
        self._state = outcome.state
        skip = bool(outcome.skip[0])
        self._reporter.report(policy, value, skipped=skip)
        scale = np.asarray(outcome.clipped_norm).item() / value if outcome.clipped[0] else 1.0
        return Decision(0.0 if skip else scale, skip)

    def _choose_policy(self, rule: Rule, needs: Needs) -> NonfinitePolicy:
        """Return the policy of `decide`, whose caller can skip a step but not bound an update."""
        return choose_policy(rule, needs, "use a framework's adapter" if needs.update else None)

    def _other_attributes(self) -> dict[str, Any]:
        stacked = {"_stacked": self._stacked} if self._stacked else {}
        return {**super()._other_attributes(), **stacked}

    def _rule_as_part(self) -> Rule:
        if self._stacked:
            raise ValueError(NO_STACKED_PART)
        return super()._rule_as_part()

    def _native_state(self) -> State:
        return self._state

    def _store(self, state: State) -> None:
        self._state = state


def _unstack(_: int, array: Tensor) -> list[Tensor]:
    return [array[row, ...] for row in range(len(array))]


def _restack(rows: Sequence[Tensor]) -> Tensor:
    return None if rows[0] is None else np.stack(rows)


def _to_float(name: str, number: Any) -> float:
    """Read a number, or any framework's tensor of one element."""
    if number is None:
        raise TypeError(
            f"{name} is None: some engines measure it only while their own clipping is on. Pass "
            "math.nan if None stands for an overflow"
        )
    # On each rank a DTensor may hold only a part of the sum.
    whole = number.full_tensor() if hasattr(number, "full_tensor") else number
    # Unlike NumPy's conversion, item() works on any device, in bfloat16 and under autograd.
    array = whole if hasattr(whole, "item") else np.asarray(whole)
    if math.prod(array.shape) != 1:
        raise ValueError(f"{name} must be one number, got shape {tuple(array.shape)}")
    value = array.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {number!r}")
    return float(value)


def _flatten(grads: Any, params: Any) -> tuple[list[Any], list[Tensor], list[Tensor] | None]:
    """Check the arguments of a call, and return the keys, the gradients and any weights."""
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


def _float_array(key: object, value: object) -> NDArray[Any]:
    array = np.asarray(value)
    # ml_dtypes' bfloat16 is a float that NumPy does not know as one.
    if array.dtype.kind not in "fc" and "float" not in array.dtype.name:
        raise TypeError(f"gradient {key!r} must be a float or complex array, got {array.dtype}")
    return array
