"""The limit: two pinned processes that each train a model of their own on half of every batch.

They loop in the graph as tfos-app does, with no supervision, logs or checkpoints.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from benchmarks import workload
from benchmarks.trial import BATCH_SIZE, WORKERS, Job, Outcome
from tfos_app.node.process import FOR_A_STEADY_HEAP

ROWS = BATCH_SIZE // WORKERS
TRIAL_STEPS = 100


def measure(job: Job) -> Outcome:
    threads = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")
    os.environ.update(FOR_A_STEADY_HEAP | dict.fromkeys(threads, "1"))
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        outcomes = list(pool.map(partial(worker, job), range(WORKERS)))
    return min(outcomes, key=lambda outcome: outcome.rows_per_s)


def worker(job: Job, index: int) -> Outcome:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[index]})
    import keras
    import tensorflow as tf

    from tfos_app.training.steps import StepLoop

    images, labels = workload.read_mnist(job.data)
    own = np.arange(index, len(labels), WORKERS)
    model = workload.build_model(keras, network=job.network)

    def step(columns: dict, _: object) -> dict:
        model.train_step((tf.cast(columns["image"], tf.float32), columns["label"]))
        return {}

    def run(loop: StepLoop, rows: np.ndarray) -> float:
        began, starts = time.perf_counter(), np.arange(0, len(rows), ROWS)
        loop({"image": images[rows], "label": labels[rows]}, starts, starts + ROWS, starts * 1.0)
        return time.perf_counter() - began

    sample = {"image": images[:1].copy(), "label": labels[:1].copy()}
    step({name: tf.constant(values) for name, values in sample.items()}, None)
    steps = {"XLA off": step, "XLA on": tf.function(step, jit_compile=True, autograph=False)}
    loops = {note: StepLoop(each, sample) for note, each in steps.items()}
    note = min(loops, key=lambda n: min(run(loops[n], own[: TRIAL_STEPS * ROWS]) for _ in range(3)))
    clock = []
    for _ in range(job.epochs):
        run(loops[note], np.random.permutation(own))
        clock.append(time.time())
    return Outcome(clock, len(labels), workload.accuracy(model, job.data), note)
