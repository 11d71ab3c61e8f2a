"""A clipper warns if it gets no gradients, or ones that something else has clipped."""

import warnings

import numpy as np
import pytest

import clipcore
import drivers
import formulas
from drivers import NumPy, bfloat16, f32, only

CAN_WARN = [driver for driver in drivers.ONE_EACH if not issubclass(driver, drivers.Jax)]


def collect_warnings(make, steps):
    """Return the warnings of a run whose metrics are read, which compiled steps need to warn."""
    clip = make(clipcore.spike_guard())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for grads in steps:
            clip(grads)
            clip.metrics()
    return [str(w.message) for w in caught if w.category.__name__ == "ClipWarning"]


def random_steps(count, noise=0.5, seed=0):
    rng = np.random.default_rng(seed)
    directions = rng.normal(size=(count, 8))
    sizes = rng.lognormal(0, noise, count) / np.linalg.norm(directions, axis=1)
    return [[grad] for grad in (directions * sizes[:, None]).astype("f")]


@only(CAN_WARN)
def test_gradients_that_are_always_zero_warn_once(make):
    (message,) = collect_warnings(make, [[f32(0)]] * 210)
    assert "last 100 calls had no gradient" in message


@only([NumPy, drivers.Torch, drivers.TorchAccelerator, drivers.TensorFlow])
def test_gradients_that_go_missing_warn_and_a_loss_that_reaches_zero_does_not(make):
    assert len(collect_warnings(make, [[f32(1)]] + [[None]] * 100)) == 1
    assert collect_warnings(make, ([[f32(1)]] + [[None]] * 99) * 2) == []
    assert collect_warnings(make, [[f32(1)]] + [[f32(0)]] * 110) == []


@only(CAN_WARN)
def test_norms_that_were_clipped_first_warn_once(make):
    (message,) = collect_warnings(
        make, [formulas.scaled_to(0.5, grads) for grads in random_steps(210)]
    )
    assert "pinned at 0.5" in message


@pytest.mark.parametrize("limit", [0.001, 0.25, 1.0, 1.5])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16], ids=["float32", "bfloat16"])
@only([drivers.Torch])
def test_norms_that_clip_grad_norm_has_clipped_warn(make, limit, dtype):
    import torch

    def clipped(grad):
        param = torch.nn.Parameter(drivers.to_torch(grad.astype(dtype)))
        param.grad = param.detach() * 2
        torch.nn.utils.clip_grad_norm_(param, limit)
        return [drivers.from_torch(param.grad)]

    (message,) = collect_warnings(make, [clipped(grad) for (grad,) in random_steps(100)])
    assert f"pinned at {limit:g}" in message


@pytest.mark.parametrize("noise", [0, 0.003, 0.03, 0.5, 1.5])
@pytest.mark.parametrize("drift", [0, -1e-6, -1e-3, 1e-2])
def test_a_healthy_run_gets_no_warning(noise, drift):
    norms = np.random.default_rng(0).lognormal(drift * np.arange(1500), noise)
    assert collect_warnings(NumPy, [[np.array([norm])] for norm in norms]) == []
