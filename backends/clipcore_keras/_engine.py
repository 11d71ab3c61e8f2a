"""What differs between Keras's back ends: how a rule runs, and how a step is left out."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras

from clipcore._types import Array, Policy, Tensor

if TYPE_CHECKING:
    from clipcore_keras._transformer import GradientTransformer

Action = Callable[[], None]
Variables = Sequence[Any]


class Engine(abc.ABC):
    """Lists of gradients have a place for each variable, with None where there is none."""

    @abc.abstractmethod
    def clip(
        self, clipper: "GradientTransformer", grads: list[Tensor], variables: Variables
    ) -> tuple[list[Tensor], Any]:
        """Run one clipper. Returns the gradients, and a flag that lets the optimizer step."""

    @abc.abstractmethod
    def when(self, flag: Any, action: Action, touched: Variables) -> None:
        """Run `action` if `flag` is set. `touched` holds every variable that it reads or writes."""

    def check_policy(self, policy: Policy) -> None:
        """Refuse a policy that can never be honoured here."""
        return

    def check_variables(self, variables: Variables) -> None:
        """Refuse variables whose gradients cannot be measured here."""
        return

    def state_dtype(self, variables: Variables) -> str:
        is_double = any(keras.backend.standardize_dtype(v.dtype) == "float64" for v in variables)
        return "float64" if is_double else "float32"

    def to_numpy(self, variable: Any) -> Array:
        return keras.ops.convert_to_numpy(variable.value)

    def building(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def run(self, step: Action) -> None:
        """Run the whole of a step."""
        step()

    def aggregated(self, grads: list[Tensor]) -> list[Tensor]:
        """The gradients of the whole batch, where each replica has computed a share."""
        return grads

    def writable(self, grads: list[Tensor], variables: Variables) -> list[Tensor]:
        """The gradients, such that `clip` changes nothing that belongs to the caller."""
        return grads

    def update(self, optimizer: Any, grads: list[Tensor], variables: Variables) -> None:
        """Step a stock optimizer on gradients that are aggregated already."""
        optimizer.apply(grads, variables)


def current_engine() -> Engine:
    """Only the framework that Keras runs on is imported."""
    name = keras.backend.backend()
    if name == "tensorflow":
        from clipcore_keras._tensorflow import TensorFlowEngine

        return TensorFlowEngine()
    if name == "jax":
        from clipcore_keras._jax import JaxEngine

        return JaxEngine()
    if name == "torch":
        from clipcore_keras._torch import TorchEngine

        return TorchEngine()
    raise ValueError(
        f"Keras's {name!r} back end cannot train: set KERAS_BACKEND to tensorflow, jax or torch"
    )
