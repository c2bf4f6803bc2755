"""Reads and copies files, and writes them whole or not at all, in the same way on every store."""

import contextlib
import io
import os
import posixpath
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from tfos_app.errors import StorageError
from tfos_app.storage import schemes, threads
from tfos_app.storage.deadlines import Watchdog
from tfos_app.storage.failures import missing
from tfos_app.storage.folders import is_dir, make_dirs, walk
from tfos_app.storage.stores.base import Draft, Store
from tfos_app.storage.uris import join

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

# What one call to a client moves, so that progress shows during a large read or write.
CHUNK_BYTES = 1 << 20
# Closing an HDFS file can take half a second, however small it is.
FILES_AT_ONCE = 8


@contextlib.contextmanager
def open_read(uri: str) -> Iterator[BinaryIO]:
    """A buffered, seekable stream."""

    def begin(store: Store, path: str) -> tuple[BinaryIO, int, bool]:
        try:
            inner = store.open(path)
        except NotADirectoryError:
            raise missing(uri) from None
        inner.seek(0, os.SEEK_END)
        return inner, inner.tell(), store.streams_may_hang(path)

    with io.BufferedReader(_Reader(uri, *schemes.call("read", uri, begin)), CHUNK_BYTES) as stream:
        yield stream


@contextlib.contextmanager
def open_write(
    uri: str, *, stamp_ms: int | None = None, replace: bool = True
) -> Iterator[BinaryIO]:
    """A stream, not seekable, whose content becomes `uri` if the block ends without an error.

    `stamp_ms` is for a copy: the modification time of its original. Without `replace`, a name
    that is taken raises FileExistsError at the end.
    """

    def begin(store: Store, path: str) -> tuple[Draft, bool]:
        draft = store.draft(path, replace=replace, stamp_ms=stamp_ms)
        return draft, store.streams_may_hang(posixpath.dirname(path))

    writer = _Writer(uri, replace, *schemes.call("write", uri, begin))
    try:
        yield (stream := io.BufferedWriter(writer, CHUNK_BYTES))
        stream.close()
        writer.publish()
    except BaseException:
        writer.discard()
        raise


def read_bytes(uri: str) -> bytes:
    with open_read(uri) as stream:
        return stream.read()


def write_bytes(uri: str, data: bytes) -> None:
    with open_write(uri) as stream:
        stream.write(data)


def create_new(uri: str, data: bytes) -> bool:
    """Writes `uri` unless it exists. Of several callers at once, exactly one gets True."""
    if is_dir(uri):
        return False
    try:
        with open_write(uri, replace=False) as stream:
            stream.write(data)
    except FileExistsError:
        return False
    return True


def upload(local: Path, uri: str) -> None:
    """Makes `uri` a copy of `local`. Each file is atomic; other files under `uri` stay."""
    _copy_tree(str(Path(local).resolve()), uri)


def download(uri: str, local: Path) -> None:
    """Makes `local` a copy of `uri`. Each file is atomic; other files under `local` stay."""
    _copy_tree(join(uri), str(Path(local).resolve()))


def copy_file(
    src: str, dst: str, stamp_ms: int | None = None, report: Callable[[int], None] = lambda _: None
) -> None:
    """`report` is told how many bytes are done."""
    with open_read(src) as source, open_write(dst, stamp_ms=stamp_ms) as sink:
        while chunk := source.read(CHUNK_BYTES):
            sink.write(chunk)
            report(source.tell())


def _copy_tree(src: str, dst: str) -> None:
    targets = {entry: join(dst, entry.uri.removeprefix(src)) for entry in walk(src)}
    if not targets:
        raise missing(src)
    for entry, target in targets.items():
        if entry.is_dir:
            make_dirs(target)
    files = (entry for entry in targets if not entry.is_dir)
    threads.for_each(lambda file: copy_file(file.uri, targets[file]), files, FILES_AT_ONCE)


class _Stream(io.RawIOBase):
    def __init__(self, uri: str, may_hang: bool) -> None:
        self.name, self._position = uri, 0
        self._watchdog = Watchdog(uri, may_hang=may_hang)

    def tell(self) -> int:
        return self._position


class _Reader(_Stream):
    """Keeps its own position, because hdfs-native cannot seek past the end."""

    def __init__(self, uri: str, inner: BinaryIO, size: int, may_hang: bool) -> None:
        super().__init__(uri, may_hang)
        self._inner, self._size = inner, size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError(f"Cannot seek before the start of {self.name}")
        self._position = origin + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        """The client's own bytes, where the inherited method would copy them twice."""
        return self.readall() if size < 0 else self._next(size)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self._next(len(view))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(CHUNK_BYTES), b""))

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._watchdog.clean_up(self._inner.close)

    def _next(self, wanted: int) -> bytes:
        count = min(wanted, CHUNK_BYTES, self._size - self._position)
        if count <= 0:
            return b""
        data = self._watchdog.call("read", partial(self._read_at, self._position, count))
        self._position += len(data)
        return data

    def _read_at(self, position: int, count: int) -> bytes:
        if self._inner.tell() != position:
            self._inner.seek(position)
        if not (data := self._inner.read(count)):
            raise OSError(f"it ended after {position} of {self._size} bytes")
        return data


class _Writer(_Stream):
    """Closing it leaves the draft open, since wrappers such as TextIOWrapper close it early."""

    _failure: StorageError | None = None

    def __init__(self, uri: str, replace: bool, draft: Draft, may_hang: bool) -> None:
        super().__init__(uri, may_hang)
        self._draft, self._replace = draft, replace

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer") -> int:
        chunk = bytes(memoryview(data).cast("B")[:CHUNK_BYTES])
        try:
            count = self._watchdog.call("write", partial(self._draft.write, chunk))
        except StorageError as error:
            self._failure = error
            raise
        self._position += count
        return count

    def publish(self) -> None:
        # The caller may have swallowed the error, and the file would then have a gap.
        if self._failure:
            raise self._failure
        if not self._watchdog.call("write", self._publish):
            raise FileExistsError(self.name)

    def discard(self) -> None:
        self.close()
        self._watchdog.clean_up(self._draft.discard)

    def _publish(self) -> bool:
        """Any other FileExistsError means that a folder is in the way, and is translated."""
        try:
            self._draft.publish()
        except FileExistsError:
            if self._replace:
                raise
            return False
        return True
