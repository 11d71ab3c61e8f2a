"""A rule with its history, which lives in the variables of a Keras optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from numpy.typing import NDArray

from clipcore import Array, Rule, StateError
from clipcore._engine._layout import Layout, Shape
from clipcore._engine._policy import Policy
from clipcore._engine._resolved_rule import Needs, ResolvedRule
from clipcore._engine._state import State, cast_state
from clipcore._errors import warn
from clipcore._rules._rule import resolve
from clipcore._stateful import StatefulClipper
from clipcore._types import Tensor
from clipcore_keras._engine import Clipped, Engine, Job, Variables

SavedVariables: TypeAlias = list[tuple[str, Shape]]
"""The path and shape of each variable that a state was saved for."""


def current_engine() -> Engine:
    """Only the framework that Keras runs on is imported."""
    name = keras.backend.backend()
    if name == "tensorflow":
        from clipcore_keras._tensorflow import TensorFlowEngine

        return TensorFlowEngine()
    if name == "jax":
        from clipcore_keras._jax import JaxEngine

        return JaxEngine()
    if name == "torch":
        from clipcore_keras._torch import TorchEngine

        return TorchEngine()
    raise ValueError(
        f"Keras's {name!r} back end cannot train: set KERAS_BACKEND to tensorflow, jax or torch"
    )


class GradientTransformer(StatefulClipper):
    """A rule with its history, for one `ClippedOptimizer`, which runs it and saves its state."""

    def __init__(self, rule: Rule) -> None:
        self._engine = current_engine()
        super().__init__(rule)
        self._has_optimizer = False
        self._is_in_a_graph = False
        self._is_from_a_file = False
        self._saved_variables: SavedVariables | None = None
        self._state: State | None = None

    def _choose_policy(self, rule: Rule, needs: Needs) -> Policy:
        if needs.loss:
            raise ValueError(
                f"{needs.loss} needs the loss, which a Keras optimizer never sees: use on='norm', "
                "or clipcore.Clipper(rule).decide(norm, loss) in a loop of your own"
            )
        policy = super()._choose_policy(rule, needs)
        self._engine.check_policy(policy)
        return policy

    def _change_rule(self, rule: Rule) -> None:
        super()._change_rule(rule)
        if self._is_in_a_graph:
            self._is_in_a_graph = False
            warn(
                "a training step that was compiled already keeps the old rule: call "
                "model.make_train_function(force=True), or compile your own step anew"
            )

    def _build(
        self, variables: Variables, add_variable: Callable[..., keras.Variable], prefix: str
    ) -> None:
        self._dtype = self._engine.state_dtype(variables)
        layout = _layout_of([*map(_path_of, variables)], [tuple(v.shape) for v in variables])
        # Layers that a pattern matched may have been frozen before the model was saved.
        self._variables_layout = (
            layout._replace(unmatched="warn") if self._is_from_a_file else layout
        )
        self._resolve(self._variables_layout)
        names = iter(_variable_names(self._native_state(), prefix))

        def variable(array: NDArray[Any]) -> keras.Variable:
            # "int" is int64 in TensorFlow, which cannot assign to int32 variables on a GPU.
            dtype = "int" if array.dtype.kind == "i" else array.dtype.name
            return add_variable(
                array.shape,
                lambda shape, dtype: keras.ops.convert_to_tensor(array, dtype),
                dtype=dtype,
                aggregation="none",  # Every replica computes the same value for its own copy.
                name=next(names),
            )

        initial = self._native_state()
        self._state = initial.map(variable)
        if keras.backend.backend() == "torch":
            self._job().keep(initial)  # There, Keras rounds what an initializer gives to float32.

    def _clip(self, grads: list[Tensor], variables: Variables) -> Clipped:
        clipped = self._engine.clip(self._job(), grads, variables)
        self._is_in_a_graph |= clipped.is_traced
        return clipped

    def _job(self) -> Job:
        self._finish_write()
        state = self._native_state()
        return Job(self._bound, self._policy, state, self._reporter, self._write_whole)

    def _report_since(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        """Report the steps between two readings of `metrics`, if compiled code hid them."""
        steps, bad, skipped = (
            now[key] - before[key] for key in ("steps", "nonfinite_steps", "skipped_steps")
        )
        self._reporter.report_counts(self._policy, steps=steps, bad=bad, skipped=skipped)

    def _variables_in_use(self) -> SavedVariables | None:
        if not self._layout.shapes:
            return self._saved_variables
        return list(zip(self._layout.names or (), self._layout.shapes, strict=True))

    def _load_from_file(self, saved: Mapping[str, Any], variables: SavedVariables | None) -> None:
        """Like a stock optimizer, it lets a model load whose state is for other variables."""
        state = self._bound.load(saved)
        self._saved_variables = variables
        try:
            self._continue_from(state)
        except StateError as error:
            warn(f"{self!r} starts without a history, because {error}")

    def _other_attributes(self) -> dict[str, Any]:
        return {**super()._other_attributes(), "_saved_variables": self._variables_in_use()}

    def _fitted(self, bound: ResolvedRule, loaded: State) -> State:
        """By position, since Keras renumbers its layers; by path if some were frozen or thawed."""
        saved = self._saved_variables
        self._saved_variables = None
        try:
            return bound.fit(loaded)
        except StateError:
            if saved is None:
                raise
        paths = tuple(path for path, _ in saved)
        before = _layout_of(paths, [tuple(shape or ()) for _, shape in saved])
        now = self._variables_layout
        by_path = [
            layout._replace(identities=identities, unmatched="ignore")
            for layout, identities in [(before, paths), (now, _as_in(paths, now.names or ()))]
        ]
        for layout in by_path:
            loaded = resolve(self.rule, layout).fit(loaded, is_loaded=False)
        return bound.fit(loaded)

    def _native_state(self) -> State:
        assert self._state is not None
        return self._state

    def _to_numpy(self, array: keras.Variable) -> Array:
        return self._engine.to_numpy(array)

    def _store(self, state: State) -> None:
        state = cast_state(state, np.dtype(self._dtype))
        if self._state_before_first_step is not None:
            self._state = state  # The initial values of the variables that `_build` makes next.
            return
        now, then = ([tuple(a.shape) for a in s.arrays()] for s in (self._native_state(), state))
        if now != then:
            raise ValueError(
                "the history lives in the optimizer's variables, so a window cannot change its "
                "size, nor a monitor come or go: load this clipper's state_dict() into a new one, "
                "for a new optimizer"
            )
        self._job().keep(state)


def _variable_names(state: State, prefix: str) -> list[str]:
    """In the order of `State.arrays`."""
    own = ["counts", "readings", *(f"history_{i}" for i in range(len(state.history)))]
    names = [f"{prefix}_{name}" for name in own]
    for i, part in enumerate(sorted(state.parts)):
        names += _variable_names(state.parts[part], f"{prefix}_part_{i}")
    return names


def _path_of(variable: keras.Variable) -> str:
    # A plain tf.Variable has no path, and a name that ends in ":0".
    path: str = getattr(variable, "path", None) or variable.name.partition(":")[0]
    return path.replace("/", ".")


def _layout_of(paths: Sequence[str], shapes: Sequence[Shape]) -> Layout:
    parts = [path.split(".") for path in paths]
    # Whether paths start with the model's name depends on how it was built, or loaded.
    has_root = len({own[0] for own in parts}) == 1
    aliases = [(".".join(own[1:]), i) for i, own in enumerate(parts) if has_root and len(own) > 2]
    return Layout(tuple(shapes), tuple(paths), tuple(aliases), stable_names=False)


def _as_in(saved: Sequence[str], paths: Sequence[str]) -> tuple[str, ...]:
    """Each path as `saved` has it, where the two differ by the model's name in front."""
    exact = {path: path for path in saved}
    known = {path.partition(".")[2]: path for path in saved} | exact
    return tuple(known.get(p) or exact.get(p.partition(".")[2]) or p for p in paths)
