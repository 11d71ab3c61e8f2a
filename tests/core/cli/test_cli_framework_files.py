"""`clipcore report` on the files of Orbax and Keras, and optax states restored without a target."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import clipcore
import clipcore_jax
from clipcore._cli._main import main
from clipcore._cli._monitors import read_monitors
from clipcore._guard._learning_rate import LearningRateCut
from clipcore._guard._log import GuardLog, SavedGuard
from clipcore._logs._checkpoints import read_checkpoint
from clipcore._logs._files import InputFile
from clipcore_jax._guarded import GuardNotes

DATA = Path(__file__).parents[2] / "data"
RULE = clipcore.monitor(clipcore.clip_norm(50.0), keep=4, window=8)
SIZES = (1.0, 1.0, 90.0, 1.0)


class Layer(NamedTuple):
    """A node whose fields have the same shape, and are not in alphabetical order."""

    z: Any
    a: Any


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # The command sets it, and this puts it back.


@pytest.fixture
def monitors(capsys):
    def run(path):
        assert main(["report", str(path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["monitors"]

    return run


@pytest.fixture
def error(capsys):
    def run(path):
        assert main(["report", str(path)]) == 2
        err = capsys.readouterr().err
        assert err.count("\n") == 1
        return err

    return run


def spikes(monitor):
    return [
        (event["step"], event["action"], [(t["name"], t["norm"]) for t in event["tensors"]])
        for event in monitor["events"]
    ]


def params(size=1.0):
    return {"blocks": {2: Layer(jnp.full(1, size), jnp.ones(1)), 10: jnp.ones(1)}}


@pytest.fixture(scope="module")
def states():
    """Return the initial state and each step's. The third step has a spike in blocks.2.z."""
    tx = clipcore_jax.wrap(optax.sgd(0.1, momentum=0.9), RULE)
    update = jax.jit(tx.update)
    results = [tx.init(params())]
    for size in SIZES:
        results.append(update(params(size), results[-1])[1])
    return results


@pytest.fixture(scope="module")
def run(tmp_path_factory, states):
    folder = tmp_path_factory.mktemp("run")
    with ocp.CheckpointManager(folder) as manager:
        for step, state in [(9, states[2]), (10, states[4])]:
            manager.save(step, args=ocp.args.StandardSave({"params": params(), "opt": state}))
    os.utime(folder / "10", (0, 0))
    shutil.copytree(folder / "9", folder / "11.orbax-checkpoint-tmp")
    return folder


def save(tree, name="saved", **settings):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**settings)) as checkpointer:
        checkpointer.save(Path(name).resolve(), tree)
    return Path(name).resolve()


def restore(path):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path)


@pytest.mark.parametrize("inside", ["", "10", "10/default"])
def test_orbax_gives_the_last_step_and_names_the_tensor(run, inside, monitors):
    (monitor,) = monitors(run / inside)
    assert (monitor["steps"], monitor["bounded_steps"]) == (4, None)
    assert spikes(monitor) == [(3, "clipped", [("blocks.2.z", 90)])]


def test_replay_takes_the_norms_from_orbax(run, capsys):
    assert main(["replay", str(run), "--rule", "30", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rules"][0]["clipped_at"]["step"] == [3]


def test_orbax_loads_no_weights(states, monitors):
    folder = save({"params": params(), "opt": states[4]}, use_ocdbt=False)
    values = [f for f in folder.glob("*blocks*/*") if not f.name.startswith(".")]
    assert len(values) == 6
    for file in values:
        file.write_bytes(b"damaged")
    assert spikes(*monitors(folder)) == [(3, "clipped", [("blocks.2.z", 90)])]


@pytest.mark.parametrize("others", [{}, {"p": params(), "q": dict.fromkeys("abc", np.ones(1))}])
def test_tensors_are_numbered_unless_one_tree_has_their_shapes(states, others, monitors):
    folder = save({"clip": states[4].clip_state, **others})
    assert spikes(*monitors(folder)) == [(3, "clipped", [("0", 90)])]


def test_orbax_items_are_all_searched_and_json_too(states, monitors):
    items = ocp.args.Composite(
        extra=ocp.args.JsonSave({"clip": clipcore_jax.state_dict(RULE, states[3])}),
        opt=ocp.args.StandardSave(states[4].clip_state),
        params=ocp.args.StandardSave(params()),
    )
    with ocp.CheckpointManager(Path("run").resolve()) as manager:
        manager.save(1, args=items)
    results = monitors("run")
    assert [(monitor["place"], monitor["steps"]) for monitor in results] == [
        ("extra/clip", 3),
        ("opt", 4),
    ]
    assert spikes(results[1]) == [(3, "clipped", [("blocks.2.z", 90)])]


def test_an_nnx_checkpoint_is_read(monitors):
    from flax import nnx

    rule = clipcore.monitor(clipcore.chain(clipcore.clip_norm(50.0), clipcore.clip_update(1e-3)))
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, clipcore_jax.wrap(optax.sgd(0.777), rule), wrt=nnx.Param)
    update = nnx.jit(nnx.Optimizer.update)
    for size in SIZES:
        grads = jax.tree.map(jnp.ones_like, nnx.state(model))
        grads["kernel"][...] *= size
        update(optimizer, model, grads)
    state = optimizer.opt_state
    folder = save({"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    (monitor,) = monitors(folder)
    assert (spikes(monitor), monitor["bounded_steps"]) == ([(3, "clipped", [("kernel", 90)])], 4)
    as_json = clipcore_jax.state_dict(rule, state)
    (read,) = read_monitors(str(folder)).monitors
    assert read.bounded_steps == as_json["metrics"]["bounded_steps"]
    assert read.far_over == pytest.approx(dict.fromkeys(["bias", "kernel"], 1 - 0.98**4), rel=1e-5)
    assert clipcore_jax.state_dict(rule, restore(folder)) == clipcore_jax.state_dict(rule, state)


def test_a_state_that_orbax_restored_without_a_target_can_be_read_but_not_loaded(run, states):
    restored = restore(run / "10/default")
    (event,) = clipcore_jax.events(RULE, restored, params())
    assert (event["step"], event["tensors"][0]["name"]) == (3, "blocks.2.z")
    assert clipcore_jax.metrics(restored["opt"])["clipped_steps"] == 1
    saved = clipcore_jax.state_dict(RULE, restored["opt"], params())
    assert saved == clipcore_jax.state_dict(RULE, states[4], params())
    with pytest.raises(ValueError, match="restored without a target"):
        clipcore_jax.load_state_dict(RULE, restored["opt"], saved)
    with pytest.raises(clipcore.StateError, match="not made by"):
        clipcore_jax.state_dict(clipcore.zclip(), restored)


def test_an_unusable_orbax_checkpoint_gets_an_error_that_says_why(run, states, error):
    assert "no monitor is saved here" in error(DATA / "format_1/orbax")
    copies = jax.tree.map(lambda array: jnp.stack([array, array]), states[4].clip_state)
    assert "as under pmap or vmap" in error(save(copies))
    shutil.copytree(run / "10", "cut", ignore=shutil.ignore_patterns("d"))
    assert "incomplete or damaged" in error("cut")
    Path("cut/default/_METADATA").write_text("{")
    assert "incomplete or damaged" in error("cut")


@pytest.fixture(scope="module")
def keras_run(tmp_path_factory):
    import keras

    import clipcore_keras

    layer = keras.layers.Dense(1_000_000, use_bias=False, kernel_initializer="zeros", name="wide")
    model = keras.Sequential([keras.Input((1,)), layer], name="model")
    optimizer = clipcore_keras.ClippedOptimizer(keras.optimizers.SGD(), [RULE])
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer), "mse")
    model.optimizer.build(model.trainable_variables)
    for size in SIZES:
        grad = np.zeros((1, 1_000_000), np.float32)
        grad[0, 0] = size
        optimizer.apply([keras.ops.convert_to_tensor(grad)])
    folder = tmp_path_factory.mktemp("keras")
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    return folder


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5", ""])
def test_keras_files_name_the_tensor_of_a_spike(keras_run, name, monitors):
    (monitor,) = monitors(keras_run / name)
    assert spikes(monitor) == [(3, "clipped", [("model.wide.kernel", 90)])]


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_keras_loads_no_weights(keras_run, name):
    counts = []

    class Counted(InputFile):
        def read(self, offset, count):
            counts.append(count)
            return super().read(offset, count)

    size = (keras_run / name).stat().st_size
    with (keras_run / name).open("rb") as stream:
        assert read_checkpoint(Counted(stream, size))
    assert 10_000 < sum(counts) < size / 10


def test_a_keras_archive_that_was_packed_again_is_read(keras_run, monitors):
    with zipfile.ZipFile(keras_run / "model.keras") as archive:
        archive.extractall("model")
    packed = shutil.make_archive("packed", "zip", ".", "model")
    assert monitors(packed) == monitors("model") == monitors(keras_run / "model.keras")


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        ("stacked.keras", ["skipped"]),
        ("stacked.weights.h5", ["skipped"]),
        ("orbax", ["skipped", "none"]),
    ],
)
def test_files_of_a_release_are_read(name, actions, monitors):
    """The files were saved after six steps, of which the fourth had a NaN."""
    results = monitors(DATA / "format_2" / name)
    events = [(m["steps"], e["step"], e["action"]) for m in results for e in m["events"]]
    assert events == [(6, 4, action) for action in actions]


def test_a_guards_record_joins_the_monitor_beside_it(states):
    def in_bytes(data):
        return np.frombuffer(json.dumps(data).encode(), np.uint8)

    log = GuardLog()
    log.record.cut = LearningRateCut(0.3)
    guard = SavedGuard(repr(RULE), None, log).dump()
    notes = GuardNotes(SavedGuard(repr(RULE), None, log)).encode()
    save({"opt": {"clip_state": states[4].clip_state, "guard_notes": notes}})
    with h5py.File("model.weights.h5", "w") as file:
        file["optimizer/vars/clippers"] = in_bytes([clipcore_jax.state_dict(RULE, states[4])])
        file["optimizer/vars/guard"] = in_bytes(guard)
    for path in ("saved", "model.weights.h5"):
        (monitor,) = read_monitors(path).monitors
        assert (monitor.recording.last_step, monitor.log.record.rate_factor) == (4, 0.3)


def test_an_unusable_keras_file_gets_an_error_that_says_why(keras_run, error):
    assert "no monitor is saved here" in error(DATA / "format_1/model.keras")
    for name in ("model.keras", "model.weights.h5"):
        Path(name).write_bytes((keras_run / name).read_bytes()[:50_000])
        assert "cut short or damaged" in error(name)
    with h5py.File("other.h5", "w") as file:
        file["optimizer/vars/clippers"] = np.frombuffer(b'[{"rule": ', np.uint8)
    assert "cut short or damaged" in error("other.h5")


@pytest.mark.parametrize(
    ("name", "package", "extra"), [("orbax", "orbax", "orbax"), ("stacked.keras", "h5py", "h5")]
)
def test_a_missing_extra_is_named(name, package, extra):
    code = f"import sys, runpy; sys.modules[{package!r}] = None; runpy.run_module('clipcore', "
    command = [sys.executable, "-c", code + "run_name='__main__')", "report"]
    done = subprocess.run([*command, DATA / "format_2" / name], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"clipcore[{extra}]" in done.stderr
