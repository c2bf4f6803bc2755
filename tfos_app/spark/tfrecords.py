"""DataFrames to and from TFRecord files, with no jar. Tasks exchange Arrow batches with Spark."""

import logging
import pickle
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema, to_arrow_type

from tfos_app.data.folders.output import Mode, StagedOutput, is_dynamic, is_ignored
from tfos_app.data.folders.records import (
    EXAMPLE,
    SEQUENCE_EXAMPLE,
    RecordFiles,
    RecordWriter,
    ScanResult,
)
from tfos_app.data.folders.splits import Split, naming_file
from tfos_app.data.formats.array_blocks import restored_batch
from tfos_app.data.formats.arrow import check_names
from tfos_app.data.formats.tfrecord.feature import unwritable
from tfos_app.errors import SpecError
from tfos_app.spark import arrow_batches, frames, task_heap
from tfos_app.spark.session import PathLike, collect, resolve
from tfos_app.spark.task_errors import marking_errors, unmarking_errors
from tfos_app.spec import check_flag
from tfos_app.storage.settings import carried

_Batches = Iterable[pa.RecordBatch]

_OVERWRITE_MODE = "spark.sql.sources.partitionOverwriteMode"
_REPORT_SCHEMA = "report binary"
_NUMBERS = (types.IntegralType, types.BooleanType, types.FloatType, types.DoubleType)
_LEAVES = (*_NUMBERS, types.StringType, types.BinaryType)

_logger = logging.getLogger("tfos_app")


def read_tfrecords(
    spark: SparkSession,
    uri: PathLike | Sequence[PathLike],
    *,
    schema: types.StructType | str | None = None,
    record_type: str = EXAMPLE,
    skip_corrupt: bool = False,
    skipped: MutableMapping[str, int] | None = None,
) -> DataFrame:
    """Reads TFRecord files, plain or compressed, as a DataFrame.

    Args:
        spark: The session.
        uri: A file, a folder, a glob or a list of those. A folder such as `day=3` adds a column.
        schema: A `StructType` or DDL text. With none, the call reads every record once to infer
            it: a feature that always has one value is a scalar column, and any other an array.
        record_type: "raw" gives each record's bytes in the column `record`. Examples and
            SequenceExamples are told apart by content.
        skip_corrupt: Leaves damaged records out, with a warning.
        skipped: A dict that gets the number of those in each damaged file.

    Returns:
        The records in file order. A missing feature is null.

    Raises:
        SpecError: There are no such files, a record is damaged, or a value does not fit the schema.
        StorageError: The store failed.
    """
    check_flag("skip_corrupt", skip_corrupt)
    paths: Any = uri if isinstance(uri, list | tuple) else [uri]
    if not (uris := [resolve(spark, path) for path in paths]):
        raise SpecError("The list of paths is empty. Give a file, a folder or a glob.")
    files = RecordFiles(uris, record_type, skip_corrupt)
    indexes = spark.range(len(files.splits), numPartitions=files.tasks)
    columns = None if schema is None else _parsed(spark, schema)
    if columns is not None:
        files.check_schema(to_arrow_schema(columns))
    infer, scan = columns is None and not files.raw, ScanResult()
    if files.splits and (infer or skip_corrupt):
        _logger.info("Reading all %d files once, for their schema or damage", len(files.splits))
        task = carried(partial(_scan_task, files, infer))
        for report in _reports(indexes.mapInArrow(task, _REPORT_SCHEMA)):
            if isinstance(report, SpecError):
                raise report
            with naming_file(", ".join(uris)):
                scan.add(report)
    if scan.skipped:
        _logger.warning(scan.damage_report())
    if skipped is not None:
        skipped.update(dict(scan.skipped))
    if columns is None:
        columns = from_arrow_schema(files.infer_schema(scan))
    # Spark 3.5 drops the rows of a batch that has no column.
    read = columns if columns.names else from_arrow_schema(pa.schema({"absent": pa.int64()}))
    rows = indexes.mapInArrow(carried(partial(_read_task, files, to_arrow_schema(read))), read)
    return rows if columns.names else rows.select()


def write_tfrecords(
    df: DataFrame,
    uri: PathLike,
    *,
    overwrite: bool = False,
    mode: str | None = None,
    record_type: str = EXAMPLE,
    compression: str | None = None,
    partition_by: str | Sequence[str] = (),
    partition_overwrite_mode: str | None = None,
) -> None:
    """Writes each row as a record, and each partition that has rows as a file.

    Nothing appears, and nothing old is removed, until every partition is written.

    Args:
        df: Columns of numbers, booleans, strings, binary, arrays of those, or Spark ML vectors.
        uri: The folder to write.
        overwrite: Short for `mode="overwrite"`.
        mode: "error" (the default), "append", "overwrite" or "ignore", as in Spark.
        record_type: "example", "sequence_example" for arrays of arrays, or "raw" for one column
            of binary or string.
        compression: "gzip" or "zlib".
        partition_by: Columns that become folders.
        partition_overwrite_mode: With "dynamic" an overwrite replaces only the folders that `df`
            has rows for, and with "static" all of them. The default is the session's
            `spark.sql.sources.partitionOverwriteMode`.

    Raises:
        SpecError: A TFRecord cannot hold a column, or `mode` does not allow what is in the folder.
        StorageError: The store failed.
    """
    if df.isStreaming:
        raise SpecError("To write a stream, call write_tfrecords in writeStream.foreachBatch.")
    keys = [partition_by] if isinstance(partition_by, str) else list(partition_by)
    writer, save_mode = RecordWriter.of(record_type, compression, keys), Mode.of(mode, overwrite)
    if partition_overwrite_mode is None:
        partition_overwrite_mode = df.sparkSession.conf.get(_OVERWRITE_MODE)
    dynamic = is_dynamic(partition_overwrite_mode) and bool(keys)
    writable = _writable(df, writer)
    uri = resolve(df.sparkSession, uri)
    if is_ignored(uri, save_mode):
        return
    with StagedOutput(uri, save_mode, dynamic=dynamic) as output, unmarking_errors():
        task = carried(partial(_write_task, writer, output, df.columns))
        with arrow_batches.small_arrow_batches(df.sparkSession):
            parts = _reports(arrow_batches.map_batches(writable, task, _REPORT_SCHEMA))
        output.commit(parts)


def register_tfrecords(spark: SparkSession) -> None:
    """Makes `format("tfrecord")` work in a session's readers and writers.

    Args:
        spark: The session. Its default file system and store keys are taken as they are now.

    Raises:
        SpecError: Spark is older than 4.0.
    """
    if int(spark.version.partition(".")[0]) < 4:
        raise SpecError(
            f"Spark {spark.version} has no Python data sources, which came in 4.0. Use "
            "read_tfrecords and write_tfrecords."
        )
    from tfos_app.spark.data_source import source_for  # Spark 3.5 cannot import it

    spark.dataSource.register(source_for(spark))


def _scan_task(files: RecordFiles, infer: bool, indexes: _Batches) -> Iterator[pa.RecordBatch]:
    try:
        yield _report(files.scan(_chosen(files, indexes), infer=infer))
    except SpecError as error:  # reported, as Spark's retry cannot help
        yield _report(SpecError(str(error)))


def _read_task(
    files: RecordFiles, schema: pa.Schema, indexes: _Batches
) -> Iterator[pa.RecordBatch]:
    yield from files.read(_chosen(files, indexes), schema)


def _write_task(
    writer: RecordWriter, output: StagedOutput, names: Sequence[str], batches: _Batches
) -> Iterator[pa.RecordBatch]:
    task_heap.settle()
    with marking_errors():
        parts = writer.write(output, (restored_batch(batch, names) for batch in batches))
    yield from map(_report, parts)


def _chosen(files: RecordFiles, indexes: _Batches) -> list[Split]:
    task_heap.settle()
    return [files.splits[index] for batch in indexes for index in batch.column(0).to_pylist()]


def _report(value: object) -> pa.RecordBatch:
    return pa.record_batch({"report": [pickle.dumps(value)]})


def _reports(frame: DataFrame) -> list[Any]:
    return [pickle.loads(row.report) for row in collect(frame)]


def _parsed(spark: SparkSession, schema: object) -> types.StructType:
    try:
        parsed = spark.createDataFrame([], schema).schema if isinstance(schema, str) else schema
    except Exception as error:
        raise SpecError(f"Cannot parse the schema {schema!r}: {error}") from None
    if not isinstance(parsed, types.StructType):
        raise SpecError(
            f'schema must be a StructType or text such as "label int, image array<int>"; '
            f"got {schema!r}"
        )
    return parsed


def _writable(df: DataFrame, writer: RecordWriter) -> DataFrame:
    check_names(df.columns)
    check_names(writer.partition_by)
    frames.check_columns(df, writer.partition_by)
    stored = [field for field in df.schema if field.name not in writer.partition_by]
    for field in stored:
        _check_type(field, deepest=2 if writer.record_type == SEQUENCE_EXAMPLE else 1)
    writer.check(pa.schema([(field.name, to_arrow_type(field.dataType)) for field in stored]))
    plain = frames.numbered(df)
    if not writer.partition_by:
        return frames.select_for_python(plain, plain.columns)
    keys = {
        f"c{index}": _as_folder_name(plain[index], field)
        for index, field in enumerate(df.schema)
        if field.name in writer.partition_by
    }
    return frames.select_for_python(
        plain.withColumns(keys).sortWithinPartitions(*keys), plain.columns
    )


def _check_type(field: types.StructField, deepest: int) -> None:
    leaf, depth = field.dataType, 0
    while isinstance(leaf, types.ArrayType):
        leaf, depth = leaf.elementType, depth + 1
    is_vector = field.dataType.simpleString() == "vector"
    if not (is_vector or (isinstance(leaf, _LEAVES) and depth <= deepest)):
        raise unwritable(field.name, field.dataType.simpleString())


def _as_folder_name(column: Column, field: types.StructField) -> Column:
    if not isinstance(field.dataType, types.AtomicType) or not field.name:
        raise SpecError(
            f"Column {field.name!r} ({field.dataType.simpleString()}) cannot name a folder. "
            "Partition by a named column of numbers, strings or dates."
        )
    return column.cast("string")
