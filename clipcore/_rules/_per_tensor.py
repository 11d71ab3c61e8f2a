"""Rules that treat each tensor on its own: `adagc`, `clip_rms`, `clip_value` and the like."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from clipcore import _settings
from clipcore._criteria._criterion import Criterion, HostHistory, Memory, require_non_negative
from clipcore._engine._layout import Layout
from clipcore._engine._resolved_rule import Needs, ResolvedRule, RuleInput, RuleResult
from clipcore._engine._state import State
from clipcore._numerics import filled_like, increment, shrink_factors
from clipcore._ops import Ops
from clipcore._ops._kernels import is_empty, multiply, safe_norm
from clipcore._rules._rule import Patterns, Rule, Schedule, make_rule, or_schedule, preset
from clipcore._types import Array, History, Namespace, Nonfinite, Tensor

_EPS = 1e-8


@preset
def adagc(
    alpha: float = 0.99,
    r_thresh: float = 1.04,
    *,
    warmup_steps: int = 100,
    warmup_clip: float = 1.0,
    exclude: Patterns = (),
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Clip each tensor to `r_thresh` times the moving average of its own clipped norms.

    From Wang et al. 2025, "AdaGC: Enhancing LLM Pretraining Stability via Adaptive Gradient
    Clipping", https://arxiv.org/abs/2502.11034. The defaults are those of the authors' code.

    Args:
        alpha: Decay of the averages (the paper's beta).
        r_thresh: The largest ratio of a tensor's norm to its average (lambda_rel).
        warmup_steps: For this many steps the global norm is clipped instead, and each average
            starts as the smallest clipped norm that its tensor had in them.
        warmup_clip: The limit on the global norm during the warm-up (lambda_abs).
        exclude: See `clip_norm`.
        nonfinite: See `clip_norm`.

    >>> import clipcore
    >>> clipper = clipcore.Clipper(clipcore.adagc(r_thresh=2, warmup_steps=2))
    >>> [clipper([[norm]])[0].item() for norm in (4.0, 0.25, 100.0)]
    [1.0, 0.25, 0.5]
    """
    return make_rule(
        "adagc",
        AdaGC,
        alpha=_settings.decay("alpha", alpha),
        r_thresh=_settings.positive("r_thresh", r_thresh),
        warmup_steps=_settings.count("warmup_steps", warmup_steps, 0),
        warmup_clip=_settings.limit("warmup_clip", warmup_clip),
        exclude=exclude,
        nonfinite=nonfinite,
    )


class Averages(Memory):
    """AdaGC's history. `seen` counts observations, and a tensor's `mean` is 0 until it has one."""

    def init(self, xp: Namespace, groups: int) -> History:
        return {"seen": xp.zeros(groups, dtype=xp.int32), "mean": xp.zeros(groups)}

    def _from_saved(self, saved: Mapping[str, Any], groups: int) -> HostHistory:
        return require_non_negative(super()._from_saved(saved, groups), "seen", "mean")


class AdaGC(ResolvedRule):
    """Clips the global norm during the warm-up, and then each tensor to its own average."""

    def __init__(
        self,
        layout: Layout,
        alpha: float,
        r_thresh: float,
        warmup_steps: int,
        warmup_clip: float,
        exclude: tuple[str, ...],
    ) -> None:
        needs = Needs(tensor_norms="adagc needs the norm of each tensor")
        super().__init__("adagc", layout, exclude, needs, memory=Averages())
        self._alpha = alpha
        self._r_thresh = r_thresh
        self._warmup_steps = warmup_steps
        self._warmup_clip = warmup_clip

    def apply(self, inputs: RuleInput, state: State) -> RuleResult:
        ops, xp = inputs.ops, inputs.ops.xp
        norms = self.to_rows(ops, inputs.norms)
        mean = state.history["mean"]
        count = xp.max(state.history["seen"], keepdims=True)
        is_warming_up = count < self._warmup_steps

        cap = filled_like(xp, inputs.total, self._warmup_clip)
        limits = self._r_thresh * mean
        factors = xp.where(
            is_warming_up,
            shrink_factors(xp, inputs.total, cap, inputs.total > cap),
            shrink_factors(xp, norms, limits, (mean > 0) & (norms > limits)),
        )
        changed = self.from_rows(ops, factors < 1) & (inputs.norms > 0)
        if ops.may_be_any(changed):
            inputs.gradients.scale(self.mask, self.from_rows(ops, factors))

        clipped = norms * factors
        smallest = xp.minimum(xp.where(mean > 0, mean, math.inf), clipped)
        moved = mean + (1 - self._alpha) * (clipped - mean)
        new_mean = xp.where(is_warming_up | (mean == 0), smallest, moved)
        history = {
            "seen": xp.where(inputs.total > 0, increment(xp, count), state.history["seen"]),
            # Learning a norm of 0, which LoRA starts with, would hold the tensor at 0 for good.
            "mean": xp.where(clipped > 0, new_mean, mean),
        }
        return RuleResult(ops.total(clipped, 2.0), changed, history)


@preset
def clip_rms(
    limit: float | Schedule, *, exclude: Patterns = (), nonfinite: Nonfinite = "auto"
) -> Rule:
    """Scale each tensor down when the root mean square of its elements is over a limit.

    This is optax's `clip_by_block_rms`. The arguments are those of `clip_norm`, except that `limit`
    cannot be a criterion. For that, use `clip_norm(criterion, scope="tensor")`.

    >>> import clipcore
    >>> clipcore.Clipper(clipcore.clip_rms(2.5))({"a": [1.0, 7.0], "b": [2.0, 2.0]})
    {'a': array([0.5, 3.5]), 'b': array([2., 2.])}
    """
    if isinstance(limit, Criterion):
        raise ValueError(
            "clip_rms takes no criterion, whose limit would not depend on a tensor's size: use "
            "clip_norm(criterion, scope='tensor')"
        )
    checked = or_schedule(_settings.limit, "limit", limit)
    return make_rule("clip_rms", ClipRms, limit=checked, exclude=exclude, nonfinite=nonfinite)


class ClipRms(ResolvedRule):
    def __init__(self, layout: Layout, limit: float, exclude: tuple[str, ...]) -> None:
        needs = Needs(layout=True, elements="clip_rms needs the size of each tensor")
        super().__init__("clip_rms", layout, exclude, needs)
        self._limit = limit
        self._root_sizes = layout.root_sizes()

    def apply(self, inputs: RuleInput, state: State) -> RuleResult:
        ops, xp, norms = inputs.ops, inputs.ops.xp, inputs.norms
        root_sizes = ops.arrays.constant(self._root_sizes, ops.arrays.dtype)
        limits = filled_like(xp, norms, self._limit)
        over = norms / root_sizes > limits
        # Where nothing is over, the product may be beyond the float range.
        ceilings = xp.where(over, limits, 0.0) * root_sizes
        inputs.gradients.shrink(self.mask, norms, ceilings, over)
        return RuleResult(ops.total(xp.where(over, ceilings, norms), 2.0), over)


@preset
def clip_value(
    limit: float | Schedule, *, exclude: Patterns = (), nonfinite: Nonfinite = "auto"
) -> Rule:
    """Clip each element into `[-limit, limit]`. A complex one keeps its phase.

    See `clip_norm` for `exclude` and `nonfinite`.
    """
    checked = or_schedule(_settings.limit, "limit", limit)
    return make_rule("clip_value", ClipValue, limit=checked, exclude=exclude, nonfinite=nonfinite)


class ClipValue(ResolvedRule):
    def __init__(self, layout: Layout, limit: float, exclude: tuple[str, ...]) -> None:
        needs = Needs(elements="clip_value needs each element of the gradients")
        super().__init__("clip_value", layout, exclude, needs, saved_format=1)
        self._limit = limit

    def apply(self, inputs: RuleInput, state: State) -> RuleResult:
        ops, gradients = inputs.ops, inputs.gradients
        peaks = gradients.norms(self.mask, math.inf)
        over = inputs.active & (peaks > filled_like(ops.xp, peaks, self._limit))
        if not ops.may_be_any(over):
            return RuleResult(inputs.total, over)
        clamped = ops.kernels.clamp(gradients.elements(self.mask), self._limit, over)
        gradients.replace(self.mask, clamped)
        return RuleResult(gradients.total(self.mask, 2.0), over)


@preset
def no_op(*, exclude: Patterns = (), nonfinite: Nonfinite = "auto") -> Rule:
    """Measure the gradients and clip nothing.

    See `clip_norm` for `exclude` and `nonfinite`.
    """
    resolver = partial(ResolvedRule, "no_op", needs=Needs(), saved_format=1)
    return make_rule("no_op", resolver, exclude=exclude, nonfinite=nonfinite)


@preset
def normalize(*, exclude: Patterns = (), nonfinite: Nonfinite = "auto") -> Rule:
    """Replace each gradient by `g / (norm of g + 1e-8)`.

    See `clip_norm` for `exclude` and `nonfinite`.
    """
    return make_rule("normalize", Normalize, exclude=exclude, nonfinite=nonfinite)


class Normalize(ResolvedRule):
    def __init__(self, layout: Layout, exclude: tuple[str, ...]) -> None:
        needs = Needs(tensor_norms="normalize needs the norm of each tensor")
        super().__init__("normalize", layout, exclude, needs, saved_format=1)

    def apply(self, inputs: RuleInput, state: State) -> RuleResult:
        changed = inputs.norms > 0
        factors = inputs.ops.xp.where(changed, 1 / (inputs.norms + _EPS), 1.0)
        inputs.gradients.scale(self.mask, factors)
        return RuleResult(inputs.ops.total(inputs.norms * factors, 2.0), changed)


@preset
def standardize(*, exclude: Patterns = (), nonfinite: Nonfinite = "auto") -> Rule:
    """Replace each gradient of two or more elements by `(g - mean) / (sample std + 1e-8)`.

    See `clip_norm` for `exclude` and `nonfinite`.
    """
    return make_rule("standardize", Standardize, exclude=exclude, nonfinite=nonfinite)


class Standardize(ResolvedRule):
    def __init__(self, layout: Layout, exclude: tuple[str, ...]) -> None:
        needs = Needs(elements="standardize needs each element of the gradients")
        super().__init__("standardize", layout, exclude, needs, saved_format=1)

    def apply(self, inputs: RuleInput, state: State) -> RuleResult:
        ops, xp, storage = inputs.ops, inputs.ops.xp, inputs.ops.kernels.storage
        grads = inputs.gradients.elements(self.mask)
        sparse = [i for i, grad in enumerate(grads) if storage.is_sparse(grad)]
        if sparse:
            raise ValueError(
                f"standardize would make the sparse gradient at position {sparse[0]} dense: "
                "name its tensor in exclude, or use a dense gradient"
            )
        means, deviations, sizes = ops.kernels.measure_each(partial(_local_moments, ops), grads)
        if ops.ranks.has_shards:
            means, deviations, sizes = _join_moments(ops, means, deviations, sizes)
        changed = (inputs.norms > 0) & (sizes > 1)
        factors = 1 / (deviations / xp.sqrt(xp.maximum(sizes - 1, 1.0)) + _EPS)
        standardized = ops.kernels.rewrite(
            grads, changed, lambda i, values: multiply(storage, values - means[i], factors[i])
        )
        inputs.gradients.replace(self.mask, standardized)
        norms = xp.where(changed, deviations * factors, inputs.norms)
        return RuleResult(ops.total(norms, 2.0), changed)


def _local_moments(ops: Ops, grads: Sequence[Tensor]) -> tuple[list[Array], Array, Array]:
    """Return, for this rank, each tensor's mean, the 2-norm of its deviations, and its size."""
    kernels, ranks = ops.kernels, ops.ranks
    storage, xp = kernels.storage, kernels.storage.xp
    sizes = [0 if is_empty(grad) else math.prod(storage.stored(grad).shape) for grad in grads]
    arrays = [storage.stored(g) if n else xp.zeros(1) for g, n in zip(grads, sizes, strict=True)]

    def offsets_from(centers: Sequence[Array], i: int) -> Iterable[Array]:
        return (storage.widened(piece) - centers[i] for piece in storage.pieces(arrays[i]))

    # Measured from one of the elements, a constant tensor's deviations are exactly 0.
    origins = ranks.merge_collectives([storage.widened(storage.some_element(a)) for a in arrays])
    means = []
    for i, size in enumerate(sizes):
        sums = [xp.sum(offsets / max(size, 1)) for offsets in offsets_from(origins, i)]
        means.append(origins[i] + xp.sum(xp.stack(sums)))
    means = ranks.merge_collectives(means)
    deviations = [safe_norm(storage, offsets_from(means, i), 2.0) for i in range(len(grads))]
    counts = [xp.full((), float(size), dtype=storage.dtype) for size in sizes]
    return means, kernels.vector(deviations), kernels.vector(counts)


def _join_moments(
    ops: Ops, means: list[Array], deviations: Array, sizes: Array
) -> tuple[list[Array], Array, Array]:
    """Return the moments of whole tensors, given those of this rank's shards."""
    xp, ranks, storage = ops.xp, ops.ranks, ops.kernels.storage
    if any(storage.xp.abs(mean).dtype != mean.dtype for mean in means):
        raise ValueError(
            "standardize does not take complex gradients in a sharded run: exclude those tensors"
        )
    local = ops.kernels.vector([storage.xp.astype(mean, storage.dtype) for mean in means])
    size = ranks.reduce_shards(sizes, "sum")
    # An origin among the values keeps a constant tensor exact here too.
    origin = ranks.reduce_shards(xp.where(sizes > 0, local, -math.inf), "max")
    origin = xp.where(size > 0, origin, 0.0)
    mean = origin + ranks.reduce_shards((local - origin) * (sizes / xp.maximum(size, 1.0)), "sum")
    deviations = ranks.join_shards(xp.hypot(deviations, xp.sqrt(sizes) * (local - mean)), 2.0)
    mean = ranks.agree(xp.where(size > 0, mean, -math.inf))
    size = ranks.agree(size)
    mean = xp.where(size > 0, mean, 0.0)
    return [mean[i] for i in range(len(means))], ranks.agree(deviations), size
