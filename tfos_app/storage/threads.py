"""Parallel calls on daemon threads. One of a pool, stuck on a silent store, would block exit."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from contextvars import copy_context
from threading import Thread
from typing import TypeVar

from tfos_app.storage import progress

T = TypeVar("T")

_WAIT_AFTER_INTERRUPT_S = 10


def start(call: Callable[[], T]) -> Future[T]:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=copy_context().run, args=(run,), name="tfos-storage", daemon=True).start()
    return outcome


def for_each(action: Callable[[T], object], items: Iterable[T], at_once: int) -> None:
    """After a failure it starts nothing more, waits for what is running, and raises."""
    pending = deque(items)
    failures: list[BaseException] = []
    shared = progress.Progress(outer=progress.current())

    def drain() -> None:
        progress.watched.set(shared)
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
            workers.append(start(drain))
        futures.wait(workers)
    finally:
        # After Ctrl-C, the running calls stop at their next step and drop what they began.
        pending.clear()
        shared.abandoned = True
        futures.wait(workers, _WAIT_AFTER_INTERRUPT_S)
    if failures:
        raise failures[0]
