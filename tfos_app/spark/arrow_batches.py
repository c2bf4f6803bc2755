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

from tfos_app.spark.frames import numbered, quoted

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
    sizer = _Sizer()
    size = _sum([sizer.bytes_in(field.name, field.dataType) for field in frame.schema])
    row = f"struct({', '.join(frame.columns)}, true AS is_row)"
    rows = f"concat(array({row}), array_repeat(null, int({size} div {bytes_per_row})))"
    frame = frame.withColumns(sizer.unwrapped) if sizer.unwrapped else frame
    return frame.selectExpr(f"inline({rows})")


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


class _Sizer:
    def __init__(self) -> None:
        self.unwrapped: dict[str, Column] = {}
        """Columns that the sizes need, since SQL cannot look into a vector."""

    def bytes_in(self, value: str, kind: types.DataType, depth: int = 0) -> str:
        """Roughly, and never null. `depth` counts the arrays around it."""
        match kind:
            case types.StringType() | types.BinaryType():
                size = f"octet_length({value})"
            case types.UserDefinedType() if not depth:
                name = f"unwrapped{len(self.unwrapped)}"
                self.unwrapped[name] = functions.unwrap_udt(functions.expr(value))
                size = self.bytes_in(name, kind.sqlType())
            case types.UserDefinedType():
                size = f"length(string({value}))"
            case types.StructType():
                parts = [(f"({value}).{quoted(part.name)}", part.dataType) for part in kind]
                size = _sum([self.bytes_in(*part, depth) for part in parts])
            case types.MapType():
                lists = {"map_keys": kind.keyType, "map_values": kind.valueType}
                parts = [(f"{f}({value})", types.ArrayType(item)) for f, item in lists.items()]
                size = _sum([self.bytes_in(*part, depth) for part in parts])
            case types.ArrayType(elementType=item) if _is_fixed(item):
                size = f"size({value}) * {_VALUE_BYTES}L"
            case types.ArrayType(elementType=item):
                each = self.bytes_in(f"item{depth}", item, depth + 1)
                size = f"aggregate({value}, 0L, (total, item{depth}) -> total + {each})"
            case _:
                return f"{_VALUE_BYTES}L"
        # The size of a null array is -1 or null, by a setting.
        return f"(greatest({size}, 0L) + {_VALUE_BYTES})"


def _sum(terms: Sequence[str]) -> str:
    """As a shallow tree. A chain of a thousand would overflow Spark's stack."""
    if len(terms) < 2:
        return terms[0] if terms else "0L"
    return f"({_sum(terms[: len(terms) // 2])} + {_sum(terms[len(terms) // 2 :])})"
