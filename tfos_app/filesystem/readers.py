"""A file that TensorFlow reads. It never gets parts of two versions.

While it works through one piece, the next is fetched.
"""

import contextlib
import io
import mmap
from concurrent import futures
from functools import partial
from typing import cast

from tfos_app import storage
from tfos_app.errors import StorageError
from tfos_app.filesystem.status import retried
from tfos_app.storage import threads
from tfos_app.storage.failures import Replaced, StorageRefused, missing
from tfos_app.storage.files import CHUNK_BYTES
from tfos_app.storage.folders import find


class Reader:
    def __init__(self, uri: str, window: mmap.mmap) -> None:
        self._uri, self._window = uri, window
        self._open: tuple[io.RawIOBase, contextlib.ExitStack] | None = None
        self._end = 0
        """Of what the window holds."""
        self._next: futures.Future[list[bytes]] | None = None
        """What follows that. Only this fetch uses the stream until it is done."""
        self._state: tuple[int, int | None] | None = None
        retried(f"reading {uri}", self._stream)

    def read(self, offset: int) -> int:
        """Puts some bytes from there on in the window, and gives their number: 0 at the end."""
        is_onward = bool(offset) and offset == self._end
        size = len(self._window) if is_onward else CHUNK_BYTES
        ahead, self._next = self._next, None
        futures.wait(filter(None, [ahead]))
        pieces = ahead.result() if ahead and is_onward else self._fetch(offset, size)
        self._end = offset + (count := sum(map(len, pieces)))
        if is_onward and count == size:
            self._next = threads.start(partial(self._fetch, self._end, size), threads.Progress())
        # Here and not in the fetch, which may wake up after it was given up.
        self._window.seek(0)
        for piece in pieces:
            self._window.write(piece)
        return count

    def abandon(self) -> None:
        futures.wait(filter(None, [self._next]))
        self._close()

    def _fetch(self, offset: int, count: int) -> list[bytes]:
        try:
            return retried(f"reading {self._uri}", partial(self._read_at, offset, count))
        except StorageError:
            self._open = None  # a call that was given up may still hold it
            raise

    def _read_at(self, offset: int, count: int) -> list[bytes]:
        pieces = []
        try:
            (stream := self._stream()).seek(offset)
            while count and (piece := stream.read(count)):
                pieces.append(piece)
                count -= len(piece)
        except StorageError as error:
            threads.progress().check()
            self._close()
            if isinstance(error, Replaced):
                self._state = (-1, None)  # an object store's times are too coarse to show it
            raise
        return pieces

    def _stream(self) -> io.RawIOBase:
        """Unbuffered, which spares a copy of every byte."""
        if self._open is None:
            if (entry := find(self._uri)) is None:
                raise missing(self._uri)
            self._state = self._state or (entry.size, entry.modified_ms)
            if self._state != (entry.size, entry.modified_ms):
                raise StorageRefused(f"{self._uri} was replaced while it was read. Open it again.")
            stack = contextlib.ExitStack()
            buffered = stack.enter_context(storage.open_read(self._uri))
            self._open = cast("io.BufferedReader[io.RawIOBase]", buffered).raw, stack
        return self._open[0]

    def _close(self) -> None:
        if opened := self._open:
            self._open = None
            opened[1].close()
