"""MNIST from a DataFrame to TFRecords, and back to a DataFrame whose schema is inferred."""

import itertools
from collections.abc import Callable

from pyspark.sql import DataFrame, SparkSession

from benchmarks import peers
from benchmarks.contenders import frames
from benchmarks.trial import Job, Outcome

Write = Callable[[DataFrame, str], None]
Read = Callable[[str], DataFrame]

CHECKSUM = "count(*), sum(xxhash64(id, cast(image as array<long>), label) % 1000003)"


def ours(job: Job) -> Outcome:
    import tfos_app as tfos

    with frames.local_session() as spark:
        return measure(
            job, spark, tfos.write_tfrecords, lambda uri: tfos.read_tfrecords(spark, uri)
        )


def dfutil(job: Job) -> Outcome:
    from benchmarks import loopback

    loopback.install()
    from tensorflowonspark.dfutil import loadTFRecords, saveAsTFRecords

    with frames.local_session({"spark.jars": str(peers.HADOOP_JAR)}) as spark:
        return measure(
            job, spark, saveAsTFRecords, lambda uri: loadTFRecords(spark.sparkContext, uri)
        )


def measure(job: Job, spark: SparkSession, write: Write, read: Read) -> Outcome:
    digits = frames.cached_digits(spark, job)
    uris = ((job.scratch / f"records-{n}").as_uri() for n in itertools.count())
    part = frames.warm_up_part(digits)
    write(part, warm := next(uris))
    if checksum(read(warm)) != checksum(part):
        raise RuntimeError("the rows that were read differ from those written")
    write_s = frames.seconds_of(lambda: write(digits, next(uris)), frames.SPAN_S)
    written = (job.scratch / "records-1").as_uri()
    read_s = frames.seconds_of(lambda: frames.consume(read(written)), frames.SPAN_S)
    rows = digits.count()
    return Outcome(rates={"write": rows / write_s, "read": rows / read_s})


def checksum(frame: DataFrame) -> tuple[int, ...]:
    return tuple(frame.selectExpr(f"struct({CHECKSUM})").first()[0])
