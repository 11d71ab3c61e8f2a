"""The callback that `clipcore run` adds to Hugging Face's Trainer."""

from typing import Any

from transformers import Trainer

from _clipcore_run._guards import GUARDS
from clipcore_torch._params._internals import calling_object
from clipcore_torch.transformers import GuardCallback


class HuggingFaceGuard(GuardCallback):
    """A guard that keeps the Trainer's clipping, and leaves the Trainer if it cannot work."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            super().on_train_begin(args, state, control, **kwargs)
        except (ValueError, TypeError) as error:
            self._detach()
            trainer: Any = calling_object(Trainer)
            handler = trainer.callback_handler
            handler.callbacks = [each for each in handler.callbacks if each is not self]
            GUARDS.say_once(f"the Trainer is not guarded, because {error}.")
        else:
            GUARDS.follow_callback(self, [kwargs["optimizer"]], kwargs["model"])

    def _handle_trainer_clipping(self, args: Any, engine: Any) -> None:
        """Leave `max_grad_norm` as it is, since the learning rate may have been tuned with it."""


def add_callback(trainer: Any) -> None:
    callbacks = trainer.callback_handler.callbacks
    if any(isinstance(each, HuggingFaceGuard) for each in callbacks):
        return
    if not GUARDS.has_own_guard(callbacks, GuardCallback):
        trainer.add_callback(HuggingFaceGuard(**GUARDS.guard_arguments))
