"""Arrays of numbers that crossed from the JVM as blocks of bytes, made Arrow lists again.

Such a row is a struct whose first field has the bytes, and a name that gives the type of the
numbers. An array with a null inside comes in a second field instead, as an ordinary list.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfos_app.data.formats.arrow import batch_of, buffers_of

FIELD_PREFIX = "tfos_block_"


def restored(column: pa.Array) -> pa.Array:
    """Any other column comes back as it is."""
    kind = column.type
    if not (pa.types.is_struct(kind) and len(kind) > 0 and kind[0].name.startswith(FIELD_PREFIX)):
        return column
    item = pa.type_for_alias(kind[0].name.removeprefix(FIELD_PREFIX))
    blocks = column.field(0).cast(pa.large_binary())
    data, offsets = buffers_of(blocks)
    numbers = data[offsets[0] :].view(item.to_pandas_dtype())
    bounds = (offsets - offsets[0]) // numbers.itemsize
    mask = column.is_null() if column.null_count else None
    lists = pa.ListArray.from_arrays(bounds.astype(np.int32), numbers, mask=mask)
    has_null_inside = pc.and_(column.is_valid(), blocks.is_null())
    if has_null_inside.true_count:
        return pc.if_else(has_null_inside, column.field(1).cast(lists.type), lists)
    return lists


def restored_columns(columns: Sequence[pa.Array], names: Sequence[str]) -> dict[str, pa.Array]:
    return dict(zip(names, map(restored, columns), strict=True))


def unbundled(columns: Sequence[pa.Array], bundles: Sequence[Sequence[str]]) -> dict[str, pa.Array]:
    """A column with several names has a list in each row, with a value for each name."""
    found: dict[str, pa.Array] = {}
    for column, names in zip(map(restored, columns), bundles, strict=True):
        rows = len(column)
        if len(names) > 1:
            by_name = np.arange(rows * len(names)).reshape(rows, len(names)).T.ravel()
            column = column.flatten().take(by_name)
        found |= {name: column.slice(n * rows, rows) for n, name in enumerate(names)}
    return found


def restored_batch(batch: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
    return batch_of([restored(column) for column in batch.columns], names, len(batch))
