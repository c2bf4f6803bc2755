"""The data path on Spark: partitions the rows, and shuffles each chunk to the task of its node.

`RDD.partitionBy` would pass every chunk through one more Python worker, only to put its key in
front of it, and hold dozens at a time. So the partitioning tasks write, by turns, a task's number
and a pickled chunk, and the shuffle leaves both as bytes.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, starmap
from typing import Any

import pyarrow as pa
from pyspark import RDD, SparkContext, TaskContext
from pyspark.sql import DataFrame, functions

from tfos_app.data.columns import Array, Batch
from tfos_app.data.feed.partition import Part, Partitioner, Summary, grouped, with_origins
from tfos_app.data.formats.array_blocks import unbundled
from tfos_app.data.objects import batches_from_rows
from tfos_app.data.sources import Source
from tfos_app.spark import internals, task_heap
from tfos_app.spark.arrow_batches import map_batches, small_arrow_batches
from tfos_app.spark.frames import select_bundled, source_columns
from tfos_app.spark.session import count_cores
from tfos_app.spark.task_errors import marking_errors

# Each task costs a round with a Python worker, whatever it holds.
_TASKS_PER_CORE = 8
# From half a region on, Java's collector handles an array apart, and at a high cost.
_CHUNK_BYTES = 448 << 10
_ROW_SCHEMA = "task long, payload binary"

_Form = Callable[[bytes, bytes], pa.RecordBatch]


@dataclass(frozen=True)
class ToTasks:
    """The payloads of a launch. Each is a pickled `Part`."""

    sources: Sequence[Source]

    def enter_thread(self) -> None:
        # A job has one set of settings. Those of the training data's session win.
        for source in reversed(self.sources):
            if not isinstance(source.data, RDD):
                internals.pass_on_settings(source.data.sparkSession)

    def as_rdd(self, context: SparkContext, task_of: Sequence[int]) -> RDD[bytes]:
        """They stream to their task one by one, where Arrow would batch thousands."""
        keyed = [_keyed(source, task_of) for source in self.sources]
        return internals.partition_by(context, keyed, max(task_of) + 1)

    def as_frames(self, task_of: Sequence[int]) -> list[DataFrame]:
        """For Spark Connect, which has no RDD."""
        return [_mapped(each, task_of, _as_row, _ROW_SCHEMA) for each in self.sources]


def _keyed(source: Source, task_of: Sequence[int]) -> Any:
    """A Java RDD of byte arrays."""
    if isinstance(source.data, RDD):
        split = partial(_split_rows, source.partitioner, task_of)
        return internals.java_bytes(source.data.mapPartitions(split))
    columns = source.partitioner.selection.sources_in(source.data.columns)
    with small_arrow_batches(source.data.sparkSession, len(columns)):
        return internals.java_bytes(_mapped(source, task_of, _by_turns, "b binary"))


def _mapped(source: Source, task_of: Sequence[int], form: _Form, schema: str) -> DataFrame:
    names = source_columns(source.data, source.partitioner.selection)
    frame, bundles = select_bundled(source.data, names)
    # Numbered first, since `coalesce` may join partitions that are not neighbours.
    frame = frame.withColumn("origin", functions.monotonically_increasing_id())
    # Connect shows progress only when a task ends, so there they must stay short.
    if internals.jvm_of(spark := frame.sparkSession) is not None:
        frame = frame.coalesce(_TASKS_PER_CORE * max(count_cores(spark), len(task_of)))
    return map_batches(
        frame, partial(_split_arrow, source.partitioner, names, bundles, task_of, form), schema
    )


def _by_turns(key: bytes, payload: bytes) -> pa.RecordBatch:
    return pa.record_batch({"b": pa.array([key, payload], pa.binary())})


def _as_row(key: bytes, payload: bytes) -> pa.RecordBatch:
    return pa.record_batch({"task": [int.from_bytes(key)], "payload": [payload]})


def _split_arrow(
    partitioner: Partitioner,
    names: Sequence[str],
    bundles: Sequence[Sequence[str]],
    task_of: Sequence[int],
    form: _Form,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    def arrays(batch: pa.RecordBatch) -> tuple[Batch, Array]:
        *columns, origins = batch.columns
        found = unbundled(columns, bundles)
        return partitioner.reading.read({name: found[name] for name in names}), origins.to_numpy()

    yield from starmap(form, _split(partitioner, task_of, map(arrays, filter(len, batches))))


def _split_rows(
    partitioner: Partitioner, task_of: Sequence[int], rows: Iterable[Any]
) -> Iterator[bytes]:
    task = TaskContext.get()
    assert task is not None
    batches = with_origins(task.partitionId(), batches_from_rows(rows, partitioner.selection))
    return chain.from_iterable(_split(partitioner, task_of, batches))


def _split(
    partitioner: Partitioner, task_of: Sequence[int], batches: Iterable[tuple[Batch, Array]]
) -> Iterator[tuple[bytes, bytes]]:
    task_heap.settle()
    with marking_errors():
        for part in partitioner.split(batches):
            for worker, own in _by_worker(partitioner, part):
                key = task_of[worker].to_bytes(8, "big")  # a Java long
                yield key, pickle.dumps(own, pickle.HIGHEST_PROTOCOL)


def _by_worker(partitioner: Partitioner, part: Part) -> Iterator[tuple[int, Part]]:
    """By their keys, so that rows go the same way if Spark computes them again in another order."""
    if isinstance(part, Summary):
        yield min(part.rows_by_piece) % partitioner.workers, part
        return
    for worker, indices in grouped(partitioner.sorters_of(part.rows.keys)):
        for rows in part.rows.pieces(_CHUNK_BYTES, indices):
            yield worker, replace(part, rows=rows)
