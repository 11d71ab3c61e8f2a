"""`clip_update` written out from the docs, and each adapter training with plain SGD."""

from unittest import mock

import numpy as np

from drivers import Keras, from_torch, to_torch


class ByHand:
    """The bound in NumPy. A call takes the weights before and after a step, and bounds them."""

    def __init__(self, ratio="auto", exclude=(), adaptive=False):
        self.ratio, self.exclude, self.adaptive = ratio, exclude, adaptive
        self.slack, self.cut_steps = {}, {}
        self.was_zero, self.far_over = set(), {}
        self.bounded_steps = 0

    def __call__(self, before, after):
        bounded, self.update_ratio, is_bounded = dict(after), 0, False
        for name in set(before).difference(self.exclude):
            weight = np.asarray(before[name], float)
            change = np.asarray(after[name], float) - weight
            size, moved = (np.sqrt(np.mean(a**2)) for a in (weight, change))
            if not 0 < moved < np.inf:
                bounded[name] = weight
                continue
            if size < 1e-4:
                self.was_zero.add(name)
            is_free = name in self.was_zero or weight.squeeze().ndim < 2
            update_ratio = moved / max(size, 0.1 if is_free else 0.01)
            far = self.far_over.get(name, 0)
            allowed = 0.02 * 0.5**far if self.ratio == "auto" else self.ratio
            slack = self._slack(name, weight, -change) if self.adaptive else 1
            allowed *= slack
            self.far_over[name] = 0.98 * far + 0.02 * (update_ratio > 0.06 * slack)
            self.update_ratio = max(self.update_ratio, update_ratio)
            if update_ratio > allowed:
                bounded[name], is_bounded = weight + change * allowed / update_ratio, True
                self.cut_steps[name] = bounded[name] - weight
        self.bounded_steps += is_bounded
        return bounded

    def _slack(self, name, weight, gradient):
        """Update a tensor's slack. This assumes plain SGD, whose change shows the gradient."""
        factor = 0.98
        if (step := self.cut_steps.pop(name, None)) is not None:
            agrees = np.vdot(step, weight) * np.vdot(gradient, weight) < 0
            factor = 1.2 if agrees else 1.2**-4
        self.slack[name] = max(self.slack.get(name, 1) * factor, 1)
        return self.slack[name]


def bound_by_hand(optimizer, model, ratio="auto"):
    """Give a PyTorch optimizer the bound of `ByHand`, with hooks."""
    import torch

    by_hand, before = ByHand(ratio), {}

    def weights():
        return {name: p.detach().numpy().copy() for name, p in model.named_parameters()}

    def apply_bound(*_):
        for name, value in by_hand(before, weights()).items():
            model.get_parameter(name).data.copy_(torch.as_tensor(value))

    optimizer.register_step_pre_hook(lambda *_: before.update(weights()))
    optimizer.register_step_post_hook(apply_bound)
    return optimizer


class Run:
    """Trains some weights with SGD in one adapter. `step` returns the new weights."""

    sees_decisions = False

    def metrics(self):
        return self.clipper.metrics()

    def state_dict(self):
        return self.clipper.state_dict()

    def load_state_dict(self, saved):
        self.clipper.load_state_dict(saved)


class Torch(Run):
    name = "torch"
    sees_decisions = True

    def __init__(self, rule, weights, lr=1.0):
        import torch

        import clipcore_torch

        self.model = torch.nn.ParameterDict({name: to_torch(w) for name, w in weights.items()})
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr)
        self.clipper = clipcore_torch.Clipper(rule)
        self.clipper.attach(self.optimizer, self.model)

    def step(self, grads):
        for name, param in self.model.items():
            param.grad = None if grads[name] is None else to_torch(grads[name])
        self.optimizer.step()
        return {name: from_torch(param.detach().clone()) for name, param in self.model.items()}


class TorchInBatches(Torch):
    """Bounds a few tensors at a time, as for a large model, with the code for an accelerator."""

    name = "torch-accelerator"

    def step(self, grads):
        from clipcore_torch._compute import accelerator_ops

        with (
            mock.patch("clipcore_torch._params._tensors.select_ops", accelerator_ops),
            mock.patch("clipcore_torch._attach._bounding._SMALLEST_BATCH", 1),
        ):
            return super().step(grads)


class Jax:
    name = "jax-jit"
    sees_decisions = False

    def __init__(self, rule, weights, lr=1.0):
        import jax
        import optax

        import clipcore_jax

        self.rule, self.weights = rule, weights
        tx = clipcore_jax.wrap(optax.sgd(lr), rule)
        self.state = tx.init(weights)

        @jax.jit
        def step(grads, state, weights):
            updates, state = tx.update(grads, state, weights)
            return optax.apply_updates(weights, updates), state

        self.compiled = step

    def step(self, grads):
        grads = {n: np.zeros_like(self.weights[n]) if g is None else g for n, g in grads.items()}
        self.weights, self.state = self.compiled(grads, self.state, self.weights)
        return {name: np.asarray(self.weights[name]) for name in grads}

    def metrics(self):
        import clipcore_jax

        return {name: value.item() for name, value in clipcore_jax.metrics(self.state).items()}

    def state_dict(self):
        import clipcore_jax

        return clipcore_jax.state_dict(self.rule, self.state, self.weights)

    def load_state_dict(self, saved):
        import clipcore_jax

        self.state = clipcore_jax.load_state_dict(self.rule, self.state, saved, self.weights)


class KerasSgd(Run):
    name = "keras"
    sees_decisions = Keras.sees_decisions

    def __init__(self, rule, weights, lr=1.0):
        import keras

        import clipcore_keras

        self.convert = to_torch if Keras.backend == "torch" else keras.ops.convert_to_tensor
        self.driver = driver = Keras(rule)
        self.clipper = driver.clipper
        driver.variables = {
            name: keras.Variable(self.convert(weight), dtype=weight.dtype.name, name=name)
            for name, weight in weights.items()
        }
        driver.optimizer = clipcore_keras.ClippedOptimizer(keras.optimizers.SGD(lr), [self.clipper])
        driver.optimizer.build(driver.variables.values())
        if Keras.backend != "torch":
            driver.trace_anew()

    def step(self, grads):
        import keras

        variables = self.driver.variables
        tensors = [None if grads[name] is None else self.convert(grads[name]) for name in variables]
        self.driver.apply(tensors, list(variables.values()))
        read = from_torch if Keras.backend == "torch" else np.asarray
        return {n: read(keras.ops.stop_gradient(v.value)).copy() for n, v in variables.items()}


ALL = [Torch, TorchInBatches, Jax, KerasSgd]
