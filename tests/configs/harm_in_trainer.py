"""`harming` as a callback of Hugging Face's Trainer."""

from transformers import TrainerCallback

from configs import harming


class Harm(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        harming.spoil_a_gradient(model, state.global_step)

    def on_step_end(self, args, state, control, model, **_):
        harming.spoil_the_weights(model, state.global_step)
