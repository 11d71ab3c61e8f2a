"""The rules and gradients behind the saved files. Changing one would invalidate those files."""

import functools
import math
from typing import NamedTuple

import numpy as np

import clipcore


class TwiceTheLast(clipcore.Criterion):
    def init(self, xp, groups):
        return {"last": xp.zeros(groups)}

    def step(self, xp, state, x):
        boundary = xp.where(state["last"] > 0, 2 * state["last"], xp.inf)
        return boundary, boundary, {"last": xp.minimum(x, boundary)}

    def get_config(self):
        return {}


def halfway(score, threshold):
    return (score + threshold) / 2


OWN_CODE = {"TwiceTheLast": TwiceTheLast, "halfway": halfway}

_NORM_RULES = [
    "clip_norm(1.5, ",
    "autoclip(40, window=4, ",
    "ema_clip(0.5, warmup_steps=2, ",
    "zclip(0.5, warmup_steps=2, max_norm=None, ",
    "spike_guard(0.9, ",
    "clip_norm(TwiceTheLast(), ",
]
_NESTED = (
    "chain(partition({'head': adagc(warmup_steps=2)}, zclip(warmup_steps=2, max_norm=None)), "
    "skip_spikes(9, window=4, warmup_steps=3))"
)
_WATCHED = "monitor(step_guard(), keep=2, window=4)"
_YIELDING = "monitor(step_guard(adaptive=True), keep=2, window=4)"


class Rules(NamedTuple):
    every: list[str]
    stacked: list[str]
    """Those that run one after another, in a Keras optimizer or as a trainer's callbacks."""


FORMATS = {
    1: Rules(
        every=[
            *(
                f"{call}scope={s!r})"
                for call in _NORM_RULES
                for s in ("global", "tensor", "shared")
            ),
            "autoclip(70, norm_type='inf', interpolation='nearest', exclude='*.bias', window=8)",
            "ema_clip(warmup_steps=7, response=halfway, warmup_clip=2, nonfinite='zero')",
            "zclip(warmup_steps=7, response=mean_clipping, warmup_clip=agc(0.5), norm_type=1)",
            "skip_spikes(3, window=4, warmup_steps=3)",
            "agc(0.3, unit_axis={'head': None, 'body': 0}, exclude='head.bias')",
            "clip_value(0.5)",
            "normalize()",
            "standardize()",
            "no_op()",
        ],
        stacked=[
            "spike_guard(scope='tensor', exclude='head.bias')",
            "skip_spikes(3, window=4, warmup_steps=3)",
            "zclip(0.5, warmup_steps=2, max_norm=None, response=halfway)",
            "autoclip(40, window=4, norm_type='inf', scope='shared')",
            "ema_clip(0.5, warmup_steps=2, norm_type=1)",
            "clip_norm(TwiceTheLast(), scope='tensor')",
            "agc(0.9, unit_axis=None)",
        ],
    ),
    2: Rules(
        every=[
            "skip_above(20, norm_type='inf')",
            "skip_above(TwiceTheLast(), exclude='*.bias')",
            "skip_spikes(3, window=4, warmup_steps=3, learn_from='boundary')",
            "adagc(0.5, warmup_steps=3, exclude='head.bias')",
            "spike_guard(0.9, scope='tensor', near_zero_steps=True)",
            "chain(autoclip(40, window=4), clip_value(0.5), nonfinite='zero')",
            "partition({'*.bias': spike_guard(scope='tensor'), 'body': chain(agc(), no_op())})",
            _NESTED,
            _WATCHED,
            "monitor(no_op(), keep=3, window=8)",
        ],
        stacked=[_NESTED, "skip_above(1.9)", "adagc(0.5, warmup_steps=3)", _WATCHED],
    ),
    3: Rules(
        every=[_YIELDING, "step_guard(0.01, adaptive=True, exclude='*.bias')", "clip_rms(0.5)"],
        stacked=[_YIELDING, "clip_rms(0.5)"],
    ),
    4: Rules(every=[_YIELDING, _WATCHED, _NESTED], stacked=[_YIELDING, _NESTED]),
}

SHAPES = {"body.bias": (3,), "body.kernel": (2, 3), "head.bias": (1,), "head.kernel": (3, 1)}
BEFORE_SAVING, AFTER_SAVING = range(6), range(6, 10)
_SCALES = [1, 1.2, 0.8, math.nan, 1.1, 0.9, 1, 40, 2.5, 1]


def build(text):
    """When the fixtures were written, `step_guard` had a fixed bound by default."""
    as_it_was = {"step_guard": functools.partial(clipcore.step_guard, adaptive=False)}
    return eval(text, {**vars(clipcore), **as_it_was, **OWN_CODE})


def needs_optimizer(text):
    return "skip" in text or "step_guard" in text


def _waves(phase, scale):
    return {
        name: (scale * np.sin(phase + 7 * i + np.arange(math.prod(shape))) + scale / 4)
        .reshape(shape)
        .astype(np.float32)
        for i, (name, shape) in enumerate(SHAPES.items())
    }


def weights():
    return _waves(0.5, 1)


def gradients(step):
    return _waves(step, _SCALES[step])


def sizes(arrays):
    """What is recorded of a step: one number for each tensor."""
    return [float(f"{np.linalg.norm(np.asarray(array, float)):.8g}") for array in arrays]
