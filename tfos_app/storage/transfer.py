"""Streams a file or a tree between the local disk and a store."""

import shutil
from pathlib import Path

from tfos_app.storage import threads
from tfos_app.storage.content import open_read, open_write
from tfos_app.storage.failures import missing
from tfos_app.storage.folders import make_dirs, walk
from tfos_app.storage.streams import CHUNK_BYTES
from tfos_app.storage.uris import join

# Closing an HDFS file can take half a second, however small it is.
FILES_AT_ONCE = 8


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
    threads.for_each(lambda pair: copy_file(*pair), files, FILES_AT_ONCE)


def copy_file(src: str, dst: str) -> None:
    with open_read(src) as source, open_write(dst) as sink:
        shutil.copyfileobj(source, sink, CHUNK_BYTES)
