"""Rules that skip the optimizer's step on a large norm, instead of scaling it."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Literal, TypeAlias

from clipcore import _settings
from clipcore._criteria._criterion import Criterion
from clipcore._criteria._windowed import SpikeWindow
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Applied, Measured, Needs, ResolvedRule
from clipcore._engine._state import State
from clipcore._numerics import filled_like
from clipcore._rules._combining import Combined
from clipcore._rules._loss_spikes import ResolvedLossSpikes
from clipcore._rules._rule import NormType, Patterns, Rule, common_settings, preset
from clipcore._rules._schedules import Schedule, checked_limit_or_schedule
from clipcore._types import Nonfinite

Watched: TypeAlias = Literal["norm", "loss", "both"]


@preset
def skip_above(
    limit: float | Criterion | Schedule,
    *,
    norm_type: NormType = 2,
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Skip the optimizer's step when the global norm is over a limit. Nothing is ever scaled.

    It needs an adapter that has the optimizer: `attach`, a callback, `wrap` or `ClippedOptimizer`.

    Args:
        limit: A positive number, or a criterion, which finds one. The criterion sees
            the norms of skipped steps too.
        norm_type: This and the other keywords are as in `clip_norm`.

    >>> import clipcore
    >>> clipcore.replay(clipcore.skip_above(10), [1.0, 50.0, 9.0]).skipped.tolist()
    [False, True, False]
    """
    return SkipAbove(
        checked_limit_or_schedule(limit),
        norm_type=_settings.norm_type(norm_type),
        **common_settings(exclude, nonfinite),
    )


@preset
def skip_spikes(
    z_thresh: float = 6,
    *,
    window: int = 128,
    warmup_steps: int = 64,
    on: Watched = "norm",
    learn_from: Literal["raw", "boundary"] = "raw",
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Skip the optimizer's step when the global norm, or the loss, spikes. Nothing is ever scaled.

    With `on="both"` this is OLMo's rule. Like `skip_above`, it needs the optimizer.

    Args:
        z_thresh: A spike exceeds the mean of the previous norms by this many of their sample
            standard deviations.
        window: How many norms are kept. Skipped ones are among them, or a lasting rise would stop
            training for good.
        warmup_steps: Observations before anything is skipped, at least 2.
        on: `"norm"`, `"loss"` or `"both"`. Each has a window of its own, and either can skip.
            The loss is the mean over micro-batches and ranks. Callbacks and DeepSpeed find it;
            otherwise pass it to `observe_loss`, `decide`, or optax's `update` as `value`. Keras,
            TensorFlow and replay refuse it.
        learn_from: What a spike adds to the window. The `"raw"` norm, as in OLMo, lets other huge
            spikes through until it has left the window. With `"boundary"` it adds the limit,
            which catches those but skips more steps before it follows a lasting rise.
        exclude: As in `clip_norm`.
        nonfinite: As in `clip_norm`.

    >>> import clipcore
    >>> rule = clipcore.skip_spikes(warmup_steps=3, learn_from="boundary")
    >>> clipcore.replay(rule, [1.0, 1.1, 0.9, 2000.0, 1000.0, 1.0]).skipped.tolist()
    [False, False, False, True, True, False]
    """
    spikes = SpikeWindow(
        _settings.positive("z_thresh", z_thresh),
        _settings.size("window", window, 2),
        _settings.count("warmup_steps", warmup_steps, 2),
        _settings.choice("learn_from", learn_from, ("raw", "boundary")),
    )
    on = _settings.choice("on", on, ("norm", "loss", "both"))
    return SkipSpikes(spikes, on, **common_settings(exclude, nonfinite))


@dataclass(frozen=True, repr=False)
class SkipAbove(Rule):
    limit: float | Criterion
    _: KW_ONLY
    norm_type: float = 2.0

    _name: ClassVar[str] = "skip_above"

    def _resolve(self, layout: Layout) -> ResolvedRule:
        return _ResolvedSkip(self, layout, self.limit, self.norm_type)


@dataclass(frozen=True, repr=False)
class SkipSpikes(Rule):
    spikes: SpikeWindow
    on: Watched = "norm"

    _name: ClassVar[str] = "skip_spikes"

    def _resolve(self, layout: Layout) -> ResolvedRule:
        if self.on == "loss":
            return ResolvedLossSpikes(self._name, layout, self.exclude, self.spikes)
        by_norm = _ResolvedSkipSpikes(self, layout, self.spikes, 2.0)
        if self.on == "norm":
            return by_norm
        parts = {"by_norm": by_norm, "by_loss": replace(self, on="loss")._resolve(layout)}
        return Combined(self._name, layout, Needs(), parts, parts_overlap=True)

    def _call(self) -> tuple[str, dict[str, Any]]:
        name, settings = super()._call()
        settings = {**vars(settings.pop("spikes")), **settings}
        # So that earlier releases read the Keras file too.
        for key, default in [("learn_from", "raw"), ("on", "norm")]:
            if settings.get(key) == default:
                del settings[key]
        return name, settings


class _ResolvedSkip(ResolvedRule):
    def __init__(self, rule: Rule, layout: Layout, limit: float | Criterion, p: float) -> None:
        super().__init__(
            rule._name,
            layout,
            rule.exclude,
            Needs(skip=rule._name),
            memory=limit if isinstance(limit, Criterion) else None,
            scope="global",
            norm_type=p,
            readings=("limit",),
        )
        self.limit = limit

    def judge(self, seen: Measured, state: State) -> Applied:
        history = None
        if isinstance(self.limit, Criterion):
            limit, _, history = self.observe(seen, self.limit, state)
        else:
            limit = filled_like(seen.ops.xp, seen.total, self.limit)
        return Applied(seen.total, history=history, limit=limit, skip=seen.total > limit)


class _ResolvedSkipSpikes(_ResolvedSkip):
    saved_format = 1
