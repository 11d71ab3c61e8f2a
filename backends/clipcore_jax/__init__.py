"""clipcore's rules as optax gradient transformations."""

import clipcore
from clipcore._errors import require
from clipcore._rules._rule import native

require("clipcore_jax", "jax", "jax", "optax")

from clipcore_jax._guard import Guard
from clipcore_jax._per_example import per_example
from clipcore_jax._state import events, load_state_dict, metrics, state_dict
from clipcore_jax._transform import transform
from clipcore_jax._wrap import wrap

clip_norm = native(clipcore.clip_norm, transform)
autoclip = native(clipcore.autoclip, transform)
ema_clip = native(clipcore.ema_clip, transform)
zclip = native(clipcore.zclip, transform)
skip_spikes = native(clipcore.skip_spikes, transform)
spike_guard = native(clipcore.spike_guard, transform)
agc = native(clipcore.agc, transform)
clip_value = native(clipcore.clip_value, transform)
clip_rms = native(clipcore.clip_rms, transform)
normalize = native(clipcore.normalize, transform)
standardize = native(clipcore.standardize, transform)
no_op = native(clipcore.no_op, transform)
skip_above = native(clipcore.skip_above, transform)
adagc = native(clipcore.adagc, transform)
chain = native(clipcore.chain, transform)
partition = native(clipcore.partition, transform)
clip_update = native(clipcore.clip_update, transform)
step_guard = native(clipcore.step_guard, transform)
monitor = native(clipcore.monitor, transform)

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
