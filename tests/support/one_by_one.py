"""Composite rules worked out the slow way: each part alone in a clipper, one after another.

A spec is a rule's text, `("chain", [specs])` or `("partition", {prefix: spec}, default)`.
"""

import json

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import clipcore
import formulas
from formulas import norm


def build(spec):
    match spec:
        case ("chain", parts):
            return clipcore.chain(*map(build, parts))
        case ("partition", parts, default):
            rules = {pattern: build(part) for pattern, part in parts.items()}
            return clipcore.partition(rules, default and build(default))
    return eval(spec, vars(clipcore).copy())


def leaves(spec, names, prefix=""):
    """Yield each plain rule in running order, with its tensors and its metrics' prefix."""
    match spec:
        case ("chain", parts):
            for index, part in enumerate(parts):
                yield from leaves(part, names, f"{prefix}{index}/")
        case ("partition", parts, default):
            for pattern, part in parts.items():
                matched = [name for name in names if f"{name}.".startswith(f"{pattern}.")]
                names = [name for name in names if name not in matched]
                yield from leaves(part, matched, f"{prefix}{pattern}/")
            if default:
                yield from leaves(default, names, f"{prefix}default/")
        case _:
            yield spec, names, prefix


class OneAfterAnother:
    """Runs a spec's parts in turn. A call returns the gradients, or None for a skipped step."""

    def __init__(self, spec, names):
        self.judges, self.clippers = [], {}
        for text, matched, prefix in leaves(spec, list(names)):
            if text.startswith("skip"):
                self.judges.append((eval(text, vars(formulas).copy()), matched))
            elif matched:
                self.clippers[prefix] = clipcore.Clipper(build(text)), matched

    def __call__(self, grads, weights):
        if not np.isfinite(norm(grads.values())):
            return None
        verdicts = [
            judge([grads[name] for name in matched], None) for judge, matched in self.judges
        ]
        if None in verdicts:
            return None
        grads = dict(grads)
        for clipper, matched in self.clippers.values():
            grads |= clipper(
                {name: grads[name] for name in matched}, {n: weights[n] for n in matched}
            )
        return grads


SHAPES = {"a.x.w": (3, 2), "a.x.b": (2,), "a.y.w": (2, 2), "b.w": (2, 3), "b.b": (3,), "c.w": (4,)}
RESCALING = [
    "no_op()",
    "clip_norm(2.5)",
    "clip_norm(0.7, scope='tensor')",
    "clip_norm(3.1, norm_type=1)",
    "autoclip(40, window=5)",
    "autoclip(60, window=3, scope='tensor', include_current=False)",
    "ema_clip(0.7, warmup_steps=2, scope='shared')",
    "zclip(0.7, 1, warmup_steps=3, max_norm=None, response='max', warmup_clip=clip_norm(1.9))",
    "spike_guard()",
    "spike_guard(scope='tensor')",
    "adagc(0.8, warmup_steps=3)",
    "normalize()",
]
NEEDS_ELEMENTS = ["clip_value(0.6)", "agc(0.8, unit_axis=0)", "standardize()", "clip_rms(0.7)"]
SKIPPING = [
    "skip_above(30)",
    "skip_spikes(3, window=4, warmup_steps=3)",
    "skip_spikes(3, window=4, warmup_steps=3, learn_from='boundary')",
]


def needs_only_the_global_norm(text):
    return not any(word in text for word in ("scope", "norm_type", "adagc", "normalize"))


@st.composite
def nestings(draw, rules, names=tuple(SHAPES), depth=3, partitions=True):
    """Draw a spec whose outermost rule has parts, and in which every pattern gets a tensor."""

    def part(matched):
        plain = st.sampled_from(rules)
        return draw(plain | nestings(rules, matched, depth - 1, partitions) if depth > 1 else plain)

    if not partitions or draw(st.booleans()):
        return "chain", [part(names) for _ in range(draw(st.integers(1, 3)))]
    parts = {}
    while names and (not parts or draw(st.booleans())):
        pieces = draw(st.sampled_from(names)).split(".")
        pattern = ".".join(pieces[: draw(st.integers(1, len(pieces)))])
        matched = tuple(name for name in names if f"{name}.".startswith(f"{pattern}."))
        names = tuple(name for name in names if name not in matched)
        parts[pattern] = part(matched)
    return "partition", parts, part(names) if names and draw(st.booleans()) else None


def scales(rng, steps=12):
    """Return the sizes of calm steps, with a mild spike, a huge one, a NaN and a zero."""
    sizes = np.ones(steps)
    sizes[rng.choice(steps, 4, replace=False)] = [4, 60, np.nan, 0]
    return sizes


def check(make, spec, seed, rtol=1e-4, dtype=np.float32):
    """Run `spec` in a driver, and half way through undo a stray step by loading saved state."""
    rng, rule = np.random.default_rng(seed), build(spec)
    weights = {name: rng.normal(size=shape).astype(dtype) for name, shape in SHAPES.items()}
    clip, parts = make(rule), OneAfterAnother(spec, SHAPES)
    for step, scale in enumerate(scales(rng)):
        grads = {
            name: (scale * rng.normal(size=shape)).astype(dtype) for name, shape in SHAPES.items()
        }
        if step == 6:
            saved = json.loads(json.dumps(clip.state_dict(), allow_nan=False, sort_keys=True))
            clip(weights, weights)
            clip.load_state_dict(saved)
        actual, expected = clip(grads, weights), parts(grads, weights)
        if make.has_optimizer:
            assert clip.skipped == (expected is None), step
        for name in expected or ():
            assert_allclose(actual[name], expected[name], rtol=rtol, atol=rtol / 10, err_msg=name)
        metrics = clip.metrics()
        for prefix, (clipper, _) in parts.clippers.items() if expected else ():
            for key in {"norm", "clipped_norm", "limit"} & set(clipper.metrics()):
                assert_allclose(
                    metrics[prefix + key], clipper.metrics()[key], rtol, rtol, err_msg=key
                )
        if expected and "norm_type" not in str(spec):
            assert_allclose(metrics["clipped_norm"], norm(expected.values()), rtol=rtol)
            assert_allclose(metrics["norm"], norm(grads.values()), rtol=rtol)
    assert (metrics["steps"], metrics["nonfinite_steps"]) == (12, 1)
