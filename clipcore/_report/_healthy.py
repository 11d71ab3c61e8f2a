"""What is worth knowing of a run that has no finding. These are facts, and come with no advice."""

import numpy as np

from clipcore._errors import counted, listed, printable
from clipcore._report._about_norms import describe_big_spikes, layer_behind_spikes
from clipcore._report._about_steps import steps_of
from clipcore._report._evidence import Evidence
from clipcore._report._norms import for_a_list

_STEPS_TO_FALL = 100


def describe_healthy_run(run: Evidence) -> str:
    sentences = [f"Healthy: {_events(run)}.", _course_of_the_loss(run)]
    sentences.append(describe_big_spikes(run) or "")
    if layer := layer_behind_spikes(run):
        sentences.append(f"The layer {layer[0]} led {layer[1]}.")
    if unused := run.log.record.faults.get("unused"):
        names = listed([*map(printable, unused.names)], unused.total)
        sentences.append(f"No gradient has reached {names}.")
    return " ".join(filter(None, [*sentences, _lowered_rate(run)]))


def _events(run: Evidence) -> str:
    if run.recording is None:
        return "the log shows no trouble"
    kept = run.recording.kept
    is_spike = np.isfinite(kept.norm)
    counts = {
        ("spike", " clipped"): int((is_spike & (kept.action > 0)).sum()),
        ("spike", " let through"): int((is_spike & (kept.action == 0)).sum()),
    }
    if (total := int(kept.number.max(initial=0))) > len(kept.step):
        counts = {("spike", ""): total - run.nonfinite_steps}
    counts["overflow", " of the loss scale skipped"] = run.nonfinite_steps
    parts = [counted(count, noun) + outcome for (noun, outcome), count in counts.items() if count]
    return f"{listed(parts)}, nothing else" if parts else "no spike, and no NaN"


def _course_of_the_loss(run: Evidence) -> str:
    losses = run.losses
    if not losses.is_known:
        return ""
    went = f"The loss went from {losses.first:.3g} to {losses.last:.3g}"
    if not losses.has_scale:
        return (
            f"{went}. It began at zero or has been negative, as in policy gradients, so it may not "
            "measure progress, and the verdict does not rest on it."
        )
    if jumps := losses.jumps():
        steps = listed(for_a_list([losses.name_of(jump.position) for jump in jumps]))
        return f"{went}. It jumped near {steps}, as it does when the data or the task changes."
    if losses.has_risen() or (run.steps >= _STEPS_TO_FALL and not losses.has_fallen()):
        return (
            f"{went}, so either it does not measure progress, as in a GAN, or the model is not "
            "learning. The verdict does not rest on it."
        )
    return f"{went}."


def _lowered_rate(run: Evidence) -> str:
    limit = run.log.record.limit
    if limit.factor < 0.5:
        return (
            f"For the last {counted(limit.steps_under_half, 'step')} the guard has lowered the "
            f"learning rate, now to {limit.factor:.2g} times the scheduled one."
        )
    steps = steps_of(run, "rate_limited")
    return steps and f"Near step {steps} the guard lowered the learning rate for a while."
