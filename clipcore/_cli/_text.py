"""The summary as text for a terminal."""

from typing import Any

from clipcore._cli._steps import Steps, step_name
from clipcore._errors import printable
from clipcore._logs import Log
from clipcore._report._norms import RECENT, for_a_list
from clipcore._report._text import wrapped


def render(log: Log, summary: dict[str, Any]) -> str:
    facts = {
        "Log": f"{summary['source']} ({summary['format']})",
        "Column": summary["column"],
        "Norms": f"{summary['count']:,}, of which {summary['nonfinite']:,} non-finite",
        "Steps": _steps(log, summary),
        "Worst spike": _spike(log, summary["worst_spike"]),
    }
    rows = [("Rule", "Clipped", "Longest run", "Worst spike let through")]
    for rule in summary["rules"]:
        run = f"{rule['longest_run']:,}"
        rows.append(
            (
                printable(rule["rule"]),
                acted(rule, summary["count"]),
                run,
                _spike(log, rule["worst_spike"]),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    notes = [f"A spike's size is its ratio to the median of the {RECENT} logged norms before it."]
    return "\n".join(
        [
            *(wrapped(printable(finding)) for finding in summary["verdict"]),
            "",
            *(f"{name:<13}{printable(value)}" for name, value in facts.items()),
            "",
            *(f"{a:<{widths[0]}}  {b:>{widths[1]}}  {c:>{widths[2]}}  {d}" for a, b, c, d in rows),
            "",
            *_lists_of_steps(summary["rules"]),
            *(wrapped(f"- {printable(note)}") for note in notes + summary["notes"]),
        ]
    )


def acted(rule: dict[str, Any], count: int) -> str:
    """On how many steps a rule acted."""
    clipped, skipped = (
        f"{rule[key]:,} ({rule[key] / count:.2%})" for key in ("clipped_steps", "skipped_spikes")
    )
    if not rule["skipped_spikes"]:
        return clipped
    return f"{clipped}, skipped {skipped}" if rule["clipped_steps"] else f"skipped {skipped}"


def _lists_of_steps(rules: list[dict[str, Any]]) -> list[str]:
    lines = [
        f"{printable(rule['rule'])} {verb} {_listing(steps)}"
        for rule in rules
        for verb in ("clipped", "skipped")
        if (steps := rule[f"{verb}_at"]).count
    ]
    return [*map(wrapped, lines), ""] if lines else []


def _listing(steps: Steps) -> str:
    names = ", ".join(for_a_list(steps.largest))
    more = steps.count - len(steps.largest)
    return f"{names} and {more:,} smaller" if more else names


def _steps(log: Log, summary: dict[str, Any]) -> str:
    parts = []
    if log.in_epochs is not None:
        parts.append(f"{step_name(log, 0)} to {step_name(log, -1)}")
    if summary["first_step"] is not None:
        parts.append(f"{summary['first_step']:,} to {summary['last_step']:,}")
    if spacing := summary["step_spacing"]:
        every = "every step" if spacing == 1 else f"every {spacing:,} steps"
        parts.append(every if summary["evenly_spaced"] else f"mostly {every}")
    return ", ".join(parts) or "unknown"


def _spike(log: Log, spike: dict[str, Any] | None) -> str:
    if spike is None:
        return "too few norms"
    size = f"norm {spike['norm']:.4g}"
    if spike["clipped_norm"] != spike["norm"]:
        size += f" -> {spike['clipped_norm']:.4g}"
    return f"{spike['ratio']:.4g}x at {step_name(log, spike['index'])} ({size})"
