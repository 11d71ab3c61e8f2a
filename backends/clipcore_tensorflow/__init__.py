"""clipcore's rules for TensorFlow, as gradient transformers."""

import clipcore
from clipcore._errors import require_installed
from clipcore._rules._rule import adapt_preset

require_installed("clipcore_tensorflow", "tensorflow", "tensorflow")

from clipcore_tensorflow._transformer import GradientTransformer

clip_norm = adapt_preset(clipcore.clip_norm, GradientTransformer)
autoclip = adapt_preset(clipcore.autoclip, GradientTransformer)
ema_clip = adapt_preset(clipcore.ema_clip, GradientTransformer)
zclip = adapt_preset(clipcore.zclip, GradientTransformer)
skip_spikes = adapt_preset(clipcore.skip_spikes, GradientTransformer)
spike_guard = adapt_preset(clipcore.spike_guard, GradientTransformer)
agc = adapt_preset(clipcore.agc, GradientTransformer)
clip_value = adapt_preset(clipcore.clip_value, GradientTransformer)
clip_rms = adapt_preset(clipcore.clip_rms, GradientTransformer)
normalize = adapt_preset(clipcore.normalize, GradientTransformer)
standardize = adapt_preset(clipcore.standardize, GradientTransformer)
no_op = adapt_preset(clipcore.no_op, GradientTransformer)
skip_above = adapt_preset(clipcore.skip_above, GradientTransformer)
adagc = adapt_preset(clipcore.adagc, GradientTransformer)
chain = adapt_preset(clipcore.chain, GradientTransformer)
partition = adapt_preset(clipcore.partition, GradientTransformer)
clip_update = adapt_preset(clipcore.clip_update, GradientTransformer)
step_guard = adapt_preset(clipcore.step_guard, GradientTransformer)
monitor = adapt_preset(clipcore.monitor, GradientTransformer)

__all__ = [
    "GradientTransformer",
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
