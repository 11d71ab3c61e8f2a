"""What is compared, and under which conditions."""

import itertools
import warnings

import clipcore
from study.tasks import TASKS, Method, adamw, stable_adamw, train

OURS = "step_guard"
MAIN_METHODS = {
    "no clipping": Method(clipcore.no_op()),
    "fixed 1.0": Method(clipcore.clip_norm(1.0)),
    "1.0, long warm-up": Method(clipcore.clip_norm(1.0), warmup_share=0.25),
    "adagc": Method(clipcore.adagc()),
    "StableAdamW": Method(clipcore.no_op(), optimizers=stable_adamw),
    "spike_guard": Method(clipcore.spike_guard()),
    OURS: Method(clipcore.step_guard(adaptive=False)),
}
METHODS = MAIN_METHODS | {
    name: Method(getattr(clipcore, name)())
    for name in ("autoclip", "zclip", "ema_clip", "agc", "skip_spikes")
}
USUAL_RATE = {
    "clean": {},
    "corrupt": {"corrupt": 0.02},
    "corrupt, loss x0.01": {"corrupt": 0.02, "loss_scale": 0.01},
}
SWEEP = {"clean" if factor == 1 else f"rate x{factor}": factor for factor in (0.3, 1, 3, 10, 30)}
CONDITIONS = USUAL_RATE | {name: {"rate_factor": f} for name, f in SWEEP.items() if f != 1}
SLOW = ("Llama", "LoRA", "fine-tune")


def is_run(task, condition, method):
    """Slow tasks get fewer runs."""
    if METHODS[method].optimizers and TASKS[task].optimizers is not adamw:
        return False
    if task == "fine-tune":
        return condition in SWEEP and method in ("fixed 1.0", OURS)
    if task in SLOW:
        return method in MAIN_METHODS or condition == "clean"
    return method in MAIN_METHODS or condition != "rate x0.3"


def jobs(seeds):
    cells = [cell for cell in itertools.product(TASKS, CONDITIONS, METHODS) if is_run(*cell)]
    repeated = [cell for cell in cells if cell[0] != "fine-tune"]
    found = [(*cell, seed) for seed in seeds for cell in (cells if seed == seeds[0] else repeated)]
    # One more seed where spike_guard and a fixed limit are close.
    close = ("fixed 1.0", "spike_guard", OURS)
    return found + [("Llama", "rate x3", method, max(seeds) + 1) for method in close]


def run(job):
    task, condition, method, seed = job
    warnings.simplefilter("ignore")  # Diverging runs warn of their NaNs.
    return job, train(TASKS[task], METHODS[method], seed, **CONDITIONS[condition])
