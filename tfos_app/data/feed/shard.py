"""A node's rows of a data set, as its agent stored them, and reading them in an epoch's order."""

import itertools
import pickle
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from tfos_app.data.columns import Array, Schema
from tfos_app.data.feed.cache import NO_PAGES, Pages, PageWriter, RowCache
from tfos_app.data.feed.order import BLOCK_BYTES, Geometry, Lanes
from tfos_app.data.feed.packed import Rows, concat, reordered
from tfos_app.data.feed.sorting import Sorter
from tfos_app.storage import threads
from tfos_app.storage.files import FILES_AT_ONCE

T = TypeVar("T")

_unshuffling = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """What every node knows of a data set, or of the waves of it that have arrived."""

    name: str
    schema: Schema
    rows: int
    expected_rows: int
    """An estimate of the final `rows`."""
    is_complete: bool
    early_rows: int
    """Those that were shuffled among some splits only. They come first in the first epoch."""
    row_bytes: int
    """As stored, on average."""
    key_sum: int
    """Tells other rows from these."""
    order_sum: int
    """Tells other places from these."""
    geometry: Geometry
    stored_as: str

    def rows_by_worker(self, workers: int) -> list[int]:
        lanes = (Lanes(self.geometry.lanes, workers, rank) for rank in range(workers))
        return [each.rows_before(self.rows) for each in lanes]


@dataclass(frozen=True)
class Held:
    """The agent leaves one in a file for its node, each time that there are more rows."""

    dataset: Dataset
    lanes: Lanes
    pages: Pages = NO_PAGES

    def publish(self, scratch: Path) -> None:
        paths = (_path(scratch, self.dataset.name, number) for number in itertools.count())
        path = next(path for path in paths if not path.exists())
        path.with_suffix(".draft").write_bytes(pickle.dumps(self))
        path.with_suffix(".draft").rename(path)

    @staticmethod
    def withdraw_all(scratch: Path) -> None:
        for path in scratch.glob("*.held"):
            path.unlink()


@dataclass(frozen=True)
class Shard:
    held: Held
    cache: RowCache
    scratch: Path
    pause: Callable[[], None]
    """Called again and again while the next wave is awaited."""
    number: int = 0
    convert: Callable[[Rows], Rows] | None = None
    """Applied to each page. Its results stay in the cache, as far as there is room."""

    @classmethod
    def open(
        cls, dataset: Dataset, cache: RowCache, scratch: Path, pause: Callable[[], None]
    ) -> "Shard":
        """On a node that gets none of its rows, an empty one."""
        empty = cls(Held(dataset, Lanes(dataset.geometry.lanes)), cache, scratch, pause, -1)
        return empty.following() if empty._has_following else empty

    @property
    def dataset(self) -> Dataset:
        return self.held.dataset

    @property
    def rows(self) -> int:
        return int(self.held.pages.starts[-1])

    def following(self) -> "Shard":
        """With the next wave, once that is there."""
        while not self._has_following:
            self.pause()
        stored = _path(self.scratch, self.dataset.name, self.number + 1).read_bytes()
        return replace(self, held=pickle.loads(stored), number=self.number + 1)

    def so_far(self) -> "Shard":
        return self.following().so_far() if self._has_following else self

    @cached_property
    def whole(self) -> "Shard":
        """Waits for the last wave."""
        return self if self.dataset.is_complete else self.following().whole

    @property
    def in_source_order(self) -> "Shard":
        """Sorts the rows again, the first time. Two iterators of `tf.data` may ask at once."""
        with _unshuffling:
            return self._unshuffled

    @cached_property
    def _unshuffled(self) -> "Shard":
        name = f"{self.dataset.stored_as}-unshuffled"
        sorter, writer = Sorter(self.cache, name), PageWriter(self.cache, name)
        for rows in self.stored():
            sorter.add(rows.with_keys(rows.origins))
        for page in (page for rows in sorter.sorted() for page in rows.pieces(BLOCK_BYTES)):
            writer.append(page)
        return replace(self, held=replace(self.held, pages=writer.flush()))

    def first(self, count: int) -> Rows | None:
        """Up to that many rows from the start, as the source gave them."""
        pages = self.held.pages
        needed = range(min(len(pages), int(pages.starts.searchsorted(count))))
        return (
            concat([pages.read(self.cache, n) for n in needed]).slice(0, count) if needed else None
        )

    def stored(self, start: int = 0) -> Iterator[Rows]:
        """The rows in the order of their places, without the first `start`."""
        pages, at_once = self.held.pages, max(1, self.dataset.geometry.window_blocks // 2)
        first = int(pages.starts.searchsorted(start, "right")) - 1
        groups = (range(n, min(n + at_once, len(pages))) for n in range(first, len(pages), at_once))
        skipped = start - int(pages.starts[first])
        for fetched in ahead(map(self._fetch, groups)):
            while fetched:
                yield fetched.pop(0)().slice(skipped)
                skipped = 0

    def shuffled(self, *seeds: int, start: int = 0) -> Iterator[Rows]:
        """The rows in the order that `seeds` stand for, without the first `start`."""
        windows = ahead(
            (rows, skipped, self._fetch(pages))
            for rows, skipped, pages in self._windows(seeds, start)
        )
        for numbers, skipped, fetched in windows:
            order = self.held.lanes.shuffled(numbers, *seeds)
            yield reordered([fetched.pop(0)() for _ in range(len(fetched))], order).slice(skipped)

    def _windows(self, seeds: tuple[int, ...], start: int) -> Iterator[tuple[Array, int, Array]]:
        """For each: this worker's rows, how many of them come before `start`, and their pages."""
        geometry, starts = self.dataset.geometry, self.held.pages.starts
        size = self.held.lanes.own * geometry.block_stripes
        for blocks in geometry.windows(self.dataset.rows, *seeds):
            spans = np.minimum(np.column_stack([blocks, blocks + 1]) * size, self.rows)
            if (count := int(np.diff(spans).sum())) > start:
                pages = [np.arange(*span) for span in starts.searchsorted(spans)]
                yield np.concatenate([np.arange(*s) for s in spans]), start, np.concatenate(pages)
            start = max(0, start - count)

    def _fetch(self, pages: Iterable[int]) -> list[Callable[[], Rows]]:
        """Reads them now. The user's code runs later, in the thread that takes the rows."""
        numbers, staged = list(pages), dict[int, Callable[[], Rows]]()
        far = [n for n in numbers if not self.cache.holds(self.held.pages.file_of(n))]
        threads.for_each(lambda n: staged.update({n: self._page(n)}), far, FILES_AT_ONCE)
        return [staged.get(n) or self._page(n) for n in numbers]

    def _page(self, number: int) -> Callable[[], Rows]:
        convert, name = self.convert, f"{self.dataset.stored_as}-converted-{number}"
        is_converted = convert is not None and self.cache.holds(name)
        page = (
            Rows.from_bytes(self.cache.read(name))
            if is_converted
            else self.held.pages.read(self.cache, number)
        )
        if convert is None or is_converted:
            return lambda: page

        def converted() -> Rows:
            result = convert(page)
            # Until then the agent adds to the cache, and only one process may.
            if self.dataset.is_complete:
                data = result.to_bytes()
                self.cache.try_keep(name, len(data), lambda: [data])
            return result

        return converted

    @property
    def _has_following(self) -> bool:
        return _path(self.scratch, self.dataset.name, self.number + 1).exists()


def ahead(items: Iterator[T], count: int = 1, joining: bool = False) -> Generator[T, None, None]:
    """Makes up to `count` items in the background while the one before them is used.

    With `joining`, closing waits for the item that is being made.
    """
    made, room, closed = SimpleQueue[T | None](), threading.Semaphore(count), threading.Event()

    def make() -> None:
        while room.acquire() and not closed.is_set() and (item := next(items, None)) is not None:
            made.put(item)
            del item  # or it would outlive its use

    making = threads.start(make, threads.Progress())
    making.add_done_callback(lambda _: made.put(None))
    try:
        while (item := made.get()) is not None:
            room.release()
            yield item
        making.result()
    except BaseException as error:
        closed.set()
        room.release()
        if joining and isinstance(error, GeneratorExit):
            futures.wait([making])
        raise


def _path(scratch: Path, dataset: str, number: int) -> Path:
    return scratch / f"{dataset}-{number}.held"
