"""What is trained. Each task's rate is at or next to the best of an unclipped sweep by threes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional

from guard_study import language_model, pretrained
from study import data, models
from study import tasks as earlier


def warm_up_and_decay(progress):
    return min(progress / 0.05, 1, 2 - 2 * progress)


def decay(progress):
    return min(1, 2 - 2 * progress)


def restarts(progress):
    return 0.5 + 0.5 * math.cos(math.pi * ((progress - 1e-9) * 4 % 1))


def cross_entropy(output, y):
    return functional.cross_entropy(output.flatten(0, -2), y.flatten())


@dataclass(frozen=True)
class Task:
    model: Callable
    data: Callable
    """Returns an object with `batch(generator, corrupt)` and `held_out`."""
    rate: float
    steps: int = 400
    optimizers: Callable = earlier.adamw
    loss: Callable = cross_entropy
    error: Callable | None = None
    """What is reported of the held-out data, if not the loss."""
    schedule: Callable = warm_up_and_decay
    later_data: Callable | None = None
    """It takes over halfway, and has the held-out data."""


class Table:
    """Rows of inputs and targets, of which the first fifth is held out."""

    def __init__(self, x, y, rows=64):
        held = len(x) // 5
        self.held_out = x[:held], y[:held]
        self.x = x[held:]
        self.y = y[held:]
        self.rows = rows

    def batch(self, generator, corrupt):
        rows, wrong = torch.randint(len(self.y), (2, self.rows), generator=generator)
        return self.x[rows], self.y[wrong if corrupt else rows]


def _fixed(make):
    """The same data for every seed."""
    return functools.cache(lambda: make(torch.Generator().manual_seed(0)))


@_fixed
def unscaled_targets(generator):
    x = torch.randn(5000, 10, generator=generator)
    noise = 5 * torch.randn(5000, generator=generator)
    return Table(x, (300 + 80 * x[:, 0] + 50 * x[:, 1] * x[:, 2] + noise)[:, None])


@_fixed
def ratings(generator):
    users, items = torch.randn(2, 200, 8, generator=generator)
    pairs = torch.randint(200, (30_000, 2), generator=generator)
    noise = 0.3 * torch.randn(len(pairs), generator=generator)
    return Table(pairs, (users[pairs[:, 0]] * items[pairs[:, 1]]).sum(1) + noise, rows=512)


@_fixed
def rare_words(generator):
    """Each word has a class, and its frequency follows Zipf's law."""
    words = torch.multinomial(1 / torch.arange(1, 5001.0), 40_000, True, generator=generator)
    return Table(words, torch.randint(10, (5000,), generator=generator)[words])


@functools.cache
def digits(rows=32, shift=0, wrong_share=0.0):
    """`shift` renames the classes."""
    whole = data.digits()
    x = torch.cat([whole.held_out[0], whole.x])
    table = Table(x, (torch.cat([whole.held_out[1], whole.y]) + shift) % 10, rows)
    table.y[: int(wrong_share * len(table.y))] = 0
    return table


@_fixed
def separable(generator):
    y = torch.randint(10, (500,), generator=generator)
    return Table(4 * functional.one_hot(y) + 0.3 * torch.randn(500, 10, generator=generator), y)


def perceptron(outputs):
    return nn.Sequential(
        nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def small_embedding(rows, width):
    layer = nn.Embedding(rows, width)
    nn.init.normal_(layer.weight, std=0.01)
    return layer


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = small_embedding(200, 8)
        self.items = small_embedding(200, 8)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


class Cosines(nn.Module):
    """Its logits are cosines times a number, which has to grow from 1 to about 20."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))
        self.classes = nn.Parameter(torch.randn(10, 32))
        self.sharpness = nn.Parameter(torch.ones(()))

    def forward(self, x):
        unit = functional.normalize
        return self.sharpness * unit(self.body(x)) @ unit(self.classes).T


def with_batch_norm():
    first = [nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()]
    second = [nn.Conv2d(16, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(288, 10))


class ResNet(nn.Module):
    """A narrow ResNet-18, which is usually trained at a rate of 0.1 without a warm-up."""

    def __init__(self):
        from transformers import ResNetConfig, ResNetModel

        super().__init__()
        sizes = {"embedding_size": 32, "hidden_sizes": [32, 64, 128, 256], "depths": [2] * 4}
        self.body = ResNetModel(ResNetConfig(num_channels=1, layer_type="basic", **sizes))
        self.head = nn.Linear(256, 10)

    def forward(self, x):
        return self.head(self.body(functional.interpolate(x, 32)).pooler_output.flatten(1))


def _in_float32(make):
    """Few CPUs multiply bfloat16 quickly."""

    def model():
        logits = make().float()
        logits.forward = lambda x: logits.model(input_ids=x, use_cache=False).logits
        return logits

    return model


def _from_the_first_study(task):
    model = _in_float32(task.model) if task.model in (models.llama, models.lora) else task.model
    return Task(model, task.data, task.rate, task.steps, task.optimizers)


def _adam(model, rate, loss_scale):
    return [torch.optim.Adam(model.parameters(), rate, fused=True)]


def _with_defaults(kind):
    return lambda model, rate, loss_scale: [kind(model.parameters(), rate)]


def _lstm(kind, rate):
    model = functools.partial(models.Recurrent, kind=nn.LSTM)
    return Task(model, data.characters, rate, optimizers=_with_defaults(kind))


def _root_mean_square(output, y):
    return functional.mse_loss(output, y).sqrt()


TODAYS = {
    name: _from_the_first_study(task) for name, task in earlier.TASKS.items() if name != "fine-tune"
}
_REGRESSION = {"optimizers": _adam, "loss": functional.mse_loss, "error": _root_mean_square}
_CONVOLUTIONAL = TODAYS["convolutional"]
_TRANSFORMER = TODAYS["transformer"]
WITHOUT_MOMENTUM = {
    "Adafactor": replace(_TRANSFORMER, optimizers=_with_defaults(torch.optim.Adafactor), rate=0.03),
    "RMSprop": replace(_TRANSFORMER, optimizers=_with_defaults(torch.optim.RMSprop), rate=0.003),
    "plain SGD": _lstm(torch.optim.SGD, 3),
    "Adagrad": _lstm(torch.optim.Adagrad, 0.1),
}
TASKS = {
    **TODAYS,
    "batch norm": Task(with_batch_norm, digits, 0.01),
    "unscaled targets": Task(lambda: perceptron(1), unscaled_targets, 0.1, **_REGRESSION),
    "linear, unscaled": Task(lambda: nn.Linear(10, 1), unscaled_targets, 10, **_REGRESSION),
    "factorisation": Task(Factors, ratings, 0.1, **_REGRESSION),
    "rare rows": Task(lambda: small_embedding(5000, 10), rare_words, 0.3),
    "temperature": Task(Cosines, digits, 0.1),
    "loss reaches 0": Task(lambda: perceptron(10), separable, 0.01, 1000),
    "noisy loss": replace(_CONVOLUTIONAL, data=lambda: digits(2, 0, 0.1), rate=0.01, steps=1000),
    "data changes": replace(_CONVOLUTIONAL, data=digits, later_data=lambda: digits(shift=1)),
    "cyclic rate": replace(TODAYS["transformer"], schedule=restarts, steps=800),
    "batch of 1": replace(TODAYS["transformer"], data=lambda: data.characters(rows=1), rate=3e-3),
    "one digit": Task(models.convolutional, lambda: digits(1), 1e-3, 1500),
    **WITHOUT_MOMENTUM,
    "ResNet": Task(ResNet, digits, 0.1, 250, earlier.sgd, schedule=decay),
    "long transformer": replace(TODAYS["transformer"], steps=2000),
    "long zero start": replace(TODAYS["zero start"], steps=2000),
    "long convolutional": replace(_CONVOLUTIONAL, steps=3000),
    "MiniLM": Task(pretrained.Classifier, pretrained.topics_of_sentences, 1e-4, 100),
    "DistilGPT2": Task(pretrained.Writer, pretrained.running_text, 1e-4, 40),
    "DINOv2": Task(pretrained.DigitReader, pretrained.few_digits, 1e-5, 60),
    "language model": Task(language_model.Llama, language_model.standard_library, 1e-3, 3000),
}
