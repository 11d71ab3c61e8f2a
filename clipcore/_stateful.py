"""What the adapters that hold their own state share: the rule, metrics, saving and loading."""

import abc
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from clipcore import _settings
from clipcore._engine._layout import UNKNOWN, Layout
from clipcore._engine._metrics import metrics
from clipcore._engine._notices import STEPS_PER_CHECK
from clipcore._engine._policy import MAX_SKIPPED_IN_A_ROW, Policy, choose_policy
from clipcore._engine._recording import Recording
from clipcore._engine._resolved_rule import Needs, ResolvedRule
from clipcore._engine._rows import with_absent_rows
from clipcore._engine._state import State, cast_state
from clipcore._numerics import NUMPY
from clipcore._report._reporter import Reporter
from clipcore._rules._rule import Rule, checked_rule
from clipcore._rules._schedules import refuse_schedules
from clipcore._types import Array


class StatefulClipper(abc.ABC):
    """State is in NumPy until the first step shows the tensors, and in the framework after."""

    _way_to_skip: ClassVar[str | None] = None
    """Where the adapter does not have the optimizer, what to use instead."""

    def __init__(self, rule: Rule) -> None:
        self._rule = checked_rule(rule)
        self._check_rule(rule)
        self._layout = UNKNOWN
        self._bound = rule._resolve(UNKNOWN)
        self._needs = self._bound.needs
        self._policy = self._choose_policy(rule, self._needs)
        self._state_before_first_step: State | None = self._bound.init()
        self._with_absent: State | None = None
        """Has the histories of tensors that have left the run, in case they come back."""
        self._identities = _Identities()
        self._unfinished_write: Callable[[], None] | None = None
        self._reporter = Reporter()
        self._last_read: Mapping[str, Any] = {}
        self._lock = threading.RLock()
        """Held while the state is written or copied, since another thread may be saving it."""

    @abc.abstractmethod
    def _native_state(self) -> State: ...

    @abc.abstractmethod
    def _store(self, state: State) -> None:
        """Make `state`, which is in NumPy, the native state, or raise and change nothing."""

    def _to_numpy(self, array: Any) -> Array:
        converted: Array = array
        return converted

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
            self._change_rule(checked_rule(rule))

    @property
    def max_skipped_steps(self) -> int | None:
        """How many skipped steps in a row raise `FloatingPointError`: 100, or None for no limit."""
        return self._reporter.max_skipped

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        checked = None if count is None else _settings.count("max_skipped_steps", count, 1)
        self._reporter.max_skipped = checked

    def metrics(self) -> dict[str, Any]:
        """The last step's `norm`, `clipped_norm` and `limit`, and the counts of steps so far."""
        with self._lock:
            names = self._bound.metric_names
            if self._state_before_first_step is not None:
                arrays = metrics(NUMPY, names, self._state_before_first_step)
                return {name: value.item() for name, value in arrays.items()}
            self._finish_write()
            arrays = metrics(NUMPY, names, self._native_state(), self._to_numpy)
            found = {name: value.item() for name, value in arrays.items()}
        self._look_for_trouble(found)
        return dict(found)

    def events(self) -> list[dict[str, Any]]:
        """What the rule's `monitor` has kept, oldest first. It raises if there is no monitor."""
        return self._recording().events()

    def state_dict(self) -> dict[str, Any]:
        """A copy of what was observed, as plain JSON data that every adapter can load."""
        bound, state = self._snapshot()
        return bound.dump(state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from saved state, or raise `StateError` and change nothing.

        Before its first step a clipper does not know its tensors, so it is that step which
        raises if per-tensor state belongs to others.
        """
        self._continue_from(self._bound.load(state_dict))

    def reset(self) -> None:
        """Forget the history and the counts."""
        self._continue_from(self._bound.init())
        self._reporter = Reporter(self.max_skipped_steps)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._rule!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the saved format, so that pickles outlive changes to the attributes.
        return type(self), (self._rule,), (self.state_dict(), self._other_attributes())

    def __setstate__(self, pickled: dict[str, Any] | tuple[dict[str, Any], dict[str, Any]]) -> None:
        saved, attributes = pickled if isinstance(pickled, tuple) else (pickled, {})
        self.load_state_dict(saved)
        for name, value in attributes.items():
            setattr(self, name, value)

    def _recording(self) -> Recording:
        bound, state = self._snapshot()
        return bound.recording(state)

    def _snapshot(self) -> tuple[ResolvedRule, State]:
        with self._lock:
            return self._bound, self._state_in_numpy()

    def _look_for_trouble(self, now: Mapping[str, Any]) -> None:
        """Compiled steps show the host nothing, so the metrics are all that it can go by."""
        before = self._last_read
        self._last_read = now
        steps_before = before.get("steps", 0)
        reporter = self._reporter
        if now["steps"] != steps_before and not reporter.sees_every_step:
            advice = self._needs.steady_norms
            reporter.notices.observe(now["norm"], is_missing=False, advice_on_near_zero=advice)
            reporter.diagnosis.count_from_metrics(before, now)
        if now["steps"] // STEPS_PER_CHECK != steps_before // STEPS_PER_CHECK:
            for tensors, shares in self._bound.shares_far_over(self._native_state()):
                reporter.diagnosis.check_bound(tensors, np.asarray(self._to_numpy(shares)).tolist())

    def _key(self) -> tuple[object, ...]:
        return self._bound.key()

    def _other_attributes(self) -> dict[str, Any]:
        """What a pickle holds besides the rule and the state."""
        is_default = self.max_skipped_steps == MAX_SKIPPED_IN_A_ROW
        return {} if is_default else {"max_skipped_steps": self.max_skipped_steps}

    def _check_rule(self, rule: Rule) -> None:
        """A subclass that only reads an optax state overrides it, as optax follows schedules."""
        refuse_schedules(rule)

    def _choose_policy(self, rule: Rule, needs: Needs) -> Policy:
        return choose_policy(rule.nonfinite, needs, self._way_to_skip)

    def _change_rule(self, rule: Rule) -> None:
        self._check_rule(rule)
        self._adopt(rule, self.state_dict())

    def _adopt(self, rule: Rule, saved: Mapping[str, Any]) -> None:
        bound = rule._resolve(self._layout._replace(identities=self._identities.current))
        policy = self._choose_policy(rule, bound.needs)
        state = bound.load(saved)
        if self._state_before_first_step is None:
            self._store(bound.fit(state))
        else:
            self._state_before_first_step = state
        self._with_absent = None
        self._rule, self._bound, self._needs, self._policy = rule, bound, bound.needs, policy

    def _rule_alone(self) -> Rule:
        if self.metrics()["steps"]:
            raise ValueError(
                f"{self!r} has a history, which a rule made of it would not have: pass its .rule, "
                "and put its state_dict() under the new state's 'parts' to carry the history over"
            )
        return self._rule

    def _state_in_numpy(self) -> State:
        if self._state_before_first_step is not None:
            return self._state_before_first_step
        self._finish_write()
        return cast_state(self._native_state().map(self._to_numpy))

    def _continue_from(self, state: State) -> None:
        with self._lock:
            self._finish_write()
            if self._state_before_first_step is None:
                self._store(self._fitted(self._bound, state))
            else:
                self._state_before_first_step = state
        self._with_absent = None
        self._reporter.skipped_in_a_row = 0
        counted = metrics(NUMPY, self._bound.metric_names, state)
        self._last_read = {name: value.item() for name, value in counted.items()}
        self._reporter.diagnosis.step = self._last_read["steps"]

    def _fitted(self, bound: ResolvedRule, loaded: State) -> State:
        return bound.fit(loaded)

    def _resolve(self, layout: Layout, tensors: Sequence[object] | None = None) -> None:
        """Get ready for this layout. Nothing changes if it does not fit.

        `tensors` lets per-tensor histories follow the objects themselves, if names cannot.
        """
        are_same = tensors is None or self._identities.are_current(tensors)
        if self._state_before_first_step is None and are_same and layout == self._layout:
            return
        with self._lock:
            self._bind_anew(layout, tensors)

    def _bind_anew(self, layout: Layout, tensors: Sequence[object] | None) -> None:
        identities = None if tensors is None else self._identities.of(tensors)
        unmatched = "ignore" if self._layout.shapes else layout.unmatched
        bound = self._rule._resolve(layout._replace(identities=identities, unmatched=unmatched))
        if self._state_before_first_step is not None:
            self._store(self._fitted(bound, self._state_before_first_step))
        elif bound.has_tensor_histories:
            every = with_absent_rows(self._state_in_numpy(), self._with_absent)
            self._store(bound.fit(every, is_loaded=False))
            self._with_absent = every
        self._identities.make_current(tensors, identities)
        self._layout, self._bound, self._state_before_first_step = layout, bound, None

    def _write_whole(self, write: Callable[[], None]) -> None:
        """Run `write`, which overwrites the native state's arrays one by one.

        If a signal interrupts it, the next reader runs it again, and so never sees a mixture.
        """
        with self._lock:
            self._unfinished_write = write
            write()
            self._unfinished_write = None

    def _finish_write(self) -> None:
        if self._unfinished_write is not None:
            self._write_whole(self._unfinished_write)


class _Identities:
    """Numbers objects for as long as they live. An `id` alone may pass to a new object."""

    def __init__(self) -> None:
        self.current: tuple[int, ...] | None = None
        self._ids: list[int] | None = None
        self._known: dict[int, tuple[weakref.ref[object], int]] = {}
        self._numbers = itertools.count()

    def are_current(self, objects: Sequence[object]) -> bool:
        return list(map(id, objects)) == self._ids

    def of(self, objects: Sequence[object]) -> tuple[int, ...]:
        self._known = {key: entry for key, entry in self._known.items() if entry[0]() is not None}
        for each in objects:
            if id(each) not in self._known:
                self._known[id(each)] = weakref.ref(each), next(self._numbers)
        return tuple(self._known[id(each)][1] for each in objects)

    def make_current(
        self, objects: Sequence[object] | None, numbers: tuple[int, ...] | None
    ) -> None:
        self._ids = None if objects is None else list(map(id, objects))
        self.current = numbers
