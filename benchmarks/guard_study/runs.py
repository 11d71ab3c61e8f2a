"""What can go wrong, and one training run."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch


def _set_a_weight(value):
    def harm(model, optimizers):
        matrices = [p for p in model.parameters() if p.ndim > 1 and p.requires_grad]
        matrices[-1].data[0].view(-1)[:8] = value

    return harm


def _set_a_moment(model, optimizers):
    for state in optimizers[0].state.values():
        state.get("exp_avg", state.get("momentum_buffer")).view(-1)[0] = math.nan


@dataclass(frozen=True)
class Trouble:
    rate: float = 1
    """Multiplies the rate throughout."""
    later_rate: float = 1
    """The same from the step `at` on."""
    steps_of_later_rate: float = math.inf
    rise: float = 0
    """The share of the run over which the rate grows to that, by one factor at each step."""
    one_label: float = 0
    """For this share of the run, every target is the same."""
    garbage: float = 0
    """For this share of the run."""
    input_factor: float | None = None
    """Multiplies one batch."""
    harm: Callable | None = None
    at: float = 0.5
    warm_up: float | None = None
    """The share of the run that warms up, in place of the task's own schedule."""

    def schedule_of(self, task):
        """A function from the step to the factor on the learning rate."""

        def factor(step):
            progress = (step + 1) / task.steps
            if self.warm_up is None:
                return task.schedule(progress) * self.rate_factor(step, task.steps)
            return min(progress / (self.warm_up or progress), 1, 2 - 2 * progress)

        return factor

    def rate_factor(self, step, steps):
        since = step - round(self.at * steps)
        if not 0 <= since < self.steps_of_later_rate:
            return 1
        return self.later_rate ** min((since + 1) / max(self.rise * steps, 1), 1)


HIGH_RATES = {
    f"rate x{rate}, {name}": Trouble(rate=rate, warm_up=share)
    for rate in (10, 30, 100)
    for name, share in (("no warm-up", 0), ("long warm-up", 0.2))
}
TROUBLES = {
    **HIGH_RATES,
    "healthy": Trouble(),
    "rate x30": Trouble(rate=30),
    "rate x100": Trouble(rate=100),
    "rate jumps x100": Trouble(later_rate=100),
    "5 steps at x100": Trouble(later_rate=100, steps_of_later_rate=5),
    "rate rises to x100": Trouble(later_rate=100, rise=0.4, at=0.3),
    "one label": Trouble(one_label=0.15),
    "garbage": Trouble(garbage=0.1),
    "late garbage": Trouble(garbage=0.1, at=0.8),
    "NaN batch": Trouble(input_factor=math.nan, at=0.9),
    "huge batch": Trouble(input_factor=1e6, at=0.9),
    "NaN weight": Trouble(harm=_set_a_weight(math.nan)),
    "huge weight": Trouble(harm=_set_a_weight(1e6)),
    "NaN moment": Trouble(harm=_set_a_moment, at=0.25),
}


@torch.no_grad()
def held_out_error(task, model):
    x, y = (task.later_data or task.data)().held_out
    model.eval()
    error = (task.error or task.loss)(model(x), y).item()
    model.train()
    return error if math.isfinite(error) else math.inf


def train(task, trouble, protect, seed, after_step=lambda step, model: None):
    """`protect(optimizers, model)` returns a guard or a clipper that it has attached."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    model = task.model()
    before = held_out_error(task, model)
    optimizers = task.optimizers(model, task.rate * trouble.rate, 1)
    protection = protect(optimizers, model)
    start = round(trouble.at * task.steps)
    rate = trouble.schedule_of(task)
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, rate) for each in optimizers]
    try:
        for step in range(task.steps):
            source = task.later_data if task.later_data and step >= start else task.data
            x, y = source().batch(generator, start <= step < start + trouble.garbage * task.steps)
            if start <= step < start + trouble.one_label * task.steps:
                y = torch.zeros_like(y)
            if step == start and trouble.input_factor is not None:
                x = x * trouble.input_factor
            if step == start and trouble.harm:
                trouble.harm(model, optimizers)
            model.zero_grad()
            loss = task.loss(model(x), y)
            protection.observe_loss(loss)
            loss.backward()
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                schedule.step()
            after_step(step + 1, model)
    except FloatingPointError:
        return outcome(before, math.inf, [])
    return outcome(before, held_out_error(task, model), [protection])


def outcome(before, error, protections):
    """`advised` is the learning rate that the first guard's report says to set, if it names one."""
    rollbacks = sum(each.metrics().get("rollbacks", 0) for each in protections)
    reports = [each.report() for each in protections if "rollbacks" in each.metrics()]
    verdicts = [" ".join(report.partition("\n\n")[0].split()) for report in reports]
    advice = re.search(r"Next time, (?:set it to|multiply it by) ([-+.e\d]*\d)", " ".join(verdicts))
    advised = advice and float(advice[1])  # It says to multiply only a learning rate of 1.
    figures = {"before": before, "error": error, "rollbacks": rollbacks, "advised": advised}
    return {**figures, "verdicts": verdicts}


def train_in_own_loop(loop, protect, seed):
    """The same for a function of `loops.py`, which may protect several optimizers."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    protections = []

    def protect_and_keep(optimizers, model):
        protections.append(protect(optimizers, model))
        return protections[-1]

    return outcome(*loop(protect_and_keep), protections)
