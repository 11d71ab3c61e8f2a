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
from clipcore._guard._log import GuardLog, SavedGuard
from clipcore._guard._programs import factor_of_step, fingerprint, fingerprinted, vector_of_norms
from clipcore._guard._settings import RATE_THRESHOLDS
from clipcore_jax._gradients import is_float, is_none
from clipcore_jax._rate import RateReader
from clipcore_jax._stacks import Leaves
from clipcore_jax._state import ClipState
from clipcore_jax._transform import Clipping
from clipcore_jax._wrap import WrappedState, step_around

_NOTES_BYTES = 2**16
"""Room for a rule's text, and a log that is full."""
_FALL_BYTES = 4
_LONGEST_RULE = 2000


class GuardState(NamedTuple):
    """The optax state of a guard. Its structure and its names are part of users' checkpoints."""

    clip_state: ClipState
    inner_state: optax.OptState
    guard_rate: jax.Array
    guard_rate_factor: jax.Array
    guard_weight_norms: jax.Array
    """For each float parameter, the sum of what the updates have added to its norm."""
    guard_leaps: jax.Array
    """The sum of what the updates have added to the `fingerprint` of the optimizer's state."""
    guard_stamp: jax.Array
    """It grows whenever `check` writes to the state."""
    guard_notes: jax.Array
    """`Notes`, as JSON in bytes. The last four bytes hold the last step's predicted fall, because
    a state with a further array could not be restored from earlier checkpoints.
    """


@dataclass(frozen=True)
class Notes:
    """What the host keeps in the state, so that a checkpoint of the tree is all that it takes."""

    saved: SavedGuard
    steps_beyond_checks: int = 0
    step_on_trial: int | None = None
    """Release 0.3 set it in a tree that held the weights of this earlier step."""

    def encoded(self) -> NDArray[np.uint8]:
        saved = self.saved._replace(rule_text=(self.saved.rule_text or "")[:_LONGEST_RULE])
        data = {**vars(self), "saved": saved.dump()}
        # Only names of layers have no longest form.
        while len(text := json.dumps(data, separators=(",", ":"))) > _NOTES_BYTES - _FALL_BYTES:
            data["saved"]["journal"]["bad_steps"].pop()
        return np.frombuffer(text.ljust(_NOTES_BYTES).encode(), np.uint8)

    @staticmethod
    def decoded(content: NDArray[Any]) -> "Notes":
        try:
            notes = Notes(**json.loads(content[:-_FALL_BYTES].astype(np.uint8).tobytes()))
            steps = int(notes.steps_beyond_checks)
        except (TypeError, ValueError) as error:
            raise StateError(f"damaged state: 'guard_notes' cannot be read: {error}") from None
        return Notes(SavedGuard.load(notes.saved), steps, notes.step_on_trial)

    def is_of(self, rule: Rule) -> bool:
        return self.saved.rule_text == repr(rule)[:_LONGEST_RULE]


class Guarding:
    """Its bound methods are the functions of `guard.optimizer`."""

    def __init__(
        self, optimizer: optax.GradientTransformation, clipping: Clipping, *, limits_rate: bool
    ) -> None:
        self.rule = clipping.rule
        self.clipping = clipping
        self.params: optax.Params | None = None
        """Their shapes, by which `check` knows the weights in a tree."""
        self._optimizer = optimizer
        self._limits_rate = limits_rate
        self._rate_reader = RateReader(optimizer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Users' pickles hold this object. Those of release 0.3 know of no limit on the rate."""
        vars(self).update({"_limits_rate": False, **state})
        self._rate_reader = RateReader(self._optimizer)

    def unused(self) -> SavedGuard:
        return SavedGuard(repr(self.rule), None, GuardLog())

    def init(self, params: optax.Params) -> GuardState:
        self.params = _shapes_of(params)
        wrapped = WrappedState.start(self.clipping, self._optimizer, params)
        return GuardState(
            *wrapped,
            guard_rate=jnp.zeros((), jnp.float32),
            guard_rate_factor=jnp.ones((), jnp.float32),
            guard_weight_norms=jnp.zeros(self._count_slices(params), jnp.float32),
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
        if self._limits_rate:
            factor = factor_of_step(jnp, factor, state.guard_rate)
        grads = updates
        updates, (clip_state, inner) = step_around(
            self.clipping, self._optimizer, grads, wrapped, params, extra_args, factor
        )
        rate, notes = self._rate_reader.rate(state.inner_state, inner), state.guard_notes
        if self._limits_rate:
            fall, has_update = _predicted_fall(grads, updates, params)
            notes = _with_fall(notes, fall / factor)
            # A step that was skipped, or that only accumulated, is not yet the run's first.
            rate = jnp.where((state.guard_rate != 0) | has_update, rate, 0.0)
        marks = _fingerprint_of(inner) - _fingerprint_of(state.inner_state)
        return updates, state._replace(
            clip_state=clip_state,
            inner_state=inner,
            guard_rate=rate,
            guard_notes=notes,
            guard_weight_norms=_add_norm_changes(state.guard_weight_norms, params, updates),
            guard_leaps=state.guard_leaps + jnp.asarray(marks, state.guard_leaps.dtype),
        )

    def _count_slices(self, params: optax.Params) -> int:
        """Checkpoints have an entry for each float slice of the rule, and one at least."""
        flags = [is_float(leaf) for leaf in jax.tree.leaves(params, is_none)] or [False]
        return int(np.count_nonzero(Leaves(params, self.clipping.stacked).repeated(flags))) or 1


def fall_in(notes: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(notes[..., -_FALL_BYTES:], jnp.float32)


def _with_fall(notes: jax.Array, fall: jax.Array) -> jax.Array:
    as_bytes = jax.lax.bitcast_convert_type(fall.astype(jnp.float32), jnp.uint8)
    return jnp.asarray(notes).at[-_FALL_BYTES:].set(as_bytes)


def _predicted_fall(
    grads: optax.Updates, updates: optax.Updates, params: optax.Params | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the predicted fall, and whether the step has any update."""
    leaves = [jax.tree.leaves(tree, is_none) for tree in (grads, updates)]
    weights = [None] * len(leaves[0]) if params is None else jax.tree.leaves(params, is_none)
    rows = [
        (jnp.asarray(grad), jnp.asarray(update), weight)
        for grad, update, weight in zip(*leaves, weights, strict=False)
        if is_float(grad) and is_float(update) and not jnp.iscomplexobj(grad)
    ]
    fall = -jnp.array([_product(*row) for row in rows], jnp.float32).sum()
    smallest = min((update for _, update, _ in rows), key=jnp.size, default=jnp.zeros(()))
    return jax.lax.stop_gradient(fall), (jnp.abs(fall) > 0) | jnp.any(jnp.abs(smallest) > 0)


def _product(grad: jax.Array, update: jax.Array, weight: jax.Array | None) -> jax.Array:
    """On one device it is estimated from a sample. With several, that would gather the shards."""
    stride = grad.size // RATE_THRESHOLDS.sample_size | 1
    if stride == 1 or weight is None or jax.device_count() > 1:
        return jnp.sum(grad.astype(jnp.float32) * update.astype(jnp.float32))
    # The new weights are stored anyway. A second reader of the updates would have XLA store those.
    arrays = grad, (weight + update).astype(weight.dtype), weight
    grad, new, old = (jnp.ravel(array)[::stride].astype(jnp.float32) for array in arrays)
    # One sum over their difference would keep XLA from updating the weights in place.
    return stride * (jnp.sum(grad * new) - jnp.sum(grad * old))


def is_fingerprinted(array: Any) -> bool:
    return is_float(array) and not jnp.iscomplexobj(array) and array.dtype.itemsize > 1


def _fingerprint_of(inner_state: optax.OptState) -> Any:
    arrays = [leaf for leaf in jax.tree.leaves(inner_state) if hasattr(leaf, "dtype")]
    shapes = {i: array.shape for i, array in enumerate(arrays) if is_fingerprinted(array)}
    return fingerprint(jnp, [arrays[i] for i in fingerprinted(shapes)])


def _add_norm_changes(
    sums: jax.Array, params: optax.Params | None, updates: optax.Updates
) -> jax.Array:
    """From these sums, `check` tells what the optimizer did to the weights from what others did."""
    if params is None:
        return sums
    pairs = zip(*(jax.tree.leaves(tree, is_none) for tree in (params, updates)), strict=False)
    floats = jax.lax.stop_gradient([(jnp.asarray(w), u) for w, u in pairs if is_float(w)])
    before = [weight for weight, _ in floats]
    after = [w if u is None else (w + u).astype(w.dtype) for w, u in floats]
    one = jnp.ones(1, jnp.float32)
    changes = vector_of_norms(jnp, after, one) - vector_of_norms(jnp, before, one)
    changes = jnp.where(jnp.isfinite(changes), changes, 0).astype(sums.dtype)[: len(sums)]
    return sums + jnp.pad(changes, (0, len(sums) - len(changes)))


def _shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(jnp.shape(a), jnp.result_type(a)), tree)
