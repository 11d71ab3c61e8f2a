"""From a path to the recordings of the monitors that are saved there."""

from pathlib import Path
from typing import NamedTuple

from clipcore._cli._from_orbax import opened_as_saved
from clipcore._cli._guards_apart import joined
from clipcore._errors import StateError
from clipcore._logs import LogError
from clipcore._logs._checkpoints import checkpoints_in
from clipcore._logs._nested import NotJson, find_dicts
from clipcore._logs._source import Source, name_of, naming, trainer_state_in
from clipcore._report._monitor import Monitor, monitors_in_state

MARK = ("rule", "monitor")
HOW_TO_GET_ONE = (
    "train with a Guard, ClipCallback() or clipcore.monitor(rule), and pass a checkpoint or the "
    "clipper's state_dict() saved as JSON"
)
_FOR_A_LOG = "for a log of gradient norms, use clipcore replay"


class Saved(NamedTuple):
    """The monitors of one file."""

    source: str
    files: list[Path]
    """All that could have been read, and that no output may replace."""
    monitors: list[Monitor]
    notes: list[str]


def read_monitors(path: str) -> Saved:
    """Of a file, a run's folder or, for `-`, standard input. There is at least one."""
    with naming(path):
        files = [] if path == "-" else _candidates(Path(path))
    for newer, file in enumerate(files or [None]):
        with naming(name_of(file)), opened_as_saved(file) as source:
            try:
                monitors = monitors_in(source)
            except NotJson as error:
                raise LogError(f"{error}; {_FOR_A_LOG}") from None
        if monitors:
            notes = [f"Later checkpoints in the folder hold no monitor: {newer:,}."] * (newer > 0)
            return Saved(name_of(file), files, monitors, notes)
    source_name = path if len(files) > 1 else name_of(file)
    raise LogError(f"{source_name}: no monitor is saved here; {HOW_TO_GET_ONE}; {_FOR_A_LOG}")


def monitors_in(source: Source) -> list[Monitor]:
    monitors = []
    for place, data in joined(find_dicts(source, *MARK, "guard")):
        if "format" not in data and "history" not in data:
            continue  # A setting or a log's entry that only names the rule.
        try:
            monitors += monitors_in_state(place, data)
        except StateError as error:
            raise LogError(f"{place}: {error}" if place else str(error)) from None
    return monitors


def _candidates(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if state := trainer_state_in(path):
        return [state]
    if checkpoints := checkpoints_in(path):
        return checkpoints
    raise LogError(
        "the folder holds no trainer_state.json, Orbax checkpoint, or .ckpt, .pt, .pth, .keras or "
        ".h5 file; pass the file itself"
    )
