"""TensorBoard event files.

The tensorboard package decodes the events. Its own file loader is not used: that imports
TensorFlow where it can, and stops without a word at a damaged record.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain

from clipcore._logs._records import LogError, Record, Records
from clipcore._logs._source import Source

_HEADER = struct.Struct("<8sI")
_CHECKSUM_BYTES = 4
_LONGEST_CHECKED = 4096
"""The checksum is slow Python, and longer records hold images and graphs."""


def is_event_file(source: Source) -> bool:
    return b"brain.Event:" in source.read(_HEADER.size, 52)


def read_events(files: Iterable[Source]) -> Records:
    return Records("TensorBoard events", _rows(files), unit="event")


def _rows(files: Iterable[Source]) -> Iterator[Record]:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise LogError(
            "reading event files needs the extra clipcore[tensorboard]: pip install tensorboard"
        ) from None

    payloads = chain.from_iterable(_payloads(file, masked_crc32c) for file in files)
    for position, payload in enumerate(payloads, 1):
        try:
            event = Event.FromString(payload)
            fields: list[tuple[str, object]] = []
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    fields.append((value.tag, value.simple_value))
                elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                    fields.append((value.tag, make_ndarray(value.tensor).item()))
        except (DecodeError, TypeError, ValueError) as error:
            raise LogError(f"event {position:,} cannot be decoded: {error}") from None
        # Keras writes the number of the epoch as the step of its `epoch_` tags.
        by_epoch = fields and all(tag.startswith("epoch_") for tag, _ in fields)
        yield position, [("epoch" if by_epoch else "global_step", event.step), *fields]


def _payloads(file: Source, checksum: Callable[[bytes], int]) -> Iterator[bytes]:
    """Each is framed by its length and two checksums. A running job may have cut the last."""
    of_length = lru_cache(maxsize=1024)(checksum)
    offset = 0
    while len(header := file.read(offset, _HEADER.size)) == _HEADER.size:
        length, expected = _HEADER.unpack(header)
        if of_length(length) != expected:
            raise _damaged(offset)
        size = int.from_bytes(length, "little")
        data = file.read(offset + _HEADER.size, size + _CHECKSUM_BYTES)
        if len(data) < size + _CHECKSUM_BYTES:
            return
        payload = data[:size]
        expected = int.from_bytes(data[size:], "little")
        if size <= _LONGEST_CHECKED and checksum(payload) != expected:
            raise _damaged(offset)
        yield payload
        offset += _HEADER.size + len(data)


def _damaged(offset: int) -> LogError:
    return LogError(f"the event file is damaged at byte {offset:,}: a checksum is wrong")
