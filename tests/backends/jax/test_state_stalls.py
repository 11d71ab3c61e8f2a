"""The warnings about a stalled run, which come when its optax state is read.

A state does not say which run it belongs to, but each run must be judged by its own steps.
"""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import clipcore
import clipcore_jax

PARAMS = {"w": jnp.ones(1)}
RULE = clipcore.monitor(clipcore.skip_above(10))
TX = clipcore_jax.wrap(optax.adam(0.1), RULE)


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    clipcore_jax._state._RUNS.clear()


@jax.jit
def run_steps(state, norms):
    def step(state, norm):
        return TX.update({"w": norm[None]}, state, PARAMS)[1], None

    return jax.lax.scan(step, state, norms)[0]


def states(norms, every=50):
    """Start a new run, and return its state after each `every` steps."""
    state, history = TX.init(PARAMS), []
    for window in np.float32(norms).reshape(-1, every):
        history.append(state := jax.block_until_ready(run_steps(state, window)))
    return history


def warning_steps(run_states, read=clipcore_jax.metrics):
    """Read the states in order, and return the step at which each warning came."""
    steps = []
    for state in run_states:
        with warnings.catch_warnings(record=True, action="always") as caught:
            read(state)
        ours = [warning for warning in caught if warning.category.__name__ == "ClipWarning"]
        steps += [int(jax.jit(clipcore_jax.metrics)(state)["steps"])] * len(ours)
    return steps


def losing(one_in, steps):
    return [math.nan if step % one_in == 0 else 1 for step in range(1, steps + 1)]


STALLS_LATE = [1] * 1000 + [math.nan] * 400


@pytest.mark.parametrize(("every", "step"), [(10, 1110), (50, 1200), (200, 1400)])
def test_a_run_that_stalls_late_warns_soon_and_once(every, step):
    assert warning_steps(states(STALLS_LATE, every)) == [step]


@pytest.mark.parametrize("read", [clipcore_jax.state_dict, clipcore_jax.events])
def test_all_readers_share_the_window(read):
    run = states(STALLS_LATE)
    assert warning_steps(run[:-5]) == []
    assert warning_steps(run[-5:], functools.partial(read, RULE)) == [1200]


@pytest.mark.parametrize("norms", [STALLS_LATE, [30] * 400], ids=["late", "at once"])
def test_reading_older_states_of_a_stalled_run_does_not_warn_again(norms):
    run = states(norms)
    assert len(warning_steps([*run, *run, *reversed(run), jax.device_get(run[-1])])) == 1


@pytest.mark.parametrize("every", [50, 200])
def test_a_new_run_that_fails_just_like_the_last_warns_too(every):
    for steps in (200, 400, 200):
        assert len(warning_steps(states([math.nan] * steps, every))) == 1


def test_only_the_stalled_one_of_several_runs_warns():
    runs = [states(norms) for norms in ([1] * 1400, STALLS_LATE, losing(3, 1400), losing(9, 1400))]
    # The first two are alike up to step 1000, so the stalled one's own window starts at 1050.
    assert warning_steps(state for together in zip(*runs, strict=True) for state in together) == [
        1250
    ]


def test_one_runs_counts_are_not_taken_for_a_stall_of_another():
    healthy, lossy = states([1] * 600), states(losing(4, 1000))
    assert warning_steps([*healthy, *lossy[15:], *healthy[::-1], *lossy[::-1]]) == []


@pytest.mark.parametrize("moved", [lambda state: state, jax.device_get], ids=["device", "host"])
@pytest.mark.parametrize("read", [clipcore_jax.state_dict, clipcore_jax.events])
def test_a_moment_that_has_overflowed_is_named_once(read, moved):
    rule = clipcore.monitor(clipcore.no_op())
    tx = clipcore_jax.wrap(optax.adam(0.1), rule)
    state = moved(tx.update({"w": jnp.array([1e30])}, tx.init(PARAMS), PARAMS)[1])
    with pytest.warns(UserWarning, match=r"NaN or inf, in opt_state\S*\.nu\['w'\], so those"):
        read(rule, state)
    read(rule, state)


def test_an_inf_that_is_no_moment_is_healthy():
    optimizer = optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau())
    state = clipcore_jax.wrap(optimizer, RULE).init(PARAMS)
    assert optax.tree_utils.tree_get(state, "best_value") == math.inf
    assert warning_steps([state], functools.partial(clipcore_jax.state_dict, RULE)) == []
