"""What is compared, and in which trouble."""

import itertools
import logging
import warnings

import clipcore
import clipcore_torch
from guard_study.runs import TROUBLES, train
from guard_study.tasks import TASKS, TODAYS


def attached(rule):
    def protect(optimizers, model):
        clipper = clipcore_torch.Clipper(rule)
        clipper.attach(optimizers, model)
        return clipper

    return protect


METHODS = {
    "no clipping": attached(clipcore.no_op(nonfinite="keep")),
    "fixed 1.0": attached(clipcore.clip_norm(1.0, nonfinite="keep")),
    "step_guard": attached(clipcore.step_guard()),
    "Guard": clipcore_torch.Guard,
    "ZClip": attached(clipcore.zclip(nonfinite="keep")),
    "step_guard(0.001)": attached(clipcore.step_guard(0.001)),
    "Guard, fine-tuning": lambda optimizers, model: clipcore_torch.Guard(
        optimizers, model, clipcore.step_guard(0.001, adaptive=True)
    ),
}
FOR_ALL = list(METHODS)[:4]
_FAST = ["transformer", "recurrent", "convolutional", "zero start"]
_LONG = [name for name in TASKS if name.startswith("long")]
CELLS = [
    *((task, "healthy") for task in TASKS if task != "language model"),
    *itertools.product([*TODAYS, "MiniLM"], ["rate x30"]),
    *itertools.product([*_FAST, "Muon"], ["rate jumps x100"]),
    *itertools.product(_LONG, ["rate x100"]),
    *itertools.product([*_FAST, "batch norm"], ["garbage", "late garbage"]),
    *itertools.product(["batch norm"], ["NaN batch", "huge batch"]),
    *itertools.product([*_FAST, "batch norm"], ["NaN weight", "huge weight", "NaN moment"]),
]


def run(job):
    task, trouble, method, seed = job
    logging.disable()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = train(TASKS[task], TROUBLES[trouble], METHODS[method], seed)
    ours = {str(w.message)[:60] for w in caught if w.category.__module__.startswith("clipcore")}
    return job, {**result, "warnings": sorted(ours)}
