"""`Guard` on whichever back end Keras has. test_back_ends.py runs this on each."""

import math

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import clipcore
import scripted_run
import too_fast
from clipcore_keras import ClippedOptimizer, Guard
from keras_.guarded import (
    Harm,
    Recorder,
    TooFast,
    fit,
    guarded,
    network,
    rollbacks_of,
    rows,
    trained_part,
)
from sweeps import sampled

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds", "ignore:the optimizer made NaN")
optimizers = keras.optimizers
on_every_back_end = pytest.mark.skipif(False, reason="so that it is not shared out")


@on_every_back_end
def test_a_rollback_restores_exactly_the_state_of_a_healthy_step(caplog, tmp_path):
    announced = []
    model, guard = guarded(
        rule="spike_guard", on_event=announced.append, recover=clipcore.Recovery(folder=tmp_path)
    )
    harms = [TooFast(45), Harm(105, "head_kernel_velocity", math.inf)]
    states = Recorder()
    history = fit(model, 130, [states, guard, *harms])

    first, second = rollbacks_of(guard)
    assert (first["cause"], first["to_step"], second["cause"]) == ("loss", 20, "state")
    for event in (first, second):
        assert states.at[event["step"]] == states.at[event["to_step"]]
        assert f"step {event['step']} rolled back to step {event['to_step']}: " in caplog.text
    assert repr(announced) == repr(guard.events())
    assert (history["guard/steps"], history["guard/rollbacks"]) == ([130], [2])
    assert not [*tmp_path.iterdir()]


@on_every_back_end
def test_a_run_with_several_steps_per_execution_rolls_back():
    if keras.__version__.startswith("3.10.") and keras.backend.backend() == "torch":
        pytest.skip("only on later releases does Keras run several steps at once in PyTorch")
    model, guard = guarded(steps_per_execution=4, recover=clipcore.Recovery(every=40))
    states = Recorder()
    with pytest.warns(UserWarning, match="The guard put them back"):
        fit(model, 170, [guard, states, Harm(100, "head/kernel", math.nan)], spoil={6: math.nan})
    (event,) = rollbacks_of(guard)
    assert (event["cause"], event["to_step"]) == ("nonfinite", 40)
    assert states.at[event["step"]] == states.at[40]
    assert guard.metrics()["steps"] == 170
    origins = {event["step"]: event["origin"] for event in guard.events() if "origin" in event}
    assert [origins[step]["where"] for step in (6, 104)] == [None, "weights"]
    assert "in the weights of network.head" in " ".join(guard.report().split())
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.sweep
@on_every_back_end
def test_a_scripted_run_gets_the_decisions_that_pytorch_takes():
    assert scripted_run.in_keras(lambda event: None).decisions == scripted_run.DECISIONS


def test_a_healthy_run_and_its_logs_are_the_unguarded_ones(caplog):
    model, guard = guarded(
        optimizers.SGD(1e-3), rule="clip_update(adaptive=True)", limit_rate=False
    )
    plain = network()
    plain.compile(optimizers.SGD(1e-3), "mse")
    records = Recorder(), Recorder()
    history = fit(model, 30, [guard, records[0]], epochs=2)
    assert_allclose(history["loss"], fit(plain, 30, [records[1]], epochs=2)["loss"], rtol=1e-5)
    assert_allclose(*(record.losses for record in records), rtol=1e-5)
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)
    assert (guard.events(), caplog.text) == ([], "")


@pytest.mark.sweep
def test_a_corrupt_batch_leaves_no_trace_in_batch_norm_and_hides_no_later_loss():
    model, guard = guarded(rule="spike_guard")
    start = trained_part(model)
    states = Recorder()
    with pytest.warns(UserWarning, match="The guard put them back"):
        fit(model, 70, [guard, states, TooFast(45, 5)], spoil={1: math.nan, 9: 1e6})
    assert states.at[1][: len(start)] == start
    assert states.statistics[9] == states.statistics[8] != states.statistics[7]
    assert [event["cause"] for event in rollbacks_of(guard)] == ["loss"]


def test_a_file_keeps_the_rule_and_the_record_and_the_resumed_run_trusts_it(tmp_path):
    model, guard = guarded(rule="step_guard(0.05)")
    fit(model, 12, [guard, *(Harm(step, "head_kernel_momentum", math.nan) for step in (2, 7))])
    assert guard.metrics()["rate_factor"] == 0.3
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")

    loaded = keras.saving.load_model(tmp_path / "model.keras")
    resumed = Guard(loaded.optimizer)
    assert (repr(resumed), repr(resumed.events())) == (repr(guard), repr(guard.events()))
    fit(loaded, 3, [resumed, Harm(2, "head_kernel_momentum", math.nan)])
    assert rollbacks_of(resumed)[-1]["to_step"] == 12
    assert trained_part(loaded) == trained_part(model)
    with pytest.warns(UserWarning, match="not among fit's callbacks"):
        fit(loaded, 1, [])

    other, _ = guarded()
    other.optimizer.build(other.trainable_variables)
    with pytest.raises(ValueError, match=r"saved guard ran .*0\.05.*pass that rule"):
        other.load_weights(tmp_path / "model.weights.h5")


@on_every_back_end
@pytest.mark.parametrize("rule", sampled([None, "spike_guard"], [None]))
def test_the_lr_factor_multiplies_the_update_before_the_bound(rule):
    for lr in (1e-2, 10.0):
        optimizer = Guard(optimizers.SGD(lr), rule, limit_rate=False).optimizer
        weight = keras.Variable([3.0, 4.0])
        optimizer.build([weight])
        (factor,) = [v for v in optimizer.variables if v.name == "guard_rate_factor"]
        factor.assign(0.3)
        optimizer.apply([keras.ops.array([3.0, 4.0])], [weight])
        share = min(0.3 * lr, 0.1) if rule is None else 0.3 * lr
        assert_allclose(weight.numpy(), np.array([3, 4]) * (1 - share), rtol=1e-6)


def test_a_fault_that_always_returns_ends_in_an_error_with_the_model_restored():
    model, guard = guarded(recover=clipcore.Recovery(max_rollbacks=2))
    start = [weight.tobytes() for weight in model.get_weights()]
    harms = [Harm(step, "head_kernel_momentum", math.nan) for step in range(1, 30)]
    with pytest.raises(FloatingPointError, match=r"each of 2 rollbacks.*back at step 0\."):
        fit(model, 30, [guard, *harms])
    assert [weight.tobytes() for weight in model.get_weights()] == start


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["both", "accumulation", "loss scale"])
def test_a_run_with_accumulation_or_a_loss_scaler_rolls_back(kind):
    calls = 1 if kind == "loss scale" else 2
    inner = optimizers.Adam(0.01, gradient_accumulation_steps=None if calls == 1 else calls)
    guard = Guard(inner, "spike_guard")
    model = network()
    scaled = optimizers.LossScaleOptimizer(guard.optimizer)
    model.compile(guard.optimizer if kind == "accumulation" else scaled, "mse")
    harms = [TooFast(45 * calls, 2 * calls), Harm(65 * calls, "head/kernel", math.nan)]
    fit(model, 85 * calls, [guard, *harms])
    rollbacks = [(event["cause"], event["to_step"]) for event in rollbacks_of(guard)]
    assert rollbacks == [("loss", 20), ("nonfinite", 20)]
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.sweep
def test_frozen_weights_and_the_learning_rate_do_not_roll_back():
    model = network()
    model.get_layer("body").trainable = False
    guard = Guard(optimizers.Adam(0.01))
    model.compile(guard.optimizer, "mse")
    changes = [Harm(2, "body/kernel", 0.25), Harm(2, "learning_rate", 0.125)]
    fit(model, 6, [guard, *changes, Harm(3, "head_kernel_momentum", math.nan)])
    assert [event["to_step"] for event in rollbacks_of(guard)] == [0]
    assert model.get_weights()[0][0, 0] == 0.25
    assert model.optimizer.learning_rate.numpy() == 0.125


@pytest.mark.sweep
def test_a_frozen_layer_that_keeps_changing_rolls_back_too():
    class Follow(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            kernel = self.model.get_layer("body").kernel
            kernel.assign(0.999 * kernel + 0.001 * self.model.get_layer("head").kernel[0, 0])

    model = network()
    model.get_layer("body").trainable = False
    guard = Guard(optimizers.Adam(0.01))
    model.compile(guard.optimizer, "mse")
    fit(model, 60, [guard, Harm(45, "head/kernel", math.nan), Follow()])
    assert len(rollbacks_of(guard)) == 1
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@on_every_back_end
def test_a_skipped_batch_stays_out_of_the_logged_loss_and_recovery_outlasts_a_fit():
    model, guard = guarded()
    states = Recorder()
    fit(model, 45, [guard, states], spoil={10: math.nan})
    assert states.losses[9] == pytest.approx(states.losses[8])
    assert np.isfinite(states.losses).all()

    # The last step of this fit makes the weights NaN, and the fit must not return them.
    fit(model, 3, [guard, Harm(2, "head_kernel_momentum", math.nan)])
    assert [event["to_step"] for event in rollbacks_of(guard)] == [20]
    assert trained_part(model) == states.at[20]


def test_no_rollback_crosses_weights_that_were_set_between_two_fits():
    model, guard = guarded()
    start = model.get_weights()
    fit(model, 60, [guard])
    model.set_weights(start)
    fit(model, 15, [guard, Harm(12, "head_kernel_momentum", math.nan)])
    assert [event["to_step"] in (61, 62) for event in rollbacks_of(guard)] == [True]


@pytest.mark.sweep
def test_a_train_step_that_tracks_no_loss_warns_and_still_recovers():
    class Untracked(keras.Sequential):
        @property
        def metrics(self):
            return [item for item in super().metrics if item.name != "loss"]

    model = Untracked([keras.Input((4,)), keras.layers.Dense(1, name="head")])
    guard = Guard(optimizers.Adam())
    model.compile(guard.optimizer, "mse")
    with pytest.warns(UserWarning, match="sees no loss.*Mean"):
        fit(model, 20, [guard, Harm(3, "head/kernel", math.nan)])
    assert [event["to_step"] for event in rollbacks_of(guard)] == [0]


@pytest.mark.sweep
def test_a_guard_without_recovery_only_clips_and_reports():
    model, guard = guarded(recover=False)
    with pytest.warns(UserWarning, match="evaluation is wrong"):
        fit(model, 25, [guard, Harm(5, "body/kernel", math.nan)])
    assert (guard.metrics()["skipped_steps"], guard.metrics()["rollbacks"]) == (20, 0)


def test_invalid_arguments_and_an_unguarded_optimizer_are_refused(tmp_path):
    (tmp_path / "file").touch()
    clipped = ClippedOptimizer(optimizers.SGD(), [clipcore.no_op()])
    for arguments, error, message in [
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"optimizer": clipped}, ValueError, "takes a stock optimizer"),
        ({"recover": 20}, TypeError, "recover must be"),
        ({"on_event": "print"}, TypeError, "on_event must be"),
        ({"recover": clipcore.Recovery(folder=tmp_path / "file")}, ValueError, "folder must be"),
    ]:
        with pytest.raises(error, match=message):
            Guard(**{"optimizer": optimizers.SGD(), **arguments})
    model = network()
    model.compile(optimizers.SGD(), "mse")
    with pytest.raises(ValueError, match="nothing is guarded"):
        model.fit(*rows(1), verbose=0, callbacks=[Guard(optimizers.SGD())])


@on_every_back_end
def test_a_small_first_step_sets_the_limit_and_a_loaded_model_goes_on_with_it(tmp_path):
    def train(model, guard, steps):
        x, y = np.tile(too_fast.X, (steps, 1)), np.tile(too_fast.Y, (steps, 1))
        model.fit(x, y, len(too_fast.X), shuffle=False, verbose=0, callbacks=[guard])
        return model.get_weights()[0]

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([too_fast.START])
    guard = Guard(optimizers.SGD(too_fast.RATE), "no_op")
    model.compile(guard.optimizer, "mse")
    assert_allclose(train(model, guard, 1), too_fast.AFTER_FIRST_STEP, rtol=1e-5)
    assert guard.metrics()["rate_factor"] == pytest.approx(too_fast.FIRST_FACTOR, rel=1e-4)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_allclose(train(loaded, Guard(loaded.optimizer), 1), train(model, guard, 1), rtol=1e-5)


def test_a_learning_rate_of_zero_and_a_draining_loss_scale_are_named():
    model = network()
    guard = Guard(optimizers.Adam(optimizers.schedules.PiecewiseConstantDecay([9], [0.01, 0.0])))
    guard.max_skipped_steps = None
    model.compile(optimizers.LossScaleOptimizer(guard.optimizer, 64.0), "mse")
    with pytest.warns(UserWarning, match="draining|has been 0|put them back") as caught:
        fit(model, 50, [guard], spoil=dict.fromkeys(range(12, 44, 4), math.nan))
    messages = " ".join(str(item.message) for item in caught)
    for text in (messages, " ".join(guard.report().split())):
        assert "since step 11 the learning rate has been 0" in text
        assert "since step 12 it has fallen from 64 to" in text


@pytest.mark.sweep
def test_updates_that_round_away_in_bfloat16_are_named():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(size, dtype="bfloat16") for size in (64, 1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    guard = Guard(optimizers.SGD(1e-4))
    model.compile(guard.optimizer, "mse")
    with pytest.warns(UserWarning, match="kernel.*most of their updates round away"):
        fit(model, 55, [guard])
