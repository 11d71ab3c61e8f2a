"""A tiny PyTorch problem, and the loop without clipcore that every trainer has to equal."""

import functools
import importlib.util
import math
import sys
import types

import numpy as np
import torch
from torch import nn

import clipcore

RULE = clipcore.autoclip(30)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))


def batches(count=12, nan_at=()):
    generator = torch.Generator().manual_seed(0)
    data = torch.randn(count, 4, 5, generator=generator)
    data[3::4, :, -1] *= 30
    data[list(nan_at), 0, 0] = math.nan
    return data


def loss_of(model, batch):
    return (model(batch[:, :-1]) - batch[:, -1:]).square().mean()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0)


def by_hand(data, build=adamw, clip=True):
    """Return the final weights and the observed norms, with AutoClip at 30 written out."""
    model, norms = make_model(), []
    optimizer = build(model)
    for batch in data:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm().item()
        if math.isfinite(norm):
            norms.append(norm)
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), np.percentile(norms, 30))
            optimizer.step()
    return list(model.parameters()), norms


def fully_shard(module, **options):
    """Apply FSDP2. Without this setting, older releases sum over gloo where they should average."""
    from torch.distributed import fsdp

    fsdp.fully_shard(module, **options).set_force_sum_reduction_for_comms(True)
    return module


@functools.cache
def timm_optim():
    """Import `timm.optim` without the rest of timm, which needs torchvision."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    sys.modules.update(
        {"timm": package, "timm.models": types.SimpleNamespace(group_parameters=None)}
    )
    try:
        return importlib.import_module("timm.optim")
    finally:
        del sys.modules["timm"], sys.modules["timm.models"]
