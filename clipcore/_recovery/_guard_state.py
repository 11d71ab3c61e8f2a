"""What the guards of all frameworks share: the default rule, the metrics and the saved form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from clipcore._criteria._criterion import require_keys
from clipcore._engine._saved import checked_version
from clipcore._errors import StateError
from clipcore._recovery._journal import Journal
from clipcore._recovery._record import Record
from clipcore._rules._clip_update import step_guard
from clipcore._rules._monitor import monitor
from clipcore._rules._rule import HoldsRule, Rule, rule_in
from clipcore._rules._text import parse_rule

_FORMAT = 3
_KEYS = {"format", "rule", "guard", "recovery", "journal", "clipper"}


def rule_for_guard(given: Rule | HoldsRule | str | None) -> Rule:
    """A guard always monitors. Text is as for `--rule`."""
    if given is None:
        return monitor(step_guard(adaptive=True))
    rule = parse_rule(given, "the rule") if isinstance(given, str) else rule_in(given)
    return rule if rule._unbound().is_monitor else monitor(rule)


class SavedGuard(NamedTuple):
    rule_text: str | None
    """None if the state is that of a clipper, from before the run had a guard."""
    clipper: Any
    record: Record
    journal: Journal

    def dump(self) -> dict[str, Any]:
        header = {"format": _FORMAT, "rule": "guard", "guard": self.rule_text}
        own = {"recovery": self.record.dump(), "journal": self.journal.dump()}
        return {**header, **own, "clipper": self.clipper}

    @staticmethod
    def load(saved: Any) -> "SavedGuard":
        if not (isinstance(saved, Mapping) and "guard" in saved):
            return SavedGuard(None, saved, Record(), Journal())
        checked_version(saved)
        require_keys("the state", saved, _KEYS)
        if not isinstance(saved["guard"], str):
            raise StateError("damaged state: 'guard' must be the text of a rule")
        record = Record.load(saved["recovery"])
        return SavedGuard(saved["guard"], saved["clipper"], record, Journal.load(saved["journal"]))

    def first_clipper(self) -> Any:
        """A trainer with several optimizers saves a dict of states."""
        is_nested = isinstance(self.clipper, Mapping) and "format" not in self.clipper
        return next(iter(self.clipper.values()), None) if is_nested else self.clipper

    def rule(self) -> Rule:
        """For a guard that was given none. The default of today may not be the one that it ran."""
        try:
            return rule_for_guard(self.rule_text)
        except ValueError as error:
            raise StateError(
                f"pass the rule that the saved guard ran, because of {error}"
            ) from None
