"""Finds a run's checkpoints, and the saved state inside a checkpoint or a JSON document.

Files from `torch.save`, plain pickles, and Keras's `.keras` and `.weights.h5` files are read
without their frameworks. No tensor is loaded, and no code in a file is run. `_orbax` reads Orbax's
checkpoints, which are folders.
"""

import io
import json
import pickle
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, TypeAlias

from clipcore._logs._files import MAX_BYTES, InputFile, LogError, check_size, quote_all, read_text
from clipcore._logs._json import MAX_DEPTH, describe_json_error, parse_json
from clipcore._logs._orbax import is_orbax, is_unfinished
from clipcore._logs._tensorboard import is_event_file

PlacedState: TypeAlias = tuple[str, dict[str, Any]]
"""The keys that lead to a saved state in its file, joined by slashes, and the state itself."""

_SUFFIXES = (".ckpt", ".pt", ".pth", ".keras", ".h5")
_ZIP = b"PK\x03\x04"
_HDF5 = b"\x89HDF\r\n\x1a\n"
_KERAS_WEIGHTS = "model.weights.h5"
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, OSError)
_CONTAINERS = (dict, list, tuple, set, frozenset)


class NotJsonError(LogError):
    """The file is neither a checkpoint nor one whole JSON document."""


def find_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints of the one run in `folder`, with the last one first."""
    if is_orbax(folder):
        return [folder]
    for pattern in ("*", "*/*", "*/*/*", "*/*/*/*"):
        paths = [
            path
            for path in folder.glob(pattern)
            if (path.suffix in _SUFFIXES and path.is_file())
            or (is_orbax(path) and not is_unfinished(path.relative_to(folder)))
        ]
        if len(runs := sorted({path.parent for path in paths})) > 1:
            raise LogError(f"several folders hold checkpoints; pass one of {quote_all(runs)}")
        if paths:
            paths.sort(key=lambda path: (path.stat().st_mtime_ns, path))
            # Steps in the names outrank the times, which can change when a folder is copied.
            if all(_step_in_name(path) >= 0 for path in paths):
                paths.sort(key=_step_in_name)
            return paths[::-1]
    return []


def _step_in_name(path: Path) -> int:
    """Return the step in a checkpoint's name, or -1 if it has none."""
    match = re.search(r"(\d+)$" if path.is_dir() else r"step\D?(\d+)", path.name)
    return int(match[1]) if match else -1


def is_checkpoint(file: InputFile) -> bool:
    """Judge by the first bytes alone, so that a damaged checkpoint counts too."""
    head = file.read(0, 1024)
    if head.startswith(_ZIP):  # `torch.save` writes its pickle first, and Keras its small files.
        members = ("data.pkl", "metadata.json", "config.json", _KERAS_WEIGHTS)
        return any(name.encode() in head for name in members)
    is_pickle = bool(re.match(rb"\x80[\x02-\x05]", head)) and not is_event_file(file)
    return is_pickle or head.startswith(_HDF5)


def find_states(file: InputFile, *rules: str) -> list[PlacedState]:
    """Return the outermost dicts whose "rule" is one of `rules`, in the order of the file."""
    document = read_checkpoint(file) if is_checkpoint(file) else _read_json_document(file)
    states = []
    visited: set[int] = set()
    stack = [("", document)]  # A pickle can be nested too deeply for recursion.
    while stack:
        place, node = stack.pop()
        if not isinstance(node, _CONTAINERS) or id(node) in visited:
            continue
        visited.add(id(node))
        if isinstance(node, dict) and node.get("rule") in rules:
            states.append((place, _to_plain_data(node, set(), 1)))
            continue
        children = []
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            # Hugging Face's `log_history` can have millions of entries, and holds no state.
            if isinstance(child, _CONTAINERS) and key != "log_history":
                name = str(key) if isinstance(key, str | int | float) else "#"
                children.append(("/".join(filter(None, [place, name])), child))
        if isinstance(node, Stub):
            children += [(place, part) for part in node.parts]
        stack += reversed(children)
    return states


def _read_json_document(file: InputFile) -> Any:
    check_size(file.size)
    unknown = "this is neither JSON nor a file from torch.save or Keras"
    try:
        text = read_text(file)
    except LogError:
        raise NotJsonError(unknown) from None
    if not text.lstrip().startswith(("{", "[")):
        raise NotJsonError(unknown if text.strip() else "the file is empty")
    try:
        document, rest = parse_json(text)
    except json.JSONDecodeError as error:
        place = describe_json_error(error)
        raise NotJsonError(f"the JSON is cut short or damaged at {place}") from None
    if rest.strip():
        raise NotJsonError("more text follows the first JSON document")
    return document


def _to_plain_data(node: Any, visited: set[int], depth: int) -> Any:
    """Copy `node` into plain dicts and lists."""
    if isinstance(node, float) and node.is_integer() and abs(node) < 2**53:
        return int(node)  # `parse_json` reads every number as a float.
    if not isinstance(node, _CONTAINERS):
        return node
    # A short pickle can repeat a list within itself, so that a copy would fill any memory.
    if depth > MAX_DEPTH or (id(node) in visited and len(node)):
        raise LogError("damaged state: it is nested too deeply, or repeats its own parts")
    visited.add(id(node))
    if isinstance(node, dict):
        return {key: _to_plain_data(value, visited, depth + 1) for key, value in node.items()}
    return [_to_plain_data(item, visited, depth + 1) for item in node]


def read_checkpoint(file: InputFile) -> Any:
    """Return a pickle's data with a `Stub` for each object, or the JSON entries of a Keras file."""
    head = file.read(0, 1024)
    file.stream.seek(0)
    try:
        if head.startswith(_HDF5):
            return _read_hdf5(io.BufferedReader(_OffsetReader(file, 0)))
        if head.startswith(_ZIP):
            with zipfile.ZipFile(file.stream) as archive:
                is_torch = b"data.pkl" in head
                return _read_torch_zip(archive) if is_torch else _read_keras_zip(archive, file)
        data = unpickle_safely(file.stream)
        if data == _OLD_TORCH_MAGIC:  # Before PyTorch 1.6, the data was the fourth pickle.
            for _ in range(3):
                data = unpickle_safely(file.stream)
        return data
    except LogError:
        raise
    except (ValueError, *_ZIP_ERRORS) as error:
        raise LogError(f"the checkpoint is cut short or damaged: {str(error)[:100]}") from None


def _read_torch_zip(archive: zipfile.ZipFile) -> Any:
    for member in archive.infolist():
        if member.filename.partition("/")[2] == "data.pkl":
            if member.file_size > MAX_BYTES:
                raise LogError(f"the checkpoint has over {MAX_BYTES / 1e9:g} GB beside its tensors")
            if not member.CRC:  # PyTorch can be set to compute no checksums.
                del member.CRC
            return unpickle_safely(io.BytesIO(archive.read(member)))
    raise ValueError("it has no data.pkl")


class Stub(dict[object, Any]):
    """Stands for any class, function or object in a pickle, so that none of its code is run.

    An object's items, if it is a mapping, are the stub's items. `parts` holds whatever else it
    would have been made of: its arguments, its state and its list items.
    """

    parts: list[Any]

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Stub":
        stub = dict.__new__(Stub)  # `cls` is itself a stub when a pickle builds an instance.
        stub.parts = [args, kwargs]
        return stub

    def __call__(self, *args: Any) -> "Stub":
        return Stub.__new__(Stub, *args)

    def append(self, part: object) -> None:
        self.parts.append(part)

    __setstate__ = add = append


# The base is `pickle.Unpickler` as written in Python. The one in C builds instances only of real
# classes, and takes gigabytes of memory for a damaged index.
class _StubUnpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Stub:
        return Stub()

    def persistent_load(self, pid: object) -> Stub:
        return Stub()


def unpickle_safely(stream: IO[bytes]) -> Any:
    """Load a pickle with a `Stub` for whatever it names. Raise `ValueError` if it is damaged."""
    try:
        return _StubUnpickler(stream, encoding="latin-1").load()
    except OSError:
        raise
    except Exception:  # Python's documentation allows a damaged pickle to raise nearly anything.
        raise ValueError("its pickle is not valid") from None


def _read_keras_zip(archive: zipfile.ZipFile, file: InputFile) -> dict[str, Any]:
    # An archive that was unpacked and packed again may have its members in a folder.
    members = [m for m in archive.infolist() if m.filename.split("/")[-1] == _KERAS_WEIGHTS]
    if len(members) != 1:
        raise LogError(f"the archive must hold one {_KERAS_WEIGHTS}, and holds {len(members)}")
    (member,) = members
    if member.compress_type != zipfile.ZIP_STORED:
        with archive.open(member) as stream:
            return _read_hdf5(stream)
    # To seek within a member, `zipfile` reads all that lies before, and so loads the weights.
    # The member's data follows its header, which ends in the lengths of two more fields.
    header = file.read(member.header_offset, 30)
    start = member.header_offset + len(header) + sum(struct.unpack("<26xHH", header))
    return _read_hdf5(io.BufferedReader(_OffsetReader(file, start)))


class _OffsetReader(io.RawIOBase):
    """The bytes of a file from `start` on, as a stream that begins there."""

    def __init__(self, file: InputFile, start: int) -> None:
        self._file = file
        self._start = start
        self._offset = start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = (self._start, self._offset, self._file.size)[whence] + offset
        return self._offset - self._start

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _read_hdf5(stream: IO[bytes]) -> dict[str, Any]:
    """Return each entry of Keras's weights file that is JSON, under its path."""
    try:
        import h5py
    except ImportError:
        raise LogError(
            "reading Keras's files needs the extra clipcore[h5]: pip install h5py"
        ) from None

    documents: dict[str, Any] = {}

    def visit(path: str, entry: Any) -> None:
        is_weight = path.rpartition("/")[2].isdecimal()  # Keras gives weights numbers for names.
        if isinstance(entry, h5py.Dataset) and not is_weight:
            is_bytes = entry.dtype == "uint8" and entry.ndim == 1 and 0 < entry.size <= MAX_BYTES
            if is_bytes and entry[0] in b"[{":
                documents[path] = json.loads(entry[()].tobytes())

    try:
        with h5py.File(stream, "r") as file:
            file.visititems(visit)
    except (KeyError, TypeError, OverflowError) as error:  # h5py raises these for a damaged file.
        raise ValueError(error) from None
    return documents
