"""An external merge sort of rows by key, and then by origin, in a fixed amount of memory.

The merge reads the pages of all runs in the order of their first rows. Whatever comes before the
next unread page is then complete, and the remainder is less than a page from each run.
"""

import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, starmap
from typing import NamedTuple

import numpy as np

from tfos_app.data.columns import Array
from tfos_app.data.feed.cache import Pages, PageWriter, RowCache
from tfos_app.data.feed.packed import Joiner, Rows, concat

RUN_BYTES = 28 << 20
# So that the keys of a run are sorted in the processor's cache.
_RUN_ROWS = 1 << 17
PAGE_BYTES = 256 << 10
_RUNS_AT_ONCE = 32
_ROUND_BYTES = 4 << 20
_PIECE_BYTES = 1 << 20
INDEX_BYTES = 40
"""What putting rows in order takes for each, which is more than a small row itself."""


class _Round(NamedTuple):
    """The next few megabytes of a sort, not yet copied into their order."""

    rows: Rows
    order: Array
    """The indices of those among `rows` that it consists of."""


class _Run(NamedTuple):
    pages: Pages
    firsts: Array
    """The key and the origin of each page's first row."""


class Sorter:
    """Any thread may add rows. They are read once, which frees their room in the cache."""

    def __init__(self, cache: RowCache, name: str) -> None:
        self._cache = cache
        self._names = (f"{name}-run{number}" for number in count())
        self._lock = threading.Lock()
        self._held: list[Rows] = []
        self._held_bytes, self._joiner = 0, Joiner(_PIECE_BYTES)
        self._runs: list[_Run] = []

    def add(self, rows: Rows) -> None:
        with self._lock:
            self._hold(self._joiner.add(rows))
            if self._held_bytes >= RUN_BYTES or sum(map(len, self._held)) >= _RUN_ROWS:
                self._write_run(self._take_held())

    def sorted(self) -> Iterator[Rows]:
        self._hold(self._joiner.flush())
        if not self._runs:
            return _pieces(self._take_held())
        if self._held:
            self._write_run(self._take_held())
        while (excess := len(self._runs) - _RUNS_AT_ONCE) > 0:
            taken = min(_RUNS_AT_ONCE, excess + 1)
            first, self._runs = self._runs[:taken], self._runs[taken:]
            self._write_run(self._merged(first))
        return _pieces(self._merged(self._runs))

    def _hold(self, parts: Sequence[Rows]) -> None:
        self._held += parts
        self._held_bytes += sum(map(_weight, parts))

    def _take_held(self) -> Iterator[_Round]:
        parts, size, self._held, self._held_bytes = self._held, self._held_bytes, [], 0
        if parts:
            words = ([part.keys for part in parts], [part.origins for part in parts])
            order = _order(*map(np.concatenate, words))
            for indices in np.array_split(order, min(len(order), size // _ROUND_BYTES + 1)):
                yield _gathered(parts, indices)

    def _write_run(self, rounds: Iterable[_Round]) -> None:
        writer, firsts = PageWriter(self._cache, next(self._names)), array("Q")
        for part in _pieces(rounds):
            for page in part.pieces(PAGE_BYTES * part.nbytes // _weight(part)):
                firsts.extend((page.keys[0], page.origins[0]))
                writer.append(page)
        self._runs.append(_Run(writer.flush(), np.array(firsts, np.uint64).reshape(-1, 2)))

    def _merged(self, runs: Sequence[_Run]) -> Iterator[_Round]:
        keys, origins = np.concatenate([run.firsts for run in runs]).T
        sources = np.repeat(np.arange(len(runs)), [len(run.pages) for run in runs])
        readers, order = [run.pages.read_once(self._cache) for run in runs], _order(keys, origins)
        parts, size = list[Rows](), 0
        for page in order:
            if size >= _ROUND_BYTES:
                rows, parts, size = concat(parts), [], 0
                is_ready = rows.keys < keys[page]
                is_ready |= (rows.keys == keys[page]) & (rows.origins < int(origins[page]))
                ready = np.flatnonzero(is_ready)
                yield _Round(rows, ready[_order(rows.keys[ready], rows.origins[ready])])
                parts += filter(len, [rows.take(np.flatnonzero(~is_ready))])
                del rows
            parts.append(next(readers[sources[page]]))
            size += _weight(parts[-1])
        rows, parts = concat(parts), []
        yield _Round(rows, _order(rows.keys, rows.origins))


def _pieces(rounds: Iterable[_Round]) -> Iterator[Rows]:
    """Unlike a loop, it lets go of each round before the next is made."""
    return chain.from_iterable(
        starmap(lambda rows, order: rows.pieces(_PIECE_BYTES, order), rounds)
    )


def _weight(rows: Rows) -> int:
    return rows.nbytes + len(rows) * INDEX_BYTES


def _gathered(parts: Sequence[Rows], indices: Array) -> _Round:
    """Those rows of `concat(parts)`, without a copy of the others."""
    starts, ascending = np.cumsum([0, *map(len, parts)]), _order(indices, indices)
    wanted, order = indices[ascending], np.empty_like(ascending)
    order[ascending] = np.arange(len(order))
    by_part = zip(parts, starts, np.split(wanted, wanted.searchsorted(starts[1:-1])), strict=False)
    return _Round(concat([part.take(own - at) for part, at, own in by_part if len(own)]), order)


def _order(keys: Array, origins: Array) -> Array:
    """`sort` is far faster than `argsort`, so each index rides below the top bits of its key."""
    if not len(keys):
        return np.arange(0)
    words, bits = (keys - keys.min()).view(np.uint64), len(keys).bit_length()
    words >>= np.uint64(max(0, int(words.max()).bit_length() + bits - 64))
    words <<= np.uint64(bits)
    words |= np.arange(len(keys), dtype=np.uint64)
    words.sort()
    if np.diff(words >> np.uint64(bits)).all():
        return np.asarray(words & np.uint64((1 << bits) - 1)).view(np.int64)
    return np.lexsort((origins, keys))
