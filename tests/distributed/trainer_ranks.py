"""Runs on two ranks. Each takes one of a step's two micro-batches, so `by_hand` is the answer."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import clipcore_torch.lightning
import clipcore_torch.transformers
from launch import shared_folder
from torch_training import RULE, batches, by_hand, fully_shard
from trainer_runs import hugging_face_trainer, lightning_run

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")  # The data has a NaN.
DATA = batches(nan_at=[5])


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="true"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)  # For the cases that follow.


def check(callback, weights):
    expected, norms = by_hand(DATA)
    assert_close(callback.state_dict()["history"]["norms"], [norms], rtol=1e-4, atol=0)
    assert callback.metrics()["skipped_steps"] == 1
    whole = [w.full_tensor() if isinstance(w, DTensor) else w for w in weights]
    assert_close(whole, expected, rtol=1e-4, atol=1e-5)


def in_lightning(strategy, shard=None):
    callback = clipcore_torch.lightning.ClipCallback(RULE)
    options = {"devices": 2, "strategy": strategy, "accumulate_grad_batches": 1}
    options["use_distributed_sampler"] = False  # It would shuffle.
    own = DATA.reshape(-1, 2, 2, 5)[:, dist.get_rank()]
    return callback, *lightning_run(shared_folder(), own, [callback], shard=shard, **options)


def test_lightning_ddp():
    callback, model, _ = in_lightning("ddp")
    check(callback, model.parameters())


def test_lightning_fsdp2():
    from lightning.pytorch.strategies import ModelParallelStrategy

    def shard(model):
        fully_shard(model.net, mesh=model.device_mesh["data_parallel"])

    callback, model, _ = in_lightning(ModelParallelStrategy(2, 1), shard)
    check(callback, model.parameters())


def test_lightning_fsdp1():
    from lightning.pytorch.strategies import FSDPStrategy

    class OnCpu(FSDPStrategy):
        def _setup_model(self, model):
            return FSDP(model, device_id=torch.device("cpu"), use_orig_params=True)

    callback, _, trainer = in_lightning(OnCpu())
    check(callback, trainer.model.state_dict().values())


def in_hugging_face(shard=None):
    callback = clipcore_torch.transformers.ClipCallback(RULE)
    options = {"gradient_accumulation_steps": 1, "ddp_backend": "gloo", "save_strategy": "no"}
    options["remove_unused_columns"] = False
    trainer = hugging_face_trainer(shared_folder(), DATA, [callback], **options)
    if shard:
        # accelerate applies FSDP only on accelerators, so here it is handed a sharded model.
        trainer.model = trainer.model_wrapped = shard(trainer.model)
        trainer.accelerator.prepare_model = lambda model, **_: model
    trainer.train()
    check(callback, trainer.model.state_dict().values())


def test_hugging_face_ddp():
    in_hugging_face()


def test_hugging_face_fsdp2():
    in_hugging_face(fully_shard)


def test_hugging_face_fsdp1():
    in_hugging_face(lambda model: FSDP(model, device_id=torch.device("cpu"), use_orig_params=True))
