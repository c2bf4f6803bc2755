"""What the formats share of Arrow: bounded batches, nested lists, and views of buffers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tfos_app.errors import SpecError

T = TypeVar("T")
Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]

BATCH_ROWS = 2048
BATCH_BYTES = 8 << 20


def in_batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Lists of at most `BATCH_ROWS` items and about `BATCH_BYTES`."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == BATCH_ROWS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def bounded_slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """The batch in slices of at most `BATCH_ROWS` rows and about `BATCH_BYTES`."""
    step = rows_per_batch(batch.num_rows, batch.nbytes)
    return (batch.slice(at, min(step, len(batch) - at)) for at in range(0, len(batch), step))


def rows_per_batch(rows: int, size: int) -> int:
    return max(1, min(BATCH_ROWS, rows * BATCH_BYTES // max(size, 1)))


def batch_of(arrays: Sequence[pa.Array], names: Sequence[str], rows: int) -> pa.RecordBatch:
    """A batch that keeps its row count even with no columns."""
    if not arrays:
        return pa.record_batch([pa.nulls(rows)], names=["rows"]).select([])
    return pa.record_batch(list(arrays), names=list(names))


def check_names(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise SpecError(f"{count} columns are named {name!r}. Rename or drop all but one.")


def is_list(column_type: pa.DataType) -> bool:
    is_any = isinstance(column_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_any and not pa.types.is_map(column_type)


def is_text(column_type: pa.DataType) -> bool:
    """Text has one of these two types once it has been read."""
    return column_type in (pa.large_string(), pa.large_binary())


def list_depth(column_type: pa.DataType) -> int:
    return 1 + list_depth(column_type.value_type) if is_list(column_type) else 0


def leaf_type(column_type: pa.DataType) -> pa.DataType:
    return leaf_type(column_type.value_type) if is_list(column_type) else column_type


def leaves_of(column: pa.Array) -> pa.Array:
    return leaves_of(column.flatten()) if is_list(column.type) else column


def unnest(column: pa.Array) -> tuple[list[pa.Array], pa.Array]:
    """The lengths of its lists at each depth, with a null for a null list, and the values."""
    levels = []
    while is_list(column.type):
        levels.append(pc.list_value_length(column))
        column = column.flatten()
    return levels, column


def nest(
    levels: Sequence[pa.Array], leaves: pa.Array, sizes: Sequence[int | None] = ()
) -> pa.Array:
    """The inverse of `unnest`. `sizes` gives the depths whose lists have a fixed size."""
    for lengths, size in reversed([*zip_longest(levels, sizes)]):
        if size:
            leaves = pa.FixedSizeListArray.from_arrays(leaves, size)
        else:
            offsets = offsets_of(lengths.fill_null(0).to_numpy())
            mask = lengths.is_null() if lengths.null_count else None
            leaves = pa.LargeListArray.from_arrays(offsets, leaves, mask=mask)
    return leaves


def first_inexact(integers: pa.Array, kind: pa.DataType) -> int | None:
    """The first of these that a cast to `kind` would change."""
    returned = integers.cast(kind, safe=False).cast(integers.type, safe=False)
    changed = integers.filter(pc.not_equal(integers, returned))
    return changed[0].as_py() if len(changed) else None


def binary_array(data: NDArray[Any], offsets: Offsets) -> pa.Array:
    """The byte strings `data[offsets[i]:offsets[i + 1]]`, without a copy."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def text_array(texts: Iterable[str | bytes]) -> pa.Array:
    """As bytes. `pa.array` would import pandas, which most processes do without."""
    encoded = [text.encode() if isinstance(text, str) else text for text in texts]
    offsets = offsets_of(np.array([*map(len, encoded)], np.int64))
    return binary_array(np.frombuffer(b"".join(encoded), np.uint8), offsets)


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
