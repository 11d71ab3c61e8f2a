"""`StatefulClipper`, the base of every adapter's clipper that holds its own state.

It keeps the rule resolved for the present tensors, and provides metrics, saving and loading. A
subclass runs the steps, and says where the state lives.
"""

import abc
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from clipcore import _settings
from clipcore._engine._diagnostics import STEPS_PER_CHECK, Recording
from clipcore._engine._layout import UNKNOWN, Layout
from clipcore._engine._resolved_rule import Needs, ResolvedRule
from clipcore._engine._saved import add_absent_rows
from clipcore._engine._state import State, cast_state, state_metrics
from clipcore._engine._step import MAX_SKIPPED_IN_A_ROW, NonfinitePolicy
from clipcore._numerics import NUMPY
from clipcore._report._run_warnings import Reporter
from clipcore._rules._rule import Rule, check_rule, choose_policy, refuse_schedules, resolve_rule
from clipcore._types import Array


class StatefulClipper(abc.ABC):
    """A rule with its state, which is in NumPy until the first step and in the framework after."""

    _way_to_skip: ClassVar[str | None] = None
    """If the adapter does not have the optimizer, this advises what to use instead."""

    def __init__(self, rule: Rule) -> None:
        self._rule = check_rule(rule)
        self._check_rule(rule)
        self._layout = UNKNOWN
        self._resolved = resolve_rule(rule)
        self._needs = self._resolved.needs
        self._policy = self._choose_policy(rule, self._needs)
        self._state_before_first_step: State | None = self._resolved.init()
        self._state_with_absent: State | None = None
        """This also has the histories of tensors that have left the run, in case they return."""
        self._identities = _Identities()
        self._unfinished_write: Callable[[], None] | None = None
        self._reporter = Reporter()
        self._last_metrics: Mapping[str, Any] = {}
        self._lock = threading.RLock()
        """This is held while the state is written or copied, since another thread may save it."""

    # The public interface

    @property
    def rule(self) -> Rule:
        """The rule in use. Setting it changes the settings and keeps the history.

        The new rule must be one that could load this clipper's `state_dict()`. Otherwise it raises
        `StateError`, and nothing changes.
        """
        return self._rule

    @rule.setter
    def rule(self, rule: Rule) -> None:
        with self._lock:
            self._change_rule(check_rule(rule))

    @property
    def max_skipped_steps(self) -> int | None:
        """How many skipped steps in a row raise `FloatingPointError`: 100, or None for no limit."""
        return self._reporter.max_skipped

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        checked = None if count is None else _settings.count("max_skipped_steps", count, 1)
        self._reporter.max_skipped = checked

    def metrics(self) -> dict[str, Any]:
        """Return the last step's `norm`, `clipped_norm` and `limit`, and the counts of steps."""
        with self._lock:
            if self._state_before_first_step is not None:
                return self._read_metrics(self._state_before_first_step)
            self._finish_write()
            metrics = self._read_metrics(self._native_state(), self._to_numpy)
        self._check_metrics(metrics)
        return dict(metrics)

    def events(self) -> list[dict[str, Any]]:
        """Return the events that the rule's `monitor` has kept, oldest first, or raise if none."""
        return self._recording().events()

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of what was observed, as plain JSON data that every adapter can load."""
        resolved, state = self._copy_state()
        return resolved.dump(state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from saved state, or raise `StateError` and change nothing.

        Before its first step a clipper does not know its tensors, so it is that step which
        raises if per-tensor state belongs to others.
        """
        self._continue_from(self._resolved.load(state_dict))

    def reset(self) -> None:
        """Forget the history and the counts."""
        self._continue_from(self._resolved.init())
        self._reporter = Reporter(self.max_skipped_steps)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._rule!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds the saved format, so that it outlives changes to the attributes.
        return type(self), (self._rule,), (self.state_dict(), self._other_attributes())

    def __setstate__(self, pickled: dict[str, Any] | tuple[dict[str, Any], dict[str, Any]]) -> None:
        saved, attributes = pickled if isinstance(pickled, tuple) else (pickled, {})
        self.load_state_dict(saved)
        for name, value in attributes.items():
            setattr(self, name, value)

    # What a subclass provides or may override

    @abc.abstractmethod
    def _native_state(self) -> State:
        """Return the state in the framework's arrays."""

    @abc.abstractmethod
    def _store(self, state: State) -> None:
        """Make `state`, which is in NumPy, the native state, or raise and change nothing."""

    def _to_numpy(self, array: Any) -> Array:
        """Convert one of the native state's arrays."""
        converted: Array = array
        return converted

    def _other_attributes(self) -> dict[str, Any]:
        """Return the attributes that a pickle holds besides the rule and the state."""
        is_default = self.max_skipped_steps == MAX_SKIPPED_IN_A_ROW
        return {} if is_default else {"max_skipped_steps": self.max_skipped_steps}

    def _check_rule(self, rule: Rule) -> None:
        """Refuse a rule with schedules. A subclass that only reads an optax state allows them."""
        refuse_schedules(rule)

    def _choose_policy(self, rule: Rule, needs: Needs) -> NonfinitePolicy:
        return choose_policy(rule, needs, self._way_to_skip)

    def _fit_loaded(self, resolved: ResolvedRule, loaded: State) -> State:
        """Return a loaded state with its per-tensor histories matched to the rule's tensors."""
        return resolved.fit(loaded)

    def _rule_as_part(self) -> Rule:
        """Return the rule, for use as a part of another, unless a history would be lost."""
        if self.metrics()["steps"]:
            raise ValueError(
                f"{self!r} has a history, which a rule made of it would not have: pass its .rule, "
                "and put its state_dict() under the new state's 'parts' to carry the history over"
            )
        return self._rule

    # Reading the state

    def _key(self) -> tuple[object, ...]:
        return self._resolved.key()

    def _recording(self) -> Recording:
        resolved, state = self._copy_state()
        return resolved.recording(state)

    def _copy_state(self) -> tuple[ResolvedRule, State]:
        """Return the state in NumPy, with the rule that it belongs to."""
        with self._lock:
            return self._resolved, self._state_in_numpy()

    def _state_in_numpy(self) -> State:
        if self._state_before_first_step is not None:
            return self._state_before_first_step
        self._finish_write()
        return cast_state(self._native_state().map(self._to_numpy))

    def _read_metrics(
        self, state: State, read: Callable[[Any], Array] = np.asarray
    ) -> dict[str, Any]:
        arrays = state_metrics(NUMPY, self._resolved.metric_names, state, read)
        return {name: value.item() for name, value in arrays.items()}

    def _check_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Give the warnings that the metrics allow, since compiled steps show the host no more."""
        before, self._last_metrics = self._last_metrics, metrics
        steps_before = before.get("steps", 0)
        reporter = self._reporter
        if metrics["steps"] != steps_before and not reporter.sees_every_step:
            advice = self._needs.near_zero_advice
            reporter.norm_warnings.observe(
                metrics["norm"], is_missing=False, near_zero_advice=advice
            )
            reporter.diagnosis.count_from_metrics(before, metrics)
        if metrics["steps"] // STEPS_PER_CHECK != steps_before // STEPS_PER_CHECK:
            for tensors, shares in self._resolved.shares_far_over(self._native_state()):
                reporter.diagnosis.check_bound(tensors, np.asarray(self._to_numpy(shares)).tolist())

    # Changing the rule, the state or the tensors

    def _change_rule(self, rule: Rule) -> None:
        self._check_rule(rule)
        self._adopt(rule, self.state_dict())

    def _adopt(self, rule: Rule, saved: Mapping[str, Any]) -> None:
        """Switch to `rule` with this saved state, or raise and change nothing."""
        resolved = resolve_rule(rule, self._layout._replace(identities=self._identities.current))
        policy = self._choose_policy(rule, resolved.needs)
        state = resolved.load(saved)
        if self._state_before_first_step is None:
            self._store(resolved.fit(state))
        else:
            self._state_before_first_step = state
        self._state_with_absent = None
        self._rule, self._resolved, self._needs, self._policy = (
            rule,
            resolved,
            resolved.needs,
            policy,
        )

    def _continue_from(self, state: State) -> None:
        """Replace the state by one in NumPy that the present rule has loaded or built."""
        with self._lock:
            self._finish_write()
            if self._state_before_first_step is None:
                self._store(self._fit_loaded(self._resolved, state))
            else:
                self._state_before_first_step = state
        self._state_with_absent = None
        self._last_metrics = self._read_metrics(state)
        self._reporter.skipped_in_a_row = 0
        self._reporter.diagnosis.step = self._last_metrics["steps"]

    def _resolve(self, layout: Layout, tensors: Sequence[object] | None = None) -> None:
        """Get ready for a step with this layout. If the state does not fit it, nothing changes.

        `tensors` lets per-tensor histories follow the objects themselves, if names cannot.
        """
        are_same = tensors is None or self._identities.are_current(tensors)
        if self._state_before_first_step is None and are_same and layout == self._layout:
            return
        with self._lock:
            self._resolve_again(layout, tensors)

    def _resolve_again(self, layout: Layout, tensors: Sequence[object] | None) -> None:
        """Resolve the rule for other tensors, and carry their histories over."""
        identities = None if tensors is None else self._identities.assign(tensors)
        # Patterns are checked against the first tensors only, since theirs may leave the run.
        unmatched = "ignore" if self._layout.shapes else layout.unmatched
        identified = layout._replace(identities=identities, unmatched=unmatched)
        resolved = resolve_rule(self._rule, identified)
        if self._state_before_first_step is not None:
            self._store(self._fit_loaded(resolved, self._state_before_first_step))
        elif resolved.has_tensor_histories:
            state = add_absent_rows(self._state_in_numpy(), self._state_with_absent)
            self._store(resolved.fit(state, is_loaded=False))
            self._state_with_absent = state
        self._identities.make_current(tensors, identities)
        self._layout, self._resolved, self._state_before_first_step = layout, resolved, None

    def _write_atomically(self, write: Callable[[], None]) -> None:
        """Run `write`, which overwrites the native state's arrays one by one.

        If a signal interrupts it, the next reader runs it again, and so never sees a mixture.
        """
        with self._lock:
            self._unfinished_write = write
            write()
            self._unfinished_write = None

    def _finish_write(self) -> None:
        if self._unfinished_write is not None:
            self._write_atomically(self._unfinished_write)


class _Identities:
    """Gives each object a number for as long as it lives. An `id` may pass to a new object.

    Attributes:
        current: The numbers of the tensors that the rule is resolved for.
    """

    def __init__(self) -> None:
        self.current: tuple[int, ...] | None = None
        self._current_ids: list[int] | None = None
        self._known: dict[int, tuple[weakref.ref[object], int]] = {}
        self._numbers = itertools.count()

    def are_current(self, objects: Sequence[object]) -> bool:
        return list(map(id, objects)) == self._current_ids

    def assign(self, objects: Sequence[object]) -> tuple[int, ...]:
        """Return each object's number, with a new one for an object that has none."""
        self._known = {key: entry for key, entry in self._known.items() if entry[0]() is not None}
        for item in objects:
            if id(item) not in self._known:
                self._known[id(item)] = weakref.ref(item), next(self._numbers)
        return tuple(self._known[id(item)][1] for item in objects)

    def make_current(
        self, objects: Sequence[object] | None, numbers: tuple[int, ...] | None
    ) -> None:
        self._current_ids = None if objects is None else list(map(id, objects))
        self.current = numbers
