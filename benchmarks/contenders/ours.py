"""tfos-app as a user gets it: local[2], default settings and default checkpoints."""

import time
from pathlib import Path
from typing import Any

import keras
from pyspark.sql import SparkSession

import tfos_app as tfos
from benchmarks import workload
from benchmarks.spark import session
from benchmarks.trial import BATCH_SIZE, COPIES, WORKERS, Job, Outcome
from tfos_app.mnist.writing import convert

MASTER = f"local[{WORKERS}]"


def write_records(job: Job) -> None:
    with session(MASTER) as spark:
        convert(spark, str(job.data), job.records.as_uri())


def write_enlarged_records(job: Job) -> None:
    with session(MASTER) as spark:
        rows = read(spark, job.records / "train")
        pixel = rows.schema["image"].dataType.elementType.simpleString()
        # The corner pixel is blank in all of MNIST; the copy's number there makes rows distinct.
        image = f"concat(array(cast(copy as {pixel})), slice(image, 2, {workload.PIXELS - 1}))"
        copies = rows.selectExpr("*", f"explode(sequence(0, {COPIES - 1})) as copy")
        enlarged = copies.selectExpr(f"{image} as image", "label")
        tfos.write_tfrecords(enlarged, (job.records / "enlarged").as_uri())


def synchronous(job: Job) -> Outcome:
    with session(MASTER) as spark:
        return train(job, read(spark, job.records / "train"))


def asynchronous(job: Job) -> Outcome:
    with session(MASTER) as spark:
        return train(job, read(spark, job.records / "train"), ps=1)


def enlarged(job: Job) -> Outcome:
    with session(MASTER) as spark:
        return train(job, read(spark, job.records / "enlarged"), copies=COPIES)


def from_files(job: Job) -> Outcome:
    with session(MASTER):
        return train(job, (job.records / "train").as_uri())


def read(spark: SparkSession, folder: Path) -> Any:
    return tfos.read_tfrecords(spark, folder.as_uri())


def train(job: Job, data: Any, ps: int = 0, copies: int = 1) -> Outcome:
    start = time.monotonic()
    result = tfos.fit(
        build_model,
        data,
        x="image",
        y="label",
        epochs=job.epochs,
        batch_size=BATCH_SIZE,
        cluster=tfos.Cluster(workers=WORKERS, ps=ps),
        run_dir=(job.scratch / "run").as_uri(),
        callbacks=[workload.clock(keras)],
        verbose=False,
    )
    call_s = time.monotonic() - start
    rows = copies * len(workload.read_mnist(job.data)[1])
    accuracy = workload.accuracy(result.load_model(), job.data)
    return Outcome(result.history["clock"], rows, accuracy, call_s=call_s)


def build_model() -> keras.Model:
    return workload.build_model(keras)
