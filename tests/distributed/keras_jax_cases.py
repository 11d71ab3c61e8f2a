"""Keras's DataParallel and ModelParallel on four logical CPUs in JAX."""

import math

import jax
import keras
import pytest
from keras import distribution

import clipcore
from clipcore_keras import ClippedOptimizer
from keras_ import by_hand, guarded
from keras_.by_hand import BATCH, RULES, STEPS, assert_same, poisoned
from keras_.models import compiled, fit, sgd
from sweeps import sampled


def data_parallel():
    return distribution.DataParallel()


def model_parallel():
    mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts[".*body/kernel"], layouts[".*body/bias"] = (None, "model"), ("model",)
    layouts[".*head/kernel"] = ("model", None)
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


@pytest.mark.parametrize(
    ("layout", "name"),
    [(data_parallel, "autoclip")]
    + [(model_parallel, name) for name in sampled(RULES, ["agc", "step_guard"])],
)
def test_each_rule_survives_a_nan_on_one_device(layout, name):
    with layout().scope():
        model = fit(compiled(ClippedOptimizer(sgd(), [RULES[name]])), y=poisoned(2))
    sharding = model.weights[0].value.sharding
    assert len(sharding.device_set) == 4
    assert sharding.is_fully_replicated == (layout is data_parallel)
    assert_same(model.get_weights(), by_hand.train(by_hand.reference(name), poisoned(2))[0])
    metrics = model.optimizer.gradient_transformers[0].metrics()
    assert (metrics["steps"], metrics["nonfinite_steps"]) == (STEPS, 1)


def test_a_keras_file_moves_between_layouts(tmp_path):
    path = tmp_path / "model.keras"
    optimizer = ClippedOptimizer(sgd(gradient_accumulation_steps=2), [clipcore.autoclip(50)])
    fit(compiled(optimizer), stop=3).save(path)
    with model_parallel().scope():
        fit(keras.saving.load_model(path), start=3, stop=9).save(path)
    with data_parallel().scope():
        model = fit(keras.saving.load_model(path), start=9)
    assert_same(model.get_weights(), by_hand.train(by_hand.median_clip(), batch=2 * BATCH)[0])


def test_sharded_gradients_are_not_gathered():
    with model_parallel().scope():
        model = compiled(ClippedOptimizer(sgd(), [clipcore.autoclip()]))
        model.optimizer.build(model.trainable_variables)
        state, weights = (
            [v.value for v in vs] for vs in (model.optimizer.variables, model.weights)
        )
        program = jax.jit(model.optimizer.stateless_apply).lower(state, weights, weights).compile()
    assert "all-reduce" in program.as_text()
    assert "all-gather" not in program.as_text()


@pytest.mark.filterwarnings("ignore:a gradient holds")
@pytest.mark.sweep
def test_a_guard_rolls_sharded_variables_back():
    with model_parallel().scope():
        model, guard = guarded.guarded(steps_per_execution=2)
        start = guarded.trained_part(model)
        states = guarded.Recorder()
        guarded.fit(model, 8, [guard, states, guarded.Harm(4, "head_kernel_velocity", math.nan)])
    (event,) = guarded.rollbacks_of(guard)
    assert (event["step"], event["to_step"]) == (6, 0)
    assert states.at[6][: len(start)] == start
    assert not model.weights[0].value.sharding.is_fully_replicated
