"""What a guard remembers of a run across checkpoints: its record, and the loss curve.

Each class has a `dump` to plain data, and a `load` that raises `StateError` if that is damaged.
`_log` puts them together into a guard's saved state.
"""

import json
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._errors import MAX_LISTED, StateError
from clipcore._guard._learning_rate import LearningRateCut, LearningRateLimit

Event: TypeAlias = dict[str, Any]

ROLLBACK_CAUSES = {
    "loss": "the loss rose after abnormal steps or a higher learning rate",
    "collapse": "the loss had jumped, collapsed and jumped again, as it does on degenerate data",
    "dead": "since a jump the loss had stayed at that of an untrained model, with small gradients",
    "nonfinite": "the weights, or several steps in a row, held NaN or inf",
    "state": "the weights or the optimizer's state held NaN, inf or huge values",
    # Only the checkpoints of release 0.3 hold this cause.
    "rate": "the loss had stopped falling while the bound held back most updates, so the learning "
    "rate is too high",
}

_EVENT_KEYS = {
    "rolled_back": {"to_step", "cause", "rate_factor"},
    "rollback_undone": {"rate_factor"},
    "repaired": set(),
    "stood_down": {"rate_factor"},
    "rate_limited": {"scheduled_rate", "rate_factor"},
    "loss_rose": {"from_loss", "to_loss"},
}
"""The events of each action have these keys, besides `step` and `action`."""
_MAX_ROLLBACK_EVENTS = 100
_MAX_EVENTS_PER_ACTION = 10
_MAX_NAME_LENGTH = 200
_COUNTS = ("rollbacks", "recent_rollbacks", "rollbacks_without_progress", "calm_snapshots")

_MAX_BINS = 200
_MAX_LOSS = 1e100
_BIN_SUMS = ("tries", "losses", "loss", "lost", "bounded", "far_over", "ratios", "log_ratio")
"""Each bin holds these sums. `losses` and `ratios` count the terms of `loss` and `log_ratio`."""


class Fault(NamedTuple):
    """A problem that a check has found, and that neither the loss nor the gradient norm shows.

    Attributes:
        step: The step at which it began, as far as the check can tell.
        names: The first few of the tensors that have it.
        total: How many tensors have it.
        values: Any numbers that the report quotes.
    """

    step: int
    names: tuple[str, ...] = ()
    total: int = 0
    values: tuple[float, ...] = ()

    @staticmethod
    def in_tensors(step: int, names: Sequence[str]) -> "Fault":
        first_names = tuple(name[-_MAX_NAME_LENGTH:] for name in names[:MAX_LISTED])
        return Fault(step, first_names, len(names))


@dataclass
class RunRecord:
    """What a guard has done to a run, and what its checks have found.

    The policy plans an action on a shallow copy of the record. So its methods replace the lists and
    dicts, and never change them in place.

    Attributes:
        rollbacks: How many rollbacks there have been.
        recent_rollbacks: How many have come since the run was last healthy for a long time.
        rollbacks_without_progress: How many have come since the run last made progress.
        calm_snapshots: How many snapshots have become trusted since the last rollback.
        events: The last few events of each action.
        totals: How often each kind of event has happened, including those that have been dropped.
        faults: What the checks have found, by kind.
        unannounced: The events that the logger and `on_event` have yet to get. They are not saved.
    """

    rollbacks: int = 0
    recent_rollbacks: int = 0
    rollbacks_without_progress: int = 0
    calm_snapshots: int = 0
    first_loss: float | None = None
    cut: LearningRateCut = field(default_factory=LearningRateCut)
    limit: LearningRateLimit = field(default_factory=LearningRateLimit)
    events: list[Event] = field(default_factory=list)
    totals: Mapping[str, int] = field(default_factory=dict)
    faults: Mapping[str, Fault] = field(default_factory=dict)
    unannounced: list[Event] = field(default_factory=list, compare=False)

    @property
    def rate_factor(self) -> float:
        """The factor by which the guard multiplies the scheduled learning rate."""
        return self.cut.factor * self.limit.factor

    def add_event(self, step: int, action: str, **details: object) -> None:
        event = {"step": step, "action": action, **details}
        if "rate_factor" in _EVENT_KEYS[action]:
            event["rate_factor"] = self.rate_factor
        max_events = _MAX_ROLLBACK_EVENTS if action == "rolled_back" else _MAX_EVENTS_PER_ACTION
        earlier = self.find_events(action)
        dropped = earlier[0] if len(earlier) >= max_events else None
        self.events = [*(each for each in self.events if each is not dropped), event]
        self.unannounced = [*self.unannounced, event]
        self.increment_total(action, default=len(earlier))

    def increment_total(self, kind: str, default: int) -> None:
        """Add one to a total, which starts from `default` if an older checkpoint lacked it."""
        self.totals = {**self.totals, kind: self.totals.get(kind, default) + 1}

    def find_events(self, action: str) -> list[Event]:
        return [event for event in self.events if event["action"] == action]

    def standing_rollbacks(self) -> list[Event]:
        """Return the events of the rollbacks that were not undone."""
        rollbacks: list[Event] = []
        for event in self.events:
            if event["action"] == "rolled_back":
                rollbacks.append(event)
            elif event["action"] == "rollback_undone" and rollbacks:
                rollbacks.pop()
        return rollbacks

    def dump(self) -> dict[str, Any]:
        # torch.distributed.checkpoint refuses a checkpoint that lacks any of a new guard's keys. So
        # the keys stay those of format 3, and all newer fields go into a line after the events.
        newer = {
            "cut": asdict(self.cut),
            "limit": asdict(self.limit),
            "totals": dict(self.totals),
            "faults": {kind: fault._asdict() for kind, fault in self.faults.items()},
        }
        return {
            **{name: getattr(self, name) for name in _COUNTS},
            "rate_factor": self.rate_factor,
            "first_loss": self.first_loss,
            "events": dump_lines([*self.events, newer]),
        }

    @staticmethod
    def load(saved: Any) -> "RunRecord":
        require_keys("recovery", saved, {*_COUNTS, "rate_factor", "first_loss", "events"})
        lines = load_lines("events", saved["events"])
        counts: dict[str, Any] = {name: _parse_count(saved, name) for name in _COUNTS}
        record = RunRecord(**counts, first_loss=_parse_optional(saved, "first_loss"))
        record.cut = LearningRateCut(_parse_factor(saved, "rate_factor"))
        if lines and isinstance(lines[-1], dict) and lines[-1].keys() >= {"cut", "limit"}:
            newer = lines.pop()
            record.cut, record.limit = _parse_cut(newer["cut"]), _parse_limit(newer["limit"])
            record.totals = _parse_dict(newer, "totals", _parse_count)
            record.faults = _parse_dict(newer, "faults", _parse_fault)
        else:
            record.limit = LearningRateLimit.start_mid_run(record.first_loss)
        record.events = [_parse_event(line) for line in lines]
        return record


class LossCurve(NamedTuple):
    """The means over each bin of a run's steps. Each array has one entry per bin.

    Attributes:
        step: The bin's last step.
        tries: The bin's steps, plus those that a loss scaler dropped, which have no step number.
        loss: The mean of the finite losses, or NaN.
        share_lost: The share of the tries that were skipped or dropped.
        share_bounded: The share of the tries whose update was bounded.
        share_far_over: The mean share of the tensors whose updates were far over their bound.
        update_ratio: The geometric mean of `StepStats.update_ratio`, or NaN.
    """

    step: NDArray[np.float64]
    tries: NDArray[np.float64]
    loss: NDArray[np.float64]
    share_lost: NDArray[np.float64]
    share_bounded: NDArray[np.float64]
    share_far_over: NDArray[np.float64]
    update_ratio: NDArray[np.float64]


class CurveBins:
    """Sums up a whole run in bins of steps, for the report and the plot.

    Whenever there are 200 bins they are merged in pairs, so that a checkpoint stays small.
    """

    def __init__(self) -> None:
        self._bin_length = 1
        self._bins: dict[int, tuple[float, ...]] = {}
        """This maps each bin's last step to its `_BIN_SUMS`."""

    def add(
        self,
        step: int,
        loss: float | None,
        *,
        is_lost: bool,
        is_bounded: bool,
        share_far_over: float,
        update_ratio: float,
    ) -> None:
        losses = (1, loss or 0.0) if loss is not None and abs(loss) < _MAX_LOSS else (0, 0.0)
        ratios = (1, math.log(update_ratio)) if 0 < update_ratio < math.inf else (0, 0.0)
        sums = (1, *losses, int(is_lost), int(is_bounded), share_far_over, *ratios)
        _add_to_bin(self._bins, self._bin_length, step, sums)
        if len(self._bins) >= _MAX_BINS:
            merged: dict[int, tuple[float, ...]] = {}
            for last_step, bin_sums in self._bins.items():
                _add_to_bin(merged, 2 * self._bin_length, last_step, bin_sums)
            self._bins = merged
            self._bin_length *= 2

    def means(self) -> LossCurve:
        steps = np.array(list(self._bins), float)
        rows = np.array(list(self._bins.values()), float).reshape(-1, len(_BIN_SUMS))
        tries, losses, loss, lost, bounded, far_over, ratios, log_ratio = rows.T
        with np.errstate(all="ignore"):
            shares = lost / tries, bounded / tries, far_over / tries
            return LossCurve(steps, tries, loss / losses, *shares, np.exp(log_ratio / ratios))

    def dump(self) -> dict[str, Any]:
        columns = {key: [row[i] for row in self._bins.values()] for i, key in enumerate(_BIN_SUMS)}
        return {"length": self._bin_length, "step": list(self._bins), **columns}

    @staticmethod
    def load(saved: Any) -> "CurveBins":
        require_keys("curve", saved, {"length", "step", *_BIN_SUMS})
        shape = (len(saved["step"]) if isinstance(saved["step"], list) else 0,)
        steps = parse_array("step", saved["step"], shape, "i").tolist()
        columns = [parse_array(key, saved[key], shape, "f").tolist() for key in _BIN_SUMS]
        curve = CurveBins()
        curve._bin_length = int(parse_array("length", saved["length"], (), "i"))
        curve._bins = dict(zip(steps, zip(*columns, strict=True), strict=True))
        if min([curve._bin_length, *saved["tries"]]) < 1:
            raise StateError("damaged state: the curve's 'length' and 'tries' must be at least 1")
        return curve


def _add_to_bin(
    bins: dict[int, tuple[float, ...]], length: int, step: int, sums: tuple[float, ...]
) -> None:
    last_step = (step + length - 1) // length * length
    earlier = bins.get(last_step)
    bins[last_step] = sums if earlier is None else tuple(map(operator.add, earlier, sums))


def dump_lines(items: Iterable[Mapping[str, Any]]) -> list[str]:
    """Turn each dict into a line of JSON.

    torch.distributed.checkpoint would give each dict in a list keys of its own, and it loads only
    the keys that a new guard has already.
    """
    return [json.dumps(item, separators=(",", ":")) for item in items]


def load_lines(name: str, saved: Any) -> list[Any]:
    """Read what `dump_lines` wrote. Older checkpoints hold the dicts themselves."""
    if not isinstance(saved, list):
        raise StateError(f"damaged state: {name!r} must be a list")
    try:
        return [json.loads(each) if isinstance(each, str) else each for each in saved]
    except ValueError:
        raise StateError(f"damaged state: {name!r} holds text that is not JSON") from None


def _parse_event(saved: Any) -> Event:
    # The tests for membership use lists, because a damaged value may not be hashable.
    action = saved.get("action") if isinstance(saved, Mapping) else None
    if action not in list(_EVENT_KEYS):
        raise StateError("damaged state: an event has an unknown 'action'")
    require_keys("an event", saved, {"step", "action", *_EVENT_KEYS[action]})
    if saved.get("cause", "loss") not in list(ROLLBACK_CAUSES):
        raise StateError("damaged state: a rollback has an unknown 'cause'")
    parsers = {"step": _parse_count, "to_step": _parse_count, "rate_factor": _parse_factor}
    parsers |= dict.fromkeys(("from_loss", "to_loss", "scheduled_rate"), _parse_number)
    return {key: parsers[key](saved, key) if key in parsers else saved[key] for key in saved}


def _parse_cut(saved: Any) -> LearningRateCut:
    require_keys("'cut'", saved, {each.name for each in fields(LearningRateCut)})
    lrs = _parse_optional(saved, "ceiling"), _parse_optional(saved, "last_rate")
    if any(lr is not None and lr <= 0 for lr in lrs):
        raise StateError("damaged state: 'ceiling' and 'last_rate' must be above 0")
    return LearningRateCut(_parse_factor(saved, "factor"), *lrs)


def _parse_limit(saved: Any) -> LearningRateLimit:
    types = {each.name: each.type for each in fields(LearningRateLimit)}
    require_keys("'limit'", saved, set(types))
    parsers: dict[object, Any] = {float: _parse_number, int: _parse_count, bool: _parse_flag}
    limit = LearningRateLimit(**{name: parsers[types[name]](saved, name) for name in types})
    if not 0 < limit.factor <= 1:
        raise StateError("damaged state: the limit's 'factor' must be above 0 and at most 1")
    return limit


# Each of the following functions checks and returns `saved[key]`.


def _parse_dict(saved: Any, key: str, parse_value: Callable[[Any, str], Any]) -> dict[str, Any]:
    if not isinstance(values := saved.get(key, {}), dict):
        raise StateError(f"damaged state: {key!r} must be a dict")
    return {kind: parse_value(values, kind) for kind in values}


def _parse_fault(saved: Any, key: str) -> Fault:
    fault = saved[key]
    require_keys("a fault", fault, set(Fault._fields))
    names, values = fault["names"], fault["values"]
    has_names = isinstance(names, list) and all(type(name) is str for name in names)
    if not (has_names and isinstance(values, list)):
        raise StateError("damaged state: a fault needs lists of 'names' and 'values'")
    values = tuple(parse_array("values", values, (len(values),), "f").tolist())
    return Fault(_parse_count(fault, "step"), tuple(names), _parse_count(fault, "total"), values)


def _parse_flag(saved: Any, key: str) -> bool:
    if not isinstance(flag := saved[key], bool):
        raise StateError(f"damaged state: {key!r} must be true or false")
    return flag


def _parse_number(saved: Any, key: str) -> float:
    return float(parse_array(key, saved[key], (), "f"))


def _parse_optional(saved: Any, key: str) -> float | None:
    return None if saved[key] is None else _parse_number(saved, key)


def _parse_count(saved: Any, key: str) -> int:
    if (count := int(parse_array(key, saved[key], (), "i"))) < 0:
        raise StateError(f"damaged state: {key!r} is negative")
    return count


def _parse_factor(saved: Any, key: str) -> float:
    if not 0 <= (factor := _parse_number(saved, key)) <= 1:
        raise StateError(f"damaged state: {key!r} must be from 0 to 1")
    return factor
