"""A guard's part of the report's picture: the loss, the rollbacks and the bounded steps."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from clipcore._guard._curve import LossCurve

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

_LINE = "#333333"
_ROLLBACK = "#d7301f"
_BOUNDED = "#fe9929"
_WIDE_RANGE = 30


def draw_course(
    part: "SubFigure", course: LossCurve, rollbacks: Sequence[Mapping[str, Any]]
) -> None:
    from matplotlib.ticker import PercentFormatter

    losses, shares = part.subplots(2, sharex=True, height_ratios=[3, 1])
    known = course.loss[np.isfinite(course.loss)]
    losses.plot(course.step, course.loss, color=_LINE, linewidth=1.2)
    is_wide = known.size and 0 < _WIDE_RANGE * known.min() < known.max()
    losses.set(ylabel="loss", yscale="log" if is_wide else "linear")
    for number, event in enumerate(rollbacks):
        label = None if number else "undone by a rollback"
        losses.axvspan(event["to_step"], event["step"], color=_ROLLBACK, alpha=0.2, label=label)
    if rollbacks:
        losses.legend(loc="lower right", bbox_to_anchor=(1, 0.98), frameon=False)
    # A guard that joined a run late has no stretch from step 0.
    start = 2 * course.step[0] - course.step[1] if len(course.step) > 1 else course.step[0] - 1
    shares.stairs(course.share_bounded, [start, *course.step], fill=True, color=_BOUNDED)
    shares.set(ylim=(0, 1), xlabel="step", ylabel="steps\nbounded")
    shares.yaxis.set_major_formatter(PercentFormatter(1))
