"""Finds, opens and decodes the command's input, and defines the error that all readers raise."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, NamedTuple

MAX_BYTES = 1_000_000_000
"""The size of the largest log. A checkpoint file can be larger, as its tensors are not read."""
MAX_LINES = 20_000_000
"""The most lines of a log that is read line by line. Each norm takes about 400 bytes of memory."""

# These are the first bytes of gzip, bzip2, xz and zstd files, and of zip, xls and Parquet files.
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_CONTAINERS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\a\x1b\n]*+(?:\a|\x1b\\)|\(B)")
# One run of Keras or fairseq writes several folders. The first has the norms of its steps.
_RUN_FOLDERS = (("train", "validation"), ("train_inner", "train", "valid", "test"))


class LogError(ValueError):
    """A log cannot be read without guessing. The message says why."""


class InputFile(NamedTuple):
    """An open file, or the copy of a pipe, with the size that it had when it was opened."""

    stream: IO[bytes]
    size: int

    def read(self, offset: int, count: int) -> bytes:
        self.stream.seek(offset)
        return self.stream.read(count)


def quote(value: object, max_length: int = 60) -> str:
    """Shorten and quote text from a log, for a message."""
    text = str(value)
    return repr(text if len(text) <= max_length else text[:max_length] + "...")


def quote_all(names: Sequence[object], max_count: int = 20) -> str:
    more = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(quote(name, 200) for name in names[:max_count]) + more


def display_name(path: Path | str | None) -> str:
    return "standard input" if path is None else str(path)


@contextmanager
def prefix_errors(path: Path | str | None) -> Iterator[None]:
    """Turn any failure to read `path` into a `LogError` that names it."""
    name = display_name(path)
    try:
        yield
    except LogError as error:
        raise LogError(f"{name}: {error}") from None
    except MemoryError:
        raise LogError(f"{name} does not fit in memory; pass only the lines with a norm") from None
    except OSError as error:
        raise LogError(f"cannot read {name}: {error.strerror or error}") from None


@contextmanager
def open_input(path: Path | None) -> Iterator[InputFile]:
    """Open a file, or standard input if `path` is None."""
    with nullcontext(sys.stdin.buffer) if path is None else path.open("rb") as stream:
        if path is not None and path.is_file():
            yield InputFile(stream, os.fstat(stream.fileno()).st_size)
        else:  # A pipe can be read only once, and its size is not known beforehand.
            data = stream.read(MAX_BYTES + 1)
            check_size(len(data))
            yield InputFile(io.BytesIO(data), len(data))


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise LogError(
            f"the log is over the limit of {MAX_BYTES / 1e9:g} GB; pass only the lines with a norm"
        )


def read_text(file: InputFile) -> str:
    check_size(file.size)
    return decode(file.read(0, file.size))


def decode(data: bytes) -> str:
    """Return the text of a log, with Unix line ends and without terminal codes."""
    if data.startswith(_COMPRESSED):
        raise LogError("the log is compressed; unpack it, or pipe it in: zcat LOG | clipcore ...")
    if data.startswith(_CONTAINERS):
        raise LogError("this is an archive, spreadsheet or Parquet file; export the log as CSV")
    # A crash can leave a run of NULs, which must not be taken for UTF-16 or UTF-32.
    encoding = json.detect_encoding(re.sub(rb"\0{4,}", b"", data[:4096]))
    start = data[:4096].decode(encoding, errors="replace").replace("\0", "")
    visible = re.sub(r"[\s\a\x08\x1b\ufeff]", "", start)
    if sum(not char.isprintable() for char in visible) > len(start) / 50:
        raise LogError("this is a binary file, not a text log or a TensorBoard event file")
    # Names and numbers are ASCII, so the odd byte of a legacy code page does no harm.
    text = io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read()
    # Joined files have byte-order marks in the middle, and a cut can leave half a character.
    text = text.replace("\0", "").replace("\ufeff", "").rstrip("\ufffd")
    return _TERMINAL_CODES.sub("", text)


def split_lines(text: str) -> list[str]:
    """Return the lines of a log. After a final line end, the last line is empty."""
    if text.count("\n") > MAX_LINES:
        raise LogError(f"the log is over the limit of {MAX_LINES:,} lines; pass a part of it")
    return text.split("\n")


def last_filled_line(lines: Sequence[str]) -> int:
    """Return the number of the last line that is not blank, counted from 1."""
    return next(number for number in range(len(lines), 0, -1) if lines[number - 1].strip())


def find_logs(path: Path) -> list[Path]:
    """Return the log that `path` stands for. Only a TensorBoard run can have several files."""
    if not path.is_dir():
        return [path]
    if state := find_trainer_state(path):
        return [state]
    for depth in ("", "*/", "*/*/"):
        for pattern in ("metrics.csv", "*tfevents*"):
            files = _drop_evaluation_logs(sorted(filter(Path.is_file, path.glob(depth + pattern))))
            runs = sorted({file.parent for file in files})
            if len(runs) > 1:
                raise LogError(f"the folder holds several runs; pass one of {quote_all(runs)}")
            if files:
                return files
    raise LogError(
        "the folder holds no trainer_state.json, metrics.csv or TensorBoard event file; "
        "pass the log itself"
    )


def find_trainer_state(folder: Path) -> Path | None:
    """Return Hugging Face's `trainer_state.json` in `folder`, or else in its last checkpoint."""
    if (folder / "trainer_state.json").is_file():
        return folder / "trainer_state.json"
    by_step = {
        int(step): file
        for file in folder.glob("checkpoint-*/trainer_state.json")
        if (step := file.parent.name.removeprefix("checkpoint-")).isdecimal()
    }
    return by_step[max(by_step)] if by_step else None


def _drop_evaluation_logs(files: list[Path]) -> list[Path]:
    """Keep only the training steps' files, if all files lie in the folders of one run."""
    if len({file.parent.parent for file in files}) == 1:
        names = {file.parent.name for file in files}
        for folders in _RUN_FOLDERS:
            if folders[0] in names and names <= set(folders):
                return [file for file in files if file.parent.name == folders[0]]
    return files
