"""`clip_update` and `step_guard`, which bound how far the optimizer moves each tensor in a step.

A rule here only sets the ceilings and learns from the changes. `Update`, in the engine, measures
and cuts them. docs/criteria.md gives the reasons for the constants.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from clipcore import _settings
from clipcore._criteria._criterion import HostHistory, Memory
from clipcore._engine._layout import UNKNOWN, Layout
from clipcore._engine._resolved_rule import Allowance, Needs, ResolvedRule, RuleInput, RuleResult
from clipcore._engine._saved import unwrap_monitor_state
from clipcore._engine._state import State
from clipcore._errors import StateError, warn
from clipcore._ops import Ops
from clipcore._rules._combining import chain
from clipcore._rules._norm import spike_guard
from clipcore._rules._rule import Patterns, Rule, Schedule, make_rule, or_schedule, preset
from clipcore._types import Array, History, Namespace, Nonfinite, Tensor

Ratio: TypeAlias = float | Literal["auto"]

# These three are sizes of elements, as root mean squares.
_MIN_SIZE = 0.01
_MIN_SIZE_WITHOUT_SCALE = 0.1
_NEARLY_ZERO = 1e-4

_AUTO_RATIO = 0.02
_FAR_OVER = 3
"""Changes this many times the ratio show that the learning rate is too high."""
_FAR_OVER_WEIGHT = 0.02
"""The weight of one step in the moving average `far_over`."""
_MIN_AUTO_FACTOR = 0.5
"""The share of `_AUTO_RATIO` that is left to a tensor whose changes are always far over it."""
_ROUNDING_ERROR = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
"""Half the widest gap between neighbouring numbers, as a share of them."""

_SLACK_GROWTH = 1.2
_SLACK_CUT = _SLACK_GROWTH**-4
"""This outweighs the growth, so that on noise alone a ratio sinks to its least."""
_SLACK_DECAY = 0.98
"""Unused slack fades, so that it is gone by the time a run diverges."""
_MAX_SLACK = 1e4
_MAX_OVERSHOOT_SHARE = 0.25
"""If this share of the tensors overshot, the learning rate is too high, and none gains slack."""
_MIN_OVERSHOOT_COUNT = 3
"""In a small model, one or two noisy tensors must not hold back one that has far to go."""
_MIN_COSINE = 1e-4
"""Below this, the sign of a cosine may be that of a rounding error."""


@preset
def clip_update(
    ratio: Ratio | Schedule = "auto",
    *,
    adaptive: bool = False,
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Hold each tensor's change in a step of the optimizer to a share of the tensor's norm.

    The change includes momentum and weight decay. One under the bound is applied bit for bit, and
    one that holds NaN or inf is not applied. Like `skip_above`, the rule needs the optimizer. In
    optax it can also be chained after one, unless it is adaptive.

    Args:
        ratio: The largest change, as a share of the norm. `"auto"` is 0.02, and falls toward 0.01
            for a tensor while its changes keep coming far over that. A small tensor counts as if
            its elements had a size of 0.01; or of 0.1, if it is a vector or started at zero.
        adaptive: Loosen the bound for a tensor that has far to go. Its ratio then grows while its
            steps are bounded and the next gradient still points their way, and falls back after.
        exclude: Name patterns of tensors that the optimizer may move freely.
        nonfinite: See `clip_norm`.

    >>> import torch, clipcore_torch
    >>> weight = torch.nn.Parameter(torch.tensor([10.0]))
    >>> optimizer = torch.optim.SGD([weight], lr=1000)
    >>> handle = clipcore_torch.clip_update(0.1).attach(optimizer)
    >>> weight.sum().backward(), optimizer.step(), round(weight.item(), 3)
    (None, None, 9.0)
    """
    return make_rule(
        "clip_update",
        _resolve_clip_update,
        ratio=or_schedule(_check_ratio, "ratio", ratio),
        adaptive=_settings.flag("adaptive", adaptive),
        exclude=exclude,
        nonfinite=nonfinite,
    )


@preset
def step_guard(
    ratio: Ratio | Schedule = "auto",
    *,
    adaptive: bool = True,
    near_zero_steps: bool = False,
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Keep a run alive through bad batches and a learning rate that is too high.

    It clips spikes in the gradients, and then bounds the optimizer's update.

    Args:
        ratio: See `clip_update`.
        adaptive: See `clip_update`. A fixed bound stalls a healthy run that has far to go.
        near_zero_steps: See `spike_guard`.
        exclude: Name patterns of tensors that both parts leave alone.
        nonfinite: See `clip_norm`.

    >>> import clipcore
    >>> clipcore.step_guard()
    chain(spike_guard(), clip_update(adaptive=True))
    """
    patterns = _settings.patterns("exclude", exclude)
    spikes = spike_guard(near_zero_steps=near_zero_steps, exclude=patterns)
    bound = clip_update(ratio, adaptive=adaptive, exclude=patterns)
    return chain(spikes, bound, nonfinite=nonfinite)


def _check_ratio(name: str, ratio: object) -> Ratio:
    if isinstance(ratio, str) and ratio == "auto":
        return "auto"
    expected = "'auto' or a finite number above 0"
    return _settings.number(name, ratio, expected, lambda value: 0 < value < math.inf)


def _resolve_clip_update(layout: Layout, adaptive: bool, **settings: Any) -> ResolvedRule:
    return AdaptiveBound(layout, **settings) if adaptive else FixedBound(layout, **settings)


def max_share_far_over(steps: Any) -> Any:
    """Return how high `far_over`, which starts at 0, can have risen after so many steps."""
    return 1 - (1 - _FAR_OVER_WEIGHT) ** steps


class Moves(Memory):
    """A fixed bound's history, with a row for each tensor.

    - `was_zero` is 1 for a tensor that started at zero, and so has no scale of its own.
    - `far_over` is a moving average of how often the change was far over the ratio.
    """

    def init(self, xp: Namespace, groups: int) -> History:
        return {"was_zero": xp.zeros(groups, dtype=xp.int32), "far_over": xp.zeros(groups)}

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        history = super()._from_saved(saved, groups)
        if any(((history[key] < 0) | (history[key] > 1)).any() for key in ("was_zero", "far_over")):
            raise StateError("damaged state: 'was_zero' and 'far_over' must be from 0 to 1")
        return history


class YieldingMoves(Moves):
    """An adaptive bound's history. Saved optax states fix the name of this class.

    - `slack` multiplies the ratio.
    - `cut_to` is the length to which the last change was cut, or 0.
    - `norm_before` is the weights' norm before that change.
    - `outward_pull` is how far a unit step down the present gradient goes along the weights.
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
    """Gives every tensor the same ratio, which `"auto"` tightens for one that stays far over it."""

    _label: ClassVar[str] = "clip_update"
    _memory: ClassVar[Moves] = Moves()
    _format: ClassVar[int] = 2

    def __init__(self, layout: Layout, ratio: Ratio, exclude: tuple[str, ...]) -> None:
        reason = "clip_update needs the optimizer's updates, which follow from no log"
        needs = Needs(weights=self._label, update=self._label, elements=reason)
        super().__init__(
            "clip_update", layout, exclude, needs, memory=self._memory, saved_format=self._format
        )
        self._layout = layout
        self._has_warned = False
        self._is_auto = isinstance(ratio, str)
        self._ratio = _AUTO_RATIO if isinstance(ratio, str) else ratio
        self._root_sizes = layout.root_sizes()
        self._is_vector = tuple(sum(n > 1 for n in shape or ()) <= 1 for shape in layout.shapes)

    def check_weights(self, weights: Sequence[Tensor]) -> None:
        is_known = isinstance(self._ratio, float)  # A schedule's value is traced.
        if not is_known or self._ratio >= _ROUNDING_ERROR["bfloat16"] or self._has_warned:
            return
        for position in self.positions:
            dtype = str(getattr(weights[position], "dtype", ""))
            name = next((name for name in _ROUNDING_ERROR if name in dtype), None)
            if name is not None and self._ratio < _ROUNDING_ERROR[name]:
                self._has_warned = True
                warn(
                    f"{self._layout.describe(position)} is in {name}, where a change under "
                    f"{_ROUNDING_ERROR[name]:.2%} of a weight rounds away. With a ratio of "
                    f"{self._ratio:g} most weights never move: keep them in float32, or raise it"
                )
                return

    def is_idle(self, state: State, *, are_all_unchecked: bool) -> bool:
        return True

    def shares_far_over(self, state: State) -> list[tuple[Layout, Array]]:
        assert self.tensors is not None
        return [(state.tensors or self.tensors, state.history["far_over"])]

    def load(self, data: object) -> State:
        """Load either bound's state, so that a run can switch between them when it resumes."""
        saved = unwrap_monitor_state(data)
        other = AdaptiveBound if type(self) is FixedBound else FixedBound
        kind = (saved.get("rule"), saved.get("format")) if isinstance(saved, Mapping) else None
        if kind != (self.name, other._format):
            return super().load(saved)
        state = other(UNKNOWN, self._ratio, ()).load(saved)
        start = self._initial_history(state.history["far_over"].shape[0])
        return state._replace(history={key: state.history.get(key, start[key]) for key in start})

    def allow(self, ops: Ops, weight_norms: Array, state: State) -> Allowance:
        return self._allow_up_to(self._ratio, ops, weight_norms, state)

    def _allow_up_to(
        self, ratio: Array | float, ops: Ops, weight_norms: Array, state: State
    ) -> Allowance:
        xp, arrays, old = ops.xp, ops.arrays, state.history
        root_sizes = arrays.constant(self._root_sizes, arrays.dtype)
        was_zero = self.from_rows(ops, old["was_zero"]) > 0
        is_zero = was_zero | (weight_norms < _NEARLY_ZERO * root_sizes)
        lacks_scale = is_zero | arrays.constant(self._is_vector, xp.bool)
        floors = xp.where(lacks_scale, _MIN_SIZE_WITHOUT_SCALE * root_sizes, _MIN_SIZE * root_sizes)
        sizes = xp.where(weight_norms > floors, weight_norms, floors)
        ceilings = ratio * sizes
        if self._is_auto:
            far_over = self.from_rows(ops, old["far_over"])
            ceilings = ceilings * xp.exp(math.log(_MIN_AUTO_FACTOR) * far_over)

        def learn(update_ratios: Array) -> History:
            rows = self.to_rows(ops, update_ratios)
            is_far = xp.astype(self.to_rows(ops, update_ratios > _FAR_OVER * ratio), rows.dtype)
            new = {
                "was_zero": xp.astype(self.to_rows(ops, is_zero), xp.int32),
                "far_over": old["far_over"] + _FAR_OVER_WEIGHT * (is_far - old["far_over"]),
            }
            # A tensor that did not move may be frozen, and then its norm was not taken.
            return {key: xp.where(rows > 0, new[key], old[key]) for key in new}

        return Allowance(ceilings, sizes, learn)


class AdaptiveBound(FixedBound):
    """Raises a tensor's ratio while its changes are cut and the next gradient points their way.

    The change and the gradient are compared along one line, that of the weights themselves. A
    tensor with far to go has to grow along that line, and it takes no copy of the change.
    """

    _label = "clip_update(adaptive=True)"
    _memory = YieldingMoves()
    _format = 3

    def __init__(self, layout: Layout, ratio: Ratio, exclude: tuple[str, ...]) -> None:
        super().__init__(layout, ratio, exclude)
        self.is_only_for_updates = False
        self.is_adaptive = True

    def recently_bounded(self, ops: Ops, state: State) -> list[Array]:
        history = state.history
        flags = (history["slack"] > _SLACK_GROWTH) | (history["far_over"] > _FAR_OVER_WEIGHT / 2)
        return [self.from_rows(ops, flags)]

    def is_idle(self, state: State, *, are_all_unchecked: bool) -> bool:
        history: Any = state.history
        return are_all_unchecked or not (history["cut_to"].any() or history["outward_pull"].any())

    def apply(self, inputs: RuleInput, state: State) -> RuleResult:
        """Measure `outward_pull` for the tensors whose last change was cut."""
        if inputs.gradients.are_all_unchecked:
            return RuleResult(inputs.total)
        ops, xp = inputs.ops, inputs.ops.xp
        was_cut = self.from_rows(ops, state.history["cut_to"]) > 0
        pulls = xp.zeros_like(inputs.norms)
        if ops.may_be_any(was_cut):
            is_wanted = was_cut & (inputs.norms > 0)
            products = inputs.gradients.products_with_weights(self.mask, is_wanted)
            pulls = -products / xp.where(is_wanted, inputs.norms, 1.0)
            pulls = xp.where(is_wanted & xp.isfinite(pulls), pulls, 0.0)
        history = {**state.history, "outward_pull": self.to_rows(ops, pulls)}
        return RuleResult(inputs.total, history=history)

    def allow(self, ops: Ops, weight_norms: Array, state: State) -> Allowance:
        xp, old = ops.xp, state.history
        norms = self.to_rows(ops, weight_norms)
        slack = _next_slack(xp, old, norms)
        ratios = self._ratio * self.from_rows(ops, slack)
        ceilings, sizes, learn_fixed = self._allow_up_to(ratios, ops, weight_norms, state)

        def learn(update_ratios: Array) -> History:
            cut_to = xp.where(update_ratios * sizes > ceilings, ceilings, 0.0)
            new = {"slack": slack, "cut_to": self.to_rows(ops, cut_to), "norm_before": norms}
            has_moved = self.to_rows(ops, update_ratios) > 0
            learned = {key: xp.where(has_moved, new[key], old[key]) for key in new}
            return {**old, **learn_fixed(update_ratios), **learned}

        return Allowance(ceilings, sizes, learn)


def _next_slack(xp: Namespace, history: History, norms: Array) -> Array:
    """Return each tensor's slack for this step, given the weights' present norms."""
    cut_to, before = history["cut_to"], history["norm_before"]
    slack, pull = history["slack"], history["outward_pull"]
    # By the law of cosines, this is twice the product of the last change and the new weights.
    outward_change = (norms - before) * (norms + before) + cut_to * cut_to
    agrees = ((outward_change > 0) == (pull > 0)) & (xp.abs(pull) > _MIN_COSINE * norms)
    overshot = xp.astype((cut_to > 0) & ~agrees, slack.dtype)
    may_grow = xp.sum(overshot) < max(_MAX_OVERSHOOT_SHARE * slack.shape[0], _MIN_OVERSHOOT_COUNT)
    if_cut = xp.where(agrees, xp.where(may_grow, slack * _SLACK_GROWTH, slack), slack * _SLACK_CUT)
    return xp.clip(xp.where(cut_to > 0, if_cut, slack * _SLACK_DECAY), 1.0, _MAX_SLACK)
