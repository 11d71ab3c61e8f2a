import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import clipcore_jax
from recipes import page

KEY = jax.random.key(0)


def random_like(tree):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: random.normal(size=leaf.shape).astype(np.float32), tree)


def by_formula(grad, weight, axis, clipping=0.01):
    """AGC with units along `axis`, or with one unit."""
    within = tuple(i for i in range(grad.ndim) if axis is None or i != axis % grad.ndim)
    size, ceiling = (np.sqrt(np.square(x).sum(within, keepdims=True)) for x in (grad, weight))
    return grad * np.minimum(1, clipping * np.maximum(ceiling, 1e-3) / size)


def stacked(build):
    return eqx.filter_vmap(build)(jax.random.split(KEY))


def assert_units(tree, axes, **settings):
    """`axes` has one for each leaf."""
    params = eqx.filter(tree, eqx.is_inexact_array)
    grads, tx = random_like(params), clipcore_jax.agc(**settings)
    clipped, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    leaves = map(jax.tree.leaves, (clipped, grads, params))
    for found, grad, weight, axis in zip(*leaves, axes, strict=True):
        np.testing.assert_allclose(found, by_formula(grad, np.asarray(weight), axis), rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "axes"),
    [
        (lambda: eqx.nn.MLP(3, 2, 4, 1, key=KEY), [0, None, 0, None]),
        (lambda: eqx.nn.Linear(3, 3, use_bias=False, key=KEY), [0]),
        (lambda: eqx.nn.Conv2d(2, 3, 4, key=KEY), [0, None]),
        (lambda: eqx.nn.ConvTranspose1d(2, 3, 4, key=KEY), [0, None]),
        (lambda: eqx.nn.GRUCell(2, 3, key=KEY), [0, 0, None, None]),
        (lambda: eqx.nn.LSTMCell(2, 3, key=KEY), [0, 0, None]),
        (lambda: eqx.nn.MultiheadAttention(2, 4, key=KEY), [0] * 4),
        (lambda: [eqx.nn.Embedding(5, 3, key=KEY), eqx.nn.LayerNorm(3)], [0, None, None]),
        (lambda: {"a": eqx.nn.Linear(3, 2, key=KEY), "gain": jnp.ones(3)}, [0, None, None]),
        (lambda: stacked(lambda key: eqx.nn.Linear(3, 4, key=key)), [1, 1]),
        (lambda: stacked(lambda key: eqx.nn.Conv2d(3, 4, 2, key=key)), [1, 1]),
        (lambda: {"kernel": jnp.ones((3, 2))}, [-1]),
    ],
)
def test_agc_takes_the_output_axis(build, axes):
    assert_units(build(), axes)


class Mixed(eqx.Module):
    table: jax.Array
    layer: eqx.nn.Linear


def mixed():
    return Mixed(jax.random.normal(KEY, (4, 3)), eqx.nn.Linear(3, 2, key=KEY))


def test_unit_axis_settles_a_tree_with_matrices_of_its_own():
    assert_units(mixed(), [-1, 0, None], unit_axis={"table": -1})
    assert_units(mixed(), [0, 0, None], unit_axis={"table": -2})
    assert_units(mixed(), [-1, -1, None], unit_axis=-1)


def test_a_matrix_of_no_known_layer_gets_a_warning_that_says_what_to_pass():
    with pytest.warns(UserWarning, match=r"Pass unit_axis=\{'table': -1\}"):
        assert_units(mixed(), [-1, 0, None])
    with pytest.warns(UserWarning, match="tensor 'table'"):
        assert_units({"layer": mixed().layer, "table": mixed().table}, [0, None, -1])


def test_the_recipe_clips_by_rows_and_saves_its_history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe, x = page.run("Equinox"), jnp.ones((16, 4))
    fresh = eqx.nn.MLP(4, 2, width_size=8, depth=1, key=KEY)
    grads = eqx.filter_grad(lambda model: (jax.vmap(model)(x) ** 2).mean())(fresh)
    old, new, grad = (np.asarray(m.layers[1].weight) for m in (fresh, recipe.model, grads))
    np.testing.assert_allclose((old - new) / 0.1, by_formula(grad, old, 0), atol=1e-6)

    blank = recipe.optimizer.init(eqx.filter(fresh, eqx.is_inexact_array))
    model, state = eqx.tree_deserialise_leaves("run.eqx", (fresh, blank))
    assert eqx.tree_equal(state, recipe.state)
    assert clipcore_jax.metrics(recipe.step(model, state, x)[1])["steps"] == 2
