"""From a path or standard input to bytes, and from bytes to clean text."""

import codecs
import re
from pathlib import Path
from typing import BinaryIO

from clipcore._logs._records import LogError, listed

MAX_BYTES = 1_000_000_000

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PACKED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_CONTAINERS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\a\x1b\n]*+(?:\a|\x1b\\)|\(B)")


def locate(path: Path) -> list[Path]:
    """The file that `path` means or, in a TensorBoard run's folder, the files in order."""
    if not path.is_dir():
        return [path]
    if (path / "trainer_state.json").is_file():
        return [path / "trainer_state.json"]
    checkpoints = {
        int(number): found
        for found in path.glob("checkpoint-*/trainer_state.json")
        if (number := found.parent.name.removeprefix("checkpoint-")).isdecimal()
    }
    if checkpoints:
        return [checkpoints[max(checkpoints)]]
    for depth in ("", "*/", "*/*/"):
        for pattern in ("metrics.csv", "*tfevents*"):
            files = sorted(found for found in path.glob(depth + pattern) if found.is_file())
            runs = sorted({found.parent for found in files})
            if len(runs) > 1:
                raise LogError(f"the folder holds several runs; pass one of {listed(runs)}")
            if files:
                return files
    raise LogError(
        "the folder holds no trainer_state.json, metrics.csv or TensorBoard event file; "
        "pass the log itself"
    )


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise LogError(
            f"the log is over the limit of {MAX_BYTES / 1e9:g} GB; pass only the lines with a norm"
        )


def read_bytes(stream: BinaryIO) -> bytes:
    """A pipe does not tell its size beforehand."""
    chunks, size = [], 0
    while chunk := stream.read(1 << 20):
        size += len(chunk)
        check_size(size)
        chunks.append(chunk)
    return b"".join(chunks)


def decode(data: bytes) -> str:
    """The text, with `\\n` line ends and without terminal codes."""
    if data.startswith(_PACKED):
        raise LogError("the log is compressed; unpack it, or pipe it in: zcat LOG | clipcore ...")
    if data.startswith(_CONTAINERS):
        raise LogError("this is an archive, spreadsheet or Parquet file; export the log as CSV")
    # Names and numbers are ASCII, so the odd byte of a legacy code page does no harm.
    text = data.decode(_encoding(data), errors="replace").rstrip("\ufffd")
    # A crash can leave a run of NULs, and joining files leaves their marks in the middle.
    text = text.replace("\0", "").replace("\ufeff", "")
    head = text[:4096]
    if len(re.findall("[\x01-\x06\x0e-\x1a\x1c-\x1f]", head)) > len(head) / 50:
        raise LogError("this is a binary file, not a text log or a TensorBoard event file")
    return _TERMINAL_CODES.sub("", text).replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
