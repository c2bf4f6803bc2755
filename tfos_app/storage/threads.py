"""Calls on daemon threads, and how each tells its watcher that it is slow, not stuck.

The threads of a standard pool would hold up the process's exit while a store stays silent.
"""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextvars import ContextVar, copy_context
from queue import Empty, SimpleQueue
from typing import TypeVar

from tfos_app.errors import StorageError

T = TypeVar("T")

_WAIT_AFTER_INTERRUPT_S = 10
_IDLE_S = 1.0

_current: ContextVar["Progress | None"] = ContextVar("storage progress")
# The inbox of each thread that has no work. A stream makes a call for each megabyte.
_idle: list[SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


class Progress:
    """A call's state. It nests in that of the call that makes it, and reports to that too."""

    def __init__(self, timeout_s: float = 0) -> None:
        self._outer = _current.get(None)
        self.timeout_s: float = timeout_s or (self._outer.timeout_s if self._outer else 0)
        """How much silence the watcher allows; 0 if nobody watches."""
        self.left_s = self.timeout_s
        """The watcher counts it down."""
        self.abandoned = False

    def advance(self, allowing_s: float = 0) -> None:
        """`allowing_s` is for a long step that cannot report, and is added to its deadline."""
        self.left_s = self.timeout_s + allowing_s
        if self._outer:
            self._outer.advance(allowing_s)

    def check(self) -> None:
        """Stops a call that woke up after its deadline, before it overwrites newer data."""
        if self.abandoned:
            raise StorageError("The operation was given up after its deadline.")
        if self._outer:
            self._outer.check()

    def step(self) -> None:
        """For each item of a long loop."""
        self.advance()
        self.check()


def progress() -> Progress:
    """That of the running call."""
    return _current.get(None) or Progress()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For cleaning up, which is no progress and must also happen after the deadline."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def can_start() -> bool:
    """No thread runs once Python is finalizing, and 3.12 starts none after the main one ended."""
    is_refused = sys.version_info[:2] == (3, 12) and not threading.main_thread().is_alive()
    return not (sys.is_finalizing() or is_refused)


def start(call: Callable[[], T], reporting_to: Progress) -> futures.Future[T]:
    outcome: futures.Future[T] = futures.Future()
    context = copy_context()
    context.run(_current.set, reporting_to)

    def run() -> None:
        try:
            outcome.set_result(context.run(call))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="tfos-storage", daemon=True).start()
    inbox.put(run)
    return outcome


def start_or_call(call: Callable[[], T], reporting_to: Progress) -> futures.Future[T]:
    """For a call that waits for nothing that its caller does, and that may come at exit."""
    if can_start():
        return start(call, reporting_to)
    outcome: futures.Future[T] = futures.Future()
    outcome.set_result(call())
    return outcome


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_S)()
        except Empty:
            # If the inbox has been taken, work is on its way.
            with contextlib.suppress(ValueError):
                _idle.remove(inbox)
                return
        else:
            _idle.append(inbox)


def for_each(action: Callable[[T], object], items: Iterable[T], at_once: int) -> None:
    """After a failure it starts nothing more, waits for what is running, and raises."""
    pending, shared = deque(items), Progress()
    while pending and not can_start():
        action(pending.popleft())
    failures: list[BaseException] = []

    def drain() -> None:
        while not failures:
            try:
                item = pending.popleft()
            except IndexError:
                return
            try:
                action(item)
            except BaseException as error:
                failures.append(error)

    workers = []
    try:
        for _ in range(min(len(pending), at_once)):
            workers.append(start(drain, shared))
        futures.wait(workers)
    finally:
        # After Ctrl-C, the running calls stop at their next step and drop what they began.
        pending.clear()
        shared.abandoned = True
        futures.wait(workers, _WAIT_AFTER_INTERRUPT_S)
    if failures:
        raise failures[0]
