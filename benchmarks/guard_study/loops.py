"""Healthy runs that need a loop of their own. In each, the loss rises or the user edits weights.

Each function takes `protect(optimizers, model)`, and returns the held-out error before and after
training. The caller has seeded PyTorch.
"""

import copy
import itertools
import math
from statistics import mean

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from guard_study.tasks import digits


def perceptron(*widths, activation=nn.ReLU):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[m for a, b in pairs for m in (nn.Linear(a, b), activation())][:-1])


def stepper(protect, model, optimizer):
    """Returns a function that takes one protected step on a loss."""
    protection = protect([optimizer], model)

    def step(loss):
        optimizer.zero_grad()
        protection.observe_loss(loss)
        loss.backward()
        optimizer.step()

    return step


def digit_batch():
    x, y = digits().batch(torch.default_generator, False)
    return x.flatten(1), y


@torch.no_grad()
def digit_error(model):
    x, y = digits().held_out
    return (model(x.flatten(1)).argmax(1) != y).float().mean().item()


def grpo(protect):
    """The loss is only the KL term, which starts at 0 and rises as the policy improves."""
    policy = perceptron(64, 64, 10)
    reference = copy.deepcopy(policy)
    step = stepper(protect, policy, torch.optim.AdamW(policy.parameters(), 3e-3))
    before = digit_error(policy)
    for _ in range(600):
        x, y = digit_batch()
        log_odds = policy(x).log_softmax(1)
        actions = torch.multinomial(log_odds.exp(), 8, replacement=True)
        rewards = (actions == y[:, None]).float()
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        chosen = log_odds.gather(1, actions)
        gap = reference(x).log_softmax(1).gather(1, actions).detach() - chosen
        surrogate = (chosen - chosen.detach()).exp() * advantages
        step((0.04 * (gap.exp() - gap - 1) - surrogate).mean())
    return before, digit_error(policy)


def ppo(protect):
    """A point has 16 moves to reach the origin. The value loss jumps with each new rollout."""
    actor, critic = (perceptron(3, 32, 32, n, activation=nn.Tanh) for n in (5, 1))
    model = nn.ModuleList([actor, critic])
    step = stepper(protect, model, torch.optim.Adam(model.parameters(), 3e-3))
    moves = 0.15 * torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])

    @torch.no_grad()
    def rollout(episodes):
        place = 2 * torch.rand(episodes, 2) - 1
        rows = []
        for time in range(16):
            state = functional.pad(place, (0, 1), value=time / 16)
            choice = torch.distributions.Categorical(logits=actor(state))
            action = choice.sample()
            place = place + moves[action]
            rows.append((state, action, choice.log_prob(action), -place.norm(dim=1)))
        states, actions, log_odds, rewards = map(torch.stack, zip(*rows, strict=True))
        returns = rewards.flip(0).cumsum(0).flip(0)
        return [each.flatten(0, 1) for each in (states, actions, log_odds, returns, rewards)]

    before = -rollout(2000)[-1].mean().item()
    for _ in range(40):
        states, actions, old_log_odds, returns, _ = rollout(64)
        advantages = returns - critic(states)[:, 0].detach()
        advantages = (advantages - advantages.mean()) / advantages.std()
        for rows in torch.cat([torch.randperm(len(states)) for _ in range(4)]).split(256):
            choice = torch.distributions.Categorical(logits=actor(states[rows]))
            ratio = (choice.log_prob(actions[rows]) - old_log_odds[rows]).exp()
            gain = torch.minimum(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows])
            value_loss = functional.mse_loss(critic(states[rows])[:, 0], returns[rows])
            step(0.5 * value_loss - gain.mean() - 0.01 * choice.entropy().mean())
    return before, -rollout(2000)[-1].mean().item()


def gan(protect):
    """Eight clusters on a ring. The error is a sliced Wasserstein distance, late in the run."""
    generator, critic = perceptron(8, 64, 64, 2), perceptron(2, 64, 64, 1)
    step_generator, step_critic = (
        stepper(protect, each, torch.optim.Adam(each.parameters(), rate, (0.5, 0.999)))
        for each, rate in ((generator, 5e-4), (critic, 2e-3))
    )

    def on_a_circle(angles):
        return torch.stack([angles.cos(), angles.sin()], 1)

    def real(count):
        centres = 2 * on_a_circle(torch.randint(8, (count,)) * math.pi / 4)
        return 2 + centres + 0.1 * torch.randn(count, 2)

    @torch.no_grad()
    def distance():
        directions = on_a_circle(torch.arange(16) * math.pi / 16).T
        made, true = (x @ directions for x in (generator(torch.randn(1000, 8)), real(1000)))
        return (made.sort(0).values - true.sort(0).values).abs().mean().item()

    distances = [distance()]
    for number in range(1, 2001):
        fake = generator(torch.randn(128, 8))
        softplus = functional.softplus
        step_critic(softplus(-critic(real(128))).mean() + softplus(critic(fake.detach())).mean())
        step_generator(softplus(-critic(fake)).mean())
        if number % 25 == 0:
            distances.append(distance())
    return distances[0], mean(distances[-20:])


def alternating_tasks(protect):
    """Classifying and reconstructing take turns of 40 steps, with losses of different size."""
    trunk = perceptron(64, 64, 64)
    classifier, decoder = (nn.Sequential(trunk, nn.ReLU(), nn.Linear(64, n)) for n in (10, 64))
    model = nn.ModuleList([classifier, decoder])
    step = stepper(protect, model, torch.optim.AdamW(model.parameters(), 3e-3))

    def loss_of(task, x, y):
        if task == 0:
            return functional.cross_entropy(classifier(x), y)
        return 30 * functional.mse_loss(decoder(x), x)

    def error():
        x, y = digits().held_out
        return sum(loss_of(task, x.flatten(1), y).item() for task in (0, 1))

    before = error()
    for number in range(800):
        step(loss_of(number // 40 % 2, *digit_batch()))
    return before, error()


def data_in_blocks(protect):
    """Plain digits and their negatives come in blocks of 150 steps, each with inputs of its own."""
    model = perceptron(128, 64, 10)
    step = stepper(protect, model, torch.optim.AdamW(model.parameters(), 3e-3))

    def from_source(source, x):
        return functional.pad(1 - x, (64, 0)) if source else functional.pad(x, (0, 64))

    def error():
        return mean(digit_error(lambda x, s=s: model(from_source(s, x))) for s in (0, 1))

    before = error()
    for number in range(640):
        x, y = digit_batch()
        step(functional.cross_entropy(model(from_source(number // 150 % 2, x)), y))
    return before, error()


def late_loss_term(protect):
    """A variational autoencoder, whose KL term fades in from step 300 to step 400."""
    encoder, decoder = perceptron(64, 64, 16), perceptron(8, 64, 64)
    model = nn.ModuleList([encoder, decoder])
    step = stepper(protect, model, torch.optim.AdamW(model.parameters(), 3e-3))

    def loss_of(x, weight):
        centre, log_spread = encoder(x).chunk(2, 1)
        code = centre + log_spread.exp() * torch.randn_like(centre)
        divergence = (centre**2 + (2 * log_spread).exp() - 1) / 2 - log_spread
        return (10 * (decoder(code) - x).square().sum(1) + weight * divergence.sum(1)).mean()

    held_out = digits().held_out[0].flatten(1)
    before = loss_of(held_out, 1).item()
    for number in range(800):
        step(loss_of(digit_batch()[0], min(max(number / 100 - 3, 0), 1)))
    return before, loss_of(held_out, 1).item()


def pruning(protect):
    """Three rounds leave 6.4% of the weights. A run that ends with more has failed."""
    model = perceptron(64, 128, 128, 10)
    layers = model[::2]
    step = stepper(protect, model, torch.optim.AdamW(model.parameters(), 3e-3))
    before = digit_error(model)
    for number in range(700):
        for layer in layers if number in (105, 255, 405) else ():
            prune.l1_unstructured(layer, "weight", 0.6)
        x, y = digit_batch()
        step(functional.cross_entropy(model(x), y))
    is_pruned = all(layer.weight_mask.mean() < 0.07 for layer in layers)
    return before, digit_error(model) if is_pruned else math.inf


def k_fold(protect):
    """One model and one optimizer are reset for each of four folds."""
    model = perceptron(64, 64, 10)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    step = stepper(protect, model, optimizer)
    start = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    x, y = digits().x.flatten(1), digits().y
    before = digit_error(model)
    errors = []
    for fold in range(4):
        model.load_state_dict(start[0])
        optimizer.load_state_dict(copy.deepcopy(start[1]))
        is_held_out = torch.arange(len(y)) % 4 == fold
        for rows in torch.multinomial((~is_held_out).float(), 210 * 32, True).split(32):
            step(functional.cross_entropy(model(x[rows]), y[rows]))
        errors.append((model(x).argmax(1) != y)[is_held_out].float().mean().item())
    return before, mean(errors)


def full_batch(protect):
    """A physics-informed network for a damped spring. Adam's loss has spikes all through it."""
    model = perceptron(1, 32, 32, 32, 1, activation=nn.Tanh)
    step = stepper(protect, model, torch.optim.Adam(model.parameters(), 1e-2))
    time = torch.linspace(0, 1, 64)[:, None].requires_grad_()
    damping, frequency = 1.0, 10.0
    turning = math.sqrt(frequency**2 - damping**2)
    swing = (turning * time).cos() + damping / turning * (turning * time).sin()
    exact = ((-damping * time).exp() * swing).detach()

    def slope(values):
        return torch.autograd.grad(values.sum(), time, create_graph=True)[0]

    errors = []
    for _ in range(2500):
        place = model(time)
        speed = slope(place)
        residual = (slope(speed) + 2 * damping * speed) / frequency**2 + place
        start = (place[0, 0] - 1) ** 2 + (speed[0, 0] / frequency) ** 2
        errors.append(((place.detach() - exact).norm() / exact.norm()).item())
        step(10 * residual.square().mean() + start)
    return errors[0], mean(errors[-200:])


LOOPS = {
    "GRPO": grpo,
    "PPO": ppo,
    "GAN": gan,
    "alternating tasks": alternating_tasks,
    "data in blocks": data_in_blocks,
    "late loss term": late_loss_term,
    "pruning": pruning,
    "k-fold": k_fold,
    "full batch": full_batch,
}
