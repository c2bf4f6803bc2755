"""No distribution at all: one Keras 3 process on both cores."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import keras

from benchmarks import tf_setup, workload
from benchmarks.trial import BATCH_SIZE, WORKERS, Job, Outcome


def measure(job: Job) -> Outcome:
    # Which is faster depends on the processor. Thread pools are sized once per process.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        outcomes = pool.map(partial(train, job), (True, False))
        return max(outcomes, key=lambda outcome: outcome.rows_per_s)


def train(job: Job, xla: bool) -> Outcome:
    # XLA gains from splitting a kernel over the cores, plain TensorFlow from running two at once.
    tf_setup.size_thread_pools(intra_op=WORKERS if xla else 1, inter_op=WORKERS)
    images, labels = workload.read_mnist(job.data)
    model = workload.build_model(
        keras,
        network=job.network,
        jit_compile=xla,
        steps_per_execution=workload.STEPS_PER_EXECUTION,
    )
    batches = tf_setup.shuffled_batches(images, labels, BATCH_SIZE)
    clock = workload.timed_fit(keras, model, batches, job.epochs, len(labels) // BATCH_SIZE)
    note = "XLA on" if xla else "XLA off"
    return Outcome(clock, len(labels), workload.accuracy(model, job.data), note)
