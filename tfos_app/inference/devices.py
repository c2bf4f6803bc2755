"""TensorFlow inside a Spark task."""

import contextlib
import os

import tensorflow as tf

from tfos_app import task_heap


def fit_to_task() -> None:
    """Keeps to the task's cores and GPUs. A reused worker stays as its first task set it."""
    from pyspark import TaskContext

    if (task := TaskContext.get()) is None:
        return
    task_heap.settle()
    # Several workers may share a GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if gpus := task.resources().get("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.addresses)
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(max(1, int(task.cpus())))
