"""The input pipeline, thread pools and loopback cluster that the peers are tuned with."""

import json
import os
import socket
from contextlib import ExitStack
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.workload import PIXELS


def shuffled_batches(images: np.ndarray, labels: np.ndarray, batch_size: int) -> tf.data.Dataset:
    """Endless batches from memory, in a new order on each pass."""
    all_images, all_labels = tf.constant(images), tf.constant(labels)

    def one_pass(_: Any) -> tf.data.Dataset:
        # One gather per pass costs far less than tf.data's shuffle and batch, which go row by row.
        order = tf.reshape(tf.random.shuffle(tf.range(len(labels))), (-1, batch_size))
        batches = tf.gather(all_images, order), tf.gather(all_labels, order)
        return tf.data.Dataset.from_tensor_slices(batches)

    return tf.data.Dataset.range(1).flat_map(one_pass).repeat()


def batch_signature(batch_size: int) -> tuple[tf.TensorSpec, tf.TensorSpec]:
    return tf.TensorSpec((batch_size, PIXELS), tf.uint8), tf.TensorSpec((batch_size,), tf.int32)


def size_thread_pools(intra_op: int, inter_op: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(intra_op)
    tf.config.threading.set_inter_op_parallelism_threads(inter_op)


def pin_to_core(index: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    # Affinity belongs to a thread, and importing TensorFlow has already started some.
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {cores[index % len(cores)]})


def loopback_cluster(**nodes_per_role: int) -> dict[str, list[str]]:
    with ExitStack() as held:  # every port stays taken until all are chosen, so none repeats

        def address() -> str:
            listener = held.enter_context(socket.create_server(("127.0.0.1", 0)))
            return f"127.0.0.1:{listener.getsockname()[1]}"

        return {role: [address() for _ in range(n)] for role, n in nodes_per_role.items()}


def export_tf_config(cluster: dict[str, list[str]], role: str, index: int) -> None:
    task = {"type": role, "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
