"""clipcore in Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from clipcore._errors import require_installed


def _find_callback_classes() -> tuple[type, ...]:
    """Return the `Callback` of each installed package, as each accepts only its own subclasses."""
    classes = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            classes.append(importlib.import_module(package).Callback)
    if not classes:
        require_installed("clipcore_torch.lightning", "lightning", "lightning")
        # Lightning is installed but cannot be imported, and this raises the error that says why.
        classes.append(importlib.import_module("lightning.pytorch").Callback)
    return tuple(classes)


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = type("Callback", _find_callback_classes(), {})
    LightningModule = Any
    Trainer = Any

import torch
from torch.optim import Optimizer

from clipcore import Rule, StateError
from clipcore_torch._attach._internals import wrap_method
from clipcore_torch._callbacks import (
    ClipCallbackBase,
    GuardCallbackBase,
    LoggedClipper,
    warn_of_trainer_clipping,
)
from clipcore_torch._clipper import Clipper, copy_settings
from clipcore_torch._integrations import _internals
from clipcore_torch._params._internals import is_fsdp1_wrapper
from clipcore_torch._params._setup_checks import find_engine
from clipcore_torch._runtime import OnEvent, get_runtime

__all__ = ["ClipCallback", "GuardCallback"]


class ClipCallback(ClipCallbackBase, Callback):
    """Clips once each optimizer step, logs the metrics, and keeps its history in checkpoints.

    If it clips several optimizers, as in a GAN, each has its own norm and history. Its metrics
    then begin with `optimizer_0/` and so on, and each event has a key `optimizer`.

    Args:
        rule: A rule from `clipcore`, or a `clipcore_torch.Clipper`, which is then used itself for
            the first optimizer. Text such as `"step_guard()"` stands for its rule. The default is
            `monitor(spike_guard())`.
        optimizers: The positions of the optimizers to clip, as `configure_optimizers` returns them.
            The default is all.
        on_event: A function that gets each event, as in `Clipper.attach`.
    """

    _chosen: tuple[int, ...] | None = None
    """The positions that the user gave as `optimizers`."""
    _positions: tuple[int, ...] = (0,)
    """The position of the optimizer of each clipper in `_logged`."""
    _losses: tuple[torch.Tensor, ...] = ()
    """The losses since the last step. Only the next step shows whose optimizer they are for."""
    _losses_are_used = False

    def __init__(
        self,
        rule: Rule | Clipper | str | None = None,
        *,
        optimizers: int | Sequence[int] | None = None,
        on_event: OnEvent | None = None,
    ) -> None:
        super().__init__(rule, on_event)
        if optimizers is not None:
            self._chosen = _check_positions(optimizers)
            self._make_clippers_for(self._chosen)

    @property
    def state_key(self) -> str:
        # The key leaves out the settings, so that a run can resume with others.
        positions = "" if self._chosen is None else [*self._chosen]
        return f"clipcore{get_runtime(self._clipper).key()}{positions}"

    def metrics(self) -> dict[str, Any]:
        """Return the metrics, as `Clipper.metrics` does."""
        if len(self._logged) == 1:
            return super().metrics()
        clippers = self._clippers().items()
        return {f"optimizer_{i}/{k}": v for i, clip in clippers for k, v in clip.metrics().items()}

    def events(self) -> list[dict[str, Any]]:
        """Return the monitor's events, as `Clipper.events` does."""
        if len(self._logged) == 1:
            return super().events()
        clippers = self._clippers().items()
        events = [{**event, "optimizer": i} for i, clip in clippers for event in clip.events()]
        return sorted(events, key=lambda event: event["step"])

    def state_dict(self) -> dict[str, Any]:
        """Return the clipper's state, or with several optimizers each under `optimizer_0` etc."""
        if len(self._logged) == 1:
            return super().state_dict()
        return {f"optimizer_{i}": clip.state_dict() for i, clip in self._clippers().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from saved state, as `Clipper.load_state_dict` does."""
        saved = _split_by_position(state_dict) or {self._positions[0]: state_dict}
        if self._chosen is not None and tuple(saved) != self._chosen:
            raise StateError(_describe_mismatch(list(saved), self._chosen))
        for state in saved.values():  # A trial comes first, so that a failure changes nothing.
            _copy_without_history(self._clipper).load_state_dict(state)
        self._make_clippers_for(tuple(saved))
        for position, clipper in self._clippers().items():
            clipper.load_state_dict(saved[position])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if find_engine(trainer.model) is None:  # An engine takes the value as its own setting.
            warn_of_trainer_clipping("gradient_clip_val", trainer.gradient_clip_val, "None")
        self._detach()
        self._follow_optimizers(trainer, pl_module)
        self._choose_label(getattr(trainer, "callbacks", ()))
        for position, logged in zip(self._positions, self._logged, strict=True):
            suffix = f"/optimizer_{position}" if len(self._logged) > 1 else ""
            logged.begin_logs(self._label + suffix)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._follow_optimizers(trainer, pl_module)
        for logged in self._logged:
            logged.before_forward()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        if not get_runtime(self._clipper).wants_loss:
            return
        # Lightning has divided it among the micro-batches, and a GradScaler has multiplied it.
        loss = loss.detach() * trainer.accumulate_grad_batches
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            loss = loss / scaler.scale(torch.ones_like(loss))
        # An engine gets a call of `step` for each micro-batch, and the hook with it.
        if find_engine(trainer.model) is not None:
            get_runtime(self._clipper).losses.add(loss, 1 / trainer.accumulate_grad_batches)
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
                logged.runtime.losses.clear()  # A GradScaler may have dropped their step.
                for loss in self._losses:
                    logged.runtime.losses.add(loss, 1 / trainer.accumulate_grad_batches)
            # An optimizer that was replaced during this batch may be running its closure already.
            if logged in replaced:
                logged.join_running_step()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        is_logged = _internals.lightning_logs_this_batch(trainer)
        values = {}
        for logged in self._logged:
            # These are tensors, which Lightning reads only on the steps that it logs.
            if metrics := logged.runtime.metric_tensors(torch.float32):
                if is_logged:
                    peak = logged.take_peak()
                    metrics.update({name: torch.tensor(float(v)) for name, v in peak.items()})
                values.update(logged.add_label(self._select_metrics(metrics)))
        if is_logged:
            self._log_events(is_first_rank=trainer.is_global_zero)
        if new := _internals.update_lightning_logs(trainer, values):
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

    def _clippers(self) -> dict[int, Clipper]:
        return {i: logged.clipper for i, logged in zip(self._positions, self._logged, strict=True)}

    def _make_clippers_for(self, positions: tuple[int, ...]) -> None:
        if positions != self._positions:
            self._detach()
            others = [LoggedClipper(_copy_without_history(self._clipper)) for _ in positions[1:]]
            self._positions = positions
            self._logged = [self._logged[0], *others]

    def _follow_optimizers(
        self, trainer: Trainer, pl_module: LightningModule
    ) -> list[LoggedClipper]:
        """Attach to any optimizers that `fit` has replaced, and return their clippers."""
        optimizers = trainer.optimizers
        wanted = self._chosen or tuple(range(len(optimizers)))
        if not wanted or wanted[-1] >= len(optimizers):
            raise ValueError(
                f"ClipCallback is to clip the optimizers at {[*wanted] or 'any position'}, but "
                f"there are {len(optimizers)}: correct optimizers=, or configure_optimizers"
            )
        if wanted != self._positions:
            if any(logged.clipper.metrics()["steps"] for logged in self._logged):
                raise StateError(_describe_mismatch(self._positions, wanted))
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
            logged.attach(optimizers[position], model, self._wrap_on_event(position))
            if self._repairs_buffers():
                logged.repair_buffers_of(pl_module)
        return [logged for logged, _ in new]

    def _wrap_on_event(self, position: int) -> OnEvent | None:
        on_event = self._on_event
        if on_event is None or len(self._logged) == 1:
            return on_event
        return lambda event: on_event({**event, "optimizer": position})


class GuardCallback(GuardCallbackBase, ClipCallback):
    """A `clipcore_torch.Guard` on the Trainer's optimizer, with its state in the checkpoints.

    Its metrics begin with `guard/`. With several optimizers it clips and bounds each
    one's steps, but never rolls back. The arguments are those of `Guard`.
    """

    @property
    def state_key(self) -> str:
        # The key leaves out the rule, since the checkpoint says which it was.
        return "clipcore.Guard"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        # `on_save_checkpoint` comes too late, when the weights are in the checkpoint already.
        self._patches.append(wrap_method(trainer, "save_checkpoint", self._save_checkpoint))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any
    ) -> None:
        super().on_train_batch_start(trainer, pl_module)
        if (observer := self._guard.observer) is not None:
            # With manual optimization, a forward replay would also run the optimizer.
            replay = functools.partial(_replay_training_step, trainer, pl_module)
            observer.set_wrapper(trainer.strategy.model)
            observer.before_forward(
                replay if pl_module.automatic_optimization else None, (args, {})
            )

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
            self._start_guarding(watches_inputs=False)
        return replaced

    def _select_metrics(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        chosen = super()._select_metrics(metrics)
        return {name: torch.as_tensor(value, dtype=torch.float32) for name, value in chosen.items()}


def _replay_training_step(
    trainer: Trainer, pl_module: LightningModule, batch: Any, index: int
) -> object:
    """Run `training_step` without logging. A forward replay restores the attributes later."""
    vars(pl_module).update(dict.fromkeys(["log", "log_dict"], lambda *_, **__: None))
    takes_index = len(inspect.signature(pl_module.training_step).parameters) > 1
    with trainer.precision_plugin.train_step_context():
        return pl_module.training_step(*([batch, index] if takes_index else [batch]))


def _copy_without_history(clipper: Clipper) -> Clipper:
    return copy_settings(clipper, clipper.rule)


def _check_positions(given: int | Sequence[int]) -> tuple[int, ...]:
    positions = list(given) if isinstance(given, Sequence) else [given]
    if not positions or any(type(position) is not int or position < 0 for position in positions):
        raise ValueError(f"optimizers must be one or more positions from 0, got {given!r}")
    return tuple(sorted(set(positions)))


def _split_by_position(saved: object) -> dict[int, Any]:
    """Split the saved state of a callback with several optimizers. Any other state gives {}."""
    if not isinstance(saved, Mapping):
        return {}
    numbers = {str(key).removeprefix("optimizer_"): state for key, state in saved.items()}
    if not all(map(str.isdecimal, numbers)):
        return {}
    return {int(number): numbers[number] for number in sorted(numbers, key=int)}


def _describe_mismatch(saved: Sequence[int], wanted: Sequence[int]) -> str:
    return (
        f"the histories are those of the optimizers at {[*saved]}, but ClipCallback is to clip "
        f"those at {[*wanted]}: pass optimizers=, which starts afresh"
    )
