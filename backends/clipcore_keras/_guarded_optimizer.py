"""The part of the guard that runs inside the compiled step: `guard.optimizer`.

It is a `ClippedOptimizer` with a few more variables. Through them the host sets a factor on the
learning rate, and learns what the optimizer did. It also saves the guard's log with the model.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from clipcore import Rule, StateError
from clipcore._engine._state import State
from clipcore._errors import warn
from clipcore._guard._compiled._programs import (
    choose_fingerprint_inputs,
    compute_fingerprint,
    compute_lr_factor,
    compute_norm_changes,
)
from clipcore._guard._log import GuardLog, SavedGuard
from clipcore._guard._settings import is_default_rule
from clipcore._types import Tensor
from clipcore_keras._engine import Action, ClipperHandle, Variables, is_float
from clipcore_keras._internals import Optimizer
from clipcore_keras._optimizer import ClippedOptimizer, read_json, write_json
from clipcore_keras._transformer import GradientTransformer


@keras.saving.register_keras_serializable("clipcore")
class GuardedOptimizer(ClippedOptimizer):
    """The class of `Guard.optimizer`. Users' `.keras` files name it."""

    _always_needs_old_weights = True

    def __init__(
        self,
        inner_optimizer: Optimizer,
        gradient_transformers: Sequence[GradientTransformer | Rule],
        name: str | None = None,
    ) -> None:
        super().__init__(inner_optimizer, gradient_transformers, name)
        self._log = GuardLog()
        self._load_count = 0
        """The number of checkpoints loaded. Each starts a new run, with snapshots of its own."""
        self._is_rule_explicit = True
        self._recovers = True
        self._limits_lr = True
        self._has_callback = False
        """True if the guard is among the callbacks of the present `fit`."""

    def _build_extra_variables(self, weights: Variables) -> None:
        def add(name: str, shape: tuple[int, ...], start: str, dtype: str) -> keras.Variable:
            return self.add_variable(shape, start, dtype, aggregation="none", name=f"guard_{name}")

        # `StatPositions` describes these. Users' checkpoints depend on their names and order.
        dtype = self._engine.choose_state_dtype(weights)
        self._rate = add("rate", (), "ones" if self._load_count else "zeros", "float32")
        self._fall = add("fall", (), "zeros", "float32")
        self._rate_factor = add("rate_factor", (), "ones", dtype)
        self._norm_changes = add("weight_norms", (len(weights),), "zeros", dtype)
        self._fingerprint_changes = add("leaps", (), "zeros", "int")

    def _get_extra_variables(self) -> Variables:
        """Return the guard's variables, in the order of the fields of `StatPositions`."""
        changes = [self._norm_changes, self._fingerprint_changes]
        return [self._rate, self._rate_factor, *changes, self._fall]

    def _get_fingerprint_inputs(self) -> Variables:
        variables = self.inner_optimizer.variables
        shapes = {i: variable.shape for i, variable in enumerate(variables) if is_float(variable)}
        return [variables[i] for i in choose_fingerprint_inputs(shapes)]

    def _compute_fingerprint(self) -> Tensor:
        return compute_fingerprint(ops, [*map(self._engine.read, self._get_fingerprint_inputs())])

    def _update_and_bound(
        self,
        update: Action,
        bounds: Sequence[ClipperHandle],
        weights: Variables,
        old: list[Tensor],
        grads: list[Tensor],
    ) -> None:
        inner = self.inner_optimizer
        # The first part of a `MultiOptimizer` stands for all.
        lr = ops.cast(getattr(inner, "optimizers", [inner])[0].learning_rate, "float32")
        old_fingerprint = self._compute_fingerprint()
        update()
        change = self._compute_fingerprint() - old_fingerprint
        self._fingerprint_changes.assign_add(ops.cast(change, self._fingerprint_changes.dtype))
        self._engine.run_uncompiled(lambda: self._scale_and_bound(bounds, weights, old, grads))
        self._rate.assign(lr)

    def _scale_and_bound(
        self,
        bounds: Sequence[ClipperHandle],
        weights: Variables,
        old: list[Tensor],
        grads: list[Tensor],
    ) -> None:
        """Scale the update by the factor on the learning rate, bound it, and measure the result."""
        engine = self._engine
        # As a `State`, the variables are read in the form that the core's kernels take.
        history = {"norm_changes": self._norm_changes, "lr": self._rate}
        variables = State(self._fingerprint_changes, self._rate_factor, history)
        core_ops, (_, factor, values, *_) = engine.read_state(variables)
        if self._limits_lr:
            factor = compute_lr_factor(core_ops.xp, factor, values["lr"])
        factors = core_ops.xp.zeros_like(values["norm_changes"]) + factor
        engine.adjust(weights, old, lambda new: core_ops.kernels.shrink_changes(new, old, factors))
        for clipper in bounds:
            engine.bound(clipper, weights, old)
        if self._limits_lr:
            self._fall.assign(self._predict_fall(weights, old, grads) / ops.cast(factor, "float32"))

        one = ops.ones((1,), "float32")  # It also stands in for the weights that had no gradient.
        pairs = list(zip(weights, old, strict=True))
        before = [one if start is None else start for _, start in pairs]
        after = [one if start is None else engine.read(weight) for weight, start in pairs]
        changes = compute_norm_changes(ops, before, after, one)
        self._norm_changes.assign_add(ops.cast(changes, self._norm_changes.dtype))

    def _predict_fall(self, weights: Variables, old: list[Tensor], grads: list[Tensor]) -> Tensor:
        """Return how far the update lowers the loss, to first order."""
        fall = ops.zeros((), "float32")
        for weight, start, grad in zip(weights, old, grads, strict=True):
            if start is not None:
                change = ops.cast(start - self._engine.read(weight), "float32")
                dense = ops.cast(ops.convert_to_tensor(grad, sparse=False), "float32")
                fall = fall + ops.sum(change * dense)
        return fall

    def finalize_variable_values(self, var_list: Variables) -> None:
        super().finalize_variable_values(var_list)
        had_callback, self._has_callback = self._has_callback, False
        if self._recovers and not had_callback:
            warn(
                "the guard was not among fit's callbacks, so the run could not roll back: pass "
                "callbacks=[guard]. For a loaded model, that is Guard(model.optimizer)"
            )

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        write_json(store, "guard", self._dump_guard(None))

    def _dump_guard(self, clipper_state: object) -> dict[str, Any]:
        return SavedGuard(repr(self._clippers[0].rule), clipper_state, self._log).dump()

    def load_own_variables(self, store: Any) -> None:
        saved = SavedGuard.load(read_json(store, "guard") if "guard" in set(store.keys()) else None)
        is_same_rule = saved.rule_text in (None, repr(self._clippers[0].rule))
        if not (self._is_rule_explicit or is_same_rule or is_default_rule(saved.rule_text)):
            raise StateError(
                f"the saved guard ran {saved.rule_text}, and a file of weights cannot change its "
                "optimizer's rule: pass that rule, or the one that you want, to Guard"
            )
        super().load_own_variables(store)
        self._log = saved.log
        self._load_count += 1
        if self.built:  # Only a learning rate of 0 makes the next step count as a run's first.
            self._rate.assign(0.0 if self._log.record.limit.is_probing() else 1.0)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "recovers": self._recovers, "limits_rate": self._limits_lr}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> ClippedOptimizer:
        optimizer = super().from_config(config, custom_objects)
        optimizer._recovers = config["recovers"]
        optimizer._limits_lr = config.get("limits_rate", True)
        return optimizer
