"""A rule with its history, which lives in the variables of a Keras optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from clipcore._backend import Backend
from clipcore._layout import Layout
from clipcore._rule import Rule
from clipcore._state import State, cast_state
from clipcore._stateful import MAX_SKIPPED_IN_A_ROW, StatefulClipper
from clipcore._step import Outcome, clip_step, resolve_policy
from clipcore._types import Array, Policy, Tensor
from clipcore_keras._engine import Variables, current_engine


class GradientTransformer(StatefulClipper):
    """A rule with its history, for one `ClippedOptimizer`, which runs it and saves its state."""

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self._engine = current_engine()
        self._policy = resolve_policy(rule, None)
        self._engine.check_policy(self._policy)
        self._may_stop = self._policy in ("skip", "raise") or rule._skips_spikes
        self._is_taken = False
        self._is_witnessed = False
        self._state: State | None = None

    def _build(self, variables: Variables, add_variable: Callable[..., Any], prefix: str) -> None:
        self._dtype = self._engine.state_dtype(variables)
        self._bind(_layout_of(variables))

        def variable(name: str, array: Array) -> Any:
            # "int" is int64 in TensorFlow, which cannot assign to int32 variables on a GPU.
            dtype = "int" if array.dtype.kind == "i" else array.dtype.name
            return add_variable(
                array.shape,
                lambda shape, dtype: keras.ops.convert_to_tensor(array, dtype),
                dtype=dtype,
                aggregation="none",  # Every replica computes the same value for its own copy.
                name=f"{prefix}_{name}",
            )

        counts, readings, history = self._native_state()
        self._state = State(
            variable("counts", counts),
            variable("readings", readings),
            {key: variable(f"history_{i}", history[key]) for i, key in enumerate(sorted(history))},
        )

    def _step(
        self, ops: Backend, state: State, grads: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Outcome:
        outcome = clip_step(ops, self._rule, self._plan, self._policy, state, grads, params)
        self._assign(outcome.state)
        return outcome

    def _witness(self, policy: Policy, *, bad: bool, skipped: bool) -> None:
        self._is_witnessed = True
        self._report(policy, bad=bad, skipped=skipped)

    def _catch_up(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        """Report the steps between two readings of `metrics`, if compiled code hid them."""
        steps, bad, skipped = (
            now[key] - before[key] for key in ("steps", "nonfinite_steps", "skipped_steps")
        )
        if self._is_witnessed or steps <= 0:
            return
        # The counts show a run of skipped steps only if it covers the whole stretch.
        for _ in range(min(steps, MAX_SKIPPED_IN_A_ROW) if skipped == steps else 1):
            self._report(self._policy, bad=bad > 0, skipped=skipped == steps)

    def _native_state(self) -> State:
        assert self._state is not None
        return self._state

    def _to_numpy(self, array: Array) -> Array:
        return self._engine.to_numpy(array)

    def _store(self, state: State) -> None:
        state = cast_state(state, np.dtype(self._dtype))
        if self._waiting is None:
            self._assign(state)
        else:
            self._state = state  # The initial values of the variables that `_build` makes next.

    def _assign(self, state: State) -> None:
        for variable, array in zip(self._native_state().arrays(), state.arrays(), strict=True):
            variable.assign(array)


def _layout_of(variables: Variables) -> Layout:
    # A plain tf.Variable has no path, and a name that ends in ":0".
    paths = [getattr(v, "path", None) or v.name.partition(":")[0] for v in variables]
    parts = [path.split("/") for path in paths]
    # Whether paths start with the model's name depends on how it was built, or loaded.
    has_root = len({own[0] for own in parts}) == 1
    aliases = [(".".join(own[1:]), i) for i, own in enumerate(parts) if has_root and len(own) > 2]
    return Layout(
        tuple(tuple(variable.shape) for variable in variables),
        tuple(".".join(own) for own in parts),
        tuple(aliases),
        stable_names=False,
    )
