"""Reads the scalars in TensorBoard's event files.

The tensorboard package decodes each event. Its file loader is not used, because that imports
TensorFlow where it can, and stops silently at a damaged record.
"""

import io
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain

from clipcore._logs._column import Record, Records
from clipcore._logs._files import InputFile, LogError

# A record has its length, a checksum of that, the event itself, and a checksum of the event.
_HEADER = struct.Struct("<8sI")
_MAX_CHECKED_BYTES = 4096  # The checksum is slow Python, and longer events are images or graphs.


def is_event_file(file: InputFile) -> bool:
    return b"brain.Event:" in file.read(_HEADER.size, 52)


def read_events(files: Iterable[bytes]) -> Records:
    """Read the contents of one run's event files, which must be in the order of the run."""
    return Records("TensorBoard events", _decode_events(files), unit="event")


def _decode_events(files: Iterable[bytes]) -> Iterator[Record]:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise LogError(
            "reading event files needs the extra clipcore[tensorboard]: pip install tensorboard"
        ) from None

    payloads = chain.from_iterable(_split_events(file, masked_crc32c) for file in files)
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
        counts_epochs = fields and all(tag.startswith("epoch_") for tag, _ in fields)
        yield position, [("epoch" if counts_epochs else "global_step", event.step), *fields]


def _split_events(data: bytes, checksum: Callable[[bytes], int]) -> Iterator[bytes]:
    """Yield each encoded event of a file, but not a last one that a running job has cut short."""
    length_checksum = lru_cache(maxsize=1024)(checksum)
    stream = io.BytesIO(data)
    while len(header := stream.read(_HEADER.size)) == _HEADER.size:
        offset = stream.tell() - _HEADER.size
        length, expected = _HEADER.unpack(header)
        if is_intact := length_checksum(length) == expected:
            size = int.from_bytes(length, "little")
            if stream.tell() + size + 4 > len(data):
                return
            payload = stream.read(size)
            expected = int.from_bytes(stream.read(4), "little")
            is_intact = size > _MAX_CHECKED_BYTES or checksum(payload) == expected
        if not is_intact:
            raise LogError(f"the event file is damaged at byte {offset:,}: a checksum is wrong")
        yield payload
