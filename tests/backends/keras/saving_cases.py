"""Saving and loading a `ClippedOptimizer`. test_back_ends.py runs this on each back end."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import clipcore
import clipcore_keras
from clipcore_keras import ClippedOptimizer
from compatibility import runs, scenarios
from compatibility.check import check_resumes
from keras_.by_hand import RULES, assert_same
from keras_.models import TimesTheLast, compiled, decay, fit, halfway, only_on, push, sgd, values

optimizers = keras.optimizers
FORMAT_1 = Path(__file__).parents[2] / "data/format_1"


def make_elaborate_model():
    rules = [
        clipcore.clip_norm(TimesTheLast(2.0), scope="tensor", exclude="head.bias"),
        clipcore.zclip(warmup_steps=2, response=halfway, max_norm=np.inf),
        clipcore.chain(clipcore.autoclip(70, window=4), RULES["combined"]),
    ]
    inner = optimizers.Adam(decay(), gradient_accumulation_steps=2, loss_scale_factor=8.0)
    return compiled(ClippedOptimizer(inner, rules))


def describe_state(model):
    states = [clip.state_dict() for clip in model.optimizer.gradient_transformers]
    return [repr(model.optimizer), states, [weight.tolist() for weight in model.get_weights()]]


RESUME = """
import json, os, sys
from launch import hide
hide(os.environ["NOT_INSTALLED"].split())
import keras, clipcore_keras
from keras_.models import fit
model = fit(keras.saving.load_model(sys.argv[1]), start=7)
states = [clip.state_dict() for clip in model.optimizer.gradient_transformers]
print(json.dumps([states, [weight.tolist() for weight in model.get_weights()]]))
"""


@pytest.mark.sweep
def test_a_run_resumes_exactly_from_the_middle_of_an_accumulation(tmp_path):
    model = fit(make_elaborate_model(), stop=7)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    straight = describe_state(fit(model, start=7))
    assert all(state["metrics"]["steps"] == 6 for state in straight[1])

    command = [sys.executable, "-c", RESUME, tmp_path / "model.keras"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == straight[1:]

    resumed = make_elaborate_model()
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights(tmp_path / "model.weights.h5")
    assert describe_state(fit(resumed, start=7)) == straight
    assert describe_state(pickle.loads(pickle.dumps(resumed))) == straight


@only_on("tensorflow")
def test_a_tensorflow_checkpoint_carries_the_history(tmp_path):
    import tensorflow as tf

    first, second = (ClippedOptimizer(optimizers.SGD(1.0), [clipcore.autoclip(0)]) for _ in "12")
    push(first, trained := keras.Variable([0.0]), 2)
    second.build([weight := keras.Variable([0.0])])
    path = tf.train.Checkpoint(optimizer=first, weight=trained).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(optimizer=second, weight=weight).read(path).assert_consumed()
    assert (push(second, weight, 8), int(second.iterations.numpy())) == (-2 - 2, 2)


def test_format_1_in_a_keras_file_still_loads():
    """The file has one weight, and SGD with a learning rate of 1 and two micro-batches.

    It was saved after two steps with mean gradients of 1 and 3, and then a micro-batch of 20.
    """
    model = keras.saving.load_model(FORMAT_1 / "model.keras")
    first, *others = model.optimizer.gradient_transformers
    assert repr(first) == repr(clipcore_keras.autoclip(50, window=4, max_norm=np.inf))
    assert [clip.metrics()["steps"] for clip in others] == [2, 2, 2]
    assert push(model.optimizer, model.weights[0], 34) == -(1 + 2 + 3)
    assert first.metrics()["norm"] == 27


@pytest.mark.filterwarnings("ignore:a gradient holds")
@pytest.mark.parametrize(
    ("kind", "version"),
    [(k, v) for v in runs.FORMATS for k in scenarios.of_format(v) if k in scenarios.KERAS],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_releases_files_resume_on_this_back_end(kind, version):
    check_resumes(kind, version)


def frozen_after_training(rule, **options):
    model = fit(compiled(ClippedOptimizer(sgd(**options), [rule])), stop=4)
    model.get_layer("body").trainable = False
    return model


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2}], ids=str)
@pytest.mark.sweep
def test_a_model_saved_with_a_frozen_layer_loads_with_the_other_layers_history(tmp_path, options):
    model = frozen_after_training(clipcore.autoclip(scope="tensor", exclude="body.bias"), **options)
    model.optimizer.gradient_transformers[0].max_skipped_steps = 7
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="'body.bias' matches no tensor"):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    before, after = (m.optimizer.gradient_transformers[0] for m in (model, loaded))
    assert after.state_dict()["history"]["norms"] == before.state_dict()["history"]["norms"][2:]
    assert after.max_skipped_steps == 7
    assert fit(loaded, start=4).optimizer.gradient_transformers[0].metrics()["steps"] > 4


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_model_saved_with_every_layer_frozen_loads(tmp_path):
    model = frozen_after_training(clipcore.partition({"head": clipcore.adagc()}))
    model.trainable = False
    model.save(tmp_path / "model.keras")
    assert_same(
        keras.saving.load_model(tmp_path / "model.keras").get_weights(), model.get_weights(), 0
    )


def test_a_copy_of_a_clipper_follows_the_layers_into_a_new_optimizer():
    model = frozen_after_training(clipcore.autoclip(scope="tensor"))
    for trainable, counts in [(False, [6, 6]), (True, [2, 2, 8, 8])]:
        model.get_layer("body").trainable = trainable
        clip = copy.copy(model.optimizer.gradient_transformers[0])
        model.compile(ClippedOptimizer(sgd(), [clip]), "mse")
        fit(model, stop=2)
        assert clip.state_dict()["history"]["seen"] == counts


def test_every_rule_survives_its_config():
    rules = [*RULES.values(), clipcore.no_op(nonfinite="zero")]
    rules.append(clipcore.ema_clip(response=clipcore.mean_clipping))
    config = keras.saving.serialize_keras_object(ClippedOptimizer(sgd(), rules))
    loaded = keras.saving.deserialize_keras_object(json.loads(json.dumps(config, allow_nan=False)))
    assert [clip.rule for clip in loaded.gradient_transformers] == rules


def test_code_is_never_saved_and_unknown_names_are_never_imported():
    def config(response):
        return ClippedOptimizer(sgd(), [clipcore.zclip(response=response)]).get_config()

    def unregistered(score, threshold):
        return threshold

    with pytest.raises(TypeError, match="cannot be saved"):
        config(lambda score, threshold: threshold)
    with pytest.raises(ValueError, match="needs 'unregistered'"):
        ClippedOptimizer.from_config(config(unregistered))
    loaded = ClippedOptimizer.from_config(config(unregistered), {"unregistered": unregistered})
    assert loaded.gradient_transformers[0].rule == clipcore.zclip(response=unregistered)


def test_weights_of_another_rule_are_refused(tmp_path):
    compiled(ClippedOptimizer(sgd(), [clipcore.autoclip()])).save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="criterion 'Percentile'"):
        compiled(ClippedOptimizer(sgd(), [clipcore.zclip()])).load_weights(tmp_path / "model.keras")


def test_a_clippers_state_can_be_loaded_copied_and_reset():
    source = clipcore.Clipper(clipcore.autoclip(0))
    source([np.array([2.0])])
    clip = clipcore_keras.autoclip(0)
    clip.load_state_dict(source.state_dict())
    optimizer, weight = ClippedOptimizer(optimizers.SGD(1.0), [clip]), keras.Variable([0.0])
    assert push(optimizer, weight, 8) == -2
    saved, variables = clip.state_dict(), values(optimizer.variables)
    assert saved["history"]["norms"] == [[2, 8]]
    assert pickle.loads(pickle.dumps(clip)).state_dict() == saved
    assert push(ClippedOptimizer(optimizers.SGD(1.0), [copy.copy(clip)]), weight, 8) == -4

    clip.reset()
    assert push(optimizer, weight, 8) == -12
    optimizer.set_weights(variables)
    assert (clip.state_dict(), int(optimizer.iterations.numpy())) == (saved, 1)
    clip.load_state_dict(source.state_dict())
    assert clip.metrics() == source.metrics()
