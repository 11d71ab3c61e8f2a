"""What happened in a run, what was done about it, and what to change. The gravest comes first."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._stalls import WINDOW
from clipcore._errors import listed
from clipcore._guard._log import BadStep
from clipcore._guard._record import CAUSES
from clipcore._report._bound import layers_held_back, rate_too_high
from clipcore._report._events import layer_of
from clipcore._report._losses import Losses
from clipcore._report._monitor import Monitor
from clipcore._report._norms import SPIKE, Norms, counted, recent_medians, spikes_at

_FEWEST_STEPS = 10
_NEWEST_EVENTS = 50
_MOST_ORIGINS = 3
_FEWEST_OF_A_LAYER = 3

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


def verdict_on(monitor: Monitor) -> list[str]:
    """One or more findings, of a few sentences each."""
    recording = monitor.recording
    if not (recording.last_step or monitor.log.bad_steps):
        return ["No step has been taken yet."]
    steps = recording.steps()
    norms = Norms(recording.norms, recent_medians(recording.norms), lambda i: f"step {steps[i]:,}")
    rate = rate_too_high(monitor)
    layer = rate or _spiking_layer(monitor, norms) or layers_held_back(monitor)
    growth = None if rate or Losses(monitor).is_at_its_best() else norms.growth()
    # Spikes are a symptom of each of those, and of whatever led to a rollback.
    crowd = None if monitor.log.record.standing_rollbacks() else norms.crowded_spikes()
    spikes = None if layer or growth else crowd or _bad_batches(monitor, norms)
    findings = [_lost_steps(monitor), layer, *_actions(monitor), *_nans(monitor, norms)]
    findings += [_ruined_buffers(monitor), growth, spikes]
    return [*filter(None, findings)] or [Losses(monitor).rise() or _healthy(monitor)]


def _lost_steps(monitor: Monitor) -> str | None:
    recording = monitor.recording
    course = monitor.log.curve.means()
    is_bad = ~np.isfinite(recording.norms)
    if len(course.step):
        is_recent = np.cumsum(course.tries[::-1])[::-1] - course.tries < WINDOW
        count = int(course.tries[is_recent].sum())
        lost = float((course.share_lost * course.tries)[is_recent].sum())
        start = course.step[~is_recent].max(initial=0)
        dropped = max(count - (recording.last_step - start), 0)  # By a loss scaler, unseen.
    else:
        kept = recording.kept
        count = min(recording.last_step, _NEWEST_EVENTS)
        lost = sum(e["action"] == "skipped" for e in recording.events(recording.last_step - count))
        lost = max(lost, is_bad[-count:].sum()) if len(kept.step) else 0
        dropped = 0
    if count < _FEWEST_STEPS or lost <= count / 2:
        return None
    with_nan = dropped + is_bad[::-1][: int(count - dropped)].sum()
    why = "held NaN or inf"
    if with_nan < lost / 2:
        why = "were over the rule's limit. Raise that, or use a rule that clips"
    return (
        f"The run has stopped learning: {lost / count:.0%} of its last {count:,} steps were "
        f"skipped, because they {why}."
    )


def _actions(monitor: Monitor) -> list[str]:
    """What the guard has done to the run."""
    record = monitor.log.record
    findings = []
    undone = [str(event["step"]) for event in record.events_of("rollback_undone")]
    if standing := record.standing_rollbacks():
        last, count = standing[-1], record.rollbacks - len(undone)
        when = "once," if count == 1 else f"{count:,} times, last"
        findings.append(
            f"The guard rolled back {when} from step {last['step']:,} to step {last['to_step']:,}, "
            f"because {CAUSES[last['cause']]}. {_AFTER_A_ROLLBACK[last['cause']]}"
        )
    if undone:
        findings.append(
            f"At step {listed(undone)} the guard undid a rollback, as the earlier weights did no "
            "better on the same data."
        )
    for event in record.events_of("stood_down"):
        findings.append(f"Since step {event['step']:,} the guard has left a rising loss alone.")
    if repaired := [str(event["step"]) for event in record.events_of("repaired")]:
        findings.append(
            f"At step {listed(repaired)} the guard put earlier values into tensors that held NaN, "
            "inf or huge values. Look at what wrote to the weights just before."
        )
    if findings and record.cut.factor < 1:
        findings[-1] += f" The learning rate is now multiplied by {record.rate_factor:.2g}."
    return findings


def _nans(monitor: Monitor, norms: Norms) -> list[str]:
    if not monitor.log.bad_steps:
        return [*filter(None, [norms.nonfinite() or _early_nans(monitor)])]
    by_place: dict[object, list[BadStep]] = {}
    for bad_step in monitor.log.bad_steps:
        origin = bad_step.origin
        if not origin.is_from_loss_scale():
            by_place.setdefault((origin.where, origin.module), []).append(bad_step)
    return [_nans_at_one_place(own) for own in by_place.values()][:_MOST_ORIGINS]


def _nans_at_one_place(bad_steps: list[BadStep]) -> str:
    first = bad_steps[0]
    cure = _AFTER_A_NAN[first.origin.where]
    if first.origin.overflow:
        cure = "Give that part a wider dtype, or keep its values smaller."
    began = first.origin.describe()
    done = "It was skipped" if first.is_skipped else "The step went ahead"
    more = f", and {counted(len(bad_steps) - 1, 'later step')} had the same" * (len(bad_steps) > 1)
    return (
        f"Step {first.step:,} had NaN or inf{f', which began {began}' * bool(began)}. "
        f"{done}{more}. {cure}"
    )


def _early_nans(monitor: Monitor) -> str | None:
    """They are from before the monitor's window."""
    steps = monitor.recording.kept.step[~np.isfinite(monitor.recording.kept.norm)]
    if not len(steps):
        return None
    return f"The norm was NaN or inf at step {listed([*map(str, steps)])}, and the run went on."


def _ruined_buffers(monitor: Monitor) -> str | None:
    if not (steps := monitor.log.ruined_buffers):
        return None
    return (
        f"At step {listed([*map(str, steps)])} a batch left NaN, inf or huge values in buffers "
        "such as batch norm's. The guard put them back; look at the data there."
    )


def _spikes_that_stand(monitor: Monitor) -> NDArray[np.bool_]:
    """Of the kept events: the finite ones, but for those that a rollback has undone."""
    kept = monitor.recording.kept
    stands = np.isfinite(kept.norm)
    for event in monitor.log.record.standing_rollbacks():
        stands &= (kept.step <= event["to_step"]) | (kept.step > event["step"])
    return stands


def _spiking_layer(monitor: Monitor, norms: Norms) -> str | None:
    """A bad batch raises every tensor's gradient, and an unstable layer mostly its own."""
    kept = monitor.recording.kept
    names = monitor.recording.names
    is_spike = _spikes_that_stand(monitor) & (kept.norm > norms.least_spike)
    leaders: Counter[str] = Counter()
    for own, usual in zip(kept.tensor_norms[is_spike], kept.tensor_usual[is_spike], strict=True):
        with np.errstate(all="ignore"):
            sizes = np.where(usual > 0, own / usual, 1.0)
        if len(names):
            leader = layer_of(names[int(np.argmax(own - usual))])
            is_own = np.array([layer_of(name) == leader for name in names])
            if not is_own.all() and sizes[is_own].max() / SPIKE > np.median(sizes[~is_own]):
                leaders[leader] += 1
    layer, count = (leaders.most_common(1) or [("", 0)])[0]
    if count < max(_FEWEST_OF_A_LAYER, is_spike.sum() / 2):
        return None
    return (
        f"The layer {layer} looks unstable: in {count:,} of {is_spike.sum():,} spikes its "
        "gradient rose far more than the others'. Look at its inputs and its initial scale, or "
        "give it a lower learning rate."
    )


def _bad_batches(monitor: Monitor, norms: Norms) -> str | None:
    kept = monitor.recording.kept
    is_big = _spikes_that_stand(monitor) & norms.is_big(kept.norm, kept.usual)
    positions = kept.step - monitor.recording.steps()[:1].sum()
    is_in_window = is_big & (positions >= 0)
    is_big[is_in_window] = norms.pass_quickly(positions[is_in_window])
    if not is_big.any():
        return None
    outcome = "Each was clipped or skipped"
    if let_through := int((kept.action[is_big] == 0).sum()):
        outcome = f"The rule let {let_through:,} through, so use one that clips spikes"
    with np.errstate(over="ignore"):
        worst = (kept.norm[is_big] / kept.usual[is_big]).max()
    return spikes_at(f"step {listed([*map(str, kept.step[is_big])])}", worst, outcome)


def _healthy(monitor: Monitor) -> str:
    kept = monitor.recording.kept
    is_spike = np.isfinite(kept.norm)
    by_outcome = {
        ("spike", "clipped"): is_spike & (kept.action > 0),
        ("small spike", "let through"): is_spike & (kept.action == 0),
        ("overflow", "of the loss scale skipped"): ~is_spike,
    }
    parts = [
        f"{counted(int(flags.sum()), noun)} {outcome}"
        for (noun, outcome), flags in by_outcome.items()
        if flags.any()
    ]
    what = f"{listed(parts)}, nothing else" if parts else "no spike, and no NaN"
    sentences = [f"Healthy: {what}.", Losses(monitor).course(), _accepted_rises(monitor)]
    sentences.append(_earlier_limit(monitor))
    return " ".join(filter(None, sentences))


def _earlier_limit(monitor: Monitor) -> str | None:
    record = monitor.log.record
    if record.limit.factor < 0.5:
        return (
            f"For the last {counted(record.limit.steps_under_half, 'step')} the guard has lowered "
            f"the learning rate, now to {record.limit.factor:.2g} times the scheduled one."
        )
    if steps := [str(event["step"]) for event in record.events_of("rate_limited")]:
        return f"Near step {listed(steps)} the guard lowered the learning rate for a while."
    return None


def _accepted_rises(monitor: Monitor) -> str | None:
    if not (steps := [str(event["step"]) for event in monitor.log.record.events_of("loss_rose")]):
        return None
    return f"It rose near step {listed(steps)}, which the guard took for a change of the data."
