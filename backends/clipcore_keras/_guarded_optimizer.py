"""The guard's optimizer: it applies a factor to the learning rate, and saves the guard's log."""

import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from clipcore import Rule, StateError
from clipcore._engine._state import State
from clipcore._errors import warn
from clipcore._guard._log import GuardLog, SavedGuard
from clipcore._guard._programs import factor_of_step, fingerprint, fingerprinted, vector_of_norms
from clipcore._types import Tensor
from clipcore_keras._engine import Action, Job, Variables
from clipcore_keras._internals import Optimizer
from clipcore_keras._optimizer import ClippedOptimizer, read_json
from clipcore_keras._tensors import is_float
from clipcore_keras._transformer import GradientTransformer


@keras.saving.register_keras_serializable("clipcore")
class GuardedOptimizer(ClippedOptimizer):
    """What `Guard.optimizer` is. Users' `.keras` files name it."""

    _needs_old_weights = True

    def __init__(
        self,
        inner_optimizer: Optimizer,
        gradient_transformers: Sequence[GradientTransformer | Rule],
        name: str | None = None,
    ) -> None:
        super().__init__(inner_optimizer, gradient_transformers, name)
        self._log = GuardLog()
        self._loads = 0
        self._has_own_rule = True
        self._needs_its_guard = True
        self._limits_rate = True
        self._is_watched = False

    def _build_own(self, variables: Variables) -> None:
        def variable(name: str, shape: tuple[int, ...], start: str, dtype: str) -> keras.Variable:
            return self.add_variable(shape, start, dtype, aggregation="none", name=f"guard_{name}")

        dtype = self._engine.state_dtype(variables)
        self._rate = variable("rate", (), "ones" if self._loads else "zeros", "float32")
        self._fall = variable("fall", (), "zeros", "float32")
        self._rate_factor = variable("rate_factor", (), "ones", dtype)
        # These two are described in `Places`. Their names are part of users' checkpoints.
        self._norm_changes = variable("weight_norms", (len(variables),), "zeros", dtype)
        self._fingerprint_changes = variable("leaps", (), "zeros", "int")

    def _variables_of_update(self) -> Variables:
        own = [self._rate, self._rate_factor, self._norm_changes, self._fingerprint_changes]
        return [*own, self._fall]

    def _fingerprinted(self) -> Variables:
        own = self.inner_optimizer.variables
        return [
            own[i] for i in fingerprinted({i: v.shape for i, v in enumerate(own) if is_float(v)})
        ]

    def _update_and_bound(
        self,
        update: Action,
        jobs: Sequence[Job],
        weights: Variables,
        before: list[Tensor],
        grads: list[Tensor],
    ) -> None:
        inner = self.inner_optimizer
        first = getattr(inner, "optimizers", [inner])[0]
        rate = keras.ops.cast(first.learning_rate, "float32")
        engine = self._engine
        mark = fingerprint(keras.ops, [*map(engine.read, self._fingerprinted())])
        update()
        mark = fingerprint(keras.ops, [*map(engine.read, self._fingerprinted())]) - mark
        self._fingerprint_changes.assign_add(keras.ops.cast(mark, self._fingerprint_changes.dtype))
        engine.outside_graphs_of_torch(lambda: self._slow_and_bound(jobs, weights, before, grads))
        self._rate.assign(rate)

    def _slow_and_bound(
        self, jobs: Sequence[Job], weights: Variables, before: list[Tensor], grads: list[Tensor]
    ) -> None:
        engine = self._engine
        own = State(
            self._fingerprint_changes,
            self._rate_factor,
            {"sums": self._norm_changes, "rate": self._rate},
        )
        ops, (_, factor, history, *_) = engine.opened(
            self._clippers[0]._job()._replace(variables=own)
        )
        if self._limits_rate:
            factor = factor_of_step(ops.xp, factor, history["rate"])
        factors = ops.xp.zeros_like(history["sums"]) + factor
        engine.move_back(
            weights, before, lambda new: ops.kernels.shrink_changes(new, before, factors)
        )
        for job in jobs:
            engine.bound(job, weights, before)
        if self._limits_rate:
            fall = self._predicted_fall(weights, before, grads)
            self._fall.assign(fall / keras.ops.cast(factor, "float32"))

        xp, one = keras.ops, keras.ops.ones((1,), "float32")
        pairs = list(zip(weights, before, strict=True))
        old = vector_of_norms(xp, [one if was is None else was for _, was in pairs], one)
        new = vector_of_norms(xp, [one if was is None else engine.read(w) for w, was in pairs], one)
        changes = xp.where(xp.isfinite(new - old), new - old, 0.0)
        self._norm_changes.assign_add(xp.cast(changes, self._norm_changes.dtype))

    def _predicted_fall(
        self, weights: Variables, before: list[Tensor], grads: list[Tensor]
    ) -> Tensor:
        xp = keras.ops
        fall = xp.zeros((), "float32")
        for weight, old, grad in zip(weights, before, grads, strict=True):
            if old is not None:
                change = xp.cast(old - self._engine.read(weight), "float32")
                fall = fall + xp.sum(
                    change * xp.cast(xp.convert_to_tensor(grad, sparse=False), "float32")
                )
        return fall

    def finalize_variable_values(self, var_list: Variables) -> None:
        super().finalize_variable_values(var_list)
        was_watched = self._is_watched
        self._is_watched = False
        if self._needs_its_guard and not was_watched:
            warn(
                "the guard was not among fit's callbacks, so the run could not roll back: pass "
                "callbacks=[guard]. For a loaded model, that is Guard(model.optimizer)"
            )

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["guard"] = np.frombuffer(json.dumps(self._dump(None)).encode(), np.uint8)

    def _dump(self, of_clipper: object) -> dict[str, Any]:
        return SavedGuard(repr(self._clippers[0].rule), of_clipper, self._log).dump()

    def load_own_variables(self, store: Any) -> None:
        saved = SavedGuard.load(read_json(store, "guard") if "guard" in set(store.keys()) else None)
        if not self._has_own_rule and saved.rule_text not in (None, repr(self._clippers[0].rule)):
            raise StateError(
                f"the saved guard ran {saved.rule_text}, and a file of weights cannot change its "
                "optimizer's rule: pass that rule, or the one that you want, to Guard"
            )
        super().load_own_variables(store)
        self._log = saved.log
        self._loads += 1
        if self.built:  # A resumed run's next step is not its first.
            self._rate.assign(float(not self._log.record.limit.is_probing()))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "recovers": self._needs_its_guard,
            "limits_rate": self._limits_rate,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> ClippedOptimizer:
        optimizer = super().from_config(config, custom_objects)
        optimizer._needs_its_guard = config["recovers"]
        optimizer._limits_rate = config.get("limits_rate", True)
        return optimizer
