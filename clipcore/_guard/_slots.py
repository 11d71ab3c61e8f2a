"""The room for one snapshot, in host memory or in a file. Each new snapshot overwrites it."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Folder: TypeAlias = str | os.PathLike[str] | None
Bytes: TypeAlias = NDArray[np.uint8]


class Slot:
    """A range of bytes in host memory.

    Attributes:
        blocks: The vectors of bytes that make up the range. A backend may supply its own kind.
    """

    def __init__(self) -> None:
        self.blocks: list[Any] = []

    def views(self, start: int, size: int) -> Iterator[tuple[slice, Any]]:
        """The parts of the blocks that hold some bytes, each with its place among those bytes."""
        done = 0
        for block in self.blocks:
            if done < size and start < len(block):
                view = block[start : start + size - done]
                yield slice(done, done + len(view)), view
                done += len(view)
            start = max(start - len(block), 0)

    def write(self, start: int, content: Bytes) -> None:
        for place, view in self.views(start, len(content)):
            view[:] = content[place]

    def read(self, start: int, size: int) -> Bytes:
        """The result may share the slot's memory."""
        views: list[Bytes] = [view for _, view in self.views(start, size)]
        return views[0] if len(views) == 1 else np.concatenate([np.empty(0, np.uint8), *views])


class FileSlot(Slot):
    """A range of bytes in a file without a name, which vanishes with the process."""

    def __init__(self, folder: Folder) -> None:
        super().__init__()
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def views(self, start: int, size: int) -> Iterator[tuple[slice, Any]]:
        if size and not self.blocks:
            self.blocks = [np.asarray(np.memmap(self._file, np.uint8, "r+"))]
        return super().views(start, size)

    def write(self, start: int, content: Bytes) -> None:
        """It avoids the mapping, because a full disk under a mapping kills the process."""
        self.blocks = []
        self._file.seek(start)
        while len(content):
            content = content[self._file.write(content.data) :]


def prepare_folder(folder: Folder) -> None:
    if folder is None:
        return
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"folder must be one that can be written to, but {error}") from None
