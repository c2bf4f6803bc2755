"""Raw streams that behave the same on every store, translate errors and report progress."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from tfos_app.errors import StorageError
from tfos_app.storage import progress
from tfos_app.storage.failures import translated
from tfos_app.storage.store import Draft

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

# The most that one call to a client moves, so that progress shows during a large read or write.
CHUNK_BYTES = 1 << 20


class _Stream(io.RawIOBase):
    def __init__(self, uri: str) -> None:
        self.name = uri
        self._position = 0
        # Kept from the opening thread, because pyarrow reads on threads of its own.
        self._progress = progress.current()

    def tell(self) -> int:
        return self._position

    @contextlib.contextmanager
    def _calling(self, action: str) -> Iterator[None]:
        with translated(action, self.name):
            yield
        self._progress.advance()


class Reader(_Stream):
    """Keeps its own position, because hdfs-native cannot seek past the end."""

    def __init__(self, inner: BinaryIO, uri: str) -> None:
        super().__init__(uri)
        self._inner = inner
        inner.seek(0, os.SEEK_END)
        self._size = inner.tell()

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

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self._next(len(view))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(CHUNK_BYTES), b""))

    def close(self) -> None:
        self._inner.close()
        super().close()

    def _next(self, wanted: int) -> bytes:
        count = min(wanted, CHUNK_BYTES, self._size - self._position)
        if count <= 0:
            return b""
        with self._calling("read"):
            if self._inner.tell() != self._position:
                self._inner.seek(self._position)
            data = self._inner.read(count)
            if not data:
                raise OSError(f"it ended after {self._position} of {self._size} bytes")
        self._position += len(data)
        return data


class Writer(_Stream):
    """Closing it leaves the draft open, since wrappers such as TextIOWrapper close it early."""

    _failure: StorageError | None = None
    _is_published = False

    def __init__(self, draft: Draft, uri: str, replace: bool) -> None:
        super().__init__(uri)
        self._draft, self._replace = draft, replace

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer") -> int:
        chunk = bytes(memoryview(data).cast("B")[:CHUNK_BYTES])
        try:
            with self._calling("write"):
                count = self._draft.write(chunk)
        except StorageError as error:
            self._failure = error
            raise
        self._position += count
        return count

    def publish(self) -> bool:
        """False if the name is taken and may not be replaced."""
        # The caller may have swallowed the error, and the file would then have a gap.
        if self._failure:
            raise self._failure
        with self._calling("write"):
            try:
                self._draft.publish()
            except FileExistsError:
                if self._replace:
                    raise
                return False
            self._is_published = True
        return True

    def discard_unless_published(self) -> None:
        """Also runs for an abandoned call, and never hides the first error."""
        self.close()
        if not self._is_published:
            with contextlib.suppress(OSError), progress.unwatched(), translated("drop", self.name):
                self._draft.discard()
