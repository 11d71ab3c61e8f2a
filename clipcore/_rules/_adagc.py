"""AdaGC: each tensor is held to a multiple of its own clipped norms' moving average."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from clipcore import _settings
from clipcore._criteria._criterion import HostHistory, Memory, refuse_negative
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Applied, Measured, Needs, ResolvedRule
from clipcore._engine._state import State
from clipcore._numerics import count_up, filled_like, shrink_factors
from clipcore._rules._rule import Patterns, Rule, common_settings, preset
from clipcore._types import History, Namespace, Nonfinite


@preset
def adagc(
    alpha: float = 0.99,
    r_thresh: float = 1.04,
    *,
    warmup_steps: int = 100,
    warmup_clip: float = 1.0,
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Clip each tensor to `r_thresh` times the moving average of its own clipped norms.

    From Wang et al. 2025, "AdaGC: Enhancing LLM Pretraining Stability via Adaptive Gradient
    Clipping", https://arxiv.org/abs/2502.11034. The defaults are those of the authors' code.

    Args:
        alpha: Decay of the averages (the paper's beta).
        r_thresh: The largest ratio of a tensor's norm to its average (lambda_rel).
        warmup_steps: For this many steps the global norm is clipped instead, and each average
            starts as the smallest clipped norm that its tensor had in them.
        warmup_clip: The limit on the global norm during the warm-up (lambda_abs).
        exclude: As in `clip_norm`.
        nonfinite: As in `clip_norm`.

    >>> import clipcore
    >>> clipper = clipcore.Clipper(clipcore.adagc(r_thresh=2, warmup_steps=2))
    >>> [clipper([[norm]])[0].item() for norm in (4.0, 0.25, 100.0)]
    [1.0, 0.25, 0.5]
    """
    return AdaGC(
        _settings.decay("alpha", alpha),
        _settings.positive("r_thresh", r_thresh),
        warmup_steps=_settings.count("warmup_steps", warmup_steps, 0),
        warmup_clip=_settings.limit("warmup_clip", warmup_clip),
        **common_settings(exclude, nonfinite),
    )


@dataclass(frozen=True, repr=False)
class AdaGC(Rule):
    alpha: float
    r_thresh: float
    _: KW_ONLY
    warmup_steps: int
    warmup_clip: float

    _name: ClassVar[str] = "adagc"

    def _resolve(self, layout: Layout) -> ResolvedRule:
        return _ResolvedAdaGC(self, layout)


class Averages(Memory):
    """`seen` counts the rule's observations, and `mean` is 0 until its tensor has a gradient.

    optax's state has this class's name.
    """

    def init(self, xp: Namespace, groups: int) -> History:
        return {"seen": xp.zeros(groups, dtype=xp.int32), "mean": xp.zeros(groups)}

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        return refuse_negative(super()._from_saved(saved, groups))


class _ResolvedAdaGC(ResolvedRule):
    def __init__(self, rule: AdaGC, layout: Layout) -> None:
        needs = Needs(tensor_norms="adagc needs the norm of each tensor")
        super().__init__(rule._name, layout, rule.exclude, needs, memory=Averages())
        self.rule = rule

    def apply(self, seen: Measured, state: State) -> Applied:
        ops = seen.ops
        rule = self.rule
        xp = ops.xp
        norms = self.to_rows(ops, seen.norms)
        mean = state.history["mean"]
        count = xp.max(state.history["seen"], keepdims=True)
        is_warming_up = count < rule.warmup_steps

        cap = filled_like(xp, seen.total, rule.warmup_clip)
        over_cap = seen.total > cap
        over_mean = (mean > 0) & (norms > rule.r_thresh * mean)
        factors = xp.where(
            is_warming_up,
            shrink_factors(xp, seen.total, cap, over_cap),
            shrink_factors(xp, norms, rule.r_thresh * mean, over_mean),
        )
        changed = self.from_rows(ops, factors < 1) & (seen.norms > 0)
        if ops.may_be_any(changed):
            seen.gradients.scale(self.chosen, self.from_rows(ops, factors))

        clipped = norms * factors
        smallest = xp.minimum(xp.where(mean > 0, mean, math.inf), clipped)
        moved = mean + (1 - rule.alpha) * (clipped - mean)
        learned = xp.where(is_warming_up | (mean == 0), smallest, moved)
        history = {
            "seen": xp.where(seen.total > 0, count_up(xp, count), state.history["seen"]),
            # Learning a norm of 0, which LoRA starts with, would hold the tensor at 0 for good.
            "mean": xp.where(clipped > 0, learned, mean),
        }
        return Applied(ops.total(clipped, 2.0), changed, history)
