"""Scenarios in which a guard is saved. What it decides later may change, and what it knew not."""

import json
import math
import shutil
import tempfile

import numpy as np
import torch

import clipcore
import clipcore_torch
from compatibility.scenarios import HuggingFace, Lightning, dump, linear_loss, torch_model, undump


def known_to(guard):
    return {"metrics": guard.metrics(), "events": guard.events(), "state": guard.state_dict()}


class GuardState:
    """After a rollback, as JSON. Its file has each rollback and origin as a dict."""

    file = "guard.json"

    def fresh(self):
        model = torch_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return model, optimizer, clipcore_torch.Guard(optimizer, model)

    def save(self, folder, rules):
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

    def save(self, folder, rules):
        import jax
        import optax
        import orbax.checkpoint as ocp

        guard, tree = self.fresh()
        tree = guard.check(tree)
        for step in range(14):
            params = jax.tree.map(lambda a, s=step: a * (math.nan if s == 3 else 1), tree["params"])
            updates, state = guard.optimizer.update(params, tree["opt_state"], params)
            tree = {"params": optax.apply_updates(params, updates), "opt_state": state}
            tree = guard.check(tree, params["head"].sum())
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


class KerasGuard:
    """After a rollback, in a `.keras` file."""

    def save(self, folder, rules):
        from keras_.guarded import Harm, fit, guarded

        model, guard = guarded()
        fit(model, 14, [guard, Harm(3, "head/kernel", math.nan)])
        assert guard.metrics()["rollbacks"] == 1
        model.save(folder / "guarded.keras")
        return guard

    def load(self, folder, rules):
        import keras

        import clipcore_keras

        return clipcore_keras.Guard(keras.saving.load_model(folder / "guarded.keras").optimizer)

    def resume(self, guard):
        return {"metrics": guard.metrics(), "events": guard.events()}
