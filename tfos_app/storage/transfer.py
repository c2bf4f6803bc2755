"""Streams a file or a tree between the local disk and a store."""

import shutil
from collections import deque
from contextvars import copy_context
from pathlib import Path
from threading import Thread

from tfos_app.storage.content import open_read, open_write
from tfos_app.storage.failures import missing
from tfos_app.storage.folders import make_dirs, walk
from tfos_app.storage.streams import CHUNK_BYTES
from tfos_app.storage.uris import join

# Closing an HDFS file can take half a second, however small it is.
_FILES_AT_ONCE = 8


def upload(local: Path, uri: str) -> None:
    """Makes `uri` a copy of `local`. Each file is atomic; other files under `uri` stay."""
    _copy(str(Path(local).resolve()), uri)


def download(uri: str, local: Path) -> None:
    """Makes `local` a copy of `uri`. Each file is atomic; other files under `local` stay."""
    _copy(uri, str(Path(local).resolve()))


def _copy(src: str, dst: str) -> None:
    src = join(src)
    entries = walk(src)
    if not entries:
        raise missing(src)
    files = []
    for entry in entries:
        target = join(dst, entry.uri.removeprefix(src))
        if entry.is_dir:
            make_dirs(target)
        else:
            files.append((entry.uri, target))
    _copy_files(deque(files))


def _copy_files(pending: deque[tuple[str, str]]) -> None:
    # Not a ThreadPoolExecutor: a thread stuck on a silent store would keep the process alive.
    failures: list[BaseException] = []
    threads = [
        Thread(target=copy_context().run, args=(_drain, pending, failures), daemon=True)
        for _ in range(min(len(pending), _FILES_AT_ONCE))
    ]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        pending.clear()
    if failures:
        raise failures[0]


def _drain(pending: deque[tuple[str, str]], failures: list[BaseException]) -> None:
    while not failures:
        try:
            src, dst = pending.popleft()
        except IndexError:
            return
        try:
            with open_read(src) as source, open_write(dst) as sink:
                shutil.copyfileobj(source, sink, CHUNK_BYTES)
        except BaseException as error:
            failures.append(error)
