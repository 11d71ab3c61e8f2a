"""The JSON that a `.keras` or `.weights.h5` file holds beside its weights, which stay unread."""

import json
import struct
import zipfile
from typing import IO, Any

from clipcore._logs._records import LogError
from clipcore._logs._source import MAX_BYTES, Source

HDF5 = b"\x89HDF\r\n\x1a\n"
WEIGHTS = "model.weights.h5"
MEMBERS = ("metadata.json", "config.json", WEIGHTS)

_LOCAL_HEADER = struct.Struct("<26xHH")
"""It comes before a zip's member, and ends in the lengths of two more fields that do."""


def read_keras_archive(source: Source) -> dict[str, Any]:
    with zipfile.ZipFile(source.stream) as archive:
        # An archive that was unpacked and packed again may have them in a folder.
        members = [each for each in archive.infolist() if each.filename.split("/")[-1] == WEIGHTS]
        if len(members) != 1:
            raise LogError(f"the archive must hold one {WEIGHTS}, and holds {len(members)}")
        (member,) = members
        if member.compress_type != zipfile.ZIP_STORED:
            with archive.open(member) as stream:
                return read_hdf5(stream)
    # To seek within a member, `zipfile` reads all that lies before, the weights too.
    header = source.read(member.header_offset, _LOCAL_HEADER.size)
    start = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
    return read_hdf5(source.reader(start))


def read_hdf5(stream: IO[bytes]) -> dict[str, Any]:
    """Each entry that is JSON, under its path."""
    try:
        import h5py
    except ImportError:
        raise LogError(
            "reading Keras's files needs the extra clipcore[h5]: pip install h5py"
        ) from None

    found: dict[str, Any] = {}

    def visit(path: str, entry: Any) -> None:
        # Keras gives weights numbers for names.
        if not isinstance(entry, h5py.Dataset) or path.rpartition("/")[2].isdecimal():
            return
        is_bytes = entry.dtype == "uint8" and entry.ndim == 1 and 0 < entry.size <= MAX_BYTES
        if is_bytes and entry[0] in b"[{":
            found[path] = json.loads(entry[()].tobytes())

    try:
        with h5py.File(stream, "r") as file:
            file.visititems(visit)
    except (KeyError, TypeError, OverflowError) as error:  # h5py's, for a damaged structure.
        raise ValueError(error) from None
    return found
