"""Callbacks that write a value into a weight after an optimizer step of trainer_runs."""

import lightning
import transformers

from guarded import set_a_weight


class HarmInLightning(lightning.Callback):
    def __init__(self, value, step):
        self.value, self.step = value, step

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (trainer.current_epoch, index + 1) == (0, 2 * self.step):
            set_a_weight(module, self.value)


class HarmInHuggingFace(transformers.TrainerCallback):
    def __init__(self, value, step):
        self.value, self.step = value, step

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            set_a_weight(model, self.value)
