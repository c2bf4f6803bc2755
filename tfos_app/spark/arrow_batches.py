"""A DataFrame's rows in Arrow batches that are bounded in bytes.

Spark 3 counts only rows, so a few thousand images overflow a batch. Its setting would not do: the
size of a row is unknown here, and a lazy DataFrame runs under whatever is set by then. Instead, a
large row is followed by empty ones in proportion, which Python drops again.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, functions, types

from tfos_app.spark.frames import numbered

_BATCH_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"
_BATCH_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
# It fits the processor's cache.
_SMALL_BYTES = 4 << 20
# But Python has work for each column of a batch, however short that is.
_COLUMN_BYTES = 12 << 10
_LARGE_BYTES = 32 << 20
# Of a number, a date or an offset. An estimate is enough.
_VALUE_BYTES = 8

BatchMap = Callable[[Iterator[pa.RecordBatch]], Iterator[pa.RecordBatch]]


@contextlib.contextmanager
def small_arrow_batches(spark: SparkSession, columns: int = 1) -> Iterator[None]:
    """For the queries that start inside: asks for small batches."""
    if spark.version.startswith("3.") or spark.conf.get(_BATCH_BYTES, None) is not None:
        yield
        return
    spark.conf.set(_BATCH_BYTES, min(max(_SMALL_BYTES, columns * _COLUMN_BYTES), _LARGE_BYTES))
    try:
        yield
    finally:
        spark.conf.unset(_BATCH_BYTES)


def map_batches(frame: DataFrame, function: BatchMap, schema: types.StructType | str) -> DataFrame:
    """`mapInArrow`, in such batches."""
    spark = frame.sparkSession
    most_rows = int(spark.conf.get(_BATCH_ROWS) or 0) if spark.version.startswith("3.") else 0
    if most_rows <= 0 or all(_is_fixed(field.dataType) for field in frame.schema):
        return frame.mapInArrow(function, schema)
    padded = _padded(numbered(frame), max(1, _LARGE_BYTES // most_rows))
    return padded.mapInArrow(partial(_without_padding, function, frame.columns), schema)


def _padded(frame: DataFrame, bytes_per_row: int) -> DataFrame:
    """Of a `numbered` frame. With one more column, which is null in the padding.

    It is written as SQL, since each Column costs many calls to the JVM.
    """
    names, kinds = frame.columns, {field.name: field.dataType for field in frame.schema}
    twins = {f"{n}_": _plain(frame[n], kind) for n, kind in kinds.items() if _has_parts(kind)}
    frame = frame.withColumns(twins)
    measured = [field for field in frame.schema if f"{field.name}_" not in twins]
    size = _sum([_bytes_in(field.name, field.dataType) for field in measured])
    row = f"struct({', '.join(names)}, true AS is_row)"
    return frame.selectExpr(
        f"inline(concat(array({row}), array_repeat(null, int({size} / {bytes_per_row}))))"
    )


def _without_padding(
    function: BatchMap, names: Sequence[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    def rows_of(batch: pa.RecordBatch) -> pa.RecordBatch:
        *columns, is_row = batch.columns
        rows = pa.record_batch(columns, names=list(names))
        return rows.filter(is_row) if is_row.null_count else rows

    return function(rows for rows in map(rows_of, batches) if rows.num_rows)


def _is_fixed(kind: types.DataType) -> bool:
    nested = (types.ArrayType, types.MapType, types.StructType, types.UserDefinedType)
    return not isinstance(kind, (types.StringType, types.BinaryType, *nested))


def _has_parts(kind: types.DataType) -> bool:
    if isinstance(kind, types.ArrayType):
        return _has_parts(kind.elementType)
    return isinstance(kind, types.MapType | types.StructType | types.UserDefinedType)


def _plain(value: Column, kind: types.DataType) -> Column:
    """As arrays and structs alone, with names that SQL can take."""
    match kind:
        case types.UserDefinedType():
            return _plain(functions.unwrap_udt(value), kind.sqlType())
        case types.ArrayType(elementType=item) if _has_parts(item):
            return functions.transform(value, lambda each: _plain(each, item))
        case types.StructType():
            parts = [_plain(value.getField(field.name), field.dataType) for field in kind]
        case types.MapType():
            keys = _plain(functions.map_keys(value), types.ArrayType(kind.keyType))
            parts = [keys, _plain(functions.map_values(value), types.ArrayType(kind.valueType))]
        case _:
            return value
    return functions.struct(*(part.alias(f"f{n}") for n, part in enumerate(parts)))


def _bytes_in(value: str, kind: types.DataType) -> str:
    """Roughly, and never null. It is a double, since Spark makes one chain of a sum of integers."""
    match kind:
        case types.StringType() | types.BinaryType():
            size = f"octet_length({value})"
        case types.StructType():
            size = _sum([_bytes_in(f"{value}.{field.name}", field.dataType) for field in kind])
        case types.ArrayType(elementType=item) if _is_fixed(item):
            size = f"size({value}) * {_VALUE_BYTES}D"
        case types.ArrayType(elementType=item):
            size = f"aggregate({value}, 0D, (total, item) -> total + {_bytes_in('item', item)})"
        case _:
            return f"{_VALUE_BYTES}D"
    # The size of a null array is -1 or null, by a setting.
    return f"(greatest({size}, 0D) + {_VALUE_BYTES})"


def _sum(terms: Sequence[str]) -> str:
    """As a shallow tree. A chain of a thousand would overflow Spark's stack."""
    if len(terms) < 2:
        return terms[0] if terms else "0D"
    return f"({_sum(terms[: len(terms) // 2])} + {_sum(terms[len(terms) // 2 :])})"
