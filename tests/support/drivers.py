"""Every adapter and compiled mode behind one interface: NumPy arrays in, NumPy arrays out."""

import importlib.util
import os
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import clipcore

bfloat16 = ml_dtypes.bfloat16


def f32(*values):
    return np.array(values, np.float32)


class Sparse(NamedTuple):
    """A gradient with only some rows. Drivers return one with every row present."""

    indices: list
    values: np.ndarray
    shape: tuple


class Driver:
    """Clips NumPy gradients through one adapter. A subclass provides `name` and `step`.

    Attributes:
        is_slow: The driver compiles, or is slow to call. CI runs each case on one such driver, and
            on all the others.
        outputs_first: Weights have their output axis first.
        sparse: The driver takes `Sparse` gradients.
        sees_decisions: The host reads every step's result, and so can warn and raise at once.
        matches_names: Saved per-tensor state is matched by name.
        has_optimizer: The driver can skip, and `skipped` says if it skipped the last step.
    """

    is_slow = False
    outputs_first = False
    sparse = False
    sees_decisions = False
    matches_names = True
    has_optimizer = False

    def __call__(self, grads, params=None):
        self.is_dict = isinstance(grads, dict)
        keys = list(grads) if self.is_dict else list(range(len(grads)))
        self.last_weights = getattr(self, "last_weights", {})
        for key in keys:
            grad = grads[key]
            if params is not None:
                self.last_weights[key] = params[key]
            elif isinstance(grad, Sparse):
                self.last_weights[key] = np.zeros(grad.shape, grad.values.dtype)
            elif grad is not None:
                self.last_weights[key] = np.zeros_like(grad)
        weights = [self.last_weights.get(key, f32(0)) for key in keys]
        clipped = self.step(keys, [grads[key] for key in keys], weights)
        return dict(zip(keys, clipped, strict=True)) if self.is_dict else clipped

    def feed(self, norms):
        """Clip one-element gradients, and return what comes out."""
        return [float(self([f32(norm)])[0][0]) for norm in norms]

    def container(self, keys, items):
        return dict(zip(keys, items, strict=True)) if self.is_dict else list(items)

    def metrics(self):
        return self.clipper.metrics()

    def events(self):
        return self.clipper.events()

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
    """Runs the code for an accelerator on CPU tensors."""

    name = "torch-accelerator"

    def call(self, params):
        from clipcore_torch._compute import accelerator_ops

        with mock.patch("clipcore_torch._params._tensors.select_ops", accelerator_ops):
            return self.clipper(params)


class TorchAttached(Torch):
    name = "torch-attach"
    has_optimizer = True
    optimizer = None

    def call(self, params):
        import torch

        if self.optimizer is None:
            self.optimizer = torch.optim.SGD(params, lr=0.0, momentum=0.5)
            self.clipper.attach(self.optimizer)
        self.optimizer.state.clear()
        self.optimizer.step()
        self.skipped = not self.optimizer.state
        return torch.zeros(())


class TorchCompiled(Torch):
    """Traces as `torch.compile` does. PyTorch's own tests add Inductor's code generation."""

    name = "torch-compile"
    is_slow = True
    sparse = sees_decisions = False
    backend = "aot_eager"

    def __init__(self, rule):
        import torch

        super().__init__(rule)
        torch.compiler.reset()
        self.call = torch.compile(self.call, fullgraph=True, backend=self.backend)


class Jax(Driver):
    name = "jax"
    is_slow = True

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

    def events(self):
        import clipcore_jax

        return clipcore_jax.events(self.rule, self.state, self.params)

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


class JaxWrap(JaxJit):
    name = "jax-wrap"
    has_optimizer = True

    def __init__(self, rule):
        import optax

        import clipcore_jax

        super().__init__(clipcore.no_op())
        self.rule, self.tx = rule, clipcore_jax.wrap(optax.scale_by_schedule(lambda _: 1), rule)
        self.update = self.compiled(self.tx.update)

    def step(self, keys, grads, weights):
        before = 0 if self.state is None else int(self.state.inner_state.count)
        clipped = super().step(keys, grads, weights)
        self.skipped = int(self.state.inner_state.count) == before
        return clipped


class TensorFlow(Driver):
    name = "tf"
    is_slow = True
    sparse = sees_decisions = True
    matches_names = False

    def __init__(self, rule):
        import clipcore_tensorflow

        self.clipper = clipcore_tensorflow.GradientTransformer(rule)
        self.variables = {}
        self.trace_anew()

    def trace_anew(self):
        self.call = self.compiled(self.clip)

    def compiled(self, function):
        return function

    def clip(self, grads, variables):
        return [grad for grad, _ in self.clipper(zip(grads, variables, strict=True))]

    def step(self, keys, grads, weights):
        import tensorflow as tf

        def to_tensorflow(grad):
            if isinstance(grad, Sparse):
                return tf.IndexedSlices(*map(tf.constant, (grad.values, grad.indices, grad.shape)))
            return None if grad is None else tf.constant(grad)

        def from_tensorflow(grad):
            if isinstance(grad, tf.IndexedSlices):
                rows = tf.convert_to_tensor(grad).numpy()
                return Sparse(list(range(len(rows))), rows, rows.shape)
            return None if grad is None else np.asarray(grad)

        for key, weight in zip(keys, weights, strict=True):
            if key in self.variables:
                self.variables[key].assign(weight)
            else:
                self.variables[key] = tf.Variable(weight, name=str(key).replace(".", "/"))
        clipped = self.call(
            [to_tensorflow(g) for g in grads], [self.variables[key] for key in keys]
        )
        return [from_tensorflow(grad) for grad in clipped]


class TensorFlowGraph(TensorFlow):
    name = "tf-function"
    sees_decisions = jit_compile = False

    def compiled(self, function):
        import tensorflow as tf

        return tf.function(function, jit_compile=self.jit_compile)


class TensorFlowXla(TensorFlowGraph):
    name = "tf-xla"
    jit_compile = True


class Keras(Driver):
    """Runs on whichever back end Keras has. A skipped step returns the gradients as they came."""

    name = "keras"
    is_slow = True
    backend = os.environ.get("KERAS_BACKEND", "tensorflow")
    has_optimizer = True
    matches_names = False
    sees_decisions = backend == "torch"  # The others are compiled, as in `fit`.

    def __init__(self, rule):
        import clipcore_keras

        self.clipper = clipcore_keras.GradientTransformer(rule)
        self.optimizer, self.assigned = None, {}

    def build(self, keys, weights):
        import keras

        import clipcore_keras

        class StoresGradients(keras.optimizers.Optimizer):
            def build(self, variables):
                super().build(variables)
                self.gradients = [
                    self.add_variable_from_reference(v, "gradient") for v in variables
                ]

            def update_step(self, gradient, variable, learning_rate):
                self.assign(self.gradients[self._get_variable_index(variable)], gradient)

        self.variables = {
            key: keras.Variable("zeros", weight.shape, weight.dtype.name, name=str(key))
            for key, weight in zip(keys, weights, strict=True)
        }
        optimizer = clipcore_keras.ClippedOptimizer(StoresGradients(0.0), [self.clipper])
        optimizer.build(self.variables.values())
        self.optimizer = optimizer
        if self.backend != "torch":
            self.trace_anew()

    def trace_anew(self):
        if self.backend == "jax":
            import jax

            self.traced = jax.jit(lambda *arguments: self.optimizer.stateless_apply(*arguments))
        else:
            import tensorflow as tf

            variables = list(self.variables.values())
            self.traced = tf.function(lambda grads: self.optimizer.apply(grads, variables))

    def apply(self, grads, variables):
        if self.backend == "torch":
            return self.optimizer.apply(grads, variables)
        if self.backend == "tensorflow":
            return self.traced(grads)
        slots = self.optimizer.variables
        weights, values = self.traced([v.value for v in slots], grads, [v.value for v in variables])
        for variable, value in zip([*slots, *variables], [*values, *weights], strict=True):
            variable.assign(value)

    def step(self, keys, grads, weights):
        import keras

        if self.optimizer is None:
            self.build(keys, weights)
        convert = to_torch if self.backend == "torch" else keras.ops.convert_to_tensor
        read = from_torch if self.backend == "torch" else np.asarray
        for key, weight in zip(keys, weights, strict=True):
            if weight is not self.assigned.get(key) and (weight.any() or key in self.assigned):
                self.variables[key].assign(convert(weight))
                self.assigned[key] = weight
        inner = self.optimizer.inner_optimizer
        before = int(inner.iterations.numpy())
        self.apply(
            [g if g is None else convert(g) for g in grads], [self.variables[k] for k in keys]
        )
        self.skipped = int(inner.iterations.numpy()) == before
        if self.skipped:
            return grads
        stored = dict(zip(self.variables, inner.gradients, strict=True))
        values = (keras.ops.stop_gradient(stored[key].value) for key in keys)
        return [g if g is None else read(v).copy() for g, v in zip(grads, values, strict=True)]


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
    Keras,
]
ONE_EACH = [NumPy, Torch, JaxJit, TensorFlowGraph, Keras]
WITH_OPTIMIZER = [TorchAttached, JaxWrap, Keras]
SPARSE = [driver for driver in ALL if driver.sparse]


def installed():
    """Return the drivers of `ONE_EACH` that can run. Keras's other back ends are tested apart."""
    needs = {Torch: "torch", JaxJit: "optax", TensorFlowGraph: "tensorflow"}
    return [d for d in ONE_EACH if d not in needs or importlib.util.find_spec(needs[d])]


def all_but(*left_out, among=ALL):
    return only([driver for driver in among if driver not in left_out])


def only(selected):
    """Run a test that takes `make` on these drivers alone."""
    import pytest

    return pytest.mark.parametrize("make", selected, ids=lambda driver: driver.name)
