"""A `Rule` is a value: it compares, hashes, pickles and prints as the call that builds it."""

import dataclasses
import math
import pickle

import pytest

import clipcore
from clipcore._rules._parser import parse_rule
from clipcore._rules._rule import PRESETS

NEED_ARGUMENTS = {
    "chain",
    "clip_norm",
    "clip_rms",
    "clip_value",
    "monitor",
    "partition",
    "skip_above",
}
WITHOUT_ARGUMENTS = sorted(set(clipcore.__all__) & set(PRESETS) - NEED_ARGUMENTS)


@pytest.mark.parametrize(
    "rule",
    [
        clipcore.autoclip(exclude=["a"], scope="shared"),
        clipcore.zclip(warmup_clip=clipcore.agc(unit_axis={"a": [0, 1]})),
        clipcore.clip_value(2, nonfinite="zero"),
        clipcore.standardize(),
        clipcore.clip_rms(0.5, exclude="a"),
        clipcore.clip_norm(math.inf, norm_type="inf"),
        clipcore.ema_clip(response=clipcore.mean_clipping, max_norm=math.inf),
        clipcore.spike_guard(0.9, scope="tensor", max_norm=3),
        clipcore.spike_guard(near_zero_steps=True),
        clipcore.skip_spikes(4, learn_from="boundary", exclude="a"),
        clipcore.skip_above(clipcore.ZStat(), norm_type=1),
        clipcore.adagc(warmup_clip=math.inf),
        clipcore.partition({"a": clipcore.chain(clipcore.agc())}, clipcore.no_op(), "zero"),
        *(PRESETS[name]() for name in WITHOUT_ARGUMENTS),
    ],
    ids=str,
)
def test_rules_are_immutable_hashable_picklable_and_readable(rule):
    python = eval(repr(rule), vars(clipcore).copy())
    assert {pickle.loads(pickle.dumps(rule)), python, parse_rule(repr(rule))} == {rule}
    with pytest.raises(dataclasses.FrozenInstanceError):
        rule.exclude = ()


def test_a_clipper_needs_a_rule():
    with pytest.raises(TypeError, match=r"clipcore\.clip_norm"):
        clipcore.Clipper(clipcore.Percentile())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("normalize()", "standardize()"),
        ("no_op()", "no_op(nonfinite='zero')"),
        ("agc(unit_axis={'a': 0, '*': 1})", "agc(unit_axis={'*': 1, 'a': 0})"),
        ("partition({'a*': no_op(), '*b': agc()})", "partition({'*b': agc(), 'a*': no_op()})"),
    ],
)
def test_rules_differ_by_preset_argument_and_order_of_patterns(first, second):
    assert parse_rule(first) != parse_rule(second)
