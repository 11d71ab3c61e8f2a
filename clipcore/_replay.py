"""`replay`, which runs a rule over logged norms through the same `clip_step` as training.

For speed, a block of global norms passes through `clip_step` as one step, whose vectors have an
entry for each logged step. `_LogArrays` and `_LogKernels` make that work. Only a criterion then has
to take the steps in turn.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clipcore._criteria._criterion import Criterion, step_criterion
from clipcore._engine._diagnostics import STEPS_PER_CHECK, NormWarnings
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Needs, ResolvedRule
from clipcore._engine._state import State, cast_state
from clipcore._engine._step import NONFINITE_MESSAGE, clip_step
from clipcore._numerics import NUMPY
from clipcore._ops import Ops
from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels, Storage
from clipcore._ops._numpy import NUMPY_ARRAYS, NUMPY_OPS, SCALARS
from clipcore._ops._ranks import Ranks
from clipcore._rules._monitor import strip_monitor
from clipcore._rules._rule import Rule, check_rule, choose_policy, refuse_schedules, resolve_rule
from clipcore._types import Array, History, Tensor

Progress: TypeAlias = Callable[[float], None]
"""A function that is called with the share of the work that is done."""
_Floats: TypeAlias = NDArray[np.float64]

BLOCK = 1 << 17
"""How many norms pass through `clip_step` at once, which takes many times their memory."""
_MIN_SEGMENT = 100
_CELLS_IN_CACHE = 100_000


@dataclass(frozen=True, eq=False)
class Replay:
    """What a rule did at each step. Every array has one entry for each step."""

    limit: NDArray[np.float64]
    """The limit under the caps, or inf while there is none."""
    clipped_norm: NDArray[np.float64]
    """The norm that reached the optimizer, which is 0 on a skipped step."""
    clipped: NDArray[np.bool_]
    skipped: NDArray[np.bool_]
    """True on spikes under a rule that skips them, and on non-finite steps that it skips."""
    _rule: Rule = field(repr=False)
    _state: State = field(repr=False)

    def state_dict(self) -> dict[str, Any]:
        """Return the state after the last norm, as plain JSON data that every adapter can load."""
        return resolve_rule(self._rule).dump(self._state)


def replay(rule: Rule, norms: ArrayLike | Mapping[str, ArrayLike]) -> Replay:
    """Run `rule` over a run's gradient norms, taken before any clipping.

    The result has the arrays `limit`, `clipped_norm`, `clipped` and `skipped`, with an entry for
    each step, and a `state_dict()` that every adapter loads. A replay cannot show how clipping
    would have changed the later norms.

    Args:
        rule: One that needs only these norms. Any other raises `ValueError` with the reason.
        norms: The global norm of each step, in order. For `partition`, `exclude` and rules that
            work tensor by tensor, a dict of such sequences, by the name of each tensor or part.
            NaN or inf makes a step non-finite, which is skipped unless `nonfinite` says otherwise.

    >>> import clipcore
    >>> result = clipcore.replay(clipcore.autoclip(50), [1.0, 3.0, 100.0])
    >>> result.clipped_norm.tolist(), result.clipped.tolist()
    ([1.0, 2.0, 3.0], [False, True, True])
    """
    if isinstance(norms, Mapping):
        return _replay_by_name(strip_monitor(check_rule(rule)), norms)
    return replay_with_progress(rule, norms, lambda share: None)


def replay_with_progress(rule: Rule, norms: ArrayLike, progress: Progress) -> Replay:
    """Replay global norms, and report the progress along the way."""
    check_replayable(rule)
    rule = strip_monitor(rule)
    values = _check_norms("norms", norms)
    resolved = resolve_rule(rule)

    def make_block(start: int) -> tuple[Ops, list[_Floats]]:
        block = values[start : start + BLOCK]
        arrays = _LogArrays(lambda share: progress((start + share * len(block)) / len(values)))
        return Ops(arrays, _LogKernels(arrays, Storage(NUMPY, np.float64)), Ranks()), [block]

    result = _run_blocks(rule, resolved, values[:, None], BLOCK, make_block)
    if advice := resolved.needs.near_zero_advice:
        _check_near_zero(values[np.isfinite(values) & (values > 0)], advice)
    return result


def check_replayable(rule: Rule) -> None:
    """Raise `ValueError` unless the rule can be replayed from global norms."""
    needs = resolve_rule(check_rule(rule)).needs
    refuse_schedules(rule)
    hint = "" if needs.elements else "; clipcore.replay also takes a dict of norms by name"
    check_norms_suffice(rule, needs, "replay", hint=hint)


def check_norms_suffice(
    rule: Rule,
    needs: Needs,
    verb: str,
    *,
    by_name: bool = False,
    has_loss: bool = False,
    hint: str = "",
) -> None:
    """Refuse a rule that needs more than the global norm, or than each tensor's if `by_name`."""
    if needs.loss and not has_loss:
        raise ValueError(
            f"cannot {verb} {rule!r} from norms alone: it needs the loss, which "
            "clipcore.Clipper(rule).decide(norm, loss) takes step by step"
        )
    if reason := needs.elements or ("" if by_name else needs.tensor_norms):
        source = "norms" if by_name else "the global norm"
        raise ValueError(f"cannot {verb} {rule!r} from {source} alone: {reason}{hint}")


def _replay_by_name(rule: Rule, norms: Mapping[str, ArrayLike]) -> Replay:
    """Replay step by step, with each logged norm in place of a gradient of one element."""
    refuse_schedules(rule)
    check_norms_suffice(rule, resolve_rule(rule).needs, "replay", by_name=True)
    columns = {str(name): _check_norms(f"norms[{name!r}]", norms[name]) for name in norms}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"norms must have sequences of one length, got the lengths {lengths}")
    steps = np.stack(list(columns.values()), axis=1)
    resolved = resolve_rule(rule, Layout((None,) * len(columns), tuple(columns)))
    return _run_blocks(rule, resolved, steps, 1, lambda i: (NUMPY_OPS, list(steps[i, :, None])))


def _run_blocks(
    rule: Rule,
    resolved: ResolvedRule,
    steps: _Floats,
    block_size: int,
    make_block: Callable[[int], tuple[Ops, list[_Floats]]],
) -> Replay:
    """Call `clip_step` once for every `block_size` rows of `steps`.

    `make_block` takes a block's first row, and returns the interfaces and the gradients for it.
    """
    policy = choose_policy(rule, resolved.needs, None)
    if policy.raises and not (is_finite := np.isfinite(steps).all(axis=1)).all():
        raise FloatingPointError(
            f"{NONFINITE_MESSAGE} at position {np.argmin(is_finite)}, and the rule has "
            "nonfinite='raise'"
        )
    limit, clipped_norm = np.empty(len(steps)), np.empty(len(steps))
    clipped, skipped = np.empty(len(steps), bool), np.empty(len(steps), bool)
    state = resolved.init()
    with np.errstate(all="ignore"):
        for start in range(0, len(steps), block_size):
            ops, grads = make_block(start)
            outcome: Any = clip_step(ops, resolved, policy, state, grads, None)
            state = outcome.state
            rows = slice(start, start + block_size)
            limit[rows] = math.inf if outcome.limit is None else outcome.limit
            clipped_norm[rows] = outcome.clipped_norm
            clipped[rows], skipped[rows] = outcome.clipped, outcome.skip
    return Replay(limit, clipped_norm, clipped, skipped, rule, cast_state(state))


def _check_near_zero(norms: _Floats, advice: str) -> None:
    """Warn as training would if many of these positive norms are near zero."""
    warnings = NormWarnings()
    stride = max(STEPS_PER_CHECK, len(norms) // 100)  # A hundred windows of the log are enough.
    for start in range(0, len(norms) - STEPS_PER_CHECK + 1, stride):
        warnings.check_near_zero(norms[start : start + STEPS_PER_CHECK], advice)


def _check_norms(name: str, norms: ArrayLike) -> _Floats:
    try:
        array = np.asarray(norms)
    except ValueError as error:
        raise ValueError(f"{name} must be a flat sequence of numbers: {error}") from None
    # ml_dtypes' bfloat16 is a float that NumPy does not know as one.
    if array.dtype.kind not in "fiu" and "float" not in array.dtype.name:
        got = f"{type(norms).__name__} with dtype {array.dtype}"
        raise TypeError(f"{name} must be a list or array of real numbers, got {got}")
    if array.ndim != 1:
        raise ValueError(f"{name} must have one entry for each step, got shape {array.shape}")
    values = array.astype(np.float64, copy=False)
    if (negative := np.flatnonzero(np.isfinite(values) & (values < 0))).size:
        first = negative[0]
        raise ValueError(f"a norm cannot be negative, got {values[first]} at position {first}")
    return np.abs(values)  # In training too, -inf gives a norm of inf.


class _LogKernels(Kernels):
    """Kernels for a block of the log, which is the only gradient. Each entry is its own p-norm."""

    def norms(self, grads: Sequence[Tensor], p: float) -> Array:
        return self.storage.stored(grads[0])

    def scale(self, grads: Sequence[Tensor], factors: Array) -> list[Tensor]:
        return [grads[0] * factors]

    def zero(self, grads: Sequence[Tensor], flag: Array) -> list[Tensor]:
        return [NUMPY.where(flag, 0.0, grads[0])]


class _LogArrays(Arrays):
    """Statistics for a block of the log. Vectors run along the steps, so nothing is reduced."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(NUMPY, np.float64)
        self._progress = progress

    def may_be_any(self, flags: Array) -> bool:
        return NUMPY_ARRAYS.may_be_any(flags)

    def any(self, flags: Array) -> Array:
        return flags

    def total(self, norms: Array, p: float) -> Array:
        return norms

    def observe(
        self, criterion: Criterion, history: History, x: Array, last_limit: Array | float
    ) -> tuple[Array, Array, History]:
        is_observed = np.asarray(x > 0)
        norms = np.asarray(x)[is_observed]
        window = criterion._raw_window()
        if window is not None and len(norms) >= 2 * _MIN_SEGMENT:
            limit, target, history = self._run_segments(criterion, window, history, norms)
        elif criterion._runs_on_scalars():
            scalars = {key: array[0] for key, array in history.items()}
            limit, target, scalars = self._run_in_turn(criterion, scalars, norms)
            history = {key: value[None] for key, value in scalars.items()}
        else:
            limit, target, history = self._run_in_turn(criterion, history, norms[:, None])
        # A step without an observation repeats the last limit.
        latest = np.cumsum(is_observed)
        first = np.asarray(last_limit)
        return np.append(first, limit)[latest], np.append(first, target)[latest], history

    def _run_segments(
        self, criterion: Criterion, window: int, history: History, norms: _Floats
    ) -> tuple[_Floats, _Floats, History]:
        """Run segments of the log side by side, as groups, so that they share each call's cost.

        That is possible because a window of raw norms is known without running up to it.
        """
        count = max(1, min(len(norms) // _MIN_SEGMENT, _CELLS_IN_CACHE // window))
        length = math.ceil(len(norms) / count)
        starts = range(0, len(norms), length)
        before = criterion._to_saved({key: np.asarray(array) for key, array in history.items()})
        (observations,), (earlier,) = before["seen"], before["norms"]
        known = np.append(earlier, norms)
        saved = {
            "seen": [observations + start for start in starts],
            "norms": [known[: len(earlier) + start][-window:].tolist() for start in starts],
        }
        history = dict(criterion._from_saved(saved, len(starts)))
        # Zeros fill the last segment, and count as no observations.
        padded = np.pad(norms, (0, len(starts) * length - len(norms)))
        rows = np.ascontiguousarray(padded.reshape(-1, length).T)
        limit, target, history = self._run_in_turn(criterion, history, rows)
        last = {key: array[-1:] for key, array in history.items()}
        return limit.T.ravel()[: len(norms)], target.T.ravel()[: len(norms)], last

    def _run_in_turn(
        self, criterion: Criterion, history: History, rows: _Floats
    ) -> tuple[_Floats, _Floats, History]:
        """Step the criterion on each row, which is a scalar or has a norm for each group."""
        step: Callable[..., Any] = partial(NUMPY_ARRAYS.observe, criterion, last_limit=math.inf)
        if rows.ndim == 1:
            step = partial(step_criterion, criterion, SCALARS)
        limit, target = np.empty(rows.shape), np.empty(rows.shape)
        for i, row in enumerate(rows):
            if i % 256 == 0:
                self._progress(i / len(rows))
            limit[i], target[i], history = step(history, row)
        return limit, target, history
