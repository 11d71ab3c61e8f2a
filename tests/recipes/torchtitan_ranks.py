"""torchtitan's own trainer with the recipe, under FSDP on CPU ranks. Run it with torchrun."""

# ruff: noqa: E402
import types
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed.pipelining as pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torchtitan.tools import utils

import clipcore
from recipes import page, scripted


def nothing(*args, **kwargs):
    pass


# torchtitan expects an accelerator, and PyTorch 2.15. Its modules read these as they are imported.
utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(
        ["set_device", "empty_cache", "synchronize", "reset_peak_memory_stats"], nothing
    ),
    current_device=lambda: 0,
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {},
)
pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None
dist.set_timeout = nothing

from torchtitan.components import checkpointer, loss, optim, tokenizer
from torchtitan.components.data import loader
from torchtitan.components.data import types as batches
from torchtitan.config.configs import TrainingConfig
from torchtitan.models.base import BaseModel
from torchtitan.trainer import Trainer

TOKENS = 8


class Bigrams(BaseModel):
    """torchtitan's own models have no attention that trains on a CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseModel.Config):
        def get_nparams_and_flops(self, model, seq_len):
            return 1, 1

    def __init__(self, config):
        super().__init__()
        self.table = torch.nn.Parameter(torch.empty(TOKENS, 3))
        self.head = torch.nn.Parameter(torch.empty(3, TOKENS))

    def init_weights(self, **kwargs):
        for param in self.parameters():
            param.to_local().normal_()

    def parallelize(self, *, parallelism_context, **kwargs):
        return fully_shard(self, mesh=parallelism_context.get_mesh("dp"))

    _apply_fsdp = nothing

    def preprocess_inputs(self, batch, **kwargs):
        return batch["input"], batch["labels"], {}, {}

    def forward(self, tokens):
        return self.table[tokens] @ self.head


class Tokens(loader.BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(loader.BaseDataLoader.Config):
        pass

    __init__ = load_state_dict = nothing

    def state_dict(self):
        return {}

    def __iter__(self):
        tokens = torch.arange(TOKENS)
        while True:
            yield batches.TokenizedTrainingMicrobatch(
                input=tokens,
                labels=tokens.roll(1 + dist.get_rank()),
                positions=tokens,
                padding_mask=tokens < 0,
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )


class NoTokenizer(tokenizer.BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(tokenizer.BaseTokenizer.Config):
        pass

    __init__ = encode = decode = get_vocab_size = nothing


def train(folder, rule, steps, losses=None, **loading):
    """For each step: the norm that AdamW got, whether the weights moved, and the logged norm."""
    trainer = Trainer.Config(
        model=Bigrams.Config(),
        dataloader=Tokens.Config(),
        tokenizer=NoTokenizer.Config(),
        loss=loss.CrossEntropyLoss.Config(),
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(
                optimizers=[optim.AdamW.Config(pattern=".*", lr=0.01)]
            )
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS, max_context_length=TOKENS, steps=steps
        ),
        checkpointer=checkpointer.CheckpointManager.Config(last_save_model_only=False, **loading),
        activation_remat=None,
        dump_folder=str(folder),
    ).build()
    engine, seen = trainer.engine, {"applied": [], "moved": [], "logged": []}
    clipper = rule and page.run("torchtitan").guard(engine, rule)
    params, optim_step = engine.optim.parameters, engine.optim_step

    def note_norm(*args):
        seen["applied"][-1] = scripted.flat(param.grad for param in params).norm().item()

    def scripted_step():
        step, before = engine.num_completed_steps, scripted.flat(params)
        scripted.rescale(params, 1 if losses else scripted.NORMS[step])
        if losses:  # Only the last rank sees the spike.
            engine.loss = torch.tensor(losses[step] - 1 if dist.get_rank() else 1.0)
        seen["applied"].append(0)
        norm = optim_step()
        seen["moved"].append(not scripted.flat(params).equal(before))
        seen["logged"].append(norm.item())
        return norm

    engine.optim.optimizers.register_step_pre_hook(note_norm)
    engine.optim_step = scripted_step
    trainer.train()
    trainer.close()
    return {**seen, "state": clipper and clipper.state_dict()}


def decide_on_dtensors():
    mesh = dist.init_device_mesh("cpu", (2,))
    own = torch.tensor([3.0 + dist.get_rank()])
    norms = [
        torch.nn.utils.get_total_norm([DTensor.from_local(own, mesh, [Shard(0)])]),
        DTensor.from_local(own, mesh, [Partial()]),
    ]
    return [1 / clipcore.Clipper(clipcore.clip_norm(1)).decide(norm).scale for norm in norms]


if __name__ == "__main__":
    scripted.run_on_this_rank(
        train, {"exclude_from_loading": ["clipper"]}, dtensors=decide_on_dtensors
    )
