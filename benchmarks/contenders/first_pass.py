"""From Spark to the workers: what the rows add to a call whose nodes only count them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

import tfos_app as tfos
from benchmarks import workload
from benchmarks.contenders.frames import SPAN_S, seconds_of
from benchmarks.spark import session
from benchmarks.trial import WORKERS, Job, Outcome
from tfos_app.spark import internals
from tfos_app.spark.arrow_batches import small_arrow_batches

CHUNK_ROWS = 512


def ours(job: Job) -> Outcome:
    # Made here, so that the nodes need not import this module.
    def count_rows(ctx: tfos.Context) -> int:
        return sum(len(batch["label"]) for batch in ctx.batches(10_000))

    run = partial(tfos.run, cluster=tfos.Cluster(WORKERS), run_dir=job.scratch / "run")
    with digits(job) as frame:
        return rate_of(frame, lambda: sum(run(count_rows, frame).values.values()), partial(run, id))


def shuffle_alone(job: Job) -> Outcome:
    """The same way through Spark, with no key, order or cache: no such feed can be faster."""

    def by_turns(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for number, start in enumerate(range(0, len(batch), CHUNK_ROWS)):
                chunk = batch.slice(start, CHUNK_ROWS)
                payload = len(chunk).to_bytes(8) + chunk.serialize().to_pybytes()
                yield pa.record_batch({"b": [(number % WORKERS).to_bytes(8), payload]})

    def count_rows(payloads: Any) -> int:
        counts = payloads.barrier().mapPartitions(
            lambda each: [sum(int.from_bytes(payload[:8]) for payload in each)]
        )
        return sum(counts.collect())

    def shuffled(frame: DataFrame) -> int:
        with small_arrow_batches(frame.sparkSession):
            keyed = internals.java_bytes(frame.mapInArrow(by_turns, "b binary"))
        return count_rows(internals.partition_by(context, [keyed], WORKERS))

    with digits(job) as frame:
        context = frame.sparkSession.sparkContext
        return rate_of(
            frame, partial(shuffled, frame), lambda: count_rows(context.parallelize([], WORKERS))
        )


@contextmanager
def digits(job: Job) -> Iterator[DataFrame]:
    images, labels = workload.read_mnist(job.data)
    rows = [(image.tobytes(), int(label)) for image, label in zip(images, labels, strict=True)]
    with session(f"local[{WORKERS}]") as spark:
        rdd = spark.sparkContext.parallelize(rows, WORKERS)
        # A cache alone would leave the rows inside each task that the driver sends.
        yield spark.createDataFrame(rdd, "image binary, label int").localCheckpoint()


def rate_of(frame: DataFrame, count: Callable[[], int], idle: Callable[[], object]) -> Outcome:
    if (counted := count()) != (rows := frame.count()):
        raise RuntimeError(f"the workers got {counted} of {rows} rows")
    return Outcome(
        rates={"first pass": rows / (seconds_of(count, SPAN_S) - seconds_of(idle, SPAN_S / 2))}
    )
