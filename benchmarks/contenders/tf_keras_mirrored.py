"""`tf_keras` under MultiWorkerMirroredStrategy, with the data in each worker's memory."""

import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import tensorflow as tf
import tf_keras

from benchmarks import tf_setup, workload
from benchmarks.namespaces import on_two_hosts
from benchmarks.trial import BATCH_SIZE, WORKERS, Job, Outcome


def measure(job: Job) -> Outcome:
    cluster = tf_setup.loopback_cluster(worker=WORKERS)
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        chief, *_ = pool.map(partial(worker, job, cluster), range(WORKERS))
    return chief


def across_hosts(job: Job) -> Outcome:
    return on_two_hosts(f"{__name__}:own_share", job)


def worker(job: Job, cluster: dict[str, list[str]], index: int) -> Outcome:
    tf_setup.pin_to_core(index)
    tf_setup.export_tf_config(cluster, "worker", index)
    return own_share(job)


def own_share(job: Job) -> Outcome:
    index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    images, labels = workload.read_mnist(job.data)
    share = images[index::WORKERS], labels[index::WORKERS]
    return train(job, len(labels), partial(tf_setup.shuffled_batches, *share))


def train(job: Job, rows: int, batches: Callable[[int], tf.data.Dataset]) -> Outcome:
    """Train as the worker that `TF_CONFIG` names, on its own `batches(batch_size)`."""
    tf_setup.size_thread_pools(intra_op=1, inter_op=1)
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    # Every batch is full, so spare the collective that asks each step whether all still have data.
    strategy.extended.experimental_enable_get_next_as_optional = False
    with strategy.scope():
        model = workload.build_model(
            tf_keras,
            tf_keras.optimizers.legacy.Adam(),  # one fused kernel per variable
            steps_per_execution=workload.STEPS_PER_EXECUTION,
        )
    # The metrics are already summed over workers; the default spends two more collectives a step.
    model.distribute_reduction_method = "first"
    dataset = strategy.distribute_datasets_from_function(
        lambda _: batches(BATCH_SIZE // WORKERS),
        tf.distribute.InputOptions(experimental_fetch_to_device=False),
    )
    clock = workload.timed_fit(tf_keras, model, dataset, job.epochs, rows // BATCH_SIZE)
    if strategy.extended.should_checkpoint:
        model.save(job.scratch / "model.h5", include_optimizer=False)
    return Outcome(clock, rows, workload.accuracy(model, job.data))
