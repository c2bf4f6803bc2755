"""Rows that wait for their places, in the order in which a worker got them."""

import threading
from array import array
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from tfos_app.data.feed.cache import PageWriter, RowCache
from tfos_app.data.feed.packed import Joiner, Rows

# Rows are written only if there are more than this, and then all of them.
_HELD_BYTES = 24 << 20
_PAGE_BYTES = 2 << 20


class Spool:
    """After the last row, the keys may be read once, and then the rows."""

    def __init__(self, cache: RowCache, name: str) -> None:
        self._cache, self._lock, self._joiner = cache, threading.Lock(), Joiner(_PAGE_BYTES)
        self._rows, self._keys = (PageWriter(cache, f"{name}-{n}") for n in ("spool", "keys"))
        self._held, self._room = deque[Rows](), _HELD_BYTES
        # In one block. Many small ones among the pages would keep malloc from using those again.
        self._words, self._were_keys_read = bytearray(), False
        self.sizes = array("q")
        """Each page's number of rows."""

    def add(self, rows: Rows) -> None:
        """From any thread."""
        with self._lock:
            self._append(self._joiner.add(rows))

    def read_keys(self) -> Iterator[Rows]:
        """With the origins, and no other column."""
        self._append(self._joiner.flush())
        self._were_keys_read = True
        yield from self._keys.flush().read_once(self._cache)
        yield from filter(len, [self._take_words()])

    def read_rows(self) -> Iterator[Rows]:
        self._append(self._joiner.flush())
        for name in () if self._were_keys_read else self._keys.flush().files:
            self._cache.remove(name)
            self._cache.moved()
        yield from self._rows.flush().read_once(self._cache)
        while self._held:
            yield self._held.popleft()

    def _append(self, pages: Iterable[Rows]) -> None:
        for page in pages:
            self.sizes.append(len(page))
            self._words += np.column_stack([page.keys, page.origins.view(np.uint64)]).data
            if len(self._words) >= _PAGE_BYTES:
                self._keys.append(self._take_words())
                self._keys.flush()
            self._held.append(page)
            self._room -= page.nbytes
            while self._held and self._room < 0:
                self._rows.append(self._held.popleft())

    def _take_words(self) -> Rows:
        words, self._words = self._words, bytearray()
        return Rows.of_words(*np.frombuffer(words, np.uint64).reshape(-1, 2).T)
