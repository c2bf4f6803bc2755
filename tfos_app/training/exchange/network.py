"""Sums and gathers between hosts, in a number of hops that grows with the logarithm of theirs.

The values are cut into a block for each host. In each hop a host passes on the farther half of the
blocks that it still has, until only its own is left, by then summed over all. The same hops in
reverse spread the sums. For any number of hosts, each so sends no more than around a ring. This is
the circulant schedule that Jesper Larsson Träff describes for reduce-scatter and all-reduce.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_app.data.columns import Array, aligned_empty
from tfos_app.training.exchange.in_graph import in_python
from tfos_app.training.exchange.links import SPIN_S, Link, complete
from tfos_app.training.exchange.transport import Transport, as_rows_like


def hops(hosts: int) -> list[tuple[int, int]]:
    """For each, how far the blocks go, and how many."""
    distance = (hosts + 1) // 2
    return [(distance, hosts - distance), *hops(distance)] if hosts > 1 else []


def neighbours(host: int, hosts: int) -> set[int]:
    return {(host + way * distance) % hosts for distance, _ in hops(hosts) for way in (1, -1)}


class Network(Transport):
    def __init__(self, links: Mapping[int, Link], host: int, hosts: int) -> None:
        """`links` lead to this host's `neighbours`."""
        self._links, self._host, self._hosts, self._hops = links, host, hosts, hops(hosts)
        self._background = ThreadPoolExecutor(1, "tfos-buckets")
        self._under_way: SimpleQueue[Future[Array]] = SimpleQueue()

    def sum(self, flat: Any) -> Any:
        return tf.ensure_shape(in_python(self.sum_arrays, [flat], flat.dtype), flat.shape)

    def gather(self, rows: Any) -> Any:
        return as_rows_like(in_python(self.gather_arrays, [rows], rows.dtype), rows)

    def sum_all(self, buckets: Iterable[Any]) -> list[Any]:
        """A graph keeps these calls in their order, and makes each as soon as it has its bucket."""
        started = []
        for bucket in buckets:
            in_python(self._start, [bucket], [])
            started.append(bucket)
        finish = partial(in_python, lambda: self._under_way.get().result(), [])
        return [tf.ensure_shape(finish(bucket.dtype), bucket.shape) for bucket in started]

    def sum_arrays(self, flat: Array, spin_s: float = SPIN_S) -> Array:
        """TensorFlow may still need what it lends, and takes an aligned result without a copy."""
        bounds = [len(flat) * n // self._hosts for n in range(self._hosts + 1)]
        total, so_far = aligned_empty(flat.shape, flat.dtype), flat
        if self._hosts % 2:
            # The first hop neither sends this block nor adds to it.
            middle = (self._host + self._hosts // 2) % self._hosts
            total[bounds[middle] : bounds[middle + 1]] = flat[bounds[middle] : bounds[middle + 1]]
        for distance, count in self._hops:
            sums, own = (self._blocks(each, bounds, 0, count) for each in (total, so_far))
            complete(
                self._link(distance).sending(self._blocks(so_far, bounds, distance, count)),
                self._link(-distance).receiving(sums, plus=own),
                spin_s=spin_s,
            )
            so_far = total
        self._spread(total, bounds, spin_s)
        return total

    def gather_arrays(self, rows: Array) -> Array:
        sizes = np.empty((self._hosts, 2), np.int64)
        sizes[self._host] = len(rows), math.prod(rows.shape[1:])
        self._spread(sizes, range(self._hosts + 1))
        if np.ptp(sizes[:, 1]):
            raise ValueError("the workers exchange tensors of different shapes")
        bounds = [0, *sizes[:, 0].cumsum().tolist()]
        whole = aligned_empty((bounds[-1], *rows.shape[1:]), rows.dtype)
        whole[bounds[self._host] : bounds[self._host + 1]] = rows
        self._spread(whole, bounds)
        return whole

    def _start(self, bucket: Array) -> list[Array]:
        # No spinning, since the backward pass needs the core.
        self._under_way.put(self._background.submit(self.sum_arrays, bucket, 0))
        return []

    def _spread(self, whole: Array, bounds: Sequence[int], spin_s: float = SPIN_S) -> None:
        """From each host's own block to all of them."""
        for distance, count in reversed(self._hops):
            complete(
                self._link(-distance).sending(self._blocks(whole, bounds, 0, count)),
                self._link(distance).receiving(self._blocks(whole, bounds, distance, count)),
                spin_s=spin_s,
            )

    def _link(self, distance: int) -> Link:
        return self._links[(self._host + distance) % self._hosts]

    def _blocks(self, whole: Array, bounds: Sequence[int], skip: int, count: int) -> list[Array]:
        """`count` of them, counted from this host's, and around the end."""
        first = (self._host + skip) % self._hosts
        last, around = min(first + count, self._hosts), max(0, first + count - self._hosts)
        return [whole[bounds[first] : bounds[last]], whole[: bounds[around]]]
