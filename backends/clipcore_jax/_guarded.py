"""The guard's optax transformation, and the part of the optax state that is its own."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from clipcore import Rule, StateError
from clipcore._adapter import Journal, Record, SavedGuard, have_weights_leapt
from clipcore_jax._gradients import is_float, is_none
from clipcore_jax._rate import RateReader
from clipcore_jax._stacks import Leaves
from clipcore_jax._state import ClipState
from clipcore_jax._transform import Clipping
from clipcore_jax._wrap import WrappedState, step_around

_NOTES_BYTES = 2**16
"""Room for a rule's text, a full journal, and the 100 rollbacks that a record keeps."""
_LONGEST_RULE = 2000


class GuardState(NamedTuple):
    """Its structure is part of users' checkpoints. The names tell its leaves in any tree."""

    clip_state: ClipState
    inner_state: optax.OptState
    guard_rate: jax.Array
    guard_rate_factor: jax.Array
    guard_weight_norms: jax.Array
    guard_leaps: jax.Array
    guard_stamp: jax.Array
    """It grows whenever `check` writes to the state."""
    guard_notes: jax.Array
    """`Notes`, as JSON in bytes."""


@dataclass(frozen=True)
class Notes:
    """What the host keeps in the state, so that a checkpoint of the tree is all that it takes."""

    saved: SavedGuard
    steps_beyond_checks: int = 0
    step_on_trial: int | None = None

    def encoded(self) -> NDArray[np.uint8]:
        saved = self.saved._replace(rule_text=(self.saved.rule_text or "")[:_LONGEST_RULE])
        data = {**vars(self), "saved": saved.dump()}
        # Only names of layers have no longest form.
        while len(text := json.dumps(data, separators=(",", ":"))) > _NOTES_BYTES:
            data["saved"]["journal"]["bad_steps"].pop()
        return np.frombuffer(text.ljust(_NOTES_BYTES).encode(), np.uint8)

    @staticmethod
    def decoded(content: NDArray[Any]) -> "Notes":
        try:
            notes = Notes(**json.loads(content.astype(np.uint8).tobytes()))
            steps = int(notes.steps_beyond_checks)
        except (TypeError, ValueError) as error:
            raise StateError(f"damaged state: 'guard_notes' cannot be read: {error}") from None
        return Notes(SavedGuard.load(notes.saved), steps, notes.step_on_trial)

    def is_of(self, rule: Rule) -> bool:
        return self.saved.rule_text == repr(rule)[:_LONGEST_RULE]


class Guarding:
    """Its bound methods are the functions of `guard.optimizer`."""

    def __init__(self, optimizer: optax.GradientTransformation, clipping: Clipping) -> None:
        self.rule = clipping.rule
        self.clipping = clipping
        self.params: optax.Params | None = None
        """Their shapes, by which `check` knows the weights in a tree."""
        self._optimizer = optimizer
        self._rate_reader = RateReader(optimizer)

    def unused(self) -> SavedGuard:
        return SavedGuard(repr(self.rule), None, Record(), Journal())

    def init(self, params: optax.Params) -> GuardState:
        self.params = _shapes_of(params)
        wrapped = WrappedState.start(self.clipping, self._optimizer, params)
        return GuardState(
            *wrapped,
            guard_rate=jnp.zeros((), jnp.float32),
            guard_rate_factor=jnp.ones((), jnp.float32),
            guard_weight_norms=jnp.zeros(len(self._floats_in(params)), jnp.float32),
            guard_leaps=jnp.zeros((), jnp.int32),
            guard_stamp=jnp.zeros((), jnp.int32),
            guard_notes=jnp.array(Notes(self.unused()).encoded()),
        )

    def update(
        self,
        updates: optax.Updates,
        state: GuardState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, GuardState]:
        if not isinstance(state, GuardState):
            raise StateError(f"expected the state from guard.optimizer.init, got {type(state)}")
        if self.params is None:
            self.params = _shapes_of(updates if params is None else params)
        wrapped = WrappedState(state.clip_state, state.inner_state)
        factor = state.guard_rate_factor
        step = step_around(
            self.clipping, self._optimizer, updates, wrapped, params, extra_args, factor
        )
        rate = self._rate_reader.rate(state.inner_state, step.state.inner_state)
        clip_state, inner_state = step.state
        state = state._replace(clip_state=clip_state, inner_state=inner_state, guard_rate=rate)
        if step.weight_norms is None:
            return step.updates, state

        floats = self._floats_in(params)
        before = state.guard_weight_norms
        now: Any = jax.lax.stop_gradient(step.weight_norms[floats].astype(before.dtype))
        now = jnp.where(step.is_skipped | ~jnp.isfinite(now), before, now)
        has_leapt = jnp.any(jnp.asarray(have_weights_leapt(before, now)))
        leaps = state.guard_leaps + has_leapt
        return step.updates, state._replace(guard_weight_norms=now, guard_leaps=leaps)

    def _floats_in(self, params: optax.Params) -> NDArray[np.intp]:
        """Their positions among the rule's tensors. There is one at least, as Orbax asks."""
        flags = [is_float(leaf) for leaf in jax.tree.leaves(params, is_none)] or [False]
        found = np.flatnonzero(Leaves(params, self.clipping.stacked).repeated(flags))
        return found if len(found) else np.zeros(1, np.intp)


def _shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(jnp.shape(a), jnp.result_type(a)), tree)
