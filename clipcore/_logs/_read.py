"""From a file to its norms: tell its form, find the column, put the steps in order."""

import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._logs import _source, _table
from clipcore._logs._column import Column, find_column, is_cut_short, norms_of
from clipcore._logs._console import read_console
from clipcore._logs._events import is_event_file, read_events
from clipcore._logs._json import read_json
from clipcore._logs._names import is_wanted
from clipcore._logs._order import run_order
from clipcore._logs._records import LogError, Records, cut_short, quoted


class Log(NamedTuple):
    source: str
    files: list[Path]
    form: str
    column: str
    norms: NDArray[np.float64]
    steps: NDArray[np.int64] | None
    spacing: int | None
    """The most common distance between steps."""
    even: bool
    notes: list[str]
    """What was left out or assumed."""


def read_log(path: str, column: str | None = None) -> Log:
    """Read a file, a run's folder or, for `-`, standard input. Any failure is a `LogError`."""
    source = "standard input" if path == "-" else path
    try:
        files = [] if path == "-" else _source.locate(Path(path))
        if len(files) == 1:
            source = str(files[0])
        return _read(source, files, column)
    except LogError as error:
        raise LogError(f"{source}: {error}") from None
    except OSError as error:
        raise LogError(f"cannot read {source}: {error.strerror or error}") from None


def _contents(files: list[Path]) -> list[bytes]:
    if not files:
        return [_source.read_bytes(sys.stdin.buffer)]
    _source.check_size(sum(file.stat().st_size for file in files))
    contents = []
    for file in files:
        with file.open("rb") as stream:
            contents.append(_source.read_bytes(stream))
    return contents


def _read(source: str, files: list[Path], wish: str | None) -> Log:
    contents, label = _contents(files), files[0].stem if files else ""
    notes: list[str] = []
    if len(contents) > 1 or is_event_file(contents[0]):
        records = read_events(contents)
        column = find_column(records, wish, "")
    else:
        records, column, notes = _from_text(_source.decode(contents.pop()), wish, label)
    notes = [*column.notes, *(records.notes or notes)]

    norms = list(norms_of(column, records))
    kept, steps, gaps = run_order(column.entries, norms, records.unit)
    if left_out := len(norms) - len(kept):
        notes.append(f"Steps repeat, as after a resume: {left_out:,} earlier norms are left out.")
    elif list(kept) != sorted(kept):
        notes.append("The steps were out of order, and are sorted.")
    stepless = [entry.position for entry in column.entries if entry.step is None]
    if 0 < len(stepless) < len(norms):
        first = f"{records.unit} {stepless[0]:,}"
        notes.append(f"Steps are ignored: {len(stepless):,} norms have none, first at {first}.")
    counts = Counter(gaps)
    return Log(
        source=source,
        files=files,
        form=records.form,
        column=column.name,
        norms=np.array(norms)[kept],
        steps=None if steps is None else np.array(steps, np.int64),
        spacing=counts.most_common(1)[0][0] if counts else None,
        even=len(counts) <= 1,
        notes=notes,
    )


def _from_text(text: str, wish: str | None, label: str) -> tuple[Records, Column, list[str]]:
    if not text or text.isspace():
        raise LogError("the log is empty")
    lines = text.split("\n")
    records, column = _first_reading(text, lines, wish, label)
    last, notes = column.entries[-1], []
    if records.unit == "line" and lines[-1].strip():
        cut = last.position == len(lines) and is_cut_short(column.entries, lines[-1])
        if cut:
            column.entries.pop()
            notes.append(cut_short(lines[-1]))
        elif cut is None:
            notes.append(
                f"The last line has no line end, so {quoted(last.value)} may be cut short."
            )
        elif last.position == len(lines) - 1:
            notes.append(f"The last line has no line end and no whole norm: {quoted(lines[-1])}.")
    return records, column, notes


def _first_reading(
    text: str, lines: list[str], wish: str | None, label: str
) -> tuple[Records, Column]:
    records = read_json(text, lines)
    header = None if records else _table.find_header(lines, wish)
    if header and not any(is_wanted(name, wish) for name in header.names):
        # Console output can start with a table of something else, such as the model's layers.
        try:
            console = read_console(lines)
            return console, find_column(console, wish, label)
        except LogError:
            pass
    if header:
        records = _table.read_table(lines, header)
    records = records or _table.read_numbers(lines) or read_console(lines)
    return records, find_column(records, wish, label)
