"""The public `Clipper`. Its `Runtime` does the work, and `_attach` ties it to optimizers."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clipcore import Rule
from clipcore._engine._layout import NO_STACKED_PART
from clipcore_torch._attach import Handle, attach_copies
from clipcore_torch._integrations import attach
from clipcore_torch._integrations._join import share_history_after_joins
from clipcore_torch._params import Parameters, collect_parameters
from clipcore_torch._runtime import OnEvent, Runtime


class Clipper:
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
        self._runtime = Runtime(rule, process_group, sharded, fused, stacked)
        share_history_after_joins(self._runtime)

    @property
    def rule(self) -> Rule:
        """The rule in use. Setting it changes the settings and keeps the history.

        The new rule must be one that could load this clipper's `state_dict()`. Otherwise setting it
        raises `StateError`, and nothing changes.
        """
        return self._runtime.rule

    @rule.setter
    def rule(self, rule: Rule) -> None:
        self._runtime.rule = rule

    @property
    def max_skipped_steps(self) -> int | None:
        """The number of skipped steps in a row that raises `FloatingPointError`, or None.

        The default is 100.
        """
        return self._runtime.max_skipped_steps

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        self._runtime.max_skipped_steps = count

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
        """Clip inside every `optimizer.step()`, until the returned handle's `remove()` is called.

        An attached clipper with `nonfinite="auto"` skips a step that has NaN or inf.

        Args:
            optimizer: An optimizer or a DeepSpeed engine. A list of optimizers shares one norm,
                one observation and one skip, in whatever order they step.
            model: The module that gives the parameters their names. FSDP1 needs it.
            on_event: A function that gets each event of the rule's `monitor`, on every rank, before
                the weights change. The host then waits for the device at every step.
        """
        self._runtime.check_on_event(on_event)
        if not (model is None or isinstance(model, nn.Module)):
            raise TypeError(
                f"model must be a torch.nn.Module or None, got {type(model).__name__}: the "
                "parameters come from the optimizer, and the model only gives them their names"
            )
        return Handle(attach(self, optimizer, model, on_event, saved_by=self))

    def observe_loss(self, loss: Tensor | float) -> None:
        """Pass on the unscaled loss of one micro-batch, without waiting for the device.

        A rule that needs the loss sees the mean over the step's calls and over all ranks. If there
        was no call, it sees what the closure of `step` returns. Other rules ignore the loss.
        """
        if self._runtime.wants_loss:
            self._runtime.losses.add(loss)

    def metrics(self) -> dict[str, Any]:
        """Return the last step's stats and the counts, as numbers, or in compiled code tensors."""
        if torch.compiler.is_compiling():
            return self._runtime.metric_tensors()
        return self._runtime.metrics()

    def events(self) -> list[dict[str, Any]]:
        """Return the events of the rule's `monitor`, oldest first. Raise if there is no monitor."""
        return self._runtime.events()

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the history and the counts, as JSON data that every adapter can load."""
        return self._runtime.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from saved state, or raise `StateError` and change nothing.

        Before its first step a clipper does not know its tensors, so it is that step which
        raises if per-tensor state belongs to other tensors.
        """
        self._runtime.load_state_dict(state_dict)

    def reset(self) -> None:
        """Forget the history and the counts."""
        self._runtime.reset()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.rule!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        runtime = self._runtime
        if runtime.has_groups:
            raise TypeError("a process group cannot be pickled: save state_dict() instead")
        _, arguments, state = runtime.__reduce__()
        settings = {"fused": bool(runtime.fused), "stacked": runtime.slicer.patterns}
        keywords: dict[str, Any] = {name: value for name, value in settings.items() if value}
        build = functools.partial(type(self), **keywords) if keywords else type(self)
        return build, arguments, state

    def __setstate__(self, state: Any) -> None:
        self._runtime.__setstate__(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Clipper":
        build, arguments, state = self.__reduce__()
        copied: Clipper = build(*copy.deepcopy(arguments, memo))
        copied.__setstate__(state)
        memo[id(self)] = copied
        attach_copies(memo)
        return copied

    def _rule_as_part(self) -> Rule:
        """Return the rule for use as a part of another, or raise if something would be lost."""
        if self._runtime.slicer.patterns:
            raise ValueError(NO_STACKED_PART)
        if self._runtime.has_groups:
            raise ValueError("a part has no process_group: give it to Clipper(whole_rule, ...)")
        return self._runtime.rule_as_part()


def copy_settings(clipper: Clipper, rule: Rule, stacked: str | Sequence[str] = ()) -> Clipper:
    """Return a clipper for `rule` that has the settings of `clipper`, and no history."""
    old = clipper._runtime
    stacked = stacked or old.slicer.patterns
    new = Clipper(
        rule, old.process_group, sharded=dict(old.sharded), stacked=stacked, fused=bool(old.fused)
    )
    new.max_skipped_steps = old.max_skipped_steps
    return new
