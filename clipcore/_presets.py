"""The functions that build rules. Every adapter exports these same signatures and docstrings."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

from clipcore import _settings
from clipcore._agc import AGC, UnitAxis, checked_unit_axis
from clipcore._criterion import Criterion, check_start
from clipcore._moving import EMA, LearnFrom, ZStat
from clipcore._norm_rule import NormRule
from clipcore._responses import Response
from clipcore._rule import Rule
from clipcore._skip_spikes import SkipSpikes, SpikeWindow
from clipcore._spike_guard import LogZStat
from clipcore._tensor_rules import ClipValue, NoOp, Normalize, Standardize
from clipcore._types import Policy, Scope
from clipcore._windowed import Percentile

Patterns: TypeAlias = str | Iterable[str]
NormType: TypeAlias = float | Literal["inf"]


def _shared(exclude: Patterns, nonfinite: Policy) -> dict[str, Any]:
    policies = ("auto", "skip", "zero", "keep", "raise")
    return {
        "exclude": _settings.patterns("exclude", exclude),
        "nonfinite": _settings.choice("nonfinite", nonfinite, policies),
    }


def _checked_warmup(value: float | Rule | None) -> Any:
    if value is None:
        return None
    if not isinstance(value, Rule):
        expected = "a number above 0, None, or a stateless rule from clipcore (not an adapter)"
        return _settings.limit("warmup_clip", value, expected)
    if value._criterion is not None:
        raise _settings.invalid("warmup_clip", value, "a stateless rule")
    if value.nonfinite != "auto":
        raise _settings.invalid("warmup_clip", value, "a rule that leaves nonfinite to its owner")
    return value


def _norm_rule(
    limit: float | Criterion,
    scope: Scope,
    norm_type: NormType,
    max_norm: float | None,
    warmup_clip: float | Rule | None,
    exclude: Patterns,
    nonfinite: Policy,
) -> Rule:
    if isinstance(limit, Criterion):
        check_start(limit)
    else:
        expected = "a number above 0 (inf is allowed) or an instance of clipcore.Criterion"
        limit = _settings.limit("limit", limit, expected)
    return NormRule(
        limit,
        scope=_settings.choice("scope", scope, ("global", "tensor", "shared")),
        norm_type=_settings.norm_type(norm_type),
        max_norm=None if max_norm is None else _settings.limit("max_norm", max_norm),
        warmup_clip=_checked_warmup(warmup_clip),
        **_shared(exclude, nonfinite),
    )


def clip_norm(
    limit: float | Criterion,
    *,
    scope: Scope = "global",
    norm_type: NormType = 2,
    max_norm: float | None = None,
    warmup_clip: float | Rule | None = None,
    exclude: Patterns = (),
    nonfinite: Policy = "auto",
) -> Rule:
    """Scale gradients down when their norm is over a limit.

    Args:
        limit: A positive number, or a criterion that finds the limit from earlier norms.
        scope: `"global"` has one norm and one history, `"tensor"` one of each for every tensor.
            `"shared"` takes the target from the global norm and holds each tensor to it.
        norm_type: Any p above 0, or inf.
        max_norm: A cap on the norm at every step. The criterion still sees the raw norm.
        warmup_clip: What acts while the criterion has no limit yet: a cap, or a stateless rule.
        exclude: Name patterns of tensors to leave out of the norms and unchanged.
        nonfinite: What a NaN or inf in any gradient leads to: `"skip"` the optimizer's step,
            `"zero"` all gradients, `"keep"` them as they came, or `"raise"`. `"auto"` skips
            where the adapter holds the optimizer, and keeps elsewhere.

    >>> import clipcore
    >>> clipcore.clip_norm(1.0, scope="tensor", exclude="*.bias")
    clip_norm(1.0, scope='tensor', exclude=('*.bias',))
    """
    return _norm_rule(limit, scope, norm_type, max_norm, warmup_clip, exclude, nonfinite)


def spike_guard(
    alpha: float = 0.95,
    z_thresh: float = 2.5,
    *,
    scope: Scope = "global",
    norm_type: NormType = 2,
    max_norm: float | None = None,
    exclude: Patterns = (),
    nonfinite: Policy = "auto",
) -> Rule:
    """Cut spikes at any scale of the loss, from the second step on, and leave calm steps alone.

    This is `clip_norm` with a z-score on log norms. It learns only a bounded amount from each
    step, so it follows a lasting change within tens of steps but is not dulled by a spike.

    Args:
        alpha: Decay of the mean and standard deviation of the log norm.
        z_thresh: Log norms this many standard deviations above their mean are clipped.
        scope: This and the other keywords are as in `clip_norm`.

    >>> import clipcore
    >>> clipper = clipcore.Clipper(clipcore.spike_guard())
    >>> [round(clipper([[norm]])[0].item(), 1) for norm in (1.0, 1.0, 100.0, 1.1)]
    [1.0, 1.0, 1.0, 1.1]
    """
    criterion = LogZStat(_settings.decay("alpha", alpha), _settings.positive("z_thresh", z_thresh))
    return _norm_rule(criterion, scope, norm_type, max_norm, None, exclude, nonfinite)


def autoclip(
    percentile: float = 10,
    *,
    window: int = 10_000,
    warmup_steps: int = 0,
    include_current: bool = True,
    interpolation: Literal["linear", "nearest"] = "linear",
    scope: Scope = "global",
    norm_type: NormType = 2,
    max_norm: float | None = None,
    warmup_clip: float | Rule | None = None,
    exclude: Patterns = (),
    nonfinite: Policy = "auto",
) -> Rule:
    """Clip to a percentile of the recent norms (AutoClip, https://arxiv.org/abs/2007.14469).

    This is `clip_norm(Percentile(...), ...)`; those two describe the arguments.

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


def ema_clip(
    alpha: float = 0.98,
    r_thresh: float = 1.05,
    *,
    response: Response = "max",
    warmup_steps: int = 20,
    learn_from: LearnFrom = "raw",
    scope: Scope = "global",
    norm_type: NormType = 2,
    max_norm: float | None = None,
    warmup_clip: float | Rule | None = None,
    exclude: Patterns = (),
    nonfinite: Policy = "auto",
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


def zclip(
    alpha: float = 0.97,
    z_thresh: float = 2.5,
    *,
    max_norm: float | None = 1.0,
    response: Response = "reciprocal",
    warmup_steps: int = 25,
    learn_from: LearnFrom = "clipped",
    estimator: Literal["zclip", "drytorch"] = "zclip",
    eps: float = 1e-6,
    scope: Scope = "global",
    norm_type: NormType = 2,
    warmup_clip: float | Rule | None = None,
    exclude: Patterns = (),
    nonfinite: Policy = "auto",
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


def skip_spikes(
    z_thresh: float = 6,
    *,
    window: int = 128,
    warmup_steps: int = 64,
    exclude: Patterns = (),
    nonfinite: Policy = "auto",
) -> Rule:
    """Skip the optimizer's step when the global norm is a spike. Nothing is ever scaled.

    This is the gradient half of OLMo's rule. It needs an adapter that holds the optimizer.

    Args:
        z_thresh: A spike exceeds the mean of the previous norms by this many of their sample
            standard deviations.
        window: How many norms are kept, spikes included.
        warmup_steps: Observations before anything is skipped, at least 2.
        exclude: As in `clip_norm`.
        nonfinite: As in `clip_norm`.
    """
    spikes = SpikeWindow(
        _settings.positive("z_thresh", z_thresh),
        _settings.size("window", window, 2),
        _settings.count("warmup_steps", warmup_steps, 2),
    )
    return SkipSpikes(spikes, **_shared(exclude, nonfinite))


def agc(
    clipping: float = 0.01,
    eps: float = 1e-3,
    *,
    unit_axis: UnitAxis | Mapping[str, UnitAxis] = "auto",
    exclude: Patterns = (),
    nonfinite: Policy = "auto",
) -> Rule:
    """Hold each unit's gradient to `clipping * max(norm of its weights, eps)`.

    From Brock et al. 2021, "High-Performance Large-Scale Image Recognition Without
    Normalization", https://arxiv.org/abs/2102.06171.

    Args:
        clipping: The largest ratio of a unit's gradient norm to its weight norm.
        eps: The floor on a weight norm, which lets weights that start at 0 move.
        unit_axis: The axes along which units lie. `"auto"` is the first in PyTorch and the last
            elsewhere; `None` makes whole tensors the units; a dict sets it by name pattern. A
            tensor with at most one axis longer than 1 is always one unit.
        exclude: As in `clip_norm`.
        nonfinite: As in `clip_norm`.

    >>> import clipcore
    >>> clipcore.Clipper(clipcore.agc(0.1))([[[1.0, 1.0], [0.0, 0.0]]], [[[3.0, 30.0], [4.0, 0.0]]])
    [array([[0.5, 1. ],
           [0. , 0. ]])]
    """
    return AGC(
        _settings.positive("clipping", clipping),
        _settings.non_negative("eps", eps),
        unit_axis=checked_unit_axis(unit_axis),
        **_shared(exclude, nonfinite),
    )


def clip_value(limit: float, *, exclude: Patterns = (), nonfinite: Policy = "auto") -> Rule:
    """Clip each element into `[-limit, limit]`. A complex one keeps its phase.

    `exclude` and `nonfinite` are as in `clip_norm`.
    """
    return ClipValue(_settings.limit("limit", limit), **_shared(exclude, nonfinite))


def normalize(*, exclude: Patterns = (), nonfinite: Policy = "auto") -> Rule:
    """Replace each gradient by `g / (norm of g + 1e-8)`.

    `exclude` and `nonfinite` are as in `clip_norm`.
    """
    return Normalize(**_shared(exclude, nonfinite))


def standardize(*, exclude: Patterns = (), nonfinite: Policy = "auto") -> Rule:
    """Replace each gradient of two or more elements by `(g - mean) / (sample std + 1e-8)`.

    `exclude` and `nonfinite` are as in `clip_norm`.
    """
    return Standardize(**_shared(exclude, nonfinite))


def no_op(*, exclude: Patterns = (), nonfinite: Policy = "auto") -> Rule:
    """Measure the gradients and clip nothing.

    `exclude` and `nonfinite` are as in `clip_norm`.
    """
    return NoOp(**_shared(exclude, nonfinite))
