"""The models, their data, and one training run."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits
from torch import nn

import clipcore_torch

CONTEXT, SYMBOLS = 32, 128


@dataclass(frozen=True)
class Task:
    model: Callable
    data: Callable
    adam: bool
    rate: float
    steps: int
    trains_below: float
    """A held-out loss that a model which has learned nothing useful does not reach."""


class Text:
    """Next-character prediction on the language reference that ships with Python."""

    def __init__(self):
        text = " ".join(" ".join(dict.fromkeys(topics[key] for key in sorted(topics))).split())
        codes = torch.tensor(list(text.encode("ascii", "ignore")))
        blocks = codes[: len(codes) // 2048 * 2048].view(-1, 2048)
        held = torch.arange(len(blocks)) % 10 == 5
        self.windows = blocks[~held].flatten().unfold(0, CONTEXT + 1, 1)
        held_out = blocks[held].flatten().unfold(0, CONTEXT + 1, 4 * CONTEXT)
        self.held_out = held_out[:, :-1], held_out[:, 1:]

    def batch(self, generator, corrupt):
        rows = self.windows[torch.randint(len(self.windows), (16,), generator=generator)]
        junk = torch.randint(SYMBOLS, (3,), generator=generator)
        if corrupt:  # A few random characters over and over, as in a broken scrape.
            rows = junk.repeat(16, CONTEXT)[:, : CONTEXT + 1]
        return rows[:, :-1], rows[:, 1:]


class Digits:
    """scikit-learn's 8x8 handwritten digits."""

    def __init__(self):
        x, y = map(torch.tensor, load_digits(return_X_y=True))
        x, held = x.float().view(-1, 1, 8, 8) / 16, torch.arange(len(y)) % 3 == 0
        self.x, self.y, self.held_out = x[~held], y[~held], (x[held], y[held])

    def batch(self, generator, corrupt):
        rows, wrong = torch.randint(len(self.y), (2, 32), generator=generator)
        # Corrupt: pixels that nobody scaled down, with other images' labels.
        return (self.x[rows] * 16, self.y[wrong]) if corrupt else (self.x[rows], self.y[rows])


class Transformer(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, width)
        self.position = nn.Parameter(torch.randn(CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, SYMBOLS))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, x):
        hidden = self.embed(x) + self.position
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return self.head(hidden)


class Recurrent(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, 32)
        self.rnn = nn.RNN(32, width, batch_first=True)
        self.head = nn.Linear(width, SYMBOLS)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0])


def convolutional():
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(288, 64), nn.ReLU(), nn.Linear(64, 10))


TASKS = {
    "transformer": Task(Transformer, functools.cache(Text), True, 0.01, 400, 2.9),
    "recurrent": Task(Recurrent, functools.cache(Text), False, 0.3, 400, 2.9),
    "convolutional": Task(convolutional, functools.cache(Digits), False, 0.03, 400, 1.0),
}


def loss_of(model, x, y):
    return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())


def train(task, rule, seed, corrupt=0.0, loss_scale=1.0, rate_factor=1.0):
    """The held-out loss after training: inf if the weights stopped being finite."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    model, data, rate = task.model(), task.data(), task.rate * rate_factor
    if task.adam:
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    else:  # SGD's steps scale with the loss, so whoever scales that retunes the rate.
        optimizer = torch.optim.SGD(model.parameters(), rate / loss_scale, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1, 2 - 2 * step / task.steps)
    )
    clipcore_torch.Clipper(rule).attach(optimizer)
    broken = torch.randperm(task.steps, generator=generator)[: round(corrupt * task.steps)].tolist()
    for step in range(task.steps):
        optimizer.zero_grad()
        loss = loss_of(model, *data.batch(generator, step in broken))
        if not loss.isfinite():
            return math.inf
        (loss * loss_scale).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return loss_of(model, *data.held_out).nan_to_num(math.inf, math.inf).item()
