"""An optax schedule in place of a limit."""

import math

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

import clipcore
import clipcore_jax
from clipcore_jax import wrap

PARAMS = {"w": jnp.ones(1)}
RISING = optax.linear_schedule(1, 4, 3)
OTHERS = [
    clipcore.spike_guard(max_norm=RISING),
    clipcore.clip_value(RISING),
    clipcore.clip_rms(RISING),
    clipcore.agc(RISING),
    clipcore.monitor(clipcore.step_guard(RISING), window=4),
]


def feed(tx, norms, state=None):
    def step(state, norm):
        updates, state = tx.update({"w": norm[None]}, state, PARAMS)
        return state, updates["w"][0]

    start = tx.init(PARAMS) if state is None else state
    state, updates = jax.lax.scan(step, start, jnp.array(norms, jnp.float32))
    return updates, state


@pytest.mark.parametrize(
    "rule",
    [
        clipcore.clip_norm(math.inf, max_norm=RISING),
        clipcore.partition({"w": clipcore.clip_update(RISING)}),
        *(pytest.param(rule, marks=pytest.mark.sweep) for rule in OTHERS),
    ],
    ids=str,
)
def test_each_step_gets_its_scheduled_value_and_a_skipped_step_counts(rule):
    updates, _ = feed(wrap(optax.identity(), rule), [8, 8, math.nan, 8])
    assert_allclose(updates, [1, 2, 0, 4], rtol=1e-4)


@pytest.mark.sweep
def test_skip_above_follows_a_schedule():
    updates, _ = feed(wrap(optax.identity(), clipcore.skip_above(RISING)), [2.5] * 4)
    assert updates.tolist() == [0, 0, 2.5, 2.5]


def test_a_schedule_continues_from_saved_state_and_never_reverses_a_gradient():
    tx = clipcore_jax.clip_norm(optax.linear_schedule(3, -1, 4))
    saved = clipcore_jax.state_dict(tx, feed(tx, [8, 8])[1])
    state = clipcore_jax.load_state_dict(tx, tx.init(PARAMS), saved)
    assert_allclose(feed(tx, [8, 8, 8], state)[0], [1, 0, 0], atol=1e-6)


def test_a_schedule_is_refused_where_it_cannot_be_followed():
    rule = clipcore.chain(clipcore.no_op(), clipcore.zclip(max_norm=RISING))
    for use in (
        clipcore.Clipper,
        lambda rule: clipcore.replay(rule, [1.0]),
        lambda rule: clipcore.replay(rule, {"w": [1.0]}),
        lambda rule: setattr(clipcore.Clipper(clipcore.no_op()), "rule", rule),
    ):
        with pytest.raises(ValueError, match="only clipcore_jax follows"):
            use(rule)
    with pytest.raises(ValueError, match=r"optax\.inject_hyperparams"):
        clipcore_jax.autoclip(RISING)
    with pytest.raises(ValueError, match="must return one number"):
        feed(clipcore_jax.clip_norm(lambda step: jnp.ones(2)), [1])


@pytest.mark.parametrize(
    "mistake",
    [clipcore.Percentile, clipcore.zclip, clipcore_jax.zclip, clipcore.Clipper(clipcore.zclip())],
)
def test_criteria_presets_and_clippers_are_not_taken_for_schedules(mistake):
    with pytest.raises(ValueError, match="limit must be a number"):
        clipcore.clip_norm(mistake)
