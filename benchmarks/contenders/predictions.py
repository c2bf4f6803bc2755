"""Scoring a cached DataFrame with a saved Keras model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, FloatType

import tfos_app as tfos
from benchmarks import workload
from benchmarks.contenders import frames
from benchmarks.trial import BATCH_SIZE, Job, Outcome

# Arrow hands a function at most 10,000 rows.
BATCH_SIZES = (256, 1024, 4096, 10_000)
CORRECT = "avg(int(array_position(prediction, array_max(prediction)) - 1 = label))"

Scoring = Callable[[DataFrame], DataFrame]


def save_model(job: Job) -> None:
    model = workload.build_model(keras)
    model.fit(*workload.read_mnist(job.data), batch_size=BATCH_SIZE, verbose=0)
    job.records.mkdir(exist_ok=True)
    model.save(job.records / "model.keras")


def ours(job: Job) -> Outcome:
    return measure(job, {"": partial(tfos.predict, job.records / "model.keras", x="image")})


def sparks_own(job: Job) -> Outcome:
    def scoring(batch_size: int) -> Scoring:
        function = predict_batch_udf(
            partial(load_function, str(job.records / "model.keras")),
            return_type=ArrayType(FloatType()),
            batch_size=batch_size,
            input_tensor_shapes=[[workload.PIXELS]],
        )
        return lambda frame: frame.withColumn("prediction", function("image"))

    return measure(job, {f"batches of {size:,}": scoring(size) for size in BATCH_SIZES})


def load_function(path: str) -> Callable[[np.ndarray], Any]:
    """Tuned: one thread, and none of the data pipeline that `model.predict` builds for a call."""
    if not tf.config.threading.get_intra_op_parallelism_threads():
        tf.config.threading.set_intra_op_parallelism_threads(1)
    model = keras.saving.load_model(path)
    return lambda images: model.predict_on_batch(images.astype(np.float32))


def measure(job: Job, ways: dict[str, Scoring]) -> Outcome:
    """The fastest way."""
    with frames.local_session() as spark:
        digits, outcomes = frames.cached_digits(spark, job), []
        span_s = frames.SPAN_S * (1 + len(ways)) / 2 / len(ways)
        for note, scoring in ways.items():
            accuracy = scoring(digits).selectExpr(CORRECT).first()[0]
            seconds = frames.seconds_of(lambda s=scoring: frames.consume(s(digits)), span_s)
            rates = {"predict": digits.count() / seconds}
            outcomes.append(Outcome(accuracy=accuracy, note=note, rates=rates))
        return max(outcomes, key=lambda outcome: outcome.rates["predict"])
