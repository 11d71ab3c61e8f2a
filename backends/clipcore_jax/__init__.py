"""clipcore's rules as optax gradient transformations."""

import clipcore
from clipcore._errors import require_installed
from clipcore._rules._rule import adapt_preset

require_installed("clipcore_jax", "jax", "jax", "optax")

from clipcore_jax._guard import Guard
from clipcore_jax._per_example import per_example
from clipcore_jax._state import events, load_state_dict, metrics, state_dict
from clipcore_jax._transform import transform
from clipcore_jax._wrap import wrap

clip_norm = adapt_preset(clipcore.clip_norm, transform)
autoclip = adapt_preset(clipcore.autoclip, transform)
ema_clip = adapt_preset(clipcore.ema_clip, transform)
zclip = adapt_preset(clipcore.zclip, transform)
skip_spikes = adapt_preset(clipcore.skip_spikes, transform)
spike_guard = adapt_preset(clipcore.spike_guard, transform)
agc = adapt_preset(clipcore.agc, transform)
clip_value = adapt_preset(clipcore.clip_value, transform)
clip_rms = adapt_preset(clipcore.clip_rms, transform)
normalize = adapt_preset(clipcore.normalize, transform)
standardize = adapt_preset(clipcore.standardize, transform)
no_op = adapt_preset(clipcore.no_op, transform)
skip_above = adapt_preset(clipcore.skip_above, transform)
adagc = adapt_preset(clipcore.adagc, transform)
chain = adapt_preset(clipcore.chain, transform)
partition = adapt_preset(clipcore.partition, transform)
clip_update = adapt_preset(clipcore.clip_update, transform)
step_guard = adapt_preset(clipcore.step_guard, transform)
monitor = adapt_preset(clipcore.monitor, transform)

__all__ = [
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
    "events",
    "load_state_dict",
    "metrics",
    "monitor",
    "no_op",
    "normalize",
    "partition",
    "per_example",
    "skip_above",
    "skip_spikes",
    "spike_guard",
    "standardize",
    "state_dict",
    "step_guard",
    "transform",
    "wrap",
    "zclip",
]
