"""The stateful clipper for PyTorch."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clipcore import Rule
from clipcore_torch._attach import Handle, attach_copies
from clipcore_torch._integrations._attaching import attach
from clipcore_torch._integrations._join import share_histories_after_joins
from clipcore_torch._params._parameters import Parameters, collect_parameters
from clipcore_torch._runtime._base import BaseClipper, runtime_of
from clipcore_torch._runtime._runtime import OnEvent, Runtime


class Clipper(BaseClipper):
    """Applies a rule to parameters' gradients, in place.

    Args:
        rule: A rule from `clipcore`.
        process_group: Ranks that hold different tensors, such as pipeline stages. DDP, FSDP and
            DTensors need none.
        sharded: Name patterns of plain tensors that differ between ranks, such as experts, each
            with the process group whose ranks hold them. Those count as parts of one tensor.
        stacked: Name patterns of tensors whose first axis counts experts or layers. Each slice is
            then a tensor of its own, named as in `experts.w[3]`.
        fused: On CUDA, take a step of a norm rule in a few Triton kernels. They check themselves on
            first use. Where they cannot serve, a warning says why and plain operations clip.

    >>> import torch
    >>> import clipcore_torch
    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> clip = clipcore_torch.clip_norm(1.0)
    >>> clip([weight]), weight.grad
    (tensor(5.), tensor([0.6000, 0.8000]))
    """

    def __init__(
        self,
        rule: Rule,
        process_group: Any = None,
        *,
        sharded: Mapping[str, Any] | None = None,
        stacked: str | Sequence[str] = (),
        fused: bool = False,
    ) -> None:
        super().__init__(Runtime(rule, process_group, sharded, fused, stacked))
        share_histories_after_joins()

    def __call__(self, parameters: Parameters) -> Tensor:
        """Clip one step's gradients, and return their global norm before clipping.

        Args:
            parameters: A tensor, a module, or an iterable of tensors, modules, named parameters
                or an optimizer's parameter groups.
        """
        return self._runtime.clip(collect_parameters(parameters))

    def attach(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | nn.Module,
        model: nn.Module | None = None,
        on_event: OnEvent | None = None,
    ) -> Handle:
        """Clip inside every `optimizer.step()`, until the returned handle's `remove()`.

        Here `nonfinite="auto"` skips NaN or inf.

        Args:
            optimizer: An optimizer or a DeepSpeed engine. A list of optimizers shares one norm,
                one observation and one skip, in whatever order they step.
            model: It gives the parameters their names, and is needed under FSDP1.
            on_event: With a `monitor`, it is called with each event, on every rank, before the
                weights change. The host then waits for the device at every step.
        """
        self._runtime.check_on_event(on_event)
        if not (model is None or isinstance(model, nn.Module)):
            raise TypeError(
                f"model must be a torch.nn.Module or None, got {type(model).__name__}: the "
                "parameters come from the optimizer, and the model only gives them their names"
            )
        return Handle(attach(self, optimizer, model, on_event, saved_by=self))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._runtime.has_groups():
            raise TypeError("a process group cannot be pickled: save state_dict() instead")
        _, arguments, state = self._runtime.__reduce__()
        settings = {"fused": bool(self._runtime.fused), "stacked": self._runtime.slicer.patterns}
        own: dict[str, Any] = {name: value for name, value in settings.items() if value}
        return functools.partial(type(self), **own) if own else type(self), arguments, state

    def __setstate__(self, state: Any) -> None:
        self._runtime.__setstate__(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Clipper":
        build, arguments, state = self.__reduce__()
        copied: Clipper = build(*copy.deepcopy(arguments, memo))
        copied.__setstate__(state)
        memo[id(self)] = copied
        attach_copies(memo)
        return copied


def with_settings_of(
    clipper: BaseClipper, rule: Rule, stacked: str | Sequence[str] = ()
) -> Clipper:
    """A new clipper, without a history."""
    old = runtime_of(clipper)
    stacked = stacked or old.slicer.patterns
    new = Clipper(
        rule, old.process_group, sharded=dict(old.sharded), stacked=stacked, fused=bool(old.fused)
    )
    new.max_skipped_steps = old.max_skipped_steps
    return new
