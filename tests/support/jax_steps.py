"""Steps of an optax transformation on a model with a single weight."""

import jax
import jax.numpy as jnp

PARAMS = {"w": jnp.zeros(1)}


def feed(tx, norms, state=None):
    """Run one-element gradients through `tx` in a jitted scan, with the state donated."""

    def step(state, norm):
        updates, state = tx.update({"w": norm[None]}, state, PARAMS)
        return state, updates["w"][0]

    scan = jax.jit(lambda state, norms: jax.lax.scan(step, state, norms), donate_argnums=0)
    state, out = scan(tx.init(PARAMS) if state is None else state, jnp.array(norms, jnp.float32))
    return out.tolist(), state
