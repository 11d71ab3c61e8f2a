"""A small regression through batch norm in flax, under a guard."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from flax.training import train_state

import clipcore_jax


class Network(linen.Module):
    @linen.compact
    def __call__(self, x, is_training=True):
        x = linen.BatchNorm(not is_training, momentum=0.9)(linen.Dense(8, False, name="body")(x))
        return linen.Dense(1, name="head")(jnp.tanh(x))


class TrainState(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


def rows(step, count=32):
    """Return a step's batch, in which the last column is the target."""
    x = np.random.default_rng(step).normal(size=(count, 4)).astype("f")
    return np.concatenate([x, x[:, :1] - 0.5 * x[:, 1:2]], 1)


@functools.cache
def _first_variables():
    return jax.device_get(jax.jit(Network().init)(jax.random.key(0), rows(0)[:, :-1]))


def new_state(optimizer):
    variables = jax.tree.map(jnp.array, _first_variables())
    state = TrainState.create(apply_fn=None, tx=optimizer, key=jax.random.key(0), **variables)
    return state.replace(step=jnp.array(0, jnp.int32))


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, batch):
    def compute_loss(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        output, new = Network().apply(variables, batch[:, :-1], mutable="batch_stats")
        return jnp.mean((output - batch[:, -1:]) ** 2), new

    (loss, new), grads = jax.value_and_grad(compute_loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, key=jax.random.fold_in(state.key, 1), **new), loss


def adam():
    return optax.adam(optax.linear_schedule(0.01, 0.009, 1000))


def adam_that_runs_too_fast(after_step):
    """Return Adam with two steps at 300 times the learning rate, which only a bound survives."""
    changes = {after_step: 300, after_step + 2: 1 / 300}
    return optax.adam(optax.piecewise_constant_schedule(0.01, changes))


def with_first(array, value):
    changed = array.at[(0,) * array.ndim].set(value)
    return jax.device_put(changed, array.sharding) if array.committed else changed


def rollbacks_of(guard):
    return [event for event in guard.events() if event["action"] == "rolled_back"]


@functools.cache
def _first_guard():
    return clipcore_jax.Guard(adam())


class Run:
    """A training run under a guard, which gets the `options`.

    Runs with the default optimizer and rule share one compiled step.
    """

    def __init__(self, optimizer=None, place=lambda state: state, **options):
        self.guard = clipcore_jax.Guard(optimizer or adam(), **options)
        state = new_state(self.guard.optimizer)
        if optimizer is None and "rule" not in options:
            state = state.replace(tx=_first_guard().optimizer)
        self.state = self.guard.check(place(state))
        self.steps = 0

    def step(self, change=lambda batch: batch):
        self.steps += 1
        self.state, self.loss = train_step(self.state, change(rows(self.steps)))

    def train(self, steps, change=lambda batch: batch):
        for _ in range(steps):
            self.step(change)
            self.state = self.guard.check(self.state, self.loss)
        return self

    def train_until_rollback(self):
        before = self.guard.metrics()["rollbacks"]
        for _ in range(45):
            if self.train(1).guard.metrics()["rollbacks"] > before:
                return rollbacks_of(self.guard)[-1]
        raise AssertionError("no rollback came")

    def set_a_weight(self, value):
        head = self.state.params["head"]
        head["kernel"] = with_first(head["kernel"], value)
        return self

    def set_a_moment(self, name, value):
        head = getattr(self.state.opt_state.inner_state[0], name)["head"]
        head["kernel"] = with_first(head["kernel"], value)
        return self

    def held_out_loss(self):
        variables = {"params": self.state.params, "batch_stats": self.state.batch_stats}
        batch = rows(0, 500)
        return float(
            jnp.mean((Network().apply(variables, batch[:, :-1], False) - batch[:, -1:]) ** 2)
        )


def has_learned(run):
    """Return whether a run has learned at least 95% of what an undisturbed run would have."""
    undisturbed = Run()
    before = undisturbed.held_out_loss()
    after = undisturbed.train(run.steps).held_out_loss()
    return run.held_out_loss() - after < (before - after) / 20


def trained_part(state):
    """Return this process's bytes of all that a snapshot must hold."""
    leaves = jax.tree.leaves((state.params, state.batch_stats, state.opt_state.inner_state[0]))
    return [np.array(shard.data).tobytes() for leaf in leaves for shard in leaf.addressable_shards]
