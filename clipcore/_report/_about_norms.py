"""The findings about the gradient norm.

Spikes are normal in reinforcement learning and in full-batch training. So where the loss is known,
spikes and growth are findings only if the loss shows harm too.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._recording import Recording
from clipcore._errors import listed, printable
from clipcore._report._events import layer_of
from clipcore._report._evidence import Evidence
from clipcore._report._losses import collapse_in
from clipcore._report._norms import SPIKE

_FEWEST_NORMS = 10
_FEWEST_NORMS_AFTER = 20
_CONVERGED = 0.05
_FEWEST_OF_A_LAYER = 3
_RATE_ROSE = 1.2


def _is_harmless(run: Evidence) -> bool:
    return run.losses.is_known and not run.losses.has_worsened()


def collapse(run: Evidence) -> str | None:
    norms, losses = run.norms, run.losses
    finite = np.flatnonzero(norms.is_finite)
    if len(finite) >= _FEWEST_NORMS and not norms.values[finite].any() and not _has_converged(run):
        return (
            f"Every norm is 0 from {norms.name_of(finite[0])} on, so either nothing learns or the "
            "norm was not measured. If the loss falls, the trainer does not compute it. If not, "
            "look for masked labels, or gradients that are cleared before the step."
        )
    found = collapse_in(norms.values[finite], _FEWEST_NORMS_AFTER)
    if found is None or _has_converged(run) or (losses.has_fallen() and losses.last == losses.best):
        return None
    position, before, after = found
    cure = "Look for masked labels, dead activations, or a policy that gives only one answer."
    if losses.is_known and not losses.has_scale:
        cure = (
            "Look at the reward: a policy gradient vanishes once all answers are right, or wrong."
        )
    return (
        f"The norm collapsed from {before:.3g} to {after:.3g} at {norms.name_of(finite[position])} "
        f"and did not come back, so the run has stopped learning. {cure}"
    )


def _has_converged(run: Evidence) -> bool:
    return run.losses.has_scale and run.losses.last < _CONVERGED * run.losses.first


def growth(run: Evidence) -> str | None:
    if _is_harmless(run) or (found := run.norms.growth()) is None:
        return None
    onset = run.norms.name_of(int(found.onset_at * len(run.norms.values)))
    grew = f"The norm grew from {found.low:.3g} to {found.high:.3g} after {onset}, and stayed there"
    cure = "which no clipping cures: lower its peak"
    if not len(run.rates):
        return (
            f"{grew}. If the learning rate or the loss rose with it, the rate is too high, {cure}."
        )
    shares = np.array([found.lowest_at, found.onset_at, 0.975])
    at_low, at_onset, at_end = run.rates[(shares * len(run.rates)).astype(int)]
    if max(at_onset, at_end) > _RATE_ROSE * at_low:
        return (
            f"{grew}. It grew with the learning rate, once that had passed about {at_onset:.2g}. "
            f"The rate is too high, {cure}."
        )
    return (
        f"{grew}, though the learning rate did not rise. That is harmless while the loss keeps "
        "falling. If it does not, look at the data there, and then at the learning rate."
    )


def unstable_layer(run: Evidence) -> str | None:
    if _is_harmless(run) or (found := layer_behind_spikes(run)) is None:
        return None
    return (
        f"The layer {found[0]} looks unstable: in {found[1]} its gradient rose far more than the "
        "others'. Look at its inputs and its initial scale, or give it a lower learning rate."
    )


def layer_behind_spikes(run: Evidence) -> tuple[str, str] | None:
    """A bad batch raises every tensor's gradient, and an unstable layer mostly its own.

    Returns:
        The layer, and words such as "4 of 5 spikes from step 25 on".
    """
    if run.recording is None or not (names := run.recording.names):
        return None
    kept = run.recording.kept
    is_spike = _not_rolled_back(run, run.recording) & (kept.norm > run.norms.least_spike)
    is_spike &= np.diff(kept.step, prepend=-_FEWEST_NORMS) >= _FEWEST_NORMS  # A burst counts once.
    layers = np.array([*map(layer_of, names)])
    leaders: dict[int, str] = {}
    for row in np.flatnonzero(is_spike):
        own, usual = kept.tensor_norms[row], kept.tensor_usual[row]
        with np.errstate(all="ignore"):
            sizes = np.where(usual > 0, own / usual, 1.0)
        is_own = layers == layers[np.argmax(own - usual)]
        if not is_own.all() and sizes[is_own].max() / SPIKE > np.median(sizes[~is_own]):
            leaders[kept.step[row]] = str(layers[is_own][0])
    layer, count = (Counter(leaders.values()).most_common(1) or [("", 0)])[0]
    if count < max(_FEWEST_OF_A_LAYER, is_spike.sum() / 2):
        return None
    first = min(step for step, leader in leaders.items() if leader == layer)
    return printable(layer), f"{count:,} of {is_spike.sum():,} spikes from step {first:,} on"


def crowded_spikes(run: Evidence) -> str | None:
    if _is_harmless(run) or (found := run.norms.crowd_of_spikes()) is None:
        return None
    crowd, total = found
    return (
        f"Spikes crowd together: {len(crowd):,} of {total:,} came from "
        f"{run.norms.name_of(crowd[0])} to {run.norms.name_of(crowd[-1])}. Unless the data changes "
        "there or the loss keeps falling, the run is unstable: lower the learning rate."
    )


def bad_batches(run: Evidence) -> str | None:
    if _is_harmless(run) or (spikes := describe_big_spikes(run)) is None:
        return None
    return f"{spikes} A bad batch does that: look at the data there."


def describe_big_spikes(run: Evidence) -> str | None:
    norms = run.norms
    positions = norms.big_spikes()
    if run.recording is None:
        if not len(positions):
            return None
        where, outcome = norms.steps(positions), ""
        sizes = norms.values[positions], norms.usual[positions]
    else:
        kept, window = run.recording.kept, run.recording.steps()
        stands = _not_rolled_back(run, run.recording)
        is_known = np.isin(kept.step, window[positions]) | (kept.step < window[:1].sum())
        if not (is_big := stands & is_known & norms.is_big(kept.norm, kept.usual)).any():
            return None
        total = is_big.sum() + np.isin(window[positions], kept.step, invert=True).sum()
        is_all_kept = kept.number.max() == len(kept.step)
        where = f"step {listed([*map(str, kept.step[is_big])], None if is_all_kept else total)}"
        sizes = kept.norm[is_big], kept.usual[is_big]
        outcome = " Each was clipped or skipped."
        if let_through := int((kept.action[is_big] == 0).sum()):
            outcome = f" The rule let {let_through:,} through."
    with np.errstate(over="ignore"):
        worst = np.divide(*sizes).max()
    return f"The norm spiked at {where}, to at most {worst:.3g} times its usual level.{outcome}"


def _not_rolled_back(run: Evidence, recording: Recording) -> NDArray[np.bool_]:
    """Flag the monitor's finite events that no rollback has undone."""
    kept = recording.kept
    stands = np.isfinite(kept.norm)
    for event in run.log.record.standing_rollbacks():
        stands &= (kept.step <= event["to_step"]) | (kept.step > event["step"])
    return stands
