"""A model of four layers, whose tensors are either stacked or, for the expected values, apart."""

import math
import operator

import numpy as np
import torch
from torch import nn

import clipcore_torch

LAYERS = 4
STACKED = {"layers.b": (5,), "layers.gate": (), "layers.w": (3, 5)}
OTHERS = {"embed": (4, 3), "out": (5,)}
RULES = [
    "monitor(spike_guard(scope='tensor', nonfinite='zero'))",
    "clip_norm(0.5, norm_type=1, scope='tensor', exclude='layers.w[1]')",
    "autoclip(30, norm_type='inf', scope='shared', exclude='*.b*')",
    "agc(0.1, exclude='layers.w[2]')",
    "agc(0.1, unit_axis={'layers.w[0]': 0, 'layers.w[3]': 1})",
    "ema_clip(warmup_steps=2, scope='tensor', warmup_clip=agc(0.1))",
    "clip_value(0.1, exclude='layers.b[0]')",
    "normalize()",
    "standardize(exclude='layers.w[3]')",
    "clip_rms(0.05)",
    "partition({'layers.w[1]': clip_value(0.1), 'layers': adagc(warmup_steps=2)}, agc())",
]
BOUNDS = ["monitor(step_guard(adaptive=True))", "clip_update(0.05, exclude='layers.w[1]')"]
SCALES = [1, 1, 30, math.nan, 1e-25, 1e25, 1]
"""The factor on the gradient of layer 2 at each step."""


def draw(seed, hot=1.0):
    rng = np.random.default_rng(seed)
    shapes = {**OTHERS, **{name: (LAYERS, *shape) for name, shape in STACKED.items()}}
    arrays = {name: rng.normal(size=shapes[name]).astype("f") for name in sorted(shapes)}
    arrays["layers.w"][2] *= hot
    return arrays


def apart(arrays):
    """Split each stack into its slices, under the names that the rules give those."""
    separate = {}
    for name, array in arrays.items():
        rows = {f"{name}[{i}]": array[i, ...] for i in range(LAYERS)} if name in STACKED else None
        separate |= rows or {name: array}
    return separate


class Model(nn.Module):
    """A model whose gradients are the arrays that it is called with."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ParameterDict()
        for name, array in draw(0).items():
            owner = self.layers if name in STACKED else self
            owner.register_parameter(
                name.removeprefix("layers."), nn.Parameter(torch.tensor(array))
            )

    def forward(self, grads):
        weights = {name: operator.attrgetter(name)(self) for name in grads}
        return sum((weights[name] * torch.tensor(grads[name])).sum() for name in grads)


STEPS = [draw(seed, hot) for seed, hot in enumerate([1, 1, 30, 1], 1)]


def trained_apart(rule):
    """Return the separate layers' weights after `STEPS` of SGD at a learning rate of 0.1."""
    params = {name: nn.Parameter(torch.tensor(array)) for name, array in apart(draw(0)).items()}
    optimizer = torch.optim.SGD(params.items(), 0.1)
    clipcore_torch.Clipper(rule).attach(optimizer)
    for grads in map(apart, STEPS):
        for name, param in params.items():
            param.grad = torch.tensor(grads[name])
        optimizer.step()
    return {name: param.detach().numpy() for name, param in params.items()}


def assert_same(stacked, separate, tolerance=2e-5):
    for name, array in apart({name: np.asarray(a) for name, a in stacked.items()}).items():
        np.testing.assert_allclose(array, separate[name], tolerance, tolerance / 100, err_msg=name)
