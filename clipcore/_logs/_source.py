"""From a path or standard input to bytes that can be read more than once."""

import io
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from clipcore._logs._records import LogError, listed

MAX_BYTES = 1_000_000_000

# The folders that one run of Keras or fairseq writes. The first has the norms of its steps.
_FOLDERS_OF_A_RUN = (("train", "validation"), ("train_inner", "train", "valid", "test"))


class Source(NamedTuple):
    """An open file, or the copy of a pipe, that can be read at any offset."""

    stream: IO[bytes]
    size: int
    """What a running job adds after this is not read, so that every pass sees the same."""

    def read(self, offset: int, count: int) -> bytes:
        self.stream.seek(offset)
        return self.stream.read(max(min(count, self.size - offset), 0))

    def reader(self, start: int = 0) -> IO[bytes]:
        """A stream of what lies from `start` on, with a position of its own."""
        return io.BufferedReader(_Reader(self, start))


class _Reader(io.RawIOBase):
    """Lets several passes over one source run at the same time."""

    def __init__(self, source: Source, start: int) -> None:
        self._source = source
        self._start = start
        self._offset = start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = (self._start, self._offset, self._source.size)[whence] + offset
        return self._offset - self._start

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def name_of(file: Path | None) -> str:
    return "standard input" if file is None else str(file)


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Puts the name of what is read into its errors."""
    try:
        yield
    except LogError as error:
        raise LogError(f"{source}: {error}") from None
    except MemoryError:
        raise LogError(f"{source} does not fit in memory; JSON Lines and CSV need less") from None
    except OSError as error:
        raise LogError(f"cannot read {source}: {error.strerror or error}") from None


@contextmanager
def opened(file: Path | None) -> Iterator[Source]:
    """None means standard input."""
    if file is None:
        with _spooled(sys.stdin.buffer) as source:
            yield source
        return
    with file.open("rb") as stream:
        if stat.S_ISREG((status := os.fstat(stream.fileno())).st_mode):
            yield Source(stream, status.st_size)
        else:
            with _spooled(stream) as source:
                yield source


@contextmanager
def _spooled(pipe: IO[bytes]) -> Iterator[Source]:
    """A pipe can be read only once, and does not tell its size beforehand."""
    with tempfile.SpooledTemporaryFile(1 << 24) as copy:
        while block := pipe.read(1 << 20):
            copy.write(block)
            check_size(copy.tell())
        yield Source(copy, copy.tell())


def locate(path: Path) -> list[Path]:
    """The file that `path` means or, in a TensorBoard run's folder, the files in order."""
    if not path.is_dir():
        return [path]
    if state := trainer_state_in(path):
        return [state]
    for depth in ("", "*/", "*/*/"):
        for pattern in ("metrics.csv", "*tfevents*"):
            files = sorted(found for found in path.glob(depth + pattern) if found.is_file())
            files = _of_training(files)
            runs = sorted({found.parent for found in files})
            if len(runs) > 1:
                raise LogError(f"the folder holds several runs; pass one of {listed(runs)}")
            if files:
                return files
    raise LogError(
        "the folder holds no trainer_state.json, metrics.csv or TensorBoard event file; "
        "pass the log itself"
    )


def trainer_state_in(folder: Path) -> Path | None:
    """Hugging Face's, in the folder itself or in its last checkpoint."""
    if (folder / "trainer_state.json").is_file():
        return folder / "trainer_state.json"
    checkpoints = {
        int(number): found
        for found in folder.glob("checkpoint-*/trainer_state.json")
        if (number := found.parent.name.removeprefix("checkpoint-")).isdecimal()
    }
    return checkpoints[max(checkpoints)] if checkpoints else None


def _of_training(files: list[Path]) -> list[Path]:
    if len({file.parent.parent for file in files}) == 1:
        names = {file.parent.name for file in files}
        for folders in _FOLDERS_OF_A_RUN:
            if folders[0] in names and names <= set(folders):
                return [file for file in files if file.parent.name == folders[0]]
    return files


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise LogError(
            f"the log is over the limit of {MAX_BYTES / 1e9:g} GB; pass only the lines with a norm"
        )
