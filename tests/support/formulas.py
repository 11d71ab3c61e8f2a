"""The rules written out from docs/criteria.md and their papers, without clipcore.

Each function makes a clipper: from lists of gradients and weights to gradients, or None to skip.
"""

import numpy as np


def norm(grads, p=2):
    return np.linalg.norm(np.concatenate([np.ravel(grad) for grad in grads]).astype(float), p)


def scaled_to(limit, grads, p=2):
    size = norm(grads, p)
    return [grad * (limit / size if size > limit else 1) for grad in grads]


def unclipped(grads, weights):
    return grads


def clip_norm(limit):
    return lambda grads, weights: scaled_to(limit, grads)


def on(positions, clip):
    """Apply `clip` to the tensors at these positions, and leave the others."""

    def partly(grads, weights):
        clipped = clip([grads[i] for i in positions], [weights[i] for i in positions])
        changed = dict(zip(positions, clipped, strict=True))
        return [changed.get(i, grad) for i, grad in enumerate(grads)]

    return partly


def in_order(*clips):
    def chained(grads, weights):
        for clip in clips:
            if (grads := clip(grads, weights)) is None:
                return None
        return grads

    return chained


def percentile(rank, window=10_000, p=2):
    norms = []

    def clip(grads, weights):
        norms.append(norm(grads, p))
        return scaled_to(np.percentile(norms[-window:], rank), grads, p)

    return clip


def shared_ema(warmup_steps, p):
    norms, mean = [], None

    def clip(grads, weights):
        nonlocal mean
        norms.append(norm(grads, p))
        if len(norms) <= warmup_steps:
            mean = np.mean(norms)
            return grads
        limit, mean = 1.05 * mean, 0.98 * mean + 0.02 * norms[-1]
        return [scaled_to(limit, [grad], p)[0] for grad in grads]

    return clip


def zclip(warmup_steps, warmup_clip):
    norms, mean, variance = [], None, None

    def clip(grads, weights):
        nonlocal mean, variance
        norms.append(size := norm(grads))
        if len(norms) <= warmup_steps:
            mean, variance = np.mean(norms), np.var(norms)
            return warmup_clip(grads, weights)
        z = (size - mean) / (variance**0.5 + 1e-6)
        target = mean + 2.5**2 / z * variance**0.5 if z > 2.5 else size
        mean = 0.97 * mean + 0.03 * target
        variance = 0.97 * variance + 0.03 * (target - mean) ** 2
        return scaled_to(target, grads)

    return clip


def spike_guard():
    count, mean, std = 0, None, 0.5

    def clip(grads, weights):
        nonlocal count, mean, std
        log = np.log(norm(grads))
        mean = mean if count else log
        d, margin = log - mean, 2.5 * (min(std, 0.45) + 2 * max(std - 1.5, 0))
        target = np.exp(mean + max(2 * margin - d, 0)) if d > margin else np.inf
        mean += max(1 / (count + 1), 0.05) * np.clip(d, -np.log(10), 2.5 * std)
        size = 1.5 if min(d, std) > 1.5 else min(abs(d), 2 * std)
        variance = std**2 + max(1 / (count + 3), 0.05) * (size**2 - std**2)
        count += -1 if d < -np.log(100) else 1
        std = max(variance**0.5, 0.1)
        return scaled_to(target, grads)

    return clip


def agc(clipping, summed_axes):
    def clip_one(grad, weight, axis):
        size, weight_size = (np.sqrt(np.sum(a**2, axis, keepdims=True)) for a in (grad, weight))
        return grad * np.minimum(clipping * np.maximum(weight_size, 1e-3) / size, 1)

    return lambda grads, weights: list(map(clip_one, grads, weights, summed_axes))


def each(formula):
    return lambda grads, weights: [formula(grad) for grad in grads]


def skip_above(limit):
    return lambda grads, weights: None if norm(grads) > limit else grads


def skip_spikes(z_thresh=6, window=128, warmup_steps=64, learn_from="raw"):
    norms = []

    def skip(grads, weights):
        size, past, limit = norm(grads), norms[-window:], np.inf
        if len(norms) >= warmup_steps:
            limit = np.mean(past) + z_thresh * np.std(past, ddof=1)
        if size > 0:
            norms.append(size if learn_from == "raw" else min(size, limit))
        return None if size > limit else grads

    return skip


def adagc(beta, lambda_rel, warmup_steps, lambda_abs):
    """Follow lishuai-97/AdaGC, in which a gradient of zeros stands in for a missing one."""
    steps, averages = 0, {}

    def clip(grads, weights):
        nonlocal steps
        steps += norm(grads) > 0
        grads = scaled_to(lambda_abs, grads) if steps <= warmup_steps else list(grads)
        for i in (i for i, grad in enumerate(grads) if grad.any()):
            average = averages.setdefault(i, norm([grads[i]]))
            if steps <= warmup_steps:
                averages[i] = min(average, norm([grads[i]]))
            else:
                (grads[i],) = scaled_to(lambda_rel * average, [grads[i]])
                averages[i] = beta * average + (1 - beta) * norm([grads[i]])
        return grads

    return clip
