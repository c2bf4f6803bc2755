"""Connections that carry arrays between nodes, under the handshake and ciphers of a `Channel`.

An array travels as it lies in memory, in records that fit the processor's cache. Both ends must cut
the same sizes, or else a record fails its check. A `Transfer` never blocks, so that one thread can
send to some nodes while it receives from others.
"""

import contextlib
import os
import pickle
import select
import socket
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfos_app.cluster import channel
from tfos_app.cluster.node.client import PeerLost
from tfos_app.cluster.node.feeder import reach
from tfos_app.cluster.node.runtime import Runtime
from tfos_app.cluster.topology import Node
from tfos_app.data.columns import Array, aligned_empty
from tfos_app.system import network

Transfer = Generator[tuple[int, int] | None, None, Any]
"""It yields the descriptor and the event that it waits for, or None to let others have a turn."""

SPIN_S = 0.002
_RECORD_BYTES = 256 << 10
_SMALL_BYTES = 16 << 10


class Link:
    def __init__(self, connection: channel.Channel, peer: Node) -> None:
        self.peer, self.hang_up = peer, connection.hang_up
        self._socket, self._encryptor, self._decryptor = connection.take_over()
        self._buffer = memoryview(bytearray(_RECORD_BYTES + channel.TAG_BYTES))

    def sending(self, arrays: Iterable[Array]) -> Transfer:
        for records in self._sealed(arrays):
            rest = memoryview(records)
            while rest:
                if (sent := self._tried(self._socket.send, rest)) is None:
                    yield self._socket.fileno(), select.POLLOUT
                rest = rest[sent:]
            yield None

    def receiving(self, arrays: Iterable[Array], plus: Iterable[Array] = ()) -> Transfer:
        """Into contiguous `arrays`, with the values of `plus` added, which may be the same ones."""
        addends = _pieces(plus)
        for piece in _pieces(arrays):
            rest = record = self._buffer[: piece.nbytes + channel.TAG_BYTES]
            while rest:
                if (received := self._tried(self._socket.recv_into, rest, 0)) is None:
                    yield self._socket.fileno(), select.POLLIN
                rest = rest[received:]
            try:
                values = np.frombuffer(self._decryptor.open(record), piece.dtype)
            except ConnectionAbortedError:
                raise ConnectionAbortedError(
                    f"what {self.peer.name} sent was changed on its way, or has another shape"
                ) from None
            if (addend := next(addends, None)) is not None:
                np.add(addend, values, piece)
            else:
                piece[:] = values
            yield None

    def sending_message(self, title: str | bytes, arrays: Sequence[Array]) -> Transfer:
        """For a peer that does not know their shapes."""
        head = np.frombuffer(pickle.dumps((title, [(a.shape, a.dtype) for a in arrays])), np.uint8)
        return self.sending([np.array([len(head)], np.int64), head, *arrays])

    def receiving_message(self) -> Transfer:
        """It returns the title and the arrays."""
        yield from self.receiving([length := np.empty(1, np.int64)])
        yield from self.receiving([head := np.empty(length[0], np.uint8)])
        title, kinds = pickle.loads(head.data)
        yield from self.receiving(arrays := [aligned_empty(*kind) for kind in kinds])
        return title, arrays

    def _sealed(self, arrays: Iterable[Array]) -> Iterator[bytes]:
        """Small records share a packet."""
        waiting = b""
        for piece in _pieces(arrays):
            waiting += self._encryptor.seal(piece.view(np.uint8).data)
            if len(waiting) > _SMALL_BYTES:
                yield waiting
                waiting = b""
        if waiting:
            yield waiting

    def _tried(self, call: Callable[..., int], *arguments: Any) -> int | None:
        """The number of bytes, or None if the socket is not ready."""
        try:
            count = call(*arguments, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except OSError as error:
            raise PeerLost(f"the link to {self.peer.name} broke: {error}") from None
        if not count:
            raise PeerLost(f"{self.peer.name} has closed its link")
        return count


def complete(*transfers: Transfer, spin_s: float = 0) -> list[Any]:
    """What each returns. It has no deadline: the controller can tell a slow peer from a dead one.

    For `spin_s` it keeps its core, which takes longer to wake than a near peer takes to answer.
    """
    results: list[Any] = [None] * len(transfers)
    active, sleeps_at = dict(enumerate(transfers)), time.perf_counter() + spin_s
    while active:
        waits = []
        for number, transfer in [*active.items()]:
            try:
                waits.append(next(transfer))
            except StopIteration as end:
                results[number] = end.value
                del active[number]
        if not waits or None in waits:
            continue
        if time.perf_counter() < sleeps_at:
            os.sched_yield()
        else:
            _await_any(filter(None, waits))
    return results


def connect(runtime: Runtime, peer: Node) -> Link:
    """To one that is `listening`."""
    connection = reach(peer, runtime.address_of(peer), runtime.secret, runtime.cluster)
    connection.send(runtime.node)
    return Link(connection, peer)


def listening(
    runtime: Runtime, handle: Callable[[Link], None]
) -> contextlib.AbstractContextManager[None]:
    """Calls `handle`, in a thread, for each node that connects and has the run's secret."""

    def admit(connection: channel.Channel) -> None:
        if (peer := next(iter(connection), None)) is not None:
            handle(Link(connection, peer))

    # The agent has kept the port for this node.
    listener = network.bind_exactly(*runtime.address_of(runtime.node), "Run the job again.")
    return channel.serve(listener, runtime.secret, admit)


def _pieces(arrays: Iterable[Array]) -> Iterator[Array]:
    for array in arrays:
        flat, stride = array.reshape(-1), _RECORD_BYTES // array.itemsize
        yield from (flat[start : start + stride] for start in range(0, len(flat), stride))


def _await_any(waits: Iterable[tuple[int, int]]) -> None:
    poller, events = select.poll(), dict[int, int]()
    for descriptor, event in waits:
        events[descriptor] = events.get(descriptor, 0) | event
        poller.register(descriptor, events[descriptor])
    poller.poll()
