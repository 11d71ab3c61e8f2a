"""What `spike_guard()` promises with no arguments. The usual level of the norms is 1."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clipcore
import drivers


def calm(steps, noise=0.1, seed=0):
    return np.exp(noise * np.random.default_rng(seed).standard_normal(steps))


def with_spikes(norms, positions, size):
    norms = norms.copy()
    norms[positions] = size
    return norms


LATER = 110 + 5 * np.arange(19)
STREAMS = {
    **{f"early {step}": with_spikes(calm(210), [step], 100) for step in (2, 3, 10, 19)},
    "after a huge one": with_spikes(with_spikes(calm(210), [105], 1000), LATER, 20),
    **{
        f"rise {factor} {noise}": calm(210, noise) * np.repeat([1, factor], [150, 60])
        for factor in (2, 10)
        for noise in (0, 0.1)
    },
    "fall": with_spikes(calm(210) * np.repeat([10, 1], [109, 101]), [209], 5),
    "first": with_spikes(with_spikes(calm(210), [0], 1000), [100], 5),
    "calm": calm(210),
    "noisy": calm(210, 0.5),
}


def check_promises(out):
    clipped = {name: out[name] < norms * 0.99999 for name, norms in STREAMS.items()}
    for step in (2, 3, 10, 19):
        assert 0.5 < out[f"early {step}"][step] <= 5
    assert out["after a huge one"][LATER].max() <= 3
    for name in STREAMS:
        if name.startswith("rise"):
            assert clipped[name][150]
            assert not clipped[name][190:].any()
    assert max(out["fall"][209], out["first"][100]) < 1.5
    assert max(clipped["calm"].mean(), clipped["noisy"].mean()) <= 0.03


def run(make, scope, scale=1.0, **settings):
    """Clip all streams: side by side in the tensor scope, and otherwise one after the other."""
    rule = clipcore.spike_guard(scope=scope, **settings)
    norms = np.array(list(STREAMS.values())) * scale
    clip = make(rule)
    if scope == "tensor":
        rows = [clip(list(step[:, None].astype("f"))) for step in norms.T]
        return dict(zip(STREAMS, np.array(rows)[..., 0].T / scale, strict=True))
    out = {}
    for name, stream in zip(STREAMS, norms, strict=True):
        clip.load_state_dict(clipcore.Clipper(rule).state_dict())
        out[name] = np.array(clip.feed(stream)) / scale
    return out


@drivers.only([d for d in drivers.ALL if d not in (drivers.Jax, drivers.TensorFlow)])
def test_spike_guard_keeps_its_promises_per_tensor(make):
    check_promises(run(make, "tensor"))


@pytest.mark.parametrize("scope", ["global", "shared"])
def test_spike_guard_keeps_its_promises_on_the_global_norm(make_each, scope):
    check_promises(run(make_each, scope))


def test_spike_guard_keeps_its_promises_with_near_zero_steps_set(make_each):
    check_promises(run(make_each, "tensor", near_zero_steps=True))


def with_near_zero_steps(share, level, noise, seed, steps=2000):
    """Return norms, with flags for the ordinary ones and for the spikes."""
    rng = np.random.default_rng(seed)
    is_low = rng.random(steps) < share
    is_spike = ~is_low & (rng.random(steps) < 0.01) & (np.arange(steps) > 100)
    sizes = np.where(is_low, level * rng.lognormal(0, 0.5, steps), np.where(is_spike, 50, 1))
    return calm(steps, noise, seed) * sizes, ~is_low & ~is_spike, is_spike


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5, 0.7])
@pytest.mark.parametrize("level", [1e-8, 1e-4, 1e-3, 5e-3])
@pytest.mark.parametrize("noise", [0.15, 0.4])
def test_near_zero_steps_do_not_drag_the_limit_down(share, level, noise):
    for seed in range(4):
        norms, is_ordinary, is_spike = with_near_zero_steps(share, level, noise, seed)
        result = clipcore.replay(clipcore.spike_guard(near_zero_steps=True), norms)
        assert result.clipped[is_ordinary].mean() <= 0.05
        assert result.clipped_norm[is_spike].max() <= 3


def test_every_adapter_finds_the_upper_level_after_a_start_near_zero(make_each):
    norms = with_near_zero_steps(0.6, 1e-4, 0.15, seed=0, steps=80)[0]
    norms[[0, -1]] = 1e-4, 50
    rule = clipcore.spike_guard(near_zero_steps=True)
    clipped = np.array(make_each(rule).feed(norms))
    assert_allclose(clipped[40:-1], norms[40:-1], rtol=1e-6)
    assert 0.7 < clipped[-1] < 1.4


def test_spike_guard_warns_when_near_zero_steps_should_be_set():
    norms = with_near_zero_steps(0.5, 1e-4, 0.15, seed=0, steps=200)[0]
    for run_on_them in (
        drivers.NumPy(clipcore.spike_guard()).feed,
        functools.partial(clipcore.replay, clipcore.spike_guard()),
    ):
        with pytest.warns(UserWarning, match=r"spike_guard\(near_zero_steps=True\)") as caught:
            run_on_them(norms)
        assert len(caught) == 1


def test_the_scale_of_the_loss_changes_no_decision(make_each):
    usual = list(run(drivers.NumPy, "tensor").values())
    for scale in (1e-8, 1e8):
        assert_allclose(list(run(make_each, "tensor", scale).values()), usual, rtol=2e-4)


@pytest.mark.parametrize("noise", [0.1, 0.5])
def test_long_calm_runs_are_rarely_clipped(noise):
    rng = np.random.default_rng(1)
    for norms in (calm(5000, noise, seed=1), np.abs(rng.normal(1, noise, 5000))):
        assert clipcore.replay(clipcore.spike_guard(), norms).clipped.mean() <= 0.03


def test_norms_that_range_over_decades_keep_most_of_their_sum():
    """A classifier has such norms on single examples, most of which it knows well already."""
    norms = 1 / (1 + np.exp(np.random.default_rng(0).normal(4, 3, 3000)))
    assert clipcore.replay(clipcore.spike_guard(), norms).clipped_norm.sum() > 0.7 * norms.sum()


@pytest.mark.filterwarnings("ignore:many steps have a norm near zero")
@pytest.mark.parametrize("size", [30, 100])
def test_spikes_on_a_fifth_of_the_steps_do_not_open_the_limit(size):
    is_spike = np.random.default_rng(0).random(3000) < 0.2
    is_spike[0] = False
    result = clipcore.replay(clipcore.spike_guard(), calm(3000) * np.where(is_spike, size, 1))
    assert np.median(result.clipped_norm[is_spike]) < 5


@pytest.mark.parametrize("count", [1, 2, 3, 5])
@pytest.mark.parametrize("size", [10, 50, 150, 1e3, 1e5, 1e12])
def test_huge_opening_norms_do_not_hide_a_spike_18_steps_later(count, size):
    norms = np.concatenate([np.full(count, size), calm(18), [40]])
    assert clipcore.replay(clipcore.spike_guard(), norms).clipped_norm[-1] <= 5


def test_one_near_zero_norm_at_the_start_does_not_set_the_level():
    norms = calm(30)
    norms[1] = 1e-6
    assert not clipcore.replay(clipcore.spike_guard(), norms).clipped.any()


def test_the_first_steps_equal_a_calculation_by_hand(make_each):
    # After one norm the variance is 2/3 of the prior's 0.5², and after two equal ones 1/2.
    margin = 2.5 * (0.25 / 2) ** 0.5
    out = make_each(clipcore.spike_guard()).feed([1, 1, np.exp(1.5 * margin)])
    assert_allclose(out, [1, 1, np.exp(0.5 * margin)], rtol=1e-5)
