"""`tf_keras` under ParameterServerStrategy: a coordinator, one ps and two workers."""

import multiprocessing

import tensorflow as tf
import tf_keras

from benchmarks import tf_setup, workload
from benchmarks.trial import BATCH_SIZE, WORKERS, Job, Outcome

INTER_OP_THREADS = 2  # the strategy hangs with one


def measure(job: Job) -> Outcome:
    cluster = tf_setup.loopback_cluster(ps=1, worker=WORKERS)
    spawn = multiprocessing.get_context("spawn")
    for role, addresses in cluster.items():
        for index in range(len(addresses)):
            spawn.Process(target=serve, args=(cluster, role, index), daemon=True).start()
    return coordinate(job, cluster)


def serve(cluster: dict[str, list[str]], role: str, index: int) -> None:
    tf_setup.size_thread_pools(intra_op=1, inter_op=INTER_OP_THREADS)
    tf.distribute.Server(cluster, job_name=role, task_index=index, protocol="grpc").join()


def coordinate(job: Job, cluster: dict[str, list[str]]) -> Outcome:
    tf_setup.size_thread_pools(intra_op=1, inter_op=INTER_OP_THREADS)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster), rpc_layer="grpc"
    )
    with tf.distribute.ParameterServerStrategy(resolver).scope():
        model = workload.build_model(
            tf_keras,
            tf_keras.optimizers.legacy.Adam(),
            steps_per_execution=workload.STEPS_PER_EXECUTION,
        )
    images, labels = workload.read_mnist(job.data)
    batches = tf_keras.utils.experimental.DatasetCreator(
        lambda _: tf_setup.shuffled_batches(images, labels, BATCH_SIZE)
    )
    clock = workload.timed_fit(tf_keras, model, batches, job.epochs, len(labels) // BATCH_SIZE)
    return Outcome(clock, len(labels), workload.accuracy(model, job.data))
