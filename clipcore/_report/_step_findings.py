"""The findings about steps that were lost, bounded, slowed, rolled back or non-finite.

Each `check_` function returns its finding as a few sentences, or None. `_findings` lists them.
"""

from collections import Counter

import numpy as np

from clipcore._errors import escape_unprintable, join_names
from clipcore._guard._log import NonfiniteStep
from clipcore._guard._record import ROLLBACK_CAUSES, RunRecord
from clipcore._report._evidence import Evidence, LostStepCause
from clipcore._rules._clip_update import max_share_far_over

_MIN_STEPS = 10
_MIN_STEPS_WITH_SCALER = 40
"""A loss scaler may drop a few dozen steps at the start, while it finds its level."""
_MIN_STEPS_TO_JUDGE_BOUND = 50
_DEEP_CUT = 0.1
_NEARLY_EVERY_STEP = 0.9
_MANY_TENSORS = 0.3
_MIN_TENSORS = 3
_START_SHARE = 0.25
_MAX_START_STEPS = 250
_MUCH_OF_THE_RUN = 0.2
_LASTING_NANS = 3
_MAX_ORIGINS = 3

_LOST_STEP_REASONS: dict[LostStepCause, str] = {
    "nonfinite": "the gradients held NaN or inf. Look for bad data, a weight that is no longer "
    "finite, or float16 overflow.",
    "spike": "the rule skipped them as spikes. Its limit is under the run's ordinary norm: raise "
    "it, or use a rule that clips.",
    "loss scale": "the loss scaler found NaN or inf and dropped them, however far it lowered its "
    "scale. So it is not an overflow: look for bad data, or for a loss that is not finite.",
}
_ADVICE_BY_ROLLBACK_CAUSE = {
    "loss": "Look at the data and the learning rate between those steps.",
    "collapse": "Look for a shard with one label, or with empty samples, between those steps.",
    "dead": "Look for inputs of the wrong scale, or for wrong labels, between those steps.",
    "nonfinite": "Look for what wrote to the weights between those steps.",
    "rate": "Start with a lower one.",
    "state": "Look at the optimizer's settings, and for what else writes to the weights.",
}
_ADVICE_BY_NAN_ORIGIN = {
    None: "Look at that batch.",
    "input": "Clean that data, or leave it out.",
    "weights": "Look for what wrote to the weights, or at the checkpoint that they came from.",
    "forward": "Look there for a log, root or division at 0, or a row that is wholly masked.",
    "loss": "Look for a batch whose labels are all ignored, or a log or division at 0.",
    "backward": "Look for a root, power or norm at 0, and add a small number inside it.",
    "optimizer": "Look at the optimizer's eps, and at the checkpoint that its state came from.",
}


def check_lost_steps(run: Evidence) -> str | None:
    tries, lost = run.recent_tries, Counter(run.lost_steps)
    if lost.total() <= tries / 2:
        return None
    main_cause = max(lost, key=lost.__getitem__)
    if tries < (_MIN_STEPS_WITH_SCALER if main_cause == "loss scale" else _MIN_STEPS):
        return None
    return (
        f"The run has nearly stopped learning: over half of its steps are lost, {lost.total():,} "
        f"of the last {tries:,} up to step {run.steps:,}, because {_LOST_STEP_REASONS[main_cause]}"
    )


def check_lowered_lr(run: Evidence) -> str | None:
    """Name the learning rate to set next time, which the guard's factor shows."""
    record, limit, cut = run.log.record, run.log.record.limit, run.log.record.cut
    rises = [event for event in record.standing_rollbacks() if event["cause"] == "loss"]
    if limit.is_worth_reporting():
        step = max(run.steps - limit.steps_under_half + 1, 1)
        lr, factor = limit.peak, limit.factor
    elif rises and cut.last_rate and cut.factor < _DEEP_CUT:
        step, lr, factor = rises[-1]["step"], cut.last_rate, record.rate_factor
    else:
        return None
    advice = f"set it to {factor * lr:.2g} instead of {lr:.2g}"
    if lr == 1:  # Exactly 1 stands for a learning rate that is not known.
        advice = f"multiply it by {factor:.2g}"
    return (
        f"The learning rate is too high, so the guard has lowered it since step {step:,}. "
        f"Next time, {advice}."
    )


def check_bounded_run(run: Evidence) -> str | None:
    """Find a run that only the bound keeps alive.

    A guard's curve covers the whole run. A rule without a guard knows only its last steps.
    """
    curve = run.log.curve.means()
    if run.losses.has_learned():
        return None
    if len(curve.step):
        is_far = (
            curve.share_far_over / max_share_far_over(np.maximum(curve.step, 1)) > _MANY_TENSORS
        )
        # At first, tensors that have far to go are far over the bound in a healthy run too.
        start = min(_START_SHARE * curve.step[-1], _MAX_START_STEPS)
        is_far &= curve.step > max(start, _MIN_STEPS_TO_JUDGE_BOUND)
        if curve.tries[is_far].sum() < max(_MUCH_OF_THE_RUN * curve.step[-1], _MIN_STEPS):
            return None
        when = f"for much of the run from step {curve.step[is_far][0]:,.0f} on"
    elif _find_bounded_tensors(run) and _are_many_far_over(run):
        when = f"in the steps up to {run.steps:,}"
    else:
        return None
    return (
        f"The learning rate looks too high: {when}, the updates to many tensors were far over "
        "their bound. The bound keeps such a run alive, but a lower learning rate will learn more."
    )


def check_bounded_tensors(run: Evidence) -> str | None:
    if not (names := _find_bounded_tensors(run)) or run.log.record.limit.factor < 0.5:
        return None
    if _are_many_far_over(run) and run.losses.has_learned():
        return None  # No tensor stands out, and the learning rate has done no harm.
    return (
        f"The bound holds back {join_names(names)} on nearly every step up to {run.steps:,}, to a "
        "small part of the optimizer's update. If the loss is unstable without the bound, lower "
        "the learning rate there. If the tensor has far to go, as a bias toward unscaled targets "
        "has, exclude it or raise the ratio."
    )


def check_guard_actions(run: Evidence) -> str | None:
    """Return one line for each kind of action that the guard has taken."""
    record = run.log.record
    lines = []
    if rollbacks := record.standing_rollbacks():
        undone = record.totals.get("rollback_undone", len(record.find_events("rollback_undone")))
        last, count = rollbacks[-1], record.rollbacks - undone
        when = "once," if count == 1 else f"{count:,} times, last"
        lines.append(
            f"The guard rolled back {when} from step {last['step']:,} to step {last['to_step']:,}, "
            f"because {ROLLBACK_CAUSES[last['cause']]}. {_ADVICE_BY_ROLLBACK_CAUSE[last['cause']]}"
        )
    if steps := list_event_steps(record, "rollback_undone"):
        lines.append(
            f"At step {steps} the guard undid a rollback, as the earlier weights did no better on "
            "the same data."
        )
    if steps := list_event_steps(record, "stood_down"):
        lines.append(f"Since step {steps} the guard has left a rising loss alone.")
    if steps := list_event_steps(record, "repaired"):
        lines.append(
            f"At step {steps} the guard put earlier values into tensors that held NaN, inf or huge "
            "values. Look at what wrote to the weights just before."
        )
    if lines and record.cut.factor < 1:
        lines[-1] += f" The learning rate is now multiplied by {record.rate_factor:.2g}."
    return "\n".join(lines) or None


def check_nonfinite_steps(run: Evidence) -> str | None:
    """Return one line for each of the first few places where a NaN began."""
    if not run.log.nonfinite_steps:
        return _describe_nonfinite_norms(run)
    steps = [each for each in run.log.nonfinite_steps if not each.origin.is_from_loss_scale()]
    if not steps:
        return None
    # The guard traces only some steps, so an unknown origin counts only for the very first.
    first_by_place: dict[object, NonfiniteStep] = {}
    for each in steps:
        if each is steps[0] or each.origin.where is not None:
            first_by_place.setdefault((each.origin.where, each.origin.module), each)
    lines = []
    for each in list(first_by_place.values())[:_MAX_ORIGINS]:
        outcome = "It was skipped" if each.is_skipped else "The step went ahead"
        advice = _ADVICE_BY_NAN_ORIGIN[each.origin.where]
        if each.origin.overflow:
            advice = "Give that part a wider dtype, or keep its values smaller."
        lines.append(f"Step {each.step:,} had {each.describe()}. {outcome}. {advice}")
    # A checkpoint of release 0.3 has only the monitor's count.
    total = run.log.record.totals.get("bad_steps", max(run.nonfinite_steps, len(steps)))
    scaler_overflows = len(run.log.nonfinite_steps) - len(steps)
    if (total := max(total - scaler_overflows, len(steps))) > len(lines):
        lines[-1] += f" In all, {total:,} steps had NaN or inf, the last at {steps[-1].step:,}."
    return "\n".join(lines)


def check_ruined_buffers(run: Evidence) -> str | None:
    if not run.log.ruined_buffers:
        return None
    steps = join_names(
        [*map(str, run.log.ruined_buffers)], run.log.record.totals.get("ruined_buffers")
    )
    return (
        "A batch left NaN, inf or huge values in the model's buffers, such as batch norm's "
        f"statistics, at step {steps}. The guard put them back: look at the data there."
    )


def list_event_steps(record: RunRecord, action: str) -> str:
    """Return the steps of the guard's events, as in "3, 8 and 12", or "" if it had none."""
    steps = [str(event["step"]) for event in record.find_events(action)]
    return join_names(steps, record.totals.get(action)) if steps else ""


def _find_bounded_tensors(run: Evidence) -> list[str]:
    if run.steps < _MIN_STEPS_TO_JUDGE_BOUND:
        return []
    return [
        escape_unprintable(name)
        for name, share in run.far_over.items()
        if share > _NEARLY_EVERY_STEP
    ]


def _are_many_far_over(run: Evidence) -> bool:
    shares = list(run.far_over.values())
    return len(shares) >= _MIN_TENSORS and float(np.mean(shares)) > _MANY_TENSORS


def _describe_nonfinite_norms(run: Evidence) -> str | None:
    """Describe the non-finite steps that no guard has traced, from their norms alone."""
    norms = run.norms
    nonfinite = np.flatnonzero(~norms.is_finite)
    last_finite = int(np.flatnonzero(norms.is_finite).max(initial=-1))
    if len(nonfinite) and last_finite < 0 and run.steps <= len(norms.values):
        return (
            f"The norm is NaN or inf from the start, at {norms.step_name(0)}, so no step was ever "
            "finite. Look at the loaded weights, the dtype and the first batches."
        )
    if len(norms.values) - 1 - last_finite >= _LASTING_NANS:
        when = f"from {norms.step_name(last_finite + 1)} to the end"
        if nonfinite[0] < last_finite:
            when += f", after a first one at {norms.step_name(nonfinite[0])}"
        return (
            f"The norm is NaN or inf {when}. The weights are probably ruined: resume from before "
            "that, under a Guard."
        )
    if run.recording is None:
        where = norms.list_steps(nonfinite) if len(nonfinite) else ""
    else:  # A monitor also has the events from before its window.
        events = run.recording.event_table
        steps = [*map(str, events.step[~np.isfinite(events.norm)])]
        where = f"step {join_names(steps, max(run.nonfinite_steps, len(steps)))}" if steps else ""
    if not where:
        return None
    return (
        f"The norm was NaN or inf at {where}, and the run went on. Under a float16 loss scale that "
        "is normal. Otherwise look at the data there, or let a Guard trace it."
    )
