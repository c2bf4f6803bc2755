"""The helper process of `plugin.c`, which states the protocol. A thread serves each socket."""

import contextlib
import enum
import errno
import mmap
import os
import pickle
import signal
import socket
import struct
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from tfos_app.filesystem import folders, writers
from tfos_app.filesystem.readers import Reader
from tfos_app.filesystem.status import OK, status_of
from tfos_app.storage import settings
from tfos_app.system import malloc

Operation = enum.IntEnum(
    "Operation",
    "OPEN_TO_READ OPEN_TO_WRITE OPEN_TO_APPEND READ APPEND TELL FLUSH CLOSE "
    "STAT CHILDREN GLOB MAKE_DIR MAKE_DIRS DELETE_FILE DELETE_DIR DELETE_TREE RENAME COPY "
    "SETTLE",
    start=0,
)
_HEADER = struct.Struct("4q")
_MOST_SETTINGS_BYTES = 1 << 18
_THREAD = "tfos-file"
_CHANGES: dict[int, Callable[..., None]] = {
    Operation.MAKE_DIR: folders.make_dir,
    Operation.MAKE_DIRS: folders.make_dirs,
    Operation.DELETE_FILE: folders.delete_file,
    Operation.DELETE_DIR: folders.delete_dir,
    Operation.DELETE_TREE: folders.delete_tree,
    Operation.RENAME: folders.rename,
    Operation.COPY: folders.copy,
}

_MOVES = (Operation.RENAME, Operation.DELETE_FILE, Operation.DELETE_TREE)

Reply = tuple[int, int, bytes]
_NOTHING: Reply = (0, 0, b"")


def main(scratch: str) -> None:
    """`scratch` is a folder for what is being written, or empty."""
    # Its parent may still write a checkpoint after either.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    malloc.keep_freed(32 << 20)
    # Or its threads would interrupt TensorFlow's, and each other, for every packet that arrives.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    control = socket.socket(fileno=0)
    with tempfile.TemporaryDirectory(prefix="tfos-files-", dir=scratch or None) as folder:
        while (received := socket.recv_fds(control, _MOST_SETTINGS_BYTES, 2))[0]:
            settings.adopt(pickle.loads(received[0]))
            if received[1]:
                connection = _Connection(Path(folder).resolve(), *received[1])
                threading.Thread(target=connection.serve, name=_THREAD).start()
        for thread in threading.enumerate():
            if thread.name == _THREAD:
                thread.join()
    os._exit(0)  # a silent store's client would never let go


class _Connection:
    def __init__(self, folder: Path, descriptor: int, window: int | None = None) -> None:
        self._folder, self._window = folder, window
        self._socket = socket.socket(fileno=descriptor)
        self._requests = self._socket.makefile("rb")
        self._reader: Reader | None = None
        self._writer: writers.Writer | None = None

    def serve(self) -> None:
        with contextlib.suppress(ConnectionError), self._socket, self._requests:
            while len(header := self._requests.read(_HEADER.size)) == _HEADER.size:
                operation, first, second, size = _HEADER.unpack(header)
                if len(data := self._requests.read(size)) < size:
                    break
                self._answer(operation, first, second, data)
        if file := self._reader or self._writer:
            file.abandon()

    def _answer(self, operation: int, first: int, second: int, data: bytes) -> None:
        try:
            code, (first, second, content) = OK, self._do(operation, first, second, data)
        except Exception as error:
            code, text = status_of(error)
            content = text.encode(errors="backslashreplace")
        self._socket.sendall(_HEADER.pack(code, first, second, len(content)))
        if content:
            self._socket.sendall(content)

    def _do(self, operation: int, first: int, second: int, data: bytes) -> Reply:
        if self._reader:
            return self._reader.read(first), 0, b""
        if self._writer:
            return self._write(self._writer, operation, data, is_unheard=bool(first))
        names = os.fsdecode(data).split("\0")
        match operation:
            case Operation.OPEN_TO_READ:
                window = self._mapped_window()
                self._reader = Reader(writers.stored(folders.resolved(*names)), window)
            case Operation.OPEN_TO_WRITE | Operation.OPEN_TO_APPEND:
                appends = operation == Operation.OPEN_TO_APPEND
                self._writer = writers.Writer(folders.resolved(*names), appends, self._folder)
            case Operation.STAT:
                entry = folders.stat(writers.stored(folders.resolved(*names)))
                return -1 if entry.is_dir else entry.size, (entry.modified_ms or 0) * 10**6, b""
            case Operation.CHILDREN | Operation.GLOB:
                writers.store_summaries(folders.resolved(folders.before_wildcards(*names)))
                found = (folders.glob if operation == Operation.GLOB else folders.children)(*names)
                return len(found), 0, os.fsencode("".join(f"{name}\0" for name in found))
            case Operation.SETTLE:
                return 0, 0, "\n".join(writers.settle()).encode(errors="backslashreplace")
            case _:
                source, *target = map(folders.resolved, names)
                _CHANGES[operation](writers.stored(source, within=operation in _MOVES), *target)
                if operation in _MOVES:
                    writers.follow(source, *target)
        return _NOTHING

    def _mapped_window(self) -> mmap.mmap:
        if self._window is None:  # the kernel drops what a process has no descriptor left for
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        with open(self._window, "r+b", 0) as file:
            return mmap.mmap(file.fileno(), 0)

    def _write(
        self, writer: writers.Writer, operation: int, data: bytes, is_unheard: bool
    ) -> Reply:
        match operation:
            case Operation.APPEND:
                writer.append(data)
            case Operation.FLUSH:
                writer.flush()
            case Operation.CLOSE:
                writer.close(is_unheard)
        return writer.size, 0, b""
