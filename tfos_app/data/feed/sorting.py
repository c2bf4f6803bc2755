"""An external merge sort of rows by key, and then by origin, in a fixed amount of memory."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfos_app.data.feed.cache import Pages, PageWriter, RowCache
from tfos_app.data.feed.packed import Rows, concat

RUN_BYTES = 12 << 20
PAGE_BYTES = 256 << 10
_MERGE_BYTES = 8 << 20
_PIECE_BYTES = 1 << 20
# What the Python objects of one `Rows` weigh.
_OVERHEAD_BYTES = 2 << 10
INDEX_BYTES = 40
"""What putting rows in order takes for each, which is more than a small row itself."""


class Sorter:
    """Any thread may add rows. They are read once, which frees their room in the cache."""

    def __init__(self, cache: RowCache, name: str) -> None:
        self._cache = cache
        self._names = (f"{name}-run{number}" for number in itertools.count())
        self._lock = threading.Lock()
        self._held: list[Rows] = []
        self._held_bytes = 0
        self._runs: list[Pages] = []
        self.rows = 0

    def add(self, rows: Rows) -> None:
        with self._lock:
            self._held.append(rows)
            self._held_bytes += rows.nbytes + len(rows) * INDEX_BYTES + _OVERHEAD_BYTES
            self.rows += len(rows)
            if self._held_bytes >= RUN_BYTES:
                self._write_run(self._take_held())

    def sorted(self) -> Iterator[Rows]:
        if not self._runs:
            return self._take_held()
        if self._held:
            self._write_run(self._take_held())
        # A page holds at least one row, which may be huge.
        largest = max(PAGE_BYTES, *(int(np.median(run.table[:, 2])) for run in self._runs))
        at_once = max(2, _MERGE_BYTES // largest)
        while (excess := len(self._runs) - at_once) > 0:
            count = min(at_once, excess + 1)
            first, self._runs = self._runs[:count], self._runs[count:]
            self._write_run(self._merged(first))
        return self._merged(self._runs)

    def _take_held(self) -> Iterator[Rows]:
        held, self._held, self._held_bytes = self._held, [], 0
        return _in_order(concat(held)) if held else iter(())

    def _write_run(self, parts: Iterable[Rows]) -> None:
        writer = PageWriter(self._cache, next(self._names))
        for part in parts:
            for page in part.pieces(PAGE_BYTES):
                writer.append(page)
        self._runs.append(writer.flush())

    def _merged(self, runs: Sequence[Pages]) -> Iterator[Rows]:
        # A round has a fixed cost, so with few runs it takes several pages of each.
        pages = max(1, _MERGE_BYTES // (2 * PAGE_BYTES * len(runs)))
        readers = [_RunReader(self._cache, run, pages) for run in runs]
        while readers := [reader for reader in readers if reader.top_up()]:
            # Every row up to the least of the last ones is in memory.
            bound = min(reader.last for reader in readers)
            parts = [reader.take_up_to(*bound) for reader in readers]
            yield from _in_order(concat([part for part in parts if len(part)]))


class _RunReader:
    def __init__(self, cache: RowCache, run: Pages, pages: int) -> None:
        self._cache, self._run, self._next = cache, run, 0
        # A page of one huge row counts as many.
        self._pages = max(1, min(pages, pages * PAGE_BYTES // int(np.median(run.table[:, 2]))))
        self._head = self._read()

    def top_up(self) -> bool:
        """Whether rows are left. With half a read from each run, a round of the merge gets far."""
        ahead = self._run.table[self._next : self._next + self._pages, 3]
        if 2 * len(self._head) < ahead.sum():
            self._head = concat([*filter(len, [self._head]), *(self._read() for _ in ahead)])
        return len(self._head) > 0

    @property
    def last(self) -> tuple[np.uint64, np.int64]:
        return self._head.keys[-1], self._head.origins[-1]

    def take_up_to(self, key: np.uint64, origin: np.int64) -> Rows:
        head = self._head
        start, end = head.keys.searchsorted(key, "left"), head.keys.searchsorted(key, "right")
        count = int(start + head.origins[start:end].searchsorted(origin, "right"))
        self._head = head.slice(count)
        return head.slice(0, count)

    def _read(self) -> Rows:
        page = self._run.read(self._cache, self._next)
        if self._next in self._run.last_in_file:
            self._cache.remove(self._run.file_of(self._next))
        self._next += 1
        return page


def _in_order(rows: Rows) -> Iterator[Rows]:
    order = np.argsort(rows.keys)
    if not np.diff(rows.keys[order]).all():
        order = np.lexsort((rows.origins, rows.keys))
    step = max(1, len(rows) * _PIECE_BYTES // rows.nbytes)
    return (rows.take(order[start : start + step]) for start in range(0, len(rows), step))
