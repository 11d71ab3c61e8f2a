"""From bytes to clean text, a piece at a time: a log may be too long to hold."""

import io
import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from clipcore._logs._records import LogError
from clipcore._logs._source import Source

PIECE_LENGTH = 1 << 18

_HEAD_BYTES = 4096
_PACKED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_CONTAINERS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\a\x1b\n]*+(?:\a|\x1b\\)|\(B)")


class Ending(NamedTuple):
    """How a text ends, which shows whether a running job has cut it short."""

    lines: int
    """How many there are. After a final line end comes an empty one."""
    last_line: str
    last_filled: int
    """The number of the last line that is not blank."""


class Text:
    """A log with `\\n` line ends and without terminal codes. Iterating gives its lines."""

    def __init__(self, source: Source) -> None:
        head = source.read(0, _HEAD_BYTES)
        if head.startswith(_PACKED):
            raise LogError(
                "the log is compressed; unpack it, or pipe it in: zcat LOG | clipcore ..."
            )
        if head.startswith(_CONTAINERS):
            raise LogError("this is an archive, spreadsheet or Parquet file; export the log as CSV")
        self._source = source
        # A crash can leave a run of NULs, which is no sign of a wide encoding.
        self._encoding = json.detect_encoding(re.sub(rb"\0{4,}", b"", head))
        start = head.decode(self._encoding, errors="replace").replace("\0", "")
        visible = re.sub(r"[\s\a\x08\x1b\ufeff]", "", start)
        if sum(not char.isprintable() for char in visible) > len(start) / 50:
            raise LogError("this is a binary file, not a text log or a TensorBoard event file")

    def pieces(self) -> Iterator[str]:
        """Whole lines, many at a time."""
        # Names and numbers are ASCII, so the odd byte of a legacy code page does no harm.
        stream = io.TextIOWrapper(self._source.reader(), self._encoding, errors="replace")
        while piece := stream.read(PIECE_LENGTH) + stream.readline():
            # Joining files leaves their marks in the middle, and a cut can leave half a character.
            piece = piece.replace("\0", "").replace("\ufeff", "").rstrip("\ufffd")
            yield _TERMINAL_CODES.sub("", piece)

    def __iter__(self) -> Iterator[str]:
        rest = ""
        for piece in self.pieces():
            *lines, rest = piece.split("\n")
            yield from lines
        yield rest

    @cached_property
    def ending(self) -> Ending:
        lines = 1
        last_filled = 0
        piece = ""
        for piece in self.pieces():
            if filled := piece.rstrip():
                last_filled = lines + filled.count("\n")
            lines += piece.count("\n")
        return Ending(lines, piece.rpartition("\n")[2], last_filled)
