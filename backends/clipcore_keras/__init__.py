"""clipcore's rules for Keras 3, on its TensorFlow, JAX and PyTorch back ends."""

import clipcore
from clipcore._errors import require
from clipcore._rules._rule import native

require("clipcore_keras", "keras", "keras")

from clipcore_keras._callback import ClipMetrics
from clipcore_keras._guard import Guard
from clipcore_keras._optimizer import ClippedOptimizer
from clipcore_keras._transformer import GradientTransformer

clip_norm = native(clipcore.clip_norm, GradientTransformer)
autoclip = native(clipcore.autoclip, GradientTransformer)
ema_clip = native(clipcore.ema_clip, GradientTransformer)
zclip = native(clipcore.zclip, GradientTransformer)
skip_spikes = native(clipcore.skip_spikes, GradientTransformer)
spike_guard = native(clipcore.spike_guard, GradientTransformer)
agc = native(clipcore.agc, GradientTransformer)
clip_value = native(clipcore.clip_value, GradientTransformer)
clip_rms = native(clipcore.clip_rms, GradientTransformer)
normalize = native(clipcore.normalize, GradientTransformer)
standardize = native(clipcore.standardize, GradientTransformer)
no_op = native(clipcore.no_op, GradientTransformer)
skip_above = native(clipcore.skip_above, GradientTransformer)
adagc = native(clipcore.adagc, GradientTransformer)
chain = native(clipcore.chain, GradientTransformer)
partition = native(clipcore.partition, GradientTransformer)
clip_update = native(clipcore.clip_update, GradientTransformer)
step_guard = native(clipcore.step_guard, GradientTransformer)
monitor = native(clipcore.monitor, GradientTransformer)

__all__ = [
    "ClipMetrics",
    "ClippedOptimizer",
    "GradientTransformer",
    "Guard",
    "adagc",
    "agc",
    "autoclip",
    "chain",
    "clip_norm",
    "clip_rms",
    "clip_update",
    "clip_value",
    "ema_clip",
    "monitor",
    "no_op",
    "normalize",
    "partition",
    "skip_above",
    "skip_spikes",
    "spike_guard",
    "standardize",
    "step_guard",
    "zclip",
]
