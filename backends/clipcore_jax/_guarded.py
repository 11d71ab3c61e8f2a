"""The part of the guard that runs inside the compiled step: `guard.optimizer` and its state.

It is `wrap` with a few more arrays. Through them the host sets a factor on the learning rate,
learns what the optimizer did, and keeps its log in the state, so that a checkpoint of the user's
tree holds everything.
"""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from clipcore import StateError
from clipcore._engine._optax_state import FALL_BYTES
from clipcore._guard._compiled._programs import (
    choose_fingerprint_inputs,
    compute_fingerprint,
    compute_lr_factor,
    compute_norm_changes,
)
from clipcore._guard._log import GuardLog, SavedGuard
from clipcore._guard._settings import LR_THRESHOLDS
from clipcore._guard._tensor_parts import choose_sample
from clipcore_jax._rate import RateReader
from clipcore_jax._stacks import LeafSlicer
from clipcore_jax._state import ClipState
from clipcore_jax._transform import Clipping
from clipcore_jax._trees import is_float, is_none
from clipcore_jax._wrap import WrappedState, init_wrapped, update_wrapped

_NOTES_BYTES = 2**16
"""The size of `guard_notes`, which is enough for a rule's text and a full log."""
_MAX_RULE_LENGTH = 2000


class GuardState(NamedTuple):
    """The optax state of a guard. Users' checkpoints depend on its structure and its names.

    Attributes:
        clip_state: The rule's state.
        inner_state: The optimizer's own state.
        guard_rate: The last step's learning rate without the factor, or 0 before the first step.
        guard_rate_factor: The factor on the learning rate, which the host sets.
        guard_weight_norms: For each float parameter, the sum of what the updates added to its norm.
        guard_leaps: The sum of what the updates added to the fingerprint of `inner_state`.
        guard_stamp: A count that grows whenever `check` writes its notes to the state.
        guard_notes: The `GuardNotes`, as JSON in bytes. The last four bytes hold the last step's
            predicted fall, since a state with one more array could not load older checkpoints.
    """

    clip_state: ClipState
    inner_state: optax.OptState
    guard_rate: jax.Array
    guard_rate_factor: jax.Array
    guard_weight_norms: jax.Array
    guard_leaps: jax.Array
    guard_stamp: jax.Array
    guard_notes: jax.Array


@dataclass(frozen=True)
class GuardNotes:
    """The host's notes in the optax state. The fields' names are keys in users' checkpoints.

    Attributes:
        saved: The rule's text and the guard's log.
        steps_beyond_checks: How many more steps than calls of `check` the run has made.
        step_on_trial: Release 0.3 set this in a tree that held the weights of this earlier step.
    """

    saved: SavedGuard
    steps_beyond_checks: int = 0
    step_on_trial: int | None = None

    def encode(self) -> NDArray[np.uint8]:
        saved = self.saved._replace(rule_text=(self.saved.rule_text or "")[:_MAX_RULE_LENGTH])
        data = {**vars(self), "saved": saved.dump()}
        # Only the names of layers, in the entries of non-finite steps, can be of any length.
        while len(text := json.dumps(data, separators=(",", ":"))) > _NOTES_BYTES - FALL_BYTES:
            data["saved"]["journal"]["bad_steps"].pop()
        return np.frombuffer(text.ljust(_NOTES_BYTES).encode(), np.uint8)

    @staticmethod
    def decode(content: NDArray[Any]) -> "GuardNotes":
        try:
            notes = GuardNotes(**json.loads(content[:-FALL_BYTES].astype(np.uint8).tobytes()))
            steps = int(notes.steps_beyond_checks)
        except (TypeError, ValueError) as error:
            raise StateError(f"damaged state: 'guard_notes' cannot be read: {error}") from None
        return GuardNotes(SavedGuard.load(notes.saved), steps, notes.step_on_trial)


class Guarding:
    """The object whose methods are the functions of `guard.optimizer`.

    Users' pickles name this class and its attributes.

    Attributes:
        params: The shapes of the parameters, by which `check` finds the weights in a tree. It is
            None until the first `init` or `update`.
    """

    def __init__(
        self, optimizer: optax.GradientTransformation, clipping: Clipping, *, limits_lr: bool
    ) -> None:
        self.rule = clipping.rule
        self.clipping = clipping
        self.params: optax.Params | None = None
        self._optimizer = optimizer
        self._limits_rate = limits_lr
        self._rate_reader = RateReader(optimizer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of release 0.3 have no learning-rate limit.
        vars(self).update({"_limits_rate": False, **state})
        self._rate_reader = RateReader(self._optimizer)

    def make_empty_log(self) -> SavedGuard:
        return SavedGuard(repr(self.rule), None, GuardLog())

    def init(self, params: optax.Params) -> GuardState:
        self.params = _to_shapes(params)
        return GuardState(
            *init_wrapped(self.clipping, self._optimizer, params),
            guard_rate=jnp.zeros((), jnp.float32),
            guard_rate_factor=jnp.ones((), jnp.float32),
            guard_weight_norms=jnp.zeros(self._count_float_slices(params), jnp.float32),
            guard_leaps=jnp.zeros((), jnp.int32),
            guard_stamp=jnp.zeros((), jnp.int32),
            guard_notes=jnp.array(GuardNotes(self.make_empty_log()).encode()),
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
        grads = updates
        if self.params is None:
            self.params = _to_shapes(grads if params is None else params)
        factor = state.guard_rate_factor
        if self._limits_rate:
            factor = compute_lr_factor(jnp, factor, state.guard_rate)
        wrapped = WrappedState(state.clip_state, state.inner_state)
        updates, (clip_state, inner_state) = update_wrapped(
            self.clipping, self._optimizer, grads, wrapped, params, extra_args, factor
        )

        lr = self._rate_reader.read(state.inner_state, inner_state)
        notes = state.guard_notes
        if self._limits_rate:
            fall, has_update = _predict_fall(grads, updates, params)
            notes = _write_fall(notes, fall / factor)
            # A step that was skipped, or that only accumulated, is not yet the run's first.
            lr = jnp.where((state.guard_rate != 0) | has_update, lr, 0.0)
        fingerprint_change = _fingerprint(inner_state) - _fingerprint(state.inner_state)
        return updates, state._replace(
            clip_state=clip_state,
            inner_state=inner_state,
            guard_rate=lr,
            guard_notes=notes,
            guard_weight_norms=_add_norm_changes(state.guard_weight_norms, params, updates),
            guard_leaps=state.guard_leaps
            + jnp.asarray(fingerprint_change, state.guard_leaps.dtype),
        )

    def _count_float_slices(self, params: optax.Params) -> int:
        """Return the length that `guard_weight_norms` has in checkpoints, which is at least 1."""
        flags = [is_float(leaf) for leaf in jax.tree.leaves(params, is_none)] or [False]
        return sum(LeafSlicer(params, self.clipping.stacked).repeat(flags)) or 1


def read_fall(notes: jax.Array) -> jax.Array:
    """Return the predicted fall that the last bytes of `guard_notes` hold."""
    return jax.lax.bitcast_convert_type(notes[..., -FALL_BYTES:], jnp.float32)


def _write_fall(notes: jax.Array, fall: jax.Array) -> jax.Array:
    as_bytes = jax.lax.bitcast_convert_type(fall.astype(jnp.float32), jnp.uint8)
    return jnp.asarray(notes).at[-FALL_BYTES:].set(as_bytes)


def _predict_fall(
    grads: optax.Updates, updates: optax.Updates, params: optax.Params | None
) -> tuple[jax.Array, jax.Array]:
    """Return how far the updates lower the loss to first order, and whether there are any."""
    leaves = [jax.tree.leaves(tree, is_none) for tree in (grads, updates)]
    weights = [None] * len(leaves[0]) if params is None else jax.tree.leaves(params, is_none)
    triples = [
        (jnp.asarray(grad), jnp.asarray(update), weight)
        for grad, update, weight in zip(*leaves, weights, strict=False)
        if is_float(grad) and is_float(update) and not jnp.iscomplexobj(grad)
    ]
    fall = -jnp.array([_estimate_dot(*triple) for triple in triples], jnp.float32).sum()
    smallest = min((update for _, update, _ in triples), key=jnp.size, default=jnp.zeros(()))
    return jax.lax.stop_gradient(fall), (jnp.abs(fall) > 0) | jnp.any(jnp.abs(smallest) > 0)


def _estimate_dot(grad: jax.Array, update: jax.Array, weight: jax.Array | None) -> jax.Array:
    """Return the dot product of a gradient and its update.

    On one device it is estimated from a sample. With several, sampling would gather the shards.
    """
    _, stride = choose_sample(grad.size, LR_THRESHOLDS.sample_size)
    if stride == 1 or weight is None or jax.device_count() > 1:
        return jnp.sum(grad.astype(jnp.float32) * update.astype(jnp.float32))
    # The new weights are stored anyway. A second reader of the updates would make XLA store those.
    arrays = grad, (weight + update).astype(weight.dtype), weight
    grad, new, old = (jnp.ravel(array)[::stride].astype(jnp.float32) for array in arrays)
    # One sum over their difference would keep XLA from updating the weights in place.
    return stride * (jnp.sum(grad * new) - jnp.sum(grad * old))


def choose_fingerprint_arrays(arrays: dict[int, Any]) -> tuple[int, ...]:
    """Return the keys of those of an optimizer's arrays that its fingerprint is taken of."""
    shapes = {
        key: array.shape
        for key, array in arrays.items()
        if is_float(array) and not jnp.iscomplexobj(array) and array.dtype.itemsize > 1
    }
    return choose_fingerprint_inputs(shapes)


def _fingerprint(inner_state: optax.OptState) -> Any:
    leaves = jax.tree.leaves(inner_state)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "dtype")}
    return compute_fingerprint(jnp, [arrays[i] for i in choose_fingerprint_arrays(arrays)])


def _add_norm_changes(
    sums: jax.Array, params: optax.Params | None, updates: optax.Updates
) -> jax.Array:
    """Add what these updates do to the weights' norms to `guard_weight_norms`."""
    if params is None:
        return sums
    leaves = zip(jax.tree.leaves(params, is_none), jax.tree.leaves(updates, is_none), strict=False)
    pairs = jax.lax.stop_gradient([(jnp.asarray(w), update) for w, update in leaves if is_float(w)])
    old = [weight for weight, _ in pairs]
    new = [w if update is None else (w + update).astype(w.dtype) for w, update in pairs]
    changes = compute_norm_changes(jnp, old, new, jnp.ones(1, jnp.float32))
    changes = changes.astype(sums.dtype)[: len(sums)]
    return sums + jnp.pad(changes, (0, len(sums) - len(changes)))


def _to_shapes(tree: Any) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(jnp.shape(a), jnp.result_type(a)), tree)
