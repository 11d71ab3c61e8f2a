"""Keras on JAX, where a step is a pure function and the compiler handles sharding."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import keras

from clipcore._backend import Backend
from clipcore._types import Array, Policy, Tensor
from clipcore._xla import XlaBackend, cond
from clipcore_keras._engine import Action, Engine, Variables
from clipcore_keras._transformer import GradientTransformer

T = TypeVar("T")


def _is_traced(flag: Any) -> bool:
    return isinstance(flag, jax.core.Tracer)


class _Scaled(NamedTuple):
    """A product that is traced where it is used: in the update's branch, where it can fuse."""

    shape: tuple[int, ...]
    compute: Callable[[], Array]


def _array(grad: Tensor) -> Array:
    if isinstance(grad, _Scaled):
        return grad.compute()
    return None if grad is None else jnp.asarray(grad)


class _JaxBackend(XlaBackend):
    _doubt: Any = None

    def stored(self, tensor: Tensor) -> Array:
        return _array(tensor)

    def dense(self, tensor: Tensor) -> Array:
        return _array(tensor)

    def _multiplied(self, grad: Tensor, factors: Array) -> Tensor:
        return _Scaled(grad.shape, lambda: Backend._multiplied(self, grad, factors))

    def branch(self, flag: Any, if_set: Callable[[], T], if_clear: Callable[[], T]) -> T:
        self._doubt = flag
        chosen = cond(jax, flag, if_set, if_clear)
        self._doubt = None
        return chosen

    def careful_norm(self, pieces: Iterable[Array], p: Any) -> Array:
        def norm() -> Array:
            return Backend.careful_norm(self, pieces, p)

        if self._doubt is None:
            return norm()
        # XLA allocates a branch's scratch memory at every step, taken or not. With a branch for
        # each tensor that is the size of the largest gradient, not of them all.
        return cond(jax, self._doubt, norm, lambda: jnp.zeros((), self.dtype))


class JaxEngine(Engine):
    def check_policy(self, policy: Policy) -> None:
        if policy == "raise":
            raise ValueError(
                "nonfinite='raise' cannot be honoured on Keras's JAX back end: use 'skip', and "
                "raise in a callback when metrics()['nonfinite_steps'] is above 0"
            )

    def state_dtype(self, variables: Variables) -> str:
        return str(jax.dtypes.canonicalize_dtype(super().state_dtype(variables)))

    def to_numpy(self, variable: Any) -> Array:
        try:
            return super().to_numpy(variable)
        except TypeError as error:
            raise RuntimeError(
                "during an epoch on JAX, Keras takes the values out of its variables: in a "
                "callback, reach the clipper through self.model.optimizer, which puts them back"
            ) from error

    def clip(
        self, clipper: GradientTransformer, grads: list[Tensor], variables: Variables
    ) -> tuple[list[Tensor], Any]:
        state = clipper._native_state().map(lambda variable: variable.value)
        arrays = [*map(_array, grads)]
        ops = _JaxBackend(jax, state.readings.dtype)
        outcome = clipper._step(ops, state, arrays, [variable.value for variable in variables])
        if not _is_traced(outcome.skip):
            clipper._witness(
                clipper._policy, bad=bool(outcome.bad[0]), skipped=bool(outcome.skip[0])
            )
        return outcome.grads, ~outcome.skip[0]

    def update(self, optimizer: Any, grads: list[Tensor], variables: Variables) -> None:
        super().update(optimizer, [*map(_array, grads)], variables)

    def when(self, flag: Any, action: Action, touched: Variables) -> None:
        if not _is_traced(flag):
            return cond(jax, flag, action, lambda: None)
        old = [variable.value for variable in touched]

        def changed() -> list[Array]:
            with keras.StatelessScope(list(zip(touched, old, strict=True))) as scope:
                action()
            return [scope.get_current_value(variable) for variable in touched]

        # Selecting old or new values instead makes XLA copy the optimizer's slots at every step.
        new = cond(jax, flag, changed, lambda: old)
        for variable, value in zip(touched, new, strict=True):
            variable.assign(value)
