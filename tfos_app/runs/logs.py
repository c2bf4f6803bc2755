"""The nodes' output, stored in parts so that nothing is appended to or uploaded twice."""

import contextlib
import threading
import time
from collections import deque
from functools import partial

from tfos_app import storage
from tfos_app.errors import StorageError
from tfos_app.runs.folder import RunFolder

PART_EVERY_S = 30
_LAST_PART_TIMEOUT_S = 5
_MOST_WAITING_LINES = 200_000


class LogWriter:
    """One attempt's log. It also stores the parts that the `earlier` attempt's could not."""

    def __init__(
        self, folder: RunFolder, prefix: str, every_s: float, earlier: "LogWriter | None" = None
    ) -> None:
        self._every_s = every_s
        self._prefix = storage.join(folder.logs, prefix)
        self._timeout_s = min(_LAST_PART_TIMEOUT_S, folder.storage_timeout_s)
        self._lines: deque[str] = deque(maxlen=_MOST_WAITING_LINES)
        self._parts = 0
        self._unstored: deque[tuple[str, bytes]] = earlier._unstored if earlier else deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, daemon=True, name="tfos-logs")
        self._thread.start()

    def add(self, line: str) -> None:
        self._lines.append(f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {line}\n")

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _keep_up(self) -> None:
        while not self._closing.wait(self._every_s):
            # During an outage the new lines wait where their number is bounded.
            if self._store_parts():
                self._end_part()
                self._store_parts()
        self._end_part()
        self._store_parts()

    def _end_part(self) -> None:
        """A part never changes, since a write that was given up may still arrive."""
        if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
            uri = f"{self._prefix}-{self._parts:05d}.log"
            self._unstored.append((uri, "".join(lines).encode(errors="replace")))
            self._parts += 1

    def _store_parts(self) -> bool:
        # The driver has printed these lines, so they are no reason to fail a run.
        with contextlib.suppress(StorageError):
            while self._unstored:
                write = partial(storage.write_bytes, *self._unstored[0])
                storage.with_retries(write, "logs", self._timeout_s)
                self._unstored.popleft()
        return not self._unstored
