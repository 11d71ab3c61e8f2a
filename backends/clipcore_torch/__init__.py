"""clipcore's rules for PyTorch. They clip gradients in place."""

import clipcore
from clipcore._errors import require_installed
from clipcore._rules._rule import adapt_preset

require_installed("clipcore_torch", "torch", "torch")

from clipcore_torch._clipper import Clipper
from clipcore_torch._drop_ins import (
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from clipcore_torch._guard import Guard

clip_norm = adapt_preset(clipcore.clip_norm, Clipper)
autoclip = adapt_preset(clipcore.autoclip, Clipper)
ema_clip = adapt_preset(clipcore.ema_clip, Clipper)
zclip = adapt_preset(clipcore.zclip, Clipper)
skip_spikes = adapt_preset(clipcore.skip_spikes, Clipper)
spike_guard = adapt_preset(clipcore.spike_guard, Clipper)
agc = adapt_preset(clipcore.agc, Clipper)
clip_value = adapt_preset(clipcore.clip_value, Clipper)
clip_rms = adapt_preset(clipcore.clip_rms, Clipper)
normalize = adapt_preset(clipcore.normalize, Clipper)
standardize = adapt_preset(clipcore.standardize, Clipper)
no_op = adapt_preset(clipcore.no_op, Clipper)
skip_above = adapt_preset(clipcore.skip_above, Clipper)
adagc = adapt_preset(clipcore.adagc, Clipper)
chain = adapt_preset(clipcore.chain, Clipper)
partition = adapt_preset(clipcore.partition, Clipper)
clip_update = adapt_preset(clipcore.clip_update, Clipper)
step_guard = adapt_preset(clipcore.step_guard, Clipper)
monitor = adapt_preset(clipcore.monitor, Clipper)

__all__ = [
    "Clipper",
    "Guard",
    "adagc",
    "agc",
    "autoclip",
    "chain",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "clip_norm",
    "clip_rms",
    "clip_update",
    "clip_value",
    "ema_clip",
    "get_total_norm",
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
