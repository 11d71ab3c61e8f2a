"""The faults that JAX's guard finds by checking the tensors."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import clipcore_jax


def verdict_and_warnings(optimizer, steps, *, dtype=jnp.float32, change_body=lambda body: body):
    rng = np.random.default_rng(0)
    params = {name: jnp.asarray(rng.normal(0, 0.25, (16, 16)), dtype) for name in ("body", "head")}
    guard = clipcore_jax.Guard(optimizer)

    @jax.jit
    def step(params, state, x):
        def compute_loss(params):
            logits = jnp.tanh(x @ change_body(params["body"])) @ params["head"]
            return optax.softmax_cross_entropy_with_integer_labels(logits, x.argmax(1)).mean()

        loss, grads = jax.value_and_grad(compute_loss)(params)
        updates, state = guard.optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    tree = guard.check((params, guard.optimizer.init(params)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in rng.normal(size=(steps, 64, 16)).astype("f"):
            tree = guard.check(*step(*tree, x))
    messages = [
        str(warning.message) for warning in caught if warning.category.__name__ == "ClipWarning"
    ]
    return " ".join(guard.report().partition("\n\n")[0].split()), messages


@pytest.mark.parametrize(
    ("lr", "options", "words"),
    [
        pytest.param(
            lambda n: 3e-3 * (n < 10),
            {},
            "since step 11 the learning rate has been 0",
            marks=pytest.mark.sweep,
        ),
        (lambda n: 3e-3 * (1 - n / 89.5), {}, "has been negative since step 91"),
        (
            3e-3,
            {"change_body": jax.lax.stop_gradient},
            "body. Since step 1 they have had a gradient of",
        ),
        (5e-5, {"dtype": jnp.bfloat16}, "body and head. Since step 1 they have had most of their"),
    ],
    ids=["zero", "negative", "stopped", "bfloat16"],
)
def test_a_fault_is_named_in_a_warning_and_in_the_report(lr, options, words):
    verdict, messages = verdict_and_warnings(optax.adam(lr), 105, **options)
    assert words in verdict
    assert [words in message for message in messages] == [True]


def test_long_accumulation_is_not_taken_for_a_learning_rate_of_zero():
    verdict, messages = verdict_and_warnings(optax.MultiSteps(optax.adam(0.01), 32), 70)
    assert verdict.startswith("Healthy")
    assert messages == []


def test_a_guard_raises_after_too_many_skipped_steps():
    guard = clipcore_jax.Guard(optax.sgd(0.1), recover=False)
    guard.max_skipped_steps = 3
    params = jnp.ones(2)
    update = jax.jit(guard.optimizer.update)

    def train(state):
        for _ in range(5):
            _, state = guard.check((params, update(params * jnp.nan, state, params)[1]), 1.0)

    with (
        pytest.warns(UserWarning, match="a gradient holds"),
        pytest.raises(FloatingPointError, match="3 steps in a row"),
    ):
        train(guard.check((params, guard.optimizer.init(params)))[1])
