"""`clip_norm`, which scales a norm over a limit down, and the presets that give it a criterion."""

import math
from typing import Any, Literal

from clipcore import _settings
from clipcore._criteria._criterion import Criterion
from clipcore._criteria._moving import EMA, LearnFrom, LogZStat, Response, UpperLogZStat, ZStat
from clipcore._criteria._windowed import Percentile
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Needs, ResolvedRule, RuleInput, RuleResult, merge_needs
from clipcore._engine._state import State
from clipcore._numerics import filled_like, is_known_equal
from clipcore._ops._numpy import FLOATS, step_on_scalar
from clipcore._rules._rule import (
    NormType,
    Patterns,
    Rule,
    Schedule,
    check_limit,
    make_rule,
    or_schedule,
    preset,
    resolve_rule,
)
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
    checked = or_schedule(check_limit, "limit", limit)
    options = _check_options(scope, norm_type, max_norm, warmup_clip, exclude, nonfinite)
    return make_rule("clip_norm", ClipNorm, limit=checked, **options)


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
        scope: See `clip_norm` for this and the remaining keywords.

    >>> import clipcore
    >>> clipper = clipcore.Clipper(clipcore.spike_guard())
    >>> [round(clipper([[norm]])[0].item(), 1) for norm in (1.0, 1.0, 100.0, 1.1)]
    [1.0, 1.0, 1.0, 1.1]
    """
    return make_rule(
        "spike_guard",
        _resolve_spike_guard,
        alpha=_settings.decay("alpha", alpha),
        z_thresh=_settings.positive("z_thresh", z_thresh),
        near_zero_steps=_settings.flag("near_zero_steps", near_zero_steps),
        **_check_options(scope, norm_type, max_norm, warmup_clip, exclude, nonfinite),
    )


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
    options = _check_options(scope, norm_type, max_norm, warmup_clip, exclude, nonfinite)
    return make_rule("clip_norm", ClipNorm, limit=criterion, **options)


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
    options = _check_options(scope, norm_type, max_norm, warmup_clip, exclude, nonfinite)
    return make_rule("clip_norm", ClipNorm, limit=criterion, **options)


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
    options = _check_options(scope, norm_type, max_norm, warmup_clip, exclude, nonfinite)
    return make_rule("clip_norm", ClipNorm, limit=criterion, **options)


def _check_options(
    scope: Scope,
    norm_type: NormType,
    max_norm: float | Schedule | None,
    warmup_clip: float | Rule | None,
    exclude: Patterns,
    nonfinite: Nonfinite,
) -> dict[str, Any]:
    """Check the keywords that all presets in this file share."""
    cap = None if max_norm is None else or_schedule(_settings.limit, "max_norm", max_norm)
    return {
        "scope": _settings.choice("scope", scope, ("global", "tensor", "shared")),
        "norm_type": _settings.norm_type(norm_type),
        "max_norm": cap,
        "warmup_clip": None if warmup_clip is None else _check_warmup_clip(warmup_clip),
        "exclude": exclude,
        "nonfinite": nonfinite,
    }


def _check_warmup_clip(value: float | Rule) -> float | Rule:
    if not isinstance(value, Rule):
        expected = "a number above 0, None, or a stateless rule from clipcore (not an adapter)"
        return _settings.limit("warmup_clip", value, expected)
    resolved = resolve_rule(value)
    if resolved.has_history or resolved.needs.skip:
        raise _settings.invalid("warmup_clip", value, "a stateless rule that skips no step")
    if value.nonfinite != "auto":
        raise _settings.invalid("warmup_clip", value, "a rule that leaves nonfinite to its owner")
    return value


def _resolve_spike_guard(
    layout: Layout, alpha: float, z_thresh: float, near_zero_steps: bool, **options: Any
) -> ResolvedRule:
    criterion = UpperLogZStat if near_zero_steps else LogZStat
    return ClipNorm(layout, criterion(alpha, z_thresh), **options)


class ClipNorm(ResolvedRule):
    """Scales the gradients down to the target wherever their norm is over the limit."""

    def __init__(
        self,
        layout: Layout,
        limit: float | Criterion,
        scope: Scope,
        norm_type: float,
        max_norm: float | None,
        warmup_clip: float | Rule | None,
        exclude: tuple[str, ...],
    ) -> None:
        advice = "use spike_guard(near_zero_steps=True)" if type(limit) is LogZStat else ""
        reason = "" if scope == "global" else f"scope={scope!r} needs the norm of each tensor"
        super().__init__(
            "spike_guard" if isinstance(limit, LogZStat) else "clip_norm",
            layout,
            exclude,
            Needs(near_zero_advice=advice, tensor_norms=reason),
            memory=limit if isinstance(limit, Criterion) else None,
            scope=scope,
            norm_type=norm_type,
            gauges=() if scope == "tensor" else ("limit",),
            saved_format=2 if isinstance(limit, UpperLogZStat) else 1,
        )
        self._limit = limit
        self._max_norm = max_norm
        self._warmup_cap = None if isinstance(warmup_clip, Rule) else warmup_clip
        self._warmup_rule = None
        if isinstance(warmup_clip, Rule):
            inner_layout = layout._replace(left_out=self.left_out) if exclude else layout
            self._warmup_rule = resolve_rule(warmup_clip, inner_layout)
            self._warmup_state = self._warmup_rule.init()  # Without a history, it never changes.
            self.needs = merge_needs([self.needs, _warmup_needs(self._warmup_rule, norm_type)])
        is_scalar = not isinstance(limit, Criterion) or limit._runs_on_scalars()
        is_global = scope == "global" and self.mask is None and is_known_equal(norm_type, 2.0)
        self.has_single_limit = is_scalar and is_global and self._warmup_rule is None

    def apply(self, inputs: RuleInput, state: State) -> RuleResult:
        ops, xp = inputs.ops, inputs.ops.xp
        x = inputs.norms if self.scope == "tensor" else inputs.total
        history = None
        if isinstance(self._limit, Criterion):
            limit, target, history = self.observe(inputs, self._limit, state)
        else:
            limit = target = filled_like(xp, x, self._limit)
        ceiling, capped_limit = self._apply_caps(xp, x, limit, target)

        changed_in_warmup = None
        if self._warmup_rule is not None:
            has_no_limit = inputs.active & (limit == math.inf)
            if ops.may_be_any(has_no_limit):
                warmup = self._warmup_rule.measure(inputs.gradients, has_no_limit)
                changed_in_warmup = self._warmup_rule.apply(warmup, self._warmup_state).changed
                inputs = self.measure(inputs.gradients, inputs.active)

        norms = inputs.total if self.scope == "global" else inputs.norms
        over = norms > ceiling
        # A single `active` flag that is clear has already made the norms 0.
        if inputs.active.shape[0] > 1 or ops.ranks.has_stages:
            over = inputs.active & over
        inputs.gradients.shrink(self.mask, norms, ceiling, over)
        total = inputs.total
        if ops.may_be_any(over):
            clipped = xp.where(over, ceiling, norms)
            total = clipped if self.scope == "global" else ops.total(clipped, self.norm_type)
        changed = over if changed_in_warmup is None else over | changed_in_warmup
        return RuleResult(total, changed, history, capped_limit if self.has_limit else None)

    def step_on_floats(self, norm: Any, state: State) -> tuple[float, float, History]:
        limit: Any = self._limit
        target, history = limit, state.history
        if self.memory is not None:
            limit, target, history = step_on_scalar(limit, history, norm)
        capped: Any = self._apply_caps(FLOATS, norm, limit, target)
        return capped[0], capped[1], history

    def _apply_caps(
        self, xp: Namespace, x: Array, limit: Array, target: Array
    ) -> tuple[Array, Array]:
        """Return the most that a norm may be after this step, and the limit under the caps."""
        ceiling = xp.where(x > limit, target, math.inf)
        if self._warmup_cap is not None:
            cap = xp.where(limit == math.inf, filled_like(xp, x, self._warmup_cap), math.inf)
            ceiling, limit = xp.minimum(ceiling, cap), xp.minimum(limit, cap)
        if self._max_norm is not None:
            cap = filled_like(xp, x, self._max_norm)
            ceiling, limit = xp.minimum(ceiling, cap), xp.minimum(limit, cap)
        return ceiling, limit


def _warmup_needs(warmup: ResolvedRule, norm_type: float) -> Needs:
    """Return the needs of a `warmup_clip` rule, with reasons that say where they come from."""
    needs = warmup.needs
    elements = needs.elements and f"in warmup_clip, {needs.elements}"
    if not elements and warmup.has_limit and not is_known_equal(warmup.norm_type, norm_type):
        elements = "warmup_clip has another norm_type, and so needs a second norm"
    tensor_norms = needs.tensor_norms and f"in warmup_clip, {needs.tensor_norms}"
    return needs._replace(tensor_norms=tensor_norms, elements=elements)
