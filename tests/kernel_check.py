"""Compares a build of the kernel with NumPy. A thread stands for each worker.

Usage: python -m tests.kernel_check [LIBRARY]
"""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial, reduce
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import Adam

from tfos_app.training.exchange import applying, kernel
from tfos_app.training.exchange.shared_memory import SharedMemory
from tfos_app.training.step.updates import Update

MOST_WORKERS = 5
SLOT_BYTES = 1 << 20


def sizes_for(dtype):
    """Every small one, and those around the ends of the first pieces."""
    piece = SLOT_BYTES // np.dtype(dtype).itemsize
    return [*range(100), *(n * piece + more for n in (1, 2) for more in (-17, -1, 0, 1, 17))]


def assert_all_get(expected, calls):
    for call in calls:
        result = call.result(60).numpy()
        assert result.shape == expected.shape and result.tobytes() == expected.tobytes()


def assert_all_refuse(calls):
    for call in calls:
        with pytest.raises(tf.errors.InvalidArgumentError, match="different shapes"):
            call.result(60)


def check(workers, pool, random):
    region = memoryview(mmap.mmap(-1, kernel.load().tfos_region_bytes(workers)))
    members = [SharedMemory(region, rank, workers) for rank in range(workers)]

    def traced(method, dtype, rank=1, before=lambda values: values):
        def call(member, values):
            return getattr(member, method)(before(values))

        spec = tf.TensorSpec([None] * rank, dtype)
        functions = (tf.function(partial(call, each), autograph=False) for each in members)
        own = [each.get_concrete_function(spec) for each in functions]
        return lambda parts: [pool.submit(f, part) for f, part in zip(own, parts, strict=True)]

    for dtype in ("float32", "float64", "int64"):
        gather, gather_blocks = traced("gather", dtype), traced("gather", dtype, 3)
        add = traced("sum", dtype) if dtype != "int64" else None
        add_in_place = add and traced("sum", dtype, before=tf.negative)
        # In no order, since a race would show between operations of different sizes.
        for size in random.permutation(sizes_for(dtype)):
            parts = (random.normal(size=(workers, size)) * 1e6).astype(dtype)
            if add:
                assert_all_get(reduce(np.add, parts), add(parts))
                assert_all_get(-reduce(np.add, parts), add_in_place(parts))
            parts = [part[: random.choice([0, size // 3, size])] for part in parts]
            assert_all_get(np.concatenate(parts), gather(parts))
        assert_all_refuse(gather_blocks([np.zeros((1, 2, n), dtype) for n in range(workers)]))
        if add:
            assert_all_refuse(add([np.zeros(1 + (n == 1), dtype) for n in range(workers)]))
        for inner in ((2, 3), (2, 0), (500, 301)):
            parts = [random.integers(9, size=(n, *inner)).astype(dtype) for n in range(workers)]
            assert_all_get(np.concatenate(parts), gather_blocks(parts))
    # The last one never comes.
    waiting = [
        pool.submit(tf.function(getattr(member, method), autograph=False), np.ones(9, "float32"))
        for member, method in zip(members[:-1], ["sum", "gather"] * workers, strict=False)
    ]
    assert not wait(waiting, 0.5).done
    for member, call in zip(members, waiting, strict=False):
        member.interrupt()
        with pytest.raises(tf.errors.OpError, match="PeerLost"):
            call.result(60)


def check_update(size, threads, random):
    """Adam, on a weight that lies behind another in its bucket."""
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)
    applying._plan.cache_clear()
    values = random.normal(size=size).astype("float32")
    weights, optimizer = [keras.Variable(values), keras.Variable(np.ones(3, "float32"))], Adam(0.1)
    optimizer.build(weights)
    update = Update(optimizer, weights, [], weights)
    apply = tf.function(applying.applier(update, xla=False), autograph=False)
    earlier_read, expected, first, second = weights[0].value.read_value(), values, 0, 0
    for step in (1, 2):
        apply([bucket := random.normal(size=3 + size).astype("float32")])
        first, second = 0.9 * first + 0.1 * bucket[3:], 0.999 * second + 0.001 * bucket[3:] ** 2
        rate = 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        expected = expected - rate * first / (np.sqrt(second) + 1e-7)
    np.testing.assert_allclose(weights[0].numpy(), expected, 0, 1e-5)
    assert np.array_equal(earlier_read, values)
    assert kernel.UPDATE in str(apply.get_concrete_function([bucket]).graph.get_operations())


if __name__ == "__main__":
    tf.config.threading.set_inter_op_parallelism_threads(MOST_WORKERS)
    if sys.argv[1:]:
        kernel.library_path = lambda _: Path(sys.argv[1])
    with ThreadPoolExecutor(MOST_WORKERS) as threads:
        for count in (2, 3, MOST_WORKERS):
            check(count, threads, np.random.default_rng(count))
    for size, count in [(0, 1), (1, 1), (1031, 4), (2**19, 2), (2**20 + 5, 3), (2**20 + 5, 1)]:
        check_update(size, count, np.random.default_rng(size))
    print("equal to NumPy")
