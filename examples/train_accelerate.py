"""Train on digits with a faulty schedule in accelerate, with a fixed limit and with a guard."""

import torch
from accelerate import Accelerator
from torch import nn

import clipcore_torch
from digits import RATE, compare, rate_factor


def train(is_guarded, batches, test_x):
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    guard = clipcore_torch.Guard(optimizer, model) if is_guarded else None
    if guard:
        accelerator.register_for_checkpointing(guard)

    losses = []
    for x, y in batches:
        loss = nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y))
        accelerator.backward(loss)
        if guard:
            guard.observe_loss(loss)
        else:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model(torch.tensor(test_x)).detach().numpy(), losses, guard


if __name__ == "__main__":
    compare("accelerate", train)
