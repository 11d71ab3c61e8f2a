"""Telling what each leaf of a user's tree is. Only paths can, since `nnx.state` drops the types."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from clipcore import StateError
from clipcore._engine._resolved_rule import ResolvedRule
from clipcore._engine._state import State
from clipcore._guard._programs import fingerprinted
from clipcore._guard._tensors import Places
from clipcore_jax._gradients import path_names
from clipcore_jax._guarded import fall_in, is_fingerprinted
from clipcore_jax._moments import MOMENT_FIELDS
from clipcore_jax._state import repacked

Path: TypeAlias = tuple[str, ...]

_NOTES = "guard_notes"
_OF_SCHEDULES = {"hyperparams", "hyperparams_states"}
_SUMS_OF_MULTI_STEPS = "acc_grads"
_OF_A_LOSS_SCALE = "fin_steps"
_OF_A_PLATEAU_SCHEDULE = "plateau_count"


class Tree:
    """The arrays of a tree that holds the weights and one guard's state."""

    def __init__(self, tree: Any) -> None:
        found = jax.tree.leaves_with_path(tree)
        arrays = {i: a for i, (_, a) in enumerate(found) if isinstance(a, jax.Array | np.ndarray)}
        self.positions = {path_names(found[i][0]): i for i in arrays}
        self._paths = {path_names(path) for path, _ in found}
        # Only their forms, so as not to keep the arrays alive.
        self._leaves = {i: jax.ShapeDtypeStruct(a.shape, a.dtype) for i, a in arrays.items()}
        roots = [path[:-1] for path in self.positions if path[-1:] == (_NOTES,)]
        if len(roots) != 1:
            raise ValueError(
                f"the tree holds {len(roots)} states of a guard's optimizer: pass the weights and "
                "the opt_state that guard.optimizer.init made, and no other guard's"
            )
        self._root = roots[0]
        if self._leaves[self.own("guard_stamp")].ndim:
            raise ValueError(
                "the guard's state has an axis of devices or models, as under pmap or vmap: shard "
                "the step with jit or shard_map, or use clipcore_jax.wrap, which does not roll back"
            )

    def own(self, *path: str) -> int:
        try:
            return self.positions[*self._root, *path]
        except KeyError:
            raise StateError(
                f"the guard's state has no {'.'.join(path)}: is it of another guard's optimizer?"
            ) from None

    def clipper(self, rule: ResolvedRule) -> State:
        """It has a position in place of each array."""
        numbers = itertools.count()
        numbered = rule.init().map(lambda _: next(numbers))
        packed = jax.tree.leaves_with_path(repacked(rule, numbered, None))
        paths = {leaf: path_names(path) for path, leaf in packed if isinstance(leaf, int)}
        return numbered.map(lambda number: self.own("clip_state", *paths[number]))

    def places(self, rule: ResolvedRule, params: Any) -> Places:
        outside = {
            path: position
            for path, position in self.positions.items()
            if path[: len(self._root)] != self._root and _holds_floats(self._leaves[position])
        }
        sums = {path: i for path, i in outside.items() if _SUMS_OF_MULTI_STEPS in path}
        outside = {path: position for path, position in outside.items() if path not in sums}
        weights = self._weights(outside, params)
        # A lone number is a setting or a metric, which must not roll back, or a loss scale.
        rest = [i for i in outside.values() if i not in weights and self._leaves[i].ndim]
        scales = [
            position
            for path, position in outside.items()
            if path[-1:] == ("scale",) and (*path[:-1], _OF_A_LOSS_SCALE) in self._paths
        ]
        moments = [*self._moments(), *scales]
        inner = {i: self._leaves[i] for i in self._inner_state().values()}
        return Places(
            weights={
                **{position: entry for position, (entry, _) in weights.items()},
                **dict.fromkeys(i for i in rest if not _is_ordinary(self._leaves[i])),
            },
            names={position: name for position, (_, name) in weights.items() if name is not None},
            trained={".".join(name) for name in _float_shapes(params)},
            buffers=[i for i in rest if _is_ordinary(self._leaves[i])],
            moments=moments,
            fingerprinted=fingerprinted(
                {i: a.shape for i, a in inner.items() if is_fingerprinted(a)}
            ),
            clipper=self.clipper(rule),
            rate=self.own("guard_rate"),
            rate_factor=self.own("guard_rate_factor"),
            norm_changes=self.own("guard_weight_norms"),
            fingerprint_changes=self.own("guard_leaps"),
            fall=self.own(_NOTES),
            read_fall=fall_in,
            integers=[i for i in moments if not _holds_floats(self._leaves[i])],
            accumulators=list(sums.values()),
            stamp=self.own("guard_stamp"),
            loss_scale=next(iter(scales), None),
        )

    def _weights(
        self, outside: Mapping[Path, int], params: Any
    ) -> dict[int, tuple[int, str | None]]:
        """For each weight, its number among the float parameters, and its name.

        If something mirrors the weights, as an average does, it is among them and none has a name.
        """
        shapes = _float_shapes(params)
        present = {path: self._leaves[position].shape for path, position in outside.items()}
        starts = {path[:i] for path in present for i in range(len(path) + 1)}
        homes = [s for s in starts if all(present.get(s + n) == each for n, each in shapes.items())]
        if homes:
            return {
                outside[home + name]: (number, ".".join(name) if len(homes) == 1 else None)
                for home in sorted(homes)
                for number, name in enumerate(shapes)
            }

        # The tree has them in another arrangement than the optimizer does.
        weights: dict[int, tuple[int, str | None]] = {}
        matched: set[int] = set()
        for number, (name, shape) in enumerate(shapes.items()):
            if not (alike := [path for path, own in present.items() if own == shape]):
                raise ValueError(
                    f"the tree lacks the weight {'.'.join(name)!r} of shape {shape}, which could "
                    "then not roll back: pass the weights as well as the opt_state"
                )
            named = [outside[p] for p in [p for p in alike if p[-1:] == name[-1:]] or alike]
            # Weights that look alike are most likely in the same order in both arrangements.
            free = [position for position in named if position not in matched]
            matched.update(free[:1])
            weights |= dict.fromkeys(free, (number, None))
        return weights

    def _inner_state(self) -> dict[Path, int]:
        start = (*self._root, "inner_state")
        return {p[len(start) :]: i for p, i in self.positions.items() if p[: len(start)] == start}

    def _moments(self) -> Sequence[int]:
        """Not schedules, nor random keys. Adam's count is no schedule: its moments depend on it."""
        inner = self._inner_state()
        beside_moments = {
            path[:i] for path in inner for i, name in enumerate(path) if name in MOMENT_FIELDS
        }
        plateaus = {path[:-1] for path in inner if path[-1:] == (_OF_A_PLATEAU_SCHEDULE,)}

        def goes_back(path: Path, leaf: Any) -> bool:
            if _OF_SCHEDULES.intersection(path) or path[:-1] in plateaus:
                return False
            if jnp.issubdtype(leaf.dtype, jnp.signedinteger) or leaf.dtype == jnp.uint8:
                return path[:-1] in beside_moments or bool(MOMENT_FIELDS.intersection(path))
            return _holds_floats(leaf)

        return [i for path, i in inner.items() if goes_back(path, self._leaves[i])]


def _float_shapes(params: Any) -> dict[Path, tuple[int, ...]]:
    found = jax.tree.leaves_with_path(params)
    return {path_names(keys): param.shape for keys, param in found if _holds_floats(param)}


def _holds_floats(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def _is_ordinary(leaf: Any) -> bool:
    """Whether its size can be watched. Others roll back only with a snapshot, as weights do."""
    return bool(jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize > 1)
