"""Giving each optimizer of a script its guard, and reporting on all of them at the end."""

import contextlib
import functools
import gc
import json
import math
import multiprocessing.util
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from _clipcore_run import RunOptions, is_first_rank, read_options, say
from _clipcore_run._losses import BackwardTracker, compute_clip_factor, compute_loss
from _clipcore_run._models import LiveObjects, describe, ids
from clipcore._guard._log import SavedGuard
from clipcore._guard._settings import CLIPPED_SGD_RULE
from clipcore._report import report_as_text
from clipcore_torch import Guard
from clipcore_torch._attach._attachment import PATCHES, never_compiled
from clipcore_torch._guard._observer import GuardObserver
from clipcore_torch._params._setup_checks import find_engine
from clipcore_torch._params._sharding import is_distributed
from clipcore_torch._runtime import get_runtime
from clipcore_torch._runtime._losses import ScriptStep

# A new guard's first step is a small one. That costs little, unless the script makes a new
# optimizer every few steps. So once three optimizers have been made during training, and have taken
# under 50 steps on average, each further one gets its guard only after 50 steps.
_LATE_OPTIMIZERS_ON_TRUST = 3
_MIN_STEPS_PER_OPTIMIZER = 50


class GuardSummary:
    """What the final report needs of one guard. It does not keep the guard's model alive."""

    def __init__(self, title: str, read_state: Callable[[], dict[str, Any]]) -> None:
        self.title = title
        self.read_state = read_state
        self.steps = 0

    def take_step(self, trackers: Sequence[BackwardTracker]) -> ScriptStep:
        """Count a step of the guard, and describe it by the first tracker that has a loss."""
        self.steps += 1
        steps = [tracker.take_step() for tracker in trackers]
        return next((step for step in steps if step.loss is not None), steps[0])


class ScriptGuards:
    """The guards of one process. The patches in `_patches` call these methods."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.summaries: list[GuardSummary] = []
        self._trackers = weakref.WeakKeyDictionary[Optimizer, BackwardTracker]()
        self._decided = weakref.WeakSet[Optimizer]()
        """The optimizers that have a guard, or are known to get none."""
        self._late_optimizers = weakref.WeakKeyDictionary[Optimizer, int]()
        """The optimizers that were made during training, and their steps without a guard."""
        self._late_summaries: list[GuardSummary] = []
        self._messages: set[str] = set()
        self._backward_passes = 0
        self._is_in_backward = False
        self._is_under_trainer = False
        self._has_own_guard = False
        self._is_first_rank = True

    @property
    def guard_arguments(self) -> dict[str, Any]:
        options = self.options
        return {"rule": options.rule, "recover": options.recover, "limit_rate": options.limit_rate}

    # Following the script

    @never_compiled
    def track(self, optimizer: Optimizer) -> BackwardTracker:
        """Start following the gradients of an optimizer, unless that has been done."""
        if optimizer not in self._trackers:
            self._trackers[optimizer] = BackwardTracker(optimizer)
            if self.summaries:
                self._late_optimizers[optimizer] = 0
        return self._trackers[optimizer]

    @never_compiled
    def run_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Run a backward pass, and count its loss for the optimizers whose gradients it changes."""
        # Activation checkpointing starts one backward pass inside another.
        if self._is_in_backward or self._is_under_trainer or self.has_own_guard():
            return backward(*args, **kwargs)
        trackers = [*self._trackers.values()]
        for tracker in trackers:
            tracker.forget_cleared_losses()
        self._is_in_backward = True
        try:
            backward(*args, **kwargs)
        finally:
            self._is_in_backward = False
        reached = [tracker for tracker in trackers if tracker.have_gradients_changed()]
        if not reached and is_distributed():  # FSDP accumulates micro-batches out of sight.
            reached = trackers
        self._backward_passes += 1
        loss = compute_loss(*args, **kwargs) if reached else None
        for tracker in reached:
            tracker.add_loss(loss, self._backward_passes)

    @never_compiled
    def run_clip(
        self,
        clip: Callable[..., None],
        parameters: Any,
        max_norm: float,
        total_norm: Tensor,
        foreach: bool | None = None,
    ) -> None:
        """Run the script's `clip_grads_with_norm_`, and take note of the factor that it applies."""
        params = [parameters] if isinstance(parameters, Tensor) else [*parameters]
        clip(params, max_norm, total_norm, foreach)
        if not self._has_own_guard:
            # A limit of inf only measures the norm, and may follow the real clipping.
            factor = compute_clip_factor(total_norm, max_norm) if max_norm < math.inf else None
            for tracker in self._trackers.values():
                tracker.record_clipping(factor, ids(params))
            if self.options.rule is None:
                self._loosen_bounds_on_clipped_sgd()

    def _loosen_bounds_on_clipped_sgd(self) -> None:
        """Switch the default rule of each guard whose updates the script bounds itself."""
        for optimizer, tracker in self._trackers.items():
            if not (isinstance(optimizer, torch.optim.SGD) and tracker.is_clipped()):
                continue
            for attachment in getattr(PATCHES.get(id(optimizer)), "attachments", ()):
                runtime = attachment.runtime
                is_all_sgd = all(isinstance(o, torch.optim.SGD) for o in attachment.optimizers)
                if is_all_sgd and runtime.losses.source and runtime.rule != CLIPPED_SGD_RULE:
                    runtime.rule = CLIPPED_SGD_RULE

    @never_compiled
    def record_loss_scale(self, scaler: Any, optimizer: Any) -> None:
        """Take note that a GradScaler is about to step the optimizer, or to drop its step."""
        stepped = ids(param for group in optimizer.param_groups for param in group["params"])
        trackers = [*self._trackers.values()]
        passes = {each.passes for each in trackers if not stepped.isdisjoint(ids(each.params()))}
        for tracker in trackers:
            if tracker.passes in passes:  # Optimizers that share their losses share the scale.
                tracker.record_scaler(scaler)

    @never_compiled
    def before_step(self, optimizer: Optimizer) -> None:
        """Give an optimizer its guard just before a step, if it is to have one and lacks it."""
        if optimizer in self._decided or self._is_under_trainer:
            return
        if self._may_be_short_lived(optimizer):
            self._late_optimizers[optimizer] += 1
            self._trackers[optimizer].take_step()
            self.say_once(
                "the script makes a new optimizer every few steps, so the next ones are guarded "
                f"only after {_MIN_STEPS_PER_OPTIMIZER} steps."
            )
            return
        self._decided.add(optimizer)
        if self.has_own_guard():
            return
        self.track(optimizer)
        try:
            self._guard(optimizer)
        except (ValueError, TypeError) as error:
            del self._trackers[optimizer]
            self.say_once(f"{type(optimizer).__name__} is not guarded, because {error}.")

    @contextlib.contextmanager
    def under_trainer(self) -> Iterator[None]:
        """Leave all optimizers to a trainer's callback for a while."""
        was_under_trainer, self._is_under_trainer = self._is_under_trainer, True
        try:
            yield
        finally:
            self._is_under_trainer = was_under_trainer

    # Making guards

    def _may_be_short_lived(self, optimizer: Optimizer) -> bool:
        late = self._late_summaries
        return (
            self._late_optimizers.get(optimizer, math.inf) < _MIN_STEPS_PER_OPTIMIZER
            and len(late) >= _LATE_OPTIMIZERS_ON_TRUST
            and sum(each.steps for each in late) < _MIN_STEPS_PER_OPTIMIZER * len(late)
            and not self._has_own_guard
        )

    def _guard(self, optimizer: Optimizer) -> None:
        if self._is_in_backward:
            raise ValueError("it steps during the backward pass, before the gradients are complete")
        is_late = optimizer in self._late_optimizers
        if is_late:
            gc.collect()  # A guard refers to its optimizer, so a dropped one waits for this.

        objects = LiveObjects()
        if find_engine(*objects.modules) is not None:
            raise ValueError("DeepSpeed steps it: put a clipcore_torch.Guard on the engine")
        wrappers = objects.find_wrappers(optimizer)
        if any(wrapper in self._decided for wrapper in wrappers):
            del self._trackers[optimizer]  # The guard of the optimizer around it covers this one.
            return
        optimizers = [optimizer, *self._find_partners(optimizer, objects)]
        trackers = [self._trackers[each] for each in optimizers]
        params = [param for tracker in trackers for param in tracker.params()]
        others = [param for tracker in self._trackers.values() for param in tracker.params()]
        model = objects.find_model(params, others)
        outermost = [[each, *objects.find_wrappers(each)][-1] for each in optimizers]

        arguments = self.guard_arguments
        # The bound cannot reach the copy of the weights that a schedule-free optimizer keeps.
        if any("ScheduleFree" in type(each).__name__ for each in optimizers):
            arguments["rule"] = arguments["rule"] or "spike_guard()"
        guard = Guard(outermost, model, **arguments)
        self._decided.update(optimizers)
        clipper, log = guard._clipper, guard._lifecycle.log
        summary = GuardSummary(
            describe(optimizers, model),
            lambda: SavedGuard(repr(clipper.rule), clipper.state_dict(), log).dump(),
        )
        get_runtime(clipper).losses.source = functools.partial(summary.take_step, trackers)
        if is_late:
            self._late_summaries.append(summary)
        self.announce(summary, is_in_checkpoints=False)

    def _find_partners(self, optimizer: Optimizer, objects: LiveObjects) -> list[Optimizer]:
        """Return the optimizers that train the rest of this one's model on the same losses."""
        tracker = self._trackers[optimizer]
        params = tracker.params()
        partners = []
        for other, others_tracker in self._trackers.items():
            if other in self._decided or others_tracker.passes != tracker.passes:
                continue
            others_params = others_tracker.params()
            if ids(params).isdisjoint(ids(others_params)) and objects.are_interleaved(
                params, others_params
            ):
                partners.append(other)
                params += others_params
        return partners

    def has_own_guard(self, callbacks: Sequence[object] = (), kind: type = Guard) -> bool:
        """Return whether the script has made a guard itself, and if so remove all others.

        Args:
            callbacks: A trainer's callbacks, among which one of `kind` would be such a guard.
        """
        if self._has_own_guard:
            return True
        attachments = [each for patch in PATCHES.values() for each in patch.attachments]
        observers = [
            (each, each.observer)
            for each in attachments
            if isinstance(each.observer, GuardObserver)
        ]
        # Only the guards of this command get their losses from a source.
        is_attached = any(each.runtime.losses.source is None for each, _ in observers)
        if is_attached or any(isinstance(callback, kind) for callback in callbacks):
            self._has_own_guard = True
            for attachment, observer in observers:
                if attachment.runtime.losses.source is not None:
                    observer.close(restores=True)
                    attachment.remove()
            self.say_once("the script has a guard of its own, so it is left alone.")
        return self._has_own_guard

    def follow_callback(self, callback: Any, optimizers: Sequence[Any], model: nn.Module) -> None:
        """Report on a trainer's callback, and let its guard allow for the trainer's clipping."""
        self._is_under_trainer = True  # A process that Lightning has spawned never calls `fit`.
        optimizers = [getattr(each, "optimizer", each) for each in optimizers]
        get_runtime(callback._clipper).losses.source = self.track(optimizers[0]).take_step
        if all(summary.read_state != callback.state_dict for summary in self.summaries):
            summary = GuardSummary(describe(optimizers, model), callback.state_dict)
            self.announce(summary, is_in_checkpoints=True)

    # Messages

    def announce(self, summary: GuardSummary, *, is_in_checkpoints: bool) -> None:
        """Say what a new guard covers, and arrange for its report."""
        if not self.summaries:
            # Unlike `atexit`, this also runs at the end of a process that has been forked.
            multiprocessing.util.Finalize(None, self.report, exitpriority=0)
            self._is_first_rank = is_first_rank()  # The ranks are unknown again by the end.
            warnings.filterwarnings("ignore", "gradient norms arrive pinned")
        self.summaries.append(summary)
        self.say_once(f"guarding {summary.title}.")
        self.say_once("any clipping of the script's own stays, and comes before the guard.")
        if not is_in_checkpoints:
            self.say_once("the script's checkpoints lack the guard, so a resume starts a new one.")

    def say_once(self, message: str) -> None:
        if self.options.marker_file is not None:
            Path(self.options.marker_file).unlink(missing_ok=True)
        if message not in self._messages:
            self._messages.add(message)
            say(message)

    def report(self) -> None:
        """Print each guard's report, and save the states if that was asked for."""
        if not self._is_first_rank:
            return
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It may have been closed.
            sys.stdout.flush()
        states = {}
        for number, summary in enumerate(self.summaries, 1):
            state = states[f"guard_{number}"] = summary.read_state()
            say(f"the report on {summary.title}:\n\n{report_as_text(state)}\n")
        if (path := self.options.state_file) is not None:
            try:
                Path(path).write_text(json.dumps(states["guard_1"] if len(states) == 1 else states))
            except OSError as error:
                say(f"could not save the state: {error}")


GUARDS = ScriptGuards(read_options() or RunOptions())

if hasattr(os, "register_at_fork"):
    # A forked process, such as a data loader's worker, must not repeat its parent's report.
    os.register_at_fork(after_in_child=GUARDS.summaries.clear)
