"""A small regression through batch norm, and ways to damage it."""

import functools
import math

import torch
from torch import nn

import clipcore_torch
from clipcore_torch._guard._backend import TorchBackend
from clipcore_torch._params._sharding import local_part

ONLY_ROLLBACKS = {"rule": "spike_guard", "limit_rate": False}
"""Options under which nothing but a rollback can save a run from too high a learning rate."""


def make_model(batch_norm=True):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 8), middle, nn.Tanh(), nn.Linear(8, 1))


def rows(step, count=32):
    """Return a batch, whose last column is the target."""
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(step))
    return torch.cat([x, x[:, :1] - 0.5 * x[:, 1:2]], 1)


def loss_of(model, batch):
    return (model(batch[:, :-1]) - batch[:, -1:]).float().square().mean()


def adamw(model, rate=0.01, **options):
    return torch.optim.AdamW(model.parameters(), rate, **options)


def set_a_weight(model, value):
    weight = [param for param in model.parameters() if param.ndim == 2][-1]
    local_part(weight.detach()).data.view(-1)[:1] = value


def weights_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@functools.cache
def _undisturbed():
    run = Run(is_guarded=False)
    return run.held_out_loss(), run.train(130).held_out_loss()


def count_allocations(monkeypatch):
    """Return a list that gets the size of each block of host memory that snapshots take."""
    sizes, allocate = [], TorchBackend.allocate

    def counted(backend, size):
        blocks = allocate(backend, size)
        sizes.extend(map(len, blocks))
        return blocks

    monkeypatch.setattr(TorchBackend, "allocate", counted)
    return sizes


def rollbacks_of(guard):
    return [event for event in guard.events() if event["action"] == "rolled_back"]


class Run:
    """A training run, whose `options` go to `Guard`."""

    def __init__(self, make_optimizers=adamw, model=None, is_guarded=True, **options):
        self.model = make_model() if model is None else model
        made = make_optimizers(self.model)
        self.optimizers = made if isinstance(made, list) else [made]
        self.guard = clipcore_torch.Guard(made, self.model, **options) if is_guarded else None
        self.steps = 0
        self.loss = math.nan

    def backward(self, batch):
        loss = loss_of(self.model, batch)
        if self.guard:
            self.guard.observe_loss(loss)
        loss.backward()
        self.loss = loss.item()

    def update(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def train(self, steps, change=lambda batch: batch):
        for _ in range(steps):
            self.steps += 1
            self.model.zero_grad()
            self.backward(change(rows(self.steps)))
            self.update()
        return self

    def train_too_fast(self, change=lambda batch: batch):
        """Take two steps at 300 times the learning rate, which ruin a model that has no bound."""
        groups = [group for each in self.optimizers for group in each.param_groups]
        for factor, steps in [(300, 2), (1 / 300, 0)]:
            for group in groups:
                group["lr"] *= factor
            self.train(steps, change)
        return self

    def train_until_rollback(self):
        before = self.guard.metrics()["rollbacks"]
        for _ in range(40):
            if self.train(1).guard.metrics()["rollbacks"] > before:
                return rollbacks_of(self.guard)[-1]
        raise AssertionError("no rollback came")

    def held_out_loss(self):
        with torch.no_grad():
            loss = loss_of(self.model.eval(), rows(0, 500)).item()
        self.model.train()
        return loss

    def has_learned(self):
        """Return whether the run has learned at least 95% of what a healthy one does."""
        before, after = _undisturbed()
        return self.held_out_loss() - after < (before - after) / 20

    def state(self):
        """Return all that a snapshot is to hold."""
        states = [each.state_dict()["state"] for each in self.optimizers]
        return weights_of(self.model), torch.utils._pytree.tree_map_only(
            torch.Tensor, torch.clone, states
        )
