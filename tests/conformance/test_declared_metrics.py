"""A rule's own counters and readings, which it declares by name."""

from dataclasses import dataclass

import drivers
from clipcore._engine._resolved_rule import Applied, Needs, ResolvedRule
from clipcore._rules._rule import Rule


@dataclass(frozen=True, repr=False)
class CountsLargeSteps(Rule):
    _name = "counts_large_steps"

    def _resolve(self, layout):
        own = {"counts": ("large_steps",), "readings": ("twice",)}
        return Bound(self._name, layout, (), Needs(), scope="global", **own)


class Bound(ResolvedRule):
    def apply(self, seen, state):
        return Applied(seen.total, metrics={"large_steps": seen.total > 2, "twice": 2 * seen.total})


@drivers.only([drivers.NumPy, drivers.Torch, drivers.TorchAccelerator])
def test_they_are_counted_read_and_saved(make):
    clip, resumed = make(CountsLargeSteps()), make(CountsLargeSteps())
    clip.feed([1, 3, 4])
    resumed.load_state_dict(clip.state_dict())
    for each in (clip, resumed):
        assert (each.metrics()["large_steps"], each.metrics()["twice"]) == (2, 8)
