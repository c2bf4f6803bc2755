"""Reads files, and writes them whole or not at all."""

import contextlib
import io
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from tfos_app.storage.failures import missing, translated
from tfos_app.storage.folders import make_dirs
from tfos_app.storage.schemes import locate
from tfos_app.storage.streams import CHUNK_BYTES, Reader, Writer
from tfos_app.storage.uris import join, parent, split


@contextlib.contextmanager
def open_read(uri: str) -> Iterator[BinaryIO]:
    """A buffered, seekable stream."""
    with translated("read", uri):
        store, path = locate(uri)
        try:
            reader = Reader(store.open(path), uri)
        except NotADirectoryError:
            raise missing(uri) from None
    with io.BufferedReader(reader, CHUNK_BYTES) as stream:
        yield stream


@contextlib.contextmanager
def open_write(uri: str) -> Iterator[BinaryIO]:
    """A stream, not seekable, whose content replaces `uri` if the block ends without an error."""
    with _temporary_beside(uri) as temporary:
        with _writing(temporary, uri) as stream:
            yield stream
        _publish(temporary, uri, replace=True)


def read_bytes(uri: str) -> bytes:
    with open_read(uri) as stream:
        return stream.read()


def write_bytes(uri: str, data: bytes) -> None:
    with open_write(uri) as stream:
        stream.write(data)


def create_new(uri: str, data: bytes) -> bool:
    """Writes `uri` unless it exists. Of several callers at once, exactly one gets True."""
    with _temporary_beside(uri) as temporary:
        with _writing(temporary, uri) as stream:
            stream.write(data)
        if _publish(temporary, uri, replace=False):
            return True
        _discard(temporary)
        return False


@contextlib.contextmanager
def _temporary_beside(uri: str) -> Iterator[str]:
    make_dirs(parent(uri))
    # Spark and Hadoop skip names that start with a dot.
    temporary = join(parent(uri), f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
    except BaseException:
        _discard(temporary)
        raise


@contextlib.contextmanager
def _writing(temporary: str, uri: str) -> Iterator[BinaryIO]:
    with translated("write", uri):
        store, path = locate(temporary)
        writer = Writer(store.create(path), uri)
    stream = io.BufferedWriter(writer, CHUNK_BYTES)
    try:
        yield stream
        stream.close()
        writer.finish()
    except BaseException:
        writer.abort()
        raise


def _publish(temporary: str, uri: str, *, replace: bool) -> bool:
    with translated("write", uri):
        store, path = locate(uri)
        try:
            store.rename(split(temporary).path, path, replace=replace)
        except FileExistsError:
            if replace:
                raise
            return False
    return True


def _discard(temporary: str) -> None:
    # Not `remove`: this must also run for an abandoned call, and must not hide the first error.
    with contextlib.suppress(Exception):
        store, path = locate(temporary)
        store.remove(path)
