"""Gradient clipping that picks its own threshold.

This package holds the rules and needs only NumPy. `clipcore_torch`, `clipcore_jax`,
`clipcore_tensorflow` and `clipcore_keras` apply them in a framework.
"""

from clipcore import _old_names
from clipcore._criteria._criterion import Criterion
from clipcore._criteria._moving import EMA, ZStat, max_clipping, mean_clipping, reciprocal_clipping
from clipcore._criteria._windowed import Percentile
from clipcore._errors import StateError
from clipcore._guard._settings import Recovery
from clipcore._numpy import Clipper
from clipcore._replay import replay
from clipcore._rules._agc import agc
from clipcore._rules._clip_update import clip_update, step_guard
from clipcore._rules._combining import chain, partition
from clipcore._rules._monitor import monitor
from clipcore._rules._norm import autoclip, clip_norm, ema_clip, spike_guard, zclip
from clipcore._rules._per_tensor import adagc, clip_rms, clip_value, no_op, normalize, standardize
from clipcore._rules._rule import Rule
from clipcore._rules._skipping import skip_above, skip_spikes
from clipcore._types import Array, Namespace
from clipcore._version import __version__ as __version__

__all__ = [
    "EMA",
    "Array",
    "Clipper",
    "Criterion",
    "Namespace",
    "Percentile",
    "Recovery",
    "Rule",
    "StateError",
    "ZStat",
    "adagc",
    "agc",
    "autoclip",
    "chain",
    "clip_norm",
    "clip_rms",
    "clip_update",
    "clip_value",
    "ema_clip",
    "max_clipping",
    "mean_clipping",
    "monitor",
    "no_op",
    "normalize",
    "partition",
    "reciprocal_clipping",
    "replay",
    "skip_above",
    "skip_spikes",
    "spike_guard",
    "standardize",
    "step_guard",
    "zclip",
]

_old_names.register({name: globals()[name] for name in __all__})
