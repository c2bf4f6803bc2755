"""Where a node keeps rows: on its own disk up to a limit, and beyond that on the run's store.

A file is written once, to one of the two places. A reader looks on the disk first, so a staged file
can be copied there at any time.
"""

import contextlib
import errno
import mmap
import shutil
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from tfos_app import storage
from tfos_app.data.columns import Array
from tfos_app.data.feed.packed import Rows
from tfos_app.storage import threads
from tfos_app.storage.files import FILES_AT_ONCE

T = TypeVar("T")
Data = bytes | bytearray | memoryview

FILE_BYTES = 8 << 20
# Of the disk that is free at the start. Spark, checkpoints and other jobs need room too.
_LEFT_FREE = 0.2


@dataclass(frozen=True)
class Staging:
    """A folder of one node's own on the run's store."""

    uri: str
    timeout_s: float
    announce: Callable[[], None] = lambda: None
    """Called before the first write, so that someone removes the folder."""

    def write(self, name: str, *pieces: Data) -> None:
        def write_whole() -> None:
            with storage.open_write(uri) as stream:
                stream.writelines(pieces)

        uri = storage.join(self._made, name)
        self._retry("writing", write_whole)

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes:
        def read_span() -> bytes:
            with storage.open_read(storage.join(self.uri, name)) as stream:
                stream.seek(offset)
                return stream.read(size)

        return self._retry("reading", read_span)

    def remove(self, name: str) -> None:
        self._retry("removing", partial(storage.remove, storage.join(self.uri, name)))

    @cached_property
    def _made(self) -> str:
        self.announce()
        self._retry("making a folder for", partial(storage.make_private, self.uri))
        return self.uri

    def _retry(self, doing: str, operation: Callable[[], T]) -> T:
        return storage.with_retries(operation, f"{doing} rows in {self.uri}", self.timeout_s)


class RowCache:
    """Any thread may use it. One process at a time adds files, and counts those that it finds."""

    def __init__(
        self, folder: Path, limit: float, staging: Staging, moved: Callable[[], None] = lambda: None
    ) -> None:
        self.folder, self.staging, self.moved = folder, staging, moved
        self._limit = limit
        self._lock = threading.Lock()

    @property
    def file_bytes(self) -> int:
        """Small files fill the cache well. Once it is full, large ones suit the store."""
        small = min(FILE_BYTES, self._limit / 4)
        with self._lock:
            return int(small) if self._used + 2 * small <= self._limit else FILE_BYTES

    def holds(self, name: str) -> bool:
        return (self.folder / name).exists()

    def write(self, name: str, *pieces: Data) -> None:
        if not self.try_keep(name, sum(map(len, pieces)), lambda: pieces):
            self.staging.write(name, *pieces)
        self.moved()

    def try_keep(self, name: str, size: int, read: Callable[[], Iterable[Data]]) -> bool:
        """Puts a file on the disk, if there is room."""
        with self._lock:
            if self._used + size > self._limit or self._free() - size < self._reserve:
                return False
            self._used += size
        pieces, draft = read(), self.folder / f"{name}.draft"
        try:
            with draft.open("wb") as file:
                file.writelines(pieces)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            draft.unlink(missing_ok=True)
            with self._lock:
                self._used -= size
            return False
        draft.rename(self.folder / name)
        return True

    def read(self, name: str, offset: int = 0, size: int = -1) -> Data:
        """By default, the whole file. From the disk it is mapped, which spares a copy."""
        self.moved()
        with contextlib.suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
            skipped = offset % mmap.ALLOCATIONGRANULARITY
            length, flags = (
                max(0, skipped + size),
                mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0),
            )
            mapped = mmap.mmap(
                file.fileno(), length, flags, mmap.PROT_READ, offset=offset - skipped
            )
            return memoryview(mapped)[skipped:]
        return self.staging.read(name, offset, size)

    def remove(self, name: str) -> None:
        if not self.holds(name):
            return self.staging.remove(name)
        with self._lock:
            self._used -= (self.folder / name).stat().st_size  # first, as that may count the files
            return (self.folder / name).unlink()

    def discard(self, prefix: str) -> None:
        """Removes from the disk, and not from the store, the files whose names begin so."""
        for path in self.folder.glob(f"{prefix}*"):
            self.remove(path.name)

    def _free(self) -> int:
        return shutil.disk_usage(self.folder).free

    @cached_property
    def _reserve(self) -> float:
        return _LEFT_FREE * (self._free() + self._used)

    @cached_property
    def _used(self) -> int:
        """Only under the lock, since from Python 3.12 on a cached property has none."""
        return sum(path.stat().st_size for path in self.folder.iterdir())


@dataclass(frozen=True)
class Pages:
    """A sequence of rows in a cache, in files of several pages. A page is read whole."""

    name: str
    table: Array
    """For each page: its file's number, its offset and size there, and its number of rows."""

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def starts(self) -> Array:
        """The number of each page's first row, and then the number of rows."""
        return np.concatenate([[0], np.cumsum(self.table[:, 3])])

    @property
    def files(self) -> dict[str, int]:
        """With their sizes."""
        return {self.file_of(n): int(self.table[n, 1:3].sum()) for n in sorted(self.last_in_file)}

    @cached_property
    def last_in_file(self) -> set[int]:
        return set(np.flatnonzero(np.diff(self.table[:, 0], append=-1)).tolist())

    def file_of(self, page: int) -> str:
        return f"{self.name}-{self.table[page, 0]}"

    def read(self, cache: RowCache, page: int) -> Rows:
        return Rows.from_bytes(cache.read(self.file_of(page), *self.table[page, 1:3].tolist()))

    def read_once(self, cache: RowCache) -> Iterator[Rows]:
        """Each file is removed once it has been read."""
        for number in range(len(self)):
            page = self.read(cache, number)
            if number in self.last_in_file:
                cache.remove(self.file_of(number))
            yield page

    def fetch(self, cache: RowCache) -> None:
        """Copies staged files to the disk, as far as there is room."""

        def whole(name: str) -> list[Data]:
            return [cache.read(name)]

        for name, size in self.files.items():
            if not (cache.holds(name) or cache.try_keep(name, size, partial(whole, name))):
                return

    def stage(self, cache: RowCache) -> None:
        """Puts all of it on the store, where `staged` finds it from any host."""
        held = filter(cache.holds, self.files)
        threads.for_each(
            lambda name: cache.staging.write(name, cache.read(name)), held, FILES_AT_ONCE // 2
        )
        cache.staging.write(f"{self.name}-pages", self.table.astype("<i8").tobytes())

    @classmethod
    def staged(cls, cache: RowCache, name: str) -> "Pages":
        return cls(name, np.frombuffer(cache.staging.read(f"{name}-pages"), "<i8").reshape(-1, 4))


NO_PAGES = Pages("", np.zeros((0, 4), np.int64))


class PageWriter:
    def __init__(self, cache: RowCache, name: str) -> None:
        self._cache, self._name = cache, name
        self._table = array("q")
        self._file, self._pending, self._pending_bytes = 0, list[Data](), 0
        self.rows = 0

    def append(self, page: Rows) -> None:
        data = page.to_bytes()
        self._table.extend((self._file, self._pending_bytes, len(data), len(page)))
        self._pending.append(data)
        self._pending_bytes += len(data)
        self.rows += len(page)
        if self._pending_bytes >= self._cache.file_bytes:
            self._write_file()

    def flush(self) -> Pages:
        """The pages so far. More may follow."""
        self._write_file()
        return Pages(self._name, np.array(self._table, np.int64).reshape(-1, 4))

    def _write_file(self) -> None:
        if self._pending:
            self._cache.write(f"{self._name}-{self._file}", *self._pending)
            self._file, self._pending, self._pending_bytes = self._file + 1, [], 0
