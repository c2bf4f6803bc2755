"""A file that TensorFlow reads. It never gets parts of two versions.

While it works through one piece, the next ones are fetched: the further it reads on, the more.
One thread at a time fetches, and it alone uses the stream.
"""

import contextlib
import io
import mmap
import threading
from collections import deque
from typing import cast

from tfos_app import storage
from tfos_app.errors import StorageError
from tfos_app.filesystem.status import retried
from tfos_app.storage import threads
from tfos_app.storage.failures import Replaced, StorageRefused, missing
from tfos_app.storage.folders import find

# They are shared among the open files, though each may have two.
_MOST_PIECES_AHEAD = 8

_readers: set["Reader"] = set()


class Reader:
    def __init__(self, uri: str, window: mmap.mmap) -> None:
        self._uri, self._window = uri, window
        self._open: tuple[io.RawIOBase, contextlib.ExitStack] | None = None
        self._state: tuple[int, int | None] | None = None
        self._changed = threading.Condition()
        self._reads_in_order = 0
        self._end = 0
        """Of what the window holds."""
        self._ahead: deque[bytes] = deque()
        """What follows that. An empty piece is the end of the file."""
        self._fetched_until = self._tried_at = self._pieces_wanted = 0
        self._is_fetching, self._progress = False, threads.Progress()
        self._failure: Exception | None = None
        retried(f"reading {uri}", self._stream)
        _readers.add(self)

    def read(self, offset: int) -> int:
        """Puts some bytes from there on in the window, and gives their number: 0 at the end."""
        with self._changed:
            self._reads_in_order = self._reads_in_order + 1 if offset and offset == self._end else 0
            if not self._reads_in_order:
                self._ahead.clear()
                self._fetched_until = offset
            self._end, self._failure = 0, None
            ahead = min(4 * self._reads_in_order, max(2, _MOST_PIECES_AHEAD // len(_readers)))
            self._want(ahead + 1)
            self._changed.wait_for(lambda: self._ahead or self._failure)
            if self._failure and not self._ahead:
                raise self._failure
            piece = self._ahead.popleft()
            self._end, self._pieces_wanted = offset + len(piece), ahead
        self._window[: len(piece)] = piece
        return len(piece)

    def abandon(self) -> None:
        _readers.discard(self)
        with self._changed:
            self._want(0)
            self._changed.wait_for(lambda: not self._is_fetching)
        self._close()

    @property
    def _wants_more(self) -> bool:
        with self._changed:
            has_end = bool(self._ahead) and not self._ahead[-1]
            return len(self._ahead) < self._pieces_wanted and not (has_end or self._failure)

    def _want(self, pieces: int) -> None:
        self._pieces_wanted = pieces
        if self._wants_more and not self._is_fetching:
            threads.start(self._fetch, self._progress)
            self._is_fetching = True

    def _fetch(self) -> None:
        failure, self._tried_at = None, self._fetched_until
        try:
            retried(f"reading {self._uri}", self._fetch_wanted)
        except Exception as error:
            failure, self._open = error, None  # a call that was given up may still hold it
        with self._changed:
            self._failure = failure if self._tried_at == self._fetched_until else None
            self._is_fetching = False
            self._want(self._pieces_wanted)
            self._changed.notify_all()

    def _fetch_wanted(self) -> None:
        """In one call, since each costs two switches between threads."""
        has_moved = False
        try:
            while self._wants_more:
                self._fetch_piece()
                has_moved = True
        except StorageError as error:
            threads.progress().check()
            self._close()
            if isinstance(error, Replaced):
                self._state = (-1, None)  # an object store's times are too coarse to show it
            # After some progress the next try is a new call, with a whole deadline.
            if not has_moved:
                raise

    def _fetch_piece(self) -> None:
        self._tried_at = offset = self._fetched_until
        (stream := self._stream()).seek(offset)
        piece = stream.read(len(self._window)) or b""
        with self._changed:
            threads.progress().check()
            if offset == self._fetched_until:  # or TensorFlow has jumped meanwhile
                self._ahead.append(piece)
                self._fetched_until += len(piece)
                self._changed.notify_all()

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
