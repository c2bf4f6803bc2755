"""DataFrames to and from TFRecord files of Examples, with no jar.

Spark, Arrow and NumPy are imported inside the functions, which keeps `import tfos_app` quick.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from tfos_app.errors import SpecError
from tfos_app.task_errors import unmarking_errors

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame, SparkSession
    from pyspark.sql.types import StructField

    from tfos_app.formats.files import Split

# A partition per file up to this many; past it, small files share partitions of this size.
_FILE_PARTITIONS = 64
_PARTITION_BYTES = 32 << 20


def read_tfrecords(spark: SparkSession, uri: str) -> DataFrame:
    """The Examples in a file or under a folder, in file order, with columns sorted by name.

    The call reads every record once, to infer the schema and to find damage. A feature that
    always has one value is a scalar column, any other is an array, and a missing one is null.
    """
    import pyarrow as pa
    from pyspark.sql.pandas.types import from_arrow_schema
    from pyspark.sql.types import StructType

    from tfos_app.formats import tasks
    from tfos_app.session import collect, resolve
    from tfos_app.storage.settings import carried

    uri = resolve(spark, uri)
    splits = _tfrecord_splits(uri)
    if not splits:
        return spark.range(0).select()
    by_size = sum(split.size for split in splits) // _PARTITION_BYTES
    partitions = min(len(splits), max(_FILE_PARTITIONS, by_size))
    indexes = spark.range(len(splits), numPartitions=partitions)
    survey = carried(partial(tasks.survey_task, splits))
    reports = collect(indexes.mapInArrow(survey, tasks.REPORT_SCHEMA))
    schema = tasks.merge_surveys(uri, (row.report for row in reports))
    # Spark 3.5 drops the rows of a batch that has no column.
    read = schema if schema.names else pa.schema({"absent": pa.int64()})
    columns: StructType = from_arrow_schema(read)
    rows = indexes.mapInArrow(carried(partial(tasks.read_task, splits, read)), columns)
    return rows if schema.names else rows.select()


def write_tfrecords(df: DataFrame, uri: str, *, overwrite: bool = False) -> None:
    """Writes each row as an Example, and each partition that has rows as a file under `uri`.

    Nothing appears, and nothing old is removed, until every partition is written.
    """
    from tfos_app.formats import tasks
    from tfos_app.formats.output import StagedOutput
    from tfos_app.session import collect, resolve
    from tfos_app.storage.settings import carried

    writable = _writable(df)
    uri = resolve(df.sparkSession, uri)
    with StagedOutput(uri, overwrite=overwrite) as output, unmarking_errors():
        task = carried(partial(tasks.write_task, output, df.columns))
        reports = collect(writable.mapInArrow(task, tasks.REPORT_SCHEMA))
        output.commit([row.report for row in reports])


def _tfrecord_splits(uri: str) -> list[Split]:
    from tfos_app import storage
    from tfos_app.formats.files import data_files, plan_splits
    from tfos_app.formats.output import SUCCESS_MARKER

    is_finished = storage.is_dir(uri) and storage.exists(storage.join(uri, SUCCESS_MARKER))
    if is_finished and not data_files(uri):
        return []  # what an empty DataFrame writes
    splits = plan_splits(uri, 1)
    if splits[0].format == "Parquet":
        raise SpecError(f"{uri} holds Parquet, not TFRecords. Read it with spark.read.parquet.")
    return splits


def _writable(df: DataFrame) -> DataFrame:
    """The columns under plain names, since Spark would parse a dot or a backtick in a name."""
    from tfos_app.formats.example import check_names

    check_names(df.columns)
    plain = df.toDF(*(f"c{index}" for index in range(len(df.columns))))
    return plain.select(
        [_writable_column(plain[i], field).alias(f"c{i}") for i, field in enumerate(df.schema)]
    )


def _writable_column(column: Column, field: StructField) -> Column:
    from pyspark.sql import functions, types

    from tfos_app.formats.feature import unwritable

    column_type = field.dataType
    if isinstance(column_type, types.UserDefinedType) and column_type.simpleString() == "vector":
        from pyspark.ml.functions import vector_to_array

        return functions.when(column.isNotNull(), vector_to_array(column, "float32"))
    item = column_type.elementType if isinstance(column_type, types.ArrayType) else column_type
    numbers = (types.IntegralType, types.BooleanType, types.FloatType, types.DoubleType)
    if not isinstance(item, (*numbers, types.StringType, types.BinaryType)):
        raise unwritable(field.name, column_type.simpleString())
    return column
