"""`per_example`. tests/test_migration.py compares it with optax's clippers."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import clipcore
import clipcore_jax
from clipcore_jax import per_example

PARAMS = {"w": jnp.zeros(1)}


def feed(tx, *batches, state=None):
    """Return the sums and the state. Each batch lists its examples' one-element gradients."""
    state = tx.init(PARAMS) if state is None else state
    update = jax.jit(tx.update)
    sums = []
    for batch in batches:
        total, state = update({"w": jnp.array(batch, jnp.float32)[:, None]}, state, PARAMS)
        sums.append(total["w"].item())
    return sums, state


def counts(state):
    metrics = clipcore_jax.metrics(state)
    return [int(metrics[f"{name}steps"]) for name in ("", "clipped_", "nonfinite_", "skipped_")]


@pytest.mark.parametrize(
    ("nonfinite", "first", "skipped"),
    [
        ("auto", 3, 2),
        pytest.param("zero", 3, 0, marks=pytest.mark.sweep),
        pytest.param("keep", math.nan, 0, marks=pytest.mark.sweep),
    ],
)
def test_a_nonfinite_example_spoils_no_other(nonfinite, first, skipped):
    tx = per_example(clipcore.clip_norm(2, nonfinite=nonfinite))
    sums, state = feed(tx, [1, math.nan, 1e30, math.inf], [-8, 1, 0, 0.5])
    assert_allclose(sums, [first, -0.5], rtol=1e-6)
    assert counts(state) == [8, 2, 2, skipped]
    assert clipcore_jax.metrics(state)["norm"] == 0.5


@pytest.mark.sweep
def test_a_rule_that_skips_leaves_out_the_example():
    rule = clipcore.chain(clipcore.skip_above(10), clipcore.clip_value(2))
    sums, state = feed(per_example(rule), [1, 50, 4])
    assert (sums, counts(state)) == ([3], [3, 1, 0, 1])


def test_a_criterion_learns_from_each_example_and_resumes():
    # Each is held to the median of the finite norms so far: 1, 2, 3, and then 5.5, 2, 3.
    tx = pickle.loads(pickle.dumps(per_example(clipcore.autoclip(50, window=8))))
    first, state = feed(tx, [1, 3, math.nan, 8])
    saved = clipcore_jax.state_dict(tx, state, PARAMS)
    loaded = clipcore_jax.load_state_dict(tx, tx.init(PARAMS), saved, PARAMS)
    second, state = feed(tx, [20, 2, 0, 3], state=loaded)
    assert_allclose(first + second, [6, 10.5], rtol=1e-6)
    assert counts(state) == [8, 3, 1, 1]


def test_a_schedule_goes_by_batches_even_empty_ones():
    tx = per_example(clipcore.clip_norm(optax.linear_schedule(1, 3, 2)))
    assert_allclose(feed(tx, [8, 8], [], [8, 8])[0], [2, 0, 6], rtol=1e-6)


@pytest.mark.sweep
def test_dtypes_are_kept_and_integer_and_missing_leaves_pass_through():
    params = {"half": jnp.zeros((), jnp.bfloat16), "index": jnp.zeros(2, int), "none": None}
    grads = {
        "half": jnp.full(1000, 4, jnp.bfloat16),
        "index": np.zeros((1000, 2), jax.dtypes.float0),
        "none": None,
    }
    tx = per_example(clipcore.clip_norm(1))
    total, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    assert (total["half"].dtype, total["half"]) == (jnp.bfloat16, 1000)
    assert (total["index"].shape, total["none"]) == ((2,), None)


def test_unsuitable_rules_and_gradients_without_a_batch_axis_are_refused():
    for rule in (clipcore.step_guard(), clipcore.skip_spikes(on="loss")):
        with pytest.raises(ValueError, match="cannot act on one example"):
            per_example(rule)
    with pytest.raises(TypeError, match="expected a rule"):
        per_example(1.0)
    tx = per_example(clipcore.clip_norm(1))
    params = {"a": jnp.ones((3, 2)), "b": jnp.ones(3)}
    for grads, given in [(params, params), ({**params, "b": jnp.ones(2)}, None), (1.0, None)]:
        with pytest.raises(ValueError, match="first axis of examples"):
            tx.update(grads, tx.init(params), given)
