"""Rules that bound the optimizer's update."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from clipcore import _settings
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._rules._combining import chain
from clipcore._rules._norm import spike_guard
from clipcore._rules._rule import Patterns, Rule, common_settings, preset
from clipcore._rules._schedules import Schedule, or_schedule
from clipcore._rules._update_bounds import FixedBound, Ratio, YieldingBound
from clipcore._types import Nonfinite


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
        adaptive: Give way to a tensor that has far to go. Its ratio then grows while its steps are
            bounded and the next gradient still points their way, and falls back when that turns.
        exclude: Name patterns of tensors that the optimizer may move freely.
        nonfinite: As in `clip_norm`.

    >>> import torch, clipcore_torch
    >>> weight = torch.nn.Parameter(torch.tensor([10.0]))
    >>> optimizer = torch.optim.SGD([weight], lr=1000)
    >>> handle = clipcore_torch.clip_update(0.1).attach(optimizer)
    >>> weight.sum().backward(), optimizer.step(), round(weight.item(), 3)
    (None, None, 9.0)
    """
    is_auto = isinstance(ratio, str) and ratio == "auto"
    checked: Ratio = "auto" if is_auto else or_schedule(_checked_ratio, "ratio", ratio)
    adaptive = _settings.flag("adaptive", adaptive)
    return ClipUpdate(checked, adaptive, **common_settings(exclude, nonfinite))


def _checked_ratio(name: str, ratio: object) -> float:
    expected = "'auto' or a finite number above 0"
    return _settings.number(name, ratio, expected, lambda value: 0 < value < math.inf)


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
        ratio: As in `clip_update`.
        adaptive: As in `clip_update`. A fixed bound stalls a healthy run that has far to go.
        near_zero_steps: As in `spike_guard`.
        exclude: Name patterns of tensors that both parts leave alone.
        nonfinite: As in `clip_norm`.

    >>> import clipcore
    >>> clipcore.step_guard()
    chain(spike_guard(), clip_update(adaptive=True))
    """
    patterns = _settings.patterns("exclude", exclude)
    spikes = spike_guard(near_zero_steps=near_zero_steps, exclude=patterns)
    bound = clip_update(ratio, adaptive=adaptive, exclude=patterns)
    return chain(spikes, bound, nonfinite=nonfinite)


@dataclass(frozen=True, repr=False)
class ClipUpdate(Rule):
    ratio: Ratio
    adaptive: bool

    _name: ClassVar[str] = "clip_update"

    def _call(self) -> tuple[str, dict[str, Any]]:
        name, settings = super()._call()
        if not self.adaptive:  # So that a fixed bound's files stay readable by release 0.2.
            del settings["adaptive"]
        return name, settings

    def _resolve(self, layout: Layout) -> ResolvedRule:
        kind = YieldingBound if self.adaptive else FixedBound
        return kind(self.ratio, self.exclude, layout)
