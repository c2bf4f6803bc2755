"""The columns of a Spark DataFrame, in the form that Arrow can carry."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, SparkSession, functions, types
from pyspark.sql.pandas.types import to_arrow_type

from tfos_app import storage
from tfos_app.data.columns import Unfit, require_columns
from tfos_app.data.formats.array_blocks import FIELD_PREFIX
from tfos_app.data.selection import Selection
from tfos_app.errors import SpecError
from tfos_app.spark import internals
from tfos_app.spark.session import is_data_frame

# Java's word for the type, its code for an array of those, Arrow's word, and the bytes of one.
_NUMBERS: dict[types.DataType, tuple[str, str, str, int]] = {
    types.ByteType(): ("Byte", "[B", "int8", 1),
    types.ShortType(): ("Short", "[S", "int16", 2),
    types.IntegerType(): ("Int", "[I", "int32", 4),
    types.LongType(): ("Long", "[J", "int64", 8),
    types.FloatType(): ("Float", "[F", "float32", 4),
    types.DoubleType(): ("Double", "[D", "float64", 8),
}
# Any value gives the right answer, and a rare one gives it sooner.
_RARE = -113
_FEWEST_IN_A_BUNDLE = 32
# Spark generates no code for this. Code for each of many columns takes seconds to compile.
_INTERPRETED = "transform_values(map(0, 0), (k, v) -> {})[0]"

_logger = logging.getLogger("tfos_app")


def check_columns(frame: DataFrame, names: Sequence[str]) -> None:
    require_columns(names, frame.columns)
    counts = Counter(frame.columns)
    if repeated := [name for name in names if counts[name] > 1]:
        raise SpecError(f"the data has several columns named {repeated[0]!r}. Rename or drop one.")


def source_columns(frame: DataFrame, selection: Selection) -> list[str]:
    """Those that `selection` reads. It refuses what their types show to be unfit."""
    check_columns(frame, names := selection.sources_in(frame.columns))
    kinds = {field.name: field.dataType for field in frame.schema}
    empty = {name: _empty_column(name, kinds[name]) for name in names}
    selection.check_types(empty)
    return [name for name in names if not isinstance(empty[name], Unfit)]


def arrow_types(frame: DataFrame, names: Sequence[str]) -> pa.Schema:
    """Of some of its `source_columns`."""
    kinds = {field.name: field.dataType for field in frame.schema}
    empty: dict[str, Any] = {name: _empty_column(name, kinds[name]) for name in names}
    return pa.schema({name: column.type for name, column in empty.items()})


def _empty_column(name: str, kind: types.DataType) -> pa.Array | Unfit:
    if isinstance(kind, types.YearMonthIntervalType):
        return pa.nulls(0, pa.int32())
    try:
        return pa.nulls(0, _arrow_type(kind))
    except (TypeError, PySparkException):
        return Unfit(
            f"column {name!r} has type {kind.simpleString()}, which cannot be fed. Cast it to a "
            "number, a string, bytes, a date, a timestamp or an array of those, or drop it.",
            0,
        )


def _arrow_type(kind: types.DataType) -> pa.DataType:
    match kind:
        case types.UserDefinedType():
            return _arrow_type(kind.sqlType())
        case types.ArrayType():
            return pa.list_(_arrow_type(kind.elementType))
        case types.MapType():
            return pa.map_(_arrow_type(kind.keyType), _arrow_type(kind.valueType))
        case types.StructType() if len(set(kind.names)) == len(kind):
            return pa.struct([(field.name, _arrow_type(field.dataType)) for field in kind])
        case types.StructType() | types.YearMonthIntervalType():
            raise TypeError(kind)
        case types.TimestampType():
            return pa.timestamp("us", "UTC")
    return to_arrow_type(kind)


def exact_column(frame: DataFrame, name: str) -> Column:
    """Whatever its name holds."""
    return frame[_quoted(name)]


def plain_column(frame: DataFrame, name: str) -> Column:
    """With a Spark ML vector as the struct inside it, and months as Parquet has them."""
    column = exact_column(frame, name)
    if isinstance(kind := frame.schema[name].dataType, types.YearMonthIntervalType):
        return column.cast("interval month").cast("int")
    return functions.unwrap_udt(column) if isinstance(kind, types.UserDefinedType) else column


def column_for_python(frame: DataFrame, name: str) -> Column:
    """In the form that crosses fastest. Python reads it with `array_blocks.restored`."""
    return _as_block(frame.sparkSession, plain_column(frame, name), frame.schema[name].dataType)


def numbered(frame: DataFrame) -> DataFrame:
    """Under numbered names, since Spark would parse a dot or a backtick in one."""
    return frame.toDF(*(f"c{n}" for n in range(len(frame.columns))))


def select_for_python(frame: DataFrame, names: Sequence[str]) -> DataFrame:
    """Under the names that `numbered` gives."""
    # By name, since each Column costs many calls to the JVM, and a table may have thousands.
    chosen = numbered(frame.select([*map(_quoted, names)]))
    special = types.ArrayType | types.UserDefinedType | types.YearMonthIntervalType
    fields = [field.name for field in chosen.schema if isinstance(field.dataType, special)]
    changed = {name: column_for_python(chosen, name) for name in fields}
    return chosen.withColumns(changed) if changed else chosen


def select_bundled(frame: DataFrame, names: Sequence[str]) -> tuple[DataFrame, list[list[str]]]:
    """As `select_for_python`, but many columns of one numeric type cross as one array.

    Spark plans, compiles and measures each column by itself. Python reads the result with
    `array_blocks.unbundled`, and with the names in each of its columns, which this gives too.
    """
    # Types go by their classes, since Spark 3 cannot hash that of a vector.
    fields = {field.name: (f"c{n}", type(field.dataType)) for n, field in enumerate(frame.schema)}
    counts = Counter(fields[name][1] for name in names)
    bundled = {kind for kind in map(type, _NUMBERS) if counts[kind] >= _FEWEST_IN_A_BUNDLE}
    members: dict[object, list[str]] = {}
    for name in names:
        members.setdefault(kind if (kind := fields[name][1]) in bundled else name, []).append(name)
    bundles = [*members.values()]
    if len(bundles) == len(names):
        return select_for_python(frame, names), bundles
    listed = (", ".join(fields[name][0] for name in bundle) for bundle in bundles)
    texts = [_INTERPRETED.format(f"array({each})") if "," in each else each for each in listed]
    chosen = numbered(numbered(frame).selectExpr(*texts))
    return select_for_python(chosen, chosen.columns), bundles


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _as_block(spark: SparkSession, column: Column, kind: types.DataType) -> Column:
    """Sends an array of numbers as one block of bytes, if this Spark has the means.

    Spark copies an array to Arrow value by value, which for images and embeddings costs more than
    all the work in Python.
    """
    jvm = internals.jvm_of(spark)
    if jvm is None or not isinstance(kind, types.ArrayType) or kind.elementType not in _NUMBERS:
        return column
    java_name, array_code, arrow_name, size = _NUMBERS[kind.elementType]
    try:
        block = internals.array_bytes(spark, column, java_name, array_code, size)
    except (Py4JError, TypeError) as error:
        _logger.debug("Arrays go to Python value by value, as this Spark differs: %s", error)
        return column
    fields = [block.alias(name := FIELD_PREFIX + arrow_name)]
    if not kind.containsNull:
        return functions.when(column.isNotNull(), functions.struct(*fields))
    whole = functions.struct(*fields, functions.lit(None).cast(kind).alias("list"))
    with_gaps = functions.struct(
        functions.lit(None).cast("binary").alias(name), column.alias("list")
    )
    is_whole = _has_no_null(column, kind.elementType)
    return functions.when(column.isNotNull(), functions.when(is_whole, whole).otherwise(with_gaps))


def _has_no_null(array: Column, item: types.DataType) -> Column:
    """A search that fails gives null if it met one. `exists` would be interpreted, and slow."""
    rare = functions.lit(_RARE).cast(item)
    # Spark 3's own `array_remove` takes no column as the value.
    others = functions.call_function("array_remove", array, rare)
    is_plain = functions.array_contains(array, rare).eqNullSafe(False)
    return is_plain | functions.array_contains(others, rare).isNotNull()


def is_reached_by_tasks(data: Any, uri: str) -> bool:
    """`data` is a DataFrame or an RDD. On another host, a local path may be another file."""
    if not storage.is_local(uri):
        return True
    if is_data_frame(data):
        return str(data.sparkSession.conf.get("spark.master", "")).startswith("local")
    return hasattr(data, "mapPartitions") and bool(data.context.master.startswith("local"))
