"""The sum in shared memory, as graph operations. A call into Python costs a fifth of a small step.

It follows the protocol of `SharedMemory`, on the same counters and the same two halves.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_app.feed.columns import ALIGNMENT, Array, aligned_empty
from tfos_app.training.waits import FOR_PEERS

# About a millisecond. A longer wait goes to Python, which gives the core away.
_MOST_SPINS = 200


def aliased(array: Array) -> Any:
    with tf.init_scope():
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def writes_in_place() -> bool:
    """The sum depends on this habit of the operation, so it is tried first."""
    (probe := aligned_empty((1,), np.dtype(np.int64)))[:] = 0
    tf.raw_ops.InplaceUpdate(x=aliased(probe), i=[0], v=tf.ones([1], tf.int64))
    return bool(probe[0])


class GraphSum:
    def __init__(
        self, counters: Array, places: list[int], slots: Array, half: int, rank: int
    ) -> None:
        """`slots` is bytes, whose second half starts at `half`, and has a slot to spare."""
        self._counters, self._places = aliased(counters), places
        self._slots, self._half, self._rank = slots, half, rank

    def __call__(self, flat: Any, wait: Callable[[], None]) -> Any:
        size, workers = flat.shape[0], len(self._places)
        row_bytes = -(-size * flat.dtype.size // ALIGNMENT) * ALIGNMENT
        whole_rows = self._slots[: len(self._slots) // row_bytes * row_bytes]
        rows = aliased(whole_rows.reshape(-1, row_bytes).view(flat.dtype.as_numpy_dtype))
        padded = tf.pad(flat, [[0, rows.shape[1] - size]])
        # Stateful, so that a step's sums and gathers keep their order, and none is left out.
        with tf.control_dependencies([padded]):
            began = tf.timestamp()
        own = self._places[self._rank]
        with tf.control_dependencies([began]):
            turn = tf.gather(self._counters, [own]) + 1
        first = tf.cast(turn[0] % 2, tf.int32) * -(-self._half // row_bytes)
        rows = tf.raw_ops.InplaceUpdate(x=rows, i=[first + self._rank], v=padded[None])
        with tf.control_dependencies([rows]):
            counters = tf.raw_ops.InplaceUpdate(x=self._counters, i=[own], v=turn)
        arrived = FOR_PEERS.around([counters], lambda: self._await(counters, turn[0], wait))
        with tf.control_dependencies([arrived]):
            # In rank order, so that every worker gets the same bits.
            total = rows[first] + rows[first + 1]
            for rank in range(2, workers):
                total += rows[first + rank]
        with tf.control_dependencies([total]):
            ended = tf.timestamp()
        with tf.control_dependencies([ended]):
            return tf.identity(total[:size])

    def _await(self, counters: Any, turn: Any, wait: Callable[[], None]) -> Any:
        def is_early(spins: Any) -> Any:
            return (tf.reduce_min(tf.gather(counters, self._places)) < turn) & (spins < _MOST_SPINS)

        # A loop that runs once or never, since a branch would need the usual executor.
        def in_python(spins: Any) -> tuple[Any]:
            with tf.control_dependencies([tf.numpy_function(wait, [], [], stateful=True)]):
                return (spins + 1,)

        spun = tf.while_loop(is_early, lambda n: (n + 1,), (0,), parallel_iterations=1)
        return tf.while_loop(lambda n: n == _MOST_SPINS, in_python, spun, parallel_iterations=1)[0]
