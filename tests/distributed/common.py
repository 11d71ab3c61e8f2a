"""The rules that each distributed layout is tried with."""

import clipcore

RULES = [
    "clip_norm(0.5)",
    "clip_norm(0.5, norm_type=1, scope='tensor')",
    "autoclip(30, norm_type='inf', scope='shared')",
    "zclip(warmup_steps=2, norm_type=3, scope='tensor', exclude='2.bias')",
    "ema_clip(warmup_steps=2, warmup_clip=agc(unit_axis=None))",
    "spike_guard(nonfinite='zero')",
    "agc(0.1, unit_axis=0)",
    "agc(0.1, unit_axis=1)",
    "clip_value(0.1)",
    "normalize()",
    "standardize()",
    "clip_rms(0.05)",
    "chain(clip_norm(3), partition({'0': adagc(warmup_steps=2), '2.bias': clip_value(1e-3)}, "
    "autoclip(30, scope='tensor')), spike_guard())",
]


def build(text):
    return eval(text, vars(clipcore).copy())
