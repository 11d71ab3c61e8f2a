"""Files from `torch.save` or `pickle`: finding them, and reading all but their tensors."""

import io
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from clipcore._logs._events import is_event_file
from clipcore._logs._pickles import inert_load
from clipcore._logs._records import LogError, listed
from clipcore._logs._source import MAX_BYTES, Source

_ZIP = b"PK\x03\x04"
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_OLD_TORCH_MARK = 0x1950A86A20F9469CFC6C
_SUFFIXES = (".ckpt", ".pt", ".pth")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError)


def checkpoints_in(folder: Path) -> list[Path]:
    """Those of one run, the last first."""
    for pattern in ("*", "*/*", "*/*/*", "*/*/*/*"):
        files = [f for f in folder.glob(pattern) if f.suffix in _SUFFIXES and f.is_file()]
        if len(runs := sorted({file.parent for file in files})) > 1:
            raise LogError(f"several folders hold checkpoints; pass one of {listed(runs)}")
        if files:
            # Names first, since copying a folder can change its files' times.
            steps = {f: int(m[1]) for f in files if (m := re.search(r"step\D?(\d+)", f.name))}
            steps = steps if len(steps) == len(files) else {}
            return sorted(files, key=lambda f: (steps.get(f, 0), f.stat().st_mtime_ns, f))[::-1]
    return []


def is_checkpoint(source: Source) -> bool:
    """It can be damaged. `torch.save` writes its pickle first."""
    head = source.read(0, 1024)
    if head.startswith(_ZIP):
        return b"data.pkl" in head
    return bool(_PICKLE.match(head)) and not is_event_file(source)


def read_checkpoint(source: Source) -> Any:
    """With a `Stub` for each tensor or other object."""
    is_zip = source.read(0, len(_ZIP)) == _ZIP
    stream = source.stream
    stream.seek(0)
    try:
        if is_zip:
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
