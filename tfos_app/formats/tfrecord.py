"""TFRecord framing: each record is a length, its checksum, a payload and its checksum."""

import struct
from collections.abc import Iterable, Iterator
from typing import IO

import google_crc32c

from tfos_app.errors import SpecError
from tfos_app.formats.compression import DamagedStream, content_of, looks_compressed

MAX_RECORD_BYTES = 256 << 20

_HEADER = struct.Struct("<QI")
_COPY_AGAIN = "Copy or write the file again."


class _BadRecord(Exception):
    pass


def is_tfrecord(stream: IO[bytes]) -> bool:
    """Whether the content starts with a record or is empty. Moves the stream's position."""
    try:
        head = _content(stream).read(_HEADER.size)
    except DamagedStream:
        return False
    return not head or _is_header(head)


def read_records(stream: IO[bytes], name: str) -> Iterator[bytes]:
    """The payloads of a plain, gzip or zlib file. `name` is the file's name, for errors."""
    content = _content(stream)
    offset = 0
    try:
        while header := content.read(_HEADER.size):
            payload = _read_payload(content, header)
            yield payload
            offset += len(payload) + 16
    except DamagedStream as error:
        raise SpecError(f"{name}, record at offset {offset}: {error}. {_COPY_AGAIN}") from None
    except _BadRecord as error:
        raise SpecError(f"{name}, record at offset {offset}: {error}") from None


def frame_records(payloads: Iterable[bytes]) -> bytes:
    """The bytes that hold these records in a file."""
    pieces: list[bytes] = []
    for payload in payloads:
        if len(payload) > MAX_RECORD_BYTES:
            raise SpecError(f"Cannot write a row: {_too_long(len(payload))}")
        length = len(payload).to_bytes(8, "little")
        pieces += (length, _checksum(length), payload, _checksum(payload))
    return b"".join(pieces)


def _content(stream: IO[bytes]) -> IO[bytes]:
    head = stream.read(_HEADER.size)
    # A plain file's first length can look like a compression header, so its checksum decides.
    return content_of(stream, head, compressed=not _is_header(head) and looks_compressed(head))


def _read_payload(content: IO[bytes], header: bytes) -> bytes:
    if len(header) < _HEADER.size:
        raise _BadRecord(f"the file is cut short. {_COPY_AGAIN}")
    if not _is_header(header):
        raise _BadRecord(
            f"bad checksum on the length, so the file is damaged or is not TFRecord. {_COPY_AGAIN}"
        )
    length, _ = _HEADER.unpack(header)
    if length > MAX_RECORD_BYTES:
        raise _BadRecord(_too_long(length))
    payload, checksum = content.read(length), content.read(4)
    if len(checksum) < 4:
        raise _BadRecord(f"the file is cut short. {_COPY_AGAIN}")
    if checksum != _checksum(payload):
        raise _BadRecord(f"bad checksum on the data. {_COPY_AGAIN}")
    return payload


def _too_long(length: int) -> str:
    limit = f"the limit of {MAX_RECORD_BYTES >> 20} MiB"
    return f"a record of {length:,} bytes is past {limit}. Split it into smaller records."


def _is_header(header: bytes) -> bool:
    return header[8:] == _checksum(header[:8])


def _checksum(data: bytes) -> bytes:
    crc: int = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
