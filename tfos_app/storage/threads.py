"""Parallel calls on daemon threads. One of a pool, stuck on a silent store, would block exit."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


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

    try:
        for worker in [start(drain) for _ in range(min(len(pending), at_once))]:
            worker.result()
    finally:
        pending.clear()
    if failures:
        raise failures[0]
