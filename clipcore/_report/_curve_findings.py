"""The findings that rest on the loss curve and on the gradient norms.

Each `check_` function returns its finding as a few sentences, or None. `_findings` lists them.

No finding rests on a loss that may not measure progress. And spikes are normal in reinforcement
learning and in full-batch training, so where the loss is known, spikes and growth of the norm are
findings only if the loss shows harm too.
"""

import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._diagnostics import Recording
from clipcore._errors import escape_unprintable, join_names
from clipcore._report._evidence import (
    BIG_SPIKE_FACTOR,
    NORM_BINS,
    SPIKE_FACTOR,
    Evidence,
    LossJump,
    LossSeries,
    find_collapse,
)

STEPS_TO_FALL = 100
"""The loss of a run that learns has fallen after this many steps."""

_POINTS_AFTER_COLLAPSE = 10
_CONVERGED_BEFORE_COLLAPSE = 0.02
"""A loss that had fallen to this share of its first value has converged, and cannot collapse."""
_ROUTINE_JUMPS = 4
"""A loss that jumps this often does so by design, as PPO's does with each new rollout."""
_NORM_RISE_FACTOR = 1.5
_SMALL_PROGRESS = 0.05
_SMALL_MOVEMENT = 0.03

_MIN_ZERO_NORMS = 10
_NORMS_AFTER_COLLAPSE = 20
_CONVERGED_SHARE = 0.05
"""The norm may rightly vanish once the loss is at this share of its first value."""
_GROWTH_FACTOR = 10
_LR_RISE_FACTOR = 1.2
_STEPS_BETWEEN_BURSTS = 10
_MIN_SPIKES_OF_A_LAYER = 3
_MIN_SPIKES_IN_A_CROWD = 5
_CROWD_DENSITY = 8
"""A crowd is this many times as dense as the other spikes. Spikes at random steps rarely are."""

_TENSOR_ENDINGS = "weight|bias|kernel|scale|gamma|beta|w|b"
_TENSOR_ENDING = re.compile(rf"(?<=.)[./](?:{_TENSOR_ENDINGS})(?=(?:\[\d+])?$)")


def check_loss_collapse(run: Evidence) -> str | None:
    losses = run.losses
    if not losses.has_scale:
        return None
    jumps = losses.find_jumps()
    if jumps and losses.has_collapsed_after(jumps[-1]):
        return (
            f"{_describe_jump(losses, jumps[-1])}, and then collapsed to {losses.values[-1]:.3g}. "
            "Look at the data from there on, for one label on every row or for empty samples."
        )
    collapse = find_collapse(losses.values, _POINTS_AFTER_COLLAPSE)
    if collapse is None or collapse[1] <= _CONVERGED_BEFORE_COLLAPSE * losses.first:
        return None
    position, before, after = collapse
    return (
        f"The loss collapsed from {before:.3g} to {after:.3g} near {losses.step_name(position)}, "
        "so the run has had next to no gradient since. Look at the data from there on, for labels "
        "that are all masked or that leak into the inputs."
    )


def check_loss_jump(run: Evidence) -> str | None:
    losses = run.losses
    jumps = losses.find_jumps()
    if (jump := next(filter(losses.has_stayed_up, jumps), None)) is None:
        return None
    if len(jumps) >= _ROUTINE_JUMPS and losses.last < losses.first:
        return None
    return (
        f"{_describe_jump(losses, jump)}, and stayed up: it ends at {losses.last:.3g}. Unless the "
        "task was meant to change there, look at the data and the learning rate at that step."
    )


def check_loss_rise(run: Evidence) -> str | None:
    # A loss that climbs while the gradients stay level may do so by design, as in a GAN.
    losses, levels = run.losses, run.norms.levels
    has_norm_risen = levels and levels[-1] > _NORM_RISE_FACTOR * min(levels[len(levels) // 5 :])
    if not (losses.has_worsened() and has_norm_risen) or losses.find_jumps():
        return None
    return (
        f"The loss rose from {losses.best:.3g} near "
        f"{losses.step_name(int(losses.values.argmin()))} to {losses.last:.3g}, and the gradient "
        "norm with it. Unless the data gets harder on purpose, look at the sign of the loss, and "
        "at the learning rate."
    )


def check_low_lr(run: Evidence) -> str | None:
    losses, curve = run.losses, run.log.curve.means()
    is_measured = np.isfinite(curve.update_ratio)
    if not (losses.has_scale and run.steps >= STEPS_TO_FALL and is_measured.any()):
        return None
    # No tensor can have moved further than the sum of each step's largest update.
    ratios = np.interp(curve.step, curve.step[is_measured], curve.update_ratio[is_measured])
    movement = float((ratios * curve.tries).sum())
    if movement > _SMALL_MOVEMENT or losses.first - losses.best > _SMALL_PROGRESS * losses.first:
        return None
    return (
        f"The learning rate may be too low: from {losses.step_name(0)} on, the loss went only from "
        f"{losses.first:.3g} to {losses.last:.3g}, and no tensor moved by more than about "
        f"{100 * movement:.2g}% of its size. Unless the model starts out trained, try a higher one."
    )


def check_norm_collapse(run: Evidence) -> str | None:
    norms, losses = run.norms, run.losses
    if losses.has_scale and losses.last < _CONVERGED_SHARE * losses.first:
        return None
    finite = np.flatnonzero(norms.is_finite)
    if len(finite) >= _MIN_ZERO_NORMS and not norms.values[finite].any():
        return (
            f"Every norm is 0 from {norms.step_name(finite[0])} on, so either nothing learns or "
            "the norm was not measured. If the loss falls, the trainer does not compute the norm. "
            "If not, look for masked labels, or gradients that are cleared before the step."
        )
    collapse = find_collapse(norms.values[finite], _NORMS_AFTER_COLLAPSE)
    if collapse is None or (losses.has_fallen() and losses.last == losses.best):
        return None
    index, before, after = collapse
    advice = "Look for masked labels, dead activations, or a policy that gives only one answer."
    if losses.is_known and not losses.has_scale:
        advice = "Look at the reward: a policy gradient vanishes if all answers score the same."
    return (
        f"The norm collapsed from {before:.3g} to {after:.3g} at {norms.step_name(finite[index])} "
        f"and did not come back, so the run has stopped learning. {advice}"
    )


def check_norm_growth(run: Evidence) -> str | None:
    levels = run.norms.levels
    if _shows_no_harm(run.losses) or len(levels) < NORM_BINS // 2:
        return None
    settled = levels[len(levels) // 5 : -1]  # A healthy norm may rise at first, as LoRA's does.
    low, high = min(settled), levels[-1]
    if high / _GROWTH_FACTOR < low or high / SPIKE_FACTOR < max(levels[0], settled[0]):
        return None
    # The lowest point and the onset of the growth are measured in shares of the run.
    last_low = max(i for i, level in enumerate(levels) if level / SPIKE_FACTOR <= low)
    lowest_at, onset_at = ((i + 0.5) / len(levels) for i in (levels.index(low), last_low))
    onset = run.norms.step_name(int(onset_at * len(run.norms.values)))
    growth = f"The norm grew from {low:.3g} to {high:.3g} after {onset}, and stayed there"
    advice = "learning rate is too high, which no clipping cures: lower its peak."
    if not len(run.lrs):
        return f"{growth}. If the learning rate or the loss rose with it, the {advice}"
    indices = [int(share * len(run.lrs)) for share in (lowest_at, onset_at, 0.975)]
    lr_at_lowest, lr_at_onset, lr_at_end = run.lrs[indices]
    if max(lr_at_onset, lr_at_end) > _LR_RISE_FACTOR * lr_at_lowest:
        return (
            f"{growth}. It grew with the learning rate, once that had passed about "
            f"{lr_at_onset:.2g}. The {advice}"
        )
    return (
        f"{growth}, though the learning rate did not rise. That is harmless while the loss keeps "
        "falling. If it does not, look at the data there, and then at the learning rate."
    )


def check_unstable_layer(run: Evidence) -> str | None:
    if _shows_no_harm(run.losses) or (suspect := find_spiking_layer(run)) is None:
        return None
    layer, spikes = suspect
    return (
        f"The layer {layer} looks unstable: in {spikes} its gradient rose far more than the "
        "others'. Look at its inputs and its initial scale, or give it a lower learning rate."
    )


def check_crowded_spikes(run: Evidence) -> str | None:
    """Compare the spikes in the densest tenth of the run with those in the rest."""
    if _shows_no_harm(run.losses):
        return None
    norms = run.norms
    count, width = len(norms.values), len(norms.values) // 10
    with np.errstate(all="ignore"):
        is_spike = norms.is_finite & (norms.values > SPIKE_FACTOR * norms.usual)
    # Spikes in a row count once. The start is left out, as many healthy runs begin roughly.
    spikes = np.flatnonzero(np.diff(is_spike.astype(np.int8), prepend=0) > 0)
    spikes = spikes[(spikes > count // 20) & (norms.values[spikes] > norms.min_spike)]
    if len(spikes) < _MIN_SPIKES_IN_A_CROWD:
        return None
    crowd_sizes = np.searchsorted(spikes, spikes + width) - np.arange(len(spikes))
    first, size = int(crowd_sizes.argmax()), int(crowd_sizes.max())
    expected = (len(spikes) - size + 1) * width / (count - width)
    has_converged = norms.levels[-1] < norms.min_spike / BIG_SPIKE_FACTOR
    if has_converged or size < max(_MIN_SPIKES_IN_A_CROWD, _CROWD_DENSITY * expected):
        return None
    crowd = spikes[first : first + size]
    return (
        f"Spikes crowd together: {size:,} of {len(spikes):,} came from "
        f"{norms.step_name(crowd[0])} to {norms.step_name(crowd[-1])}. Unless the data changes "
        "there or the loss keeps falling, the run is unstable: lower the learning rate."
    )


def check_big_spikes(run: Evidence) -> str | None:
    if _shows_no_harm(run.losses) or (spikes := describe_big_spikes(run)) is None:
        return None
    return f"{spikes} A bad batch does that: look at the data there."


def describe_big_spikes(run: Evidence) -> str | None:
    """Return where the norm spiked and how high, and for a monitor what its rule did about it."""
    norms, spikes = run.norms, run.norms.find_big_spikes()
    if run.recording is None:
        if not len(spikes):
            return None
        where, outcome = norms.list_steps(spikes), ""
        sizes = norms.values[spikes], norms.usual[spikes]
    else:
        # A monitor also has events from before its window, whose neighbours are not known.
        events, window = run.recording.event_table, run.recording.steps()
        is_spike = np.isin(events.step, window[spikes]) | (events.step < window[:1].sum())
        is_spike &= _flag_lasting_events(run, run.recording)
        is_spike &= norms.is_big(events.norm, events.usual)
        if not is_spike.any():
            return None
        total = is_spike.sum()
        if events.number.max() != len(events.step):  # The monitor has dropped some events.
            total += np.isin(window[spikes], events.step, invert=True).sum()
        where = f"step {join_names([*map(str, events.step[is_spike])], total)}"
        sizes = events.norm[is_spike], events.usual[is_spike]
        outcome = " Each was clipped or skipped."
        if let_through := int((events.action[is_spike] == 0).sum()):
            outcome = f" The rule let {let_through:,} through."
    with np.errstate(over="ignore"):
        worst = np.divide(*sizes).max()
    return f"The norm spiked at {where}, to at most {worst:.3g} times its usual level.{outcome}"


def find_spiking_layer(run: Evidence) -> tuple[str, str] | None:
    """Find a layer that leads most of the spikes.

    A bad batch raises every tensor's gradient, and an unstable layer mostly its own.

    Returns:
        The layer, and words such as "4 of 5 spikes from step 25 on".
    """
    if run.recording is None or not run.recording.names:
        return None
    events = run.recording.event_table
    is_spike = _flag_lasting_events(run, run.recording) & (events.norm > run.norms.min_spike)
    # A burst of spikes counts once.
    is_spike &= np.diff(events.step, prepend=-_STEPS_BETWEEN_BURSTS) >= _STEPS_BETWEEN_BURSTS
    layers = np.array([*map(layer_name, run.recording.names)])
    leaders: dict[int, str] = {}
    for row in np.flatnonzero(is_spike):
        norms, usual = events.tensor_norms[row], events.tensor_usual[row]
        with np.errstate(all="ignore"):
            rises = np.where(usual > 0, norms / usual, 1.0)
        leader = layers[np.argmax(norms - usual)]
        inside, outside = rises[layers == leader], rises[layers != leader]
        if len(outside) and inside.max() / SPIKE_FACTOR > np.median(outside):
            leaders[events.step[row]] = str(leader)
    counts = Counter(leaders.values())
    layer = max(counts, key=counts.__getitem__, default="")
    if counts[layer] < max(_MIN_SPIKES_OF_A_LAYER, is_spike.sum() / 2):
        return None
    first_step = min(step for step, leader in leaders.items() if leader == layer)
    spikes = f"{counts[layer]:,} of {is_spike.sum():,} spikes from step {first_step:,} on"
    return escape_unprintable(layer), spikes


def layer_name(tensor_name: str) -> str:
    """Strip an ending such as ".weight" from a tensor's name."""
    return _TENSOR_ENDING.sub("", tensor_name)


def _shows_no_harm(losses: LossSeries) -> bool:
    return losses.is_known and not losses.has_worsened()


def _describe_jump(losses: LossSeries, jump: LossJump) -> str:
    step = losses.step_name(jump.position)
    return f"The loss jumped from {jump.before:.3g} to {jump.peak:.3g} near {step}"


def _flag_lasting_events(run: Evidence, recording: Recording) -> NDArray[np.bool_]:
    """Flag the monitor's finite events that no rollback has undone."""
    events = recording.event_table
    is_lasting = np.isfinite(events.norm)
    for rollback in run.log.record.standing_rollbacks():
        is_lasting &= (events.step <= rollback["to_step"]) | (events.step > rollback["step"])
    return is_lasting
