"""`ResolvedRule`, the base class of every rule's implementation, and the records that it exchanges.

A public `Rule` only describes a rule. Resolving it for a `Layout` matches its patterns to tensors
and gives a `ResolvedRule`, which says what it needs, takes its part in a step, and builds, saves
and loads its state. It holds no state itself.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clipcore._criteria._criterion import Criterion, Memory, require_keys
from clipcore._engine import _saved
from clipcore._engine._diagnostics import Recording
from clipcore._engine._gradients import Gradients, Mask
from clipcore._engine._layout import Layout
from clipcore._engine._state import NAN_CODE, MetricNames, State, cast_state
from clipcore._errors import StateError, warn
from clipcore._ops import Ops
from clipcore._types import Array, History, Scope, Tensor


class Needs(NamedTuple):
    """What a rule asks of an adapter. Each text is empty, or is used in an error message.

    Attributes:
        layout: True if the rule needs the tensors' names and shapes.
        weights: The name of a rule that needs the weights.
        skip: The name of a rule that needs a way to skip the optimizer's step.
        update: The name of a rule that needs to see and shrink the optimizer's update.
        loss: The name of a rule that needs the loss.
        near_zero_advice: The advice to give if many norms are near zero and mislead the rule.
        tensor_norms: Why the global norm is not enough. This and `elements` restrict replay.
        elements: Why each tensor's norm is not enough.
    """

    layout: bool = False
    weights: str = ""
    skip: str = ""
    update: str = ""
    loss: str = ""
    near_zero_advice: str = ""
    tensor_norms: str = ""
    elements: str = ""


def merge_needs(needs: Iterable[Needs]) -> Needs:
    """Return the needs of several rules together. Each field comes from the first that sets it."""
    columns: Iterable[Any] = zip(*needs, strict=True)
    return Needs._make(next(filter(None, column), column[0]) for column in columns)


class RuleInput(NamedTuple):
    """The gradients as one rule finds them.

    Attributes:
        ops: The adapter's interfaces.
        gradients: The step's gradients, through which the rule changes them.
        norms: Each tensor's norm, or 0 if the tensor is missing, not this rule's, or not active.
        total: The norm of `norms`, with shape (1,).
        active: Which tensors the rule may change and learn from: one flag for all, or one each.
        reported: The norm for the metrics. NaN or inf in an excluded tensor shows here too.
        is_nonfinite: True if `reported` is NaN or inf.
        verdict: The result of `judge` in this step, if the rule can skip.
    """

    ops: Ops
    gradients: Gradients
    norms: Array
    total: Array
    active: Array
    reported: Array
    is_nonfinite: Array
    verdict: "RuleResult | None" = None

    def replace(self, **changes: Any) -> "RuleInput":
        """Return what `_replace` does, which `torch.compile` cannot trace in PyTorch 2.8."""
        return RuleInput(*[changes.get(name, getattr(self, name)) for name in RuleInput._fields])


class RuleResult(NamedTuple):
    """What a rule did in one step. None means that the rule has no such result.

    Attributes:
        total: The norm that the rule left.
        changed: True where it changed a gradient: one flag for all tensors, or one each.
        history: The rule's new history.
        limit: The value of the `limit` gauge.
        skip: True if the rule skips the step.
        parts: The input and the result of each rule inside, by name.
        metrics: The metrics that the rule has declared: a flag for a counter, a value for a gauge.
    """

    total: Array
    changed: Array | None = None
    history: History | None = None
    limit: Array | None = None
    skip: Array | None = None
    parts: Mapping[str, tuple[RuleInput, "RuleResult"]] = {}
    metrics: Mapping[str, Array] = {}


class Allowance(NamedTuple):
    """How far a rule lets the optimizer move each tensor in this step.

    Attributes:
        ceilings: The largest norm of each tensor's change.
        sizes: What each change is divided by to give its update ratio.
        learn: Takes those ratios, with 0 for a tensor that has none, and returns the new history.
    """

    ceilings: Array
    sizes: Array
    learn: Callable[[Array], History]


class MonitoredStep(NamedTuple):
    """A finished step of the rule inside a monitor. The norms are from before any clipping."""

    tensor_norms: Array
    norm: Array
    limit: Array | None
    changed: Array
    skip: Array
    state: State


class HostStep(NamedTuple):
    """A `MonitoredStep` in Python's numbers. A rule without a limit has inf."""

    tensor_norms: Array
    norm: float
    limit: float
    changed: bool
    skip: bool
    counts: Sequence[int]


class ResolvedRule:
    """A rule for one layout of tensors. Without a subclass it only measures, as `no_op` does.

    A subclass overrides `apply` to change gradients, `judge` to skip steps, or `allow` to bound the
    optimizer's update.

    Args:
        name: The name of the preset that builds the rule.
        memory: What the rule learns, with a row for each tensor if `scope` is "tensor".
        counters: The names of the rule's counters, beside those that every rule has.
        gauges: The names of its further gauges. `"limit"` is filled from `RuleResult.limit`.
        parts: The rules inside, which have state and metrics of their own.
        saved_format: The format of the rule's saved state, which is the first that could hold it.

    Attributes:
        positions: The positions of the tensors that the rule works on.
        mask: The same as a `Mask`.
        left_out: The positions that this rule or an outer one excludes.
        tensors: The tensors that the history's rows belong to, if it has a row for each.
        needs: What the rule and its parts ask of an adapter.
        bounded: The positions of the tensors whose updates the rule or its parts bound.
        is_adaptive: True if the rule bounds updates, and all of its bounds are adaptive.
        is_only_for_updates: True if the rule has no use for the gradients.
    """

    is_monitor = False
    """A monitor is the outermost rule, and records what its part `WRAPPED` did in each step."""
    has_single_limit = False
    """True if the rule only clips the global 2-norm, and can do that in `step_on_floats`."""
    is_plain_chain = False
    """True if the rule only runs its parts one after another, each on all tensors."""

    def __init__(
        self,
        name: str,
        layout: Layout,
        exclude: tuple[str, ...],
        needs: Needs,
        *,
        memory: Memory | None = None,
        scope: Scope = "tensor",
        norm_type: float = 2.0,
        counters: tuple[str, ...] = (),
        gauges: tuple[str, ...] = (),
        parts: Mapping[str, "ResolvedRule"] | None = None,
        saved_format: int = 2,
    ) -> None:
        self.name = name
        self.exclude = exclude
        self.memory = memory
        self.scope = scope
        self.norm_type = norm_type
        self.parts = dict(parts or {})
        self.saved_format = saved_format
        self.has_limit = "limit" in gauges
        is_per_tensor = memory is not None and scope == "tensor"
        self.tensors = layout.history_layout() if is_per_tensor else None
        self._select_tensors(layout)

        inner = self.parts.values()
        self.has_history: bool = memory is not None or any(part.has_history for part in inner)
        self.has_tensor_histories: bool = is_per_tensor or any(
            part.has_tensor_histories for part in inner
        )
        reason = "exclude needs the norm of the remaining tensors" if exclude else ""
        implied = Needs(layout=bool(exclude) or is_per_tensor, tensor_norms=reason)
        self.needs: Needs = merge_needs([implied, needs, *(part.needs for part in inner)])

        bounded = frozenset(self.positions if needs.update else ())
        self.bounded: frozenset[int] = bounded.union(*(part.bounded for part in inner))
        are_adaptive = [part.is_adaptive for part in inner if part.needs.update]
        self.is_adaptive: bool = bool(are_adaptive) and all(are_adaptive)
        self.is_only_for_updates: bool = bool(needs.update) or (
            bool(inner) and all(part.is_only_for_updates for part in inner)
        )

        if self.needs.update:  # `Update` fills these in, for the rule and for all around it.
            counters += ("bounded_steps",)
            gauges += ("update_ratio",)
        self.metric_names: MetricNames = MetricNames(
            tuple(dict.fromkeys(MetricNames().counts + counters)),
            tuple(dict.fromkeys(MetricNames().gauges + gauges)),
            {name: part.metric_names for name, part in self.parts.items()},
        )

    def _select_tensors(self, layout: Layout) -> None:
        """Match `exclude`, and work out which tensors are the rule's and which rows they have."""
        excluded = {i for pattern in self.exclude for i in layout.select("exclude", pattern)}
        if excluded and len(excluded) == len(layout.positions()) and not layout.elsewhere:
            warn(f"exclude={self.exclude!r} covers every tensor, so nothing is clipped")
        self.left_out = tuple(sorted(excluded.union(layout.left_out or ())))
        included = set(layout.positions()).difference(self.left_out)
        self.positions = tuple(sorted(included))
        # The settings alone decide if a mask is None, so that all pipeline stages take one path.
        everything = range(len(layout.shapes))
        takes_all = layout.part is None and layout.left_out is None and not self.exclude
        self.mask: Mask = None if takes_all else tuple(i in included for i in everything)
        self._excluded: Mask = tuple(i in excluded for i in everything) if self.exclude else None
        # Inside a partition, a per-tensor history has rows only for the tensors of the part.
        self._row_positions = self._tensor_rows = None
        if self.tensors is not None and layout.part is not None:
            self._row_positions = layout.part or (0,)
            row_of = {position: row for row, position in enumerate(layout.part)}
            self._tensor_rows = tuple(row_of.get(i, 0) for i in everything)

    # One step

    def measure(
        self, gradients: Gradients, active: Array | None = None, verdict: RuleResult | None = None
    ) -> RuleInput:
        """Take the norms that the rule works on.

        The outermost rule gets no `active`. All its tensors are active, unless the step is
        non-finite. Such a step then has norms of 0, from which no rule learns.
        """
        ops, xp, p = gradients.ops, gradients.ops.xp, self.norm_type
        norms = gradients.norms(self.mask, p)
        reported = total = ops.total(norms, p)
        if self._excluded is not None:
            rest = gradients.total(self._excluded, p)
            reported = xp.where(xp.isfinite(rest), total, rest)
        is_finite = xp.isfinite(reported)
        is_nonfinite = ~is_finite
        is_outermost = active is None
        active = is_finite if active is None else active
        if ops.may_be_any(is_nonfinite if is_outermost else ~active):
            norms = xp.where(active, norms, 0.0)
            # On a stage with one tensor, the shape does not show whether the flag is for all.
            is_for_all = is_outermost or (active.shape == total.shape and not ops.ranks.has_stages)
            total = xp.where(active, total, 0.0) if is_for_all else ops.total(norms, p)
        return RuleInput(ops, gradients, norms, total, active, reported, is_nonfinite, verdict)

    def judge(self, inputs: RuleInput, state: State) -> RuleResult:
        """Decide whether to skip, before any rule changes anything. This needs `Needs.skip`."""
        raise NotImplementedError

    def apply(self, inputs: RuleInput, state: State) -> RuleResult:
        """Change the gradients, through `inputs.gradients`."""
        return RuleResult(inputs.total) if inputs.verdict is None else inputs.verdict

    def step_on_floats(self, norm: Any, state: State) -> tuple[float, float, History]:
        """Return the most that a positive norm may be, the limit, and the new history."""
        raise NotImplementedError

    def observe(
        self, inputs: RuleInput, criterion: Criterion, state: State
    ) -> tuple[Array, Array, History]:
        """Show this step's norms to `criterion`, and return its limit, target and new history."""
        ops = inputs.ops
        if self.scope == "tensor":
            norms = self.to_rows(ops, inputs.norms)
            limit, target, history = ops.arrays.observe(criterion, state.history, norms, np.inf)
            return self.from_rows(ops, limit), self.from_rows(ops, target), history
        last_limit: Array | float = np.inf
        if ops.arrays.may_hold_zero(inputs.total):  # Only a step with a norm of 0 repeats it.
            # A limit is never NaN, so one comparison decodes it.
            encoded = self.metric_names.get_gauge(state, "limit")
            last_limit = ops.xp.where(encoded <= NAN_CODE, np.inf, encoded)
        return ops.arrays.observe(criterion, state.history, inputs.total, last_limit)

    def to_rows(self, ops: Ops, values: Array) -> Array:
        """Turn a vector with an entry for each tensor into one with an entry per history row."""
        return values if self._row_positions is None else take(ops, values, self._row_positions)

    def from_rows(self, ops: Ops, values: Array) -> Array:
        """Undo `to_rows`. Tensors that are not this rule's get an arbitrary value."""
        return values if self._tensor_rows is None else take(ops, values, self._tensor_rows)

    # Bounds on updates

    def allow(self, ops: Ops, weight_norms: Array, state: State) -> Allowance:
        """Set each tensor's bound, before the optimizer steps. This needs `Needs.update`."""
        raise NotImplementedError

    def check_weights(self, weights: Sequence[Tensor]) -> None:
        """Warn if the bound does not suit these weights, any of which may be None."""

    def is_idle(self, state: State, *, are_all_unchecked: bool) -> bool:
        """Return whether `apply` would change neither the gradients nor this NumPy state."""
        return False

    def shares_far_over(self, state: State) -> list[tuple[Layout, Array]]:
        """Return each bound's tensors, with the share of recent steps that each was far over it."""
        parts = self.parts.items()
        return [pair for name, part in parts for pair in part.shares_far_over(state.parts[name])]

    def recently_bounded(self, ops: Ops, state: State) -> list[Array]:
        """Flag, for each adaptive bound, the tensors whose history still shows earlier cuts."""
        parts = self.parts.items()
        return [a for name, part in parts for a in part.recently_bounded(ops, state.parts[name])]

    # What only a monitor does

    def record(self, ops: Ops, state: State, step: MonitoredStep) -> tuple[State, Array]:
        """Record one step, and return the new state and whether the step is an event."""
        raise NotImplementedError

    def record_host_steps(self, state: State, steps: Sequence[HostStep]) -> State:
        """Record many steps in NumPy, as `record` would. The wrapped rule's state is left stale."""
        raise NotImplementedError

    def recording(self, state: State) -> Recording:
        """Return what is recorded in a state in NumPy."""
        raise ValueError("only a monitor keeps events: wrap the rule in clipcore.monitor(rule)")

    def activity_arrays(self, state: State) -> list[Any]:
        """Return the arrays of the state that `activity` needs."""
        raise NotImplementedError

    def activity(self, arrays: Sequence[Any]) -> list[tuple[str, tuple[int, ...], float]]:
        """Return each tensor's name, shape and activity, given `activity_arrays` in NumPy.

        The activity changes whenever the tensor gets a gradient. It is NaN for an excluded tensor.
        """
        raise NotImplementedError

    # State, in NumPy

    def init(self) -> State:
        """Return the state before the first step."""
        history = self._initial_history(1 if self.tensors is None else len(self.tensors.shapes))
        state = cast_state(State(*self.metric_names.initial(), history, {}, self.tensors))
        return state._replace(parts={name: part.init() for name, part in self.parts.items()})

    def row_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of one row of each of the history's arrays."""
        return {key: array.shape[1:] for key, array in self._initial_history(1).items()}

    def _initial_history(self, groups: int) -> dict[str, Any]:
        return {} if self.memory is None else self.memory._init_on_host(groups)

    def header(self) -> dict[str, Any]:
        """Return the entries of saved state that must be equal for this rule to load it."""
        criterion = type(self.memory).__name__ if isinstance(self.memory, Criterion) else None
        kind = {"rule": self.name, "criterion": criterion}
        if self.saved_format == 1:
            kind = {"criterion": criterion or self.name}
        norm_type = _saved.json_number(self.norm_type)
        return {"format": self.saved_format, **kind, "scope": self.scope, "norm_type": norm_type}

    def key(self) -> tuple[object, ...]:
        """Return what distinguishes this rule's state in a checkpoint. Checkpoints store it."""
        _, *kind = self.header().values()
        return (*kind, *self.exclude, *((name, *part.key()) for name, part in self.parts.items()))

    def dump(self, state: State) -> dict[str, Any]:
        """Return `state` as plain JSON data."""
        history = {key: np.asarray(array) for key, array in state.history.items()}
        saved = {
            **self.header(),
            **_saved.dump_tensors(state.tensors),
            "metrics": _saved.dump_metrics(self.metric_names, state),
            "history": {} if self.memory is None else self.memory._to_saved(history),
        }
        if self.saved_format > 1:
            parts = self.parts.items()
            saved["parts"] = {name: part.dump(state.parts[name]) for name, part in parts}
        return saved

    def load(self, data: object) -> State:
        """Undo `dump`, or raise `StateError`. The tensors are not checked until `fit`."""
        saved = _saved.check_header(_saved.unwrap_monitor_state(data), self.header())
        tensors = None if self.tensors is None else _saved.parse_tensors(saved)
        history: History = {}
        if self.memory is None:
            require_keys("history", saved["history"], set())
        else:
            groups = 1 if tensors is None else len(tensors.shapes)
            history.update(self.memory._from_saved(saved["history"], groups))
        counts, gauges = _saved.parse_metrics(saved["metrics"], self.metric_names)
        saved_parts = saved.get("parts", {})
        if not isinstance(saved_parts, Mapping) or set(saved_parts) != set(self.parts):
            names = list(saved_parts) if isinstance(saved_parts, Mapping) else saved_parts
            raise StateError(
                f"the state has parts {names!r}, but this rule has {list(self.parts)}"
                ": use the rule that saved it"
            )
        parts = {}
        for name, part in self.parts.items():
            with _name_part_in_errors(name):
                parts[name] = part.load(saved_parts[name])
        return State(counts, gauges, history, parts, tensors)

    def fit(self, state: State, like: State | None = None, *, is_loaded: bool = True) -> State:
        """Return `state` with per-tensor histories for this layout, or for that of `like`.

        Known tensors keep their history, and new ones start without. If the state `is_loaded`,
        and so is not from this run, a change of tensors may be a mistake, and gets a warning.
        """
        parts = {}
        for name, part in self.parts.items():
            with _name_part_in_errors(name):
                part_like = like and like.parts[name]
                parts[name] = part.fit(state.parts[name], part_like, is_loaded=is_loaded)
        old, new = state.tensors, self.tensors if like is None else like.tensors
        if self.memory is None or old is None or new is None:
            return state._replace(parts=parts)

        history = self._initial_history(len(new.shapes))
        shapes = list(new.shapes)
        # A part of a partition can lose all its tensors, or get its first.
        is_part = self._row_positions is not None
        is_empty = not shapes or (is_part and (old.is_placeholder() or new.is_placeholder()))
        if self.metric_names.get_counter(state, "steps")[0] > 0 and not is_empty:
            rows = _saved.match_rows(old, new)
            known = {position: row for position, row in enumerate(rows) if row is not None}
            for key in history:
                history[key] = history[key].astype(state.history[key].dtype)
                history[key][list(known)] = np.asarray(state.history[key])[list(known.values())]
            for position, row in known.items():
                if shapes[position] is None:  # A missing tensor keeps its old shape.
                    shapes[position] = old.shapes[row]
            if is_loaded and not len(known) == len(rows) == len(old.shapes):
                warn(
                    f"the state has histories for {len(old.shapes)} tensors, of which "
                    f"{len(known)} are among the {len(rows)} here. Any others start without one"
                )
        fitted = cast_state(State(state.counts, state.gauges, history))
        return fitted._replace(parts=parts, tensors=new._replace(shapes=tuple(shapes)))


def take(ops: Ops, values: Array, positions: tuple[int, ...]) -> Array:
    """Return the entries of a vector at these positions."""
    return ops.xp.take_along_axis(values, ops.arrays.constant(positions, ops.xp.int32), axis=0)


@contextlib.contextmanager
def _name_part_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except StateError as error:
        raise StateError(f"in part {name!r}, {error}") from None
