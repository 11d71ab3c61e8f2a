"""Every use of a part of JAX or optax that is not public, or that differs between releases."""

import contextlib
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax


def get_varying_axes(array: object) -> frozenset[Hashable]:
    """Return the mesh axes along which JAX knows an array to vary, if it keeps track of that."""
    aval = jax.typeof(array) if hasattr(jax, "typeof") else None
    if (axis_type := getattr(aval, "manual_axis_type", None)) is not None:
        return frozenset(axis_type.varying)
    return frozenset(getattr(aval, "vma", ()))


def leave_mesh() -> contextlib.AbstractContextManager[object]:
    """Return a context without the mesh of `jax.set_mesh`, so that one shard can be computed on."""
    is_set = hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if is_set else contextlib.nullcontext()


def step_with_state_replaced(
    step: Callable[[], tuple[Any, Any]], replace: Callable[[Any], Any], *, recompute: bool
) -> tuple[Any, Any, Any]:
    """Run `updates, state = step()` and `state = replace(state)`, as one rewritten program.

    In that program the updates are computed from the replaced state. If they came from a state
    that is not kept, XLA would hold the old and the new state at once, which triples the time of
    Adam on a CPU.

    Returns:
        The updates, the state, and the updates a second time or None. XLA computes the second ones
        again, so a caller that needs the updates twice does not make XLA store them. They are None
        unless `recompute` is set and the optimizer is cheap.
    """
    traced, shapes = jax.make_jaxpr(step, return_shape=True)()
    program = traced.jaxpr
    update_count = len(jax.tree.leaves(shapes[0]))
    results = jax.core.eval_jaxpr(program, traced.consts)
    updates, state = jax.tree.unflatten(jax.tree.structure(shapes), results)
    state = replace(state)
    if program.effects:  # Effects, such as printing, must not happen twice.
        return updates, state, None

    # Make the same program, but with the state's arrays as inputs. XLA drops what it repeats.
    computed = {id(eqn.outvars[0]) for eqn in program.eqns if len(eqn.outvars) == 1}
    state_outputs = zip(program.outvars[update_count:], jax.tree.leaves(state), strict=True)
    inputs = {
        id(variable): (variable, array)
        for variable, array in state_outputs
        if id(variable) in computed and jax.typeof(array) == variable.aval
    }
    rewritten = program.replace(
        constvars=[*program.constvars, *(variable for variable, _ in inputs.values())],
        eqns=[eqn for eqn in program.eqns if not any(id(out) in inputs for out in eqn.outvars)],
    )

    def compute_updates(arrays: list[Any]) -> Any:
        leaves = jax.core.eval_jaxpr(rewritten, [*traced.consts, *arrays])[:update_count]
        return jax.tree.unflatten(jax.tree.structure(shapes[0]), leaves)

    arrays = [array for _, array in inputs.values()]
    updates = compute_updates(arrays)
    if not recompute or _is_costly(program):
        return updates, state, None
    return updates, state, compute_updates(jax.lax.optimization_barrier(arrays))


def _is_costly(program: Any) -> bool:
    """Return whether a program multiplies matrices or loops, as Muon and Shampoo do."""
    for eqn in program.eqns:
        inner = [param for param in jax.tree.leaves(eqn.params) if hasattr(param, "eqns")]
        if eqn.primitive.name in ("dot_general", "scan", "while") or any(map(_is_costly, inner)):
            return True
    return False


def find_arguments(optimizer: object, transformation: str, argument: str) -> list[Any]:
    """Return one argument of each part of an optimizer that the named optax function has made."""
    return [
        closure[argument]
        for function, closure in list_closures(optimizer)
        if function.__qualname__.startswith(f"{transformation}.") and argument in closure
    ]


def list_closures(optimizer: object) -> list[tuple[Any, dict[str, Any]]]:
    """Return each function that an optimizer refers to, with its closure.

    optax keeps the arguments of its transformations only there.
    """
    queue = [getattr(optimizer, "update", None), getattr(optimizer, "init", None)]
    visited = set()
    closures = []
    for node in queue:
        if id(node) in visited:
            continue
        visited.add(id(node))
        if inspect.isfunction(node):
            closures.append((node, closure := _read_closure(node)))
            queue += closure.values()
        elif inspect.ismethod(node):  # `MultiSteps` is a class.
            queue += getattr(node.__self__, "__dict__", {}).values()
        elif isinstance(node, tuple | list | dict):
            queue += node.values() if isinstance(node, dict) else node
    return closures


def _read_closure(function: Any) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been set.
            variables[name] = cell.cell_contents
    return variables
