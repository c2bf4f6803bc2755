"""What the contenders on DataFrames share: the same cached digits, and the same way to time."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from pyspark.sql import DataFrame, SparkSession

from benchmarks import workload
from benchmarks.spark import session
from benchmarks.trial import WORKERS, Job

PARTITIONS = 2 * WORKERS
WARM_UP_ROWS = 4000
# The JVM takes a dozen passes to settle, which is half a minute on slow cores.
SPAN_S = 40


def local_session(conf: dict[str, str] | None = None) -> SparkSession:
    return session(f"local[{WORKERS}]", {"spark.driver.memory": "3g"} | (conf or {}))


def cached_digits(spark: SparkSession, job: Job) -> DataFrame:
    """`id`, `image` as 784 integers, and `label`, held in the JVM."""
    images, labels = workload.read_mnist(job.data)

    def rows(ids: Iterator[int]) -> Iterator[tuple[Any, ...]]:
        return ((n, images[n].tolist(), int(labels[n])) for n in ids)

    rdd = spark.sparkContext.range(len(labels), numSlices=PARTITIONS).mapPartitions(rows)
    frame = spark.createDataFrame(rdd, "id long, image array<int>, label long", verifySchema=False)
    frame.cache().count()
    return frame


def warm_up_part(frame: DataFrame) -> DataFrame:
    return frame.where(f"id % {frame.count() // WARM_UP_ROWS} = 0")


def consume(frame: DataFrame) -> None:
    """Computes every column of every row."""
    frame.write.format("noop").mode("overwrite").save()


def seconds_of(action: Callable[[], object], span_s: float) -> float:
    """Repeats it for that long, and gives the median of the later half: the JVM warms slowly."""
    passes: list[float] = []
    while sum(passes) < span_s:
        began = time.perf_counter()
        action()
        passes.append(time.perf_counter() - began)
    return float(np.median(passes[len(passes) // 2 :]))
