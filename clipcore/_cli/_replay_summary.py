"""Sums up what each rule did to a log, as the data for `replay --json` and as text.

The verdict on the run itself comes from `clipcore._report`, as do the table and the line wrapping.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipcore._engine._step import MAX_SKIPPED_IN_A_ROW
from clipcore._errors import escape_unprintable
from clipcore._logs import Log
from clipcore._replay import Replay
from clipcore._report._evidence import (
    RECENT_NORMS,
    SPIKE_FACTOR,
    Evidence,
    LossSeries,
    NormSeries,
    shorten_step_names,
)
from clipcore._report._findings import make_verdict
from clipcore._report._monitor_report import format_table, wrap_line
from clipcore._rules._rule import resolve_rule

_MAX_NAMED_STEPS = 8  # The text names this many steps for a rule, and the JSON lists them all.
_LR_POINTS = 200
_CAVEATS = [
    "A replay cannot show how training would have changed: a clipped step alters every later norm.",
    "It needs norms from before clipping.",
]


def gather_evidence(log: Log) -> Evidence:
    """Collect what a verdict can use from a log: its norms, losses and learning rates."""
    loss_indices, losses = log.losses
    lr_indices, learning_rates = log.learning_rates
    if len(learning_rates):
        points = np.linspace(0, len(log.norms) - 1, _LR_POINTS)
        learning_rates = np.interp(points, lr_indices, learning_rates)
    return Evidence(
        len(log.norms),
        norms=NormSeries(log.norms, log.describe_step),
        losses=LossSeries(losses, lambda index: log.describe_step(loss_indices[index])),
        lrs=learning_rates,
    )


def summarize(
    log: Log,
    evidence: Evidence,
    replays: Sequence[tuple[str, Replay]],
    *,
    add_rule_notes: bool = False,
) -> dict[str, Any]:
    """Return the data that `replay --json` prints.

    Args:
        replays: The text of each rule, and its replay of the log.
        add_rule_notes: Adds notes on each rule's warm-up and on its long runs of skipped steps.
            They help a user who has named the rules, but would be noise for the default ones.
    """
    usual = evidence.norms.usual
    is_finite = np.isfinite(log.norms)
    worst_spike = _find_worst_spike(log, log.norms, usual)
    notes = [*log.notes, *_make_log_notes(log)]
    rules = []
    for text, replay in replays:
        is_skipped_spike = replay.skipped & is_finite
        rule = {
            "rule": text,
            "clipped_steps": int(replay.clipped.sum()),
            "clipped_share": float(replay.clipped.mean()),
            "skipped_spikes": int(is_skipped_spike.sum()),
            "longest_run": _longest_run(replay.clipped | is_skipped_spike),
            "worst_spike": _find_worst_spike(log, replay.clipped_norm, usual),
            "clipped_at": _select_steps(log, replay.clipped),
            "skipped_at": _select_steps(log, is_skipped_spike),
        }
        rules.append(rule)
        if add_rule_notes:
            notes += _make_rule_notes(log, text, replay, worst_spike)
    return {
        "verdict": make_verdict(evidence),
        "source": log.source,
        "format": log.format,
        "column": log.column,
        "count": len(log.norms),
        "first_step": None if log.steps is None else int(log.steps[0]),
        "last_step": None if log.steps is None else int(log.steps[-1]),
        "step_spacing": log.spacing,
        "evenly_spaced": None if log.spacing is None else log.is_evenly_spaced,
        "nonfinite": int((~is_finite).sum()),
        "worst_spike": worst_spike,
        "rules": rules,
        "notes": [*notes, *_CAVEATS],
    }


def _select_steps(log: Log, mask: NDArray[np.bool_]) -> dict[str, NDArray[Any] | None]:
    epochs, steps = log.in_epochs or (None, log.steps)
    return {
        "index": np.flatnonzero(mask),
        "step": None if steps is None else steps[mask],
        "epoch": None if epochs is None else epochs[mask],
    }


def _longest_run(mask: NDArray[np.bool_]) -> int:
    """Return the largest number of True values in a row."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return int((edges[1::2] - edges[::2]).max(initial=0))


def _spike_ratios(norms: NDArray[np.float64], usual: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each norm over its usual level, as a finite number, or -1 where there is no level."""
    with np.errstate(over="ignore"):
        return np.nan_to_num(norms / usual, nan=-1)


def _find_worst_spike(
    log: Log, clipped_norms: NDArray[np.float64], usual: NDArray[np.float64]
) -> dict[str, Any] | None:
    """Describe the largest spike that is left in `clipped_norms`, unless the norms are too few."""
    if np.isnan(usual).all():
        return None
    ratios = _spike_ratios(clipped_norms, usual)
    index = int(ratios.argmax())
    return {
        "ratio": float(ratios[index]),
        "index": index,
        "step": None if log.steps is None else int(log.steps[index]),
        "norm": float(log.norms[index]),
        "clipped_norm": float(clipped_norms[index]),
    }


def _make_log_notes(log: Log) -> Iterator[str]:
    """Yield notes on what makes this log a poor stand-in for the norms of training."""
    spacing = log.steps_per_norm()
    if spacing is None:
        yield (
            "The step spacing is unknown, so each norm counts as one step. If the log holds only "
            "every nth step, or one norm an epoch, spikes in between are missed."
        )
    elif spacing > 1:
        yield (
            f"The log holds only one step in {spacing:,}. Spikes in between are missed, and "
            f"windows, averages, warm-ups and runs span {spacing:,} times as many steps as "
            "they would in training."
        )
    finite = log.norms[np.isfinite(log.norms)]
    if zeros := int((finite == 0).sum()):
        yield f"Norms of 0 enter no history, and the log has {zeros:,}."
    peak = finite.max(initial=0)
    at_peak = int((finite >= peak * (1 - 1e-5)).sum())
    if peak and at_peak >= max(5, len(finite) / 20):
        yield f"{at_peak:,} norms equal the largest, {peak:.4g}: they may be from after clipping."


def _make_rule_notes(
    log: Log, rule: str, replay: Replay, worst_spike: dict[str, Any] | None
) -> Iterator[str]:
    """Yield notes on a warm-up of more than one norm, and on skips that would stop training."""
    has_limit = np.isfinite(replay.limit)
    warmup = int(has_limit.argmax()) if has_limit.any() else len(has_limit)
    if warmup > 1 and resolve_rule(replay._rule).has_history:
        note = f"{rule} was warming up, and had no limit, for the first {warmup:,} norms"
        if warmup == len(has_limit):
            note = f"{rule} was still warming up when the log ended, and never had a limit"
        if worst_spike and worst_spike["ratio"] > SPIKE_FACTOR and worst_spike["index"] < warmup:
            step = log.describe_step(worst_spike["index"])
            note += f". The worst spike, at {step}, fell inside that warm-up"
        yield f"{note}. To act sooner, give it fewer warmup_steps, or use spike_guard()."
    if _longest_run(replay.skipped) >= MAX_SKIPPED_IN_A_ROW:
        yield f"{rule} skips {MAX_SKIPPED_IN_A_ROW} steps in a row, at which training raises."


def format_summary(log: Log, evidence: Evidence, summary: dict[str, Any]) -> str:
    """Return the result of `summarize` as text for a terminal."""
    facts = {
        "Log": f"{log.source} ({log.format})",
        "Column": log.column,
        "Norms": f"{summary['count']:,}, of which {summary['nonfinite']:,} non-finite",
        "Steps": _format_step_range(log),
        "Worst spike": _format_spike(log, summary["worst_spike"]),
    }
    ratios = _spike_ratios(log.norms, evidence.norms.usual)
    rows = [("Rule", "Clipped", "Longest run", "Worst spike let through")]
    step_lists = []
    for rule in summary["rules"]:
        name = escape_unprintable(rule["rule"])
        counts = format_counts(rule, summary["count"])
        spike = _format_spike(log, rule["worst_spike"])
        rows.append((name, counts, f"{rule['longest_run']:,}", spike))
        for verb in ("clipped", "skipped"):
            if len(indices := rule[f"{verb}_at"]["index"]):
                step_lists.append(
                    wrap_line(f"{name} {verb} {_format_largest(log, indices, ratios)}")
                )
    notes = [
        f"A spike's size is its ratio to the median of the {RECENT_NORMS} logged norms before it."
    ]

    lines = [wrap_line(escape_unprintable(finding)) for finding in summary["verdict"]]
    lines += ["", *(f"{name:<13}{escape_unprintable(value)}" for name, value in facts.items())]
    lines += [*format_table("<>><", rows), ""]
    if step_lists:
        lines += [*step_lists, ""]
    lines += [wrap_line(f"- {escape_unprintable(note)}") for note in notes + summary["notes"]]
    return "\n".join(lines)


def format_counts(rule: dict[str, Any], total: int) -> str:
    """Say how many steps a rule clipped and skipped, as in "2 (20.00%), skipped 1 (10.00%)"."""
    clipped, skipped = rule["clipped_steps"], rule["skipped_spikes"]
    parts = [f"{clipped:,} ({clipped / total:.2%})"] if clipped or not skipped else []
    if skipped:
        parts.append(f"skipped {skipped:,} ({skipped / total:.2%})")
    return ", ".join(parts)


def _format_largest(log: Log, indices: NDArray[np.intp], ratios: NDArray[np.float64]) -> str:
    """Name the steps with the largest ratios among `indices`, and count the rest."""
    more = len(indices) - _MAX_NAMED_STEPS
    if more > 0:
        indices = np.sort(indices[np.argpartition(ratios[indices], more)[more:]])
    names = ", ".join(shorten_step_names([log.describe_step(index) for index in indices.tolist()]))
    return f"{names} and {more:,} smaller" if more > 0 else names


def _format_step_range(log: Log) -> str:
    parts = []
    if log.in_epochs is not None:
        parts.append(f"{log.describe_step(0)} to {log.describe_step(-1)}")
    if log.steps is not None:
        parts.append(f"{log.steps[0]:,} to {log.steps[-1]:,}")
    if log.spacing:
        every = "every step" if log.spacing == 1 else f"every {log.spacing:,} steps"
        parts.append(every if log.is_evenly_spaced else f"mostly {every}")
    return ", ".join(parts) or "unknown"


def _format_spike(log: Log, spike: dict[str, Any] | None) -> str:
    if spike is None:
        return "too few norms"
    size = f"norm {spike['norm']:.4g}"
    if spike["clipped_norm"] != spike["norm"]:
        size += f" -> {spike['clipped_norm']:.4g}"
    return f"{spike['ratio']:.4g}x at {log.describe_step(spike['index'])} ({size})"
