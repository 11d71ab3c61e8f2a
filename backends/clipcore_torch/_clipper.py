"""The stateful clipper for PyTorch."""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from clipcore import Array, Rule
from clipcore._adapter import (
    NONFINITE_MESSAGE,
    UNKNOWN,
    Layout,
    Outcome,
    Policy,
    State,
    StatefulClipper,
    Update,
    UpdateOutcome,
    bind,
    cast_state,
    metrics,
    policy_of,
)
from clipcore_torch._attach import Handle, OnEvent, attach, attach_copies
from clipcore_torch._bounding import Bounding
from clipcore_torch._call import Call, distributed_call, is_distributed, local_call, returned_norm
from clipcore_torch._deepspeed._engine import attach_to_engine
from clipcore_torch._deepspeed._internals import find_engine
from clipcore_torch._fused._step import Stepper
from clipcore_torch._guard import Clipped
from clipcore_torch._internals import after_each_join, assert_on_device, foreach_copy_
from clipcore_torch._join import share_histories
from clipcore_torch._kernels import TorchArrays, statistics_dtype
from clipcore_torch._losses import Losses
from clipcore_torch._ops import is_on_host, quietly
from clipcore_torch._optimizers import stepping_optimizers
from clipcore_torch._parameters import Listed, Parameters, gradients, listed
from clipcore_torch._reports import Reports
from clipcore_torch._sharding import checked_groups, refuse_plain_shards, set_up_stages

_BY_ID: "weakref.WeakValueDictionary[int, Clipper]" = weakref.WeakValueDictionary()


class Clipper(StatefulClipper):
    """Applies a rule to parameters' gradients, in place.

    Args:
        rule: A rule from `clipcore`.
        process_group: Ranks that hold different tensors, such as pipeline stages. DDP, FSDP and
            DTensors need none.
        sharded: Name patterns of plain tensors that differ between ranks, such as experts, each
            with the process group whose ranks hold them. Those count as parts of one tensor.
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

    _state: State
    _host_state: State

    def __init__(
        self,
        rule: Rule,
        process_group: Any = None,
        *,
        sharded: Mapping[str, Any] | None = None,
        fused: bool = False,
    ) -> None:
        super().__init__(rule)
        self._sharded = checked_groups(sharded)
        self._stepper = Stepper(fused)
        self._device = torch.device("cpu")
        _BY_ID[id(self)] = self
        self._process_group = process_group
        self._names_on_all_stages: tuple[str, ...] | None = None
        self._first_param_id = 0
        self._reports, self._losses = Reports(), Losses()

    def __call__(self, parameters: Parameters) -> Tensor:
        """Clip one step's gradients, and return their global norm before clipping.

        Args:
            parameters: A tensor, a module, or an iterable of tensors, modules, named parameters
                or an optimizer's parameter groups.
        """
        policy = policy_of(self._rule, self._needs, "call clip.attach(optimizer) once instead")
        found = listed(parameters)
        if not found.params and self._process_group is None:
            gradients([])
            return torch.zeros(())
        call, outcome = self._clip(found, policy)
        if not torch.compiler.is_compiling():
            self._reports.add(self._reporter, call, policy, outcome, at_once=policy.raises)
        elif policy.raises:
            assert_on_device(torch.as_tensor(~outcome.bad[0]), NONFINITE_MESSAGE)
        return returned_norm(call, outcome.norm)

    def attach(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | nn.Module,
        model: nn.Module | None = None,
        on_event: OnEvent | None = None,
    ) -> Handle:
        """Clip inside every `optimizer.step()`, until the returned handle's `remove()`.

        Here `nonfinite="auto"` skips a bad step.

        Args:
            optimizer: An optimizer or a DeepSpeed engine. A list of optimizers shares one norm,
                one observation and one skip, in whatever order they step.
            model: It gives the parameters their names, and is needed under FSDP1.
            on_event: With a `monitor`, it is called with each event, on every rank, before the
                weights change. The host then waits for the device at every step.
        """
        if on_event is not None:
            self._recording()  # It raises if there is no monitor.
            if not callable(on_event):
                raise TypeError(f"on_event must be a function of one event, got {on_event!r}")
        if (engine := find_engine(optimizer, model)) is not None:
            return attach_to_engine(self, engine, on_event)
        stepping = stepping_optimizers(optimizer, may_skip=self._policy.may_skip)
        return attach(self, stepping, model, on_event)

    def observe_loss(self, loss: Tensor | float) -> None:
        """Call it once for each micro-batch, with the unscaled loss. It waits for no device.

        A rule that needs the loss sees the mean over the step's calls and over all ranks. Without
        any, it sees what the closure of `step` returns. Other rules ignore it.
        """
        if self._needs.loss:
            self._losses.observe(loss)

    def metrics(self) -> dict[str, Any]:
        """The last step's readings and the counts, as numbers; as tensors in compiled code."""
        return self._metric_tensors() if torch.compiler.is_compiling() else super().metrics()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._process_group is not None or self._sharded:
            raise TypeError("a process group cannot be pickled: save state_dict() instead")
        build, *rest = super().__reduce__()
        return (functools.partial(build, fused=True) if self._stepper.fused else build, *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Clipper":
        build, arguments, state = self.__reduce__()
        copied: Clipper = build(*copy.deepcopy(arguments, memo))
        copied.__setstate__(state)
        memo[id(self)] = copied
        attach_copies(memo)
        return copied

    def _change_rule(self, rule: Rule) -> None:
        super()._change_rule(rule)
        self._names_on_all_stages = None

    def _rule_alone(self) -> Rule:
        if self._process_group is not None or self._sharded:
            raise ValueError("a part has no process_group: give it to Clipper(whole_rule, ...)")
        return super()._rule_alone()

    def _metric_tensors(self, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """The metrics without a wait for the device. There are none before the first step."""
        if self._unplaced is not None and not torch.compiler.is_compiling():
            return {}
        return metrics(TorchArrays(self._device).xp, self._state, lambda a: a.to(dtype, copy=True))

    def _take_peak(self) -> tuple[float, int] | None:
        """The largest norm since the last call, and its step. It waits for the device."""
        self._reports.read()
        return self._reporter.take_peak(self.metrics()["steps"])

    def _twin(self) -> "Clipper":
        """With the same settings, and no history."""
        sharded, fused = dict(self._sharded), self._stepper.fused
        twin = Clipper(self._rule, self._process_group, sharded=sharded, fused=fused)
        twin.max_skipped_steps = self.max_skipped_steps
        return twin

    def _needs_names(self) -> bool:
        return self._needs.layout or bool(self._sharded)

    def _clip_before_step(
        self, found: Listed, loss: object, on_event: OnEvent | None, *, kernel_can_skip: bool
    ) -> Clipped:
        """Clip for an attached optimizer."""
        call, outcome = self._clip(found, self._policy, loss)
        skip = self._announce(call, outcome, on_event, kernel_can_skip=kernel_can_skip)
        if not self._needs.update:
            return Clipped(skip)

        def find_weights() -> list[Tensor]:
            if not call.ops.ranks.has_shards:
                return call.weights
            return distributed_call(found, self._process_group, self._sharded).weights

        return Clipped(skip, functools.partial(self._bounding, call, find_weights))

    def _check_engine(self, layout: Layout) -> None:
        if self._process_group is not None or self._sharded:
            raise ValueError("DeepSpeed's shards are found without process_group and sharded")
        bind(self._rule, layout)

    def _clip_in_engine(
        self, call: Call, masters: Callable[[], Call], on_event: OnEvent | None
    ) -> Clipped:
        """Clip the gradients that an engine holds. Its optimizer steps the weights of `masters`."""
        self._prepare(call.layout if self._needs.layout else UNKNOWN, call.device)
        outcome = self._step(call, self._policy, None)
        skip = self._announce(call, outcome, on_event, kernel_can_skip=False)
        if not self._needs.update:
            return Clipped(skip)
        return Clipped(skip, lambda: self._bounding(masters(), lambda: masters().weights))

    def _announce(
        self, call: Call, outcome: Outcome, on_event: OnEvent | None, *, kernel_can_skip: bool
    ) -> bool | Tensor:
        """Tell the user of the step, and return whether it is to be skipped."""
        policy = self._policy
        by_kernel = policy.may_skip and kernel_can_skip
        must_wait = policy.raises or (policy.may_skip and not by_kernel)
        # First, since the report may raise.
        if on_event is not None and outcome.is_event is not None and outcome.is_event[0]:
            recording = self._recording()
            on_event(*recording.events(after_step=recording.last_step - 1))
        skipped = self._reports.add(self._reporter, call, policy, outcome, at_once=must_wait)
        return torch.as_tensor(outcome.skip)[0] if by_kernel else skipped

    def _bounding(self, call: Call, find_weights: Callable[[], list[Tensor]]) -> Bounding:
        state = self._host_state if is_on_host(call.ops) else self._state

        def keep(outcome: UpdateOutcome) -> None:
            self._write_whole(functools.partial(_overwrite, state, outcome.state))
            self._reports.add_update(self._reporter, call, self._policy, outcome.bad)

        start = functools.partial(Update, call.ops, self._bound, state)
        return Bounding(call, start, keep, find_weights)

    def _clip(self, found: Listed, policy: Policy, loss: object = None) -> tuple[Call, Outcome]:
        is_eager = not torch.compiler.is_compiling()
        if is_eager and self._unplaced is not None and not self._sharded:
            refuse_plain_shards(found, self._process_group)
        if self._sharded or is_distributed(found, self._process_group):
            result: tuple[Call, Outcome] = self._clip_distributed(found, policy, loss)
            return result
        call = local_call(found, with_layout=self._needs.layout)
        self._first_param_id = id(found.params[0]) if found.params else 0
        if is_eager:
            self._prepare(call.layout, call.device, found)
        else:
            _prepare_while_tracing(id(self), tuple(call.layout), call.device)
            # Reading these makes torch.compile guard on them, and so prepare again if they change.
            assert self._layout == call.layout
            assert self._device == call.device
        return call, self._step(call, policy, loss)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _clip_distributed(
        self, found: Listed, policy: Policy, loss: object
    ) -> tuple[Call, Outcome]:
        call = distributed_call(found, self._process_group, self._sharded)
        prepare = functools.partial(self._prepare, device=call.device, found=found)
        if not self._needs.layout:
            prepare(UNKNOWN)
        elif self._process_group is None:
            prepare(call.layout)
        elif self._names_on_all_stages is None:
            self._names_on_all_stages = set_up_stages(call.layout, self._process_group, prepare)
        else:  # Without a collective, because only this stage may have new tensors.
            prepare(call.layout._replace(elsewhere=self._names_on_all_stages))
        return call, self._step(call, policy, loss)

    def _prepare(self, layout: Layout, device: torch.device, found: Listed | None = None) -> None:
        self._finish_write()
        if device != self._device:
            state = self._state_in_numpy()
            self._device = device
            if self._unplaced is None:
                self._store(state)
        is_unnamed = self._needs.same_tensors and layout.names is None
        has_params = found is not None and len(found.params) == len(layout.shapes)
        self._bind(layout, found.params if found and is_unnamed and has_params else None)

    def _step(self, call: Call, policy: Policy, from_closure: object) -> Outcome:
        on_host = is_on_host(call.ops)
        state = self._host_state if on_host else self._state
        with torch.no_grad(), quietly(call.ops):
            loss = self._losses.take_mean(call, from_closure) if self._needs.loss else None
            outcome = self._stepper.step(call, self._bound, policy, state, loss)
            outcome.gradients.written()
            if torch.compiler.is_compiling():
                _overwrite(state, outcome.state)
            else:
                self._write_whole(functools.partial(_overwrite, state, outcome.state))
        return outcome

    def _native_state(self) -> State:
        return self._state

    def _to_numpy(self, array: Tensor) -> Array:
        return array.cpu().numpy()

    def _store(self, state: State) -> None:
        is_double = statistics_dtype(self._device) == torch.float64
        arrays = cast_state(state, np.float64 if is_double else np.float32)
        self._reports.forget()
        with torch.inference_mode(False):
            tensors = arrays.map(lambda array: torch.from_numpy(array).to(self._device))
        if self._unplaced is None and _are_alike(self._state, tensors):
            # In place, because a captured CUDA graph keeps the addresses.
            self._write_whole(functools.partial(_overwrite, self._state, tensors))
            arrays, tensors = (_holding(s, arrays) for s in (self._host_state, self._state))
        # On the CPU the tensors share the arrays' memory, so eager and compiled calls can mix.
        self._host_state, self._state = arrays, tensors


def _overwrite(state: State, new: State) -> None:
    # On an accelerator, the arrays of one dtype share a kernel.
    by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for old, array in zip(state.arrays(), new.arrays(), strict=True):
        if old is array:
            continue
        if not isinstance(old, Tensor):
            old[...] = array
        elif torch.compiler.is_compiling():
            old.copy_(array)
        else:
            by_dtype.setdefault(old.dtype, []).append((old, array))
    for pairs in by_dtype.values():
        foreach_copy_([old for old, _ in pairs], [array for _, array in pairs])


def _are_alike(first: State, second: State) -> bool:
    mine, theirs = ([(a.shape, a.device) for a in state.arrays()] for state in (first, second))
    return mine == theirs


def _holding(old: State, new: State) -> State:
    """`new`, with the arrays of `old`."""
    arrays = iter(old.arrays())
    return new.map(lambda _: next(arrays))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare_while_tracing(key: int, layout: tuple[Any, ...], device: torch.device) -> None:
    """torch.compile runs this at once, so that the second step needs no new trace."""
    # Older releases of PyTorch pass only constants to such a function.
    _BY_ID[key]._prepare(Layout(*layout), device)


if dist.is_available():
    after_each_join(lambda model, source: share_histories(_BY_ID.values(), model, source))
