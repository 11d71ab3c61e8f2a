"""The forms in which parameters may be passed, brought into one."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from clipcore._engine._layout import Layout, Shape, first_listings, unwrapped
from clipcore._errors import warn

Parameters: TypeAlias = Tensor | nn.Module | Iterable[Any]
_LAZY = nn.UninitializedParameter


class NamedParameters(NamedTuple):
    """Distinct parameters, in the order of their first listing."""

    params: list[Tensor]
    names: list[str] | None
    """None unless every parameter came with one."""
    aliases: list[tuple[str, int]]
    """The further names of tied parameters, each with its parameter's position."""
    modules: list[nn.Module]
    """Those that were passed. FSDP1's know how their parameters are sharded."""
    other_names: tuple[str, ...] = ()
    """Of the model's parameters that the optimizer does not have, but may get later."""

    def layout(self) -> Layout:
        shapes: tuple[Shape, ...]
        if torch.compiler.is_compiling():  # Sizes may be symbolic there.
            shapes = tuple([tuple([int(n) for n in param.shape]) for param in self.params])
        else:  # A lazy layer has no shape until it has run.
            shapes = tuple([None if type(p) is _LAZY else (*p.shape,) for p in self.params])
        names = None if self.names is None else tuple(self.names)
        aliases = tuple(self.aliases)
        return Layout(shapes, names, aliases, outputs_first=True, elsewhere=self.other_names)


def collect_parameters(parameters: Parameters) -> NamedParameters:
    """Flatten any accepted form. A parameter that comes again, as a tied one does, counts once."""
    every = NamedParameters([], [], [], [])
    _collect(parameters, every)
    params = every.params
    modules = every.modules
    names = every.names if every.names and len(every.names) == len(params) else None
    if len({id(param) for param in params}) == len(params):
        return NamedParameters(params, names, [], modules)
    firsts, slots = first_listings([id(param) for param in params])
    distinct = [params[i] for i in firsts]
    if names is None:
        return NamedParameters(distinct, None, [], modules)
    aliases = [(names[i], slot) for i, slot in enumerate(slots) if firsts[slot] != i]
    return NamedParameters(distinct, [names[i] for i in firsts], aliases, modules)


def named_by(model: nn.Module, found: NamedParameters) -> NamedParameters:
    """`found` with the names that it has in `model`. Any other parameter is named by position."""
    own = {id(param) for param in found.params}
    named = list(model.named_parameters(remove_duplicate=False))
    pairs = [pair for pair in named if id(pair[1]) in own]
    others: tuple[str, ...] = ()
    if len(pairs) < len(named):
        names = zip(named, unwrapped([name for name, _ in named]), strict=True)
        others = tuple(n for (name, p), bare in names if id(p) not in own for n in (name, bare))
    known = {id(param) for _, param in pairs}
    pairs += [(str(i), param) for i, param in enumerate(found.params) if id(param) not in known]  # type: ignore[misc]
    return collect_parameters(pairs)._replace(modules=[model], other_names=others)


def _collect(item: Any, into: NamedParameters) -> None:
    params = into.params
    names = into.names
    assert names is not None
    if isinstance(item, Tensor):
        params.append(item)
    elif isinstance(item, nn.Module):
        into.modules.append(item)
        _collect(item.named_parameters(remove_duplicate=False), into)
    elif isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
        names.append(item[0])
        _collect(item[1], into)
    elif isinstance(item, Mapping) and "params" in item:
        names.extend(item.get("param_names", ()))
        _collect(item["params"], into)
    elif isinstance(item, Mapping):
        _collect(item.items(), into)
    elif isinstance(item, Iterable) and not isinstance(item, str):
        for child in item:
            if isinstance(child, Tensor):  # The usual case, without the cost of a call.
                params.append(child)
            else:
                _collect(child, into)
    else:
        raise TypeError(
            "expected tensors, modules, named parameters or an optimizer's param_groups, got "
            f"{type(item).__name__}"
        )


def gradients_of(params: list[Tensor]) -> list[Tensor | None]:
    """Each parameter's gradient, with a warning if there never can be one."""
    grads = [param.grad for param in params]
    if not params:
        warn_when_traced_too(
            "no parameters were passed, so nothing was clipped: is the generator used up?"
        )
    elif not any(g is not None or p.requires_grad for p, g in zip(params, grads, strict=True)):
        warn_when_traced_too(
            "none of these tensors has or requires a gradient, so nothing was clipped: pass the "
            "parameters, not their .grad"
        )
    return grads


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_when_traced_too(message: str) -> None:
    warn(message)
