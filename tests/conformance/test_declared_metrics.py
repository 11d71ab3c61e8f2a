"""A rule can declare counters and gauges of its own, by name."""

import drivers
from clipcore._engine._resolved_rule import Needs, ResolvedRule, RuleResult
from clipcore._rules._rule import make_rule


class CountsLargeSteps(ResolvedRule):
    def __init__(self, layout):
        declared = {"counters": ("large_steps",), "gauges": ("twice",)}
        super().__init__("counts_large_steps", layout, (), Needs(), scope="global", **declared)

    def apply(self, inputs, state):
        norm = inputs.total
        return RuleResult(norm, metrics={"large_steps": norm > 2, "twice": 2 * norm})


@drivers.only([drivers.NumPy, drivers.Torch, drivers.TorchAccelerator])
def test_declared_metrics_are_counted_read_and_saved(make):
    rule = make_rule("counts_large_steps", CountsLargeSteps, nonfinite="auto")
    clip, resumed = make(rule), make(rule)
    clip.feed([1, 3, 4])
    resumed.load_state_dict(clip.state_dict())
    for clipper in (clip, resumed):
        assert (clipper.metrics()["large_steps"], clipper.metrics()["twice"]) == (2, 8)
