"""The controller's view of the world: one queue of events from all connections, and a clock."""

import contextlib
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tfos_app.cluster import messages
from tfos_app.cluster.channel import Channel, Outbox, Secret, serve
from tfos_app.cluster.topology import Node

_POLL_S = 0.5


@dataclass(frozen=True)
class Closed:
    """The last message of every connection."""


@dataclass(frozen=True)
class Event:
    node: Node
    from_agent: bool
    message: Any
    outbox: Outbox


class Clock:
    """Seconds that this process has been awake. A suspended driver must not blame its nodes."""

    _LONGEST_TICK_S = 1.0

    def __init__(self, read: Callable[[], float] = time.monotonic) -> None:
        self.now = 0.0
        self.last_pause_s = self.last_pause_at = 0.0
        self._read, self._read_at = read, read()

    def tick(self) -> None:
        before, self._read_at = self._read_at, self._read()
        if self._read_at - before > self._LONGEST_TICK_S:
            self.last_pause_s, self.last_pause_at = self._read_at - before, self.now
        self.now += min(self._read_at - before, self._LONGEST_TICK_S)

    def skip(self) -> None:
        """Leaves out the time since the last tick, which was no pause."""
        self._read_at = self._read()


class ControllerServer:
    """One thread reads them all, since a thread for each would not scale to hundreds of nodes."""

    def __init__(self) -> None:
        self.secret = Secret()
        self.clock = Clock()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._channels: list[Channel] = []
        self._readable = selectors.DefaultSelector()
        self._lock = threading.Lock()
        self._closed = False

    @contextlib.contextmanager
    def listening(self, listener: socket.socket) -> Iterator[None]:
        threading.Thread(target=self._relay, daemon=True, name="tfos-controller").start()
        with serve(listener, self.secret, self._admit):
            yield

    def hang_up(self) -> None:
        """Until then, the connections outlast `listening`."""
        with self._lock:
            self._closed = True
            for channel in self._channels:
                channel.hang_up()

    def next_event(self, timeout_s: float) -> Event | None:
        try:
            return self._events.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def _admit(self, channel: Channel) -> None:
        with self._lock:
            if self._closed:
                return channel.close()
            self._channels.append(channel)
        hello = next(iter(channel), None)
        with self._lock:
            if hello is not None and not self._closed:
                first = Event(
                    hello.node, isinstance(hello, messages.AgentHello), hello, Outbox(channel)
                )
                self._events.put(first)
                self._readable.register(channel, selectors.EVENT_READ, first)
        return None

    def _relay(self) -> None:
        while not self._closed:
            for key, _ in self._readable.select(_POLL_S):
                first: Event = key.data
                arrived = first.outbox.channel.arrived()
                if arrived is None:
                    self._readable.unregister(key.fileobj)
                for message in [Closed()] if arrived is None else arrived:
                    self._events.put(replace(first, message=message))
        with self._lock:
            self._readable.close()
            for channel in self._channels:
                channel.close()
