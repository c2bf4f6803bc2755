"""The local file system, with writes that survive a power cut."""

import contextlib
import errno
import io
import os
import shutil
import stat
from collections.abc import Iterator
from typing import BinaryIO

from tfos_app.storage.renaming import RenamingStore
from tfos_app.storage.store import Status


class LocalStore(RenamingStore):
    def status(self, path: str) -> Status:
        found = os.stat(path)
        return Status(found.st_size, stat.S_ISDIR(found.st_mode), found.st_mtime_ns // 1_000_000)

    def children(self, path: str) -> Iterator[tuple[str, Status]]:
        for name in os.listdir(path):
            # Another process may remove a file between the listing and the look at it.
            with contextlib.suppress(FileNotFoundError):
                yield name, self.status(os.path.join(path, name))

    def make_dirs(self, path: str) -> None:
        if os.path.isdir(path):
            return
        folder = os.path.dirname(path)
        self.make_dirs(folder)
        try:
            os.mkdir(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise NotADirectoryError(errno.ENOTDIR, f"{path} is not a directory") from None
        _sync_folder(folder)

    def remove(self, path: str) -> None:
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        while os.path.isdir(path):
            # Another process may be removing the same tree.
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(path)

    def rename(self, src: str, dst: str, *, replace: bool) -> None:
        if replace or os.path.isdir(src):
            os.replace(src, dst)
        else:
            # Unlike a rename, a link fails if the name is taken, on NFS too.
            os.link(src, dst)
            os.unlink(src)
        _sync_folder(os.path.dirname(dst))

    def open(self, path: str) -> BinaryIO:
        return io.FileIO(path)

    def create(self, path: str) -> BinaryIO:
        return _DurableFile(path, "x")

    def set_modified(self, path: str, modified_ms: int) -> None:
        # Some mounts keep no times, and `sync` then compares the content.
        with contextlib.suppress(OSError):
            os.utime(path, ns=(modified_ms * 1_000_000,) * 2)


class _DurableFile(io.FileIO):
    def close(self) -> None:
        try:
            if not self.closed:
                os.fsync(self.fileno())
        finally:
            super().close()


def _sync_folder(path: str) -> None:
    # The change has been made already, and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
