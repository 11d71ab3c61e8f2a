"""Gradient clipping that picks its own threshold.

This package holds the rules and needs only NumPy. `clipcore_torch`, `clipcore_jax` and
`clipcore_tensorflow` apply them in a framework.
"""

from clipcore._criterion import Criterion
from clipcore._errors import StateError
from clipcore._moving import EMA, ZStat
from clipcore._numpy import Clipper
from clipcore._presets import (
    agc,
    autoclip,
    clip_norm,
    clip_value,
    ema_clip,
    no_op,
    normalize,
    skip_spikes,
    spike_guard,
    standardize,
    zclip,
)
from clipcore._replay import replay
from clipcore._responses import max_clipping, mean_clipping, reciprocal_clipping
from clipcore._rule import Rule
from clipcore._windowed import Percentile

__all__ = [
    "EMA",
    "Clipper",
    "Criterion",
    "Percentile",
    "Rule",
    "StateError",
    "ZStat",
    "agc",
    "autoclip",
    "clip_norm",
    "clip_value",
    "ema_clip",
    "max_clipping",
    "mean_clipping",
    "no_op",
    "normalize",
    "reciprocal_clipping",
    "replay",
    "skip_spikes",
    "spike_guard",
    "standardize",
    "zclip",
]
