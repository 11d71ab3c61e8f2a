"""The norms to replay: a monitor's, which are of every step, or else those that were logged."""

import contextlib
import re
from pathlib import Path
from typing import TypeAlias

from clipcore._cli._monitors import HOW_TO_GET_ONE, MARK, Saved, monitors_in, read_monitors
from clipcore._logs import Log, LogError, read_log
from clipcore._logs._checkpoints import checkpoints_in, is_checkpoint
from clipcore._logs._nested import NotJson, mentions
from clipcore._logs._read import log_in
from clipcore._logs._source import Source, locate, name_of, naming, opened, trainer_state_in
from clipcore._report._monitor import Monitor

_Found: TypeAlias = tuple[Log, Monitor | None]
"""The norms, and the monitor that they come from, if they do."""

_COLUMN = re.compile(r"monitor(?:\W|_)?([1-9]\d{0,5})?", re.I)


def log_to_replay(path: str, column: str | None) -> _Found:
    """The columns `monitor`, `monitor_2` and so on stand for a file's monitors."""
    file = None if path == "-" else Path(path)
    with naming(path):
        is_folder = file is not None and file.is_dir()
        if file and is_folder:
            file = trainer_state_in(file)
    if is_folder and file is None:
        return _from_folder(path, column)
    with naming(name_of(file)), opened(file) as source:
        return _from_monitor(source, file, column) or (log_in(source, file, column), None)


def _number_of(column: str | None) -> int | None:
    """Of the monitor that is asked for, from 1."""
    asked = _COLUMN.fullmatch("monitor" if column is None else column.strip())
    return int(asked[1] or 1) if asked else None


def _from_monitor(source: Source, file: Path | None, column: str | None) -> _Found | None:
    number = _number_of(column)
    monitors = []
    if number and mentions(source, *MARK):
        with contextlib.suppress(NotJson):  # The readers of logs take more, and say what is wrong.
            monitors = monitors_in(source)
    if number and monitors:
        return _as_log(Saved(name_of(file), [file] if file else [], monitors, []), number)
    if not is_checkpoint(source):
        return None
    if number is None:
        raise LogError("a checkpoint has no columns, only a monitor's norms: leave out --column")
    raise LogError(f"the checkpoint holds no monitor; pass the run's log, or {HOW_TO_GET_ONE}")


def _from_folder(path: str, column: str | None) -> _Found:
    number = _number_of(column)
    logs = []
    checkpoints = []
    with contextlib.suppress(LogError, OSError):
        logs = locate(Path(path))
    with contextlib.suppress(LogError, OSError):
        checkpoints = checkpoints_in(Path(path))
    if number and checkpoints:
        try:
            saved = read_monitors(path)
            with naming(saved.source):
                return _as_log(saved._replace(files=[*saved.files, *logs]), number)
        except LogError:
            if not logs or column:
                raise
    log = read_log(path, column)
    return log._replace(files=[*log.files, *checkpoints]), None


def _as_log(saved: Saved, number: int) -> _Found:
    count = len(saved.monitors)
    if number > count:
        raise LogError(f"there is no monitor no. {number}: the file holds {count}")
    place, recording, *_ = saved.monitors[number - 1]
    if not len(recording.norms):
        raise LogError("the monitor has recorded no step yet: pass a later checkpoint")
    steps = recording.steps()
    notes = [
        "These are a monitor's norms of every step. To read a trainer's log instead, name its "
        "column with --column."
    ]
    if steps[0] > 1:
        notes.append(
            f"The monitor's window does not reach back to step 1: it holds the last {len(steps):,} "
            f"steps, so the rules start without a history at step {steps[0]:,}."
        )
    if count > 1:
        notes.append(
            f"The file holds {count} monitors, and this is the one at {place}. Choose with "
            f"--column monitor_1 to monitor_{count}."
        )
    log = Log(
        source=saved.source,
        files=saved.files,
        form="a monitor's state",
        column="monitor" if number == 1 else f"monitor_{number}",
        norms=recording.norms,
        steps=steps,
        spacing=1,
        even=True,
        notes=[*notes, *saved.notes],
    )
    return log, saved.monitors[number - 1]
