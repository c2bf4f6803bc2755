"""The calls of a synchronous step, where the owners are the workers and all share a host.

All workers make the same calls in the same order. So each leaves its arguments in shared memory,
and after a barrier answers the others itself, with no socket, cipher or thread. The invariant:

- Each worker has two outboxes, and writes them in turn. What it reads in another's stays as it is
  until it has itself reached the next barrier.
"""

import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tfos_app.cluster.node.client import ControllerClient, PeerLost
from tfos_app.data.columns import ALIGNMENT
from tfos_app.models.embeddings.owner import Owner
from tfos_app.models.embeddings.tables import Arguments
from tfos_app.training.exchange.shared_memory import Region

_SPAN = struct.Struct("qq")


class NeighbouringOwners:
    def __init__(self, own: Owner, barrier: Callable[[], None], controller: ControllerClient):
        """Every worker makes one."""
        self.count, self._own, self._barrier = own.owners, own, barrier
        regions = controller.gather([Region.create(ALIGNMENT) for _ in range(2)])
        self._outboxes = [[*map(_Outbox, turn)] for turn in zip(*regions, strict=True)]

    def ask(self, method: str, arguments: Arguments) -> list[Any]:
        return self._swapped(self._answers(method, arguments))

    def tell(self, method: str, arguments: Arguments) -> None:
        self._answers(method, arguments)
        self._barrier()  # the next call may come over a link, and must see this one

    def _answers(self, method: str, arguments: Arguments) -> list[Any]:
        asked = enumerate(self._swapped(arguments))
        return [self._own.answer(rank, method, *theirs) for rank, theirs in asked]

    def _swapped(self, values: Sequence[Any]) -> list[Any]:
        """Gives one to each worker, and returns what each gave to this one."""
        self._outboxes.reverse()
        outboxes, rank = self._outboxes[0], self._own.index
        outboxes[rank].write([None if n == rank else value for n, value in enumerate(values)])
        self._barrier()
        return [values[n] if n == rank else box.read(rank) for n, box in enumerate(outboxes)]


class _Outbox:
    """It starts with the span of its index, which has each value's pickle and arrays' spans."""

    def __init__(self, region: Region) -> None:
        self._region, self._memory = region, memoryview(b"")

    def write(self, values: Sequence[Any]) -> None:
        end, index = ALIGNMENT, []

        def put(data: bytes | memoryview) -> tuple[int, int]:
            nonlocal end
            start, end = end, end + len(data) + -len(data) % ALIGNMENT
            if end > len(self._memory):
                self._region.resize(2 * end)
            self._up_to(end)[start : start + len(data)] = data
            return start, start + len(data)

        for value in values:
            buffers: list[pickle.PickleBuffer] = []
            pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
            index.append((pickled, [put(each.raw()) for each in buffers]))
        span = put(pickle.dumps(index))
        _SPAN.pack_into(self._memory, 0, *span)

    def read(self, number: int) -> Any:
        """Its arrays are not copied."""
        start, end = _SPAN.unpack_from(self._up_to(ALIGNMENT))
        memory = self._up_to(end)
        pickled, spans = pickle.loads(memory[start:end])[number]
        return pickle.loads(pickled, buffers=[memory[start:end] for start, end in spans])

    def _up_to(self, end: int) -> memoryview:
        if end > len(self._memory):
            if (memory := self._region.attach()) is None:
                raise PeerLost("a worker on this host has gone")
            self._memory = memory
        return self._memory
