"""Loads the monitors and guards that are saved at a path, for `report` and for `replay`.

A monitor has the norm of every step, where a log often has only every nth. So `replay` prefers a
saved monitor to a log, unless `--column` names one of the log's columns.
"""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from clipcore._cli._from_orbax import open_file_or_orbax
from clipcore._errors import StateError
from clipcore._logs import Log, _checkpoints, _files, read_log, read_open_log
from clipcore._logs._checkpoints import NotJsonError, PlacedState, find_checkpoints, is_checkpoint
from clipcore._logs._files import InputFile, LogError, display_name, prefix_errors
from clipcore._report._monitor_report import SavedMonitor, load_monitors

_MONITOR_HINT = (
    "train with a Guard, ClipCallback() or clipcore.monitor(rule), and pass a checkpoint or the "
    "clipper's state_dict() saved as JSON"
)
_REPLAY_HINT = "for a log of gradient norms, use clipcore replay"


class MonitorFile(NamedTuple):
    """The monitors of one file.

    Attributes:
        source: The name of that file, for messages.
        files: Every file that could have been read. No output may overwrite them.
        notes: Sentences for the user on how the file was chosen.
    """

    source: str
    files: list[Path]
    monitors: list[SavedMonitor]
    notes: list[str]


def read_monitors(path: str) -> MonitorFile:
    """Read the monitors in a file, in a folder's last checkpoint that has any, or in `-`."""
    with prefix_errors(path):
        files = [] if path == "-" else _find_candidates(Path(path))
    for skipped, file in enumerate(files or [None]):
        with prefix_errors(file), open_file_or_orbax(file) as content:
            try:
                monitors = _load_monitors(content)
            except NotJsonError as error:
                raise LogError(f"{error}; {_REPLAY_HINT}") from None
        if monitors:
            note = f"Later checkpoints in the folder hold no monitor: {skipped:,}."
            return MonitorFile(display_name(file), files, monitors, [note] if skipped else [])
    source = path if len(files) > 1 else display_name(file)
    raise LogError(f"{source}: no monitor is saved here; {_MONITOR_HINT}; {_REPLAY_HINT}")


def _find_candidates(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if state := _files.find_trainer_state(path):
        return [state]
    if checkpoints := find_checkpoints(path):
        return checkpoints
    raise LogError(
        "the folder holds no trainer_state.json, Orbax checkpoint, or .ckpt, .pt, .pth, .keras or "
        ".h5 file; pass the file itself"
    )


def _load_monitors(content: InputFile) -> list[SavedMonitor]:
    monitors = []
    for place, state in _join_guards(_checkpoints.find_states(content, "monitor", "guard")):
        if "format" not in state and "history" not in state:
            continue  # This is a setting or a log's entry that only names the rule.
        try:
            monitors += load_monitors(place, state)
        except StateError as error:
            raise LogError(f"{place}: {error}" if place else str(error)) from None
    return monitors


def _join_guards(states: list[PlacedState]) -> list[PlacedState]:
    """Move each monitor that lies beside a guard into it, which is where `state_dict()` has it.

    The two lie side by side in Keras's files and in an optax state.
    """
    joined = list(states)
    for place, guard in states:
        if guard["rule"] == "guard" and guard.get("clipper") is None:
            parent, slash, _ = place.rpartition("/")
            for other, monitor in states:
                if other in (f"{parent}{slash}clippers/0", f"{parent}{slash}clip_state"):
                    joined[joined.index((other, monitor))] = parent, {**guard, "clipper": monitor}
                    joined.remove((place, guard))
    return joined


def read_norms(path: str, column: str | None) -> tuple[Log, SavedMonitor | None]:
    """Return the norms to replay, and the monitor that they come from, if they do.

    The columns `monitor`, `monitor_2` and so on stand for a file's monitors.
    """
    # `number` counts the monitors from 1, and is 0 if the user asks for a column of a log.
    name = "monitor" if column is None else column.strip()
    match = re.fullmatch(r"monitor[\W_]?([1-9]\d{0,5})?", name, re.IGNORECASE)
    number = int(match[1] or 1) if match else 0

    file = None if path == "-" else Path(path)
    with prefix_errors(path):
        if file and file.is_dir():
            file = _files.find_trainer_state(file)
    if file is None and path != "-":
        return _read_folder(path, column, number)

    with prefix_errors(file), _files.open_input(file) as content:
        if number and _may_hold_monitor(content):
            # The readers of logs accept more than one JSON document, and say what is wrong.
            with contextlib.suppress(NotJsonError):
                if monitors := _load_monitors(content):
                    saved = MonitorFile(display_name(file), [file] if file else [], monitors, [])
                    return _monitor_to_log(saved, number)
        if not is_checkpoint(content):
            return read_open_log(content, file, column), None
        if number:
            raise LogError(
                f"the checkpoint holds no monitor; pass the run's log, or {_MONITOR_HINT}"
            )
        raise LogError("a checkpoint has no columns, only a monitor's norms: leave out --column")


def _may_hold_monitor(content: InputFile) -> bool:
    """Search the text for a monitor's mark, which takes a fraction of the time of parsing it."""
    if is_checkpoint(content):
        return True
    try:
        return bool(re.search(r'"rule"\s*:\s*"monitor"', _files.read_text(content)))
    except LogError:
        return False


def _read_folder(path: str, column: str | None, number: int) -> tuple[Log, SavedMonitor | None]:
    """Read a monitor from the folder's checkpoints or, failing that, the folder's log."""
    logs, checkpoints = [], []
    with contextlib.suppress(LogError, OSError):
        logs = _files.find_logs(Path(path))
    with contextlib.suppress(LogError, OSError):
        checkpoints = find_checkpoints(Path(path))
    if number and checkpoints:
        try:
            saved = read_monitors(path)
            with prefix_errors(saved.source):
                return _monitor_to_log(saved._replace(files=[*saved.files, *logs]), number)
        except LogError:
            if not logs or column:
                raise
    log = read_log(path, column)
    return log._replace(files=[*log.files, *checkpoints]), None


def _monitor_to_log(saved: MonitorFile, number: int) -> tuple[Log, SavedMonitor]:
    count = len(saved.monitors)
    if number > count:
        raise LogError(f"there is no monitor no. {number}: the file holds {count}")
    monitor = saved.monitors[number - 1]
    norms, steps = monitor.recording.norms, monitor.recording.steps()
    if not len(norms):
        raise LogError("the monitor has recorded no step yet: pass a later checkpoint")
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
            f"The file holds {count} monitors, and this is the one at {monitor.place}. Choose with "
            f"--column monitor_1 to monitor_{count}."
        )
    notes += saved.notes
    column = "monitor" if number == 1 else f"monitor_{number}"
    return Log(saved.source, saved.files, "a monitor's state", column, notes, norms, steps), monitor
