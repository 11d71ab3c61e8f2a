"""`guard.optimizer` and its state, without the host's checks."""

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

import clipcore_jax
from clipcore._guard._log import GuardLog, NonfiniteStep, SavedGuard
from clipcore._guard._nan_origin import Origin
from clipcore_jax._guarded import GuardNotes
from sweeps import sampled


def test_a_full_log_fits_into_the_state():
    log = GuardLog()
    large, awkward = 10**9, 1e-7 / 3
    for step in range(large, large + 199):
        shares = {"share_far_over": awkward, "update_ratio": awkward}
        log.curve.add(step, -awkward, is_lost=True, is_bounded=True, **shares)
        log.record.add_event(step, "rolled_back", to_step=large, cause="nonfinite")
        log.record.add_event(step, "loss_rose", from_loss=-awkward, to_loss=-awkward)
        for action in ("rollback_undone", "repaired", "stood_down"):
            log.record.add_event(step, action)
        log.record.add_event(step, "rate_limited", scheduled_rate=awkward)
    log.nonfinite_steps = [NonfiniteStep(large, True, Origin("weights", "layer." * 20))] * 100
    decoded = GuardNotes.decode(GuardNotes(SavedGuard("r" * 5000, None, log)).encode()).saved
    assert decoded.log.dump() == log.dump()


@pytest.mark.parametrize("rule", sampled([None, "spike_guard"], [None]))
@pytest.mark.parametrize("lr", [1e-3, 10], ids=["under the bound", "at the bound"])
def test_the_lr_factor_multiplies_the_update_before_the_bound(rule, lr):
    optimizer = clipcore_jax.Guard(optax.sgd(lr), rule, limit_rate=False).optimizer
    params = jnp.array([3.0, 4.0])
    state = optimizer.init(params)._replace(guard_rate_factor=jnp.float32(0.3))
    updates, _ = jax.jit(optimizer.update)(params, state, params)
    share = min(0.3 * lr, 0.1) if rule is None else 0.3 * lr
    assert_allclose(updates, -share * params, rtol=1e-5)
