"""Each way in which users save a clipper.

A scenario's `save` trains for a few steps, writes files and returns the live objects. `load` makes
such objects from the files alone, and `resume` trains on and returns what came out.
"""

import functools
import itertools
import json
import pickle
import shutil
import tempfile
from importlib import import_module
from pkgutil import resolve_name

import numpy as np

import clipcore
from compatibility import runs
from compatibility.runs import AFTER_SAVING, BEFORE_SAVING, SHAPES, build, needs_optimizer, sizes


def dump(path, objects):
    path.write_bytes(pickle.dumps(objects, protocol=4))
    return objects


def undump(path):
    return pickle.loads(path.read_bytes())


class Clippers:
    """One stateful clipper for each rule, pickled unless a subclass says otherwise."""

    has_optimizer = False

    def texts(self, rules):
        return [text for text in rules.every if self.has_optimizer or not needs_optimizer(text)]

    def trained(self, rules):
        clippers = {text: self.make(build(text)) for text in self.texts(rules)}
        for clipper in clippers.values():
            self.train(clipper, BEFORE_SAVING)
        return clippers

    def save(self, folder, rules):
        return dump(folder / self.file, self.trained(rules))

    def load(self, folder, rules):
        return undump(folder / self.file)

    def resume(self, clippers):
        return {
            text: {"steps": self.train(clipper, AFTER_SAVING), "state": clipper.state_dict()}
            for text, clipper in clippers.items()
        }


class NumPyPickles(Clippers):
    file = "numpy.pickle"
    make = clipcore.Clipper

    def train(self, clipper, steps):
        return [sizes(clipper(runs.gradients(step), runs.weights()).values()) for step in steps]


class CorePickles:
    """Rules, and whatever else of the core a program may have pickled."""

    def save(self, folder, rules):
        public = {name: getattr(clipcore, name) for name in clipcore.__all__}
        replayable = [text for text in rules.every if "global" in text or text.startswith("skip_s")]
        objects = {
            "rules": {text: build(text) for text in rules.every},
            "public": public,
            "partial": functools.partial(clipcore.autoclip, window=4),
            "error": clipcore.StateError("damaged"),
            "replays": {t: clipcore.replay(build(t), [1, 2, np.nan, 1, 30, 2]) for t in replayable},
        }
        return dump(folder / "core.pickle", objects)

    def load(self, folder, rules):
        return undump(folder / "core.pickle")

    def resume(self, objects):
        assert all(value is getattr(clipcore, name) for name, value in objects["public"].items())
        assert objects["partial"](50) == clipcore.autoclip(50, window=4)
        assert type(objects["error"]) is clipcore.StateError
        for text, rule in objects["rules"].items():
            assert "TwiceTheLast" in text or rule == build(text), text
        return {
            "rules": {
                text: NumPyPickles().train(clipcore.Clipper(rule), range(10))
                for text, rule in objects["rules"].items()
                if not needs_optimizer(text)
            },
            "replays": {
                text: [replay.clipped_norm.tolist(), replay.state_dict()]
                for text, replay in objects["replays"].items()
            },
        }


def torch_model():
    import torch

    model = torch.nn.ModuleDict({name: torch.nn.ParameterDict() for name in ("body", "head")})
    for name, weight in runs.weights().items():
        layer, _, kind = name.partition(".")
        model[layer][kind] = torch.nn.Parameter(torch.tensor(weight))
    return model


class TorchPickles(Clippers):
    file = "torch.pickle"
    has_optimizer = True

    def make(self, rule):
        import clipcore_torch

        return clipcore_torch.Clipper(rule)

    def train(self, clipper, steps):
        import torch

        model, start, found = torch_model(), runs.weights(), []
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with clipper.attach(optimizer, model):
            for step in steps:
                for name, param in model.named_parameters():
                    param.grad = torch.tensor(runs.gradients(step)[name])
                optimizer.step()
                found.append(
                    sizes(p.detach().numpy() - start[n] for n, p in model.named_parameters())
                )
        return found


class AdapterExports:
    """Pickled by reference, as in a configuration that names the function to clip with."""

    def save(self, folder, rules):
        adapters = [f"clipcore_{name}" for name in ("torch", "jax", "tensorflow", "keras")]
        paths = [f"{name}:{each}" for name in adapters for each in import_module(name).__all__]
        return dump(folder / "exports.pickle", {path: resolve_name(path) for path in paths})

    def load(self, folder, rules):
        return undump(folder / "exports.pickle")

    def resume(self, objects):
        return [path for path, value in objects.items() if value is resolve_name(path)]


class JsonStates(TorchPickles):
    def save(self, folder, rules):
        clippers = self.trained(rules)
        lines = [f"{json.dumps(t)}: {json.dumps(c.state_dict())}" for t, c in clippers.items()]
        (folder / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return clippers

    def load(self, folder, rules):
        clippers = {}
        for text, saved in json.loads((folder / "states.json").read_text()).items():
            clippers[text] = self.make(build(text))
            clippers[text].load_state_dict(saved)
            assert clippers[text].state_dict() == saved
        return clippers


class TensorFlowPickles(Clippers):
    file = "tensorflow.pickle"

    def make(self, rule):
        import clipcore_tensorflow

        return clipcore_tensorflow.GradientTransformer(rule)

    def train(self, clipper, steps):
        import tensorflow as tf

        variables = [tf.Variable(w, name=n.replace(".", "/")) for n, w in runs.weights().items()]
        pairs = (zip(runs.gradients(step).values(), variables, strict=True) for step in steps)
        return [sizes(grad for grad, _ in clipper(each)) for each in pairs]


class TensorFlowCheckpoint(TensorFlowPickles):
    def checkpoint(self, clippers):
        import tensorflow as tf

        return tf.train.Checkpoint(clippers=list(clippers.values()))

    def save(self, folder, rules):
        clippers = self.trained(rules)
        self.checkpoint(clippers).write(str(folder / "clippers"))
        return clippers

    def load(self, folder, rules):
        clippers = {text: self.make(build(text)) for text in self.texts(rules)}
        self.checkpoint(clippers).read(str(folder / "clippers")).assert_consumed()
        return clippers


class OptaxPickles:
    """The objects are each rule's transformation and its state."""

    def fresh(self, rules):
        import optax

        import clipcore_jax

        def transformation(text):
            if needs_optimizer(text):
                return clipcore_jax.wrap(optax.GradientTransformation(no_state, same), build(text))
            return clipcore_jax.transform(build(text))

        txs = {text: transformation(text) for text in rules.every}
        return txs, [tx.init(runs.weights()) for tx in txs.values()]

    def train(self, tx, state, steps):
        found = []
        for step in steps:
            updates, state = tx.update(runs.gradients(step), state, runs.weights())
            found.append(sizes(updates.values()))
        return found, state

    def save(self, folder, rules):
        txs, states = self.fresh(rules)
        pairs = zip(txs.values(), states, strict=True)
        states = [self.train(tx, state, BEFORE_SAVING)[1] for tx, state in pairs]
        self.write(folder, txs, states)
        return txs, states

    def write(self, folder, txs, states):
        import jax

        dump(folder / "optax.pickle", (txs, jax.device_get(states)))

    def load(self, folder, rules):
        return undump(folder / "optax.pickle")

    def resume(self, objects):
        import clipcore_jax

        results = {}
        for (text, tx), state in zip(objects[0].items(), objects[1], strict=True):
            found, state = self.train(tx, state, AFTER_SAVING)
            saved = clipcore_jax.state_dict(tx, state, runs.weights())
            results[text] = {"steps": found, "state": saved}
        return results


def no_state(params):
    return ()


def same(updates, state, params=None):
    return updates, state


class Flax(OptaxPickles):
    def write(self, folder, txs, states):
        import flax.serialization

        (folder / "flax.msgpack").write_bytes(flax.serialization.to_bytes(states))

    def load(self, folder, rules):
        import flax.serialization

        txs, states = self.fresh(rules)
        return txs, flax.serialization.from_bytes(states, (folder / "flax.msgpack").read_bytes())


class Orbax(OptaxPickles):
    def write(self, folder, txs, states):
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder.resolve() / "orbax", {"states": states})
        (folder / "orbax/commit_success.txt").write_text("")  # It names the folder's full path.

    def load(self, folder, rules):
        import orbax.checkpoint as ocp

        txs, states = self.fresh(rules)
        with ocp.StandardCheckpointer() as checkpointer:
            return txs, checkpointer.restore(folder / "orbax", {"states": states})["states"]


class KerasFile:
    """One model, whose optimizer has several clippers."""

    def fresh(self, rules):
        import keras

        import clipcore_keras

        layers = [keras.layers.Dense(3, name="body"), keras.layers.Dense(1, name="head")]
        model = keras.Sequential([keras.Input((2,)), *layers], name="model")
        model.set_weights([runs.weights()[name] for name in self.names(model)])
        inner = keras.optimizers.SGD(1.0, 0.5)
        model.compile(clipcore_keras.ClippedOptimizer(inner, [*map(build, rules.stacked)]), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    def names(self, model):
        return [".".join(variable.path.split("/")[-2:]) for variable in model.trainable_variables]

    def train(self, model, steps):
        import keras

        found = []
        for step in steps:
            grads = [keras.ops.array(runs.gradients(step)[name]) for name in self.names(model)]
            model.optimizer.apply(grads, model.trainable_variables)
            found.append(sizes(model.get_weights()))
        return found

    def save(self, folder, rules):
        model = self.fresh(rules)
        self.train(model, BEFORE_SAVING)
        self.write(folder, model)
        return model

    def write(self, folder, model):
        model.save(folder / "stacked.keras")

    def load(self, folder, rules):
        import keras

        import clipcore_keras  # noqa: F401

        return keras.saving.load_model(folder / "stacked.keras", runs.OWN_CODE)

    def resume(self, model):
        steps = self.train(model, AFTER_SAVING)
        clippers = model.optimizer.gradient_transformers
        return {"steps": steps, "states": [clipper.state_dict() for clipper in clippers]}


class KerasWeights(KerasFile):
    def write(self, folder, model):
        model.save_weights(folder / "stacked.weights.h5")

    def load(self, folder, rules):
        model = self.fresh(rules)
        model.load_weights(folder / "stacked.weights.h5")
        return model


class KerasInTensorFlowCheckpoint(KerasFile):
    """Unlike Keras's own files, this holds the clippers' variables, by their order."""

    def checkpoint(self, model):
        import tensorflow as tf

        return tf.train.Checkpoint(weights=model.trainable_variables, optimizer=model.optimizer)

    def write(self, folder, model):
        self.checkpoint(model).write(str(folder / "keras_optimizer"))

    def load(self, folder, rules):
        model = self.fresh(rules)
        self.checkpoint(model).read(str(folder / "keras_optimizer")).assert_consumed()
        return model


class KerasPickles(KerasFile):
    def write(self, folder, model):
        import clipcore_keras

        clippers = model.optimizer.gradient_transformers
        dump(folder / "keras.pickle", (model, clippers, clipcore_keras.ClipMetrics(per_batch=True)))

    def load(self, folder, rules):
        import keras

        with keras.saving.custom_object_scope(runs.OWN_CODE):
            model, clippers, callback = undump(folder / "keras.pickle")
        assert not callback.async_safe
        for alone, inside in zip(clippers, model.optimizer.gradient_transformers, strict=True):
            assert alone.state_dict() == inside.state_dict()
        return model


class KerasConfigs:
    """Every rule, as a `.keras` file holds it."""

    def save(self, folder, rules):
        import keras

        import clipcore_keras

        optimizer = clipcore_keras.ClippedOptimizer(
            keras.optimizers.SGD(), [*map(build, rules.every)]
        )
        (folder / "keras_config.json").write_text(json.dumps(optimizer.get_config()))
        return optimizer

    def load(self, folder, rules):
        import clipcore_keras

        config = json.loads((folder / "keras_config.json").read_text())
        return clipcore_keras.ClippedOptimizer.from_config(config, runs.OWN_CODE)

    def resume(self, optimizer):
        return optimizer.get_config()["gradient_transformers"]


def linear_loss(model, step):
    """A loss whose gradients are those of `runs`."""
    import torch

    grads = runs.gradients(step)
    return sum(
        (param * torch.tensor(grads[name])).sum() for name, param in model.named_parameters()
    )


class Callbacks:
    """A trainer's checkpoint, and its callbacks in a pickle."""

    def save(self, folder, rules):
        callbacks = [self.make(build(text)) for text in rules.stacked]
        self.train(callbacks, BEFORE_SAVING.stop, save_in=folder)
        # Lightning ties the model to the callbacks that it has used.
        unused, _ = self.load(folder, rules)
        for copy, callback in zip(unused, callbacks, strict=True):
            copy.load_state_dict(callback.state_dict())
        dump(folder / f"{self.name}.pickle", unused)
        return callbacks, folder

    def load(self, folder, rules):
        return [self.make(build(text)) for text in rules.stacked], folder

    def resume(self, objects):
        callbacks, folder = objects
        model = self.train(callbacks, AFTER_SAVING.stop, resume_from=folder)
        weights = dict(model.named_parameters())
        return {
            "pickled": [each.state_dict() for each in undump(folder / f"{self.name}.pickle")],
            "weights": sizes(weights[name].detach().numpy() for name in SHAPES),
            "states": [callback.state_dict() for callback in callbacks],
        }


class Lightning(Callbacks):
    name = "lightning"

    def make(self, rule):
        from clipcore_torch.lightning import ClipCallback

        return ClipCallback(rule)

    def train(self, callbacks, steps, save_in=None, resume_from=None):
        import lightning
        import torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.body, self.head = torch_model().values()

            def training_step(self, batch):
                return linear_loss(self, self.global_step)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1.0, 0.5)

        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            callbacks=list(callbacks),
            max_epochs=steps,
            accelerator="cpu",
            enable_checkpointing=False,
            **quiet,
        )
        model, path = Model(), resume_from and resume_from / "lightning.ckpt"
        trainer.fit(model, torch.utils.data.DataLoader([0]), ckpt_path=path)
        if save_in:
            trainer.save_checkpoint(save_in / "lightning.ckpt")
        return model


class HuggingFace(Callbacks):
    name = "hugging_face"

    def make(self, rule):
        from clipcore_torch.transformers import ClipCallback

        return ClipCallback(rule)

    def train(self, callbacks, steps, save_in=None, resume_from=None):
        import torch
        import transformers

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = torch_model().values()

            def forward(self, row):
                return {"loss": linear_loss(self, trainer.state.global_step)}

        with tempfile.TemporaryDirectory() as scratch:
            options = {"max_steps": steps, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
            quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
            trainer = transformers.Trainer(
                Model(),
                transformers.TrainingArguments(scratch, save_steps=steps, **options, **quiet),
                train_dataset=[{"row": 0}],
                callbacks=list(callbacks),
                optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": 1.0, "momentum": 0.5}),
            )
            trainer.train(resume_from and str(resume_from / "hugging_face"))
            if save_in:
                # Resuming needs neither, and one names the folder of the run.
                unneeded = shutil.ignore_patterns("training_args.bin", "rng_state.pth")
                saved = f"{scratch}/checkpoint-{steps}"
                shutil.copytree(saved, save_in / "hugging_face", ignore=unneeded)
        return trainer.model


class LossRules:
    """PyTorch's clippers and optax's states, of the rules that need a loss."""

    RULES = tuple(f"skip_spikes(3, window=4, warmup_steps=3, on={on!r})" for on in ("loss", "both"))
    LOSSES = (0.2, 0.1, -0.1, 0.0, 0.1, -0.2, 9.0, 0.0, 0.1, 0.0)

    def transformation(self, text):
        import optax

        import clipcore_jax

        return clipcore_jax.wrap(optax.sgd(1.0), build(text))

    def save(self, folder, rules):
        import clipcore_torch

        start = {t: self.transformation(t).init(runs.weights()) for t in self.RULES}
        objects = {t: [clipcore_torch.Clipper(build(t)), state] for t, state in start.items()}
        self.resume(objects, BEFORE_SAVING)
        return dump(folder / "loss_rules.pickle", objects)

    def load(self, folder, rules):
        return undump(folder / "loss_rules.pickle")

    def resume(self, objects, steps=AFTER_SAVING):
        found = {text: [] for text in objects}
        for (text, pair), step in itertools.product(objects.items(), steps):
            pair[0].observe_loss(loss := self.LOSSES[step])
            update = self.transformation(text).update
            changes, pair[1] = update(runs.gradients(step), pair[1], value=loss)
            found[text] += [*TorchPickles().train(pair[0], [step]), sizes(changes.values())]
        return {text: [found[text], pair[0].state_dict()] for text, pair in objects.items()}


class SeveralOptimizers:
    """Lightning's callback for a GAN, as a pickle and as its entry in a checkpoint."""

    def callback(self):
        from clipcore_torch.lightning import ClipCallback

        return ClipCallback("autoclip(40, window=4)", optimizers=[0, 2])

    def save(self, folder, rules):
        callback, clipper = self.callback(), clipcore.Clipper(build("autoclip(40, window=4)"))
        NumPyPickles().train(clipper, BEFORE_SAVING)
        callback.load_state_dict({**callback.state_dict(), "optimizer_2": clipper.state_dict()})
        entry = {callback.state_key: callback.state_dict()}
        return dump(folder / "several_optimizers.pickle", (callback, entry))

    def load(self, folder, rules):
        return undump(folder / "several_optimizers.pickle")

    def resume(self, objects):
        (unpickled, entry), new = objects, self.callback()
        new.load_state_dict(entry[new.state_key])
        return [unpickled.state_dict(), new.state_dict()]


KERAS = [KerasFile, KerasWeights, KerasPickles, KerasConfigs]
ALL = [
    *(CorePickles, NumPyPickles),
    *(TorchPickles, JsonStates, Lightning, HuggingFace),
    *(OptaxPickles, Flax, Orbax),
    *(TensorFlowPickles, TensorFlowCheckpoint, KerasInTensorFlowCheckpoint),
    *KERAS,
    AdapterExports,
]


def of_format(version):
    if version >= 3:  # These formats add no way of saving a rule.
        return [
            CorePickles,
            TorchPickles,
            JsonStates,
            OptaxPickles,
            Flax,
            KerasFile,
            AdapterExports,
        ]
    return ALL if version == 1 else [*ALL, LossRules, SeveralOptimizers]
