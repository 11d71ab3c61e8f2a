"""Rules that skip the optimizer's step on a spike, instead of scaling the gradients."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

from clipcore import _settings
from clipcore._criteria._criterion import Criterion, HostHistory, Memory, parse_array, require_keys
from clipcore._criteria._windowed import SpikeWindow, init_window
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Needs, ResolvedRule, RuleInput, RuleResult
from clipcore._engine._state import State
from clipcore._errors import StateError
from clipcore._numerics import filled_like
from clipcore._rules._combining import Combined
from clipcore._rules._rule import (
    NormType,
    Patterns,
    Rule,
    Schedule,
    check_limit,
    make_rule,
    or_schedule,
    preset,
)
from clipcore._types import History, Namespace, Nonfinite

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
        norm_type: See `clip_norm` for this and the remaining keywords.

    >>> import clipcore
    >>> clipcore.replay(clipcore.skip_above(10), [1.0, 50.0, 9.0]).skipped.tolist()
    [False, True, False]
    """
    return make_rule(
        "skip_above",
        partial(SkipOnNorm, "skip_above"),
        limit=or_schedule(check_limit, "limit", limit),
        norm_type=_settings.norm_type(norm_type),
        exclude=exclude,
        nonfinite=nonfinite,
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
        exclude: See `clip_norm`.
        nonfinite: See `clip_norm`.

    >>> import clipcore
    >>> rule = clipcore.skip_spikes(warmup_steps=3, learn_from="boundary")
    >>> clipcore.replay(rule, [1.0, 1.1, 0.9, 2000.0, 1000.0, 1.0]).skipped.tolist()
    [False, False, False, True, True, False]
    """
    return make_rule(
        "skip_spikes",
        _resolve_skip_spikes,
        z_thresh=_settings.positive("z_thresh", z_thresh),
        window=_settings.size("window", window, 2),
        warmup_steps=_settings.count("warmup_steps", warmup_steps, 2),
        learn_from=_settings.choice("learn_from", learn_from, ("raw", "boundary")),
        on=_settings.choice("on", on, ("norm", "loss", "both")),
        exclude=exclude,
        nonfinite=nonfinite,
    )


def _resolve_skip_spikes(
    layout: Layout, on: Watched, exclude: tuple[str, ...], **settings: Any
) -> ResolvedRule:
    criterion = SpikeWindow(**settings)
    if on == "loss":
        return SkipOnLoss(layout, criterion, exclude)
    by_norm = SkipOnNorm("skip_spikes", layout, criterion, 2.0, exclude)
    if on == "norm":
        return by_norm
    parts = {"by_norm": by_norm, "by_loss": SkipOnLoss(layout, criterion, exclude)}
    return Combined("skip_spikes", layout, parts, is_chain=True)


class SkipOnNorm(ResolvedRule):
    """Skips a step whose global norm is over the limit."""

    def __init__(
        self,
        name: str,
        layout: Layout,
        limit: float | Criterion,
        norm_type: float,
        exclude: tuple[str, ...],
    ) -> None:
        super().__init__(
            name,
            layout,
            exclude,
            Needs(skip=name),
            memory=limit if isinstance(limit, Criterion) else None,
            scope="global",
            norm_type=norm_type,
            gauges=("limit",),
            saved_format=1 if name == "skip_spikes" else 2,
        )
        self._limit = limit

    def judge(self, inputs: RuleInput, state: State) -> RuleResult:
        history = None
        if isinstance(self._limit, Criterion):
            limit, _, history = self.observe(inputs, self._limit, state)
        else:
            limit = filled_like(inputs.ops.xp, inputs.total, self._limit)
        return RuleResult(inputs.total, history=history, limit=limit, skip=inputs.total > limit)


@dataclass(frozen=True)
class LossWindow(Memory):
    """A window of losses. Unlike norms they can be 0 or negative, so only `filled` shows them."""

    window: int

    def init(self, xp: Namespace, groups: int) -> History:
        return init_window(xp, groups, self.window)

    def _to_saved(self, history: HostHistory) -> dict[str, Any]:
        losses = history["recent"][0, self.window - history["filled"][0] :]
        return {"seen": history["seen"].tolist(), "losses": losses.tolist()}

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        require_keys("history", saved, {"seen", "losses"})
        history = self._init_on_host(1)
        losses = saved["losses"]
        history["seen"] = parse_array("seen", saved["seen"], (1,), "i")
        if not isinstance(losses, list) or len(losses) > history["seen"][0]:
            raise StateError("damaged state: 'losses' must be a list, no longer than 'seen'")
        newest = parse_array("losses", losses, (len(losses),), "f")[-self.window :]
        history["filled"][0] = len(newest)
        history["recent"][0, self.window - len(newest) :] = newest
        return history


class SkipOnLoss(ResolvedRule):
    """Skips a step whose loss is far above those of the last steps, or not finite."""

    def __init__(self, layout: Layout, criterion: SpikeWindow, exclude: tuple[str, ...]) -> None:
        needs = Needs(skip="skip_spikes", loss="skip_spikes")
        memory = LossWindow(criterion.window)
        super().__init__("skip_spikes", layout, exclude, needs, memory=memory, scope="global")
        self._criterion = criterion

    def judge(self, inputs: RuleInput, state: State) -> RuleResult:
        xp, loss, old = inputs.ops.xp, inputs.gradients.loss, state.history
        assert loss is not None
        window = self._criterion.window
        is_filled = xp.arange(window, dtype=old["filled"].dtype) >= window - old["filled"]
        limit, new = self._criterion.step_window(xp, old, loss, is_filled[None])
        is_observed = inputs.active & xp.isfinite(loss)
        history = {key: xp.where(is_observed, new[key], old[key]) for key in ("seen", "filled")}
        history["recent"] = xp.where(is_observed[:, None], new["recent"], old["recent"])
        is_spike = (loss > limit) | ~(xp.abs(loss) < math.inf)
        return RuleResult(inputs.total, history=history, skip=inputs.active & is_spike)
