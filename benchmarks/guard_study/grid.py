"""What is compared, and in which trouble."""

import functools
import itertools
import logging
import warnings

import clipcore
import clipcore_torch
from guard_study import loops
from guard_study.losses_without_scale import WITHOUT_SCALE
from guard_study.runs import HIGH_RATES, TROUBLES, train, train_in_own_loop
from guard_study.tasks import TASKS, TODAYS, WITHOUT_MOMENTUM
from guard_study.under_trainer import train_under_trainer


def attached(rule):
    def protect(optimizers, model):
        clipper = clipcore_torch.Clipper(rule)
        clipper.attach(optimizers, model)
        return clipper

    return protect


METHODS = {
    "no clipping": attached(clipcore.no_op(nonfinite="keep")),
    "fixed 1.0": attached(clipcore.clip_norm(1.0, nonfinite="keep")),
    "fixed bound": attached(clipcore.step_guard(adaptive=False)),
    "Guard": clipcore_torch.Guard,
    "Guard, no bound": lambda optimizers, model: clipcore_torch.Guard(
        optimizers, model, clipcore.spike_guard(), limit_rate=False
    ),
    "ZClip": attached(clipcore.zclip(nonfinite="keep")),
    "Guard, no limit": functools.partial(clipcore_torch.Guard, limit_rate=False),
}
LOOPS = loops.LOOPS | WITHOUT_SCALE
FINE_TUNES = ["MiniLM", "DistilGPT2", "DINOv2"]
FOR_ALL = list(METHODS)[:4]
_FAST = ["transformer", "recurrent", "convolutional", "zero start"]
RATE_FAULTS = ["5 steps at x100", "rate jumps x100", "rate rises to x100"]
"""These also run under a guard without a bound or a limit, where only a rollback can help."""
HELD_OUT = [
    *("recurrent", "Muon", "Llama", "LoRA", "MiniLM", "factorisation", "rare rows"),
    *("long zero start", "PPO", "late loss term"),
]
"""No threshold of the policy for rollbacks was chosen on the study's runs of these tasks."""
_LONG = [name for name in TASKS if name.startswith("long")]
CELLS = [
    *((task, "healthy") for task in TASKS if task != "language model"),
    *((task, "healthy") for task in LOOPS),
    *itertools.product([*TODAYS, *WITHOUT_MOMENTUM], ["rate x30"]),
    *itertools.product(FINE_TUNES, HIGH_RATES),
    *itertools.product([*_FAST, "Muon"], RATE_FAULTS),
    *itertools.product(_LONG, ["rate x100"]),
    *itertools.product([*_FAST, "batch norm"], ["garbage", "late garbage", "one label"]),
    *itertools.product(["batch norm"], ["NaN batch", "huge batch"]),
    *itertools.product([*_FAST, "batch norm"], ["NaN weight", "huge weight", "NaN moment"]),
]


def is_compared(task, trouble, method):
    if method == "Guard, no bound":
        return trouble in RATE_FAULTS
    return method in FOR_ALL or task == "MiniLM"


def run(job):
    task, trouble, method, seed = job
    logging.disable()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if task in LOOPS:
            result = train_in_own_loop(LOOPS[task], METHODS[method], seed)
        else:
            own_train = train_under_trainer if task == "DistilGPT2" else train
            result = own_train(TASKS[task], TROUBLES[trouble], METHODS[method], seed)
    ours = {str(w.message)[:60] for w in caught if w.category.__module__.startswith("clipcore")}
    return job, {**result, "warnings": sorted(ours)}
