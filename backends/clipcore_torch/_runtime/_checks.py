"""Periodic checks for faults that no gradient shows, such as NaN in an optimizer's moments.

This module measures. The core's `Diagnosis` says when a check is due, and what to warn of.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._report._run_warnings import Diagnosis, DueChecks
from clipcore_torch._compute import without_numpy_warnings
from clipcore_torch._params._sharding import local_part
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime._host_queue import HostQueue


class PeriodicChecks:
    """Runs the checks that are due. Their results go through the queue, so none adds a wait."""

    def __init__(self, diagnosis: Diagnosis, queue: HostQueue) -> None:
        self._diagnosis = diagnosis
        self._queue = queue
        self._steps = 0
        self._has_float16_moments = False
        # The references are weak, since a clipper may outlive its model.
        self._modules: list[weakref.ref[nn.Module]] = []
        self._batch_norms = weakref.WeakValueDictionary[str, nn.Module]()

    def after_clipping(
        self,
        tensors: StepTensors,
        rule: ResolvedRule,
        state: State,
        modules: Sequence[nn.Module],
        optimizers: Sequence[Any],
    ) -> None:
        """Count a step, and start its checks. Compiled code must not call this."""
        self._steps += 1
        if (due := DueChecks.at(self._steps)) is None:
            return
        diagnosis, report = self._diagnosis, self._queue.report
        # Adding 0 makes a copy, since the next step overwrites the state.
        if due.first_step and any(map(_has_second_moments, optimizers)):
            norm = rule.metric_names.get_gauge(state, "clipped_norm")
            report(tensors.ops, lambda value: diagnosis.observe_first_step(value.item()), norm + 0)
        if due.variances:
            variances = self._find_running_variances(modules)
            self._report_largest(tensors, diagnosis.check_running_variances, variances)
        if due.moments or (due.float16_moments and self._has_float16_moments):
            moments = _find_moments(tensors, optimizers)
            self._has_float16_moments = any(m.dtype == torch.float16 for m in moments.values())
            self._report_largest(tensors, self._check_moments, moments)
        if due.bound:
            for layout, shares in rule.shares_far_over(state):
                report(tensors.ops, _bind_check(diagnosis.check_bound, layout), shares + 0)

    def _check_moments(self, names: Sequence[str], largest: Sequence[float]) -> None:
        nonfinite = [n for n, value in zip(names, largest, strict=True) if not math.isfinite(value)]
        self._diagnosis.check_moments(nonfinite, is_float16=self._has_float16_moments)

    def _report_largest(
        self, tensors: StepTensors, check: Callable[..., None], by_name: dict[str, Tensor]
    ) -> None:
        """Pass each tensor's largest magnitude to `check`. A 2-norm could overflow."""
        if by_name:
            with torch.no_grad(), without_numpy_warnings(tensors.ops):
                largest = tensors.ops.kernels.norms(list(by_name.values()), torch.inf)
            self._queue.report(tensors.ops, _bind_check(check, list(by_name)), largest)

    def _find_running_variances(self, modules: Sequence[nn.Module]) -> dict[str, Tensor]:
        if list(modules) != [reference() for reference in self._modules]:
            self._modules = [weakref.ref(module) for module in modules]
            # Several modules may use the same names, so theirs begin with the module's position.
            self._batch_norms = weakref.WeakValueDictionary(
                (f"{name}.running_var".removeprefix("."), layer)
                for i, module in enumerate(modules)
                for name, layer in module.named_modules(prefix=str(i) if len(modules) > 1 else "")
                if isinstance(getattr(layer, "running_var", None), Tensor)
            )
        parts = {name: local_part(layer.running_var) for name, layer in self._batch_norms.items()}
        return {name: part for name, part in parts.items() if not (part is None or part.is_meta)}


def _find_moments(tensors: StepTensors, optimizers: Sequence[Any]) -> dict[str, Tensor]:
    """Return the optimizers' moments, each under the name that a warning gives it."""
    # DeepSpeed's optimizers step master copies, which may each hold many of the tensors.
    counts = Counter(map(id, tensors.owners))
    positions = {id(owner): i for i, owner in enumerate(tensors.owners) if counts[id(owner)] == 1}
    entries = [entry for each in optimizers for entry in getattr(each, "state", {}).items()]
    moments = {}
    for number, (param, state) in enumerate(entries):
        if not (isinstance(param, Tensor) and isinstance(state, dict)):
            continue
        position = positions.get(id(param))
        name = f"master weights {number}" if position is None else tensors.layout.describe(position)
        for key, value in state.items():
            if _is_plain_float(local := local_part(value)) and value.shape == param.shape:
                moments[f"{key} of {name}"] = local
    return moments


def _is_plain_float(value: Any) -> bool:
    # An optimizer's state may also be quantised, or no tensor at all.
    return type(value) is Tensor and value.is_floating_point() and value.element_size() > 1


def _has_second_moments(optimizer: Any) -> bool:
    return any("betas" in group or "alpha" in group for group in optimizer.param_groups)


def _bind_check(check: Callable[..., None], subject: object) -> Callable[[Any], None]:
    return lambda values: check(subject, values.tolist())
