"""The equivalences on docs/migration.md, read from that page and run beside the originals."""

import importlib.util
import inspect
import math
import re
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clipcore

PAGE = (Path(__file__).parents[1] / "docs/migration.md").read_text()
SHAPES = {"bias": (5,), "dense": (4, 5), "attention": (4, 2, 3), "conv": (3, 3, 2, 4)}


def code_under(heading):
    return re.search(rf"^###? {heading}.*?^```python\n(.*?)^```", PAGE, re.M | re.S)[1]


def pairs_under(heading):
    pairs = re.findall(r"^(clipcore\..*)  # (.*)", code_under(heading), re.M)
    assert pairs
    sizes = {"layers": len(SHAPES), "weights": sum(map(math.prod, SHAPES.values()))}
    cases = [
        pytest.param(eval(ours, {"clipcore": clipcore, **sizes}), theirs, id=theirs)
        for ours, theirs in pairs
    ]
    return pytest.mark.parametrize(("rule", "original"), cases)


def steps(shapes=SHAPES):
    """Weights and gradients, of which none, some and all are over the limits."""
    rng = np.random.default_rng(0)
    for scale in (1e-4, 1e-2, 0.3, 10):
        yield tuple(
            {name: size * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
            for size in (1, scale)
        )


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-7)


@pairs_under("optax")
def test_optax(rule, original):
    import jax
    import optax

    import clipcore_jax

    call, _, only_on = original.partition(", on ")
    if "axis=" in call and "axis" not in inspect.signature(optax.adaptive_grad_clip).parameters:
        pytest.skip("this release of optax has no axis")
    both = clipcore_jax.transform(rule), eval(call, {"optax": optax})
    updates = [jax.jit(lambda w, g, tx=tx: tx.update(g, tx.init(w), w)[0]) for tx in both]
    for step in steps({"dense": SHAPES["dense"]} if only_on == "matrices" else SHAPES):
        assert_same(*(update(*step).values() for update in updates))


@pairs_under("Per-example")
def test_optax_per_example(rule, original):
    import jax
    import optax

    import clipcore_jax

    examples = [grads for _, grads in steps()]
    grads = jax.tree.map(lambda *each: np.stack(each), *examples)
    tx = clipcore_jax.per_example(rule)
    total, state = jax.jit(tx.update)(grads, tx.init(examples[0]), examples[0])
    expected, clipped = jax.jit(lambda grads: eval(original, {"optax": optax, "grads": grads}))(
        grads
    )
    assert_same(total.values(), expected.values())
    assert clipcore_jax.metrics(state)["clipped_steps"] == max(jax.tree.leaves(clipped)) == 2


@pairs_under("Keras")
def test_keras(rule, original):
    import keras
    from keras.optimizers import SGD

    from clipcore_keras import ClippedOptimizer

    def changes(optimizer):
        variables = [keras.Variable(np.zeros(shape, np.float32)) for shape in SHAPES.values()]
        for _, grads in steps():
            optimizer.apply(list(map(keras.ops.array, grads.values())), variables)
            yield from (variable.numpy() for variable in variables)

    assert_same(changes(ClippedOptimizer(SGD(), [rule])), changes(eval(original, {"SGD": SGD})))


@pytest.fixture
def dispatch_clip_grad():
    """Without the rest of timm, which needs torchvision."""
    (folder,) = importlib.util.find_spec("timm").submodule_search_locations
    with mock.patch.dict(sys.modules):
        for name, path in [("timm", folder), ("timm.utils", f"{folder}/utils")]:
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [path]
        return importlib.import_module("timm.utils.clip_grad").dispatch_clip_grad


@pairs_under("timm")
def test_timm(rule, original, dispatch_clip_grad):
    import torch

    import clipcore_torch

    for weights, grads in steps():
        ours, theirs = (
            [torch.tensor(w, requires_grad=True) for w in weights.values()] for _ in "12"
        )
        for parameter, grad in zip(ours + theirs, [*grads.values()] * 2, strict=True):
            parameter.grad = torch.tensor(grad)
        clipcore_torch.Clipper(rule)(ours)
        eval(original, {"dispatch_clip_grad": dispatch_clip_grad, "parameters": theirs})
        assert_same(*([parameter.grad for parameter in each] for each in (ours, theirs)))


@pairs_under("Hugging Face")
def test_hugging_face(rule, original, tmp_path):
    from clipcore_torch.transformers import ClipCallback
    from torch_training import batches
    from trainer_runs import hugging_face_trainer

    def weights(data, callbacks, **options):
        trainer = hugging_face_trainer(tmp_path, data, callbacks, save_strategy="no", **options)
        trainer.train()
        return [weight.detach() for weight in trainer.model.parameters()]

    callback, options = ClipCallback(rule), eval(original, {"TrainingArguments": dict})
    assert_same(weights(batches(4), [callback]), weights(batches(4), [], **options))
    assert callback.metrics()["clipped_steps"] > 0
    assert all(each.isnan().all() for each in weights(batches(2, nan_at=[1]), [], **options))


# What SkipStepOptimizer of ai2-olmo-core 3.0.0 skips with its defaults, on either side of the
# warm-up's end.
@pytest.mark.parametrize(
    ("first", "skipped"), [(62, [100, 150, 210, 300, 340]), (63, [63, 100, 150, 210, 300, 340])]
)
def test_olmo(first, skipped):
    *definitions, rule = code_under("OLMo").splitlines()
    names = {"clipcore": clipcore}
    exec("\n".join(definitions), names)
    clipper = clipcore.Clipper(eval(rule, names))
    norms, losses = np.random.RandomState(0).lognormal(0, 0.1, (2, 400))
    norms[[first, 100, 210, 340]] *= [2.5, 2, 30, 3]
    losses[[150, 160, 300]] *= [20, 3, 2.5]
    scales, skips = np.transpose([*map(clipper.decide, norms, losses)])
    assert np.flatnonzero(skips).tolist() == skipped
    assert_allclose(scales[skips == 0], np.minimum(1, 1 / norms[skips == 0]))


def test_autoclip_follows_the_whole_history_for_as_long_as_its_window():
    norms = np.random.default_rng(0).lognormal(np.linspace(0, -3, 60))
    whole_history = [np.percentile(norms[: i + 1], 10) for i in range(len(norms))]
    limits = clipcore.replay(clipcore.autoclip(10, window=40), norms).limit
    assert_allclose(limits[:40], whole_history[:40])
    assert limits[-1] < whole_history[-1]
