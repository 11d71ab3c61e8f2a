"""A two-layer network, trained in NumPy with its derivatives written out."""

import numpy as np
from numpy.testing import assert_allclose

import clipcore

NAMES = ["body.kernel", "body.bias", "head.kernel", "head.bias"]
BATCH, STEPS = 4, 12
RATE, MOMENTUM = 0.05, 0.9

_rng = np.random.default_rng(0)
START = [_rng.normal(size=shape).astype("f") / 2 for shape in [(2, 4), (4,), (4, 2), (2,)]]
X = _rng.normal(size=(BATCH * STEPS, 2)).astype("f")
Y = _rng.normal(size=(BATCH * STEPS, 2)).astype("f")
SPIKE = 7
Y[SPIKE * BATCH : (SPIKE + 1) * BATCH] *= 30

RULES = {
    "clip_norm": clipcore.clip_norm(1.5, exclude="head.bias"),
    "autoclip": clipcore.autoclip(50, window=5, scope="tensor", norm_type="inf"),
    "ema_clip": clipcore.ema_clip(warmup_steps=3, scope="shared", norm_type=1),
    "zclip": clipcore.zclip(warmup_steps=3, max_norm=None, warmup_clip=clipcore.agc(0.5)),
    "spike_guard": clipcore.spike_guard(),
    "agc": clipcore.agc(0.3, unit_axis={"head.kernel": (0,), "*": "auto"}),
    "clip_value": clipcore.clip_value(0.5),
    "normalize": clipcore.normalize(),
    "standardize": clipcore.standardize(),
    "skip_spikes": clipcore.skip_spikes(window=6, warmup_steps=4),
}


def poisoned(*steps):
    """The targets, with a NaN in the last row of these batches, which only one replica gets."""
    y = Y.copy()
    for step in steps:
        y[(step + 1) * BATCH - 1] = np.nan
    return y


def gradients(weights, x, y):
    """Of the mean squared error."""
    hidden = np.tanh(x @ weights[0] + weights[1])
    outer = 2 * (hidden @ weights[2] + weights[3] - y) / y.size
    inner = outer @ weights[2].T * (1 - hidden**2)
    return [x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)]


def norm(grads):
    return np.sqrt(sum(np.sum(grad**2) for grad in grads))


def unclipped(grads, weights):
    return grads


def median_clip():
    norms = []

    def clip(grads, weights):
        norms.append(norm(grads))
        return [grad * min(1, np.median(norms) / norms[-1]) for grad in grads]

    return clip


def reference(name):
    """One of `RULES`, as a function that returns None to skip the step."""
    if name == "skip_spikes":
        norms = []

        def skip(grads, weights):
            past = norms[-6:]
            norms.append(norm(grads))
            is_spike = len(past) >= 4 and norms[-1] > np.mean(past) + 6 * np.std(past, ddof=1)
            return None if is_spike else grads

        return skip
    clipper = clipcore.Clipper(RULES[name])
    return lambda *lists: [*clipper(*(dict(zip(NAMES, a, strict=True)) for a in lists)).values()]


def train(clip, y=Y, batch=BATCH):
    """SGD with momentum that leaves out bad steps. Returns the weights and the raw norms."""
    weights = [weight.astype(float) for weight in START]
    speeds, norms = [0] * len(weights), []
    for start in range(0, len(y), batch):
        grads = gradients(weights, X[start : start + batch], y[start : start + batch])
        norms.append(norm(grads))
        if np.isfinite(norms[-1]) and (grads := clip(grads, weights)) is not None:
            speeds = [MOMENTUM * s - RATE * g for s, g in zip(speeds, grads, strict=True)]
            weights = [w + s for w, s in zip(weights, speeds, strict=True)]
    return weights, norms


def assert_same(found, expected, atol=2e-5):
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False)


def distance(first, second):
    return norm([a - b for a, b in zip(first, second, strict=True)])
