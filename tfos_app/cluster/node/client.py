"""The node process's connection to the controller, and an exception as a message for it."""

import contextlib
import pickle
import queue
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from tfos_app.cluster import messages
from tfos_app.cluster.channel import connect
from tfos_app.cluster.messages import Raised, Route
from tfos_app.cluster.topology import Node
from tfos_app.storage.settings import without_keys
from tfos_app.system.host import address_space_note

T = TypeVar("T")
V = TypeVar("V")
_PACKAGE = str(Path(__file__).parents[2])
_LONGEST_TEXT = 50_000
_POLL_S = 0.02
FAILED_ROW = "tfos_failed_row"
"""The attribute of an exception that becomes `Raised.row`."""


class PeerLost(ConnectionError):
    """Another node went away. That is a symptom, and the cause is elsewhere."""


class ControllerClient:
    """Its waits need no timer: the controller holds the deadlines, and the agent ends the node."""

    def __init__(
        self, config: messages.AttemptConfig, node: Node, on_lost: Callable[[], None]
    ) -> None:
        self._on_lost = on_lost
        timeout_s = config.cluster.timeouts.heartbeat_s
        self._channel = connect(config.controller, config.secret, timeout_s)
        self._channel.send(messages.NodeHello(node))
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._interrupts: list[Callable[[], None]] = []
        self._moved = False
        self._awaiting_peers = False
        self._excuses = 0
        self.is_signalled = self._wants_rows = False
        self.terminating = False
        self.ended = threading.Event()
        self.workers_done = threading.Event()
        threading.Thread(target=self._listen, daemon=True, name="tfos-client").start()
        threading.Thread(target=self._beat, args=(config.beat_s,), daemon=True).start()

    def send(self, message: object) -> None:
        self._channel.try_send(message)

    def receive(self) -> Any:
        with self.awaiting_peers():
            message = self._inbox.get()
        if isinstance(message, messages.Interrupt):
            self._inbox.put(message)  # for every later wait
            raise PeerLost("the attempt was interrupted")
        return message

    def await_order(self) -> Any:
        """Once the function has ended: `Exit`, `Rescue` or `Rejoin`."""
        with self.awaiting_peers():
            return self._orders.get()

    def on_interrupt(self, end_wait: Callable[[], None]) -> None:
        """It is called in another thread, and must not block."""
        self._interrupts.append(end_wait)

    def close(self) -> None:
        self.ended.set()
        self._channel.close()

    def remember(self, subject: str, value: object) -> None:
        """Later attempts find it pickled in `Runtime.memos`."""
        self.send(messages.Memo(subject, pickle.dumps(value, pickle.HIGHEST_PROTOCOL)))

    def warn(self, text: str) -> None:
        self.send(messages.Notice(text))

    def inform(self, text: str) -> None:
        self.send(messages.Remark(text))

    def tell_caller(self, event: object) -> None:
        self.send(messages.ForCaller(event, awaits_answer=False))

    def ask_caller(self, event: object) -> object:
        self.send(messages.ForCaller(event, awaits_answer=True))
        return self.receive().value

    def gather(self, value: T, *, everyone: bool = False) -> list[T]:
        """Each worker's value by rank, followed by the other nodes' if `everyone` takes part."""
        return self._gather(value, Route.ALL_TO_ALL, everyone)

    def to_chief(self, value: T) -> list[T]:
        """Each worker's value by rank on the chief, and nothing on the others."""
        return self._gather(value, Route.TO_CHIEF, everyone=False)

    def from_chief(self, value: T, *, everyone: bool = False) -> T:
        return self._gather(value, Route.FROM_CHIEF, everyone)[0]

    def barrier(self, *, everyone: bool = False) -> None:
        self.from_chief(None, everyone=everyone)

    def decide(self, value: T, rule: Callable[[list[T]], V]) -> V:
        """What the chief makes of all the workers' values."""
        values = self.to_chief(value)
        return cast(V, self.from_chief(rule(values) if values else None))

    def note_progress(self) -> None:
        self._moved = True

    def want_rows(self) -> None:
        if not self._wants_rows:
            self._wants_rows = True
            self.send(messages.RowsWanted())

    def await_rows(self) -> None:
        """For a moment."""
        self.want_rows()
        with self.awaiting_peers():
            self.ended.wait(_POLL_S)

    def note_sigterm(self) -> None:
        self.is_signalled = self.terminating = True

    @contextlib.contextmanager
    def awaiting_peers(self) -> Iterator[None]:
        """Marks a wait that is someone else's fault if it stalls."""
        before, self._awaiting_peers = self._awaiting_peers, True
        try:
            yield
        finally:
            self._awaiting_peers = before

    @contextlib.contextmanager
    def under_storage_deadline(self) -> Iterator[None]:
        """Counts as progress throughout, since the storage layer has its own deadline."""
        self._excuses += 1
        try:
            yield
        finally:
            self._excuses -= 1

    def serve(self) -> None:
        """Blocks until the agent ends this process."""
        self.send(messages.Serving())
        self.receive()

    def _gather(self, value: T, route: Route, everyone: bool) -> list[T]:
        payload = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        # This call may end the attempt before the next beat, and its cause must name this node.
        self._report_sigterm()
        self.send(messages.Gather(not everyone, route, payload))
        return [pickle.loads(payload) for payload in self.receive().payloads]

    def _listen(self) -> None:
        for message in self._channel:
            match message:
                case messages.WorkersDone():
                    self.workers_done.set()
                case messages.Terminate():
                    self.terminating = True
                case messages.Interrupt():
                    self._inbox.put(message)
                    for end_wait in self._interrupts:
                        end_wait()
                case messages.Rescue():
                    self._orders.put(message)
                case messages.Exit() | messages.Rejoin():
                    return self._orders.put(message)
                case _:
                    self._inbox.put(message)
        return self._on_lost()

    def _beat(self, every_s: float) -> None:
        while not self.ended.wait(every_s):
            moved, self._moved = self._moved, False
            self.send(messages.Beat(moved or self._excuses > 0, not self._awaiting_peers))
            self._report_sigterm()

    def _report_sigterm(self) -> None:
        if self.is_signalled:
            self.send(messages.Terminate())


def describe(error: BaseException) -> Raised:
    report = traceback.TracebackException.from_exception(error)
    # The frames that led to the user's code are the same in every failure.
    outside = [n for n, frame in enumerate(report.stack) if not frame.filename.startswith(_PACKAGE)]
    if outside:
        del report.stack[: outside[0]]
    text = "".join(report.format()).removeprefix("Traceback (most recent call last):\n")
    text += address_space_note()
    return Raised(
        tuple(kind.__name__ for kind in type(error).__mro__),
        without_keys(str(error))[:_LONGEST_TEXT],
        without_keys(text)[-_LONGEST_TEXT:].rstrip(),
        getattr(error, FAILED_ROW, None),
    )
