"""A store that only another host reaches, which makes each call for this one.

That host keeps nothing between calls but the file in which a large draft is collected.
"""

import contextlib
import io
import os
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tfos_app.storage import settings
from tfos_app.storage.failures import translated
from tfos_app.storage.stores.base import Draft, Status, Store
from tfos_app.storage.threads import progress

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Relay = Callable[[Callable[[], Any]], Any]
"""Calls a function on the other host, and returns or raises what that does."""

_PIECE_BYTES = 4 << 20
_SLOWEST_BYTES_PER_S = 1 << 20
# The callers tell these apart.
_PLAIN_ERRORS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)


@dataclass(frozen=True)
class RelayedStore(Store):
    relay: Relay
    root: str
    """The URI of the store's top."""
    locate: Callable[[str], tuple[Store, str]]
    """Finds the store, on the other host."""
    stamps_whole_seconds: bool = False

    def ask(self, operation: Callable[..., Any] | str, *arguments: Any, **options: Any) -> Any:
        """`operation` is the name of a store's method, or a function of the store."""
        call = settings.carried(_there)
        return self.relay(partial(call, self.locate, self.root, operation, arguments, options))

    def status(self, path: str) -> Status:
        return Status(*self.ask("status", path))

    def children(self, path: str) -> list[tuple[str, Status]]:
        return list(self.ask(_listing, path))

    def make_dirs(self, path: str) -> None:
        self.ask("make_dirs", path)

    def make_private(self, folder: str) -> None:
        self.ask("make_private", folder)

    def prepare_folder(self, path: str) -> None:
        self.ask("prepare_folder", path)

    def remove(self, path: str) -> None:
        self.ask("remove", path)

    def rename(self, src: str, dst: str, *, replace: bool) -> None:
        self.ask("rename", src, dst, replace=replace)

    def stamp(self, path: str) -> int | None:
        found: int | None = self.ask("stamp", path)
        return found

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(_Reader(self, path))

    def draft(self, path: str, *, replace: bool, stamp_ms: int | None) -> Draft:
        return _Draft(self, path, {"replace": replace, "stamp_ms": stamp_ms})


class _Reader(io.RawIOBase):
    def __init__(self, store: RelayedStore, path: str) -> None:
        self._read = partial(store.ask, _piece, path)
        self._position = self._start = 0
        self._version, self._piece = self._read(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._version.size)[whence] + offset
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._position >= self._version.size:
            return 0
        if not 0 <= self._position - self._start < len(self._piece):
            self._start, (version, self._piece) = self._position, self._read(self._position)
            if version != self._version:
                raise OSError("it was replaced while it was being read")
        view, skipped = memoryview(buffer).cast("B"), self._position - self._start
        data = self._piece[skipped : skipped + len(view)]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Draft:
    def __init__(self, store: RelayedStore, path: str, options: dict[str, Any]) -> None:
        self._store, self._path, self._options = store, path, options
        self._name, self._sent, self._pending = f"tfos-draft-{uuid.uuid4().hex}", 0, bytearray()

    def write(self, data: bytes) -> int:
        self._pending += data
        if len(self._pending) >= _PIECE_BYTES:
            self._store.ask(_collect, self._name, self._sent, self._pending)
            self._sent, self._pending = self._sent + len(self._pending), bytearray()
        return len(data)

    def publish(self) -> None:
        progress().advance(allowing_s=self._sent / _SLOWEST_BYTES_PER_S)
        collected = self._name if self._sent else None
        self._store.ask(_publish, self._path, collected, bytes(self._pending), **self._options)

    def discard(self) -> None:
        if self._sent:
            self._store.ask(_forget, self._name)


def _there(
    locate: Callable[[str], tuple[Store, str]],
    root: str,
    operation: Callable[..., Any] | str,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    # A client's own errors may not survive pickling.
    with translated("use", root):
        store = locate(root)[0]
        call = (
            getattr(store, operation) if isinstance(operation, str) else partial(operation, store)
        )
        try:
            return call(*arguments, **options)
        except _PLAIN_ERRORS as error:
            plain = next(kind(str(error)) for kind in _PLAIN_ERRORS if isinstance(error, kind))
    raise plain


def _listing(store: Store, path: str) -> list[tuple[str, Status]]:
    return list(store.children(path))


def _piece(store: Store, path: str, start: int) -> tuple[Status, bytes]:
    """With the size and the time of the file that it is from."""
    with contextlib.closing(store.open(path)) as stream:
        stream.seek(0, os.SEEK_END)
        size, data = stream.tell(), b""
        stream.seek(min(start, size))
        while (wanted := min(_PIECE_BYTES, size - start) - len(data)) > 0 and (
            more := stream.read(wanted)
        ):
            data += more
    stamp = store.status(path).modified_ms if size > _PIECE_BYTES else None
    return Status(size, False, stamp), data


def _collected(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _collect(_: Store, name: str, offset: int, data: bytes) -> None:
    with open(os.open(_collected(name), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(offset)
        file.write(data)


def _forget(_: Store, name: str) -> None:
    _collected(name).unlink(missing_ok=True)


def _publish(store: Store, path: str, collected: str | None, rest: bytes, **options: Any) -> None:
    draft = store.draft(path, **options)
    try:
        with _collected(collected).open("rb") if collected else io.BytesIO() as file:
            for data in chain(iter(partial(file.read, _PIECE_BYTES), b""), [rest]):
                while data:
                    data = data[draft.write(data) :]
        draft.publish()
    except BaseException:
        draft.discard()
        raise
    finally:
        if collected:
            _forget(store, collected)
