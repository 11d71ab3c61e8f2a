"""The part of the policy's state that checkpoints hold: counts, events and the rate factor."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple, TypeAlias, TypeVar

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._errors import MOST_LISTED, StateError
from clipcore._guard._rate_cut import RateCut
from clipcore._guard._rate_limit import RateLimit

T = TypeVar("T")
Event: TypeAlias = dict[str, Any]

CAUSES = {
    "loss": "the loss rose after abnormal steps or a higher learning rate",
    "collapse": "the loss had jumped, collapsed and jumped again, as it does on degenerate data",
    "dead": "since a jump the loss had stayed at that of an untrained model, with small gradients",
    "nonfinite": "the weights, or several steps in a row, held NaN or inf",
    "state": "the weights or the optimizer's state held NaN, inf or huge values",
    # Only the checkpoints of release 0.3 hold this cause.
    "rate": "the loss had stopped falling while the bound held back most updates, so the learning "
    "rate is too high",
}

_KEYS_OF_EVENTS = {
    "rolled_back": {"to_step", "cause", "rate_factor"},
    "rollback_undone": {"rate_factor"},
    "repaired": set(),
    "stood_down": {"rate_factor"},
    "rate_limited": {"scheduled_rate", "rate_factor"},
    "loss_rose": {"from_loss", "to_loss"},
}
_KEPT_ROLLBACKS = 100
_KEPT_OF_OTHER_ACTIONS = 10
_COUNTS = ("rollbacks", "recent_rollbacks", "rollbacks_without_progress", "calm_snapshots")
_LONGEST_NAME = 200


class Fault(NamedTuple):
    """What a check has found that neither the loss nor the gradient norm shows.

    Attributes:
        step: The step at which it began, as far as the check can tell.
        names: The first few of the tensors that have it, of which there are `total`.
        values: Any numbers that its finding quotes.
    """

    step: int
    names: tuple[str, ...] = ()
    total: int = 0
    values: tuple[float, ...] = ()

    @staticmethod
    def in_tensors(step: int, names: Sequence[str]) -> "Fault":
        return Fault(step, tuple(name[-_LONGEST_NAME:] for name in names[:MOST_LISTED]), len(names))


@dataclass
class Record:
    """What a run's rollbacks and the limit on its learning rate have left behind.

    Attributes:
        recent_rollbacks: Those since the run was last calm for a long time.
        calm_snapshots: How many snapshots have become trusted since the last rollback.
        totals: How often each kind of event has happened, also beyond those that are kept.
        faults: What the checks have found, by kind.
        unannounced: The newest events, until the log and `on_event` have had them. It is not saved.
    """

    rollbacks: int = 0
    recent_rollbacks: int = 0
    rollbacks_without_progress: int = 0
    calm_snapshots: int = 0
    first_loss: float | None = None
    cut: RateCut = field(default_factory=RateCut)
    limit: RateLimit = field(default_factory=RateLimit)
    events: list[Event] = field(default_factory=list)
    totals: Mapping[str, int] = field(default_factory=dict)
    faults: Mapping[str, Fault] = field(default_factory=dict)
    unannounced: list[Event] = field(default_factory=list, compare=False)

    @property
    def rate_factor(self) -> float:
        return self.cut.factor * self.limit.factor

    def add_event(self, step: int, action: str, **details: object) -> None:
        """Append an event to new lists, so that a shallow copy of the record is not changed."""
        event = {"step": step, "action": action, **details}
        if "rate_factor" in _KEYS_OF_EVENTS[action]:
            event["rate_factor"] = self.rate_factor
        room = _KEPT_ROLLBACKS if action == "rolled_back" else _KEPT_OF_OTHER_ACTIONS
        same = self.events_of(action)
        dropped = same[0] if len(same) >= room else None
        self.events = [*(each for each in self.events if each is not dropped), event]
        self.unannounced = [*self.unannounced, event]
        self.count(action, len(same))

    def count(self, kind: str, kept: int) -> None:
        """Add one to a total. One that a checkpoint lacks starts from the events `kept`."""
        self.totals = {**self.totals, kind: self.totals.get(kind, kept) + 1}

    def events_of(self, action: str) -> list[Event]:
        return [event for event in self.events if event["action"] == action]

    def standing_rollbacks(self) -> list[Event]:
        """The rollbacks that were not undone."""
        standing: list[Event] = []
        for event in self.events:
            if event["action"] == "rolled_back":
                standing.append(event)
            elif event["action"] == "rollback_undone":
                del standing[-1:]
        return standing

    def dump(self) -> dict[str, Any]:
        # torch.distributed.checkpoint refuses a checkpoint that lacks any of a new guard's keys. So
        # the keys stay those of format 3, and all that is newer follows the events.
        parts = {
            "cut": asdict(self.cut),
            "limit": asdict(self.limit),
            "totals": dict(self.totals),
            "faults": {kind: fault._asdict() for kind, fault in self.faults.items()},
        }
        return {
            **{name: getattr(self, name) for name in _COUNTS},
            "rate_factor": self.rate_factor,
            "first_loss": self.first_loss,
            "events": as_lines([*self.events, parts]),
        }

    @staticmethod
    def load(saved: Any) -> "Record":
        require_keys("recovery", saved, {*_COUNTS, "rate_factor", "first_loss", "events"})
        lines = records_in("events", saved["events"])
        first_loss = _number_or_none(saved, "first_loss")
        cut = RateCut(_share(saved, "rate_factor"))
        parts = {}
        if lines and isinstance(lines[-1], dict) and lines[-1].keys() >= {"cut", "limit"}:
            parts = lines.pop()
            cut, limit = _rate_cut(parts["cut"]), _rate_limit(parts["limit"])
        else:
            limit = RateLimit.in_mid_run(first_loss)
        return Record(
            **{name: _count(saved, name) for name in _COUNTS},  # type: ignore[arg-type]
            first_loss=first_loss,
            cut=cut,
            limit=limit,
            events=[_event(line) for line in lines],
            totals=_by_kind(parts, "totals", _count),
            faults=_by_kind(parts, "faults", _fault),
        )


def describe(event: Mapping[str, Any]) -> str | None:
    """The line that the log gets for an event. A rise of the loss gets none."""
    step = event["step"]
    match event["action"]:
        case "rolled_back":
            text = f"step {step} rolled back to step {event['to_step']}: {CAUSES[event['cause']]}"
        case "rollback_undone":
            text = f"step {step} undid the last rollback, as the earlier weights did no better"
        case "repaired":
            text = (
                f"step {step} put earlier values into the tensors that held NaN, inf or huge "
                "values. The others stay, as they were written since the last snapshot"
            )
        case "stood_down":
            text = (
                f"from step {step} on the guard leaves a rising loss alone, as its rollbacks have "
                "not helped. It still recovers from NaN and inf"
            )
        case "rate_limited":
            held = lowered_rate(event["scheduled_rate"], event["rate_factor"])
            return (
                f"the learning rate looks too high, so at step {step} the guard holds it at "
                f"{held}. For a range test or a sweep, pass limit_rate=False"
            )
        case _:
            return None
    factor = event.get("rate_factor", 1)
    return f"{text}. The learning rate is now multiplied by {factor:.3g}" if factor < 1 else text


def lowered_rate(scheduled: float, factor: float) -> str:
    """Name both rates. A scheduled one of exactly 1 stands for one that is not known."""
    if scheduled == 1:
        return f"{factor:.2g} times the scheduled one"
    return f"{scheduled * factor:.2g} instead of {scheduled:.2g}"


def as_lines(records: Iterable[Mapping[str, Any]]) -> list[str]:
    """Save each record as a line of JSON.

    torch.distributed.checkpoint would give each dict in a list keys of its own, and it loads only
    the keys that a new guard has already.
    """
    return [json.dumps(record, separators=(",", ":")) for record in records]


def records_in(name: str, saved: Any) -> list[Any]:
    """Read what `as_lines` wrote. The records themselves are accepted too."""
    if not isinstance(saved, list):
        raise StateError(f"damaged state: {name!r} must be a list")
    try:
        return [json.loads(each) if isinstance(each, str) else each for each in saved]
    except ValueError:
        raise StateError(f"damaged state: {name!r} holds text that is not JSON") from None


def _event(saved: Any) -> Event:
    action = saved.get("action") if isinstance(saved, Mapping) else None
    if action not in list(_KEYS_OF_EVENTS):
        raise StateError("damaged state: an event has an unknown 'action'")
    require_keys("an event", saved, {"step", "action", *_KEYS_OF_EVENTS[action]})
    if saved.get("cause", "loss") not in list(CAUSES):
        raise StateError("damaged state: a rollback has an unknown 'cause'")
    readers = {"step": _count, "to_step": _count, "rate_factor": _share}
    readers |= {"from_loss": _number, "to_loss": _number, "scheduled_rate": _number}
    return {key: readers[key](saved, key) if key in readers else saved[key] for key in saved}


def _by_kind(parts: Mapping[str, Any], name: str, read: Callable[[Any, str], T]) -> dict[str, T]:
    if not isinstance(saved := parts.get(name, {}), dict):
        raise StateError(f"damaged state: {name!r} must be a dict")
    return {kind: read(saved, kind) for kind in saved}


def _fault(faults: Mapping[str, Any], kind: str) -> Fault:
    require_keys("a fault", saved := faults[kind], set(Fault._fields))
    names, values = saved["names"], saved["values"]
    if not (isinstance(names, list) and isinstance(values, list) and {*map(type, names)} <= {str}):
        raise StateError("damaged state: a fault needs lists of 'names' and 'values'")
    values = parse_array("values", values, (len(values),), "f").tolist()
    return Fault(_count(saved, "step"), tuple(names), _count(saved, "total"), tuple(values))


def _rate_cut(saved: Any) -> RateCut:
    require_keys("'cut'", saved, {each.name for each in fields(RateCut)})
    rates = [_number_or_none(saved, name) for name in ("ceiling", "last_rate")]
    if any(rate is not None and rate <= 0 for rate in rates):
        raise StateError("damaged state: 'ceiling' and 'last_rate' must be above 0")
    return RateCut(_share(saved, "factor"), *rates)


def _rate_limit(saved: Any) -> RateLimit:
    require_keys("'limit'", saved, {each.name for each in fields(RateLimit)})
    readers: dict[object, Any] = {float: _number, int: _count, bool: _flag}
    limit = RateLimit(*(readers[each.type](saved, each.name) for each in fields(RateLimit)))
    if not 0 < limit.factor <= 1:
        raise StateError("damaged state: the limit's 'factor' must be above 0 and at most 1")
    return limit


def _flag(saved: Mapping[str, Any], name: str) -> bool:
    if not isinstance(flag := saved[name], bool):
        raise StateError(f"damaged state: {name!r} must be true or false")
    return flag


def _number(saved: Mapping[str, Any], name: str) -> float:
    return float(parse_array(name, saved[name], (), "f"))


def _number_or_none(saved: Mapping[str, Any], name: str) -> float | None:
    return None if saved[name] is None else _number(saved, name)


def _count(saved: Mapping[str, Any], name: str) -> int:
    if (count := int(parse_array(name, saved[name], (), "i"))) < 0:
        raise StateError(f"damaged state: {name!r} is negative")
    return count


def _share(saved: Mapping[str, Any], name: str) -> float:
    if not 0 <= (share := _number(saved, name)) <= 1:
        raise StateError(f"damaged state: {name!r} must be from 0 to 1")
    return share
