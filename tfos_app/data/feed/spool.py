"""Rows that wait for their places, in the order in which a worker got them."""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator

from tfos_app.data.feed.cache import PageWriter, RowCache
from tfos_app.data.feed.packed import Joiner, Rows

_HELD_BYTES = 32 << 20
_PAGE_BYTES = 2 << 20


class Queue:
    """Pages that are read once, after the last has come. A few stay in memory."""

    def __init__(self, cache: RowCache, name: str, held_bytes: int) -> None:
        self._cache, self._writer = cache, PageWriter(cache, name)
        self._held, self._room = deque[Rows](), held_bytes
        self.sizes = array("q")
        """Each page's number of rows."""

    def append(self, page: Rows) -> None:
        self.sizes.append(len(page))
        self._held.append(page)
        self._room -= page.nbytes
        while self._held and self._room < 0:
            self._writer.append(self._held.popleft())

    def read(self) -> Iterator[Rows]:
        yield from self._writer.flush().read_once(self._cache)
        while self._held:
            yield self._held.popleft()


class Spool:
    """The keys are needed long before the rows, so they are also kept by themselves."""

    def __init__(self, cache: RowCache, name: str) -> None:
        self.rows = Queue(cache, f"{name}-spool", _HELD_BYTES)
        self.keys = Queue(cache, f"{name}-keys", _HELD_BYTES // 8)
        self._joiner = Joiner(_PAGE_BYTES)

    def add(self, rows: Rows) -> None:
        self._append(self._joiner.add(rows))

    def close(self) -> None:
        self._append(self._joiner.flush())

    def _append(self, pages: Iterable[Rows]) -> None:
        for page in pages:
            self.rows.append(page)
            self.keys.append(Rows.of_words(page.keys, page.origins))
