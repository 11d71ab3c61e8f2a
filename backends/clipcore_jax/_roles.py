"""Works out which leaves of the user's tree are weights, buffers, moments or the guard's own.

It goes by the leaves' paths, shapes and dtypes alone, since `nnx.state` drops the nodes' types.
"""

import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from clipcore import StateError
from clipcore._engine._optax_state import GUARD_RECORD_FIELD
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._guard._compiled._tensors import StatPositions, TensorRoles
from clipcore_jax._guarded import choose_fingerprint_arrays, read_fall
from clipcore_jax._state import MOMENT_FIELDS, pack_state
from clipcore_jax._trees import path_to_names

Path: TypeAlias = tuple[str, ...]

# These fields identify the states of `inject_hyperparams`, `MultiSteps`, Flax's `DynamicScale` and
# `reduce_on_plateau`.
_HYPERPARAMETER_FIELDS = {"hyperparams", "hyperparams_states"}
_ACCUMULATOR_FIELD = "acc_grads"
_LOSS_SCALE_FIELD = "fin_steps"
_PLATEAU_FIELD = "plateau_count"


class TreeIndex:
    """An index of the arrays in a tree that holds the weights and the state of one guard.

    Attributes:
        positions: For the path of each array, its position among the tree's leaves.
    """

    def __init__(self, tree: Any) -> None:
        leaves = [(path_to_names(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]
        self._all_paths = {path for path, _ in leaves}
        # It keeps only shapes and dtypes, so as not to keep the arrays alive.
        self._specs = {
            position: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            for position, (_, leaf) in enumerate(leaves)
            if isinstance(leaf, jax.Array | np.ndarray)
        }
        self.positions = {leaves[position][0]: position for position in self._specs}
        roots = [path[:-1] for path in self.positions if path[-1:] == (GUARD_RECORD_FIELD,)]
        if len(roots) != 1:
            raise ValueError(
                f"the tree holds {len(roots)} states of a guard's optimizer: pass the weights and "
                "the opt_state that guard.optimizer.init made, and no other guard's"
            )
        self._root = roots[0]
        if self._specs[self.find_field("guard_stamp")].ndim:
            raise ValueError(
                "the guard's state has an axis of devices or models, as under pmap or vmap: shard "
                "the step with jit or shard_map, or use clipcore_jax.wrap, which does not roll back"
            )

    def find_field(self, *path: str) -> int:
        """Return the position of an array, given its path within the `GuardState`."""
        try:
            return self.positions[*self._root, *path]
        except KeyError:
            raise StateError(
                f"the guard's state has no {'.'.join(path)}: is it of another guard's optimizer?"
            ) from None

    def find_clipper(self, rule: ResolvedRule) -> State:
        """Return the clipper's state, with a position in place of each array."""
        # Packing a state of serial numbers shows the path at which each array is stored.
        numbers = itertools.count()
        numbered = rule.init().map(lambda _: next(numbers))
        leaves = jax.tree.leaves_with_path(pack_state(rule, numbered, None))
        paths = {leaf: path_to_names(path) for path, leaf in leaves if isinstance(leaf, int)}
        return numbered.map(lambda number: self.find_field("clip_state", *paths[number]))

    def find_roles(self, rule: ResolvedRule, params: Any) -> TensorRoles:
        """Give each array its role. `params` holds the shapes that the optimizer was given."""
        specs = self._specs
        outside, accumulators = {}, []
        for path, position in self.positions.items():
            if path[: len(self._root)] != self._root and _is_inexact(specs[position]):
                if _ACCUMULATOR_FIELD in path:
                    accumulators.append(position)
                else:
                    outside[path] = position
        param_shapes = {
            path_to_names(path): param.shape
            for path, param in jax.tree.leaves_with_path(params)
            if _is_inexact(param)
        }
        weights, names = self._find_weights(outside, param_shapes)
        # A scalar is a setting or a metric, which must not roll back, or else it is a loss scale.
        others = [i for i in outside.values() if i not in weights and specs[i].ndim]
        buffers = [i for i in others if _can_be_repaired(specs[i])]
        unrepairable = [i for i in others if not _can_be_repaired(specs[i])]
        loss_scales = [
            position
            for path, position in outside.items()
            if path[-1:] == ("scale",) and (*path[:-1], _LOSS_SCALE_FIELD) in self._all_paths
        ]
        inner_state = self._find_inner_state()
        moments = [*self._find_moments(inner_state), *loss_scales]
        stats = StatPositions(
            lr=self.find_field("guard_rate"),
            lr_factor=self.find_field("guard_rate_factor"),
            norm_changes=self.find_field("guard_weight_norms"),
            fingerprint_changes=self.find_field("guard_leaps"),
            predicted_fall=self.find_field(GUARD_RECORD_FIELD),
            fingerprint_inputs=choose_fingerprint_arrays(
                {i: specs[i] for i in inner_state.values()}
            ),
            loss_scale=loss_scales[0] if loss_scales else None,
            stamp=self.find_field("guard_stamp"),
            decode_fall=read_fall,
        )
        return TensorRoles(
            weights={**weights, **dict.fromkeys(unrepairable)},
            names=names,
            trained_names={".".join(path) for path in param_shapes},
            buffers=buffers,
            moments=moments,
            clipper=self.find_clipper(rule),
            stats=stats,
            integer_moments=[i for i in moments if not _is_inexact(specs[i])],
            accumulators=accumulators,
        )

    def _find_weights(
        self, candidates: Mapping[Path, int], param_shapes: Mapping[Path, tuple[int, ...]]
    ) -> tuple[dict[int, int], dict[int, str]]:
        """Return each weight's index among the float parameters, and its name, both by position.

        If something mirrors the weights, as their average does, it counts as weights too. Then no
        weight gets a name, since the real ones are not known.
        """
        shapes = {path: self._specs[position].shape for path, position in candidates.items()}
        prefixes = {path[:length] for path in shapes for length in range(len(path) + 1)}
        roots = [
            prefix
            for prefix in prefixes
            if all(shapes.get(prefix + path) == shape for path, shape in param_shapes.items())
        ]
        weights: dict[int, int] = {}
        if roots:
            for root in sorted(roots):
                weights |= {candidates[root + path]: i for i, path in enumerate(param_shapes)}
            if len(roots) > 1:
                return weights, {}
            return weights, {candidates[roots[0] + path]: ".".join(path) for path in param_shapes}

        # The tree arranges the weights in another way than the optimizer's parameters are.
        matched: set[int] = set()
        for index, (name, shape) in enumerate(param_shapes.items()):
            same_shape = [path for path in shapes if shapes[path] == shape]
            if not same_shape:
                raise ValueError(
                    f"the tree lacks the weight {'.'.join(name)!r} of shape {shape}, which could "
                    "then not roll back: pass the weights as well as the opt_state"
                )
            same_name = [path for path in same_shape if path[-1:] == name[-1:]]
            positions = [candidates[path] for path in same_name or same_shape]
            # Weights that look alike are most likely in the same order in both arrangements.
            unmatched = [position for position in positions if position not in matched]
            matched.update(unmatched[:1])
            weights |= dict.fromkeys(unmatched, index)
        return weights, {}

    def _find_inner_state(self) -> dict[Path, int]:
        """Return the positions of the optimizer's own arrays, by their paths within its state."""
        prefix = (*self._root, "inner_state")
        return {
            path[len(prefix) :]: position
            for path, position in self.positions.items()
            if path[: len(prefix)] == prefix
        }

    def _find_moments(self, inner_state: Mapping[Path, int]) -> list[int]:
        """Return the optimizer's arrays that roll back, which schedules and random keys do not.

        Adam's count is no schedule. It rolls back with the moments, which depend on it.
        """
        nodes_with_moments = {
            path[:i] for path in inner_state for i, name in enumerate(path) if name in MOMENT_FIELDS
        }
        plateau_nodes = {path[:-1] for path in inner_state if path[-1:] == (_PLATEAU_FIELD,)}

        def rolls_back(path: Path, spec: Any) -> bool:
            if _HYPERPARAMETER_FIELDS.intersection(path) or path[:-1] in plateau_nodes:
                return False
            if jnp.issubdtype(spec.dtype, jnp.signedinteger) or spec.dtype == jnp.uint8:
                return path[:-1] in nodes_with_moments or bool(MOMENT_FIELDS.intersection(path))
            return _is_inexact(spec)

        return [i for path, i in inner_state.items() if rolls_back(path, self._specs[i])]


def _is_inexact(spec: Any) -> bool:
    return bool(jnp.issubdtype(spec.dtype, jnp.inexact))


def _can_be_repaired(spec: Any) -> bool:
    """Return False for complex and 8-bit buffers, which like weights only a snapshot restores."""
    return bool(jnp.issubdtype(spec.dtype, jnp.floating) and spec.dtype.itemsize > 1)
