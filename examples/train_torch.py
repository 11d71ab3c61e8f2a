"""Train on digits with a faulty schedule in PyTorch, with a fixed limit and with a guard."""

import torch
from torch import nn

import clipcore_torch
from digits import RATE, compare, rate_factor


def train(is_guarded, batches, test_x):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    guard = clipcore_torch.Guard(optimizer, model) if is_guarded else None

    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y))
        loss.backward()
        if guard:
            guard.observe_loss(loss)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return model(torch.tensor(test_x)).detach().numpy(), losses, guard


if __name__ == "__main__":
    compare("torch", train)
