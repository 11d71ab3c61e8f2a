"""Every adapter and compiled mode behind one interface: NumPy arrays in, NumPy arrays out."""

from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import clipcore

bfloat16 = ml_dtypes.bfloat16


def f32(*values):
    return np.array(values, np.float32)


class Sparse(NamedTuple):
    """Rows of a gradient. Drivers return one with every row present."""

    indices: list
    values: np.ndarray
    shape: tuple


class Driver:
    outputs_first = False
    sparse = False
    sees_decisions = False
    matches_names = True

    def __call__(self, grads, params=None):
        self.is_dict = isinstance(grads, dict)
        keys = list(grads) if self.is_dict else list(range(len(grads)))
        self.known = getattr(self, "known", {})
        for key in keys:
            grad = grads[key]
            if params is not None:
                self.known[key] = params[key]
            elif isinstance(grad, Sparse):
                self.known[key] = np.zeros(grad.shape, grad.values.dtype)
            elif grad is not None:
                self.known[key] = np.zeros_like(grad)
        weights = [self.known.get(key, f32(0)) for key in keys]
        clipped = self.step(keys, [grads[key] for key in keys], weights)
        return dict(zip(keys, clipped, strict=True)) if self.is_dict else clipped

    def feed(self, norms):
        """Clip one-element gradients, and return what comes out."""
        return [float(self([f32(norm)])[0][0]) for norm in norms]

    def container(self, keys, items):
        return dict(zip(keys, items, strict=True)) if self.is_dict else list(items)

    def metrics(self):
        return self.clipper.metrics()

    def state_dict(self):
        return self.clipper.state_dict()

    def load_state_dict(self, saved):
        self.clipper.load_state_dict(saved)


class NumPy(Driver):
    name = "numpy"
    sees_decisions = True

    def __init__(self, rule):
        self.clipper = clipcore.Clipper(rule)

    def step(self, keys, grads, weights):
        clipped = self.clipper(self.container(keys, grads), self.container(keys, weights))
        return [clipped[key] for key in keys]


def to_torch(array):
    import torch

    if isinstance(array, Sparse):
        values = to_torch(array.values)
        return torch.sparse_coo_tensor([array.indices], values, array.shape, check_invariants=True)
    if array.dtype == bfloat16:
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def from_torch(tensor):
    import torch

    if tensor.is_sparse:
        return Sparse(list(range(len(tensor))), from_torch(tensor.to_dense()), tuple(tensor.shape))
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(bfloat16)
    return tensor.numpy()


class Torch(Driver):
    name = "torch"
    outputs_first = sparse = sees_decisions = True

    def __init__(self, rule):
        import clipcore_torch

        self.clipper = clipcore_torch.Clipper(rule)
        self.params = {}

    def call(self, params):
        return self.clipper(params)

    def step(self, keys, grads, weights):
        import torch

        for key, grad, weight in zip(keys, grads, weights, strict=True):
            param = self.params.setdefault(key, torch.nn.Parameter(to_torch(weight)))
            param.data = to_torch(weight)
            param.grad = None if grad is None else to_torch(grad)
        params = [self.params[key] for key in keys]
        norm = self.call(list(zip(keys, params, strict=True)) if self.is_dict else params)
        assert norm.shape == ()
        return [None if param.grad is None else from_torch(param.grad) for param in params]


class TorchAccelerator(Torch):
    """The code that runs on an accelerator, given CPU tensors."""

    name = "torch-accelerator"

    def call(self, params):
        from clipcore_torch._backend import EagerBackend

        with mock.patch("clipcore_torch._dispatch.backend_for", EagerBackend):
            return self.clipper(params)


class TorchCompiled(Torch):
    """Traced as `torch.compile` traces. test_torch_compile.py adds Inductor's code generation."""

    name = "torch-compile"
    sparse = sees_decisions = False
    backend = "aot_eager"

    def __init__(self, rule):
        import torch

        super().__init__(rule)
        torch.compiler.reset()
        self.call = torch.compile(self.call, fullgraph=True, backend=self.backend)


class Jax(Driver):
    name = "jax"

    def __init__(self, rule):
        import clipcore_jax

        self.rule, self.tx = rule, clipcore_jax.transform(rule)
        self.update = self.compiled(self.tx.update)
        self.state = self.params = self.saved = None

    def compiled(self, function):
        return function

    def step(self, keys, grads, weights):
        self.params = self.container(keys, weights)
        if self.state is None:
            self.state = self.tx.init(self.params)
        if self.saved is not None:
            self.load_state_dict(self.saved)
            self.saved = None
        clipped, self.state = self.update(self.container(keys, grads), self.state, self.params)
        return [None if clipped[key] is None else np.asarray(clipped[key]) for key in keys]

    def metrics(self):
        import clipcore_jax

        return {name: value.item() for name, value in clipcore_jax.metrics(self.state).items()}

    def state_dict(self):
        import clipcore_jax

        return clipcore_jax.state_dict(self.rule, self.state, self.params)

    def load_state_dict(self, saved):
        import clipcore_jax

        if self.state is None:
            self.saved = saved
        else:
            self.state = clipcore_jax.load_state_dict(self.rule, self.state, saved, self.params)


class JaxJit(Jax):
    name = "jax-jit"

    def compiled(self, function):
        import jax

        return jax.jit(function, donate_argnums=1)


class TensorFlow(Driver):
    name = "tf"
    sparse = sees_decisions = True
    matches_names = False

    def __init__(self, rule):
        import clipcore_tensorflow

        self.clipper = clipcore_tensorflow.GradientTransformer(rule)
        self.variables = {}
        self.call = self.compiled(self.clip)

    def compiled(self, function):
        return function

    def clip(self, grads, variables):
        return [grad for grad, _ in self.clipper(zip(grads, variables, strict=True))]

    def step(self, keys, grads, weights):
        import tensorflow as tf

        def given(grad):
            if isinstance(grad, Sparse):
                return tf.IndexedSlices(*map(tf.constant, (grad.values, grad.indices, grad.shape)))
            return None if grad is None else tf.constant(grad)

        def returned(grad):
            if isinstance(grad, tf.IndexedSlices):
                rows = tf.convert_to_tensor(grad).numpy()
                return Sparse(list(range(len(rows))), rows, rows.shape)
            return None if grad is None else np.asarray(grad)

        for key, weight in zip(keys, weights, strict=True):
            if key in self.variables:
                self.variables[key].assign(weight)
            else:
                self.variables[key] = tf.Variable(weight, name=str(key).replace(".", "/"))
        clipped = self.call([given(g) for g in grads], [self.variables[key] for key in keys])
        return [returned(grad) for grad in clipped]


class TensorFlowGraph(TensorFlow):
    name = "tf-function"
    sees_decisions = jit_compile = False

    def compiled(self, function):
        import tensorflow as tf

        return tf.function(function, jit_compile=self.jit_compile)


class TensorFlowXla(TensorFlowGraph):
    name = "tf-xla"
    jit_compile = True


ALL = [
    NumPy,
    Torch,
    TorchAccelerator,
    TorchCompiled,
    Jax,
    JaxJit,
    TensorFlow,
    TensorFlowGraph,
    TensorFlowXla,
]
ONE_EACH = [NumPy, Torch, JaxJit, TensorFlowGraph]
SPARSE = [driver for driver in ALL if driver.sparse]


def only(chosen):
    """Run a test that takes `make` on these drivers alone."""
    import pytest

    return pytest.mark.parametrize("make", chosen, ids=lambda driver: driver.name)
