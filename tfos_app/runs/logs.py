"""The nodes' output, stored in parts so that nothing is appended to or uploaded twice."""

import contextlib
import threading
import time
from collections import deque

from tfos_app import storage
from tfos_app.errors import StorageError
from tfos_app.runs.folder import RunFolder

PART_EVERY_S = 30
_LAST_PART_TIMEOUT_S = 5
_MOST_WAITING_LINES = 200_000


class LogWriter:
    def __init__(self, folder: RunFolder, prefix: str, every_s: float = PART_EVERY_S) -> None:
        self._every_s = every_s
        self._prefix = storage.join(folder.logs, prefix)
        self._timeout_s = min(_LAST_PART_TIMEOUT_S, folder.storage_timeout_s)
        self._lines: deque[str] = deque(maxlen=_MOST_WAITING_LINES)
        self._parts = 0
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
            self._write_part()
        self._write_part()

    def _write_part(self) -> None:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        if not lines:
            return
        uri, data = f"{self._prefix}-{self._parts:05d}.log", "".join(lines).encode(errors="replace")
        # The driver has printed these lines, so they are no reason to fail a run.
        with contextlib.suppress(StorageError):
            storage.with_retries(lambda: storage.write_bytes(uri, data), "logs", self._timeout_s)
            self._parts += 1
            return
        self._lines.extendleft(reversed(lines))
