"""tfos-app as a user gets it: local[2], default settings and default checkpoints."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import keras
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

import tfos_app as tfos
from benchmarks import workload
from benchmarks.namespaces import on_two_hosts
from benchmarks.spark import session
from benchmarks.trial import BATCH_SIZE, COPIES, ROOT, WORKERS, Job, Outcome, good_enough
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


def across_hosts(job: Job) -> Outcome:
    if job.network in workload.FEWER_ROWS:
        images, labels = workload.training_rows(job)
        rows = pa.table({"image": list(images), "label": labels})
        pq.write_table(rows, job.records / f"{job.network}.parquet")
    return on_two_hosts(f"{__name__}:joining", job)


def joining(job: Job) -> Outcome:
    if job.network not in workload.FEWER_ROWS:
        return train(job, (job.records / "train").as_uri(), ps=None)
    return train(job, (job.records / f"{job.network}.parquet").as_uri(), ps=None)


def submitted(job: Job) -> Outcome:
    """The main job, from its TFRecords."""
    model = job.scratch / "run" / "model.keras"
    seconds = workload.seconds_to_save(
        model,
        *("--master", MASTER, "--conf", "spark.ui.enabled=false", ROOT / "jobs/mnist_spark.py"),
        *("--images", job.records / "train", "--model", model.parent, "--ps", 0),
        *("--epochs", job.epochs, "--batch_size", BATCH_SIZE),
    )
    accuracy = workload.accuracy(tfos.load_model(model), job.data)
    return good_enough(Outcome(accuracy=accuracy, call_s=seconds))


def read(spark: SparkSession, folder: Path) -> Any:
    return tfos.read_tfrecords(spark, folder.as_uri())


def train(
    job: Job, data: Any, ps: int | None = 0, copies: int = 1, workers: Any = WORKERS, more: Any = ()
) -> Outcome:
    start = time.monotonic()
    result = tfos.fit(
        partial(build_model, job.network),
        data,
        x="image",
        y="label",
        epochs=job.epochs,
        batch_size=BATCH_SIZE,
        cluster=None if ps is None else tfos.Cluster(workers=workers, ps=ps),
        run_dir=(job.scratch / "run").as_uri(),
        callbacks=[workload.clock(keras), *more],
        verbose=False,
    )
    call_s = time.monotonic() - start
    rows = copies * len(workload.training_rows(job)[1])
    accuracy = workload.accuracy(result.load_model(), job.data)
    return Outcome(result.history["clock"], rows, accuracy, call_s=call_s)


def build_model(network: str) -> keras.Model:
    return workload.build_model(keras, network=network)
