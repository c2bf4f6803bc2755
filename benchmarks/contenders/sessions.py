"""What a session costs: a later small fit, a fit through Spark Connect, and lost workers."""

import contextlib
import itertools
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from statistics import median

import keras
import psutil
from pyspark.sql import SparkSession

import tfos_app as tfos
from benchmarks import memory
from benchmarks.contenders.ours import MASTER, read, train
from benchmarks.spark import QUIET, session
from benchmarks.trial import WORKERS, Job, Outcome, good_enough

CALLS = 7
KILL_EVERY_S = 60
START_S = 15


def timed(call) -> Outcome:
    """The first call is not counted."""
    seconds = []
    for _ in range(1 + CALLS):
        began = time.monotonic()
        call()
        seconds.append(time.monotonic() - began)
    return Outcome(call_s=median(seconds[1:]))


def importing(job: Job) -> Outcome:
    command = [sys.executable, "-c", "import keras"]
    return timed(partial(subprocess.run, command, check=True, capture_output=True))


def small_model() -> keras.Model:
    layers = [keras.layers.Dense(16, "relu"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model


def later_fit(job: Job) -> Outcome:
    def fit() -> None:
        run_dir = job.scratch / str(next(numbers))
        tfos.fit(small_model, rows, x="x", y="y", cluster=tfos.Cluster(WORKERS), run_dir=run_dir)

    with session(MASTER) as spark:
        columns = "array(id / 500, sin(id)) as x", "cast(id > 250 as int) as y"
        rows, numbers = spark.range(500).selectExpr(*columns), itertools.count()
        return timed(fit)


def classic(job: Job) -> Outcome:
    with session(MASTER) as spark:
        return good_enough(train(job, read(spark, job.records / "train")))


def connect(job: Job) -> Outcome:
    with SparkSession.builder.remote(MASTER).config(map=QUIET).getOrCreate() as spark:
        return good_enough(train(job, read(spark, job.records / "train")))


class StopAt(keras.callbacks.Callback):
    """The same number of kills on a processor of any speed."""

    def __init__(self, moment: float) -> None:
        super().__init__()
        self._moment = moment

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.model.stop_training = time.time() > self._moment


def undisturbed(job: Job, minutes: int = 1) -> Outcome:
    stop = StopAt(time.time() + START_S + 60 * minutes)
    with session(MASTER) as spark:
        return train(job, read(spark, job.records / "train"), workers=(1, WORKERS), more=[stop])


def disturbed(job: Job) -> Outcome:
    def kill_workers() -> None:
        time.sleep(0.75 * KILL_EVERY_S)
        while True:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if memory.role_of(words := process.cmdline()) and "worker:1" in " ".join(words):
                        process.kill()
                        kills.append(time.monotonic())
            time.sleep(KILL_EVERY_S)

    kills: list[float] = []
    threading.Thread(target=kill_workers, daemon=True).start()
    outcome = undisturbed(job, minutes=2)
    if not kills:
        raise RuntimeError("no worker was killed")
    return replace(outcome, note=f"{len(kills)} kills in {outcome.steady_s:.0f} s")
