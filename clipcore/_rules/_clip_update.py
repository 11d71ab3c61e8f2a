"""Rules that bound the optimizer's update. docs/updates.md gives the reasons for the numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from clipcore import _settings
from clipcore._criteria._criterion import HostHistory, Memory
from clipcore._engine._bound import Allowance, BoundRule, Needs
from clipcore._engine._layout import Layout
from clipcore._engine._state import State
from clipcore._errors import StateError, warn
from clipcore._ops import Ops
from clipcore._rules._combining import chain
from clipcore._rules._norm import spike_guard
from clipcore._rules._rule import Patterns, Rule, common_settings, preset
from clipcore._types import Array, History, Namespace, Nonfinite, Tensor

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

Ratio: TypeAlias = float | Literal["auto"]


@preset
def clip_update(
    ratio: Ratio = "auto", *, exclude: Patterns = (), nonfinite: Nonfinite = "auto"
) -> Rule:
    """Hold each tensor's change in a step of the optimizer to a share of the tensor's norm.

    The change includes momentum and weight decay. One under the bound is applied bit for bit, and
    one that holds NaN or inf is not applied. Like `skip_above`, the rule needs the optimizer. In
    optax it can also be chained after one.

    Args:
        ratio: The largest change, as a share of the norm. `"auto"` is 0.02, and falls toward 0.01
            for a tensor while its changes keep coming far over that. A small tensor counts as if
            its elements had a size of 0.01; or of 0.1, if it is a vector or started at zero.
        exclude: Name patterns of tensors that the optimizer may move freely.
        nonfinite: As in `clip_norm`.

    >>> import torch, clipcore_torch
    >>> weight = torch.nn.Parameter(torch.tensor([10.0]))
    >>> optimizer = torch.optim.SGD([weight], lr=1000)
    >>> handle = clipcore_torch.clip_update(0.1).attach(optimizer)
    >>> weight.sum().backward(), optimizer.step(), round(weight.item(), 3)
    (None, None, 9.0)
    """
    if not (isinstance(ratio, str) and ratio == "auto"):
        expected = "'auto' or a finite number above 0"
        ratio = _settings.number("ratio", ratio, expected, lambda value: 0 < value < math.inf)
    return ClipUpdate(ratio, **common_settings(exclude, nonfinite))


@preset
def step_guard(
    ratio: Ratio = "auto",
    *,
    near_zero_steps: bool = False,
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Keep a run alive through bad batches and a learning rate that is too high.

    It cuts spikes in the gradients, and then bounds the optimizer's update.

    Args:
        ratio: As in `clip_update`.
        near_zero_steps: As in `spike_guard`.
        exclude: Name patterns of tensors that both parts leave alone.
        nonfinite: As in `clip_norm`.

    >>> import clipcore
    >>> clipcore.step_guard()
    chain(spike_guard(), clip_update())
    """
    patterns = _settings.patterns("exclude", exclude)
    spikes = spike_guard(near_zero_steps=near_zero_steps, exclude=patterns)
    return chain(spikes, clip_update(ratio, exclude=patterns), nonfinite=nonfinite)


@dataclass(frozen=True, repr=False)
class ClipUpdate(Rule):
    ratio: Ratio

    _name: ClassVar[str] = "clip_update"

    def _bind(self, layout: Layout) -> BoundRule:
        return _BoundClipUpdate(self, layout)


class Moves(Memory):
    """`was_zero` marks the tensors that have no scale of their own, and `far_over` is a moving
    average of how often a change was far over the ratio. optax's state has this class's name.
    """

    def init(self, xp: Namespace, groups: int) -> History:
        return {"was_zero": xp.zeros(groups, dtype=xp.int32), "far_over": xp.zeros(groups)}

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        history = super()._from_saved(saved, groups)
        if any(((array < 0) | (array > 1)).any() for array in history.values()):
            raise StateError("damaged state: 'was_zero' and 'far_over' must be from 0 to 1")
        return history


class _BoundClipUpdate(BoundRule):
    def __init__(self, rule: ClipUpdate, layout: Layout) -> None:
        needs = Needs(
            weights=rule._name,
            update=rule._name,
            elements="clip_update needs the optimizer's updates, which follow from no log",
        )
        super().__init__(rule._name, layout, rule.exclude, needs, memory=Moves())
        self._layout = layout
        self._has_warned = False
        self._tightens = isinstance(rule.ratio, str)
        self._ratio = _AUTO_RATIO if isinstance(rule.ratio, str) else rule.ratio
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

    def shares_far_over(self, state: State) -> list[tuple[Layout, Array]]:
        assert self.tensors is not None
        return [(state.tensors or self.tensors, state.history["far_over"])]

    def allow(self, ops: Ops, weight_norms: Array, state: State) -> Allowance:
        xp = ops.xp
        arrays = ops.arrays
        root_counts = arrays.constant(self._root_counts, arrays.dtype)
        was_zero = self.from_rows(ops, state.history["was_zero"]) > 0
        is_zero = was_zero | (weight_norms < _NEARLY_ZERO * root_counts)
        has_no_scale = is_zero | arrays.constant(self._is_vector, xp.bool)
        floors = xp.where(has_no_scale, _FLOOR_WITHOUT_A_SCALE * root_counts, _FLOOR * root_counts)
        sizes = xp.where(weight_norms > floors, weight_norms, floors)
        ceilings = self._ratio * sizes
        if self._tightens:
            far_over = self.from_rows(ops, state.history["far_over"])
            ceilings = ceilings * xp.exp(math.log(_TIGHTEST) * far_over)

        def learn(ratios: Array) -> History:
            rows = self.to_rows(ops, ratios)
            old = state.history
            is_far = xp.astype(rows > _FAR_OVER * self._ratio, rows.dtype)
            new = {
                "was_zero": xp.astype(self.to_rows(ops, is_zero), xp.int32),
                "far_over": old["far_over"] + _PACE * (is_far - old["far_over"]),
            }
            # A tensor that did not move may be frozen, and then its norm was not taken.
            return {key: xp.where(rows > 0, new[key], old[key]) for key in new}

        return Allowance(ceilings, sizes, learn)
