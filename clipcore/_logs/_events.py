"""TensorBoard event files.

The tensorboard package decodes the events. Its own file loader is not used: that imports
TensorFlow where it can, and stops without a word at a damaged record.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain

from clipcore._logs._records import LogError, Record, Records

_HEADER = struct.Struct("<8sI")
_CHECKSUM_BYTES = 4
_LONGEST_CHECKED = 4096
"""The checksum is slow Python, and longer records hold images and graphs."""


def is_event_file(data: bytes) -> bool:
    return b"brain.Event:" in data[_HEADER.size : 64]


def read_events(files: Sequence[bytes]) -> Records:
    return Records("TensorBoard events", _rows(files), unit="event")


def _rows(files: Sequence[bytes]) -> Iterator[Record]:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise LogError(
            "reading event files needs the extra clipcore[tensorboard]: pip install tensorboard"
        ) from None

    payloads = chain.from_iterable(_payloads(data, masked_crc32c) for data in files)
    for position, payload in enumerate(payloads, 1):
        try:
            event = Event.FromString(payload)
            fields: list[tuple[str, object]] = [("global_step", event.step)]
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    fields.append((value.tag, value.simple_value))
                elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                    fields.append((value.tag, make_ndarray(value.tensor).item()))
        except (DecodeError, TypeError, ValueError) as error:
            raise LogError(f"event {position:,} cannot be decoded: {error}") from None
        yield position, fields


def _payloads(data: bytes, checksum: Callable[[bytes], int]) -> Iterator[bytes]:
    """Each is framed by its length and two checksums. A running job may have cut the last."""
    of_length, offset = lru_cache(maxsize=1024)(checksum), 0
    while offset + _HEADER.size <= len(data):
        length, expected = _HEADER.unpack_from(data, offset)
        start = offset + _HEADER.size
        stop = start + int.from_bytes(length, "little")
        intact = of_length(length) == expected
        if intact and stop + _CHECKSUM_BYTES > len(data):
            return
        if intact and stop - start <= _LONGEST_CHECKED:
            intact = (checksum(data[start:stop]),) == struct.unpack_from("<I", data, stop)
        if not intact:
            raise LogError(f"the event file is damaged at byte {offset:,}: a checksum is wrong")
        yield data[start:stop]
        offset = stop + _CHECKSUM_BYTES
