"""clipcore's rules for PyTorch. They clip gradients in place."""

import clipcore
from clipcore._errors import require
from clipcore._rules._rule import native

require("clipcore_torch", "torch", "torch")

from clipcore_torch._clipper import Clipper
from clipcore_torch._drop_ins import (
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from clipcore_torch._guard import Guard

clip_norm = native(clipcore.clip_norm, Clipper)
autoclip = native(clipcore.autoclip, Clipper)
ema_clip = native(clipcore.ema_clip, Clipper)
zclip = native(clipcore.zclip, Clipper)
skip_spikes = native(clipcore.skip_spikes, Clipper)
spike_guard = native(clipcore.spike_guard, Clipper)
agc = native(clipcore.agc, Clipper)
clip_value = native(clipcore.clip_value, Clipper)
clip_rms = native(clipcore.clip_rms, Clipper)
normalize = native(clipcore.normalize, Clipper)
standardize = native(clipcore.standardize, Clipper)
no_op = native(clipcore.no_op, Clipper)
skip_above = native(clipcore.skip_above, Clipper)
adagc = native(clipcore.adagc, Clipper)
chain = native(clipcore.chain, Clipper)
partition = native(clipcore.partition, Clipper)
clip_update = native(clipcore.clip_update, Clipper)
step_guard = native(clipcore.step_guard, Clipper)
monitor = native(clipcore.monitor, Clipper)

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
