"""The figures that the command reports, as data for `json_pieces`."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipcore._cli._steps import Steps, step_name
from clipcore._engine._policy import MAX_SKIPPED_IN_A_ROW
from clipcore._errors import listed
from clipcore._logs import Log
from clipcore._replay import Replay
from clipcore._report._norms import SPIKE, Norms, recent_medians

NAMED = 8
"""The most steps that the text names for a rule."""

_CAVEATS = [
    "A replay cannot show how training would have changed: a clipped step alters every later norm.",
    "It needs norms from before clipping.",
]


def summarize(log: Log, replays: Iterable[tuple[str, Replay]]) -> dict[str, Any]:
    """It holds on to no replay, so that those of a long log can be made one at a time."""
    usual = recent_medians(log.norms)
    finite = np.isfinite(log.norms)
    norms = Norms(log.norms, usual, functools.partial(step_name, log))
    worst = _worst_spike(log, log.norms, usual)
    warming_up = []
    rules = []
    notes = [*log.notes, *_doubts(log)]
    for text, replay in replays:
        spikes = replay.skipped & finite
        rules.append(
            {
                "rule": text,
                "clipped_steps": int(replay.clipped.sum()),
                "clipped_share": float(replay.clipped.mean()),
                "skipped_spikes": int(spikes.sum()),
                "longest_run": _longest_run(replay.clipped | spikes),
                "worst_spike": _worst_spike(log, replay.clipped_norm, usual),
            }
        )
        if worst and replay.limit[worst["index"]] == np.inf and not spikes[worst["index"]]:
            warming_up += [text] * bool(np.isfinite(replay.limit[worst["index"] :]).any())
        if _longest_run(replay.skipped) >= MAX_SKIPPED_IN_A_ROW:
            notes.append(
                f"{text} skips {MAX_SKIPPED_IN_A_ROW} steps in a row, at which training raises."
            )
        acted = {"clipped_at": replay.clipped, "skipped_at": spikes}
        del replay  # Before the next arrays are made.
        for key, chosen in acted.items():
            rules[-1][key] = Steps(log, chosen, _ratios(log.norms, usual), NAMED)
    return {
        "verdict": _verdict(log, norms, worst, warming_up),
        "source": log.source,
        "format": log.form,
        "column": log.column,
        "count": len(log.norms),
        "first_step": None if log.steps is None else int(log.steps[0]),
        "last_step": None if log.steps is None else int(log.steps[-1]),
        "step_spacing": log.spacing,
        "evenly_spaced": None if log.spacing is None else log.even,
        "nonfinite": int((~finite).sum()),
        "worst_spike": worst,
        "rules": rules,
        "notes": [*notes, *_CAVEATS],
    }


def _verdict(
    log: Log, norms: Norms, worst: dict[str, Any] | None, warming_up: list[str]
) -> list[str]:
    """`warming_up` are the rules that had no limit yet at the worst spike."""
    findings = [norms.nonfinite(), norms.growth(log.rates)]
    findings.append(norms.crowded_spikes() or norms.single_spikes())
    if worst and worst["ratio"] > SPIKE and warming_up:
        findings.append(
            f"The worst spike, at {norms.name_of(worst['index'])}, fell inside the warm-up of "
            f"{listed(warming_up)}, which had no limit yet: pass a warmup_clip or fewer "
            "warmup_steps, or use spike_guard()."
        )
    return [*filter(None, findings)] or ["The logged norms show no trouble."]


def _doubts(log: Log) -> list[str]:
    """What makes this log a poor stand-in for the norms of training."""
    doubts = []
    if (spacing := log.steps_per_norm()) is None:
        doubts.append(
            "The step spacing is unknown, so each norm counts as one step. If the log holds only "
            "every nth step, or one norm an epoch, spikes in between are missed."
        )
    elif spacing > 1:
        doubts.append(
            f"The log holds only one step in {spacing:,}. Spikes in between are missed, and "
            f"windows, averages, warm-ups and runs span {spacing:,} times as many steps as "
            "they would in training."
        )
    finite = log.norms[np.isfinite(log.norms)]
    if zeros := int((finite == 0).sum()):
        doubts.append(f"Norms of 0 enter no history, and the log has {zeros:,}.")
    peak = finite.max(initial=0)
    at_peak = int((finite >= peak * (1 - 1e-5)).sum())
    if peak and at_peak >= max(5, len(finite) / 20):
        doubts.append(
            f"{at_peak:,} norms equal the largest, {peak:.4g}: they may be from after clipping."
        )
    return doubts


def _longest_run(flags: NDArray[np.bool_]) -> int:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return int((edges[1::2] - edges[::2]).max(initial=0))


def _ratios(norms: NDArray[np.float64], usual: NDArray[np.float64]) -> NDArray[np.float64]:
    """-1 where there is none."""
    with np.errstate(over="ignore"):
        ratios = norms / usual
    ratios[np.isnan(ratios)] = -1
    return np.minimum(ratios, np.finfo(float).max, out=ratios)


def _worst_spike(
    log: Log, after: NDArray[np.float64], usual: NDArray[np.float64]
) -> dict[str, Any] | None:
    if np.isnan(usual).all():
        return None
    ratios = _ratios(after, usual)
    i = int(ratios.argmax())
    return {
        "ratio": float(ratios[i]),
        "index": i,
        "step": None if log.steps is None else int(log.steps[i]),
        "norm": float(log.norms[i]),
        "clipped_norm": float(after[i]),
    }
