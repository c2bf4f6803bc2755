"""Calls from a worker to a ps on the same host: tensors in shared memory, and two doorbells."""

import contextlib
import ctypes
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_app.cluster.node.client import PeerLost
from tfos_app.data.columns import ALIGNMENT, Array, aligned_empty
from tfos_app.training.exchange.in_graph import in_python
from tfos_app.training.exchange.shared_memory import Region
from tfos_app.training.step.loop import EXECUTOR

Specs = Sequence[Any]

_THREAD_ID = tf.TensorSpec([], tf.int64)
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Address:
    region: Region
    request_bell: int
    reply_bell: int


class Mailbox:
    """Holds one request, the buckets of a gradient, and its reply. Their shapes never change."""

    def __init__(
        self, memory: memoryview, request: Specs, reply: Specs, ring: int, listen: int
    ) -> None:
        self._ring, self._listen = ring, listen
        self._thread_id, *slots = _views(memory, [_THREAD_ID, *request, *reply])
        self._request, self._reply = slots[: len(request)], slots[len(request) :]
        self._lent_core = -1
        self._request_specs, self.reply_specs = request, reply

    @classmethod
    def offer(cls, request: Specs, reply: Specs) -> tuple["Mailbox", Address]:
        """On the ps."""
        region = Region.create(sum(map(_padded_bytes, [_THREAD_ID, *request, *reply])))
        (requests, request_bell), (reply_bell, replies) = os.pipe(), os.pipe()
        memory, address = region.attach(), Address(region, request_bell, reply_bell)
        assert memory is not None
        return cls(memory, request, reply, replies, requests), address

    @classmethod
    def open(cls, address: Address, request: Specs, reply: Specs) -> "Mailbox | None":
        """On the worker."""
        if (memory := address.region.attach()) is None:
            return None
        ring = os.open(address.region.path_of(address.request_bell), os.O_WRONLY)
        listen = os.open(address.region.path_of(address.reply_bell), os.O_RDONLY)
        return cls(memory, request, reply, ring, listen)

    def answering(self, function: Callable[..., Sequence[Any]]) -> Callable[[], None]:
        """An endless loop, in a graph because a call from Python costs as much as an update."""
        specs = self._request_specs

        def next_request(*reply: Any) -> list[Any]:
            request = tf.numpy_function(self._reply_and_wait, reply, [each.dtype for each in specs])
            return _shaped(request, specs)

        def loop() -> None:
            tf.while_loop(
                lambda *_: True, lambda *one: next_request(*function(*one)), next_request()
            )

        # The usual executor would wake other threads of the pool for each update.
        def run() -> None:
            with tf.experimental.function_executor_type(EXECUTOR):
                traced()

        with tf.experimental.function_executor_type(EXECUTOR):
            traced = tf.function(loop, autograph=False).get_concrete_function()
        return run

    def _reply_and_wait(self, *reply: Array) -> list[Array]:
        if reply:
            for slot, value in zip(self._reply, reply, strict=True):
                slot[...] = value
            os.write(self._ring, b".")
        self._thread_id[...] = threading.get_native_id()
        os.read(self._listen, 1)
        return self._request

    def lend_core(self) -> None:
        """Has the ps answer on this thread's core, which is about to be idle.

        Left to itself, the kernel often queues the ps behind another worker.
        """
        core = _libc.sched_getcpu()
        if core != self._lent_core and self._thread_id:
            self._lent_core = core
            with contextlib.suppress(OSError):
                os.sched_setaffinity(int(self._thread_id), {core})

    def post(self, buckets: Iterator[Array]) -> None:
        """Takes as many as a request has."""
        for slot in self._request:
            slot[:] = next(buckets)
        try:
            os.write(self._ring, b".")
        except BrokenPipeError:
            raise PeerLost("a ps has gone") from None

    def collect(self) -> list[Array]:
        if not os.read(self._listen, 1):
            raise PeerLost("a ps has gone")
        copies = [aligned_empty(slot.shape, slot.dtype) for slot in self._reply]
        for copy, slot in zip(copies, self._reply, strict=True):
            copy[...] = slot
        return copies


def call_all(mailboxes: Sequence[Mailbox], requests: Sequence[Sequence[Any]]) -> list[Any]:
    """In a graph: posts to every ps before it waits for any. The replies come as one list."""

    def exchange(*arrays: Array) -> list[Array]:
        mailboxes[0].lend_core()
        buckets = iter(arrays)
        for mailbox in mailboxes:
            mailbox.post(buckets)
        return [value for mailbox in mailboxes for value in mailbox.collect()]

    specs = [spec for mailbox in mailboxes for spec in mailbox.reply_specs]
    dtypes = [spec.dtype for spec in specs]
    return _shaped(in_python(exchange, [*chain(*requests)], dtypes), specs)


def _shaped(values: Sequence[Any], specs: Specs) -> list[Any]:
    return [tf.ensure_shape(value, spec.shape) for value, spec in zip(values, specs, strict=True)]


def _padded_bytes(spec: Any) -> int:
    return int(-(-math.prod(spec.shape) * spec.dtype.size // ALIGNMENT) * ALIGNMENT)


def _views(memory: memoryview, specs: Sequence[Any]) -> list[Array]:
    starts = np.cumsum([0, *map(_padded_bytes, specs)])
    return [
        np.ndarray(tuple(spec.shape), spec.dtype.as_numpy_dtype, memory, start)
        for spec, start in zip(specs, starts.tolist(), strict=False)
    ]
