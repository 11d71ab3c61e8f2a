"""Skipping the optimizer's step on a spike, instead of scaling it."""

import math
from dataclasses import dataclass
from typing import ClassVar

from clipcore._backend import Backend
from clipcore._criterion import Criterion
from clipcore._norm_rule import observe
from clipcore._numerics import vector_norm
from clipcore._rule import Applied, Measured, Plan, Rule
from clipcore._types import Array, History, Namespace, Scope
from clipcore._windowed import Windowed


@dataclass(frozen=True)
class SpikeWindow(Windowed):
    """The mean plus `z_thresh` sample standard deviations of the previous norms."""

    z_thresh: float
    window: int
    warmup_steps: int

    def step(self, xp: Namespace, state: History, x: Array) -> tuple[Array, Array, History]:
        recent = state["recent"]
        count = xp.astype(xp.maximum(state["filled"], 2), x.dtype)[:, None]
        # Measured from the newest norm, constant norms have a deviation of exactly 0.
        offsets = xp.where(recent > 0, recent - recent[:, -1:], 0.0)
        mean = recent[:, -1:] + xp.sum(offsets / count, axis=1, keepdims=True)
        deviations = xp.where(recent > 0, recent - mean, 0.0)
        std = vector_norm(xp, deviations, 2.0, x.dtype, (1,)) / xp.sqrt(count - 1)
        ready = (state["seen"] >= self.warmup_steps) & (state["filled"] >= 2)
        boundary = xp.where(ready, (mean + self.z_thresh * std)[:, 0], math.inf)
        # A spike enters the window too, or a lasting rise would stop training for good.
        return boundary, boundary, self._appended(xp, state, x)


@dataclass(frozen=True, repr=False)
class SkipSpikes(Rule):
    spikes: SpikeWindow

    _name: ClassVar[str] = "skip_spikes"

    @property
    def _criterion(self) -> Criterion:
        return self.spikes

    @property
    def _scope(self) -> Scope:
        return "global"

    @property
    def _skips_spikes(self) -> bool:
        return True

    def _apply(
        self, ops: Backend, plan: Plan, step: Measured, history: History, last_limit: Array
    ) -> Applied:
        boundary, _, history = observe(ops, self.spikes, history, step.total, last_limit)
        spike = step.total > boundary
        total = ops.xp.where(spike, 0.0, step.total)
        return Applied(step.grads, total, ops.xp.zeros_like(spike), history, boundary, spike)

    def __repr__(self) -> str:
        spikes = self.spikes
        settings = f"{spikes.z_thresh}, window={spikes.window}, warmup_steps={spikes.warmup_steps}"
        return super().__repr__().replace(repr(spikes), settings)
