"""clipcore in Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from clipcore._errors import require


def _callback_classes() -> tuple[type, ...]:
    """The packages are twins, and each takes only subclasses of its own `Callback`."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            found.append(importlib.import_module(package).Callback)
    if not found:
        require("clipcore_torch.lightning", "lightning", "lightning")
    return tuple(found or [importlib.import_module("lightning.pytorch").Callback])  # To say why.


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = type("Callback", _callback_classes(), {})
    LightningModule = Any
    Trainer = Any

import torch
from torch.optim import Optimizer

from clipcore import Recovery, Rule, StateError
from clipcore._guard._settings import GuardSettings
from clipcore._rules._text import rule_for_callback
from clipcore_torch._attach._patching import wrap_method
from clipcore_torch._clipper import Clipper, with_settings_of
from clipcore_torch._guard import clipper_for_guard
from clipcore_torch._guard._callback import GuardingCallback
from clipcore_torch._guard._runtime import GuardRuntime
from clipcore_torch._integrations import _internals
from clipcore_torch._integrations._callback import (
    AttachingCallback,
    LoggedClipper,
    warn_of_own_clipping,
)
from clipcore_torch._params._internals import is_fsdp1_wrapper
from clipcore_torch._params._misuse import find_engine
from clipcore_torch._runtime._base import BaseClipper, runtime_of
from clipcore_torch._runtime._runtime import OnEvent

__all__ = ["ClipCallback", "GuardCallback"]


class ClipCallback(AttachingCallback, Callback):
    """Clips once each optimizer step, logs the metrics, and keeps its history in checkpoints.

    If it clips several optimizers, as in a GAN, each has its own norm and history. Its metrics
    then begin with `optimizer_0/` and so on, and each event has a key `optimizer`.

    Args:
        rule: A rule from `clipcore`, or a `clipcore_torch.Clipper`, which is then used itself for
            the first optimizer. Text such as `"step_guard()"` stands for its rule. The default is
            `monitor(spike_guard())`.
        optimizers: The positions of those to clip, as `configure_optimizers` returns them. The
            default is all.
        on_event: As in `Clipper.attach`.
    """

    _chosen: tuple[int, ...] | None = None
    _positions: tuple[int, ...] = (0,)
    """Of the optimizers that `_logged` are for."""
    _losses: tuple[torch.Tensor, ...] = ()
    """Since the last step. With several optimizers, only the next step shows whose they are."""
    _losses_are_used = False

    def __init__(
        self,
        rule: Rule | Clipper | str | None = None,
        *,
        optimizers: int | Sequence[int] | None = None,
        on_event: OnEvent | None = None,
    ) -> None:
        clipper = rule if isinstance(rule, Clipper) else Clipper(rule_for_callback(rule))
        super().__init__(clipper, on_event)
        if optimizers is not None:
            self._chosen = _checked_positions(optimizers)
            self._make_clippers_for(self._chosen)

    @property
    def state_key(self) -> str:
        # Without the settings, so that a run can resume with others.
        positions = "" if self._chosen is None else [*self._chosen]
        return f"clipcore{runtime_of(self._clipper).key()}{positions}"

    def metrics(self) -> dict[str, Any]:
        """As `Clipper.metrics`."""
        if len(self._logged) == 1:
            return super().metrics()
        each = self._clippers().items()
        return {f"optimizer_{i}/{k}": v for i, clip in each for k, v in clip.metrics().items()}

    def events(self) -> list[dict[str, Any]]:
        """As `Clipper.events`."""
        if len(self._logged) == 1:
            return super().events()
        each = self._clippers().items()
        events = [{**event, "optimizer": i} for i, clip in each for event in clip.events()]
        return sorted(events, key=lambda event: event["step"])

    def state_dict(self) -> dict[str, Any]:
        """As `Clipper.state_dict`. Several optimizers' are under `optimizer_0` and so on."""
        if len(self._logged) == 1:
            return super().state_dict()
        return {f"optimizer_{i}": clip.state_dict() for i, clip in self._clippers().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As `Clipper.load_state_dict`."""
        saved = _by_position(state_dict) or {self._positions[0]: state_dict}
        if self._chosen is not None and tuple(saved) != self._chosen:
            raise StateError(_other_optimizers(list(saved), self._chosen))
        for state in saved.values():  # First, so that a failure changes nothing.
            _without_history(self._clipper).load_state_dict(state)
        self._make_clippers_for(tuple(saved))
        for position, clipper in self._clippers().items():
            clipper.load_state_dict(saved[position])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if find_engine(trainer.model) is None:  # An engine takes it over as its own setting.
            warn_of_own_clipping("gradient_clip_val", trainer.gradient_clip_val, "None")
        self._detach()
        self._follow_optimizers(trainer, pl_module)
        self._find_label(getattr(trainer, "callbacks", ()))
        for position, logged in zip(self._positions, self._logged, strict=True):
            own = f"/optimizer_{position}" if len(self._logged) > 1 else ""
            logged.begin_logs(self._label + own)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._follow_optimizers(trainer, pl_module)
        for logged in self._logged:
            logged.before_forward()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        if not runtime_of(self._clipper).wants_loss:
            return
        # Lightning has divided it among the micro-batches, and a GradScaler has multiplied it.
        loss = loss.detach() * trainer.accumulate_grad_batches
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            loss = loss / scaler.scale(torch.ones_like(loss))
        # An engine gets a call of `step` for each micro-batch, and the hook with it.
        if find_engine(trainer.model) is not None:
            runtime_of(self._clipper).losses.observe(loss, 1 / trainer.accumulate_grad_batches)
            return
        self._losses = (loss,) if self._losses_are_used else (*self._losses, loss)
        self._losses_are_used = False

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        replaced = self._follow_optimizers(trainer, pl_module)
        self._losses_are_used = True
        for logged in self._logged:
            if self._losses and logged.attached_to is optimizer:
                logged.runtime.losses.forget()  # A GradScaler may have dropped their step.
                for loss in self._losses:
                    logged.runtime.losses.observe(loss, 1 / trainer.accumulate_grad_batches)
            # If it was replaced during this batch, its step may be running the closure already.
            if logged in replaced:
                logged.join_running_step()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        is_logged = _internals.lightning_logs_this_batch(trainer)
        values = {}
        for logged in self._logged:
            # As tensors, which Lightning reads only on the steps that it logs.
            own = logged.runtime.metric_tensors(torch.float32)
            if own and is_logged:
                own.update({name: torch.tensor(float(v)) for name, v in logged.peak().items()})
            values.update(logged.labelled(own and self._for_the_log(own)))
        if is_logged:
            self._log_events(is_first_rank=trainer.is_global_zero)
        if new := _internals.log_again_in_lightning(trainer, values):
            pl_module.log_dict(new, on_step=True, on_epoch=False, batch_size=1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._detach()
        self._log_events(is_first_rank=trainer.is_global_zero, is_last=True)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # The events may say why. After a device's error neither they nor the weights can be read.
        with contextlib.suppress(RuntimeError):
            self._detach()
            self._log_events(is_first_rank=trainer.is_global_zero, is_last=True)

    def _clippers(self) -> dict[int, BaseClipper]:
        return {i: logged.clipper for i, logged in zip(self._positions, self._logged, strict=True)}

    def _make_clippers_for(self, positions: tuple[int, ...]) -> None:
        if positions != self._positions:
            self._detach()
            others = [LoggedClipper(_without_history(self._clipper)) for _ in positions[1:]]
            self._positions = positions
            self._logged = [self._logged[0], *others]

    def _follow_optimizers(
        self, trainer: Trainer, pl_module: LightningModule
    ) -> list[LoggedClipper]:
        """Attach to the trainer's optimizers, which `fit` may replace. Returns the new ones'."""
        optimizers = trainer.optimizers
        wanted = self._chosen or tuple(range(len(optimizers)))
        if not wanted or wanted[-1] >= len(optimizers):
            raise ValueError(
                f"ClipCallback is to clip the optimizers at {[*wanted] or 'any position'}, but "
                f"there are {len(optimizers)}"
                ": correct optimizers=, or configure_optimizers"
            )
        if wanted != self._positions:
            if any(logged.clipper.metrics()["steps"] for logged in self._logged):
                raise StateError(_other_optimizers(self._positions, wanted))
            self._make_clippers_for(wanted)
        new = [
            (logged, i)
            for i, logged in zip(wanted, self._logged, strict=True)
            if logged.attached_to is not optimizers[i]
        ]
        for logged, position in new:
            # FSDP1's wrapper and an engine know the shards. Other wrappers only add to the names.
            outer = trainer.model
            knows_shards = is_fsdp1_wrapper(outer) or find_engine(outer) is not None
            model = outer if outer is not None and knows_shards else pl_module
            logged.attach(optimizers[position], model, self._on_event_of(position))
            if self._repairs_buffers():
                logged.repair_buffers_of(pl_module)
        return [logged for logged, _ in new]

    def _on_event_of(self, position: int) -> OnEvent | None:
        on_event = self._on_event
        if on_event is None or len(self._logged) == 1:
            return on_event
        return lambda event: on_event({**event, "optimizer": position})


class GuardCallback(GuardingCallback, ClipCallback):
    """A `clipcore_torch.Guard` on the Trainer's optimizer, with its state in the checkpoints.

    It logs six metrics, which begin with `guard/`. With several optimizers it clips and bounds each
    one's steps, but never rolls back. The arguments are those of `Guard`.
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

    @property
    def state_key(self) -> str:
        # Without the rule, since the checkpoint says which it was.
        return "clipcore.Guard"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        # `on_save_checkpoint` comes too late, when the weights are in the checkpoint already.
        self._patches.append(wrap_method(trainer, "save_checkpoint", self._save_checkpoint))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any
    ) -> None:
        super().on_train_batch_start(trainer, pl_module)
        if (supervisor := self._guard.supervisor) is not None:
            # With manual optimization, the step would also run the optimizer.
            again = functools.partial(_training_step, trainer, pl_module)
            supervisor.note_wrapper(trainer.strategy.model)
            supervisor.note_call(again if pl_module.automatic_optimization else None, (args, {}))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._guard.before_saving()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._guard.before_saving()
        super().on_train_end(trainer, pl_module)

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._guard.before_saving()
        save(*args, **kwargs)

    def _follow_optimizers(
        self, trainer: Trainer, pl_module: LightningModule
    ) -> list[LoggedClipper]:
        replaced = super()._follow_optimizers(trainer, pl_module)
        if replaced:
            self._start_guarding()
        return replaced

    def _for_the_log(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        chosen = super()._for_the_log(metrics)
        return {name: torch.as_tensor(value, dtype=torch.float32) for name, value in chosen.items()}


def _training_step(trainer: Trainer, pl_module: LightningModule, batch: Any, index: int) -> object:
    """A second time, in a search for a NaN. That puts back the module's attributes afterwards."""
    vars(pl_module).update(dict.fromkeys(["log", "log_dict"], lambda *_, **__: None))
    takes_index = len(inspect.signature(pl_module.training_step).parameters) > 1
    with trainer.precision_plugin.train_step_context():
        return pl_module.training_step(*[batch, index][: 1 + takes_index])


def _without_history(clipper: BaseClipper) -> Clipper:
    return with_settings_of(clipper, clipper.rule)


def _checked_positions(given: int | Sequence[int]) -> tuple[int, ...]:
    positions = list(given) if isinstance(given, Sequence) else [given]
    if not positions or any(type(position) is not int or position < 0 for position in positions):
        raise ValueError(f"optimizers must be one or more positions from 0, got {given!r}")
    return tuple(sorted(set(positions)))


def _by_position(saved: object) -> dict[int, Any]:
    """The states in that of a callback with several optimizers, and none for any other."""
    if not isinstance(saved, Mapping):
        return {}
    numbers = {str(key).removeprefix("optimizer_"): state for key, state in saved.items()}
    if not all(map(str.isdecimal, numbers)):
        return {}
    return {int(number): numbers[number] for number in sorted(numbers, key=int)}


def _other_optimizers(known: Sequence[int], wanted: Sequence[int]) -> str:
    return (
        f"the histories are those of the optimizers at {[*known]}, but ClipCallback is to clip "
        f"those at {[*wanted]}: pass optimizers=, which starts afresh"
    )
