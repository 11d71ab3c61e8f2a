"""What is compared, and under which conditions."""

import warnings

import clipcore
from study import tasks

RULES = {
    "no clipping": clipcore.no_op(),
    "fixed 1.0": clipcore.clip_norm(1.0),
    **{
        name: getattr(clipcore, name)()
        for name in ("autoclip", "zclip", "ema_clip", "agc", "skip_spikes", "spike_guard")
    },
}
CONDITIONS = {
    "clean": {},
    "corrupt": {"corrupt": 0.02},
    "corrupt, loss x0.01": {"corrupt": 0.02, "loss_scale": 0.01},
    **{f"rate x{factor}": {"rate_factor": factor} for factor in (3, 10, 30)},
}


def run(job):
    task, condition, rule, seed = job
    warnings.simplefilter("ignore")  # Diverging runs warn of their NaNs.
    return job, tasks.train(tasks.TASKS[task], RULES[rule], seed, **CONDITIONS[condition])
