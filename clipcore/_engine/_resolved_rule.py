"""A rule that has been bound to a layout: what it needs, its state, and its part in a step."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clipcore._criteria._criterion import Criterion, Memory, require_keys
from clipcore._engine import _saved
from clipcore._engine._gradients import Gradients, Mask
from clipcore._engine._layout import Layout
from clipcore._engine._metrics import MetricNames, decoded_limit
from clipcore._engine._recording import Recording
from clipcore._engine._rows import matching_rows
from clipcore._engine._state import State, cast_state
from clipcore._errors import StateError, warn
from clipcore._ops import Ops
from clipcore._types import Array, History, Scope, Tensor


class Needs(NamedTuple):
    """What a rule asks of an adapter. A text names who asks, or why, for the error message."""

    layout: bool = False
    """The tensors' names and shapes."""
    weights: str = ""
    skip: str = ""
    """A way to leave out the optimizer's step."""
    update: str = ""
    """A way to see and shrink what the optimizer does to the weights."""
    loss: str = ""
    steady_norms: str = ""
    """No steps with a norm near zero among the others. The text says what to do if there are."""
    tensor_norms: str = ""
    """More than the global norm. This and the next decide what can be replayed."""
    elements: str = ""
    """More than each tensor's norm."""

    def with_those_of(self, others: Iterable["Needs"]) -> "Needs":
        merged: list[Any] = [next(filter(None, each), each[0]) for each in zip(self, *others)]  # noqa: B905
        return Needs(*merged)


class Measured(NamedTuple):
    """The gradients as one rule finds them."""

    ops: Ops
    gradients: Gradients
    norms: Array
    """One for each tensor. It is 0 where the tensor is missing, not this rule's, or not active."""
    total: Array
    """The norm of `norms`, with shape (1,)."""
    active: Array
    """Which tensors the rule may change and learn from: one flag for all, or one each."""
    reported: Array
    """The norm for the metrics, which is non-finite if any gradient in the rule's reach is."""
    is_bad: Array
    """Whether `reported` is not finite."""
    verdict: "Applied | None" = None
    """What `judge` found in this step, if the rule can skip."""


class Applied(NamedTuple):
    """What a rule did in one step."""

    total: Array
    """The norm that it left."""
    changed: Array | None = None
    """Whether it changed a gradient: one flag for all, or one each."""
    history: History | None = None
    limit: Array | None = None
    skip: Array | None = None
    parts: Mapping[str, tuple[Measured, "Applied"]] = {}
    metrics: Mapping[str, Array] = {}
    """For those that the rule has declared: a flag for a count, and a value for a reading."""


class Allowance(NamedTuple):
    """How far a rule lets the optimizer move each tensor in this step."""

    ceilings: Array
    sizes: Array
    """What a change is divided by, for `update_ratio`."""
    learn: Callable[[Array], History]
    """From each tensor's ratio, which is 0 where it has none, to the rule's new history."""


class Recorded(NamedTuple):
    """A finished step of the rule inside one that records."""

    tensor_norms: Array
    """As they came."""
    norm: Array
    limit: Array | None
    changed: Array
    skip: Array
    state: State


class Row(NamedTuple):
    """A `Recorded` step on the host, in Python's own numbers. Without a limit, that is inf."""

    tensor_norms: Array
    norm: float
    limit: float
    changed: bool
    skip: bool
    counts: Sequence[int]


class ResolvedRule:
    """A subclass overrides `apply` to change gradients, `judge` to skip steps, or `allow` to bound
    the optimizer's update.

    Args:
        name: That of the function that builds the rule.
        memory: What the rule learns, with a row for each tensor if `scope` is "tensor".
        counts: The names of the rule's own counters, beside those that every rule has.
        readings: The same for values of the last step. `"limit"` is filled from `Applied.limit`.
        parts: The rules inside, which have state and metrics of their own.
    """

    saved_format = 2
    """The first format that could hold this rule's state, so that older releases load it too."""
    is_monitor = False
    """A monitor is the outermost rule, and is shown what its part `WRAPPED` did in each step."""
    is_one_limit = False
    """Whether all that it does is to clip the whole gradient's 2-norm, with `limit_on_floats`."""
    is_plain_chain = False
    """Whether it only runs its parts one after another, each on all tensors."""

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
        counts: tuple[str, ...] = (),
        readings: tuple[str, ...] = (),
        parts: Mapping[str, "ResolvedRule"] | None = None,
    ) -> None:
        self.name = name
        self.exclude = exclude
        self.memory = memory
        self.scope = scope
        self.norm_type = norm_type
        self.parts = dict(parts or {})
        self.has_limit = "limit" in readings
        is_per_tensor = memory is not None and scope == "tensor"
        self.tensors = layout.own_tensors() if is_per_tensor else None
        """The tensors that the history's rows belong to."""

        excluded = {i for pattern in exclude for i in layout.select("exclude", pattern)}
        if excluded and len(excluded) == len(layout.positions()) and not layout.elsewhere:
            warn(f"exclude={exclude!r} covers every tensor, so nothing is clipped")
        self.left_out = tuple(sorted(excluded.union(layout.left_out or ())))
        self.positions = tuple(sorted(set(layout.positions()).difference(self.left_out)))
        """Those of the tensors that the rule works on."""
        # These are None or not by the settings alone, so that all pipeline stages take one path.
        takes_all = layout.part is None and layout.left_out is None and not exclude
        self.chosen: Mask = None if takes_all else _mask(layout, set(self.positions))
        self._excluded: Mask = _mask(layout, excluded) if exclude else None
        self._rows = self._row_of_each = None
        if is_per_tensor and layout.part is not None:
            self._rows = layout.part or (0,)
            row_of = {position: row for row, position in enumerate(layout.part)}
            self._row_of_each = tuple(row_of.get(i, 0) for i in range(len(layout.shapes)))

        inner = self.parts.values()
        self.has_history: bool = memory is not None or any(part.has_history for part in inner)
        self.has_tensor_histories: bool = is_per_tensor or any(
            part.has_tensor_histories for part in inner
        )
        shared = Needs(
            layout=bool(exclude) or is_per_tensor,
            tensor_norms="exclude needs the norm of the remaining tensors" if exclude else "",
        )
        self.needs: Needs = shared.with_those_of([needs, *(part.needs for part in inner)])
        if self.needs.update:  # `Update` fills these in, for the rule and for all around it.
            counts += ("bounded_steps",)
            readings += ("update_ratio",)
        common = MetricNames()
        self.metric_names: MetricNames = MetricNames(
            tuple(dict.fromkeys(common.counts + counts)),
            tuple(dict.fromkeys(common.readings + readings)),
            {name: part.metric_names for name, part in self.parts.items()},
        )
        own = frozenset(self.positions if needs.update else ())
        self.bounded: frozenset[int] = own.union(*(part.bounded for part in inner))
        """The positions of the tensors whose updates are bounded."""
        bounds = [part.gives_way for part in inner if part.needs.update]
        self.gives_way: bool = bool(bounds) and all(bounds)
        """Whether it bounds updates, and promises no tensor a fixed bound."""
        self.is_only_for_updates: bool = bool(needs.update) or (
            bool(self.parts) and all(part.is_only_for_updates for part in inner)
        )

    # One step

    def measure(
        self, gradients: Gradients, active: Array | None = None, verdict: Applied | None = None
    ) -> Measured:
        """Without `active`, as for the outermost rule, all is active unless the step is bad."""
        ops = gradients.ops
        p = self.norm_type
        xp = ops.xp
        norms = gradients.norms(self.chosen, p)
        reported = total = ops.total(norms, p)
        if self._excluded is not None:
            rest = gradients.total(self._excluded, p)
            reported = xp.where(xp.isfinite(rest), total, rest)
        is_finite = xp.isfinite(reported)
        is_outermost = active is None
        is_bad = ~is_finite
        active = is_finite if active is None else active
        if ops.may_be_any(is_bad if is_outermost else ~active):
            norms = xp.where(active, norms, 0.0)
            # On a stage with one tensor, the shape does not show whether the flag is for all.
            is_for_all = is_outermost or (active.shape == total.shape and not ops.ranks.has_stages)
            total = xp.where(active, total, 0.0) if is_for_all else ops.total(norms, p)
        return Measured(gradients.ops, gradients, norms, total, active, reported, is_bad, verdict)

    def judge(self, seen: Measured, state: State) -> Applied:
        """Decide whether to skip, before any rule changes anything. Needs `Needs.skip`."""
        raise NotImplementedError

    def apply(self, seen: Measured, state: State) -> Applied:
        """Change the gradients, through `seen.gradients`. As it stands, it leaves them."""
        return Applied(seen.total) if seen.verdict is None else seen.verdict

    def limit_on_floats(self, norm: Any, state: State) -> tuple[float, float, History]:
        """Returns the most that a positive norm may be, the limit, and the new history."""
        raise NotImplementedError

    def is_idle(self, state: State, *, are_all_unchecked: bool) -> bool:
        """Whether `apply` would change neither the gradients nor the history, which is in NumPy."""
        return False

    def allow(self, ops: Ops, weight_norms: Array, state: State) -> Allowance:
        """Set each tensor's bound, before the optimizer steps. Needs `Needs.update`."""
        raise NotImplementedError

    def check_weights(self, weights: Sequence[Tensor]) -> None:
        """Warn if the bound does not suit these weights, of which any may be None."""

    def shares_far_over(self, state: State) -> list[tuple[Layout, Array]]:
        """For each bound: its tensors, and on how many of the last steps each was far over it."""
        parts = self.parts.items()
        return [found for name, part in parts for found in part.shares_far_over(state.parts[name])]

    def unsettled(self, ops: Ops, state: State) -> list[Array]:
        """For each bound that gives way, the tensors whose history still shows earlier cuts."""
        parts = self.parts.items()
        return [found for name, part in parts for found in part.unsettled(ops, state.parts[name])]

    def record(self, ops: Ops, state: State, step: Recorded) -> tuple[State, Array]:
        """Returns the new state, and whether the step is an event. Needs `is_monitor`."""
        raise NotImplementedError

    def record_rows(self, state: State, rows: Sequence[Row]) -> State:
        """Record many steps in NumPy, as `record` would. Only the record is brought up to date."""
        raise NotImplementedError

    def observe(
        self, seen: Measured, criterion: Criterion, state: State
    ) -> tuple[Array, Array, History]:
        """Show `criterion` this step's norms. Returns its boundary, target and new history."""
        ops = seen.ops
        if self.scope == "tensor":
            norms = self.to_rows(ops, seen.norms)
            boundary, target, history = ops.arrays.observe(criterion, state.history, norms, np.inf)
            return self.from_rows(ops, boundary), self.from_rows(ops, target), history
        last_limit: Array | float = np.inf
        # Only a step without an observation repeats it.
        if ops.arrays.may_hold_zero(seen.total):
            last_limit = decoded_limit(ops.xp, self.metric_names.reading_of(state, "limit"))
        return ops.arrays.observe(criterion, state.history, seen.total, last_limit)

    def to_rows(self, ops: Ops, values: Array) -> Array:
        """From an entry for each tensor to one for each row of the history."""
        return _taken(ops, values, self._rows)

    def from_rows(self, ops: Ops, values: Array) -> Array:
        """The reverse. Tensors that are not this rule's get any value."""
        return _taken(ops, values, self._row_of_each)

    # State, in NumPy

    def init(self) -> State:
        groups = 1 if self.tensors is None else len(self.tensors.shapes)
        history = {} if self.memory is None else self.memory._start(groups)
        counts, readings = self.metric_names.initial()
        own = cast_state(State(counts, readings, dict(history), {}, self.tensors))
        return own._replace(parts={name: part.init() for name, part in self.parts.items()})

    def recording(self, state: State) -> Recording:
        raise ValueError("only a monitor keeps events: wrap the rule in clipcore.monitor(rule)")

    def activity_arrays(self, state: State) -> list[Any]:
        """The arrays of a monitor's state that `activity` needs."""
        raise NotImplementedError

    def activity(self, arrays: Sequence[Any]) -> list[tuple[str, tuple[int, ...], float]]:
        """Each tensor's name, shape and `WeightStats.activity`, from those arrays in NumPy."""
        raise NotImplementedError

    def row_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one row of each of the history's arrays."""
        history = {} if self.memory is None else self.memory._start(1)
        return {key: array.shape[1:] for key, array in history.items()}

    def header(self) -> dict[str, Any]:
        """What must be the same for saved state to mean the same."""
        criterion = type(self.memory).__name__ if isinstance(self.memory, Criterion) else None
        kind = {"rule": self.name, "criterion": criterion}
        if self.saved_format == 1:
            kind = {"criterion": criterion or self.name}
        norm_type = _saved.json_number(self.norm_type)
        return {"format": self.saved_format, **kind, "scope": self.scope, "norm_type": norm_type}

    def key(self) -> tuple[object, ...]:
        """Tells this rule's state from another's in one checkpoint. Users' checkpoints have it."""
        _, *kind = self.header().values()
        return (*kind, *self.exclude, *((name, *part.key()) for name, part in self.parts.items()))

    def dump(self, state: State) -> dict[str, Any]:
        history = {key: np.asarray(array) for key, array in state.history.items()}
        saved = {
            **self.header(),
            **_saved.dump_tensors(state.tensors),
            "metrics": _saved.dump_metrics(self.metric_names, state),
            "history": {} if self.memory is None else self.memory._to_saved(history),
        }
        if self.saved_format > 1:
            saved["parts"] = {
                name: part.dump(state.parts[name]) for name, part in self.parts.items()
            }
        return saved

    def load(self, given: object) -> State:
        """The inverse of `dump`. It checks all but the tensors, which is for `fit` to do."""
        saved = _saved.checked_header(_saved.without_monitor(given), self.header())
        tensors = None if self.tensors is None else _saved.parse_tensors(saved)
        history: History = {}
        if self.memory is None:
            require_keys("history", saved["history"], set())
        else:
            groups = 1 if tensors is None else len(tensors.shapes)
            history.update(self.memory._from_saved(saved["history"], groups))
        counts, readings = _saved.parse_metrics(saved["metrics"], self.metric_names)
        saved_parts = saved.get("parts", {})
        parts = {}
        if not isinstance(saved_parts, Mapping) or set(saved_parts) != set(self.parts):
            found = list(saved_parts) if isinstance(saved_parts, Mapping) else saved_parts
            raise StateError(
                f"the state has parts {found!r}, but this rule has {list(self.parts)}"
                ": use the rule that saved it"
            )
        for name, part in self.parts.items():
            with _naming_the_part(name):
                parts[name] = part.load(saved_parts[name])
        return State(counts, readings, history, parts, tensors)

    def fit(self, state: State, like: State | None = None, *, is_loaded: bool = True) -> State:
        """`state` with per-tensor histories for this layout, or for that of the state `like`.

        Known tensors keep their history, and new ones start without. If the state `is_loaded`,
        rather than this run's own, other tensors may be a mistake, and get a warning.
        """
        parts = {}
        for name, part in self.parts.items():
            with _naming_the_part(name):
                own = like and like.parts[name]
                parts[name] = part.fit(state.parts[name], own, is_loaded=is_loaded)
        tensors = self.tensors if like is None else like.tensors
        before = state.tensors
        if self.memory is None or tensors is None or before is None:
            return state._replace(parts=parts)
        history = self.memory._start(len(tensors.shapes))
        shapes = list(tensors.shapes)
        # A part of a partition can lose all its tensors, or get its first.
        is_empty = tensors.is_placeholder() or before.is_placeholder() or not shapes
        has_stepped = self.metric_names.count_of(state, "steps")[0] > 0
        if has_stepped and not (is_empty and (self._rows is not None or not shapes)):
            rows = matching_rows(before, tensors)
            known = {position: row for position, row in enumerate(rows) if row is not None}
            for key, array in history.items():
                history[key] = array = array.astype(state.history[key].dtype)
                array[list(known)] = np.asarray(state.history[key])[list(known.values())]
            for position, row in known.items():  # One that is missing now has its old shape.
                shapes[position] = (
                    before.shapes[row] if shapes[position] is None else shapes[position]
                )
            if is_loaded and not len(known) == len(rows) == len(before.shapes):
                warn(
                    f"the state has histories for {len(before.shapes)} tensors, of which "
                    f"{len(known)} are among the {len(rows)} here. Any others start without one"
                )
        fitted = State(state.counts, state.readings, dict(history))
        return cast_state(fitted)._replace(
            parts=parts, tensors=tensors._replace(shapes=tuple(shapes))
        )


def _mask(layout: Layout, positions: set[int]) -> tuple[bool, ...]:
    return tuple(i in positions for i in range(len(layout.shapes)))


def _taken(ops: Ops, values: Array, positions: tuple[int, ...] | None) -> Array:
    if positions is None:
        return values
    return ops.xp.take_along_axis(values, ops.arrays.constant(positions, ops.xp.int32), axis=0)


@contextlib.contextmanager
def _naming_the_part(name: str) -> Iterator[None]:
    try:
        yield
    except StateError as error:
        raise StateError(f"in part {name!r}, {error}") from None
