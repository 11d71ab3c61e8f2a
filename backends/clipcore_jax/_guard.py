"""The public `Guard` for JAX.

It has two halves. `_guarded` is the optax transformation that runs inside the compiled step, and
`_run` is what `check` does on the host between two steps.
"""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import jax
import optax

from _clipcore_xla._tensors import JaxTensorList
from clipcore import Recovery, Rule, StateError
from clipcore._engine._diagnostics import NormWarnings
from clipcore._engine._layout import check_stacked
from clipcore._guard._log import OnEvent, SavedGuard, check_on_event
from clipcore._guard._settings import GuardSettings, is_default_rule, make_guard_rule
from clipcore._guard._snapshot_memory import prepare_folder
from clipcore._report import report_as_text
from clipcore_jax._guarded import Guarding
from clipcore_jax._rate import may_have_momentum
from clipcore_jax._run import ClipperCopy, GuardedRun
from clipcore_jax._transform import Clipping

T = TypeVar("T")


class Guard:
    """Clips spikes, bounds updates, and rolls a failing run back to a healthy state.

    Train with `guard.optimizer`, and pass the run's state through `check` after each step. With
    several processes, each needs a guard, and all make the same calls of `check`.

    Args:
        optimizer: Any optax transformation.
        rule: Any rule, or its text. It gets a `monitor` if it has none. The default is
            `step_guard()`, or `step_guard(0.1)` for an optimizer without momentum, and may improve
            between releases.
        recover: A `clipcore.Recovery`, True for the default one, or False never to roll back.
        limit_rate: If True, a learning rate that is far too high is lowered. Pass False for range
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
        chosen = make_guard_rule(rule, has_momentum=may_have_momentum(optimizer))
        clipping = Clipping(chosen, stacked=check_stacked(stacked))
        self._settings = GuardSettings.from_arguments(recover, limit_rate)
        self._guarding = guarding = Guarding(optimizer, clipping, limits_lr=limit_rate)
        self._is_rule_explicit = rule is not None
        self._on_event = check_on_event(on_event)
        if self._settings.recovery is not None:
            prepare_folder(self._settings.recovery.folder)
        self.optimizer = optax.GradientTransformationExtraArgs(guarding.init, guarding.update)

        self._tensors = JaxTensorList()
        """The leaves of the user's tree. It is empty between calls, so they can be freed."""
        self._initial_clipper = ClipperCopy(guarding.rule, self._tensors)
        """The clipper's state until the first `check`."""
        self._notices = NormWarnings()
        self._run: GuardedRun | None = None

    @property
    def max_skipped_steps(self) -> int | None:
        """The number of skipped steps in a row that raises `FloatingPointError`, or None.

        The default is 100.
        """
        return self._initial_clipper.max_skipped_steps

    @max_skipped_steps.setter
    def max_skipped_steps(self, count: int | None) -> None:
        self._initial_clipper.max_skipped_steps = count
        if self._run is not None:
            self._run.clipper.max_skipped_steps = count

    def check(self, tree: T, loss: Any = None) -> T:
        """Check the last step, and return the tree to train on from. Call it outside `jit`.

        It waits for the device only to take a snapshot, or after a fault. The first call trusts the
        tree that it gets, so one more call before the first step covers that step too.

        Args:
            tree: Any pytree with the weights and the `opt_state`. Other float arrays in it, such
                as `batch_stats`, roll back with them. Integers, keys and scalars do not.
            loss: The value whose gradient the step took. An array is averaged. Without a loss,
                the run rolls back only after NaN or inf.
        """
        leaves, structure = jax.tree.flatten(tree)
        if any(issubclass(kind, jax.core.Tracer) for kind in {*map(type, leaves), type(loss)}):
            raise TypeError("guard.check runs on the host: call it outside jit, scan and grad")
        self._tensors.arrays = leaves
        run = None
        try:
            if self._run is not None and self._run.matches(tree, structure):
                run = self._run
            if run is None or not run.check(loss):
                run = None  # If the new run fails to start, the old one must keep no writes.
                run = self._start_run(tree, loss)
            return _replace_leaves(tree, structure, leaves, self._tensors.arrays)
        except BaseException:
            if run is not None:
                run.remember_writes(leaves)
            raise
        finally:
            self._tensors.arrays = []

    def for_saving(self, tree: T) -> T:
        """Return the tree to save, to evaluate, or to keep at the end. All processes must call it.

        `check` judges each step one step late. This waits for the last one, and applies a rollback
        that is due, so it nearly always returns `tree` itself. If `check` has raised, it gives what
        that would have returned. Training can go on from either tree.

        Args:
            tree: What the last `check` returned, or was given if it raised.
        """
        if self._run is None:
            return tree
        leaves, structure = jax.tree.flatten(tree)
        self._tensors.arrays = leaves
        try:
            if not self._run.matches(tree, structure):
                raise ValueError("for_saving takes the whole tree that guard.check gets")
            self._run.catch_up()
            return _replace_leaves(tree, structure, leaves, self._tensors.arrays)
        finally:
            self._tensors.arrays = []

    def metrics(self) -> dict[str, Any]:
        """Return the clipper's metrics, `rollbacks` and `rate_factor`, as of the last `check`."""
        clipper, saved = self._get_last_state()
        return saved.log.metrics(clipper.metrics())

    def events(self) -> list[dict[str, Any]]:
        """Return the spikes, rollbacks and non-finite steps up to the last check, oldest first."""
        clipper, saved = self._get_last_state()
        return saved.log.events(clipper.events())

    def report(self) -> str:
        """Return the text of `clipcore report`: what happened, what was done and what to change."""
        clipper, saved = self._get_last_state()
        return report_as_text(saved._replace(clipper=clipper.state_dict()).dump())

    def __repr__(self) -> str:
        return f"Guard({self._guarding.rule!r}, {self._settings.as_arguments()})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a guard cannot be pickled or copied: the opt_state holds all to be saved")

    def _get_last_state(self) -> tuple[ClipperCopy, SavedGuard]:
        if self._run is None:
            return self._initial_clipper, self._guarding.make_empty_log()
        return self._run.clipper, self._run.saved

    def _start_run(self, tree: Any, loss: Any) -> GuardedRun:
        """Start a new run, or one from a checkpoint. It never rolls back to an earlier run."""
        self._run = None  # This comes first, to free the memory of its snapshots.
        run = GuardedRun(self._guarding, tree, self._tensors, self._notices)
        run.clipper.max_skipped_steps = self.max_skipped_steps
        notes = run.first_notes
        if not (self._is_rule_explicit or is_default_rule(notes.saved.rule_text)):
            raise StateError(
                f"the saved guard ran {notes.saved.rule_text}, and an optax state cannot change "
                "its optimizer's rule: pass that rule, or the one that you want, to Guard"
            )
        run.start(self._settings, self._on_event, loss)
        self._run = run
        return run


def _replace_leaves(tree: T, structure: Any, old: list[Any], new: list[Any]) -> T:
    """Return a tree of the `new` leaves, which is `tree` itself if none has changed."""
    return tree if all(map(operator.is_, old, new)) else jax.tree.unflatten(structure, new)
