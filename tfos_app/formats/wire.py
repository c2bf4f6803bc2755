"""Protobuf's wire format for a whole batch at a time, on NumPy and Arrow buffers."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]

_MAX_VARINT_BYTES = 10


def binary_array(data: NDArray[Any], offsets: Offsets) -> pa.Array:
    """The byte strings `data[offsets[i]:offsets[i + 1]]`, without a copy."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def buffers_of(array: pa.Array) -> tuple[Bytes, Offsets]:
    """The inverse of `binary_array`."""
    if len(array) == 0:
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offset_buffer, data_buffer = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, array.offset * 8)
    return np.frombuffer(data_buffer or b"", np.uint8, offsets[-1]), offsets


def offsets_of(lengths: NDArray[Any]) -> Offsets:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def encode_varints(values: NDArray[Any], groups: Offsets) -> pa.Array:
    """One byte string of varints for each `values[groups[i]:groups[i + 1]]`, of any integers."""
    if values.min(initial=0) < 0:
        values = values.astype(np.int64).view(np.uint64)
    largest = int(values.max(initial=0))
    rest = values.astype(np.min_scalar_type(largest))
    width = -(-largest.bit_length() // 7)
    if width <= 1:
        return binary_array(rest, np.asarray(groups, np.int64))
    if largest <= 0xFF:
        return _encode_bytes(rest, groups)
    digits = np.empty((len(values), width), np.uint8)
    used = np.ones((len(values), width), np.bool_)
    for place in range(width - 1):
        more = rest > 0x7F
        digits[:, place] = rest.astype(np.uint8) | (more.view(np.uint8) << 7)
        used[:, place + 1] = more
        rest >>= 7
    digits[:, -1] = rest
    kept = np.flatnonzero(used)
    return binary_array(digits.ravel()[kept], np.searchsorted(kept, groups * width))


def _encode_bytes(values: Bytes, groups: Offsets) -> pa.Array:
    """Pixels and the like. Above 127, a byte is its own first digit, and the second is 1."""
    longer = np.flatnonzero(values > 0x7F)
    data = np.ones(len(values) + len(longer), np.uint8)
    is_first = np.ones(len(data), np.bool_)
    is_first[longer + np.arange(1, len(longer) + 1)] = False
    data[is_first] = values
    return binary_array(data, groups + np.searchsorted(longer, groups))


def decode_varints(data: Bytes, offsets: Offsets) -> tuple[NDArray[np.int64], Offsets] | None:
    """The values and groups that `encode_varints` took, or None if a varint is malformed."""
    if (data[offsets[offsets > 0] - 1] > 0x7F).any():
        return None
    if (small := _decode_bytes(data, offsets)) is not None:
        return small
    ends = np.flatnonzero(data < 0x80)
    values = data[ends].astype(np.int64)
    # Walk back from each last byte. Index -1 is a last byte too, so the first varint stops there.
    longer = np.flatnonzero(np.roll(data, 1)[ends] > 0x7F)
    for back in range(1, _MAX_VARINT_BYTES):
        places = ends[longer] - back
        values[longer] = (values[longer] << 7) | (data[places] & 0x7F)
        longer = longer[data[places - 1] > 0x7F]
    return None if len(longer) else (values, np.searchsorted(ends, offsets))


def _decode_bytes(data: Bytes, offsets: Offsets) -> tuple[NDArray[np.int64], Offsets] | None:
    """The inverse of `_encode_bytes`, or None if a value is above 255."""
    seconds = np.flatnonzero(data > 0x7F) + 1
    if (data[seconds] != 1).any():
        return None
    return np.delete(data, seconds).astype(np.int64), offsets - np.searchsorted(seconds, offsets)


def concatenate(*parts: pa.Array | bytes) -> pa.Array:
    """Joins byte strings row by row. A null part makes the row null."""
    arrays = [pa.scalar(p, pa.large_binary()) if isinstance(p, bytes) else p for p in (*parts, b"")]
    return pc.binary_join_element_wise(*arrays)


def wrap_field(number: int, payloads: pa.Array) -> pa.Array:
    """Each payload as a length-delimited field."""
    lengths = np.diff(buffers_of(payloads)[1])
    prefixes = encode_varints(lengths, np.arange(len(lengths) + 1))
    return concatenate(bytes([number << 3 | 2]), prefixes, payloads)


def unwrap_field(data: Bytes, starts: Offsets, ends: Offsets) -> tuple[Bytes, Offsets] | None:
    """Field numbers and payload starts, if each span is one length-delimited field or is empty.

    An empty span has the number 0.
    """
    filled = starts < ends
    if not filled.any():
        return np.zeros(len(starts), np.uint8), starts
    tags = data.take(starts, mode="clip") * filled
    places, lengths, more = starts + filled, np.zeros_like(starts), filled
    for shift in range(0, 35, 7):
        digit = data.take(places, mode="clip") * more
        lengths |= (digit & 0x7F).astype(np.int64) << shift
        places, more = places + more, digit > 0x7F
        if not more.any():
            break
    delimited = (tags & 0x87 == 2) & (tags > 7)
    if more.any() or (places + lengths != ends).any() or (delimited != filled).any():
        return None
    return (tags >> 3).astype(np.uint8), places


def gather(data: Bytes, starts: Offsets, ends: Offsets) -> pa.Array:
    """The ascending spans `data[starts[i]:ends[i]]`, copied back to back."""
    spans_and_gaps = binary_array(data, np.column_stack([starts, ends]).ravel())
    return spans_and_gaps.take(np.arange(0, len(spans_and_gaps), 2))
