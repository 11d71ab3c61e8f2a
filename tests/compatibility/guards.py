"""Scenarios in which a guard is saved. What it decides later may change, and what it knew not."""

import contextlib
import json
import math
import shutil
import tempfile

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

import clipcore
import clipcore_torch
from compatibility import runs
from compatibility.runs import sizes
from compatibility.scenarios import (
    HuggingFace,
    Lightning,
    dump,
    linear_loss,
    no_state,
    same,
    torch_model,
    undump,
)


def known_to(guard):
    return {"metrics": guard.metrics(), "events": guard.events(), "state": guard.state_dict()}


class GuardState:
    """After a rollback, as JSON. Format 3's file has each rollback and origin as a dict."""

    file = "guard.json"

    def fresh(self):
        model = torch_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return model, optimizer, clipcore_torch.Guard(optimizer, model)

    def trained(self):
        model, optimizer, guard = self.fresh()
        for step in range(14):
            model.zero_grad()
            if step == 3:
                model.head.bias.data.fill_(math.nan)
            loss = linear_loss(model, step % 3) * (1 + 0 * model.head.bias.sum())
            guard.observe_loss(loss)
            loss.backward()
            optimizer.step()
        assert guard.metrics()["rollbacks"] == 1
        return model, guard

    def save(self, folder, rules):
        _, guard = self.trained()
        (folder / self.file).write_text(json.dumps(guard.state_dict()) + "\n")
        return guard

    def load(self, folder, rules):
        guard = self.fresh()[2]
        guard.load_state_dict(json.loads((folder / self.file).read_text()))
        return guard

    def resume(self, guard):
        return known_to(guard)


class GuardStateInLines(GuardState):
    """The same with each as a line, as release 0.3.0 writes them."""

    file = "guard_in_lines.json"


class GuardWithLimitedRate(GuardState):
    """A guard that is holding down a learning rate that is far too high, as JSON."""

    file = "guard_with_limit.json"

    def trained(self):
        model, optimizer, guard = self.fresh()
        optimizer.param_groups[0]["lr"] = 10.0
        for _ in range(30):
            model.zero_grad()
            guard.observe_loss(loss := sum(param.square().sum() for param in model.parameters()))
            loss.backward()
            optimizer.step()
        assert [event["action"] for event in guard.events()] == ["rate_limited"]
        return model, guard


class GuardInDistributedCheckpoint(GuardState):
    """This loader asks the file for every key that a new guard has, and fails on a missing one."""

    def save(self, folder, rules):
        _, guard = self.trained()
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            dcp.save({"guard": guard}, checkpoint_id="guard_dcp")  # The metadata names this path.
            shutil.copytree("guard_dcp", folder / "guard_dcp")
        return guard

    def load(self, folder, rules):
        guard = self.fresh()[2]
        dcp.load({"guard": guard}, checkpoint_id=folder / "guard_dcp")
        return guard


class PicklesOfAGuardedRun(GuardState):
    """A whole model that has a guard, and both callbacks with the record of a rollback."""

    def save(self, folder, rules):
        from clipcore_torch import lightning, transformers

        model, guard = self.trained()
        callbacks = [module.GuardCallback() for module in (lightning, transformers)]
        for callback in callbacks:
            callback.load_state_dict(guard.state_dict())
        return dump(folder / "guarded_run.pickle", (model, callbacks))

    def load(self, folder, rules):
        return undump(folder / "guarded_run.pickle")

    def resume(self, objects):
        model, callbacks = objects
        return [linear_loss(model, 0).item(), *map(known_to, callbacks)]


class GuardCallbacks:
    """Each trainer's checkpoint, and its callback in a pickle."""

    def fresh(self):
        from clipcore_torch import lightning, transformers

        settings = clipcore.Recovery(every=50, rate_cut=0.5)
        kinds = [(Lightning(), lightning), (HuggingFace(), transformers)]
        return [(trainer, module.GuardCallback(recover=settings)) for trainer, module in kinds]

    def save(self, folder, rules):
        unused = {}
        for (trainer, guard), (_, twin) in zip(self.fresh(), self.fresh(), strict=True):
            with tempfile.TemporaryDirectory() as scratch:
                trainer.train([guard], 6, save_in=type(folder)(scratch))
                shutil.copytree(scratch, folder / "guarded", dirs_exist_ok=True)
            twin.load_state_dict(guard.state_dict())
            unused[trainer.name] = twin
        dump(folder / "guard_callbacks.pickle", unused)
        return folder

    def load(self, folder, rules):
        return folder

    def resume(self, folder):
        found = {}
        for trainer, guard in self.fresh():
            trainer.train([guard], 7, resume_from=folder / "guarded")
            unpickled = undump(folder / "guard_callbacks.pickle")[trainer.name]
            found[trainer.name] = [known_to(unpickled), guard.metrics()["steps"], guard.events()]
        return found


class JaxGuard:
    """After a rollback, with stacked layers, in an Orbax checkpoint."""

    def fresh(self):
        import optax

        import clipcore_jax

        guard = clipcore_jax.Guard(optax.sgd(0.01, 0.5), stacked="layers")
        params = {"layers": np.ones((2, 3), "f"), "head": np.ones(3, "f")}
        return guard, {"params": params, "opt_state": guard.optimizer.init(params)}

    def trained(self, steps):
        import jax
        import optax

        guard, tree = self.fresh()
        tree = guard.check(tree)
        for step in range(steps):
            params = jax.tree.map(lambda a, s=step: a * (math.nan if s == 3 else 1), tree["params"])
            updates, state = guard.optimizer.update(params, tree["opt_state"], params)
            tree = {"params": optax.apply_updates(params, updates), "opt_state": state}
            tree = guard.check(tree, params["head"].sum())
        return guard, tree

    def save(self, folder, rules):
        import orbax.checkpoint as ocp

        guard, tree = self.trained(14)
        assert guard.metrics()["rollbacks"] == 1
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder.resolve() / "orbax_guard", guard.for_saving(tree))
        (folder / "orbax_guard/commit_success.txt").write_text("")  # It names the full path.
        return guard

    def load(self, folder, rules):
        import orbax.checkpoint as ocp

        guard, tree = self.fresh()
        with ocp.StandardCheckpointer() as checkpointer:
            guard.check(checkpointer.restore(folder / "orbax_guard", tree))
        return guard

    def resume(self, guard):
        return {"metrics": guard.metrics(), "events": guard.events()}


class JaxGuardPickles(JaxGuard):
    """The same tree in a pickle, and one from step 7, where release 0.3 handed out a snapshot."""

    def save(self, folder, rules):
        import jax

        self.write(folder, [jax.device_get(self.trained(steps)[1]) for steps in (14, 7)])
        return self.load(folder, rules)

    def write(self, folder, trees):
        dump(folder / "guarded_trees.pickle", trees)

    def load(self, folder, rules):
        return undump(folder / "guarded_trees.pickle")

    def resume(self, trees):
        found = []
        for saved in trees:
            guard, _ = self.fresh()
            tree = guard.check(saved)
            updates, _ = guard.optimizer.update(tree["params"], tree["opt_state"], tree["params"])
            found.append([super().resume(guard), sizes(updates.values())])
        return found


class JaxGuardInFlax(JaxGuardPickles):
    """The first of those trees, as flax writes it."""

    def write(self, folder, trees):
        from flax import serialization

        (folder / "guarded.msgpack").write_bytes(serialization.to_bytes(trees[0]))

    def load(self, folder, rules):
        from flax import serialization

        content = (folder / "guarded.msgpack").read_bytes()
        return [serialization.from_bytes(self.fresh()[1], content)]


class JaxGuardsOptimizer:
    """`guard.optimizer` in a pickle, as it is when a whole train state is pickled."""

    def save(self, folder, rules):
        import optax

        import clipcore_jax

        optimizer = clipcore_jax.Guard(optax.GradientTransformation(no_state, same)).optimizer
        optimizer.init(runs.weights())
        return dump(folder / "guards_optimizer.pickle", optimizer)

    def load(self, folder, rules):
        return undump(folder / "guards_optimizer.pickle")

    def resume(self, optimizer):
        weights = runs.weights()
        return sizes(
            optimizer.update(runs.gradients(0), optimizer.init(weights), weights)[0].values()
        )


class KerasGuard:
    """After a rollback, in a `.keras` file."""

    def save(self, folder, rules):
        from keras_.guarded import Harm, fit, guarded

        model, guard = guarded()
        fit(model, 14, [guard, Harm(3, "head/kernel", math.nan)])
        assert guard.metrics()["rollbacks"] == 1
        self.write(folder, model)
        return guard

    def write(self, folder, model):
        model.save(folder / "guarded.keras")

    def load(self, folder, rules):
        import keras

        import clipcore_keras

        return clipcore_keras.Guard(keras.saving.load_model(folder / "guarded.keras").optimizer)

    def resume(self, guard):
        return {"metrics": guard.metrics(), "events": guard.events()}


class KerasGuardWeights(KerasGuard):
    """The same in a `.weights.h5` file."""

    def write(self, folder, model):
        model.save_weights(folder / "guarded.weights.h5")

    def load(self, folder, rules):
        from keras_.guarded import guarded

        model, guard = guarded()
        model.optimizer.build(model.trainable_variables)
        model.load_weights(folder / "guarded.weights.h5")
        return guard


class KerasGuardPickle(KerasGuard):
    """The same model in a pickle."""

    def write(self, folder, model):
        dump(folder / "guarded_keras.pickle", model)

    def load(self, folder, rules):
        import clipcore_keras

        return clipcore_keras.Guard(undump(folder / "guarded_keras.pickle").optimizer)


GUARDS = [
    *(GuardState, GuardInDistributedCheckpoint),
    *(GuardCallbacks, PicklesOfAGuardedRun),
    *(JaxGuard, JaxGuardPickles, JaxGuardInFlax, JaxGuardsOptimizer),
    *(KerasGuard, KerasGuardWeights, KerasGuardPickle),
]
