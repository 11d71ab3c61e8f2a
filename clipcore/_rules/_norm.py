"""`clip_norm` and its presets: a norm over a limit is scaled down."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

from clipcore import _settings
from clipcore._criteria._criterion import Criterion
from clipcore._criteria._log_norms import LogZStat, UpperLogZStat
from clipcore._criteria._moving import EMA, LearnFrom, Response, ZStat
from clipcore._criteria._windowed import Percentile
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Applied, Measured, Needs, ResolvedRule
from clipcore._engine._state import State
from clipcore._numerics import filled_like, is_same
from clipcore._ops._numpy import FLOATS, step_of_one_group
from clipcore._rules._rule import NormType, Patterns, Rule, common_settings, preset
from clipcore._rules._schedules import Schedule, checked_limit_or_schedule, or_schedule
from clipcore._types import Array, History, Namespace, Nonfinite, Scope


@preset
def clip_norm(
    limit: float | Criterion | Schedule,
    *,
    scope: Scope = "global",
    norm_type: NormType = 2,
    max_norm: float | Schedule | None = None,
    warmup_clip: float | Rule | None = None,
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Scale gradients down when their norm is over a limit.

    Args:
        limit: A positive number, or a criterion that finds the limit from earlier norms. In
            `clipcore_jax` it can be an optax schedule, and so can `max_norm`. That gets the number
            of earlier steps, skipped ones included, and a negative value counts as 0.
        scope: `"global"` has one norm and one history, `"tensor"` one of each for every tensor.
            `"shared"` finds one limit from the global norm, and clips each tensor alone to it.
        norm_type: Any p above 0, or inf.
        max_norm: A cap on the norm at every step. The criterion still sees the raw norm.
        warmup_clip: What acts while the criterion has no limit yet: a cap in the same scope, or a
            stateless rule. In compiled code such a rule costs its time at every step.
        exclude: Name patterns of tensors to leave out of the norms and unchanged. A pattern is a
            glob, and also covers all below it: `"fc"` covers `fc.weight`. One that matches nothing
            is an error.
        nonfinite: What a NaN or inf in any gradient leads to: `"skip"` the optimizer's step,
            `"zero"` all gradients, `"keep"` them as they came, or `"raise"`. `"auto"` skips
            under a guard, `attach`, a callback, `wrap` or `ClippedOptimizer`, and keeps elsewhere,
            so that a loss scaler sees the overflow. Excluded tensors count too. After `"zero"`,
            momentum and weight decay still move the weights. JAX and XLA refuse `"raise"`.

    >>> import clipcore
    >>> clipcore.clip_norm(1.0, scope="tensor", exclude="*.bias")
    clip_norm(1.0, scope='tensor', exclude=('*.bias',))
    """
    return _norm_rule(limit, scope, norm_type, max_norm, warmup_clip, exclude, nonfinite)


@preset
def spike_guard(
    alpha: float = 0.95,
    z_thresh: float = 2.5,
    *,
    near_zero_steps: bool = False,
    scope: Scope = "global",
    norm_type: NormType = 2,
    max_norm: float | Schedule | None = None,
    warmup_clip: float | Rule | None = None,
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Clip spikes at any scale of the loss, from the second step on, and leave calm steps alone.

    This is `clip_norm` with a z-score on log norms. It learns only a bounded amount from each
    step, so it follows a lasting change within tens of steps but is not dulled by a spike.

    Args:
        alpha: Decay of the mean and standard deviation of the log norm.
        z_thresh: Log norms this many standard deviations above their mean are clipped.
        near_zero_steps: Set it if many steps have a norm near zero, as batches without advantage
            do in reinforcement learning. Norms under a thirtieth of the usual are then ignored,
            until 40 in a row show a lasting fall.
        scope: This and the other keywords are as in `clip_norm`.

    >>> import clipcore
    >>> clipper = clipcore.Clipper(clipcore.spike_guard())
    >>> [round(clipper([[norm]])[0].item(), 1) for norm in (1.0, 1.0, 100.0, 1.1)]
    [1.0, 1.0, 1.0, 1.1]
    """
    kind = UpperLogZStat if _settings.flag("near_zero_steps", near_zero_steps) else LogZStat
    criterion = kind(_settings.decay("alpha", alpha), _settings.positive("z_thresh", z_thresh))
    return _norm_rule(criterion, scope, norm_type, max_norm, warmup_clip, exclude, nonfinite)


@preset
def autoclip(
    percentile: float = 10,
    *,
    window: int = 10_000,
    warmup_steps: int = 0,
    include_current: bool = True,
    interpolation: Literal["linear", "nearest"] = "linear",
    scope: Scope = "global",
    norm_type: NormType = 2,
    max_norm: float | Schedule | None = None,
    warmup_clip: float | Rule | None = None,
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Clip to a percentile of the recent norms (AutoClip, https://arxiv.org/abs/2007.14469).

    This is `clip_norm(Percentile(...), ...)`; those two describe the arguments. Its authors keep
    the whole history, and this keeps the last `window` norms.

    >>> import clipcore
    >>> clipper = clipcore.Clipper(clipcore.autoclip(50))
    >>> [clipper([[norm]])[0].item() for norm in (1.0, 3.0, 100.0)]
    [1.0, 2.0, 3.0]
    """
    criterion = Percentile(
        percentile,
        window=window,
        warmup_steps=warmup_steps,
        include_current=include_current,
        interpolation=interpolation,
    )
    return _norm_rule(criterion, scope, norm_type, max_norm, warmup_clip, exclude, nonfinite)


@preset
def ema_clip(
    alpha: float = 0.98,
    r_thresh: float = 1.05,
    *,
    response: Response = "max",
    warmup_steps: int = 20,
    learn_from: LearnFrom = "raw",
    scope: Scope = "global",
    norm_type: NormType = 2,
    max_norm: float | Schedule | None = None,
    warmup_clip: float | Rule | None = None,
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Clip norms that exceed `r_thresh` times their moving average.

    This is `clip_norm(EMA(...), ...)`; those two describe the arguments.

    >>> import clipcore
    >>> clipper = clipcore.Clipper(clipcore.ema_clip(r_thresh=1.5, warmup_steps=2))
    >>> [clipper([[norm]])[0].item() for norm in (1.0, 3.0, 100.0)]
    [1.0, 3.0, 3.0]
    """
    criterion = EMA(
        alpha, r_thresh, response=response, warmup_steps=warmup_steps, learn_from=learn_from
    )
    return _norm_rule(criterion, scope, norm_type, max_norm, warmup_clip, exclude, nonfinite)


@preset
def zclip(
    alpha: float = 0.97,
    z_thresh: float = 2.5,
    *,
    max_norm: float | Schedule | None = 1.0,
    response: Response = "reciprocal",
    warmup_steps: int = 25,
    learn_from: LearnFrom = "clipped",
    estimator: Literal["zclip", "drytorch"] = "zclip",
    eps: float = 1e-6,
    scope: Scope = "global",
    norm_type: NormType = 2,
    warmup_clip: float | Rule | None = None,
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Clip norms with a high z-score (ZClip, https://arxiv.org/abs/2504.02507).

    This is `clip_norm(ZStat(...), ...)`; those two describe the arguments. As in the authors'
    code, the norm is also capped at 1 unless `max_norm` says otherwise.

    >>> import clipcore
    >>> clipper = clipcore.Clipper(clipcore.zclip(max_norm=None, warmup_steps=2))
    >>> [round(clipper([[norm]])[0].item(), 2) for norm in (1.0, 3.0, 27.0)]
    [1.0, 3.0, 2.25]
    """
    criterion = ZStat(
        alpha,
        z_thresh,
        response=response,
        warmup_steps=warmup_steps,
        learn_from=learn_from,
        estimator=estimator,
        eps=eps,
    )
    return _norm_rule(criterion, scope, norm_type, max_norm, warmup_clip, exclude, nonfinite)


def _norm_rule(
    limit: float | Criterion | Schedule,
    scope: Scope,
    norm_type: NormType,
    max_norm: float | Schedule | None,
    warmup_clip: float | Rule | None,
    exclude: Patterns,
    nonfinite: Nonfinite,
) -> Rule:
    return NormRule(
        checked_limit_or_schedule(limit),
        scope=_settings.choice("scope", scope, ("global", "tensor", "shared")),
        norm_type=_settings.norm_type(norm_type),
        max_norm=None if max_norm is None else or_schedule(_settings.limit, "max_norm", max_norm),
        warmup_clip=None if warmup_clip is None else _checked_warmup(warmup_clip),
        **common_settings(exclude, nonfinite),
    )


def _checked_warmup(value: float | Rule) -> float | Rule:
    if not isinstance(value, Rule):
        expected = "a number above 0, None, or a stateless rule from clipcore (not an adapter)"
        return _settings.limit("warmup_clip", value, expected)
    bound = value._unbound()
    if bound.has_history or bound.needs.skip:
        raise _settings.invalid("warmup_clip", value, "a stateless rule that skips no step")
    if value.nonfinite != "auto":
        raise _settings.invalid("warmup_clip", value, "a rule that leaves nonfinite to its owner")
    return value


@dataclass(frozen=True, repr=False)
class NormRule(Rule):
    limit: float | Criterion
    _: KW_ONLY
    scope: Scope = "global"
    norm_type: float = 2.0
    max_norm: float | None = None
    warmup_clip: float | Rule | None = None

    _name: ClassVar[str] = "clip_norm"

    def _resolve(self, layout: Layout) -> ResolvedRule:
        return _ResolvedNormRule(self, layout)

    def _call(self) -> tuple[str, dict[str, Any]]:
        name, settings = super()._call()
        if not isinstance(self.limit, LogZStat):
            return name, settings
        # That criterion is private, and only its preset builds it.
        del settings["limit"]
        if self.warmup_clip is None:  # So that earlier releases can read a Keras file.
            del settings["warmup_clip"]
        if isinstance(self.limit, UpperLogZStat):
            settings = {"near_zero_steps": True, **settings}
        return "spike_guard", {**vars(self.limit), **settings}


class _ResolvedNormRule(ResolvedRule):
    def __init__(self, rule: NormRule, layout: Layout) -> None:
        self.saved_format = 2 if isinstance(rule.limit, UpperLogZStat) else 1
        needs = Needs()
        if type(rule.limit) is LogZStat:
            needs = Needs(steady_norms="use spike_guard(near_zero_steps=True)")
        if rule.scope != "global":
            needs = needs._replace(
                tensor_norms=f"scope={rule.scope!r} needs the norm of each tensor"
            )
        super().__init__(
            rule._call()[0],
            layout,
            rule.exclude,
            needs,
            memory=rule.limit if isinstance(rule.limit, Criterion) else None,
            scope=rule.scope,
            norm_type=rule.norm_type,
            readings=() if rule.scope == "tensor" else ("limit",),
        )
        self.rule = rule
        self.warmup = None
        is_scalar = not isinstance(rule.limit, Criterion) or rule.limit._runs_on_scalars()
        is_whole = rule.scope == "global" and self.chosen is None and is_same(rule.norm_type, 2.0)
        self.is_one_limit = is_scalar and is_whole and not isinstance(rule.warmup_clip, Rule)
        if isinstance(rule.warmup_clip, Rule):
            inner = layout._replace(left_out=self.left_out) if rule.exclude else layout
            self.warmup = rule.warmup_clip._resolve(inner)
            self.warmup_state = self.warmup.init()  # It has no history, so this never changes.
            self.needs = self.needs.with_those_of([_warmup_needs(self.warmup, rule.norm_type)])

    def apply(self, seen: Measured, state: State) -> Applied:
        ops = seen.ops
        rule = self.rule
        history = None
        xp = ops.xp
        x = seen.norms if rule.scope == "tensor" else seen.total
        if isinstance(rule.limit, Criterion):
            boundary, target, history = self.observe(seen, rule.limit, state)
        else:
            boundary = target = filled_like(xp, x, rule.limit)
        ceiling, limit = self._capped(xp, x, boundary, target)

        changed_in_warmup = None
        if self.warmup is not None:
            has_no_limit = seen.active & (boundary == math.inf)
            if ops.may_be_any(has_no_limit):
                warming = self.warmup.measure(seen.gradients, has_no_limit)
                changed_in_warmup = self.warmup.apply(warming, self.warmup_state).changed
                seen = self.measure(seen.gradients, seen.active)

        norms = seen.total if rule.scope == "global" else seen.norms
        over = norms > ceiling
        total = seen.total
        # One flag for all has already made the norms 0 if it is clear.
        if seen.active.shape[0] > 1 or ops.ranks.has_stages:
            over = seen.active & over
        seen.gradients.shrink(self.chosen, norms, ceiling, over)
        if ops.may_be_any(over):
            after = xp.where(over, ceiling, norms)
            total = after if rule.scope == "global" else ops.total(after, rule.norm_type)
        changed = over if changed_in_warmup is None else over | changed_in_warmup
        return Applied(total, changed, history, limit if self.has_limit else None)

    def limit_on_floats(self, norm: Any, state: State) -> tuple[float, float, History]:
        limit: Any = self.rule.limit
        found = limit, limit, state.history
        if self.memory is not None:
            found = step_of_one_group(limit, state.history, norm)
        capped: Any = self._capped(FLOATS, norm, found[0], found[1])
        return capped[0], capped[1], found[2]

    def _capped(
        self, xp: Namespace, x: Array, boundary: Array, target: Array
    ) -> tuple[Array, Array]:
        """The most that a norm may be after this step, and the boundary under the caps."""
        rule = self.rule
        ceiling = xp.where(x > boundary, target, math.inf)
        limit = boundary
        if rule.warmup_clip is not None and not isinstance(rule.warmup_clip, Rule):
            cap = xp.where(boundary == math.inf, filled_like(xp, x, rule.warmup_clip), math.inf)
            ceiling = xp.minimum(ceiling, cap)
            limit = xp.minimum(limit, cap)
        if rule.max_norm is not None:
            cap = filled_like(xp, x, rule.max_norm)
            ceiling = xp.minimum(ceiling, cap)
            limit = xp.minimum(limit, cap)
        return ceiling, limit


def _warmup_needs(warmup: ResolvedRule, norm_type: float) -> Needs:
    needs = warmup.needs
    elements = needs.elements and f"in warmup_clip, {needs.elements}"
    if not elements and warmup.has_limit and not is_same(warmup.norm_type, norm_type):
        elements = "warmup_clip has another norm_type, and so needs a second norm"
    tensor_norms = needs.tensor_norms and f"in warmup_clip, {needs.tensor_norms}"
    return needs._replace(tensor_norms=tensor_norms, elements=elements)
