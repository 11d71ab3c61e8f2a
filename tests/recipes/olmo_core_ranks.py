"""OLMo-core's own trainer with the recipe, under FSDP on CPU ranks. Run it with torchrun."""

import torch
import torch.distributed as dist
from olmo_core.data import DataLoaderBase
from olmo_core.distributed import parallel
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import Callback, CheckpointerCallback
from olmo_core.train.train_module import TransformerDataParallelConfig, TransformerTrainModuleConfig

from recipes import page, scripted

TOKENS = 8


class Tokens(DataLoaderBase):
    total_batches = 100

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass

    def reshuffle(self, epoch=None, **kwargs):
        self._epoch = epoch

    def _iter_batches(self):
        return (self.get_mock_batch() for _ in range(self.total_batches))

    def get_mock_batch(self):
        return {"input_ids": torch.arange(TOKENS)[None]}


class Script(Callback):
    """Sets each step's norm or loss ahead of the recipe, and notes what came of it."""

    priority = 1

    def __init__(self, losses):
        self.losses, self.applied, self.moved, self.logged = losses, [], [], []

    def post_attach(self):
        self.params = list(self.trainer.train_module.model.parameters())

    def pre_train(self):
        self.trainer.train_module.optim.register_step_pre_hook(self.note_norm)

    def pre_optim_step(self):
        self.before = scripted.flat(self.params)
        scripted.rescale(self.params, 1 if self.losses else scripted.NORMS[self.step - 1])
        if self.losses:  # Only the last rank sees the spike.
            own = 2 * self.losses[self.step - 1] - 1 if dist.get_rank() else 1
            self.trainer.get_metric("train/CE loss").fill_(own)

    def note_norm(self, *args):
        grads = [param.grad for param in self.params if param.grad is not None]
        self.applied.append(scripted.flat(grads).norm().item() if grads else 0)

    def post_train_batch(self):
        self.moved.append(not scripted.flat(self.params).equal(self.before))

    def log_metrics(self, step, metrics):
        if "optim/total grad norm" in metrics:
            self.logged.append(metrics["optim/total grad norm"])


def train(folder, rule, steps, losses=None):
    parallel._WORLD_MESH = None  # OLMo-core expects one run in a process.
    model = TransformerConfig.llama_like(d_model=16, vocab_size=TOKENS, n_layers=1, n_heads=2)
    module = TransformerTrainModuleConfig(
        rank_microbatch_size=TOKENS,
        max_sequence_length=TOKENS,
        optim=AdamWConfig(lr=0.01),
        max_grad_norm=1.0,
        dp_config=TransformerDataParallelConfig(name=parallel.DataParallelType.fsdp),
    ).build(model.build())
    config = TrainerConfig(save_folder=str(folder), max_duration=Duration.steps(steps))
    config.with_callback("checkpointer", CheckpointerCallback(save_async=False))
    rank = dist.get_rank()
    tokens = Tokens(work_dir=folder, global_batch_size=2 * TOKENS, dp_world_size=2, dp_rank=rank)
    trainer = config.build(module, tokens)
    trainer.add_callback("script", script := Script(losses))
    if guard := rule and page.run("OLMo-core").Guard(rule):
        trainer.add_callback("clipper", guard)
    trainer.fit()
    seen = {"applied": script.applied, "moved": script.moved, "logged": script.logged}
    return {**seen, "state": guard and guard.clipper.state_dict()}


if __name__ == "__main__":
    scripted.run_on_this_rank(train, {})
