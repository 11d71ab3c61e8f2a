"""Finds the tensors that a step works on, with their names and their sharding.

This module brings every form in which a user may pass parameters into one, `NamedParameters`.

- `_sharding` finds this rank's part of each of them, and the ranks that hold the rest.
- `_tensors` makes the `StepTensors` that a step takes, and slices stacked tensors.
- `_setup_checks` refuses set-ups that would silently clip nothing, or clip wrongly.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clipcore._engine._layout import Layout, Shape, find_unique, strip_wrappers
from clipcore._errors import warn
from clipcore._ops._ranks import Split

Parameters: TypeAlias = Tensor | nn.Module | Iterable[Any]


class NamedParameters(NamedTuple):
    """Distinct parameters, in the order in which each was first listed."""

    params: list[Tensor]
    names: list[str] | None
    """A name for each parameter, or None unless every parameter came with one."""
    aliases: list[tuple[str, int]]
    """The further names of tied parameters, each with its parameter's position."""
    modules: list[nn.Module]
    """The modules that were passed. With FSDP1, only they know how the parameters are sharded."""
    other_names: tuple[str, ...] = ()
    """The names of the model's parameters that the optimizer does not have, but may get later."""

    def layout(self) -> Layout:
        shapes: tuple[Shape, ...]
        if torch.compiler.is_compiling():  # The sizes may be symbolic.
            shapes = tuple([tuple([int(n) for n in param.shape]) for param in self.params])
        else:
            lazy = nn.UninitializedParameter  # A lazy layer has no shape until it has run.
            shapes = tuple([None if type(p) is lazy else (*p.shape,) for p in self.params])
        names = None if self.names is None else tuple(self.names)
        return Layout(
            shapes, names, tuple(self.aliases), outputs_first=True, elsewhere=self.other_names
        )


class Shard(NamedTuple):
    """This rank's part of one tensor of the model. The part may be all of it, or empty."""

    owner: Tensor
    """The parameter that an optimizer has for the tensor. With FSDP1 it can hold several."""
    weight: Tensor
    grad: Tensor | None
    name: str | None
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    split: Split
    """The process groups over which the tensor is divided, each with the axis if it is known."""
    groups: Sequence[dist.ProcessGroup] = ()
    """All process groups that hold the tensor, including those whose ranks have copies."""
    aliases: Sequence[str] = ()


def whole_shard(parameters: NamedParameters, position: int) -> Shard:
    """Describe the parameter at `position` as one that no other rank has a part of."""
    param = parameters.params[position]
    name = parameters.names[position] if parameters.names else None
    aliases = [alias for alias, target in parameters.aliases if target == position]
    return Shard(param, param, param.grad, name, tuple(param.shape), {}, (), aliases)


def collect_parameters(parameters: Parameters) -> NamedParameters:
    """Flatten tensors, modules, named parameters or `param_groups`. Tied parameters count once."""
    params: list[Tensor] = []
    given_names: list[str] = []
    modules: list[nn.Module] = []
    _collect(parameters, params, given_names, modules)
    names = given_names if given_names and len(given_names) == len(params) else None
    if len({id(param) for param in params}) == len(params):
        return NamedParameters(params, names, [], modules)
    firsts, targets = find_unique([id(param) for param in params])
    distinct = [params[i] for i in firsts]
    if names is None:
        return NamedParameters(distinct, None, [], modules)
    aliases = [(names[i], target) for i, target in enumerate(targets) if firsts[target] != i]
    return NamedParameters(distinct, [names[i] for i in firsts], aliases, modules)


def _collect(item: Any, params: list[Tensor], names: list[str], modules: list[nn.Module]) -> None:
    """Append the parameters, names and modules in `item` to the three lists."""
    if isinstance(item, Tensor):
        params.append(item)
    elif isinstance(item, nn.Module):
        modules.append(item)
        _collect(item.named_parameters(remove_duplicate=False), params, names, modules)
    elif isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
        names.append(item[0])
        _collect(item[1], params, names, modules)
    elif isinstance(item, Mapping) and "params" in item:
        names.extend(item.get("param_names", ()))
        _collect(item["params"], params, names, modules)
    elif isinstance(item, Mapping):
        _collect(item.items(), params, names, modules)
    elif isinstance(item, Iterable) and not isinstance(item, str):
        for child in item:
            if isinstance(child, Tensor):  # This is the usual case, so save the call.
                params.append(child)
            else:
                _collect(child, params, names, modules)
    else:
        raise TypeError(
            "expected tensors, modules, named parameters or an optimizer's param_groups, got "
            f"{type(item).__name__}"
        )


def name_parameters(model: nn.Module, parameters: NamedParameters) -> NamedParameters:
    """Give the parameters their names in `model`. One that is not in it is named by position."""
    given_ids = {id(param) for param in parameters.params}
    in_model = list(model.named_parameters(remove_duplicate=False))
    pairs: list[tuple[str, Tensor]] = [(n, p) for n, p in in_model if id(p) in given_ids]
    other_names: list[str] = []
    if len(pairs) < len(in_model):
        bare_names = strip_wrappers([name for name, _ in in_model])
        for (name, param), bare_name in zip(in_model, bare_names, strict=True):
            if id(param) not in given_ids:
                other_names += (name, bare_name)
    named_ids = {id(param) for _, param in pairs}
    pairs += [(str(i), p) for i, p in enumerate(parameters.params) if id(p) not in named_ids]
    return collect_parameters(pairs)._replace(modules=[model], other_names=tuple(other_names))


def get_gradients(params: list[Tensor]) -> list[Tensor | None]:
    """Return each parameter's gradient, and warn if none of them can ever have one."""
    grads = [param.grad for param in params]
    if not params:
        warn_even_if_compiling(
            "no parameters were passed, so nothing was clipped: is the generator used up?"
        )
    elif not any(g is not None or p.requires_grad for p, g in zip(params, grads, strict=True)):
        warn_even_if_compiling(
            "none of these tensors has or requires a gradient, so nothing was clipped: pass the "
            "parameters, not their .grad"
        )
    return grads


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_even_if_compiling(message: str) -> None:
    """Warn without breaking the graph. Under `torch.compile`, this runs once, during tracing."""
    warn(message)
