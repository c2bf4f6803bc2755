"""The columns of a Spark DataFrame, in the form that Arrow can carry."""

import contextlib
from collections.abc import Iterator, Sequence

from pyspark.sql import Column, DataFrame, SparkSession, functions
from pyspark.sql.types import UserDefinedType

from tfos_app.catalyst import as_block
from tfos_app.errors import SpecError
from tfos_app.feed.columns import require_columns

_BATCH_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"


def check_columns(frame: DataFrame, names: Sequence[str]) -> None:
    require_columns(names, frame.columns)
    if repeated := [name for name in names if frame.columns.count(name) > 1]:
        raise SpecError(f"the data has several columns named {repeated[0]!r}. Rename or drop one.")


def exact_column(frame: DataFrame, name: str) -> Column:
    """Whatever its name holds."""
    return frame["`" + name.replace("`", "``") + "`"]


def plain_column(frame: DataFrame, name: str) -> Column:
    """With a Spark ML vector as the struct inside it."""
    column = exact_column(frame, name)
    is_wrapped = isinstance(frame.schema[name].dataType, UserDefinedType)
    return functions.unwrap_udt(column) if is_wrapped else column


def column_for_python(frame: DataFrame, name: str) -> Column:
    """In the form that crosses fastest. Python reads it with `array_blocks.restored`."""
    return as_block(frame.sparkSession, plain_column(frame, name), frame.schema[name].dataType)


def numbered(frame: DataFrame) -> DataFrame:
    """Under numbered names, since Spark would parse a dot or a backtick in one."""
    return frame.toDF(*(f"c{n}" for n in range(len(frame.columns))))


@contextlib.contextmanager
def small_arrow_batches(spark: SparkSession) -> Iterator[None]:
    """For the queries that start inside: asks for batches that fit the processor's cache."""
    if spark.version.startswith("3.") or spark.conf.get(_BATCH_BYTES, None) is not None:
        yield
        return
    spark.conf.set(_BATCH_BYTES, 4 << 20)
    try:
        yield
    finally:
        spark.conf.unset(_BATCH_BYTES)


def select_for_python(frame: DataFrame, names: Sequence[str]) -> DataFrame:
    """Under the names that `numbered` gives."""
    return frame.select([column_for_python(frame, x).alias(f"c{n}") for n, x in enumerate(names)])
