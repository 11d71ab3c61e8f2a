"""The callback that `clipcore run` adds to Lightning's Trainer."""

import warnings
from typing import Any

from _clipcore_run._guards import GUARDS
from clipcore_torch.lightning import GuardCallback


class LightningGuard(GuardCallback):
    """A guard that keeps the Trainer's clipping, and leaves the Trainer if it cannot work."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        others = [each for each in trainer.callbacks if each is not self]
        # The module's `configure_callbacks` may have added a guard since `fit` began.
        if GUARDS.has_own_guard(others, GuardCallback) or not trainer.optimizers:
            trainer.callbacks = others
            return
        try:
            warnings.filterwarnings("ignore", "the trainer's gradient_clip_val")
            super().on_train_start(trainer, pl_module)
        except (ValueError, TypeError) as error:
            self._detach()
            trainer.callbacks = others
            GUARDS.say_once(f"the Trainer is not guarded, because {error}.")
        else:
            GUARDS.follow_callback(self, trainer.optimizers, pl_module)


def add_callback(trainer: Any) -> None:
    if any(isinstance(each, LightningGuard) for each in trainer.callbacks):
        return
    if not GUARDS.has_own_guard(trainer.callbacks, GuardCallback):
        # Lightning keeps its checkpoint callbacks last.
        trainer.callbacks = [LightningGuard(**GUARDS.guard_arguments), *trainer.callbacks]
