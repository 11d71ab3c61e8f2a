"""clipcore in Hugging Face's `Trainer`."""

import inspect
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from clipcore._errors import require_installed, warn

require_installed("clipcore_torch.transformers", "transformers", "transformers")

from transformers import Trainer
from transformers.trainer_callback import TrainerCallback

from clipcore import Recovery, Rule
from clipcore_torch._attach._internals import Undo, replace_attribute, wrap_method
from clipcore_torch._callbacks import ClipCallbackBase, GuardCallbackBase, warn_of_trainer_clipping
from clipcore_torch._clipper import Clipper
from clipcore_torch._drop_ins import clip_grad_norm_
from clipcore_torch._integrations._internals import turn_off_own_clipping
from clipcore_torch._params._internals import calling_object, is_fsdp1_wrapper
from clipcore_torch._params._setup_checks import find_engine
from clipcore_torch._runtime import OnEvent

__all__ = ["ClipCallback", "GuardCallback"]


class _StateWhenSaved:
    """Turns into the callback's current state when the Trainer copies its own, to save it.

    `ExportableState` would not do: the Trainer restores such a callback by building a new one
    from JSON arguments, which cannot hold a user's criterion or clipper.
    """

    def __init__(self, callback: ClipCallbackBase) -> None:
        self._callback = callback

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._callback.state_dict(),)


class ClipCallback(ClipCallbackBase, TrainerCallback):
    """Clips once each optimizer step, logs the metrics, and keeps its history in checkpoints.

    Set `max_grad_norm=0` in the `TrainingArguments`, or the Trainer clips to 1 first.

    Args:
        rule: A rule from `clipcore`, or a `clipcore_torch.Clipper`, which is then used itself.
            Text such as `"step_guard()"` stands for its rule. The default is
            `monitor(spike_guard())`.
        on_event: A function that gets each event, as in `Clipper.attach`.
    """

    _last_run: "tuple[weakref.ref[object], dict[str, Any]] | None" = None
    """The model of the last `train()`, and the state that the first one began with."""

    def __init__(
        self, rule: Rule | Clipper | str | None = None, *, on_event: OnEvent | None = None
    ) -> None:
        super().__init__(rule, on_event)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last_run": None}

    @property
    def _key(self) -> str:
        return f"clipcore/{self._label}"

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "lomo" in args.optim or "layerwise" in args.optim:
            raise ValueError(
                f"optim={args.optim.value!r} updates weights during backward, before any global "
                "norm exists, so nothing would be clipped: choose another optim"
            )
        # The Trainer passes a callback neither itself, nor its engine, nor the other callbacks, so
        # only the stack leads to them.
        trainer = calling_object(Trainer)
        engine = find_engine(getattr(trainer, "model_wrapped", None))
        self._detach()
        self._handle_trainer_clipping(args, engine)
        callbacks = []
        # Loggers come before users' callbacks, and would miss the metrics.
        if trainer is not None:
            handler = trainer.callback_handler
            callbacks = sorted(handler.callbacks, key=lambda c: not isinstance(c, ClipCallback))
            handler.callbacks = callbacks
        else:
            warn("ClipCallback could not move ahead of the loggers, which may miss its metrics")
        self._choose_label(callbacks)
        (logged,) = self._logged
        logged.attach(
            kwargs["optimizer"] if engine is None else engine, kwargs["model"], self._on_event
        )
        if self._repairs_buffers():
            logged.repair_buffers_of(kwargs["model"])
        if trainer is not None:
            self._patches += _measure_without_writing(trainer)
        self._reset_if_new_model(kwargs["model"])
        if isinstance(saved := state.stateful_callbacks.get(self._key), dict):
            self.load_state_dict(saved)
        logged.begin_logs(self._label)
        self._begin_run(trainer)
        # An engine's patch collects the losses itself.
        if logged.runtime.wants_loss and engine is None:
            self._observe_losses_of(trainer)
        state.stateful_callbacks[self._key] = _StateWhenSaved(self)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._logged[0].before_forward()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._logged[0].runtime.losses.clear()  # A GradScaler may have dropped their step.

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            (logged,) = self._logged
            metrics = {**self.metrics(), **logged.take_peak()}
            metrics = logged.add_label(self._select_metrics(metrics))
            kwargs["logs"].update(metrics)
            # That list goes into trainer_state.json, and JSON has no inf or NaN.
            state.log_history[-1].update({k: v for k, v in metrics.items() if math.isfinite(v)})
        self._log_events(is_first_rank=state.is_world_process_zero)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.stateful_callbacks[self._key] = self.state_dict()
        self._log_events(is_first_rank=state.is_world_process_zero, is_last=True)
        self._detach()

    def _handle_trainer_clipping(self, args: Any, engine: Any) -> None:
        if engine is None:  # Attaching to an engine warns of the engine's own setting.
            warn_of_trainer_clipping("max_grad_norm", args.max_grad_norm, "0")

    def _begin_run(self, trainer: Any) -> None:
        """Let a subclass start, once the clipper is attached and has any checkpoint's state."""

    def _observe_losses_of(self, trainer: Any) -> None:
        """Wrap `training_step`, since the Trainer shows no callback the loss of a micro-batch."""
        if trainer is None:
            raise ValueError(
                "the rule needs the loss, but ClipCallback cannot find its Trainer: use a rule "
                "that judges the norm, such as skip_spikes(on='norm')"
            )

        def step_and_observe(training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            share = training_step(*args, **kwargs)  # The shares of one step add up to its loss.
            if undo in self._patches:  # Another wrapper may have kept this one in place.
                usual = trainer.args.gradient_accumulation_steps
                count = getattr(trainer, "current_gradient_accumulation_steps", usual)
                self._logged[0].runtime.losses.add(share * count, weight=1 / count)
            return share

        undo = wrap_method(trainer, "training_step", step_and_observe)
        self._patches.append(undo)

    def _reset_if_new_model(self, model: object) -> None:
        """Go back to the first state if the model is new, as each is under `model_init`."""
        if self._last_run is None:
            self._last_run = weakref.ref(model), self.state_dict()
        last_model, first_state = self._last_run
        if last_model() is not model:
            self.load_state_dict(first_state)
            self._last_run = weakref.ref(model), first_state


class GuardCallback(GuardCallbackBase, ClipCallback):
    """A `clipcore_torch.Guard` on the Trainer's optimizer, with its state in the checkpoints.

    It turns `max_grad_norm` off while the Trainer trains, and logs metrics, which begin with
    `guard/`. The arguments are those of `Guard`.
    """

    def _handle_trainer_clipping(self, args: Any, engine: Any) -> None:
        self._patches.append(replace_attribute(args, "max_grad_norm", 0.0))
        if engine is not None:
            self._patches += turn_off_own_clipping(engine)

    def _begin_run(self, trainer: Any) -> None:
        self._start_guarding(watches_inputs=True)
        # Only after the last callback is it known whether the Trainer will save or evaluate.
        if trainer is not None:
            handler = trainer.callback_handler
            for name in ("on_step_end", "on_epoch_end"):
                self._patches.append(wrap_method(handler, name, self._after_callbacks))

    def _after_callbacks(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = call(*args, **kwargs)
        if control.should_save or control.should_evaluate or control.should_training_stop:
            self._guard.before_saving()
        return control


def _measure_without_writing(trainer: Any) -> list[Undo]:
    """Take the Trainer's norm for it. Its own way, clipping to inf, can spread a NaN everywhere."""
    accelerator = trainer.accelerator
    if not accelerator.distributed_type.name.startswith(("NO", "MULTI_", "FSDP")):
        return []  # An engine takes the norm in a way of its own.

    def clip(
        original: Callable[..., Any], parameters: Any, max_norm: float, norm_type: float = 2
    ) -> Any:
        if max_norm != math.inf:
            return original(parameters, max_norm, norm_type)
        accelerator.unscale_gradients()
        measured = trainer.model if is_fsdp1_wrapper(trainer.model) else parameters
        return clip_grad_norm_(measured, max_norm, norm_type)

    return [wrap_method(accelerator, "clip_grad_norm_", clip)]


def guard_from_config(settings: object, source: str) -> GuardCallback:
    """Make a `GuardCallback` for the plugins of axolotl and ms-swift, from the data of their YAML.

    Args:
        settings: The callback's arguments as a mapping, or None for the defaults.
        source: The place where the user wrote them, for the message of an error.
    """
    try:
        arguments = _check_arguments(GuardCallback, {} if settings is None else settings)
        if isinstance(recover := arguments.get("recover"), Mapping):
            arguments["recover"] = Recovery(**_check_arguments(Recovery, recover))
        return GuardCallback(**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {source}: {error}") from None


def _check_arguments(build: Callable[..., object], settings: object) -> dict[str, Any]:
    keys = [name for name in inspect.signature(build).parameters if name != "on_event"]
    if not isinstance(settings, Mapping):
        raise ValueError(f"expected a mapping with any of the keys {keys}, got {settings!r}")
    if unknown := [key for key in settings if key not in keys]:
        raise ValueError(f"unknown key {unknown[0]!r}; the keys are {keys}")
    return dict(settings)
