"""Guard a sharded model: `torchrun --standalone --nproc-per-node 2 examples/torchrun_fsdp.py DIR`.

It runs on the CPU, and saves a checkpoint in DIR that loads at any world size.
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import clipcore_torch
from digits import batches

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
guard = clipcore_torch.Guard(optimizer, model)  # It finds the process groups from the parameters.

images, labels = load_digits(return_X_y=True)
for x, y in batches((images / 16).astype("float32"), labels, steps=100):
    optimizer.zero_grad()
    logits = model(torch.tensor(x[rank::ranks]))
    loss = nn.functional.cross_entropy(logits, torch.tensor(y[rank::ranks]))
    guard.observe_loss(loss)
    loss.backward()
    optimizer.step()

print(f"rank {rank}: {guard.metrics()}\n", end="", flush=True)
dcp.save({"model": model.state_dict(), "guard": guard}, checkpoint_id=sys.argv[1])
# PyTorch's caches keep the mesh, and so gloo's threads, alive past the last line. One that is still
# freeing the last collective's tensors when Python exits aborts the process. This lets it finish.
dist.barrier()
dist.destroy_process_group()
