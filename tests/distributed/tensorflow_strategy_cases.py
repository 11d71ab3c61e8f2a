"""Two replicas: logical CPUs of one process, or, with TF_CONFIG, one on each of two workers."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from numpy.testing import assert_allclose

import clipcore
import clipcore_keras
import clipcore_tensorflow
from clipcore_keras import ClippedOptimizer
from keras_ import by_hand, guarded, models
from keras_.by_hand import BATCH, MOMENTUM, RATE, RULES, STEPS, X, Y, assert_same, poisoned
from sweeps import sampled

HAS_WORKERS = "TF_CONFIG" in os.environ
if HAS_WORKERS:
    STRATEGY = tf.distribute.MultiWorkerMirroredStrategy()
else:
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
# A rule does not know how its gradients were summed, so a few suffice on two workers.
FEW = ["autoclip", "agc", "combined", "step_guard"]
NAMES = FEW if HAS_WORKERS else sampled(list(RULES), ["agc", "step_guard"])


in_one_process = pytest.mark.skipif(HAS_WORKERS, reason="only on logical devices")


def on_each_replica(first, second):
    return STRATEGY.experimental_distribute_values_from_function(
        lambda context: tf.constant([first, second][context.replica_id_in_sync_group])
    )


def assert_replicas_agree(variables):
    @tf.function
    def gathered():
        def gather():
            values = [tf.reshape(tf.cast(v, tf.float64), [-1]) for v in variables]
            return tf.distribute.get_replica_context().all_gather(tf.concat(values, 0)[None], 0)

        return STRATEGY.experimental_local_results(STRATEGY.run(gather))[0]

    first, second = gathered().numpy()
    assert first.tolist() == second.tolist()


def loop(model, apply, y=Y, start=0, stop=STEPS):
    """Train in a custom loop, in which each replica gets half of each batch."""

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2) / 2
        weights = model.trainable_variables
        apply(list(zip(tape.gradient(loss, weights), weights, strict=True)))

    run = tf.function(lambda *batch: STRATEGY.run(step, batch))
    for row in range(start * BATCH, stop * BATCH, BATCH):
        run(*(on_each_replica(*np.split(a[row : row + BATCH], 2)) for a in (X, y)))
    return model


# clipcore_tensorflow


def legacy_model():
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [layers.Dense(4, "tanh", name="body", input_shape=(2,)), layers.Dense(2, name="head")]
    )
    model.set_weights(by_hand.START)
    return model


def legacy_sgd(*clippers):
    return tf_keras.optimizers.legacy.SGD(RATE, MOMENTUM, gradient_transformers=list(clippers))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in by_hand.NEED_THE_OPTIMIZER])
def test_each_rule_in_a_legacy_optimizer_equals_a_hand_written_loop(name):
    clip = clipcore_tensorflow.GradientTransformer(RULES[name])
    with STRATEGY.scope():
        model, optimizer = legacy_model(), legacy_sgd(clip)
    loop(model, optimizer.apply_gradients)
    assert_same(model.get_weights(), by_hand.train(by_hand.reference(name))[0])
    assert clip.metrics()["steps"] == STEPS


def test_legacy_fit_equals_a_hand_written_loop():
    clip = clipcore_tensorflow.autoclip(50)
    with STRATEGY.scope():
        model = legacy_model()
        model.compile(legacy_sgd(clip), "mse")
    model.fit(tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH), verbose=0)
    expected, norms = by_hand.train(by_hand.median_clip())
    assert_same(model.get_weights(), expected)
    assert_allclose(clip.state_dict()["history"]["norms"], [norms], rtol=1e-4)
    assert_replicas_agree([*model.variables, *clip.variables])


def test_a_direct_call_is_refused_until_the_gradients_are_summed():
    clip = clipcore_tensorflow.autoclip(50)
    with STRATEGY.scope():
        model, optimizer = legacy_model(), tf_keras.optimizers.SGD(RATE, MOMENTUM)
    with pytest.raises(ValueError, match="clipping must come after their sum"):
        loop(model, lambda pairs: optimizer.apply_gradients(clip(pairs)))
    assert clip.metrics()["steps"] == 0

    def apply(pairs):
        grads, weights = zip(*pairs, strict=True)
        grads = tf.distribute.get_replica_context().all_reduce("sum", grads)
        clipped = clip(zip(grads, weights, strict=True), aggregated=True)
        optimizer.apply_gradients(clipped, experimental_aggregate_gradients=False)

    assert_same(loop(model, apply).get_weights(), by_hand.train(by_hand.median_clip())[0])
    assert clip.metrics()["steps"] == STEPS


def test_a_nan_on_one_replica_is_a_nonfinite_step_on_both():
    clip = clipcore_tensorflow.autoclip(50, nonfinite="zero")
    with STRATEGY.scope():
        model, optimizer = legacy_model(), legacy_sgd(clip)
    loop(model, optimizer.apply_gradients, poisoned(0))
    assert_same(model.get_weights(), by_hand.train(by_hand.median_clip(), poisoned(0))[0])
    assert clip.metrics()["nonfinite_steps"] == 1
    assert_replicas_agree([*model.variables, *clip.variables])


def test_a_history_moves_between_one_replica_and_two(tmp_path):
    clip, weight = clipcore_tensorflow.autoclip(0), tf.Variable([0.0])
    clip([(tf.constant([0.5]), weight)])
    path = tf.train.Checkpoint(clipper=clip).write(str(tmp_path / "checkpoint"))
    restored = clipcore_tensorflow.autoclip(0)
    tf.train.Checkpoint(clipper=restored).read(path).assert_consumed()

    def push(clipper):
        with STRATEGY.scope():
            mirrored = tf.Variable([0.0])
            optimizer = tf_keras.optimizers.legacy.SGD(1.0, gradient_transformers=[clipper])

        def apply(grad):
            optimizer.apply_gradients([(grad, mirrored)])

        tf.function(lambda g: STRATEGY.run(apply, (g,)))(on_each_replica([10.0], [-9.0]))
        return mirrored.numpy().item(), clipper.state_dict()["history"]["norms"]

    assert push(restored) == push(clip) == (-0.5, [[0.5, 1]])
    alone = clipcore_tensorflow.autoclip(100, include_current=False)
    alone.load_state_dict(restored.state_dict())
    assert alone([(tf.constant([8.0]), weight)])[0][0] == 1


# clipcore_keras


def keras_model(inner, *rules):
    with STRATEGY.scope():
        return models.compiled(ClippedOptimizer(inner(), list(rules)))


def train(model, **options):
    if HAS_WORKERS:  # Keras 3's own fit does not run on several workers.
        return loop(model, model.optimizer.apply_gradients, **options)
    return models.fit(model, **options)


@pytest.mark.parametrize("name", NAMES)
def test_each_rule_in_keras_3_with_a_nan_on_one_replica(name):
    model = keras_model(models.sgd, RULES[name])
    loop(model, model.optimizer.apply_gradients, poisoned(2))
    assert_same(model.get_weights(), by_hand.train(by_hand.reference(name), poisoned(2))[0])
    metrics = model.optimizer.gradient_transformers[0].metrics()
    assert (metrics["steps"], metrics["nonfinite_steps"]) == (STEPS, 1)
    assert_replicas_agree([v.value for v in (*model.variables, *model.optimizer.variables)])


def accumulating():
    return models.sgd(gradient_accumulation_steps=2)


def test_a_keras_file_moves_between_one_replica_and_two(tmp_path):
    alone = models.compiled(ClippedOptimizer(accumulating(), [clipcore.autoclip(50)]))
    models.fit(alone, stop=3).save(tmp_path / "one.keras")
    with STRATEGY.scope():
        model = keras.saving.load_model(tmp_path / "one.keras")
    train(model, start=3, stop=9, y=poisoned(4)).save(tmp_path / "two.keras")
    assert_replicas_agree([v.value for v in model.optimizer.variables])
    alone = models.fit(keras.saving.load_model(tmp_path / "two.keras"), start=9)
    expected = by_hand.train(by_hand.median_clip(), poisoned(4), batch=2 * BATCH)[0]
    assert_same(alone.get_weights(), expected)


@in_one_process
def test_replicas_keep_what_the_stock_optimizer_assigns_for_itself():
    def nadam():
        return keras.optimizers.Nadam(0.05, weight_decay=0.1, use_ema=True, ema_momentum=0.5)

    model = train(keras_model(nadam, clipcore.no_op()))
    assert_same(model.get_weights(), models.fit(models.compiled(nadam())).get_weights())
    assert_replicas_agree([v.value for v in (*model.variables, *model.optimizer.variables)])


@in_one_process
def test_replicas_clip_inside_a_loss_scale_optimizer():
    with STRATEGY.scope():
        wrapped = ClippedOptimizer(models.sgd(), [clipcore.autoclip(50)])
        model = models.compiled(keras.optimizers.LossScaleOptimizer(wrapped, 64.0))
    train(model, y=poisoned(2))
    assert_same(model.get_weights(), by_hand.train(by_hand.median_clip(), poisoned(2))[0])


def test_sparse_rows_are_summed_over_replicas_and_sent_once():
    def run(wrap):
        with STRATEGY.scope():
            table, bias = keras.Variable(np.zeros((3, 1), "f")), keras.Variable([0.0])
            optimizer = wrap(keras.optimizers.SGD(1.0))

        def apply(for_row, for_bias):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(for_row * tf.gather(table.value, [1]) + for_bias * bias)
            grads = tape.gradient(loss, [table.value, bias.value])
            assert isinstance(grads[0], tf.IndexedSlices)
            optimizer.apply(grads, [table, bias])

        step = tf.function(lambda *grads: STRATEGY.run(apply, grads))
        grads = on_each_replica([[1.0]], [[2.0]]), on_each_replica([10.0], [-6.0])
        step(*grads)
        graph = step.get_concrete_function(*grads).graph.as_graph_def()
        nodes = [*graph.node, *(node for part in graph.library.function for node in part.node_def)]
        collectives = sum(node.op.startswith("Collective") for node in nodes)
        return [*table.numpy().ravel(), *bias.numpy()], collectives

    weights, collectives = run(lambda sgd: ClippedOptimizer(sgd, [clipcore.clip_norm(2.5)]))
    assert weights == [0, -1.5, 0, -2]
    if HAS_WORKERS:
        assert collectives == run(lambda sgd: sgd)[1] > 0


@in_one_process
def test_an_eager_nonfinite_step_is_reported_once():
    clip = clipcore_keras.no_op()
    with STRATEGY.scope():
        weight, optimizer = keras.Variable([0.0]), ClippedOptimizer(models.sgd(), [clip])
    grads = on_each_replica([1.0], [np.nan])

    def run(steps):
        for _ in range(steps):
            STRATEGY.run(lambda grad: optimizer.apply([grad], [weight]), (grads,))

    with pytest.warns(UserWarning, match="the step was skipped"):
        run(99)
    with pytest.raises(FloatingPointError, match="100 steps in a row"):
        run(1)


@in_one_process
def test_central_storage_is_refused():
    with tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:0").scope():
        optimizer = ClippedOptimizer(models.sgd(), [clipcore.autoclip()])
        with pytest.raises(ValueError, match="use MirroredStrategy"):
            optimizer.build([keras.Variable([0.0])])


@in_one_process
@pytest.mark.sweep
def test_a_guard_rolls_every_replica_back():
    with STRATEGY.scope():
        model, guard = guarded.guarded()
    states = guarded.Recorder()
    guarded.fit(model, 60, [guard, states, guarded.Harm(45, "head/kernel", 1e6)])
    (event,) = guarded.rollbacks_of(guard)
    assert states.at[event["step"]] == states.at[20]
    assert_replicas_agree([variable.value for variable in model.trainable_variables])
