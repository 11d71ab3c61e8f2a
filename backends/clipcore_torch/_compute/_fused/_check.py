"""Compares the kernels with plain operations, on made-up numbers and on the device in use.

One real step would show little: it clips nothing while a rule has no limit yet. Nothing here
touches the user's gradients, state or random numbers, or joins a collective.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipcore._engine._metrics import metrics
from clipcore._engine._state import State
from clipcore._engine._step import Outcome
from clipcore_torch._compute._fused import UnfusableError
from clipcore_torch._compute._fused._passes import CHUNK, Passes
from clipcore_torch._compute._fused._statistics import CLEAR, Statistics, Task, dry_run
from clipcore_torch._compute._ops import accelerator_ops

CALM_STEPS = 26
"""Enough for the default warm-ups of the moving criteria."""
_ODD_STEPS = (50.0, math.nan, 0.0, math.inf, 1.0)


def check_passes(device: torch.device, dtype: torch.dtype, p: float) -> None:
    generator = np.random.default_rng(0)
    kernels = accelerator_ops(device).kernels

    def random(size: int) -> Tensor:
        return torch.from_numpy(generator.normal(size=size)).to(device, dtype)

    # Several chunks, the same at an odd address, a short one, a missing one, and two with a NaN.
    grads = [random(2 * CHUNK + 3), random(CHUNK + 9)[1:], random(5), None, random(9), random(9)]
    present = [grad for grad in grads if grad is not None]
    present[-1][4] = present[-2][4] = math.nan
    factors = [0.3, 1e-3, 1.0, 0.5, 1.0, CLEAR]
    expected = [
        torch.zeros_like(grad) if factor == CLEAR else (grad.float() * factor).to(dtype)
        for grad, factor in zip(grads, factors, strict=True)
        if grad is not None
    ]
    passes = Passes(device)
    passes.aim_at(grads)
    _compare(f"the norms in {dtype}", passes.norms(p), kernels.norms(grads, p), 1e-4, 0)
    passes.scale(torch.tensor(factors, dtype=torch.float64, device=device))
    info = torch.finfo(dtype)
    _compare(f"scaling in {dtype}", torch.cat(present), torch.cat(expected), info.eps, info.tiny)


def check_statistics(statistics: Statistics, task: Task, state: State) -> None:
    """Both take each step from the same state, so that rounding does not add up."""
    device = torch.as_tensor(state.counts).device
    generator = np.random.default_rng(0)
    arrays = accelerator_ops(device).arrays

    def step(state: State, norms: Any) -> State:
        loss = norms[:1] if task.rule.needs.loss else None
        plain, factors = dry_run(task, arrays, state, lambda _: norms, loss)
        found = _results(task, *statistics.run(state, [norms] * len(statistics.orders), loss))
        for name, expected in _results(task, plain, factors).items():
            _compare(name, found[name], expected, 1e-6, 1e-9)
        return plain.state

    for level in (*[1.0] * CALM_STEPS, *_ODD_STEPS):
        drawn = level * generator.uniform(0.5, 1, task.tensors)
        state = step(state, torch.from_numpy(drawn).to(device))


def _results(task: Task, outcome: Outcome, factors: Any) -> dict[str, Any]:
    xp = accelerator_ops(torch.as_tensor(outcome.norm).device).xp
    readings = metrics(xp, task.rule.metric_names, outcome.state)
    # Where one rule has scaled the norm to the next one's limit, rounding decides what is counted.
    found = {name: a for name, a in readings.items() if not name.endswith("clipped_steps")}
    flags = {"skip": outcome.skip, "bad": outcome.bad, "event": outcome.is_event}
    found.update(_histories(outcome.state), **flags, returned=outcome.norm, factors=factors)
    return {repr(name): array for name, array in found.items() if array is not None}


def _histories(state: State, prefix: str = "history") -> dict[str, Any]:
    found = {f"{prefix}/{key}": array for key, array in state.history.items()}
    for name, part in state.parts.items():
        found.update(_histories(part, f"{prefix}/{name}"))
    return found


def _compare(what: str, found: Any, expected: Any, rtol: float, atol: float) -> None:
    is_alike = found.shape == expected.shape
    if not (is_alike and torch.allclose(found.double(), expected.double(), rtol, atol, True)):
        raise UnfusableError(f"its kernels disagree with plain operations on {what}")
