"""Every use of a part of JAX that is not public or that differs between releases."""

import contextlib
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax


def varying_axes(array: object) -> frozenset[Hashable]:
    """The mesh axes along which JAX knows an array to differ. Empty where it keeps no track."""
    aval = jax.typeof(array) if hasattr(jax, "typeof") else None
    if (kind := getattr(aval, "manual_axis_type", None)) is not None:
        return frozenset(kind.varying)
    return frozenset(getattr(aval, "vma", ()))


def outside_any_mesh() -> contextlib.AbstractContextManager[object]:
    """Under `jax.set_mesh`, nothing can be computed on one device's shard."""
    is_set = hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if is_set else contextlib.nullcontext()


class Stepped(NamedTuple):
    updates: Any
    state: Any
    updates_again: Any
    """None, or the same values, which XLA computes anew instead of storing them."""


def step_with_state_replaced(
    step: Callable[[], tuple[Any, Any]], replace: Callable[[Any], Any], *, twice: bool
) -> Stepped:
    """`updates, state = step()` and then `state = replace(state)`, but the updates come from that.

    Updates that come from a state which is not kept make XLA hold the old and the new one at once,
    which triples the time of Adam on a CPU.
    """
    traced, shapes = jax.make_jaxpr(step, return_shape=True)()
    whole = traced.jaxpr
    count = len(jax.tree.leaves(shapes[0]))
    results = jax.core.eval_jaxpr(whole, traced.consts)
    updates, state = jax.tree.unflatten(jax.tree.structure(shapes), results)
    state = replace(state)
    if whole.effects:  # They must not happen twice.
        return Stepped(updates, state, None)

    # The same program, with the state's arrays as inputs. XLA drops what it repeats.
    made = {id(eqn.outvars[0]) for eqn in whole.eqns if len(eqn.outvars) == 1}
    pairs = zip(whole.outvars[count:], jax.tree.leaves(state), strict=True)
    cut = {id(v): (v, new) for v, new in pairs if id(v) in made and jax.typeof(new) == v.aval}
    rest = whole.replace(
        constvars=[*whole.constvars, *(variable for variable, _ in cut.values())],
        eqns=[eqn for eqn in whole.eqns if not any(id(v) in cut for v in eqn.outvars)],
    )

    def updates_from(arrays: list[Any]) -> Any:
        leaves = jax.core.eval_jaxpr(rest, [*traced.consts, *arrays])[:count]
        return jax.tree.unflatten(jax.tree.structure(shapes[0]), leaves)

    arrays = [new for _, new in cut.values()]
    updates = updates_from(arrays)
    if not twice or _is_costly(whole):
        return Stepped(updates, state, None)
    return Stepped(updates, state, updates_from(jax.lax.optimization_barrier(arrays)))


def _is_costly(program: Any) -> bool:
    """Whether it multiplies matrices or loops, as Muon and Shampoo do."""
    for eqn in program.eqns:
        inner = [each for each in jax.tree.leaves(eqn.params) if hasattr(each, "eqns")]
        if eqn.primitive.name in ("dot_general", "scan", "while") or any(map(_is_costly, inner)):
            return True
    return False


def settings_in(optimizer: object, transformation: str, setting: str) -> list[Any]:
    """Find an argument of each part of one kind. optax keeps it only in the closure of `update`."""
    waiting = [getattr(optimizer, "update", None)]
    seen = set()
    found = []
    for node in waiting:
        if id(node) in seen:
            continue
        seen.add(id(node))
        if inspect.isfunction(node):
            inner = _closed_over(node)
            if node.__qualname__.startswith(f"{transformation}.") and setting in inner:
                found.append(inner[setting])
            waiting += inner.values()
        elif inspect.ismethod(node):  # As of MultiSteps.
            waiting += getattr(node.__self__, "__dict__", {}).values()
        elif isinstance(node, tuple | list | dict):
            waiting += node.values() if isinstance(node, dict) else node
    return found


def _closed_over(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been set.
            found[name] = cell.cell_contents
    return found
