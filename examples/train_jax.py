"""Train on digits with a faulty schedule in JAX, with a fixed limit and with a guard."""

import jax
import jax.numpy as jnp
import optax

import clipcore_jax
from digits import RATE, compare, rate_factor


def layer(seed, inputs, outputs):
    kernel = jax.nn.initializers.glorot_uniform()(jax.random.key(seed), (inputs, outputs))
    return {"kernel": kernel, "bias": jnp.zeros(outputs)}


def predict(params, x):
    hidden = jax.nn.relu(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return hidden @ params["head"]["kernel"] + params["head"]["bias"]


def loss_of(params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, x), y).mean()


def train(is_guarded, batches, test_x):
    params = {"hidden": layer(0, 64, 128), "head": layer(1, 128, 10)}
    sgd = optax.sgd(lambda step: RATE * rate_factor(step), momentum=0.9)
    guard = clipcore_jax.Guard(sgd) if is_guarded else None
    optimizer = guard.optimizer if guard else optax.chain(optax.clip_by_global_norm(1.0), sgd)

    @jax.jit
    def step(params, opt_state, x, y):
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    tree = params, optimizer.init(params)
    losses = []
    for x, y in batches:
        tree, loss = step(*tree, x, y)
        tree = guard.check(tree, loss) if guard else tree
        losses.append(loss)
    params, _ = guard.for_saving(tree) if guard else tree
    return predict(params, test_x), losses, guard


if __name__ == "__main__":
    compare("jax", train)
