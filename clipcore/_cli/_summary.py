"""The figures that the command reports, as data for `json_pieces`."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipcore._cli._steps import Steps, step_name
from clipcore._engine._policy import MAX_SKIPPED_IN_A_ROW
from clipcore._logs import Log
from clipcore._replay import Replay
from clipcore._report._evidence import Evidence
from clipcore._report._findings import verdict_on
from clipcore._report._losses import LossHistory
from clipcore._report._monitor import Monitor
from clipcore._report._norms import SPIKE, Norms

NAMED = 8
"""The most steps that the text names for a rule."""

_RATE_POINTS = 200
_CAVEATS = [
    "A replay cannot show how training would have changed: a clipped step alters every later norm.",
    "It needs norms from before clipping.",
]


def summarize(
    log: Log,
    replays: Iterable[tuple[str, Replay]],
    monitor: Monitor | None = None,
    *,
    are_rules_chosen: bool = False,
) -> dict[str, Any]:
    """Judge the run, and each rule's replay. Those of a long log can be made one at a time.

    Args:
        monitor: The saved monitor that the norms come from, if they do.
        are_rules_chosen: Whether the user has named the rules, and so may want notes on them.
    """
    evidence = _evidence_in(log) if monitor is None else monitor.evidence()
    usual, finite = evidence.norms.usual, evidence.norms.is_finite
    worst = _worst_spike(log, log.norms, usual)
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
        if are_rules_chosen and (note := _note_on_warm_up(log, text, replay, worst)):
            notes.append(note)
        if are_rules_chosen and _longest_run(replay.skipped) >= MAX_SKIPPED_IN_A_ROW:
            notes.append(
                f"{text} skips {MAX_SKIPPED_IN_A_ROW} steps in a row, at which training raises."
            )
        acted = {"clipped_at": replay.clipped, "skipped_at": spikes}
        del replay  # Before the next arrays are made.
        for key, chosen in acted.items():
            rules[-1][key] = Steps(log, chosen, _ratios(log.norms, usual), NAMED)
    return {
        "verdict": verdict_on(evidence),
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


def _evidence_in(log: Log) -> Evidence:
    name_of = functools.partial(step_name, log)
    losses = LossHistory(log.losses.values, lambda i: name_of(log.losses.indices[i]))
    rates = np.empty(0)
    if len(log.rates.values):
        rates = np.interp(np.linspace(0, len(log.norms) - 1, _RATE_POINTS), *log.rates)
    return Evidence(len(log.norms), norms=Norms(log.norms, name_of), losses=losses, rates=rates)


def _note_on_warm_up(log: Log, rule: str, replay: Replay, worst: dict[str, Any] | None) -> str:
    """The result is empty for a rule that has a limit from its second norm on, or never has one."""
    if not replay._rule._unbound().has_history:
        return ""
    has_limit = np.isfinite(replay.limit)
    count = int(has_limit.argmax()) if has_limit.any() else len(has_limit)
    if count <= 1:
        return ""
    note = f"{rule} was warming up, and had no limit, for the first {count:,} norms"
    if count == len(has_limit):
        note = f"{rule} was still warming up when the log ended, and never had a limit"
    if worst and worst["ratio"] > SPIKE and worst["index"] < count:
        note += f". The worst spike, at {step_name(log, worst['index'])}, fell inside that warm-up"
    return f"{note}. To act sooner, give it fewer warmup_steps, or use spike_guard()."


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
