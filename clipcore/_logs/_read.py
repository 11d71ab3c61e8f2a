"""From a file to its norms: tell its form, find the column, put the steps in order."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._logs import _source, _table
from clipcore._logs._column import Column, find_column
from clipcore._logs._console import read_console
from clipcore._logs._cut import is_cut_short
from clipcore._logs._events import is_event_file, read_events
from clipcore._logs._json import read_json
from clipcore._logs._names import is_wanted
from clipcore._logs._order import Order, run_order, spacing_of
from clipcore._logs._records import LogError, Records, cut_short, quoted
from clipcore._logs._samples import Sampled
from clipcore._logs._series import RECENT, Series
from clipcore._logs._sift import drop_stray_steps, epoch_summaries
from clipcore._logs._text import Text


class Log(NamedTuple):
    """A run's norms, and how they were read."""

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
    in_epochs: tuple[NDArray[np.float64], NDArray[np.int64]] | None = None
    """The epoch and step of each norm, in place of `steps` where those start over each epoch."""
    rates: Sampled = Sampled()
    losses: Sampled = Sampled()

    def steps_per_norm(self) -> int | None:
        """A dashboard exports a random sample, whose most common distance is its shortest."""
        if self.steps is None or self.spacing is None or self.even:
            return self.spacing
        mean = round(float(self.steps[-1] - self.steps[0]) / (len(self.steps) - 1))
        return max(mean, self.spacing)


def read_log(path: str, column: str | None = None) -> Log:
    """Read a file, a run's folder or, for `-`, standard input. Any failure is a `LogError`."""
    with _source.naming(path):
        files = [] if path == "-" else _source.locate(Path(path))
        if len(files) > 1:
            _source.check_size(sum(file.stat().st_size for file in files))
            records = read_events(_in_turn(files))
            return _in_order(path, files, records, find_column(records, column, ""), [])
    file = files[0] if files else None
    with _source.naming(_source.name_of(file)), _source.opened(file) as source:
        return log_in(source, file, column)


def log_in(source: _source.Source, file: Path | None, column: str | None) -> Log:
    """Read what is open already, since a pipe cannot be opened twice."""
    _source.check_size(source.size)
    name = _source.name_of(file)
    files = [file] if file else []
    if is_event_file(source):
        records = read_events([source])
        return _in_order(name, files, records, find_column(records, column, ""), [])
    return _in_order(name, files, *_from_text(Text(source), column, file.stem if file else ""))


def _in_order(
    source: str, files: list[Path], records: Records, column: Column, notes: list[str]
) -> Log:
    notes = [*column.notes, *(records.notes or notes)]
    series = column.entries.finish(column.name, records)
    drop_stray_steps(series)
    if (summaries := epoch_summaries(series)).any():
        first = f"{records.unit} {series.positions[summaries.argmax()]:,}"
        notes.append(f"Summaries of epochs are left out: {summaries.sum():,}, first at {first}.")
        series = series.keep(~summaries)

    order = run_order(series, column.entries.no_step, records.unit)
    spacing, even = spacing_of(series, order)
    steps = series.steps[order.kept].astype(np.int64) if order.has_steps else None
    in_epochs = None
    if steps is not None and order.by_epoch:
        in_epochs = series.epochs[order.kept], steps
        steps = None
    return Log(
        source=source,
        files=files,
        form=records.form,
        column=column.name,
        norms=series.norms[order.kept],
        steps=steps,
        spacing=spacing,
        even=even,
        notes=[*notes, *_notes_on_order(series, order, records.unit)],
        in_epochs=in_epochs,
        rates=column.beside["rate"].by_norm(series.positions, order.kept),
        losses=column.beside["loss"].by_norm(series.positions, order.kept),
    )


def _notes_on_order(series: Series, order: Order, unit: str) -> Iterator[str]:
    if order.note:
        yield order.note
    if left_out := len(series.norms) - len(order.kept):
        yield f"Steps repeat, as after a resume: {left_out:,} earlier norms are left out."
    elif (order.kept[1:] < order.kept[:-1]).any():
        yield "The steps were out of order, and are sorted."
    stepless = np.isnan(series.steps)
    if stepless.any() and not stepless.all():
        first = f"{unit} {series.positions[stepless.argmax()]:,}"
        yield f"Steps are ignored: {stepless.sum():,} norms have none, first at {first}."


def _in_turn(files: list[Path]) -> Iterator[_source.Source]:
    for file in files:
        with _source.opened(file) as source:
            yield source


def _from_text(text: Text, wish: str | None, label: str) -> tuple[Records, Column, list[str]]:
    if not any(piece.strip() for piece in text.pieces()):
        raise LogError("the log is empty; pass one that has gradient norms")
    from_json = read_json(text, wish)
    if isinstance(from_json, Text):
        records, column, notes = _from_text(from_json, wish, label)
        return records._replace(form=f"a notebook's output, as {records.form}"), column, notes
    records, column = _first_reading(text, from_json, wish, label)
    recent = column.entries.recent
    notes = []
    if records.unit == "line" and text.ending.last_line.strip():
        last = recent[-1]
        (count, line, _) = text.ending
        cut = last.position == count and is_cut_short(recent[-RECENT:], line)
        if cut:
            recent.pop()
            notes.append(cut_short(line))
        elif cut is None:
            notes.append(
                f"The last line has no line end, so {quoted(last.value)} may be cut short."
            )
        elif last.position == count - 1:
            notes.append(f"The last line has no line end and no whole norm: {quoted(line)}.")
    return records, column, notes


def _first_reading(
    text: Text, records: Records | None, wish: str | None, label: str
) -> tuple[Records, Column]:
    records = records or _table.read_mlflow_metric(text)
    header = None if records else _table.find_header(text, wish)
    if header and not any(is_wanted(name, wish) for name in header.names):
        # Console output can start with a table of something else, such as the model's layers.
        try:
            console = read_console(text, wish)
            return console, find_column(console, wish, label)
        except LogError:
            if header.separator == "|" and len(list(filter(None, header.names))) == 1:
                raise  # That was the heading of a section in a box.
    if header:
        records = _table.read_table(text, header)
    records = records or _table.read_numbers(text) or read_console(text, wish)
    return records, find_column(records, wish, label)
