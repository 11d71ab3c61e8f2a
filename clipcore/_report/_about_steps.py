"""The findings about steps that were lost, bounded, slowed or rolled back."""

from collections import Counter

import numpy as np

from clipcore._errors import listed, printable
from clipcore._guard._log import BadStep
from clipcore._guard._record import CAUSES
from clipcore._report._evidence import Cause, Evidence
from clipcore._rules._update_bounds import filled_share

_FEWEST_STEPS = 10
_LASTING_NANS = 3
_MOST_ORIGINS = 3
_DEEP_CUT = 0.1
_NEARLY_EVERY_STEP = 0.9
_MANY_TENSORS = 0.3
_FEWEST_TENSORS = 3
_START_OF_THE_RUN = 0.25
_LONGEST_START = 250
_MUCH_OF_THE_RUN = 0.2

_WHY_LOST: dict[Cause, str] = {
    "nonfinite": "the gradients held NaN or inf. Look for bad data, a weight that is no longer "
    "finite, or float16 overflow.",
    "spike": "the rule skipped them as spikes. Its limit is under the run's ordinary norm: raise "
    "it, or use a rule that clips.",
    "loss scale": "the loss scaler found NaN or inf and dropped them, however far it lowered its "
    "scale. So it is no overflow: look for bad data, or for a loss that is not finite.",
}
_AFTER_A_ROLLBACK = {
    "loss": "Look at the data and the learning rate between those steps.",
    "collapse": "Look for a shard with one label, or with empty samples, between those steps.",
    "dead": "Look for inputs of the wrong scale, or for wrong labels, between those steps.",
    "nonfinite": "Look for what wrote to the weights between those steps.",
    "rate": "Start with a lower one.",
    "state": "Look at the optimizer's settings, and for what else writes to the weights.",
}
_AFTER_A_NAN = {
    None: "Look at that batch.",
    "input": "Clean that data, or leave it out.",
    "weights": "Look for what wrote to them, or at the checkpoint that they came from.",
    "forward": "Look there for a log, root or division at 0, or a row that is wholly masked.",
    "loss": "Look for a batch whose labels are all ignored, or a log or division at 0.",
    "backward": "Look for a root, power or norm at 0, and add a small number inside it.",
    "optimizer": "Look at its eps, and at the checkpoint that its state came from.",
}


def lost_steps(run: Evidence) -> str | None:
    tries, lost = run.lost.tries, Counter(run.lost.by_cause)
    ((cause, _),) = lost.most_common(1) or [("nonfinite", 0)]
    # A loss scaler may drop a few dozen steps at the start, while it finds its level.
    least = 4 * _FEWEST_STEPS if cause == "loss scale" else _FEWEST_STEPS
    if tries < least or lost.total() <= tries / 2:
        return None
    return (
        f"The run has nearly stopped learning: over half of its steps are lost, {lost.total():,} "
        f"of the last {tries:,} up to step {run.steps:,}, because {_WHY_LOST[cause]}"
    )


def limited_rate(run: Evidence) -> str | None:
    """The guard's factor tells what the learning rate should be, which the bound cannot."""
    record, limit = run.log.record, run.log.record.limit
    rises = [event for event in record.standing_rollbacks() if event["cause"] == "loss"]
    if limit.is_holding_back():
        step, rate, factor = (
            max(run.steps - limit.steps_under_half + 1, 1),
            limit.peak,
            limit.factor,
        )
    elif rises and record.cut.last_rate and record.cut.factor < _DEEP_CUT:
        step, rate, factor = rises[-1]["step"], record.cut.last_rate, record.rate_factor
    else:
        return None
    advice = f"set it to {factor * rate:.2g} instead of {rate:.2g}"
    if rate == 1:  # That also stands for a learning rate that is not known.
        advice = f"multiply it by {factor:.2g}"
    return (
        f"The learning rate is too high, so the guard has lowered it since step {step:,}. "
        f"Next time, {advice}."
    )


def bounded_rate(run: Evidence) -> str | None:
    """A guard knows of the whole run, and a rule alone only of its last steps."""
    curve = run.log.curve.means()
    if run.losses.has_learned():
        return None
    if len(curve.step):
        is_far = curve.share_far_over / filled_share(np.maximum(curve.step, 1)) > _MANY_TENSORS
        # At first, tensors that have far to go are far over the bound in a healthy run too.
        start = min(_START_OF_THE_RUN * curve.step[-1], _LONGEST_START)
        is_far &= curve.step > max(start, 5 * _FEWEST_STEPS)
        if curve.tries[is_far].sum() < max(_MUCH_OF_THE_RUN * curve.step[-1], _FEWEST_STEPS):
            return None
        when = f"for much of the run from step {curve.step[is_far][0]:,.0f} on"
    elif _held_back(run) and _are_many_far_over(run):
        when = f"in the steps up to {run.steps:,}"
    else:
        return None
    return (
        f"The learning rate looks too high: {when}, the updates to many tensors were far over "
        "their bound. The bound keeps such a run alive, but a lower learning rate will learn more."
    )


def tensors_held_back(run: Evidence) -> str | None:
    if not (held := _held_back(run)) or run.log.record.limit.factor < 0.5:
        return None
    if _are_many_far_over(run) and run.losses.has_learned():
        return None  # No tensor stands out, and the learning rate has done no harm.
    return (
        f"The bound holds back {listed(held)} on nearly every step up to {run.steps:,}, to a small "
        "part of the optimizer's update. If the loss is unstable without the bound, lower the "
        "learning rate there. If the tensor has far to go, as a bias toward unscaled targets has, "
        "exclude it or raise the ratio."
    )


def _held_back(run: Evidence) -> list[str]:
    held = [name for name, share in run.far_over.items() if share > _NEARLY_EVERY_STEP]
    return [*map(printable, held)] if run.steps >= 5 * _FEWEST_STEPS else []


def _are_many_far_over(run: Evidence) -> bool:
    shares = list(run.far_over.values())
    return len(shares) >= _FEWEST_TENSORS and float(np.mean(shares)) > _MANY_TENSORS


def guards_actions(run: Evidence) -> str | None:
    """Each kind of action gets a line."""
    record = run.log.record
    lines = []
    if standing := record.standing_rollbacks():
        undone = record.totals.get("rollback_undone", len(record.events_of("rollback_undone")))
        last, count = standing[-1], record.rollbacks - undone
        when = "once," if count == 1 else f"{count:,} times, last"
        lines.append(
            f"The guard rolled back {when} from step {last['step']:,} to step {last['to_step']:,}, "
            f"because {CAUSES[last['cause']]}. {_AFTER_A_ROLLBACK[last['cause']]}"
        )
    if steps := steps_of(run, "rollback_undone"):
        lines.append(
            f"At step {steps} the guard undid a rollback, as the earlier weights did no better on "
            "the same data."
        )
    if steps := steps_of(run, "stood_down"):
        lines.append(f"Since step {steps} the guard has left a rising loss alone.")
    if steps := steps_of(run, "repaired"):
        lines.append(
            f"At step {steps} the guard put earlier values into tensors that held NaN, inf or huge "
            "values. Look at what wrote to the weights just before."
        )
    if lines and record.cut.factor < 1:
        lines[-1] += f" The learning rate is now multiplied by {record.rate_factor:.2g}."
    return "\n".join(lines)


def steps_of(run: Evidence, action: str) -> str:
    """List the steps at which the guard had such an event, or return nothing."""
    steps = [str(event["step"]) for event in run.log.record.events_of(action)]
    return listed(steps, run.log.record.totals.get(action)) if steps else ""


def nonfinite_steps(run: Evidence) -> str | None:
    if bad_steps := [each for each in run.log.bad_steps if not each.origin.is_from_loss_scale()]:
        overflows = len(run.log.bad_steps) - len(bad_steps)
        # A checkpoint of release 0.3 has only the monitor's count.
        total = run.log.record.totals.get("bad_steps", max(run.nonfinite_steps, len(bad_steps)))
        return _traced_nans(bad_steps, max(total - overflows, len(bad_steps)))
    return None if run.log.bad_steps else _untraced_nans(run)


def _traced_nans(bad_steps: list[BadStep], total: int) -> str:
    """The guard traces only some steps, so one without an origin is no cause of its own."""
    first = bad_steps[0]
    traced = [each for each in bad_steps if each.origin.where is not None] or [first]
    by_place: dict[object, BadStep] = {}
    for each in [first, *traced] if first.origin.where is None else traced:
        by_place.setdefault((each.origin.where, each.origin.module), each)
    lines = []
    for each in list(by_place.values())[:_MOST_ORIGINS]:
        began = each.origin.describe()
        cure = _AFTER_A_NAN[each.origin.where]
        if each.origin.overflow:
            cure = "Give that part a wider dtype, or keep its values smaller."
        lines.append(
            f"Step {each.step:,} had NaN or inf{f', which began {began}' if began else ''}. "
            f"{'It was skipped' if each.is_skipped else 'The step went ahead'}. {cure}"
        )
    if total > len(lines):
        lines[-1] += f" In all, {total:,} steps had NaN or inf, the last at {bad_steps[-1].step:,}."
    return "\n".join(lines)


def _untraced_nans(run: Evidence) -> str | None:
    norms = run.norms
    bad = np.flatnonzero(~norms.is_finite)
    last_good = int(np.flatnonzero(norms.is_finite).max(initial=-1))
    if len(bad) and last_good < 0 and run.steps <= len(norms.values):
        return (
            f"The norm is NaN or inf from the start, at {norms.name_of(0)}, so no step was ever "
            "finite. Look at the loaded weights, the dtype and the first batches."
        )
    if len(norms.values) - 1 - last_good >= _LASTING_NANS:
        first = f", after a first one at {norms.name_of(bad[0])}" if bad[0] < last_good else ""
        return (
            f"The norm is NaN or inf from {norms.name_of(last_good + 1)} to the end{first}. The "
            "weights are probably ruined: resume from before that, under a Guard."
        )
    if run.recording is not None:  # A monitor also has the events from before its window.
        kept = run.recording.kept
        steps = [*map(str, kept.step[~np.isfinite(kept.norm)])]
        where = steps and f"step {listed(steps, max(run.nonfinite_steps, len(steps)))}"
    else:
        where = norms.steps(bad) if len(bad) else ""
    if not where:
        return None
    return (
        f"The norm was NaN or inf at {where}, and the run went on. Under a float16 loss scale that "
        "is normal. Otherwise look at the data there, or let a Guard trace it."
    )


def ruined_buffers(run: Evidence) -> str | None:
    if not (steps := run.log.ruined_buffers):
        return None
    total = run.log.record.totals.get("ruined_buffers", len(steps))
    return (
        "A batch left NaN, inf or huge values in the model's buffers, such as batch norm's "
        f"statistics, at step {listed([*map(str, steps)], total)}. The guard put them back: look "
        "at the data there."
    )
