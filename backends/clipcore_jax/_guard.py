"""The guard for JAX."""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import jax
import optax

from clipcore import Recovery, Rule, StateError
from clipcore._engine._notices import Notices
from clipcore._engine._stacks import checked_stacked
from clipcore._guard._jax_arrays import JaxArrays
from clipcore._guard._log import OnEvent, SavedGuard, checked_on_event, rule_for_guard
from clipcore._guard._settings import GuardSettings
from clipcore._guard._slots import prepare_folder
from clipcore._report import report_as_text
from clipcore_jax._guarded import Guarding
from clipcore_jax._last_state import LastState
from clipcore_jax._run import GuardedRun
from clipcore_jax._transform import Clipping

T = TypeVar("T")


class Guard:
    """Clips spikes, bounds updates, and rolls a failing run back to a healthy state.

    Train with `guard.optimizer`, and pass the run's state through `check` after each step. With
    several processes, each needs a guard, and all make the same calls of `check`.

    Args:
        optimizer: Any optax transformation.
        rule: Any rule, or its text. It gets a `monitor` if it has none. The default is
            `step_guard()`, and may improve between releases.
        recover: A `clipcore.Recovery`, or whether to use the default one.
        limit_rate: Whether to lower a learning rate that is far too high. Pass False for range
            tests and sweeps.
        stacked: Name patterns of arrays whose first axis counts layers or experts, as under
            `scan`. Each slice is then a tensor of its own, named as in `layers.w[3]`.
        on_event: `check` calls it with each event. The host then waits for every step.

    Attributes:
        optimizer: The optax transformation to train with. Its `update` needs `params`. The state
            of the optimizer that you passed is at `opt_state.inner_state`.

    >>> import jax, jax.numpy as jnp, optax, clipcore_jax
    >>> guard = clipcore_jax.Guard(optax.adam(1e-3))
    >>> params = jnp.ones(3)
    >>> opt_state = guard.optimizer.init(params)
    >>> loss, grads = jax.value_and_grad(jnp.sum)(params)
    >>> updates, opt_state = jax.jit(guard.optimizer.update)(grads, opt_state, params)
    >>> params, opt_state = guard.check((optax.apply_updates(params, updates), opt_state), loss)
    >>> guard.metrics()["steps"], guard.metrics()["rollbacks"]
    (1, 0)
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        rule: Rule | optax.GradientTransformation | str | None = None,
        *,
        recover: Recovery | bool = True,
        limit_rate: bool = True,
        stacked: str | Sequence[str] = (),
        on_event: OnEvent | None = None,
    ) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(f"optimizer must be an optax transformation, got {optimizer!r}")
        clipping = Clipping(rule_for_guard(rule), stacked=checked_stacked(stacked))
        self._settings = GuardSettings.checked(recover, limit_rate)
        self._guarding = guarding = Guarding(optimizer, clipping, limits_rate=limit_rate)
        self._has_own_rule = rule is not None
        self._on_event = checked_on_event(on_event)
        if self._settings.recovery is not None:
            prepare_folder(self._settings.recovery.folder)
        self.optimizer = optax.GradientTransformationExtraArgs(guarding.init, guarding.update)

        self._arrays = JaxArrays(jax)
        """It holds a tree's leaves only during a call."""
        self._unused_state = LastState(guarding.rule, self._arrays)
        """It stands for the clipper until the first `check`."""
        self._notices = Notices()
        self._run: GuardedRun | None = None

    @property
    def max_skipped_steps(self) -> int | None:
        """How many skipped steps in a row raise `FloatingPointError`: 100, or None for no limit."""
        return self._unused_state.max_skipped_steps

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        self._unused_state.max_skipped_steps = count
        if self._run is not None:
            self._run.last_state.max_skipped_steps = count

    def check(self, tree: T, loss: Any = None) -> T:
        """Call it outside `jit` after each step, and train on from the tree that it returns.

        It waits for the device only to take a snapshot, or after a fault. The first call trusts the
        tree that it gets, so one more call before the first step covers that step too.

        Args:
            tree: Any pytree with the weights and the `opt_state`. Other float arrays in it, such
                as `batch_stats`, roll back with them. Integers, keys and lone numbers do not.
            loss: The value whose gradient the step took. Of an array it takes the mean. With none,
                the run rolls back only after NaN or inf.
        """
        leaves, structure = jax.tree.flatten(tree)
        if any(issubclass(kind, jax.core.Tracer) for kind in {*map(type, leaves), type(loss)}):
            raise TypeError("guard.check runs on the host: call it outside jit, scan and grad")
        self._arrays.arrays = leaves
        run = None
        try:
            if self._run is not None and self._run.fits(tree, structure):
                run = self._run
            if run is None or not run.after_step(loss):
                run = None
                run = self._start(tree, loss)
            return _with_leaves(tree, structure, leaves, self._arrays.arrays)
        except BaseException:
            if run is not None:
                run.keep_unreturned(leaves)
            raise
        finally:
            self._arrays.arrays = []

    def for_saving(self, tree: T) -> T:
        """The tree to save, to evaluate, or to keep at the end. All processes must call it.

        `check` judges each step one step late. This waits for the last one, and applies a rollback
        that is due, so it nearly always returns `tree` itself. If `check` has raised, it gives what
        that would have returned. Training can go on from either tree.

        Args:
            tree: What the last `check` returned, or was given if it raised.
        """
        if self._run is None:
            return tree
        leaves, structure = jax.tree.flatten(tree)
        self._arrays.arrays = leaves
        try:
            if not self._run.fits(tree, structure):
                raise ValueError("for_saving takes the whole tree that guard.check gets")
            self._run.catch_up()
            return _with_leaves(tree, structure, leaves, self._arrays.arrays)
        finally:
            self._arrays.arrays = []

    def metrics(self) -> dict[str, Any]:
        """Those of `metrics`, with `rollbacks` and `rate_factor`, as of the last `check`."""
        last_state, saved = self._as_of_last_check()
        return saved.log.metrics(last_state.metrics())

    def events(self) -> list[dict[str, Any]]:
        """Spikes, rollbacks, and steps with NaN or inf, up to the last `check`. Oldest first."""
        last_state, saved = self._as_of_last_check()
        return saved.log.events(last_state.events())

    def report(self) -> str:
        """What `clipcore report` prints: what happened, what was done, and what to change."""
        last_state, saved = self._as_of_last_check()
        return report_as_text(saved._replace(clipper=last_state.state_dict()).dump())

    def __repr__(self) -> str:
        return f"Guard({self._guarding.rule!r}, {self._settings.as_arguments()})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a guard cannot be pickled or copied: the opt_state holds all to be saved")

    def _as_of_last_check(self) -> tuple[LastState, SavedGuard]:
        if self._run is None:
            return self._unused_state, self._guarding.unused()
        return self._run.last_state, self._run.saved

    def _start(self, tree: Any, loss: Any) -> GuardedRun:
        """Begin a new run, or one from a checkpoint. No earlier weights may come back."""
        self._run = None  # First, so that its snapshots make room.
        run = GuardedRun(self._guarding, tree, self._arrays, self._notices)
        run.last_state.max_skipped_steps = self.max_skipped_steps
        notes = run.first_notes
        if not (self._has_own_rule or notes.is_of(self._guarding.rule)):
            raise StateError(
                f"the saved guard ran {notes.saved.rule_text}, and an optax state cannot change "
                "its optimizer's rule: pass that rule, or the one that you want, to Guard"
            )
        run.begin(self._settings, self._on_event, loss)
        self._run = run
        return run


def _with_leaves(tree: T, structure: Any, old: list[Any], new: list[Any]) -> T:
    """`tree` itself, if nothing has changed."""
    return tree if all(map(operator.is_, old, new)) else jax.tree.unflatten(structure, new)
