"""One run for all engines: the same rule and norms, and what must come of them."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import clipcore

RULE = clipcore.chain(clipcore.skip_above(100), clipcore.autoclip(50))
NORMS = [1, 3, 8, 500, math.nan, 20, 2]
SAVED_AFTER = 5
# Each norm is held to the median of those so far that were not skipped. Without the history, a
# resumed run would let the 20 through.
APPLIED = [1, 2, 3, 0, 0, 5.5, 2]

# Each engine's losses vary a little, until a spike at the last step that the norm does not show.
LOSS_RULE = clipcore.skip_spikes(on="loss", warmup_steps=4)
LOSSES = [2.0, 2.2, 1.8, 2.1, 1.9, 2.0, 9.0]


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def flat(tensors):
    return torch.cat([whole(tensor.detach()).double().flatten() for tensor in tensors])


def rescale(params, norm):
    """Give the gradients this norm, and keep their direction."""
    grads = [param.grad for param in params]
    factor = norm / flat(grads).norm().item()
    for grad in grads:
        grad.mul_(factor)


def assert_applied(found, expected):
    assert found == pytest.approx(expected, rel=1e-4, abs=0)


def run_on_this_rank(train, loading_no_history, **more):
    """Write the results of each run, and of the functions in `more`, to the folder in argv."""
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    results = {
        "first": train(folder / "run", RULE, SAVED_AFTER),
        "resumed": train(folder / "run", RULE, len(NORMS)),
        "loss": train(folder / "loss", LOSS_RULE, len(LOSSES), LOSSES),
        "unguarded": train(folder / "late", None, 2),
        "late": train(folder / "late", RULE, 3, **loading_no_history),
        **{name: function() for name, function in more.items()},
    }
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
