"""`Guard` on a mesh of four logical CPUs: in one process, or two in each of two processes."""

import math
import os

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

if COORDINATOR := os.environ.get("COORDINATOR"):
    number = int(os.environ["PROCESS_NUMBER"])
    only_here = {"coordinator_bind_address": COORDINATOR, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(COORDINATOR, 2, number, **only_here)

import clipcore
import clipcore_jax
from clipcore._guard import _snapshot_store
from guarded_jax import Run, adam_that_runs_too_fast, rollbacks_of, train_step, trained_part

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds", "ignore:the optimizer made NaN")
on_two_hosts = pytest.mark.skipif(not COORDINATOR, reason="only on two processes")
MESH = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))


def sharded(state):
    """Shard each array along its first axis of 8 elements, much as FSDP would."""

    def place(array):
        axes = [None] * array.shape.index(8) + ["x"] if 8 in array.shape else []
        return NamedSharding(MESH, P(*axes))

    return jax.jit(lambda same: same, out_shardings=jax.tree.map(place, state))(state)


def test_each_shard_is_restored_to_its_place_and_the_step_is_not_compiled_anew():
    run = Run(place=sharded)
    good = trained_part(run.train(20).state)
    run.train(25).set_a_moment("mu", math.nan).train(1)
    compiled = train_step._cache_size()
    assert run.train_until_rollback()["to_step"] == 20
    assert trained_part(run.state) == good
    assert run.state.params["head"]["kernel"].addressable_shards[0].data.shape == (2, 1)
    assert trained_part(run.train(1, lambda batch: batch * math.nan).state) == good
    assert train_step._cache_size() == compiled


@pytest.mark.skipif(bool(COORDINATOR), reason="only on one process")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.sweep
def test_stacks_that_are_sharded_by_layer_get_the_numbers_of_whole_ones(axis_type):
    rule = clipcore.chain(clipcore.agc(0.1), clipcore.clip_value(0.1), clipcore.step_guard())
    tx = clipcore_jax.wrap(optax.sgd(0.1), rule, stacked="w")
    params, grads = ({"w": a} for a in np.random.default_rng(0).random((2, 8, 3, 4), "f"))
    expected = jax.jit(tx.update)(grads, tx.init(params), params)[0]
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(axis_type,))):
        params, grads = jax.device_put((params, grads), P("x"))
        actual = jax.jit(tx.update)(grads, tx.init(params), params)[0]
    np.testing.assert_allclose(actual["w"], expected["w"], rtol=1e-5)
    assert actual["w"].addressable_shards[0].data.shape == (2, 3, 4)


def test_damage_that_only_one_shard_shows_rolls_all_back():
    run = Run(place=sharded).train(45).set_a_moment("nu", math.inf)
    assert run.train_until_rollback()["cause"] == "state"


def test_the_first_snapshot_may_be_from_before_the_state_was_sharded():
    run = Run()
    start = np.array(run.state.params["head"]["kernel"])
    run.state = sharded(run.state)
    assert run.train(2).set_a_moment("mu", math.nan).train_until_rollback()["to_step"] == 0
    for shard in run.state.params["head"]["kernel"].addressable_shards:
        assert np.array(shard.data).tolist() == start[shard.index].tolist()


@on_two_hosts
@pytest.mark.filterwarnings("ignore:the guard's snapshots")
def test_if_one_host_lacks_memory_none_rolls_back(monkeypatch):
    if jax.process_index():
        monkeypatch.setattr(_snapshot_store, "free_memory", lambda: 1)
    assert rollbacks_of(Run(place=sharded).set_a_moment("mu", math.nan).train(5).guard) == []


@on_two_hosts
def test_hosts_with_losses_of_their_own_decide_alike():
    run = Run(adam_that_runs_too_fast(45), sharded, rule="spike_guard")
    for _ in range(60):
        run.step()
        run.state = run.guard.check(run.state, float(run.loss) * 2 * jax.process_index())
    assert [event["to_step"] for event in rollbacks_of(run.guard)] == [20]
