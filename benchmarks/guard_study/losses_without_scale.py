"""Healthy runs whose loss says little of how large a step may be. They are as in `loops.py`."""

import copy

import torch
from torch import nn
from torch.nn import functional

from guard_study.loops import digit_batch, digit_error, perceptron, stepper
from guard_study.tasks import digits


def reinforce(protect):
    """A policy gradient with a baseline, whose loss lies around zero."""
    policy = perceptron(64, 64, 10)
    step = stepper(protect, policy, torch.optim.Adam(policy.parameters(), 3e-3))
    before = digit_error(policy)
    for _ in range(1000):
        x, y = digit_batch()
        choice = torch.distributions.Categorical(logits=policy(x))
        actions = choice.sample((8,))
        rewards = (actions == y).float()
        step(-(choice.log_prob(actions) * (rewards - rewards.mean(0))).mean())
    return before, digit_error(policy)


def wasserstein_critic(protect):
    """Two clouds lie 2 apart. The error is how far the critic's estimate of that is off."""
    critic = perceptron(4, 64, 64, 1)
    step = stepper(protect, critic, torch.optim.Adam(critic.parameters(), 1e-3, (0.5, 0.9)))

    def distance(count):
        return (critic(torch.randn(count, 4) + 1) - critic(torch.randn(count, 4))).mean()

    before = abs(distance(20_000).item() - 2)
    for _ in range(300):
        between = (torch.randn(64, 4) + torch.rand(64, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        step(50 * (slope.norm(dim=1) - 1).square().mean() - distance(64))
    return before, abs(distance(20_000).item() - 2)


def likelihood_below_zero(protect):
    """A mean and a spread are fitted. The loss starts just above zero, and ends far under it."""
    model = perceptron(4, 64, 64, 2)
    step = stepper(protect, model, torch.optim.Adam(model.parameters(), 3e-3))

    def loss_of(count):
        x = torch.randn(count, 4)
        y = 0.3 * x[:, 0].sin() + 0.3 * x[:, 1] + 0.05 * torch.randn(count)
        mean, log_spread = model(x).unbind(1)
        return (log_spread + ((y - mean) / log_spread.exp()).square() / 2).mean() + 0.1

    before = loss_of(5000).item()
    for _ in range(600):
        step(loss_of(64))
    return before, loss_of(5000).item()


def _trained_on_digits(steps):
    model = perceptron(64, 64, 10)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(steps):
        x, y = digit_batch()
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def distillation_from_zero(protect):
    """The student starts as a copy of a teacher, which then drifts toward a trained network."""
    student, goal = perceptron(64, 64, 10), _trained_on_digits(400)
    first = copy.deepcopy(student)
    step = stepper(protect, student, torch.optim.AdamW(student.parameters(), 3e-3))
    before = digit_error(student)
    for number in range(400):
        x, _ = digit_batch()
        with torch.no_grad():
            teacher = torch.lerp(first(x), goal(x), min(number / 200, 1))
        step(functional.mse_loss(student(x), teacher))
    return before, digit_error(student)


def harder_data(protect):
    """A trained network first sees 60 batches that it knows, and then the digits' negatives."""
    model = _trained_on_digits(3000)
    step = stepper(protect, model, torch.optim.AdamW(model.parameters(), 3e-3))
    x, y = digits().held_out

    def error():
        return functional.cross_entropy(model(1 - x.flatten(1)), y).item()

    before = error()
    for number in range(400):
        inputs, labels = digit_batch()
        step(functional.cross_entropy(model(inputs if number < 60 else 1 - inputs), labels))
    return before, error()


def no_loss(protect):
    """The guard is never shown the loss."""
    model = nn.Sequential(nn.Flatten(), perceptron(64, 64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    protect([optimizer], model)
    before = digit_error(model)
    for _ in range(400):
        x, y = digit_batch()
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return before, digit_error(model)


WITHOUT_SCALE = {
    "REINFORCE": reinforce,
    "Wasserstein critic": wasserstein_critic,
    "likelihood below 0": likelihood_below_zero,
    "distillation from 0": distillation_from_zero,
    "harder data": harder_data,
    "no loss": no_loss,
}
