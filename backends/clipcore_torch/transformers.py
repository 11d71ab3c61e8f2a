"""clipcore in Hugging Face's `Trainer`."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from clipcore._errors import require, warn

require("clipcore_torch.transformers", "transformers", "transformers")

from transformers import Trainer
from transformers.trainer_callback import TrainerCallback

from clipcore import Recovery, Rule
from clipcore._guard._settings import GuardSettings
from clipcore._rules._text import rule_for_callback
from clipcore_torch._attach._patching import replace_attribute, wrap_method
from clipcore_torch._clipper import Clipper
from clipcore_torch._drop_ins import clip_grad_norm_
from clipcore_torch._guard import clipper_for_guard
from clipcore_torch._guard._callback import GuardingCallback
from clipcore_torch._guard._runtime import GuardRuntime
from clipcore_torch._guard._supervisor import GuardSupervisor
from clipcore_torch._integrations._callback import AttachingCallback, warn_of_own_clipping
from clipcore_torch._integrations._deepspeed._engine import Saveable
from clipcore_torch._integrations._deepspeed._internals import turn_off_own_clipping
from clipcore_torch._params._internals import calling_object, is_fsdp1_wrapper
from clipcore_torch._params._misuse import find_engine
from clipcore_torch._runtime._runtime import OnEvent

__all__ = ["ClipCallback", "GuardCallback"]


class _StateWhenSaved:
    """Turns into the callback's current state when the Trainer copies its own, to save it.

    `ExportableState` would not do: the Trainer restores such a callback by building a new one
    from JSON arguments, which cannot hold a user's criterion or clipper.
    """

    def __init__(self, callback: Saveable) -> None:
        self._callback = callback

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._callback.state_dict(),)


class ClipCallback(AttachingCallback, TrainerCallback):
    """Clips once each optimizer step, logs the metrics, and keeps its history in checkpoints.

    Set `max_grad_norm=0` in the `TrainingArguments`, or the Trainer clips to 1 first.

    Args:
        rule: A rule from `clipcore`, or a `clipcore_torch.Clipper`, which is then used itself.
            Text such as `"step_guard()"` stands for its rule. The default is
            `monitor(spike_guard())`.
        on_event: As in `Clipper.attach`.
    """

    _last_run: "tuple[weakref.ref[object], dict[str, Any]] | None" = None
    """The model of the last `train()`, and the state that the first one began with."""

    _stop_watching: Callable[[], None] | None = None
    """Takes the wrapper that passes on the losses off the Trainer."""

    _restore_trainers_norm: Callable[[], None] | None = None

    def __init__(
        self, rule: Rule | Clipper | str | None = None, *, on_event: OnEvent | None = None
    ) -> None:
        clipper = rule if isinstance(rule, Clipper) else Clipper(rule_for_callback(rule))
        super().__init__(clipper, on_event)

    def __getstate__(self) -> dict[str, Any]:
        of_a_run = dict.fromkeys(["_last_run", "_stop_watching", "_restore_trainers_norm"])
        return {**super().__getstate__(), **of_a_run}

    def _detach(self) -> None:
        super()._detach()
        if self._stop_watching is not None:
            self._stop_watching()
            self._stop_watching = None
        if self._restore_trainers_norm is not None:
            self._restore_trainers_norm()
            self._restore_trainers_norm = None

    @property
    def _key(self) -> str:
        return f"clipcore/{self._label}"

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "lomo" in args.optim or "layerwise" in args.optim:
            raise ValueError(
                f"optim={args.optim.value!r} updates weights during backward, before any global "
                "norm exists, so nothing would be clipped"
                ": choose another optim"
            )
        # The Trainer gives a callback neither itself, nor its engine, nor the other callbacks.
        trainer = calling_object(Trainer)
        engine = find_engine(getattr(trainer, "model_wrapped", None))
        self._detach()
        self._meet_trainers_clipping(args, engine)
        callbacks = []
        # Loggers come before users' callbacks, and would miss the metrics.
        if trainer is not None:
            handler = trainer.callback_handler
            callbacks = sorted(handler.callbacks, key=lambda c: not isinstance(c, ClipCallback))
            handler.callbacks = callbacks
        else:
            warn("ClipCallback could not move ahead of the loggers, which may miss its metrics")
        self._find_label(callbacks)
        (logged,) = self._logged
        logged.attach(
            kwargs["optimizer"] if engine is None else engine, kwargs["model"], self._on_event
        )
        if self._repairs_buffers():
            logged.repair_buffers_of(kwargs["model"])
        if trainer is not None:
            self._restore_trainers_norm = _measure_without_writing(trainer)
        self._start_over_for_a_new(kwargs["model"])
        if isinstance(saved := state.stateful_callbacks.get(self._key), dict):
            self.load_state_dict(saved)
        logged.begin_logs(self._label)
        self._begin_run(trainer)
        # An engine is shown each loss itself.
        if logged.runtime.wants_loss and engine is None:
            self._observe_losses_of(trainer)
        state.stateful_callbacks[self._key] = _StateWhenSaved(self)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._logged[0].before_forward()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._logged[0].runtime.losses.forget()  # A GradScaler may have dropped their step.

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            (logged,) = self._logged
            metrics = logged.labelled(self._for_the_log({**self.metrics(), **logged.peak()}))
            kwargs["logs"].update(metrics)
            # That list goes into trainer_state.json, and JSON has no inf or NaN.
            state.log_history[-1].update({k: v for k, v in metrics.items() if math.isfinite(v)})
        self._log_events(is_first_rank=state.is_world_process_zero)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.stateful_callbacks[self._key] = self.state_dict()
        self._log_events(is_first_rank=state.is_world_process_zero, is_last=True)
        self._detach()

    def _meet_trainers_clipping(self, args: Any, engine: Any) -> None:
        if engine is None:  # Attaching to one warns of its own setting.
            warn_of_own_clipping("max_grad_norm", args.max_grad_norm, "0")

    def _begin_run(self, trainer: Any) -> None:
        """The clipper is attached, and has any checkpoint's state."""

    def _observe_losses_of(self, trainer: Any) -> None:
        """The Trainer shows no callback the loss of each micro-batch."""
        if trainer is None:
            raise ValueError(
                "the rule needs the loss, but ClipCallback cannot find its Trainer"
                ": use a rule that judges the norm, such as skip_spikes(on='norm')"
            )

        def observed(training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            share = training_step(*args, **kwargs)  # The shares of one step add up to its loss.
            if self._stop_watching is stop:  # Another wrapper may have kept this one in place.
                usual = trainer.args.gradient_accumulation_steps
                count = getattr(trainer, "current_gradient_accumulation_steps", usual)
                self._logged[0].runtime.losses.observe(share * count, weight=1 / count)
            return share

        stop = self._stop_watching = wrap_method(trainer, "training_step", observed)

    def _start_over_for_a_new(self, model: object) -> None:
        """With `model_init`, each `train()` is a new run. It begins as the first one did."""
        if self._last_run is None:
            self._last_run = weakref.ref(model), self.state_dict()
        last_model, first_state = self._last_run
        if last_model() is not model:
            self.load_state_dict(first_state)
            self._last_run = weakref.ref(model), first_state


class GuardCallback(GuardingCallback, ClipCallback):
    """A `clipcore_torch.Guard` on the Trainer's optimizer, with its state in the checkpoints.

    It turns `max_grad_norm` off while the Trainer trains, and logs six metrics, which begin with
    `guard/`. The arguments are those of `Guard`.
    """

    def __init__(
        self,
        rule: Rule | Clipper | str | None = None,
        *,
        recover: Recovery | bool = True,
        limit_rate: bool = True,
        stacked: str | Sequence[str] = (),
        on_event: OnEvent | None = None,
    ) -> None:
        ClipCallback.__init__(self, clipper_for_guard(rule, stacked), on_event=on_event)
        settings = GuardSettings.checked(recover, limit_rate)
        self._guard = GuardRuntime(self._clipper, settings, on_event, has_own_rule=rule is not None)
        self._patches = []

    def _add_hooks(self, supervisor: GuardSupervisor) -> None:
        supervisor.watch_the_inputs()

    def _meet_trainers_clipping(self, args: Any, engine: Any) -> None:
        self._patches.append(replace_attribute(args, "max_grad_norm", 0.0))
        if engine is not None:
            self._patches.append(turn_off_own_clipping(engine))

    def _begin_run(self, trainer: Any) -> None:
        self._start_guarding()
        # Only after the last callback is it known whether the Trainer will save or evaluate.
        for name in () if trainer is None else ("on_step_end", "on_epoch_end"):
            self._patches.append(wrap_method(trainer.callback_handler, name, self._after_callbacks))

    def _after_callbacks(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = call(*args, **kwargs)
        if control.should_save or control.should_evaluate or control.should_training_stop:
            self._guard.before_saving()
        return control


def _measure_without_writing(trainer: Any) -> Callable[[], None] | None:
    """The Trainer logs the norm by clipping to inf, which can spread one NaN to every gradient.

    Returns the way back, unless an engine takes that norm in a way of its own.
    """
    accelerator = trainer.accelerator
    if not accelerator.distributed_type.name.startswith(("NO", "MULTI_", "FSDP")):
        return None

    def clip(
        own: Callable[..., Any], parameters: Any, max_norm: float, norm_type: float = 2
    ) -> Any:
        if max_norm != math.inf:
            return own(parameters, max_norm, norm_type)
        accelerator.unscale_gradients()
        measured = trainer.model if is_fsdp1_wrapper(trainer.model) else parameters
        return clip_grad_norm_(measured, max_norm, norm_type)

    return wrap_method(accelerator, "clip_grad_norm_", clip)
