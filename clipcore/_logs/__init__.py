"""Reads gradient norms from training logs, and saved state from checkpoints.

Nothing in this package knows about clipping. `read_log` holds a whole log in memory, and takes it
through four stages:

1. `_files` finds the file and decodes it.
2. `_json`, `_tables`, `_console` or `_tensorboard` turns it into rows of named fields.
3. `_column` picks the field with the gradient norm, by way of `_names` and `_numbers`.
4. `_order` sorts the norms by step, and drops those that a resumed run has replaced.

A log that could be read in two ways raises `LogError`. Whatever is left out or assumed gets a note.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipcore._logs import _column, _console, _files, _json, _order, _tables, _tensorboard
from clipcore._logs._column import Column, Records, Samples
from clipcore._logs._files import InputFile, LogError
from clipcore._logs._names import is_norm

__all__ = ["Log", "LogError", "read_log", "read_open_log"]


class Log(NamedTuple):
    """A run's gradient norms in the order of its steps, and how they were read.

    Attributes:
        source: The name of the file or folder, for messages.
        files: The files that belong to the log. No output may overwrite them.
        format: The kind of log, such as "CSV".
        column: The name of the field that holds the norms.
        notes: Sentences for the user on what was left out or assumed.
        steps: The step of each norm, or None if the log has no counter for the whole run.
        spacing: The most common distance between two steps, or None if it is unknown.
        is_evenly_spaced: True if there is no other distance.
        in_epochs: The epoch and the step of each norm, if the steps start over in each epoch.
        learning_rates: A sample of the logged learning rates.
        losses: A sample of the logged training losses.
    """

    source: str
    files: list[Path]
    format: str
    column: str
    notes: list[str]
    norms: NDArray[np.float64]
    steps: NDArray[np.int64] | None
    spacing: int | None = 1
    is_evenly_spaced: bool = True
    in_epochs: tuple[NDArray[np.float64], NDArray[np.int64]] | None = None
    learning_rates: Samples = _column.NO_SAMPLES
    losses: Samples = _column.NO_SAMPLES

    def steps_per_norm(self) -> int | None:
        """Return how many steps of training one logged norm stands for.

        A dashboard exports a random sample of the steps, whose most common distance is also its
        shortest. So the mean distance counts where the spacing is uneven.
        """
        if self.steps is None or self.spacing is None or self.is_evenly_spaced:
            return self.spacing
        mean = round(float(self.steps[-1] - self.steps[0]) / (len(self.steps) - 1))
        return max(mean, self.spacing)

    def describe_step(self, index: int) -> str:
        """Name the step of the norm at `index` in the way that the log counts steps."""
        if self.steps is not None:
            return f"step {self.steps[index]:,}"
        if self.in_epochs is not None:
            epochs, steps = self.in_epochs
            return f"epoch {epochs[index]:g} step {steps[index]:,}"
        return f"norm no. {index + 1:,}"


def read_log(path: str, column: str | None = None) -> Log:
    """Read a file, a run's folder or, for `-`, standard input. Any failure is a `LogError`.

    `column` names the field with the norms. By default, the fields' names decide.
    """
    with _files.prefix_errors(path):
        files = [] if path == "-" else _files.find_logs(Path(path))
        if len(files) > 1:
            _files.check_size(sum(file.stat().st_size for file in files))
            records = _tensorboard.read_events(file.read_bytes() for file in files)
            return _make_log(path, files, records, _column.find_column(records, column))
    file = files[0] if files else None
    with _files.prefix_errors(file), _files.open_input(file) as content:
        return read_open_log(content, file, column)


def read_open_log(content: InputFile, file: Path | None, column: str | None) -> Log:
    """Read a log that the caller has opened already, since a pipe cannot be opened twice."""
    _files.check_size(content.size)
    if _tensorboard.is_event_file(content):
        records = _tensorboard.read_events([content.read(0, content.size)])
        chosen = _column.find_column(records, column)
    else:
        records, chosen = _parse_text(_files.read_text(content), column, file.stem if file else "")
    return _make_log(_files.display_name(file), [file] if file else [], records, chosen)


def _parse_text(text: str, column: str | None, file_name: str) -> tuple[Records, Column]:
    """Detect the format of a text log, and return its records and its column of norms."""
    if not text.strip():
        raise LogError("the log is empty; pass one that has gradient norms")
    parsed = _json.read_json(text, column)
    if isinstance(parsed, str):
        records, chosen = _parse_text(parsed, column, file_name)
        return records._replace(format=f"a notebook's output, as {records.format}"), chosen
    if parsed:
        return parsed, _column.find_column(parsed, column, file_name)

    lines = _files.split_lines(text)
    metric = _tables.read_mlflow_metric(lines)
    header = None if metric else _tables.find_header(lines, column)
    if header and not any(is_norm(name, column) for name in header.names):
        # Console output can start with a table of something else, such as the model's layers.
        try:
            records = _console.read_console(lines, column)
            return records, _column.find_column(records, column, file_name)
        except LogError:
            if header.separator == "|" and sum(map(bool, header.names)) == 1:
                raise  # The header was only the heading of a section in a box.
    if header:
        records = _tables.read_table(lines, header)
    else:
        records = metric or _tables.read_numbers(lines) or _console.read_console(lines, column)
    return records, _column.find_column(records, column, file_name)


def _make_log(source: str, files: list[Path], records: Records, column: Column) -> Log:
    notes = list(column.notes)
    series = _order.drop_epoch_summaries(_column.parse_entries(column, records), notes)
    order = _order.find_order(series, notes)
    notes += _order.describe_order(series, order)
    steps = series.steps[order.indices].astype(np.int64) if order.has_steps else None
    in_epochs = None
    if steps is not None and order.is_within_epochs:
        in_epochs = np.nan_to_num(series.epochs[order.indices]), steps
        steps = None
    return Log(
        source=source,
        files=files,
        format=records.format,
        column=column.name,
        notes=notes,
        norms=series.norms[order.indices],
        steps=steps,
        spacing=order.spacing,
        is_evenly_spaced=order.is_evenly_spaced,
        in_epochs=in_epochs,
        learning_rates=_order.align_samples(column.learning_rates, series, order),
        losses=_order.align_samples(column.losses, series, order),
    )
