"""The public `ClippedOptimizer`, which clips before a stock optimizer steps.

A step goes through `apply`: it aggregates and unscales the gradients, accumulates them, runs each
clipper, steps the stock optimizer unless a clipper skips, and bounds the update. The `Engine` of
the back end does whatever differs between TensorFlow, JAX and PyTorch.
"""

import functools
import json
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from clipcore import Array, Rule, StateError
from clipcore._engine._step import SCHEDULE_FREE_MESSAGE
from clipcore._errors import warn
from clipcore._types import Tensor
from clipcore_keras._accumulation import Accumulation, delay_averaging, is_overwritten
from clipcore_keras._config import from_json, to_json
from clipcore_keras._engine import Action, ClipperHandle, Variables
from clipcore_keras._internals import (
    ExposesInnerAverages,
    Optimizer,
    get_built_variables,
    get_variable_indices,
)
from clipcore_keras._transformer import GradientTransformer, make_engine


@keras.saving.register_keras_serializable("clipcore")
class ClippedOptimizer(ExposesInnerAverages, keras.optimizers.Optimizer):  # type: ignore[misc]
    """Runs rules on the aggregated, unscaled and accumulated gradients, once an optimizer step.

    A skipped step leaves the weights, the slots and `iterations` as they were, and drops all of its
    micro-batches. Schedules, `use_ema` and `jit_compile` work as without it. A `LossScaleOptimizer`
    goes outside, as `compile` puts it, and drops an overflow before any rule sees it. One norm
    covers all parts of a `MultiOptimizer`. On PyTorch, a variable's `.grad` is clipped in place.

    Args:
        inner_optimizer: A stock optimizer. Its `gradient_accumulation_steps` and
            `loss_scale_factor` are taken over, so do not use it on its own afterwards.
        gradient_transformers: Clippers such as `clipcore_keras.autoclip(10)`, or plain rules, to
            run in this order. The step is skipped if any of them asks for that.
        name: The optimizer's name in Keras.

    >>> import keras
    >>> import clipcore_keras
    >>> clip = clipcore_keras.clip_norm(2.5)
    >>> optimizer = clipcore_keras.ClippedOptimizer(keras.optimizers.SGD(1.0), [clip])
    >>> weight = keras.Variable([0.0, 0.0])
    >>> optimizer.apply([keras.ops.array([3.0, 4.0])], [weight])
    >>> weight.numpy().tolist(), clip.metrics()["norm"]
    ([-1.5, -2.0], 5.0)
    """

    _always_needs_old_weights = False
    """A subclass sets this to have `_update_and_bound` called even if no rule bounds updates."""

    def __init__(
        self,
        inner_optimizer: Optimizer,
        gradient_transformers: Sequence[GradientTransformer | Rule],
        name: str | None = None,
    ) -> None:
        _check_inner(inner_optimizer)
        clippers = _to_clippers(gradient_transformers)
        is_schedule_free = "ScheduleFree" in type(inner_optimizer).__name__
        if is_schedule_free and any(clipper._needs.update for clipper in clippers):
            warn(SCHEDULE_FREE_MESSAGE)
        scale = inner_optimizer.loss_scale_factor
        super().__init__(learning_rate=0.0, loss_scale_factor=scale, name=name)
        self._engine = make_engine()
        self._accumulation = None
        if inner_optimizer.gradient_accumulation_steps:
            self._accumulation = Accumulation(inner_optimizer)
        inner_optimizer.loss_scale_factor = None
        for clipper in clippers:
            clipper._has_optimizer = True
        self.inner_optimizer = inner_optimizer
        self._clippers = clippers

    @property
    def gradient_transformers(self) -> tuple[GradientTransformer, ...]:
        """The clippers, which hold the metrics and the history."""
        return tuple(self._clippers)

    def build(self, variables: Variables) -> None:
        if self.built:
            return
        variables = list(variables)
        self._engine.check_variables(variables)
        with self._engine.build_scope():
            if not self.inner_optimizer.built:
                self.inner_optimizer.build(variables)
            _check_parts(self.inner_optimizer)
            for i, clipper in enumerate(self._clippers):
                clipper._build(variables, self.add_variable, f"clipper_{i}")
            if self._accumulation:
                self._accumulation.build(self, variables)
            self._build_extra_variables(variables)
            super().build(variables)

    def _build_extra_variables(self, weights: Variables) -> None:
        """Let a subclass add variables."""

    def _get_extra_variables(self) -> Variables:
        """Return the variables that a subclass uses in `_update_and_bound`."""
        return []

    def apply(self, grads: Sequence[Tensor], trainable_variables: Variables | None = None) -> None:
        """Clip `grads` and update the variables, which default to those of `build`."""
        self._engine.run_step(lambda: self._apply(list(grads), trainable_variables))

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor, keras.Variable]]) -> Any:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def _apply(self, grads: list[Tensor], variables: Variables | None) -> None:
        if not grads:
            return
        if variables is None and not self.built:
            raise ValueError("pass the variables with their gradients, or call build() first")
        variables = list(get_built_variables(self) if variables is None else variables)
        self.build(variables)
        # From here on, the list of gradients has an entry for each of the built variables.
        by_index = self._index_gradients(grads, variables)
        weights = get_built_variables(self)
        grads = self._engine.aggregate([by_index.get(i) for i in range(len(weights))])
        if (scale := self.loss_scale_factor) is not None:
            grads = [
                grad if grad is None or is_overwritten(weight) else keras.ops.divide(grad, scale)
                for grad, weight in zip(grads, weights, strict=True)
            ]
        elif not self._accumulation:
            grads = self._engine.make_writable(grads, weights)
        step = functools.partial(self._clip_and_update, indices=list(by_index))
        if self._accumulation:
            self._accumulation.add(self._engine, grads, step, [*weights, *self.variables])
        else:
            step(grads)

    def _index_gradients(self, grads: list[Tensor], variables: Variables) -> dict[int, Tensor]:
        """Check the gradients, and return them by their variables' indices among the built ones."""
        if len(grads) != len(variables):
            raise ValueError(
                f"got {len(grads)} gradients for {len(variables)} variables"
                ": pass one for each, or None"
            )
        if all(grad is None for grad in grads):
            raise ValueError(
                "no variable has a gradient"
                ": does the loss depend on the variables that were passed?"
            )
        by_index: dict[int, Tensor] = {}
        indices = get_variable_indices(self, variables)
        for grad, variable, index in zip(grads, variables, indices, strict=True):
            if by_index.setdefault(index, grad) is not grad:
                raise ValueError(f"{variable.name!r} is listed with two gradients: add them first")
        return by_index

    def _clip_and_update(self, grads: list[Tensor], indices: list[int]) -> None:
        """Take one step. `indices` are those of the variables that the caller has passed."""
        engine, inner = self._engine, self.inner_optimizer
        weights = get_built_variables(self)
        clippable = [None if is_overwritten(w) else g for g, w in zip(grads, weights, strict=True)]
        get_clipped: Callable[[], list[Tensor]] = clippable.copy
        may_step: Array | bool | None = None  # It stays None if no clipper ever skips.
        for clipper in self._clippers:
            get_clipped, flag, _ = clipper._clip(get_clipped(), weights)
            if clipper._policy.may_stop:
                may_step = flag if may_step is None else operator.and_(may_step, flag)
        bounds = [clipper._get_handle() for clipper in self._clippers if clipper._needs.update]

        def update() -> None:
            clipped = get_clipped()
            final = [grads[i] if clipped[i] is None else clipped[i] for i in indices]
            step = functools.partial(engine.apply, inner, final, [weights[i] for i in indices])
            if not (bounds or self._always_needs_old_weights):
                step()
                return
            pairs = zip(clippable, weights, strict=True)
            old = [None if grad is None else engine.copy(weight) for grad, weight in pairs]
            with delay_averaging(inner):
                self._update_and_bound(step, bounds, weights, old, clipped)

        if may_step is None:
            update()
        else:
            states = [variable for clipper in bounds for variable in clipper.variables.arrays()]
            touched = [*weights, *inner.variables, *states, *self._get_extra_variables()]
            engine.run_if_likely(may_step, update, touched)

    def _update_and_bound(
        self,
        update: Action,
        bounds: Sequence[ClipperHandle],
        weights: Variables,
        old: list[Tensor],
        grads: list[Tensor],
    ) -> None:
        """Run the stock optimizer's `update`, and bound how far it moves the weights from `old`.

        Args:
            bounds: The clippers that bound updates.
            grads: The clipped gradients, which only a subclass needs.
        """
        update()
        engine = self._engine
        for clipper in bounds:
            engine.run_uncompiled(functools.partial(engine.bound, clipper, weights, old))

    # Keras's trainers and callbacks use the members below, which forward to the stock optimizer.

    @property
    def variables(self) -> list[keras.Variable]:
        return [*super().variables, *self.inner_optimizer.variables]

    @property
    def iterations(self) -> keras.Variable:
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> Any:
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.inner_optimizer.learning_rate = value
        if self._accumulation:
            self._accumulation.adapt_schedule()

    @property
    def optimizers(self) -> Any:
        """The parts of a `MultiOptimizer`. For any other optimizer it raises `AttributeError`."""
        return self.inner_optimizer.optimizers

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Variables) -> None:
        self.inner_optimizer.finalize_variable_values(var_list)
        # `fit` ends with this call. Without `ClipMetrics` the host has seen no step until now, and
        # reading the metrics gives the warnings that are due.
        for clipper in self._clippers:
            clipper.metrics()

    def set_weights(self, weights: Sequence[Any]) -> None:
        count = len(super().variables)
        super().set_weights(weights[:count])
        self.inner_optimizer.set_weights(weights[count:])

    # The methods below save only the clippers. Keras finds the stock optimizer as an attribute.

    def save_own_variables(self, store: Any) -> None:
        # As JSON, a history is checked on loading, and survives changes to its arrays' layout.
        write_json(store, "clippers", [clipper.state_dict() for clipper in self._clippers])
        write_json(store, "variables", self._clippers[0]._describe_variables())
        for key, variable in self._get_accumulators().items():
            store[key] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        keys = set(store.keys())
        if "clippers" not in keys:
            raise StateError(
                "the file holds no ClippedOptimizer's state: load the weights before compile()"
            )
        states = read_json(store, "clippers")
        if not isinstance(states, list) or len(states) != len(self._clippers):
            raise StateError(
                f"the file's state is not that of {len(self._clippers)} clipper(s)"
                ": load the weights before compile, to start without it"
            )
        variables = read_json(store, "variables") if "variables" in keys else None
        for clipper, saved in zip(self._clippers, states, strict=True):
            clipper._load_from_file(saved, variables)
        accumulators = self._get_accumulators()
        # The keys differ if layers were frozen, or the optimizer was saved before its first step.
        if set(accumulators) == {key for key in keys if key.startswith("accumulated_")}:
            for key, variable in accumulators.items():
                variable.assign(store[key])

    def _get_accumulators(self) -> dict[str, keras.Variable]:
        variables = self._accumulation.variables if self._accumulation else []
        return {f"accumulated_{i}": variable for i, variable in enumerate(variables)}

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.inner_optimizer)
        inner["config"]["loss_scale_factor"] = self.loss_scale_factor
        if self._accumulation:
            self._accumulation.restore_config(inner["config"])
        rules = [to_json(clipper.rule) for clipper in self._clippers]
        return {
            "name": self.name,
            "inner_optimizer": inner,
            "gradient_transformers": rules,
            "max_skipped_steps": [clipper.max_skipped_steps for clipper in self._clippers],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ClippedOptimizer":
        inner = keras.saving.deserialize_keras_object(config["inner_optimizer"], custom_objects)
        rules = from_json(config["gradient_transformers"], custom_objects)
        optimizer = cls(inner, rules, config["name"])
        max_skipped = config.get("max_skipped_steps", ())
        for i, clipper in enumerate(optimizer.gradient_transformers):
            clipper._is_from_file = True
            if max_skipped:
                clipper.max_skipped_steps = max_skipped[i]
        return optimizer

    def __repr__(self) -> str:
        inner = type(self.inner_optimizer).__name__
        return f"{type(self).__name__}({inner}, {list(self._clippers)!r})"


def write_json(store: Any, key: str, data: object) -> None:
    """Put JSON data into a Keras store, which holds only arrays."""
    store[key] = np.frombuffer(json.dumps(data).encode(), np.uint8)


def read_json(store: Any, key: str) -> Any:
    try:
        return json.loads(np.asarray(store[key]).tobytes())
    except ValueError as error:
        raise StateError(f"damaged state: the file's entry is not JSON: {error}") from None


def _check_inner(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            f"inner_optimizer must be a Keras 3 optimizer such as Adam(), got {optimizer!r}"
        )
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise ValueError(
            "the rules would see scaled gradients: write LossScaleOptimizer(ClippedOptimizer(...))"
        )
    if isinstance(optimizer, ClippedOptimizer):
        raise ValueError("list all the rules in one ClippedOptimizer's gradient_transformers")
    for setting in ("clipnorm", "global_clipnorm", "clipvalue"):
        if (value := getattr(optimizer, setting)) is not None:
            warn(f"the optimizer's own {setting}={value} clips again after the rules: remove it")
    _check_parts(optimizer)


def _check_parts(optimizer: Optimizer) -> None:
    if any(part.gradient_accumulation_steps for part in getattr(optimizer, "optimizers", ())):
        raise ValueError(
            "gradient_accumulation_steps inside a MultiOptimizer would accumulate after clipping: "
            "wrap each of its optimizers instead"
        )


def _to_clippers(rules: object) -> list[GradientTransformer]:
    if not isinstance(rules, (list, tuple)) or not rules:
        raise ValueError(
            "gradient_transformers must be a list such as [clipcore_keras.autoclip(10)], "
            f"got {rules!r}"
        )
    clippers = [r if isinstance(r, GradientTransformer) else GradientTransformer(r) for r in rules]
    for clipper in clippers:
        if clipper._has_optimizer or clippers.count(clipper) > 1:
            raise ValueError(
                f"{clipper!r} is in use already, and its history lives in one optimizer's "
                "variables: pass a new one, or copy.copy() of it to continue that history"
            )
    return clippers
