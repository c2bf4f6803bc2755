"""A file that TensorFlow reads. It never gets parts of two versions.

While it works through one piece, the next ones are fetched: the further it reads on, the more.
"""

import contextlib
import io
import mmap
from collections import deque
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

# It is shared among the open files, though each may have one.
_MOST_PIECES_AHEAD = 8

_Piece = futures.Future[list[bytes]]
_readers: set["Reader"] = set()


class Reader:
    def __init__(self, uri: str, window: mmap.mmap) -> None:
        self._uri, self._window = uri, window
        self._open: tuple[io.RawIOBase, contextlib.ExitStack] | None = None
        self._end = 0
        """Of what the window holds."""
        self._ahead: deque[_Piece] = deque()
        """What follows that."""
        self._fetcher = futures.ThreadPoolExecutor(1, "tfos-fetch")
        """Its one thread alone uses the stream."""
        self._reads_in_order = 0
        self._state: tuple[int, int | None] | None = None
        retried(f"reading {uri}", self._stream)
        _readers.add(self)

    def read(self, offset: int) -> int:
        """Puts some bytes from there on in the window, and gives their number: 0 at the end."""
        self._reads_in_order = self._reads_in_order + 1 if offset and offset == self._end else 0
        size = len(self._window) if self._reads_in_order else CHUNK_BYTES
        if not (self._reads_in_order and self._ahead):
            self._drop_ahead()
            self._ask_for(offset, size)
        self._end = 0
        wanted = min(4 * self._reads_in_order, max(1, _MOST_PIECES_AHEAD // len(_readers)))
        while len(self._ahead) <= wanted:
            self._ask_for(offset + len(self._ahead) * size, size)
        pieces = self._ahead.popleft().result()
        self._end = offset + (count := sum(map(len, pieces)))
        # Here and not in the fetch, which may wake up after it was given up.
        self._window.seek(0)
        for piece in pieces:
            self._window.write(piece)
        return count

    def abandon(self) -> None:
        _readers.discard(self)
        self._fetcher.shutdown(cancel_futures=True)
        self._close()

    def _ask_for(self, offset: int, count: int) -> None:
        # After a failure, the pieces behind it do not each wait out the deadline.
        def fetch(before: _Piece | None) -> list[bytes]:
            return [] if before and not before.result() else self._fetch(offset, count)

        self._ahead.append(self._fetcher.submit(fetch, self._ahead[-1] if self._ahead else None))

    def _drop_ahead(self) -> None:
        while self._ahead:
            self._ahead.pop().cancel()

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
