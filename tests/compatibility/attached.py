"""Scenarios in which a clipper is saved together with its tie to an optimizer or a trainer."""

import os
import shutil
import tempfile

import torch

import clipcore_torch
from compatibility import runs
from compatibility.guards import GUARDS, GuardStateInLines, GuardWithLimitedRate
from compatibility.runs import AFTER_SAVING, BEFORE_SAVING, build, sizes
from compatibility.scenarios import HuggingFace, Lightning, dump, linear_loss, torch_model, undump

# Each can load the other's state, so only their order tells them apart.
FIRST, SECOND = "autoclip(80, window=4)", "autoclip(20, window=4)"


class EventSteps(list):
    def __call__(self, event):
        self.append(event["step"])


class Descent:
    """No `torch.optim.Optimizer`, so its pickle holds whatever `attach` has put on it."""

    def __init__(self, params):
        self.param_groups = [{"params": list(params)}]

    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data -= param.grad


def weight_sizes(model):
    return sizes(param.detach().numpy() for param in model.parameters())


class Handles:
    """Whole runs in one pickle, with the handles that `attach` returned."""

    def run(self, make_optimizers, clippers, on_event=None):
        model = torch_model()
        optimizers = make_optimizers(model)
        given = optimizers if len(optimizers) > 1 else optimizers[0]
        handles = [clipper.attach(given, model, on_event) for clipper in clippers]
        parts = {"model": model, "optimizers": optimizers, "clippers": clippers}
        return {**parts, "handles": handles, "events": on_event}

    def save(self, folder, rules):
        def one(model):
            return [torch.optim.SGD(model.parameters(), 1.0, 0.5)]

        def two(model):
            return [torch.optim.SGD(layer.parameters(), 0.1) for layer in model.values()]

        def clippers(*texts, **options):
            return [clipcore_torch.Clipper(build(text), **options) for text in texts]

        watched = "monitor(step_guard(), keep=2, window=4)"
        objects = {
            "two clippers": self.run(one, clippers(FIRST, SECOND)),
            "two optimizers": self.run(two, clippers(watched), EventSteps()),
            "removed": self.run(one, clippers(FIRST)),
            "fused": self.run(one, clippers(FIRST, fused=True)),
            "no Optimizer": self.run(lambda model: [Descent(model.parameters())], clippers(FIRST)),
        }
        objects["fused"]["clippers"][0].max_skipped_steps = 7
        for run in objects.values():
            self.train(run, BEFORE_SAVING)
        objects["removed"]["handles"][0].remove()
        return dump(folder / "handles.pickle", objects)

    def load(self, folder, rules):
        return undump(folder / "handles.pickle")

    def train(self, run, steps):
        for step in steps:
            for name, param in run["model"].named_parameters():
                param.grad = torch.tensor(runs.gradients(step)[name])
            for optimizer in run["optimizers"]:
                optimizer.step()
        return weight_sizes(run["model"])

    def resume(self, objects):
        found = {}
        for name, run in objects.items():
            attached = self.train(run, AFTER_SAVING)
            for handle in run["handles"]:
                handle.remove()
            found[name] = {
                "attached": attached,
                "removed": self.train(run, AFTER_SAVING),
                "states": [clipper.state_dict() for clipper in run["clippers"]],
                "max_skipped_steps": run["clippers"][0].max_skipped_steps,
                "events": run["events"] and list(run["events"]),
            }
        return found


class UsedCallbacks:
    """Pickled after a run, with the attributes that it left, beside the clipper that one has."""

    def save(self, folder, rules):
        objects = {}
        for trainer in (Lightning(), HuggingFace()):
            own = clipcore_torch.Clipper(build(SECOND))
            with_loss = build("skip_spikes(9, window=4, warmup_steps=3, on='loss')")
            callbacks = [trainer.make(with_loss), trainer.make(own)]
            trainer.train(callbacks, BEFORE_SAVING.stop)
            for callback in callbacks:  # Lightning leaves methods of the model there.
                vars(callback).pop("log", None)
                vars(callback).pop("log_dict", None)
            objects[trainer.name] = callbacks, own
        dump(folder / "used_callbacks.pickle", objects)
        return self.load(folder, rules)  # Unlike its copy, a live one starts over on a new model.

    def load(self, folder, rules):
        return undump(folder / "used_callbacks.pickle")

    def resume(self, objects):
        found = {}
        for trainer in (Lightning(), HuggingFace()):
            callbacks, own = objects[trainer.name]
            before = [callback.state_dict() for callback in callbacks]
            model = trainer.train(callbacks, 3)
            after = [each.state_dict() for each in (*callbacks, own)]
            found[trainer.name] = [before, weight_sizes(model), after]
        return found


class DeepSpeedCheckpoint:
    """It needs a process group, so tests/distributed/deepspeed_ranks.py checks it."""

    def fresh(self):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        model = torch_model()
        optimizer = torch.optim.SGD(model.parameters(), 1.0, 0.5)
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        return engine, self.attached_to(engine)

    def attached_to(self, engine):
        clippers = [clipcore_torch.Clipper(build(text)) for text in (FIRST, SECOND)]
        for clipper in clippers:
            clipper.attach(engine)
        return clippers

    def train(self, engine, steps):
        for step in steps:
            engine.backward(linear_loss(engine.module, step))
            engine.step()

    def save(self, folder, rules):
        engine, clippers = self.fresh()
        self.train(engine, BEFORE_SAVING)
        with tempfile.TemporaryDirectory() as scratch:
            engine.save_checkpoint(scratch, "last")
            shutil.copytree(scratch, folder / "deepspeed", ignore=shutil.ignore_patterns("*.py"))
        return engine, clippers

    def load(self, folder, rules):
        engine, clippers = self.fresh()
        engine.load_checkpoint(folder / "deepspeed")
        return engine, clippers

    def resume(self, objects):
        engine, clippers = objects
        self.train(engine, AFTER_SAVING)
        return [weight_sizes(engine.module), [clipper.state_dict() for clipper in clippers]]


class GuardInDeepSpeedCheckpoint(DeepSpeedCheckpoint):
    def attached_to(self, engine):
        return [clipcore_torch.Guard(engine, engine.module)]

    def resume(self, objects):
        _, (guard,) = objects
        return {"metrics": guard.metrics(), "events": guard.events()}


def of_format(version):
    """Release 0.1 could pickle no handle, and attach to no engine."""
    return {
        1: [],
        2: [Handles, UsedCallbacks, DeepSpeedCheckpoint],
        3: [*GUARDS, GuardStateInLines, GuardInDeepSpeedCheckpoint],
        4: [*GUARDS, GuardWithLimitedRate, GuardInDeepSpeedCheckpoint, Handles],
    }[version]
