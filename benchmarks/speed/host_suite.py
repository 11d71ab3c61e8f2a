"""What the host spends around the clipping: finding shards, and a trainer's callback."""

import tempfile
import time

import lightning
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import clipcore_torch
from clipcore_torch._params import collect_parameters
from clipcore_torch._params._tensors import distributed_tensors
from clipcore_torch.lightning import ClipCallback
from speed.harness import compare, print_row, wanted


def shards(title):
    """As one of eight ranks, whose collectives do nothing."""
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh = init_device_mesh("cpu", (8,))

    def sharded():
        return DTensor.from_local(torch.randn(8, 8), mesh, [Shard(0)])

    params = [nn.Parameter(sharded()) for _ in range(300)]
    for param in params:
        param.grad = sharded()
    found, clip = collect_parameters(params), clipcore_torch.spike_guard()
    fresh = iter([[sharded() for _ in params] for _ in range(43)])  # As after each backward pass.
    entries = {
        "clipcore, finding shards": lambda: distributed_tensors(found, None),
        "clipcore, the whole step": lambda: clip(params),
        "clipcore get_total_norm": lambda: clipcore_torch.get_total_norm(next(fresh)),
        "clip_grad_norm_": lambda: nn.utils.clip_grad_norm_(params, 1e9),
    }
    compare(title, entries, 40)
    dist.destroy_process_group()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def callback(title):
    """The time in its hooks. The clipping itself happens in the optimizer's step."""
    for every in (50, 1):
        hooks, spent = ClipCallback(), []

        def timing(hook, spent=spent):
            def timed_hook(*args):
                start = time.perf_counter()
                hook(*args)
                spent.append(time.perf_counter() - start)

            return timed_hook

        names = ["train_batch_start", "before_backward", "before_optimizer_step", "train_batch_end"]
        for name in names:
            setattr(hooks, f"on_{name}", timing(getattr(hooks, f"on_{name}")))
        with tempfile.TemporaryDirectory() as folder:
            lightning.Trainer(
                accelerator="cpu",
                callbacks=[hooks],
                max_epochs=1,
                log_every_n_steps=every,
                logger=lightning.pytorch.loggers.CSVLogger(folder),
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(Model(), torch.utils.data.DataLoader(torch.randn(500, 64, 8), batch_size=None))
        each = np.reshape(spent, (-1, len(names))).sum(axis=1) * 1e3
        times = {"Median": f"{np.median(each):.3f} ms", "Mean": f"{each.mean():.3f} ms"}
        print_row({"Work": f"{title}, logging every {every}", **times})


torch.manual_seed(0)
for title, case in {"300 DTensors": shards, "Lightning's callback, a batch": callback}.items():
    if wanted(title):
        case(title)
