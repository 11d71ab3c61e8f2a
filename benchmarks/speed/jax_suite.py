"""JAX: a jitted Adam step, bare and with clipping."""

from functools import partial

import jax
import numpy as np
import optax

import clipcore_jax
from speed.compiled_shapes import LAYOUTS
from speed.harness import (
    SHAPES_22M,
    compare,
    compare_totals,
    first_calls,
    full_window,
    print_text,
    wanted,
)


def random(shapes):
    rng = np.random.default_rng(0)
    return [jax.device_put(rng.standard_normal(shape, np.float32)) for shape in shapes]


class Step:
    def __init__(self, tx, grads, saved=None):
        def step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.grads, params = grads, [grad + 1 for grad in grads]
        state = tx.init(params)
        if saved:
            state = clipcore_jax.load_state_dict(clipcore_jax.autoclip(), state, saved)
        self.carry = params, state
        self.compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*self.carry, grads).compile()

    def __call__(self):
        self.carry = jax.block_until_ready(self.compiled(*self.carry, self.grads))

    def temporary_share(self):
        return self.compiled.memory_analysis().temp_size_in_bytes / sum(
            g.nbytes for g in self.grads
        )


print_text(f"jax {jax.__version__} on {jax.default_backend()}")
if wanted(title := "JAX, Adam step on 22M parameters, clipping"):
    grads, adam = random(SHAPES_22M), optax.adam(1e-3)
    steps = {
        "clipcore autoclip": Step(
            optax.chain(clipcore_jax.autoclip(), adam), grads, full_window(1)
        ),
        "clipcore wrap": Step(
            clipcore_jax.wrap(adam, clipcore_jax.autoclip()), grads, full_window(1)
        ),
        "clipcore step_guard": Step(
            clipcore_jax.wrap(adam, clipcore_jax.step_guard(adaptive=False)), grads
        ),
        "bare Adam": Step(adam, grads),
        "clip_by_global_norm": Step(optax.chain(optax.clip_by_global_norm(1), adam), grads),
        "apply_if_finite": Step(optax.apply_if_finite(adam, 100), grads),
    }
    compare(title, steps, 41, memory=lambda name: steps[name].temporary_share())


class GuardedStep(Step):
    def __init__(self, optimizer, grads):
        self.guard = clipcore_jax.Guard(optimizer)
        super().__init__(self.guard.optimizer, grads)
        self.loss = jax.numpy.ones(())

    def __call__(self):
        self.carry = self.compiled(*self.carry, self.grads)
        self.carry = jax.block_until_ready(self.guard.check(self.carry, self.loss))


for kind, shapes in {"22M parameters": SHAPES_22M, "LoRA's shapes": [(16, 896)] * 112}.items():
    if wanted(title := f"Guard in JAX, Adam on {kind}"):
        grads, adam = random(shapes), optax.adam(1e-4)
        peer = Step(optax.chain(optax.clip_by_global_norm(1), adam), grads)
        compiled = Step(clipcore_jax.Guard(adam).optimizer, grads)
        memory = f"{compiled.temporary_share() - peer.temporary_share():+.1%}"
        compare_totals(f"{title}, under jit", compiled, peer, memory=lambda text=memory: text)
        compare_totals(f"{title}, with check", GuardedStep(adam, grads), peer)


def first_call(tx, grads):
    jax.clear_caches()
    jax.jit(tx.update)(grads, tx.init(grads))


for kind, shapes in LAYOUTS.items():
    if wanted(title := f"JAX, compile time for 1,000 tensors of {kind}"):
        grads = random(shapes)
        clips = {
            "clipcore autoclip": clipcore_jax.autoclip(),
            "clip_by_global_norm": optax.clip_by_global_norm(1),
        }
        first_calls(title, {n: partial(first_call, tx, grads) for n, tx in clips.items()})
