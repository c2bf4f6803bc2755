"""Steps that loop in the graph as a worker's do, with no exchange, supervision or checkpoints."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from benchmarks.trial import BATCH_SIZE, WORKERS
from tfos_app.cluster.node.process import FOR_A_STEADY_HEAP

T = TypeVar("T")

ROWS = BATCH_SIZE // WORKERS


def on_own_cores(work: Callable[[int], T], count: int) -> list[T]:
    """`work(index)` in fresh processes, each set up as a worker with one core is."""
    threads = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")
    os.environ.update(FOR_A_STEADY_HEAP | dict.fromkeys(threads, "1"))
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(partial(_pinned, work), range(count)))


def _pinned(work: Callable[[int], T], index: int) -> T:
    # Before TensorFlow is imported, so that its threads stay on that core too.
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[index]})
    return work(index)


def training_step(model: Any) -> Callable[..., dict]:
    import tensorflow as tf

    def step(columns: dict[str, Any], _: object) -> dict:
        model.train_step((tf.cast(columns["image"], tf.float32), columns["label"]))
        return {}

    return step


def loops(step: Callable[..., dict], sample: dict[str, np.ndarray]) -> dict[str, Any]:
    import tensorflow as tf

    from tfos_app.training.step.loop import StepLoop, gains_from_onednn
    from tfos_app.training.step.updates import compiled

    def loop(function: Callable[..., dict], for_onednn: bool) -> StepLoop:
        return StepLoop(lambda columns, share, _: function(columns, share), sample, (), for_onednn)

    gains = gains_from_onednn(tf.function(step).get_concrete_function(sample, None).graph)
    return {"XLA on": loop(compiled(step), False), "XLA off": loop(step, gains)}


def seconds_per_step(loop: Any, block: dict[str, np.ndarray]) -> float:
    began, starts = time.perf_counter(), np.arange(0, len(block["label"]), ROWS)
    loop(block, starts, starts + ROWS, np.ones(len(starts)))
    return (time.perf_counter() - began) / len(starts)
