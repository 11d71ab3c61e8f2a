"""What goes wrong in each run: a NaN gradient at one step, and ruined weights at a later one."""

import math

import torch

STEPS = 45
NAN_AT = 5
HARMED_AFTER = 25


def spoil_a_gradient(model, steps_done):
    if steps_done + 1 == NAN_AT:
        next(p for p in model.parameters() if p.grad is not None).grad.fill_(math.nan)


def spoil_the_weights(model, steps_done):
    if steps_done == HARMED_AFTER:
        with torch.no_grad():
            [p for p in model.parameters() if p.requires_grad][-1].fill_(math.nan)
