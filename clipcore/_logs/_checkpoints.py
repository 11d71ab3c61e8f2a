"""Finding a run's checkpoints, and reading all but the tensors of one that is a single file."""

import io
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any

from clipcore._logs import _keras
from clipcore._logs._events import is_event_file
from clipcore._logs._orbax import is_orbax, is_unfinished
from clipcore._logs._pickles import inert_load
from clipcore._logs._records import LogError, listed
from clipcore._logs._source import MAX_BYTES, Source

_ZIP = b"PK\x03\x04"
_HEAD = 1024
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_OLD_TORCH_MARK = 0x1950A86A20F9469CFC6C
_SUFFIXES = (".ckpt", ".pt", ".pth", ".keras", ".h5")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, OSError)


def checkpoints_in(folder: Path) -> list[Path]:
    """Those of one run, the last first. Orbax's are folders."""
    if is_orbax(folder):
        return [folder]
    for pattern in ("*", "*/*", "*/*/*", "*/*/*/*"):
        paths = [path for path in folder.glob(pattern) if _may_be_one(path, folder)]
        if len(runs := sorted({path.parent for path in paths})) > 1:
            raise LogError(f"several folders hold checkpoints; pass one of {listed(runs)}")
        if paths:
            # Names first, since copying a folder can change its files' times.
            steps = {path: step for path in paths if (step := _step_of(path)) is not None}
            steps = steps if len(steps) == len(paths) else {}
            return sorted(paths, key=lambda p: (steps.get(p, 0), p.stat().st_mtime_ns, p))[::-1]
    return []


def _may_be_one(path: Path, folder: Path) -> bool:
    if path.suffix in _SUFFIXES and path.is_file():
        return True
    return is_orbax(path) and not is_unfinished(path.relative_to(folder))


def _step_of(path: Path) -> int | None:
    found = re.search(r"(\d+)$" if path.is_dir() else r"step\D?(\d+)", path.name)
    return int(found[1]) if found else None


def is_checkpoint(source: Source) -> bool:
    """It can be damaged. `torch.save` writes its pickle first, and Keras its small files."""
    head = source.read(0, _HEAD)
    if head.startswith(_ZIP):
        return b"data.pkl" in head or any(name.encode() in head for name in _keras.MEMBERS)
    return head.startswith(_keras.HDF5) or (bool(_PICKLE.match(head)) and not is_event_file(source))


def read_checkpoint(source: Source) -> Any:
    """With a `Stub` for each tensor or other object. Of Keras's files, the entries in JSON."""
    head = source.read(0, _HEAD)
    stream = source.stream
    stream.seek(0)
    try:
        if head.startswith(_keras.HDF5):
            return _keras.read_hdf5(source.reader())
        if head.startswith(_ZIP) and b"data.pkl" not in head:
            return _keras.read_keras_archive(source)
        if head.startswith(_ZIP):
            return inert_load(io.BytesIO(_pickle_in_zip(source)))
        first = inert_load(stream)
        # The format from before PyTorch 1.6 has two more pickles ahead of the real one.
        return [inert_load(stream) for _ in range(3)][-1] if first == _OLD_TORCH_MARK else first
    except LogError:
        raise
    except (ValueError, *_ZIP_ERRORS) as error:
        raise LogError(f"the checkpoint is cut short or damaged: {str(error)[:100]}") from None


def _pickle_in_zip(source: Source) -> bytes:
    with zipfile.ZipFile(source.stream) as archive:
        for member in archive.infolist():
            if member.filename.partition("/")[2] != "data.pkl":
                continue
            if member.file_size > MAX_BYTES:
                raise LogError(f"the checkpoint has over {MAX_BYTES / 1e9:g} GB beside its tensors")
            if not member.CRC:  # PyTorch can be told to compute none.
                del member.CRC
            return archive.read(member)
    raise ValueError("it has no data.pkl")
