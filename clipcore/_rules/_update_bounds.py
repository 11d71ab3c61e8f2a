"""The two bounds behind `clip_update`. docs/criteria.md gives the reasons for the numbers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from clipcore._criteria._criterion import HostHistory, Memory
from clipcore._engine._layout import UNKNOWN, Layout
from clipcore._engine._resolved_rule import Allowance, Applied, Measured, Needs, ResolvedRule
from clipcore._engine._saved import without_monitor
from clipcore._engine._state import State
from clipcore._errors import StateError, warn
from clipcore._ops import Ops
from clipcore._types import Array, History, Namespace, Tensor

# These are sizes of elements, as root mean squares.
_FLOOR = 0.01
_FLOOR_WITHOUT_A_SCALE = 0.1
_NEARLY_ZERO = 1e-4

_AUTO_RATIO = 0.02
_FAR_OVER = 3
"""Changes this many times the ratio say that the learning rate is too high."""
_TIGHTEST = 0.5
_PACE = 0.02
_ROUNDED_AWAY = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
"""Half the widest gap between neighbouring numbers, as a share of them."""

_GROWTH = 1.2
_SHRINKAGE = _GROWTH**-4
"""Faster than the growth, so that on noise alone a ratio sinks to its least."""
_FADING = 0.98
"""Slack that goes unused must not be there when trouble comes."""
_MOST_SLACK = 1e4
_MOST_OVERSHOOTING = 0.25
"""If this share of the tensors has overshot, the rate is too high, and none gains any slack."""
_FEWEST_OVERSHOOTING = 3
"""In a small model, one or two noisy tensors must not hold back one that has far to go."""
_LEAST_COSINE = 1e-4
"""Below it, the sign of a cosine may be that of a rounding error."""

Ratio: TypeAlias = float | Literal["auto"]


def filled_share(steps: Any) -> Any:
    """How far `far_over`, which begins at 0, can have come after so many steps."""
    return 1 - (1 - _PACE) ** steps


class Moves(Memory):
    """`was_zero` marks the tensors that have no scale of their own, and `far_over` is a moving
    average of how often a change was far over the ratio. optax's state has this class's name.
    """

    def init(self, xp: Namespace, groups: int) -> History:
        return {"was_zero": xp.zeros(groups, dtype=xp.int32), "far_over": xp.zeros(groups)}

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        history = super()._from_saved(saved, groups)
        if any(((history[key] < 0) | (history[key] > 1)).any() for key in ("was_zero", "far_over")):
            raise StateError("damaged state: 'was_zero' and 'far_over' must be from 0 to 1")
        return history


class YieldingMoves(Moves):
    """`slack` multiplies the ratio. `cut_to` is the length to which the last step was cut, or 0,
    and `norm_before` the weights' norm before that step. `outward_pull` is how far a unit step
    down the present gradient goes along the weights. optax's state has this class's name too.
    """

    def init(self, xp: Namespace, groups: int) -> History:
        zeros = {key: xp.zeros(groups) for key in ("cut_to", "norm_before", "outward_pull")}
        return {**super().init(xp, groups), "slack": xp.ones(groups), **zeros}

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        history = super()._from_saved(saved, groups)
        if (history["slack"] < 1).any():
            raise StateError("damaged state: 'slack' must be at least 1")
        return history


class FixedBound(ResolvedRule):
    """Every tensor has the same ratio, which `"auto"` tightens for one that keeps far over it."""

    _label: ClassVar[str] = "clip_update"
    _moves: ClassVar[type[Moves]] = Moves
    memory: Moves

    def __init__(self, ratio: Ratio, exclude: tuple[str, ...], layout: Layout) -> None:
        needs = Needs(
            weights=self._label,
            update=self._label,
            elements="clip_update needs the optimizer's updates, which follow from no log",
        )
        super().__init__("clip_update", layout, exclude, needs, memory=self._moves())
        self._layout = layout
        self._has_warned = False
        self._tightens = isinstance(ratio, str)
        self._ratio = _AUTO_RATIO if isinstance(ratio, str) else ratio
        self._root_counts = tuple(math.sqrt(max(count, 1)) for count in layout.counts())
        self._is_vector = tuple(sum(n > 1 for n in shape or ()) <= 1 for shape in layout.shapes)

    def check_weights(self, weights: Sequence[Tensor]) -> None:
        is_known = isinstance(self._ratio, float)  # A schedule's is traced.
        if not is_known or self._ratio >= _ROUNDED_AWAY["bfloat16"] or self._has_warned:
            return
        for position in self.positions:
            dtype = str(getattr(weights[position], "dtype", ""))
            name = next((name for name in _ROUNDED_AWAY if name in dtype), None)
            if name is not None and self._ratio < _ROUNDED_AWAY[name]:
                self._has_warned = True
                warn(
                    f"{self._layout.describe(position)} is in {name}, where a change under "
                    f"{_ROUNDED_AWAY[name]:.2%} of a weight rounds away. With a ratio of "
                    f"{self._ratio:g} most weights never move: keep them in float32, or raise it"
                )
                return

    def is_idle(self, state: State, *, are_all_unchecked: bool) -> bool:
        return True

    def shares_far_over(self, state: State) -> list[tuple[Layout, Array]]:
        assert self.tensors is not None
        return [(state.tensors or self.tensors, state.history["far_over"])]

    def load(self, given: object) -> State:
        """Either bound takes the other's state, so that a run can change over as it resumes."""
        saved = without_monitor(given)
        other = YieldingBound if type(self) is FixedBound else FixedBound
        if not (isinstance(saved, Mapping) and saved.get("rule") == self.name):
            return super().load(saved)
        if saved.get("format") != other.saved_format:
            return super().load(saved)
        state = other(self._ratio, (), UNKNOWN).load(saved)
        start = self.memory._start(state.history["far_over"].shape[0])
        return state._replace(history={key: state.history.get(key, start[key]) for key in start})

    def allow(self, ops: Ops, weight_norms: Array, state: State) -> Allowance:
        return self._allow_up_to(self._ratio, ops, weight_norms, state)

    def _allow_up_to(
        self, ratio: Array | float, ops: Ops, weight_norms: Array, state: State
    ) -> Allowance:
        xp = ops.xp
        arrays = ops.arrays
        root_counts = arrays.constant(self._root_counts, arrays.dtype)
        was_zero = self.from_rows(ops, state.history["was_zero"]) > 0
        is_zero = was_zero | (weight_norms < _NEARLY_ZERO * root_counts)
        has_no_scale = is_zero | arrays.constant(self._is_vector, xp.bool)
        floors = xp.where(has_no_scale, _FLOOR_WITHOUT_A_SCALE * root_counts, _FLOOR * root_counts)
        sizes = xp.where(weight_norms > floors, weight_norms, floors)
        ceilings = ratio * sizes
        if self._tightens:
            far_over = self.from_rows(ops, state.history["far_over"])
            ceilings = ceilings * xp.exp(math.log(_TIGHTEST) * far_over)

        def learn(ratios: Array) -> History:
            rows = self.to_rows(ops, ratios)
            old = state.history
            is_far = xp.astype(self.to_rows(ops, ratios > _FAR_OVER * ratio), rows.dtype)
            new = {
                "was_zero": xp.astype(self.to_rows(ops, is_zero), xp.int32),
                "far_over": old["far_over"] + _PACE * (is_far - old["far_over"]),
            }
            # A tensor that did not move may be frozen, and then its norm was not taken.
            return {key: xp.where(rows > 0, new[key], old[key]) for key in new}

        return Allowance(ceilings, sizes, learn)


class YieldingBound(FixedBound):
    """A tensor's ratio grows while its steps are cut and the next gradient still points their way.

    The step and the gradient are compared along one line, that of the weights themselves. It is
    the line on which a tensor with far to go has to grow, and it takes no copy of the step.
    """

    saved_format = 3
    _label = "clip_update(adaptive=True)"
    _moves = YieldingMoves

    def __init__(self, ratio: Ratio, exclude: tuple[str, ...], layout: Layout) -> None:
        super().__init__(ratio, exclude, layout)
        self.is_only_for_updates = False
        self.gives_way = True

    def unsettled(self, ops: Ops, state: State) -> list[Array]:
        history = state.history
        flags = (history["slack"] > _GROWTH) | (history["far_over"] > _PACE / 2)
        return [self.from_rows(ops, flags)]

    def is_idle(self, state: State, *, are_all_unchecked: bool) -> bool:
        history: Any = state.history
        return are_all_unchecked or not (history["cut_to"].any() or history["outward_pull"].any())

    def apply(self, seen: Measured, state: State) -> Applied:
        if seen.gradients.are_all_unchecked:
            return Applied(seen.total)
        ops = seen.ops
        xp = ops.xp
        was_cut = self.from_rows(ops, state.history["cut_to"]) > 0
        pulls = xp.zeros_like(seen.norms)
        if ops.may_be_any(was_cut):
            is_known = was_cut & (seen.norms > 0)
            products = seen.gradients.products_with_weights(self.chosen, is_known)
            pulls = -products / xp.where(is_known, seen.norms, 1.0)
            pulls = xp.where(is_known & xp.isfinite(pulls), pulls, 0.0)
        history = {**state.history, "outward_pull": self.to_rows(ops, pulls)}
        return Applied(seen.total, history=history)

    def allow(self, ops: Ops, weight_norms: Array, state: State) -> Allowance:
        xp = ops.xp
        old = state.history
        norms = self.to_rows(ops, weight_norms)
        slack = _next_slack(xp, old, norms)
        ratios = self._ratio * self.from_rows(ops, slack)
        fixed = self._allow_up_to(ratios, ops, weight_norms, state)

        def learn(found: Array) -> History:
            cut_to = xp.where(found * fixed.sizes > fixed.ceilings, fixed.ceilings, 0.0)
            new = {"slack": slack, "cut_to": self.to_rows(ops, cut_to), "norm_before": norms}
            has_moved = self.to_rows(ops, found) > 0
            kept = {key: xp.where(has_moved, new[key], old[key]) for key in new}
            return {**old, **fixed.learn(found), **kept}

        return Allowance(fixed.ceilings, fixed.sizes, learn)


def _next_slack(xp: Namespace, history: History, norms: Array) -> Array:
    cut_to = history["cut_to"]
    before = history["norm_before"]
    pull = history["outward_pull"]
    # By the law of cosines, twice the product of the last step and the weights that it led to.
    outward_step = (norms - before) * (norms + before) + cut_to * cut_to
    agrees = ((outward_step > 0) == (pull > 0)) & (xp.abs(pull) > _LEAST_COSINE * norms)
    slack = history["slack"]
    overshot = xp.astype((cut_to > 0) & ~agrees, slack.dtype)
    is_calm = xp.sum(overshot) < max(_MOST_OVERSHOOTING * overshot.shape[0], _FEWEST_OVERSHOOTING)
    if_cut = xp.where(agrees, xp.where(is_calm, slack * _GROWTH, slack), slack * _SHRINKAGE)
    return xp.clip(xp.where(cut_to > 0, if_cut, slack * _FADING), 1.0, _MOST_SLACK)
