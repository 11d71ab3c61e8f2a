"""Which settings the presets accept, and what they say about the others."""

import math

import numpy as np
import omegaconf
import pytest

import clipcore

NAMES = {**vars(clipcore), "nan": math.nan, "inf": math.inf}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("clip_norm(-1)", "limit must be a number above 0.*got -1"),
        ("clip_norm(0)", "limit must be a number above 0.*got 0"),
        ("clip_norm(nan)", "limit must be a number above 0.*got nan"),
        ("clip_norm('1')", "limit.*got '1'"),
        ("clip_norm(True)", "limit.*got True"),
        ("clip_norm(EMA)", "limit.*an instance of clipcore.Criterion"),
        ("clip_norm(1, scope='layer')", "scope.*'global', 'tensor', 'shared', got 'layer'"),
        ("clip_norm(1, norm_type=0)", "norm_type.*above 0.*got 0"),
        ("clip_norm(1, norm_type='fro')", "norm_type.*got 'fro'"),
        ("clip_norm(1, max_norm=0)", "max_norm.*above 0.*got 0"),
        ("clip_norm(1, nonfinite='ignore')", "nonfinite.*'auto'.*got 'ignore'"),
        ("clip_norm(1, exclude=3)", "exclude.*pattern.*got 3"),
        ("clip_norm(1, exclude=['a', ''])", "exclude.*non-empty"),
        ("autoclip(101)", "percentile.*0 to 100, got 101"),
        ("autoclip(window=0)", "window.*1 to 1,000,000, got 0"),
        ("autoclip(window=1_000_001)", "window.*1 to 1,000,000, got 1000001"),
        ("autoclip(window=2.5)", "window must be an integer"),
        ("autoclip(warmup_steps=-1)", "warmup_steps.*from 0.*got -1"),
        ("autoclip(include_current='no')", "include_current must be True or False"),
        ("autoclip(interpolation='lower')", "interpolation.*got 'lower'"),
        ("ema_clip(1)", "alpha.*between 0 and 1.*got 1"),
        ("ema_clip(r_thresh=0)", "r_thresh.*above 0, got 0"),
        ("ema_clip(warmup_steps=0)", "warmup_steps.*from 1.*got 0"),
        ("ema_clip(response='min')", "response.*got 'min'"),
        ("ema_clip(learn_from='all')", "learn_from.*got 'all'"),
        ("zclip(z_thresh=inf)", "z_thresh.*finite.*got inf"),
        ("zclip(warmup_steps=1)", "warmup_steps.*from 2.*got 1"),
        ("zclip(estimator='other')", "estimator.*got 'other'"),
        ("zclip(eps=-1)", "eps.*0 or above, got -1"),
        ("zclip(warmup_clip=-1)", "warmup_clip.*above 0.*got -1"),
        ("zclip(warmup_clip=autoclip())", "warmup_clip must be a stateless rule"),
        ("zclip(warmup_clip=agc(nonfinite='zero'))", "warmup_clip.*nonfinite"),
        ("agc(0)", "clipping.*above 0, got 0"),
        ("agc(unit_axis='last')", "unit_axis.*got 'last'"),
        ("agc(unit_axis={'w': 0.5})", "unit_axis.*got 0.5"),
        ("clip_value(0)", "limit.*above 0.*got 0"),
        ("skip_above(0)", "limit.*above 0.*got 0"),
        ("skip_above(1, norm_type=-1)", "norm_type.*got -1"),
        ("skip_spikes(learn_from='clipped')", "learn_from.*'raw', 'boundary', got 'clipped'"),
        ("adagc(1)", "alpha.*between 0 and 1.*got 1"),
        ("adagc(warmup_clip=None)", "warmup_clip.*above 0.*got None"),
    ],
)
def test_an_invalid_setting_is_named_with_its_value_and_range(call, message):
    with pytest.raises(ValueError, match=message):
        eval(call, NAMES)


def test_a_fractional_percentile_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="pass 95") as caught:
        clipcore.autoclip(0.95)
    assert caught[0].filename == __file__


def test_numpy_scalars_are_accepted_as_settings():
    assert clipcore.autoclip(np.float32(10), window=np.int64(5)) == clipcore.autoclip(window=5)


def test_hydras_lists_and_dicts_are_accepted_as_settings():
    config = omegaconf.OmegaConf.create({"unit_axis": {"w": [0, 1]}, "exclude": ["b"]})
    assert clipcore.agc(**config) == clipcore.agc(unit_axis={"w": (0, 1)}, exclude="b")
    assert clipcore.agc(unit_axis=config.unit_axis.w) == clipcore.agc(unit_axis=(0, 1))


@pytest.mark.parametrize("mask", [{"a": False, "b": True}, {"layer": {"bias": True}}])
def test_a_mask_is_not_taken_for_patterns(mask):
    with pytest.raises(ValueError, match="exclude must be the names of the tensors"):
        clipcore.clip_norm(1, exclude=mask)
