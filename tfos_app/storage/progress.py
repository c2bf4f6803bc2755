"""Tells `with_retries` that the call it watches is slow, not stuck."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tfos_app.errors import StorageError


class Progress:
    def __init__(self, outer: "Progress | None" = None) -> None:
        self.last_at: float | None = None
        self.abandoned = False
        self._outer = outer

    def advance(self) -> None:
        self.last_at = time.monotonic()
        if self._outer:
            self._outer.advance()

    def check(self) -> None:
        """Stops a call that woke up after its deadline, before it overwrites newer data."""
        if self.abandoned:
            raise StorageError("The operation was given up after its deadline.")
        if self._outer:
            self._outer.check()


watched: ContextVar[Progress] = ContextVar("storage progress")


def current() -> Progress:
    return watched.get(None) or Progress()


@contextmanager
def unwatched() -> Iterator[None]:
    """For cleaning up, which is no progress and must also happen after the deadline."""
    token = watched.set(Progress())
    try:
        yield
    finally:
        watched.reset(token)
