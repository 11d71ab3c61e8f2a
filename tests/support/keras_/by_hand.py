"""A two-layer network, trained in NumPy with its derivatives written out."""

import numpy as np
from numpy.testing import assert_allclose

import clipcore
import formulas
from formulas import each, in_order, norm, on
from updates import ByHand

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
    "step_guard": clipcore.step_guard(adaptive=False),
    "combined": clipcore.chain(
        clipcore.partition({"body": clipcore.adagc(warmup_steps=3)}, clipcore.autoclip(50)),
        clipcore.skip_above(20),
    ),
}
SKIPPING = ("skip_spikes", "combined")
NEED_THE_OPTIMIZER = (*SKIPPING, "step_guard")


def poisoned(*steps):
    """Return the targets with a NaN in the last row of these batches, which one replica gets."""
    y = Y.copy()
    for step in steps:
        y[(step + 1) * BATCH - 1] = np.nan
    return y


def gradients(weights, x, y):
    """Return the gradients of the mean squared error."""
    hidden = np.tanh(x @ weights[0] + weights[1])
    outer = 2 * (hidden @ weights[2] + weights[3] - y) / y.size
    inner = outer @ weights[2].T * (1 - hidden**2)
    return [x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)]


def median_clip():
    return formulas.percentile(50)


class Bounded:
    def __init__(self, clip):
        self.clip, self.bound = clip, ByHand()

    def __call__(self, grads, weights):
        return self.clip(grads, weights)


def reference(name):
    """Return one of `RULES` without clipcore, as a function that gives None to skip the step."""
    each_percentile = [on([i], formulas.percentile(50, 5, np.inf)) for i in range(4)]
    return {
        "clip_norm": on([0, 1, 2], formulas.clip_norm(1.5)),
        "autoclip": in_order(*each_percentile),
        "ema_clip": formulas.shared_ema(3, p=1),
        "zclip": formulas.zclip(3, formulas.agc(0.5, [0, None, 0, None])),
        "spike_guard": formulas.spike_guard(),
        "agc": formulas.agc(0.3, [0, None, 1, None]),
        "clip_value": each(lambda grad: np.clip(grad, -0.5, 0.5)),
        "normalize": each(lambda grad: grad / (norm([grad]) + 1e-8)),
        "standardize": each(lambda grad: (grad - grad.mean()) / (grad.std(ddof=1) + 1e-8)),
        "skip_spikes": formulas.skip_spikes(window=6, warmup_steps=4),
        "step_guard": Bounded(formulas.spike_guard()),
        "combined": in_order(
            formulas.skip_above(20),
            on([0, 1], formulas.adagc(0.99, 1.04, 3, 1.0)),
            on([2, 3], formulas.percentile(50)),
        ),
    }[name]


def train(clip, y=Y, batch=BATCH):
    """Run SGD with momentum, skipping non-finite steps. Return the weights and the raw norms."""
    weights = [weight.astype(float) for weight in START]
    speeds, norms = [0] * len(weights), []
    for start in range(0, len(y), batch):
        grads = gradients(weights, X[start : start + batch], y[start : start + batch])
        norms.append(norm(grads))
        if np.isfinite(norms[-1]) and (grads := clip(grads, weights)) is not None:
            speeds = [MOMENTUM * s - RATE * g for s, g in zip(speeds, grads, strict=True)]
            before = dict(enumerate(weights))
            weights = [w + s for w, s in zip(weights, speeds, strict=True)]
            if isinstance(clip, Bounded):
                weights = list(clip.bound(before, dict(enumerate(weights))).values())
    return weights, norms


def assert_same(actual, expected, atol=2e-5):
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False)


def distance(first, second):
    return norm([a - b for a, b in zip(first, second, strict=True)])
