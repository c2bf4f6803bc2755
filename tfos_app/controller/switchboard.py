"""The controller's socket: turns every connection's messages into one queue of events."""

import contextlib
import queue
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfos_app.control import messages
from tfos_app.control.channel import Channel, Outbox, Secret, serve
from tfos_app.topology import Node


@dataclass(frozen=True)
class Closed:
    """The last message of every connection."""


@dataclass(frozen=True)
class Event:
    node: Node
    from_agent: bool
    message: Any
    outbox: Outbox


class Switchboard:
    def __init__(self) -> None:
        self.secret = Secret()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._outboxes: list[Outbox] = []
        self._lock = threading.Lock()
        self._closed = False

    @contextlib.contextmanager
    def listening(self, listener: socket.socket) -> Iterator[None]:
        try:
            with serve(listener, self.secret, self._relay):
                yield
        finally:
            with self._lock:
                self._closed = True
            for outbox in self._outboxes:
                outbox.close()

    def next_event(self, timeout_s: float) -> Event | None:
        try:
            return self._events.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def _relay(self, channel: Channel) -> None:
        with self._lock:
            if self._closed:
                return channel.close()
            self._outboxes.append(outbox := Outbox(channel))
        incoming = iter(channel)
        if (hello := next(incoming, None)) is None:
            return None
        from_agent = isinstance(hello, messages.AgentHello)
        self._events.put(Event(hello.node, from_agent, hello, outbox))
        for message in incoming:
            self._events.put(Event(hello.node, from_agent, message, outbox))
        return self._events.put(Event(hello.node, from_agent, Closed(), outbox))
