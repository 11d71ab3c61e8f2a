"""Rules without a history that treat each tensor on its own."""

import abc
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from clipcore import _settings
from clipcore._engine._gradients import Mask
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Applied, Measured, Needs, ResolvedRule
from clipcore._engine._state import State
from clipcore._numerics import filled_like
from clipcore._ops import Ops
from clipcore._ops._storage import careful_norm, is_empty, product
from clipcore._rules._rule import Patterns, Rule, common_settings, preset
from clipcore._rules._schedules import Schedule, or_schedule
from clipcore._types import Array, Nonfinite, Tensor

_EPS = 1e-8


@preset
def clip_value(
    limit: float | Schedule, *, exclude: Patterns = (), nonfinite: Nonfinite = "auto"
) -> Rule:
    """Clip each element into `[-limit, limit]`. A complex one keeps its phase.

    `exclude` and `nonfinite` are as in `clip_norm`.
    """
    checked = or_schedule(_settings.limit, "limit", limit)
    return ClipValue(checked, **common_settings(exclude, nonfinite))


@preset
def normalize(*, exclude: Patterns = (), nonfinite: Nonfinite = "auto") -> Rule:
    """Replace each gradient by `g / (norm of g + 1e-8)`.

    `exclude` and `nonfinite` are as in `clip_norm`.
    """
    return Normalize(**common_settings(exclude, nonfinite))


@preset
def standardize(*, exclude: Patterns = (), nonfinite: Nonfinite = "auto") -> Rule:
    """Replace each gradient of two or more elements by `(g - mean) / (sample std + 1e-8)`.

    `exclude` and `nonfinite` are as in `clip_norm`.
    """
    return Standardize(**common_settings(exclude, nonfinite))


@preset
def no_op(*, exclude: Patterns = (), nonfinite: Nonfinite = "auto") -> Rule:
    """Measure the gradients and clip nothing.

    `exclude` and `nonfinite` are as in `clip_norm`.
    """
    return NoOp(**common_settings(exclude, nonfinite))


class _Stateless(Rule):
    """A rule that needs nothing of the layout but which tensors are its own."""

    _asks_for: ClassVar[Needs]

    @abc.abstractmethod
    def _apply(self, seen: Measured, chosen: Mask) -> Applied: ...

    def _resolve(self, layout: Layout) -> ResolvedRule:
        return _ResolvedStateless(self, layout)


class _ResolvedStateless(ResolvedRule):
    saved_format = 1

    def __init__(self, rule: _Stateless, layout: Layout) -> None:
        super().__init__(rule._name, layout, rule.exclude, rule._asks_for)
        self.rule = rule

    def apply(self, seen: Measured, state: State) -> Applied:
        return self.rule._apply(seen, self.chosen)


@dataclass(frozen=True, repr=False)
class NoOp(_Stateless):
    _name: ClassVar[str] = "no_op"
    _asks_for: ClassVar[Needs] = Needs()

    def _apply(self, seen: Measured, chosen: Mask) -> Applied:
        return Applied(seen.total)


@dataclass(frozen=True, repr=False)
class ClipValue(_Stateless):
    limit: float

    _name: ClassVar[str] = "clip_value"
    _asks_for: ClassVar[Needs] = Needs(elements="clip_value needs each element of the gradients")

    def _apply(self, seen: Measured, chosen: Mask) -> Applied:
        ops = seen.ops
        gradients = seen.gradients
        peaks = gradients.norms(chosen, math.inf)
        over = seen.active & (peaks > filled_like(ops.xp, peaks, self.limit))
        if not ops.may_be_any(over):
            return Applied(seen.total, over)
        gradients.replace(chosen, ops.kernels.clamp(gradients.elements(chosen), self.limit, over))
        return Applied(gradients.total(chosen, 2.0), over)


@dataclass(frozen=True, repr=False)
class Normalize(_Stateless):
    _name: ClassVar[str] = "normalize"
    _asks_for: ClassVar[Needs] = Needs(tensor_norms="normalize needs the norm of each tensor")

    def _apply(self, seen: Measured, chosen: Mask) -> Applied:
        changed = seen.norms > 0
        factors = seen.ops.xp.where(changed, 1 / (seen.norms + _EPS), 1.0)
        seen.gradients.scale(chosen, factors)
        return Applied(seen.ops.total(seen.norms * factors, 2.0), changed)


@dataclass(frozen=True, repr=False)
class Standardize(_Stateless):
    _name: ClassVar[str] = "standardize"
    _asks_for: ClassVar[Needs] = Needs(elements="standardize needs each element of the gradients")

    def _apply(self, seen: Measured, chosen: Mask) -> Applied:
        ops = seen.ops
        grads = seen.gradients.elements(chosen)
        xp = ops.xp
        storage = ops.kernels.storage
        sparse = [i for i, grad in enumerate(grads) if storage.is_sparse(grad)]
        if sparse:
            raise ValueError(
                f"standardize would make the sparse gradient at position {sparse[0]} dense: "
                "name its tensor in exclude, or use a dense gradient"
            )
        means, deviations, sizes = ops.kernels.measure_each(partial(_moments, ops), grads)
        if ops.ranks.has_shards:
            means, deviations, sizes = _joined_moments(ops, means, deviations, sizes)
        changed = (seen.norms > 0) & (sizes > 1)
        factors = 1 / (deviations / xp.sqrt(xp.maximum(sizes - 1, 1.0)) + _EPS)
        standardized = ops.kernels.rewrite(
            grads, changed, lambda i, values: product(storage, values - means[i], factors[i])
        )
        seen.gradients.replace(chosen, standardized)
        return Applied(ops.total(xp.where(changed, deviations * factors, seen.norms), 2.0), changed)


def _moments(ops: Ops, grads: Sequence[Tensor]) -> tuple[list[Array], Array, Array]:
    """Each tensor's mean, the 2-norm of its deviations from that, and its size, on this rank."""
    kernels = ops.kernels
    ranks = ops.ranks
    storage = kernels.storage
    xp = storage.xp
    sizes = [0 if is_empty(grad) else math.prod(storage.stored(grad).shape) for grad in grads]
    arrays = [storage.stored(g) if n else xp.zeros(1) for g, n in zip(grads, sizes, strict=True)]
    # Measured from one of the elements, a constant tensor's deviations are exactly 0.
    origins = ranks.merge_collectives([storage.widened(storage.some_element(a)) for a in arrays])

    def around(centers: Sequence[Array], i: int) -> Iterable[Array]:
        return (storage.widened(piece) - centers[i] for piece in storage.pieces(arrays[i]))

    means = ranks.merge_collectives(
        [
            origins[i] + xp.sum(xp.stack([xp.sum(a / max(n, 1)) for a in around(origins, i)]))
            for i, n in enumerate(sizes)
        ]
    )
    deviations = [careful_norm(storage, around(means, i), 2.0) for i in range(len(grads))]
    counts = [xp.full((), float(size), dtype=storage.dtype) for size in sizes]
    return means, kernels.vector(deviations), kernels.vector(counts)


def _joined_moments(
    ops: Ops, means: list[Array], deviations: Array, sizes: Array
) -> tuple[list[Array], Array, Array]:
    """The moments of whole tensors from those of their shards."""
    xp = ops.xp
    ranks = ops.ranks
    storage = ops.kernels.storage
    if any(storage.xp.abs(mean).dtype != mean.dtype for mean in means):
        raise ValueError(
            "standardize does not take complex gradients in a sharded run: exclude those tensors"
        )
    own = ops.kernels.vector([storage.xp.astype(mean, storage.dtype) for mean in means])
    size = ranks.reduce_shards(sizes, "sum")
    # As in the local mean, an origin among the values keeps a constant tensor exact.
    origin = ranks.reduce_shards(xp.where(sizes > 0, own, -math.inf), "max")
    origin = xp.where(size > 0, origin, 0.0)
    mean = origin + ranks.reduce_shards((own - origin) * (sizes / xp.maximum(size, 1.0)), "sum")
    deviations = ranks.join_shards(xp.hypot(deviations, xp.sqrt(sizes) * (own - mean)), 2.0)
    mean = ranks.agree(xp.where(size > 0, mean, -math.inf))
    size = ranks.agree(size)
    mean = xp.where(size > 0, mean, 0.0)
    return [mean[i] for i in range(len(means))], ranks.agree(deviations), size
