"""Sums and gathers between the workers of one host, through a region that they all map.

A region has no name in any file system, so a crash leaves nothing behind.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfos_app.cluster.node.runtime import Runtime
from tfos_app.cluster.topology import Node
from tfos_app.system import memory_files
from tfos_app.training.exchange import kernel
from tfos_app.training.exchange.transport import Transport, as_rows_like
from tfos_app.training.step.timing import FOR_PEERS

_NAME = "tfos-tensors"
_TOKEN_BYTES = 64


@dataclass(frozen=True)
class Region:
    owner: int
    descriptor: int
    token: bytes

    @classmethod
    def create(cls, size: int) -> "Region":
        region = cls(os.getpid(), memory_files.create(_NAME), secrets.token_bytes(_TOKEN_BYTES))
        region.resize(size)
        os.write(region.descriptor, region.token)
        return region

    def resize(self, size: int) -> None:
        """By its owner. It shows in what is attached later."""
        os.ftruncate(self.descriptor, _TOKEN_BYTES + size)

    def path_of(self, descriptor: int) -> str:
        """Where another of the owner's descriptors can be opened."""
        return f"/proc/{self.owner}/fd/{descriptor}"

    def attach(self) -> memoryview | None:
        # In another container the same path is another process's file, or nothing.
        path = self.path_of(self.descriptor)
        with contextlib.suppress(OSError):
            if _NAME in os.readlink(path):
                with open(path, "r+b") as file:
                    if file.read(_TOKEN_BYTES) == self.token:
                        return memoryview(mmap.mmap(file.fileno(), 0))[_TOKEN_BYTES:]
        return None


def may_share(runtime: Runtime, one: Node, other: Node) -> bool:
    hosts = {runtime.host_of(node) for node in (one, other)}
    return len(hosts) == 1 and runtime.cluster.shared_memory and memory_files.ARE_AVAILABLE


class SharedMemory(Transport):
    """`memory` starts as zeros, and has the size that the kernel asks for."""

    def __init__(self, memory: memoryview, rank: int, workers: int) -> None:
        self._memory = ctypes.c_char.from_buffer(memory)
        self._group = kernel.Group(ctypes.addressof(self._memory), rank, workers)
        FOR_PEERS.others.append(self._take_waits)

    def sum(self, flat: Any) -> Any:
        return tf.ensure_shape(kernel.operation(kernel.SUM, flat, self._group), flat.shape)

    def gather(self, rows: Any) -> Any:
        return as_rows_like(kernel.operation(kernel.GATHER, rows, self._group), rows)

    def barrier(self) -> None:
        """In Python, at the same place among the sums and gathers on every worker."""
        kernel.load().tfos_barrier(ctypes.byref(self._group))

    def interrupt(self) -> None:
        """From any thread: makes the present and every later sum or gather fail."""
        self._group.is_interrupted = 1

    def _take_waits(self) -> float:
        seconds, self._group.waited_s = self._group.waited_s, 0.0
        return float(seconds)
