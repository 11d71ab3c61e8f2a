"""Formulas that use all of `xp`, as a user's criterion may, and the fused program for them."""

import math

import numpy as np
import torch
from clipcore_torch._compute._fused._graph import Node
from clipcore_torch._compute._fused._namespace import GraphNamespace

from clipcore_torch._compute._fused._statistics import Program

ODD = [0, -0.0, 0.5, -0.5, 1.5, 2.5, -3, 1e-12, -1e-12, 40, -800, 1e200, math.inf, -math.inf]
FORMULAS = [
    *(f"xp.{name}(x)" for name in ("abs", "ceil", "floor", "round", "sqrt", "square", "tanh")),
    *(f"xp.{name}(x)" for name in ("exp", "expm1", "log", "log1p", "isfinite", "isinf", "isnan")),
    *(f"xp.{name}(x[:-1, None], x[None, :-1])" for name in ("hypot", "logical_and", "logical_or")),
    *(f"xp.{name}(x[:, None], x)" for name in ("minimum", "maximum")),
    *(
        f"xp.{name}({of}, axis={axis}, keepdims={axis == 1})"
        for name, of in [("sum", "cube"), ("mean", "cube"), ("max", "cube"), ("min", "n")]
        for axis in (None, 0, 1, (0, -1))
    ),
    *("xp.max(x)", "xp.min(x[:-1])", "xp.any(n > 9, axis=1)", "xp.all(n > -9, axis=0)"),
    *("xp.sign(x[:-1])", "xp.logical_not(x)", "xp.clip(x, -1, 2)", "xp.clip(x, max=0.1)", "-x"),
    *("n // 4", "n % 4", "n % -3", "~n", "n & 6", "n / 2", "n ** 2", "n ** 5", "cube % 0.3"),
    *("cube ** 0.5", "cube ** -3", "2 ** cube", "cube ** 0", "x[:5] ** 1.5", "np.float64(2) - x"),
    *("(n > 0) & (x[0] == 0)", "(n > 0) | (x[0] > 0)", "~(n > 0)", "xp.maximum(n > 0, n < -5)"),
    *("cube[1, ::2, None, -1]", "cube[..., 1:]", "xp.reshape(cube, (4, -1))[2]"),
    "xp.concat([cube[:, :1], cube[:, 3:], cube * 2, cube[:, 1:2]], axis=1)",
    "xp.stack([cube, -cube], axis=-1)",
    "xp.take_along_axis(cube, n % 4, axis=2)",
    "xp.take_along_axis(cube + 1, n[:1] % 2, axis=0)",
    "xp.broadcast_to(x[2], (2, 3)) + xp.arange(1, 7, 2) + xp.asarray([[1.5], [xp.pi]])",
    "xp.where(n > 0, xp.ones((4,)), xp.full((3, 1), 0.1)) + xp.zeros_like(cube)",
    "xp.astype(cube * 9, xp.int32) + xp.full_like(n, 3) * xp.ones_like(n)",
    "xp.sum(xp.arange(3000) * xp.astype(n[0, 0, 0], xp.float32))",
    "xp.max(xp.arange(9000)[:, None] * x[2:4], axis=1)",
    "xp.arange(20000) * xp.sum(cube) + xp.sum(xp.arange(20000) * x[2])",
]


def namespace_program(device):
    """Also returns its inputs, in NumPy and as tensors, and the nodes of its results."""
    generator = np.random.default_rng(0)
    arrays = {
        "x": np.array([*ODD, math.nan]),
        "cube": generator.normal(size=(2, 3, 4)),
        "n": generator.integers(-12, 12, (2, 3, 4), np.int32),
    }
    tensors = [torch.from_numpy(array).to(device) for array in arrays.values()]
    nodes = {name: Node("input", t.shape, t.dtype) for name, t in zip(arrays, tensors, strict=True)}
    results = [eval(text, {"xp": GraphNamespace(), "np": np, **nodes}) for text in FORMULAS]
    return Program(list(nodes.values()), results, [], tensors[0].device), arrays, tensors, results
