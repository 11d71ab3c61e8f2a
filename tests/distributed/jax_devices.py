"""Runs on four logical CPU devices. Each case compares one layout with NumPy on whole arrays."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import clipcore
import clipcore_jax
from common import RULES, build
from sweeps import sampled
from updates import ByHand

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")  # Most cases end with a NaN.
SHAPES = {"0.w": (4, 60), "1.w": (60, 8), "2.bias": (6,), "3.w": (12, 12), "4.bias": (8,)}
SPECS = {"0.w": P("x", "y"), "1.w": P(None, "x"), "2.bias": P(), "3.w": P("y"), "4.bias": P("x")}
WITHOUT_UNITS = [text for text in RULES if not text.startswith("agc")]


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind))


def arrays(seed, scale=1):
    rng = np.random.default_rng(seed)
    return {name: scale * rng.normal(size=shape).astype("f") for name, shape in SHAPES.items()}


def placed(tree, on):
    return {name: jax.device_put(a, NamedSharding(on, SPECS[name])) for name, a in tree.items()}


def check(text, tx, update, place=lambda tree: tree, join=np.asarray, spread=lambda state: state):
    params, reference = arrays(9), clipcore.Clipper(build(text))
    state = spread(tx.init(params))
    for step, scale in enumerate([1, 1, 1, 50, 1]):
        grads = arrays(step, scale)
        if step == 4:
            grads["0.w"][-1, -1] = np.nan
        results, state = update(place(grads), state, place(params))
        for name, wanted in reference(grads, params).items():
            assert_allclose(join(results[name]), wanted, rtol=1e-4, atol=1e-6, err_msg=text)
        for name, wanted in reference.metrics().items():
            if np.isfinite(wanted):
                assert_allclose(clipcore_jax.metrics(state)[name], wanted, rtol=1e-4, err_msg=text)
    return state


def collectives(update, *arguments):
    """Return the kind of each collective in the compiled program, and its largest size."""
    program = update.lower(*arguments).compile().as_text()
    results = re.findall(
        r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute)\S*\(", program
    )
    sizes = [re.findall(r"\[([\d,]*)\]", types) for types, _ in results]
    return [
        (kind, max(int(np.prod([int(n) for n in s.split(",") if n])) for s in shapes))
        for (_, kind), shapes in zip(results, sizes, strict=True)
    ]


def under_jit(on, rules=RULES):
    for text in rules:
        tx = clipcore_jax.transform(build(text))
        update = jax.jit(tx.update)
        check(text, tx, update, lambda tree: placed(tree, on))
        small = placed(arrays(0), on)
        large = {**small, **{f"{name}_{i}": a + i for name, a in small.items() for i in (1, 2)}}
        few, many = (collectives(update, g, tx.init(g), g) for g in (small, large))
        assert {kind for kind, _ in many} == {"all-reduce"}, (text, many)
        if jax.__version_info__ >= (0, 10):  # The oldest release merges none on a CPU.
            assert len(many) == len(few), (text, len(few), len(many))
        assert max(size for _, size in many) <= (60 if text.startswith("agc") else len(large)), text


@pytest.mark.sweep
def test_sharded_arrays_under_jit_get_the_numbers_of_whole_ones():
    under_jit(mesh(), sampled(RULES, [RULES[3], RULES[6]]))


def test_explicitly_sharded_arrays_under_jit_get_the_numbers_of_whole_ones():
    set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh
    with set_mesh(mesh(AxisType.Explicit)):
        under_jit(mesh(AxisType.Explicit), sampled(RULES, [RULES[10]]))


def shard_mapped(tx, specs=SPECS):
    return jax.jit(
        jax.shard_map(tx.update, mesh=mesh(), in_specs=(specs, P(), specs), out_specs=(specs, P()))
    )


def test_shard_map_takes_sharded_and_replicated_gradients():
    for text in sampled(WITHOUT_UNITS, WITHOUT_UNITS[2::5]):
        tx = clipcore_jax.transform(build(text), axis_name=("x", "y"))
        state = check(text, tx, shard_mapped(tx))
        clipcore.Clipper(build(text)).load_state_dict(clipcore_jax.state_dict(tx, state))


def test_shard_map_collectives_do_not_grow():
    tx = clipcore_jax.transform(clipcore.spike_guard(scope="tensor"), axis_name="x")

    def count(tensors):
        grads = [jnp.ones(4)] * tensors
        return len(collectives(shard_mapped(tx, P("x")), grads, tx.init(grads), grads))

    assert count(2) == count(20) == 2


def test_units_of_shards_are_refused():
    tx, grads = clipcore_jax.transform(clipcore.agc(), axis_name="x"), {"w": jnp.ones((2, 8))}
    with pytest.raises(ValueError, match=r"units of tensor 'w'.*under jit"):
        shard_mapped(tx, P("x"))(grads, tx.init(grads), grads)


def test_shards_under_pmap_get_the_numbers_of_whole_arrays():
    def cut(tree):
        return {name: a.reshape(2, len(a) // 2, *a.shape[1:]) for name, a in tree.items()}

    for text in sampled(WITHOUT_UNITS, WITHOUT_UNITS[1:2]):
        tx = clipcore_jax.transform(build(text), axis_name="i")
        check(
            text,
            tx,
            jax.pmap(tx.update, "i"),
            cut,
            np.concatenate,
            lambda state: jax.tree.map(lambda a: jnp.stack([a, a]), state),
        )


def test_a_part_that_finds_a_spike_in_one_shard_skips_the_step_on_all():
    rule = clipcore.chain(clipcore.clip_norm(1), clipcore.partition({"b": clipcore.skip_above(9)}))
    tx = clipcore_jax.wrap(optax.sgd(1), rule, axis_name="x")
    step = jax.jit(
        jax.shard_map(tx.update, mesh=mesh(), in_specs=(P("x"), P()), out_specs=(P("x"), P()))
    )
    for b, expected in [([0.0, 4.0], [-0.6, 0]), ([0.0, 40.0], [0, 0])]:
        grads = {"a": jnp.array([3.0, 0.0]), "b": jnp.array(b)}
        assert_allclose(step(grads, tx.init(grads))[0]["a"], expected, rtol=1e-6)


def test_updates_are_bounded_by_the_norms_of_whole_arrays():
    params, grads = {**arrays(9), "3.w": np.zeros((12, 12), "f")}, arrays(0)
    params["4.bias"] /= 100
    after = ByHand()(params, {name: params[name] - grads[name] for name in params})
    plain, named = (
        clipcore_jax.wrap(optax.sgd(1), clipcore.step_guard(), axes) for axes in (None, ("x", "y"))
    )
    for tx, update in [(plain, jax.jit(plain.update)), (named, shard_mapped(named))]:
        arguments = placed(grads, mesh()), tx.init(params), placed(params, mesh())
        results, _ = update(*arguments)
        for name in params:
            assert_allclose(results[name], after[name] - params[name], rtol=1e-4, atol=1e-6)
        assert {kind for kind, _ in collectives(update, *arguments)} == {"all-reduce"}


@pytest.mark.sweep
def test_a_monitor_names_whole_arrays():
    text = "monitor(spike_guard())"
    plain, named = (clipcore_jax.transform(build(text), axes) for axes in (None, ("x", "y")))
    for tx, update in [(plain, jax.jit(plain.update)), (named, shard_mapped(named))]:
        state = check(text, tx, update, lambda tree: placed(tree, mesh()))
        spike, nonfinite = clipcore_jax.events(tx, state, arrays(9))
        assert [tensor["name"] for tensor in spike["tensors"]] == ["1.w", "0.w", "3.w"]
        assert_allclose(spike["tensors"][0]["norm"], np.linalg.norm(arrays(3, 50)["1.w"]), 1e-5)
        assert [tensor["name"] for tensor in nonfinite["tensors"]] == ["0.w"]


def test_the_loss_is_the_mean_over_shards():
    tx = clipcore_jax.wrap(optax.sgd(1), clipcore.skip_spikes(on="loss"), axis_name="x")

    def step(grad, state):
        return tx.update(grad, state, value=grad[0])

    step = jax.shard_map(step, mesh=mesh(), in_specs=(P("x"), P()), out_specs=(P("x"), P()))
    _, state = jax.jit(step)(jnp.array([10.0, -4.0]), tx.init(jnp.zeros(2)))
    assert clipcore_jax.state_dict(tx, state)["history"]["losses"] == [3]


def test_summed_replicas_are_clipped_and_observed_once():
    tx = clipcore_jax.wrap(optax.sgd(1), clipcore.autoclip(max_norm=1), axis_name="x")

    def step(grad, state):
        return tx.update(jax.lax.psum(grad, "x"), state)

    step = jax.shard_map(step, mesh=mesh(), in_specs=(P("x"), P()), out_specs=P())
    updates, state = jax.jit(step)(jnp.array([10.0, -9.0]), tx.init(jnp.zeros(1)))
    assert updates.tolist() == [-1]
    assert clipcore_jax.state_dict(tx, state)["history"]["norms"] == [[1]]


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="only on releases with set_mesh")
def test_the_state_can_be_saved_while_a_mesh_is_set():
    tx = clipcore_jax.wrap(optax.adam(0.1), clipcore.no_op())
    with jax.set_mesh(on := mesh(AxisType.Explicit)):
        state = tx.init(placed(arrays(0), on))
        assert clipcore_jax.state_dict(tx, state)["metrics"]["steps"] == 0
