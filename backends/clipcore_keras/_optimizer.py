"""The optimizer that clips before a stock optimizer steps."""

import functools
import json
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from clipcore import Array, Rule, StateError
from clipcore._engine._policy import SCHEDULE_FREE_MESSAGE
from clipcore._errors import warn
from clipcore._types import Tensor
from clipcore_keras._accumulation import Accumulation, is_overwritten
from clipcore_keras._averages import averaging_afterwards
from clipcore_keras._config import from_json, to_json
from clipcore_keras._engine import Action, Job, Variables
from clipcore_keras._internals import Optimizer, ShowsInnerAverages, built_variables, positions_of
from clipcore_keras._transformer import GradientTransformer, current_engine


@keras.saving.register_keras_serializable("clipcore")
class ClippedOptimizer(ShowsInnerAverages, keras.optimizers.Optimizer):  # type: ignore[misc]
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

    _needs_old_weights = False
    """Whether `_update_and_bound` does, even if no rule bounds updates."""

    def __init__(
        self,
        inner_optimizer: Optimizer,
        gradient_transformers: Sequence[GradientTransformer | Rule],
        name: str | None = None,
    ) -> None:
        _check_inner(inner_optimizer)
        clippers = _checked_clippers(gradient_transformers)
        is_schedule_free = "ScheduleFree" in type(inner_optimizer).__name__
        if is_schedule_free and any(clipper._needs.update for clipper in clippers):
            warn(SCHEDULE_FREE_MESSAGE)
        scale = inner_optimizer.loss_scale_factor
        super().__init__(learning_rate=0.0, loss_scale_factor=scale, name=name)
        self._engine = current_engine()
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
        with self._engine.building():
            if not self.inner_optimizer.built:
                self.inner_optimizer.build(variables)
            _check_parts(self.inner_optimizer)
            for i, clipper in enumerate(self._clippers):
                clipper._build(variables, self.add_variable, f"clipper_{i}")
            if self._accumulation:
                self._accumulation.build(self, variables)
            self._build_own(variables)
            super().build(variables)

    def _build_own(self, variables: Variables) -> None:
        """For a subclass that has variables."""

    def _variables_of_update(self) -> Variables:
        """Those that a subclass uses in `_update_and_bound`."""
        return []

    def apply(self, grads: Sequence[Tensor], trainable_variables: Variables | None = None) -> None:
        """Clip `grads` and update the variables, which default to those of `build`."""
        self._engine.run(lambda: self._apply(list(grads), trainable_variables))

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor, keras.Variable]]) -> Any:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def _apply(self, given: list[Tensor], variables: Variables | None) -> None:
        if not given:
            return
        if variables is None and not self.built:
            raise ValueError("pass the variables with their gradients, or call build() first")
        variables = list(built_variables(self) if variables is None else variables)
        self.build(variables)
        by_position = self._by_position(given, variables)
        weights = built_variables(self)
        grads = self._engine.aggregated([by_position.get(i) for i in range(len(weights))])
        if (scale := self.loss_scale_factor) is not None:
            grads = [
                grad if grad is None or is_overwritten(weight) else keras.ops.divide(grad, scale)
                for grad, weight in zip(grads, weights, strict=True)
            ]
        elif not self._accumulation:
            grads = self._engine.writable(grads, weights)

        def step(whole: list[Tensor]) -> None:
            self._clip_and_update(whole, list(by_position))

        if self._accumulation:
            self._accumulation.add(self._engine, grads, step, [*weights, *self.variables])
        else:
            step(grads)

    def _by_position(self, grads: list[Tensor], variables: Variables) -> dict[int, Tensor]:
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
        found: dict[int, Tensor] = {}
        positions = positions_of(self, variables)
        for grad, variable, position in zip(grads, variables, positions, strict=True):
            if found.setdefault(position, grad) is not grad:
                raise ValueError(f"{variable.name!r} is listed with two gradients: add them first")
        return found

    def _clip_and_update(self, grads: list[Tensor], positions: list[int]) -> None:
        engine = self._engine
        inner = self.inner_optimizer
        weights = built_variables(self)
        own = [None if is_overwritten(w) else g for g, w in zip(grads, weights, strict=True)]
        clipped_grads: Callable[[], list[Tensor]] = own.copy
        proceed: Array | bool | None = None
        for clipper in self._clippers:
            clipped_grads, may_step, _ = clipper._clip(clipped_grads(), weights)
            if clipper._policy.may_stop:
                proceed = may_step if proceed is None else operator.and_(proceed, may_step)

        def update() -> None:
            clipped = clipped_grads()
            final = [grads[i] if clipped[i] is None else clipped[i] for i in positions]
            step = functools.partial(engine.update, inner, final, [weights[i] for i in positions])
            if not (jobs or self._needs_old_weights):
                return step()
            before = [None if g is None else engine.snapshot(weights[i]) for i, g in enumerate(own)]
            with averaging_afterwards(inner):
                self._update_and_bound(step, jobs, weights, before, clipped)

        jobs = [clipper._job() for clipper in self._clippers if clipper._needs.update]
        if proceed is None:
            update()
        else:
            states = [variable for job in jobs for variable in job.variables.arrays()]
            states += self._variables_of_update()
            engine.usually(proceed, update, [*weights, *inner.variables, *states])

    def _update_and_bound(
        self,
        update: Action,
        jobs: Sequence[Job],
        weights: Variables,
        before: list[Tensor],
        grads: list[Tensor],
    ) -> None:
        update()
        for job in jobs:
            self._engine.outside_graphs_of_torch(
                functools.partial(self._engine.bound, job, weights, before)
            )

    # What Keras's trainers and callbacks ask of an optimizer is the stock optimizer's.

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
        """A `MultiOptimizer`'s parts. Any other optimizer has no such attribute."""
        return self.inner_optimizer.optimizers

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Variables) -> None:
        self.inner_optimizer.finalize_variable_values(var_list)
        # `fit` ends with this call, and without `ClipMetrics` the host has seen no step till now.
        for clipper in self._clippers:
            clipper.metrics()

    def set_weights(self, weights: Sequence[Any]) -> None:
        own = len(super().variables)
        super().set_weights(weights[:own])
        self.inner_optimizer.set_weights(weights[own:])

    # Keras saves the stock optimizer by itself, as an attribute.

    def save_own_variables(self, store: Any) -> None:
        # In the saved format, a history is checked on loading and outlives changes to its arrays.
        text = json.dumps([clipper.state_dict() for clipper in self._clippers])
        store["clippers"] = np.frombuffer(text.encode(), np.uint8)
        text = json.dumps(self._clippers[0]._variables_in_use())
        store["variables"] = np.frombuffer(text.encode(), np.uint8)
        for key, variable in self._accumulated().items():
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
        accumulated = self._accumulated()
        # They differ if layers were frozen, or the optimizer was saved before its first step.
        if set(accumulated) == {key for key in keys if key.startswith("accumulated_")}:
            for key, variable in accumulated.items():
                variable.assign(store[key])

    def _accumulated(self) -> dict[str, keras.Variable]:
        variables = self._accumulation.variables if self._accumulation else []
        return {f"accumulated_{i}": variable for i, variable in enumerate(variables)}

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.inner_optimizer)
        inner["config"]["loss_scale_factor"] = self.loss_scale_factor
        if self._accumulation:
            self._accumulation.restore_settings(inner["config"])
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
        limits = config.get("max_skipped_steps", ())
        for i, clipper in enumerate(optimizer.gradient_transformers):
            clipper._is_from_a_file = True
            if limits:
                clipper.max_skipped_steps = limits[i]
        return optimizer

    def __repr__(self) -> str:
        inner = type(self.inner_optimizer).__name__
        return f"{type(self).__name__}({inner}, {list(self._clippers)!r})"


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


def _checked_clippers(given: object) -> list[GradientTransformer]:
    if not isinstance(given, (list, tuple)) or not given:
        raise ValueError(
            "gradient_transformers must be a list such as [clipcore_keras.autoclip(10)], "
            f"got {given!r}"
        )
    clippers = [c if isinstance(c, GradientTransformer) else GradientTransformer(c) for c in given]
    for clipper in clippers:
        if clipper._has_optimizer or clippers.count(clipper) > 1:
            raise ValueError(
                f"{clipper!r} is in use already, and its history lives in one optimizer's "
                "variables: pass a new one, or copy.copy() of it to continue that history"
            )
    return clippers
