"""The public `GradientTransformer` for Keras: a rule and its history.

The history lives in variables of the `ClippedOptimizer` that runs it. So most methods here are
private to this package, and are called by that optimizer.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from numpy.typing import NDArray

from clipcore import Array, Rule, StateError
from clipcore._engine._layout import Layout, Shape
from clipcore._engine._resolved_rule import Needs, ResolvedRule
from clipcore._engine._state import State, cast_state
from clipcore._engine._step import NonfinitePolicy
from clipcore._errors import warn
from clipcore._rules._rule import resolve_rule
from clipcore._stateful import StatefulClipper
from clipcore._types import Tensor
from clipcore_keras._engine import ClipperHandle, ClipResult, Engine, Variables

SavedVariables: TypeAlias = list[tuple[str, Shape]]
"""The path and shape of each variable that a state was saved for."""


def make_engine() -> Engine:
    """Return the engine of Keras's back end, and import no other framework."""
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
        self._engine = make_engine()
        super().__init__(rule)
        self._has_optimizer = False
        self._is_traced = False
        self._is_from_file = False
        self._saved_variables: SavedVariables | None = None
        self._state: State | None = None

    def _choose_policy(self, rule: Rule, needs: Needs) -> NonfinitePolicy:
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
        if self._is_traced:
            self._is_traced = False
            warn(
                "a training step that was compiled already keeps the old rule: call "
                "model.make_train_function(force=True), or compile your own step anew"
            )

    def _build(
        self, variables: Variables, add_variable: Callable[..., keras.Variable], prefix: str
    ) -> None:
        """Resolve the rule for the model's `variables`, and put the state into new variables."""
        self._dtype = self._engine.choose_state_dtype(variables)
        layout = _make_layout(
            [_get_path(v) for v in variables], [tuple(v.shape) for v in variables]
        )
        if self._is_from_file:
            # Layers that a pattern matched may have been frozen before the model was saved.
            layout = layout._replace(unmatched="warn")
        self._built_layout = layout
        self._resolve(layout)
        names = iter(_variable_names(self._native_state(), prefix))

        def make_variable(array: NDArray[Any]) -> keras.Variable:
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
        self._state = initial.map(make_variable)
        if keras.backend.backend() == "torch":
            # On PyTorch, Keras rounds what an initializer returns to float32.
            self._get_handle().store(initial)

    def _clip(self, grads: list[Tensor], variables: Variables) -> ClipResult:
        result = self._engine.clip(self._get_handle(), grads, variables)
        self._is_traced |= result.is_traced
        return result

    def _get_handle(self) -> ClipperHandle:
        self._finish_write()
        state = self._native_state()
        return ClipperHandle(
            self._resolved, self._policy, state, self._reporter, self._write_atomically
        )

    def _report_since(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        """Report the steps between two results of `metrics`, if compiled code hid them."""
        steps, nonfinite, skipped = (
            after[key] - before[key] for key in ("steps", "nonfinite_steps", "skipped_steps")
        )
        self._reporter.report_counts(
            self._policy, steps=steps, nonfinite=nonfinite, skipped=skipped
        )

    def _describe_variables(self) -> SavedVariables | None:
        """Describe the model's variables, or before the first step those of a loaded state."""
        if not self._layout.shapes:
            return self._saved_variables
        return list(zip(self._layout.names or (), self._layout.shapes, strict=True))

    def _load_from_file(self, saved: Mapping[str, Any], variables: SavedVariables | None) -> None:
        """Load a state. Like a stock optimizer, only warn if it belongs to other variables."""
        state = self._resolved.load(saved)
        self._saved_variables = variables
        try:
            self._continue_from(state)
        except StateError as error:
            warn(f"{self!r} starts without a history, because {error}")

    def _other_attributes(self) -> dict[str, Any]:
        return {**super()._other_attributes(), "_saved_variables": self._describe_variables()}

    def _fit_loaded(self, resolved: ResolvedRule, loaded: State) -> State:
        """Match per-tensor histories by position, since Keras renumbers its layers' names.

        If that fails, because layers were frozen or unfrozen, match them by their paths.
        """
        saved, self._saved_variables = self._saved_variables, None
        try:
            return resolved.fit(loaded)
        except StateError:
            if saved is None:
                raise
        saved_paths = tuple(path for path, _ in saved)
        saved_layout = _make_layout(saved_paths, [tuple(shape or ()) for _, shape in saved])
        paths = _match_paths(saved_paths, self._built_layout.names or ())
        # The first pass labels the rows with the saved paths, and the second rearranges them.
        for layout, identities in [(saved_layout, saved_paths), (self._built_layout, paths)]:
            by_path = layout._replace(identities=identities, unmatched="ignore")
            loaded = resolve_rule(self.rule, by_path).fit(loaded, is_loaded=False)
        return resolved.fit(loaded)

    def _native_state(self) -> State:
        assert self._state is not None
        return self._state

    def _to_numpy(self, array: keras.Variable) -> Array:
        return self._engine.to_numpy(array)

    def _store(self, state: State) -> None:
        state = cast_state(state, np.dtype(self._dtype))
        if self._state_before_first_step is not None:
            self._state = state  # `_build` makes variables with these initial values.
            return
        old_shapes = [tuple(variable.shape) for variable in self._native_state().arrays()]
        if old_shapes != [array.shape for array in state.arrays()]:
            raise ValueError(
                "the history lives in the optimizer's variables, so a window cannot change its "
                "size, nor a monitor come or go: load this clipper's state_dict() into a new one, "
                "for a new optimizer"
            )
        self._get_handle().store(state)


def _variable_names(state: State, prefix: str) -> list[str]:
    """Return a name for each of `state.arrays()`. Users' checkpoints depend on these names."""
    suffixes = ["counts", "readings", *(f"history_{i}" for i in range(len(state.history)))]
    names = [f"{prefix}_{suffix}" for suffix in suffixes]
    for i, part in enumerate(sorted(state.parts)):
        names += _variable_names(state.parts[part], f"{prefix}_part_{i}")
    return names


def _get_path(variable: keras.Variable) -> str:
    # A plain tf.Variable has no path, and a name that ends in ":0".
    path: str = getattr(variable, "path", None) or variable.name.partition(":")[0]
    return path.replace("/", ".")


def _make_layout(paths: Sequence[str], shapes: Sequence[Shape]) -> Layout:
    # Whether paths start with the model's name depends on how the model was built or loaded. So if
    # they all start alike, patterns also match them without that start.
    splits = [path.partition(".") for path in paths]
    has_root = len({root for root, _, _ in splits}) == 1
    aliases = [(rest, i) for i, (_, _, rest) in enumerate(splits) if has_root and "." in rest]
    return Layout(tuple(shapes), tuple(paths), tuple(aliases), stable_names=False)


def _match_paths(saved: Sequence[str], paths: Sequence[str]) -> tuple[str, ...]:
    """Replace each path with the saved one, if they differ only by the model's name in front."""
    exact = {path: path for path in saved}
    known = {path.partition(".")[2]: path for path in saved} | exact
    return tuple(known.get(path) or exact.get(path.partition(".")[2]) or path for path in paths)
