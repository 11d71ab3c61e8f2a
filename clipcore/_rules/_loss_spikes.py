"""The half of `skip_spikes` that looks at the loss. Unlike a norm, that can be 0 or negative."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from clipcore._criteria._criterion import HostHistory, Memory, parse_array, require_keys
from clipcore._criteria._windowed import SpikeWindow, spike_boundary
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Applied, Measured, Needs, ResolvedRule
from clipcore._engine._state import State
from clipcore._errors import StateError
from clipcore._numerics import count_up
from clipcore._types import History, Namespace


@dataclass(frozen=True)
class LossWindow(Memory):
    """The last `filled` entries of `recent` are losses. optax's state has this class's name."""

    window: int

    def init(self, xp: Namespace, groups: int) -> History:
        counts = {key: xp.zeros(groups, dtype=xp.int32) for key in ("seen", "filled")}
        return {**counts, "recent": xp.zeros((groups, self.window))}

    def _to_saved(self, history: HostHistory) -> dict[str, Any]:
        losses = history["recent"][0, self.window - history["filled"][0] :]
        return {"seen": history["seen"].tolist(), "losses": losses.tolist()}

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        require_keys("history", saved, {"seen", "losses"})
        history = self._start(1)
        given = saved["losses"]
        history["seen"] = parse_array("seen", saved["seen"], (1,), "i")
        if not isinstance(given, list) or len(given) > history["seen"][0]:
            raise StateError("damaged state: 'losses' must be a list, no longer than 'seen'")
        newest = parse_array("losses", given, (len(given),), "f")[-self.window :]
        history["filled"][0] = len(newest)
        history["recent"][0, self.window - len(newest) :] = newest
        return history


class ResolvedLossSpikes(ResolvedRule):
    """Skips a step whose loss is far above those of the last steps, or not finite."""

    def __init__(
        self, name: str, layout: Layout, exclude: tuple[str, ...], settings: SpikeWindow
    ) -> None:
        needs = Needs(skip=name, loss=name)
        memory = LossWindow(settings.window)
        super().__init__(name, layout, exclude, needs, memory=memory, scope="global")
        self._settings = settings

    def judge(self, seen: Measured, state: State) -> Applied:
        xp = seen.ops.xp
        settings = self._settings
        old = state.history
        loss = seen.gradients.loss
        assert loss is not None
        places = xp.arange(settings.window, dtype=old["filled"].dtype)
        is_filled = (places >= settings.window - old["filled"])[None]
        boundary = spike_boundary(xp, settings, old, is_filled)

        is_observed = seen.active & xp.isfinite(loss)
        sample = loss if settings.learn_from == "raw" else xp.minimum(loss, boundary)
        shifted = xp.concat([old["recent"][:, 1:], sample[:, None]], axis=1)
        filled = xp.minimum(old["filled"] + 1, settings.window)
        history = {
            "seen": xp.where(is_observed, count_up(xp, old["seen"]), old["seen"]),
            "filled": xp.where(is_observed, filled, old["filled"]),
            "recent": xp.where(is_observed[:, None], shifted, old["recent"]),
        }
        is_spike = (loss > boundary) | ~(xp.abs(loss) < math.inf)
        return Applied(seen.total, history=history, skip=seen.active & is_spike)
