"""Looking now and then at what no gradient shows, for the core's diagnosis."""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._report._during_run import Diagnosis, DueChecks
from clipcore_torch._compute._ops import without_numpy_warnings
from clipcore_torch._params._sharding import own_part
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._runtime._reports import Reports


class Checkups:
    """The numbers join the clipper's other reports, so no look adds a wait for the device."""

    def __init__(self, diagnosis: Diagnosis, reports: Reports) -> None:
        self._diagnosis = diagnosis
        self._reports = reports
        self._steps = 0
        self._has_float16_moments = False
        # Weakly, since a clipper may outlive its model.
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
        """Call it once a step, outside compiled code."""
        self._steps += 1
        if (due := DueChecks.at(self._steps)) is None:
            return
        if due.first_step and any(map(_has_second_moments, optimizers)):
            norm = rule.metric_names.reading_of(state, "clipped_norm")
            self._reports.add_values(tensors, self._diagnosis.observe_first_step, norm + 0)
        if due.variances:
            self._look(tensors, self._diagnosis.check_running_variances, self._variances(modules))
        if due.moments or (due.float16_moments and self._has_float16_moments):
            moments = _moments(tensors, optimizers)
            self._has_float16_moments = any(m.dtype == torch.float16 for m in moments.values())
            self._look(tensors, self._check_moments, moments)
        if due.bound:
            for layout, shares in rule.shares_far_over(state):
                check = functools.partial(self._diagnosis.check_bound, layout)
                self._reports.add_values(tensors, _with_a_list(check), shares + 0)

    def _check_moments(self, names: Sequence[str], sizes: Sequence[float]) -> None:
        bad = [name for name, size in zip(names, sizes, strict=True) if not math.isfinite(size)]
        self._diagnosis.check_moments(bad, is_float16=self._has_float16_moments)

    def _look(
        self, tensors: StepTensors, check: Callable[..., None], by_name: dict[str, Tensor]
    ) -> None:
        if by_name:
            # The largest element, since the squares of finite ones could overflow.
            with torch.no_grad(), without_numpy_warnings(tensors.ops):
                sizes = tensors.ops.kernels.norms(list(by_name.values()), torch.inf)
            report = _with_a_list(functools.partial(check, list(by_name)))
            self._reports.add_values(tensors, report, sizes)

    def _variances(self, modules: Sequence[nn.Module]) -> dict[str, Tensor]:
        if list(modules) != [known() for known in self._modules]:
            self._modules = [weakref.ref(module) for module in modules]
            self._batch_norms = weakref.WeakValueDictionary(
                (f"{name}.running_var".removeprefix("."), layer)
                for name, layer in _named_layers(modules)
                if isinstance(getattr(layer, "running_var", None), Tensor)
            )
        found = {name: own_part(layer.running_var) for name, layer in self._batch_norms.items()}
        return {name: part for name, part in found.items() if not (part is None or part.is_meta)}


def _named_layers(modules: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Several modules may use the same names, so theirs begin with the module's position."""
    for position, module in enumerate(modules):
        yield from module.named_modules(prefix=str(position) if len(modules) > 1 else "")


def _moments(tensors: StepTensors, optimizers: Sequence[Any]) -> dict[str, Tensor]:
    """DeepSpeed's optimizers step master copies, which may each hold many of the tensors."""
    listings = Counter(map(id, tensors.owners))
    positions = {id(owner): i for i, owner in enumerate(tensors.owners) if listings[id(owner)] == 1}
    states = [pair for each in optimizers for pair in getattr(each, "state", {}).items()]
    found = {}
    for number, (param, own) in enumerate(states):
        if not (isinstance(param, Tensor) and isinstance(own, dict)):
            continue
        position = positions.get(id(param))
        name = f"master weights {number}" if position is None else tensors.layout.describe(position)
        for key, value in own.items():
            if _is_plain_float(local := own_part(value)) and value.shape == param.shape:
                found[f"{key} of {name}"] = local
    return found


def _is_plain_float(value: Any) -> bool:
    """An optimizer's state may also be quantised, or no tensor at all."""
    return type(value) is Tensor and value.is_floating_point() and value.element_size() > 1


def _has_second_moments(optimizer: Any) -> bool:
    return any("betas" in group or "alpha" in group for group in optimizer.param_groups)


def _with_a_list(check: Callable[[Sequence[float]], None]) -> Callable[..., None]:
    return lambda *values: check(values)
