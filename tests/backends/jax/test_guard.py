"""`clipcore_jax.Guard`, in training loops whose steps donate their state."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.dynamic_scale import DynamicScale
from numpy.testing import assert_allclose

import clipcore
import clipcore_jax
from clipcore._guard import _snapshot_store
from guarded_jax import (
    Run,
    adam,
    adam_that_runs_too_fast,
    has_learned,
    new_state,
    rollbacks_of,
    rows,
    train_step,
    trained_part,
)
from interrupts import interrupted_at
from sweeps import sampled

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds", "ignore:the optimizer made NaN")
HARMS = {
    "NaN weight": (lambda run: run.set_a_weight(math.nan), "nonfinite"),
    "high learning rate": (lambda run: run, "loss"),
    "huge weight": (lambda run: run.set_a_weight(1e6), "state"),
    "NaN moment": (lambda run: run.set_a_moment("mu", math.nan), "state"),
    "inf second moment": (lambda run: run.set_a_moment("nu", math.inf), "state"),
}


@pytest.mark.parametrize("harm", sampled(HARMS, ["high learning rate", "inf second moment"]))
def test_a_rollback_restores_exactly_the_state_of_a_healthy_step(harm, caplog, tmp_path):
    announced = []
    if harm == "high learning rate":
        recover = clipcore.Recovery(folder=tmp_path)
        run = Run(
            adam_that_runs_too_fast(65),
            rule="spike_guard",
            on_event=announced.append,
            recover=recover,
        )
    else:
        run = Run(on_event=announced.append)
    states = {run.train(20).steps: trained_part(run.state) for _ in range(3)}
    do_harm, cause = HARMS[harm]
    event = do_harm(run.train(5)).train_until_rollback()
    assert (event["cause"], event["step"]) == (cause, run.steps)
    assert trained_part(run.state) == states[event["to_step"]]
    assert f"step {run.steps} rolled back to step {event['to_step']}: " in caplog.text
    assert repr(announced) == repr(run.guard.events())
    metrics = run.train(60).guard.metrics()
    assert (metrics["steps"], metrics["rollbacks"], metrics["rate_factor"]) == (run.steps, 1, 1)
    assert has_learned(run)
    assert not [*tmp_path.iterdir()]


@pytest.mark.sweep
def test_the_step_count_the_schedule_and_the_keys_never_roll_back():
    run = Run().train(45).set_a_moment("nu", math.inf)
    run.train_until_rollback()
    assert run.state.step == run.state.opt_state.inner_state[1].count == run.steps
    assert run.state.key == Run().train(run.steps).state.key


def test_a_healthy_run_equals_one_that_only_clips_spikes(caplog):
    run = Run(optax.adam(3e-4), limit_rate=False).train(150)
    plain = new_state(clipcore_jax.wrap(optax.adam(3e-4), clipcore.spike_guard()))
    for step in range(1, 151):
        plain, _ = train_step(plain, rows(step))
    for ours, theirs in zip(*map(jax.tree.leaves, (run.state.params, plain.params)), strict=True):
        assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)
    assert (run.guard.events(), caplog.text) == ([], "")


@pytest.mark.sweep
def test_a_lasting_change_in_the_data_is_learned():
    run = Run().train(80).train(250, lambda batch: batch * np.float32([1, 1, 1, 1, -1]))
    assert rollbacks_of(run.guard) == []
    assert run.loss < 0.1


def test_a_corrupt_batch_leaves_no_trace_in_the_batch_stats():
    run = Run()
    for good_steps in (0, 30):
        before = trained_part(run.train(good_steps).state)
        assert trained_part(run.train(1, lambda batch: batch * math.nan).state) == before
    before = jax.tree.map(np.array, run.state.batch_stats)
    with pytest.warns(UserWarning, match="The guard put them back"):
        run.train(1, lambda batch: batch * np.float32([1e6] * 4 + [1]))
    np.testing.assert_equal(jax.tree.map(np.array, run.state.batch_stats), before)
    assert "at step 33. The guard put them back" in " ".join(run.guard.report().split())


@pytest.mark.parametrize("arrangement", ["lists", "taken apart"])
def test_buffers_are_distinguished_from_weights_of_the_same_shape(arrangement):
    guard = clipcore_jax.Guard(optax.sgd(0.1), "no_op", limit_rate=False)
    params = [jnp.ones(2), jnp.ones(3)] if arrangement == "lists" else {"a": {"w": jnp.ones(2)}}
    weights = params if arrangement == "lists" else params["a"]
    _, state, _ = guard.check((weights, guard.optimizer.init(params), [jnp.ones(2)]))
    moved = jax.tree.map(lambda weight: weight * math.inf, weights)
    weights, _, (buffer,) = guard.check((moved, state, [jnp.full(2, math.inf)]), 1.0)
    assert (buffer.tolist(), jax.tree.leaves(weights)[0].tolist()) == ([1, 1], [math.inf] * 2)


def test_events_and_the_report_have_what_is_known_of_the_origin(caplog):
    run = Run().train(4).train(1, lambda batch: batch * math.nan).train(20)
    run.set_a_moment("mu", math.nan).train_until_rollback()
    run.train(20).set_a_weight(math.nan).train_until_rollback()
    origins = {event["step"]: event["origin"] for event in run.guard.events() if "origin" in event}
    unknown = dict.fromkeys(["where", "module", "rank", "micro_batch", "rows"])
    assert origins[5] == unknown  # It began in the input, the forward pass or the loss.
    assert origins[26] == {**unknown, "where": "optimizer"}
    assert origins[48] == {**unknown, "where": "weights", "module": "head"}
    assert "in the weights of head" in " ".join(run.guard.report().split())
    assert caplog.text.count("NaN or inf, which began in the weights of head") == 1


@pytest.mark.sweep
def test_nan_weights_are_blamed_only_if_they_were_the_cause():
    run = Run(rule="spike_guard").train(2).set_a_moment("mu", math.nan).train(3)
    assert run.guard.events()[0]["origin"]["where"] == "optimizer"
    run = Run(rule="spike_guard(nonfinite='keep')", recover=False)
    run.train(2, lambda batch: batch * math.nan)
    assert run.guard.events()[0]["origin"]["where"] is None


def test_nan_gradients_of_a_finite_loss_began_in_the_backward_pass():
    run = Run()
    run.step(lambda batch: batch * math.nan)
    run.state = run.guard.check(run.state, 1.0)
    assert [event["origin"]["where"] for event in run.train(1).guard.events()] == ["backward"]


def test_a_first_check_that_comes_too_late_for_the_batch_stats_warns():
    run = Run()
    run.guard = clipcore_jax.Guard(adam())
    run.state = new_state(run.guard.optimizer).replace(tx=run.state.tx)
    with pytest.warns(UserWarning, match="once before the first step"):
        run.train(1, lambda batch: batch * math.nan)


def test_check_does_not_wait_for_a_healthy_step():
    """The loss comes from a computation that takes far longer than a check."""

    @jax.jit
    def slowly(loss, count):
        matrix = jax.lax.fori_loop(0, count, lambda _, m: jnp.tanh(m @ m), loss * jnp.eye(300))
        return loss + 0 * matrix[0, 0]

    run = Run().train(3)
    for count in (1, 300):
        run.step()
        loss = slowly(run.loss, count)
        run.state = run.guard.check(run.state, loss)
    assert not loss.is_ready()


def test_for_saving_returns_a_healthy_tree_itself():
    run = Run().train(25)
    assert run.guard.for_saving(run.state) is run.state


@pytest.mark.parametrize("trains_on_from_it", [False, True])
def test_for_saving_applies_a_rollback_that_the_last_step_made_due(trains_on_from_it):
    run = Run()
    snapshot = trained_part(run.train(20).state)
    run.train(25).set_a_moment("mu", math.nan).train(1)
    saved = run.guard.for_saving(run.state)
    assert trained_part(saved) == snapshot
    run.state = saved if trains_on_from_it else run.state
    assert [event["to_step"] for event in rollbacks_of(run.train(60).guard)] == [20]
    assert has_learned(run)


def reset_the_weights(state):
    return state.replace(params=new_state(adam()).params)


def prune_a_layer(state):
    body = {"kernel": state.params["body"]["kernel"].at[:, ::2].set(0)}
    return state.replace(params={**state.params, "body": body})


def reset_the_moments(state):
    fresh = adam().init(state.params)
    return state.replace(opt_state=state.opt_state._replace(inner_state=fresh))


@pytest.mark.parametrize("write", [reset_the_weights, prune_a_layer, reset_the_moments])
def test_no_rollback_crosses_a_write_of_the_user(write):
    run = Run().train(70)
    run.state = write(run.state)
    assert rollbacks_of(run.train(12).guard) == []
    assert run.set_a_weight(math.nan).train_until_rollback()["to_step"] in (71, 72)


def test_a_small_write_on_every_step_leaves_recovery_on():
    run = Run()
    for _ in range(70):
        run.state = run.state.replace(params=jax.tree.map(lambda w: 0.999 * w, run.state.params))
        run.train(1)
    assert run.set_a_moment("mu", math.nan).train_until_rollback()["to_step"] == 40


def test_under_multi_steps_a_nan_micro_batch_costs_one_step():
    guard = clipcore_jax.Guard(optax.sgd(0.01))
    optimizer = optax.MultiSteps(guard.optimizer, 2)

    @jax.jit
    def step(weights, state, batch):
        loss, grads = jax.value_and_grad(lambda w: jnp.mean((batch @ w) ** 2))(weights)
        updates, state = optimizer.update(grads, state, weights)
        return (weights + updates, state), loss

    tree = guard.check((jnp.ones(5), optimizer.init(jnp.ones(5))))
    for call in range(1, 61):
        tree = guard.check(*step(*tree, rows(call) * (math.nan if call == 21 else 1)))
    metrics = guard.metrics()
    assert (metrics["steps"], metrics["skipped_steps"], metrics["rollbacks"]) == (30, 1, 0)


def test_a_rollback_restores_the_loss_scale_of_flax():
    run = Run()
    scale = DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(1024))
    for step in range(1, 51):
        if step == 45:
            run.set_a_weight(math.nan)
            scale = scale.replace(scale=jnp.float32(2))
        run.step()
        run.state, scale = run.guard.check((run.state, scale), run.loss)
    assert (len(rollbacks_of(run.guard)), scale.scale) == (1, 1024)


def test_an_orbax_resume_keeps_the_record_and_trusts_its_checkpoint(tmp_path):
    run = Run()
    for _ in range(2):
        run.train(25).set_a_weight(math.nan).train_until_rollback()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", run.guard.for_saving(run.state))
        checkpointer.wait_until_finished()
        resumed = Run()
        resumed.state = checkpointer.restore(tmp_path / "saved", resumed.state)
    resumed.guard = clipcore_jax.Guard(adam())
    resumed.guard.optimizer.init(resumed.state.params)
    resumed.state = resumed.guard.check(resumed.state)
    resumed.steps = saved_step = run.steps
    assert repr(resumed.guard.events()) == repr(run.guard.events())
    assert resumed.guard.metrics()["rate_factor"] == 0.3
    saved = trained_part(resumed.state)
    assert trained_part(resumed.train(5).state) == trained_part(run.train(5).state)
    assert resumed.set_a_weight(math.nan).train_until_rollback()["to_step"] == saved_step
    assert trained_part(resumed.state) == saved


def test_a_checkpoint_that_is_loaded_in_the_same_process_drops_the_snapshots():
    def to_bytes(state):
        return serialization.to_bytes(state.replace(key=None))

    run = Run().train(10)
    early = to_bytes(run.state)
    loaded = serialization.from_bytes(run.train(60).state.replace(key=None), early)
    run.state = loaded.replace(key=run.state.key)
    assert run.train(4).set_a_weight(math.nan).train_until_rollback()["to_step"] == 12


def test_a_saved_rule_is_not_replaced_by_the_default_unasked():
    state = new_state(clipcore_jax.Guard(adam(), "step_guard(0.001, adaptive=True)").optimizer)
    with pytest.raises(clipcore.StateError, match=r"saved guard ran .*0\.001.*pass that rule"):
        Run().guard.check(state)


def test_a_rule_with_a_schedule_goes_on_through_a_rollback():
    run = Run(rule=clipcore.clip_norm(optax.linear_schedule(100, 0, 100)))
    assert run.train(3).set_a_weight(math.nan).train_until_rollback()["to_step"] == 0
    assert run.train(1).guard.metrics()["limit"] == pytest.approx(100 - (run.steps - 1))


def test_a_fault_that_always_returns_ends_in_an_error_with_the_run_restored():
    run = Run(recover=clipcore.Recovery(max_rollbacks=2))
    start = trained_part(run.state)

    def keep_harming():
        for _ in range(40):
            run.set_a_moment("mu", math.nan).train(1)

    with pytest.raises(FloatingPointError, match=r"each of 2 rollbacks.*back at step 0\."):
        keep_harming()
    assert trained_part(run.guard.for_saving(run.state)) == start


def test_an_interrupt_leaves_the_run_as_it_was_or_wholly_restored():
    def just_before_the_rollback():
        run = Run()
        start = trained_part(run.state)
        run.train(2).set_a_moment("mu", math.nan).train(1).step()
        return run, start

    for _ in range(2):  # A process's first rollback compiles, and so has far more points to stop.
        run, _ = just_before_the_rollback()
        point_count = interrupted_at(-1, lambda run=run: run.guard.check(run.state, run.loss))
    outcomes = set()
    for point in range(0, point_count, point_count // sampled(300, 12)):
        run, start = just_before_the_rollback()
        damaged = trained_part(run.state)
        interrupted_at(point, lambda run=run: run.guard.check(run.state, run.loss))
        saved = trained_part(run.guard.for_saving(run.state))
        assert saved == (start if rollbacks_of(run.guard) else damaged), point
        outcomes.add(saved == start)
        assert len(rollbacks_of(run.train(5).guard)) == 1, point
        assert np.isfinite(run.state.opt_state.inner_state[0].mu["head"]["kernel"]).all()
    assert outcomes == {False, True}


def test_with_memory_for_only_the_weights_a_rollback_clears_nan_from_the_moments(monkeypatch):
    monkeypatch.setattr(_snapshot_store, "free_memory", lambda: 2000)
    with pytest.warns(UserWarning, match="now hold the weights without"):
        run = Run().train(5)
    good = np.array(run.train(15).state.params["head"]["kernel"])
    assert run.train(25).set_a_moment("mu", math.nan).train_until_rollback()["to_step"] == 20
    assert run.state.params["head"]["kernel"].tolist() == good.tolist()
    monkeypatch.undo()
    assert has_learned(run.train(80))


def test_without_memory_for_a_snapshot_a_nan_weight_ends_the_run(monkeypatch):
    monkeypatch.setattr(_snapshot_store, "free_memory", lambda: 100)
    with pytest.warns(UserWarning, match=r"do not fit in host memory.*folder.*is off"):
        run = Run().train(5)
    with pytest.raises(FloatingPointError, match="resume from a checkpoint"):
        run.set_a_weight(math.nan).train(25)


def test_a_guard_without_recovery_only_clips_and_reports():
    announced = []
    run = Run(recover=False, on_event=announced.append).train(25).set_a_weight(math.nan).train(15)
    run.step()  # The last tree that the guard saw is now donated.
    assert (run.guard.metrics()["skipped_steps"], run.guard.metrics()["rollbacks"]) == (15, 0)
    assert [event["step"] for event in announced] == list(range(26, 41))
    assert "head.kernel" in [tensor["name"] for tensor in announced[0]["tensors"]]


def test_a_guard_without_a_loss_warns_and_still_recovers_from_nan():
    run = Run()
    with pytest.warns(UserWarning, match="sees no loss.*check"):  # noqa: PT031
        for step in range(20):
            (run.set_a_weight(math.nan) if step == 3 else run).step()
            run.state = run.guard.check(run.state)
    assert [event["to_step"] for event in rollbacks_of(run.guard)] == [0]


@pytest.mark.parametrize("as_state", sampled([True, False], [True]))
def test_an_nnx_model_rolls_back(as_state):
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)]
    model = nnx.Sequential(*layers, nnx.Linear(8, 1, rngs=rngs))
    guard = clipcore_jax.Guard(adam())
    optimizer = nnx.Optimizer(model, guard.optimizer, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(
            lambda m: ((m(batch[:, :-1]) - batch[:, -1:]) ** 2).mean()
        )(model)
        optimizer.update(model, grads)
        return loss

    for number in range(1, 61):
        if number == 45:
            model.layers[0].kernel[...] *= math.nan
        loss = step(model, optimizer, rows(number))
        if as_state:
            nnx.update((model, optimizer), guard.check(nnx.state((model, optimizer)), loss))
        else:
            model, optimizer = guard.check((model, optimizer), loss)
    assert [event["to_step"] for event in rollbacks_of(guard)] == [20]
    assert np.isfinite([loss, *model.layers[1].var[...]]).all()
    assert optimizer.step[...] == model.layers[2].rngs.count[...] == guard.metrics()["steps"] == 60


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["scan", "accumulation"])
def test_a_check_may_follow_several_steps_or_a_part_of_one(kind):
    """The tree also has a count of its own, and a loss scale, which must not roll back."""
    guard = clipcore_jax.Guard(optax.sgd(0.01))
    optimizer = guard.optimizer if kind == "scan" else optax.MultiSteps(guard.optimizer, 2)

    def step(tree, batch):
        weights, state, scale = tree
        loss, grads = jax.value_and_grad(lambda w: jnp.mean((batch @ w) ** 2))(weights)
        updates, state = optimizer.update(grads, state, weights)
        return (weights + updates, state, scale + 1), loss

    count = 4 if kind == "scan" else 1
    steps = jax.jit(lambda tree, batches: jax.lax.scan(step, tree, batches))
    tree = guard.check((jnp.ones(5), optimizer.init(jnp.ones(5)), jnp.float32(0)))
    numbers = itertools.count()
    for call in range(1, 61):
        batches = np.stack([rows(next(numbers)) for _ in range(count)])
        if call == 45:
            tree = (tree[0] * math.nan, *tree[1:])
        tree = guard.check(*steps(tree, batches))
    (event,) = rollbacks_of(guard)
    assert event["to_step"] == (80 if kind == "scan" else 10)
    assert np.isfinite(tree[0]).all()
    assert tree[2] == 60 * count


def test_invalid_arguments_and_trees_are_refused(tmp_path):
    (tmp_path / "file").touch()
    for arguments, error, message in [
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"recover": 20}, TypeError, "recover must be"),
        ({"on_event": "print"}, TypeError, "on_event must be"),
        ({"recover": clipcore.Recovery(folder=tmp_path / "file")}, ValueError, "folder must be"),
        ({"rule": clipcore.step_guard(nonfinite="raise")}, ValueError, "nonfinite='raise'"),
    ]:
        with pytest.raises(error, match=message):
            clipcore_jax.Guard(**{"optimizer": adam(), **arguments})
    run = Run()
    state = run.state
    for tree, message in [
        (state.params, "holds 0 states"),
        (state.opt_state, "lacks the weight 'BatchNorm_0.bias'"),
        (jax.tree.map(lambda a: a[None], (state.params, state.opt_state)), "pmap or vmap"),
    ]:
        with pytest.raises(ValueError, match=message):
            run.guard.check(tree, 1.0)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(run.guard.check)(state, 1.0)


def test_a_loop_that_drops_what_check_returns_gets_an_error_at_once():
    run = Run()
    run.state = new_state(run.guard.optimizer).replace(tx=run.state.tx)
    run.guard = clipcore_jax.Guard(adam())
    run.guard.optimizer.init(run.state.params)
    for _ in range(2):
        run.step()
        run.guard.check(run.state, run.loss)
    with pytest.raises(ValueError, match=r"write tree = guard\.check"):
        run.train(1)
