"""HDFS through hdfs-native's own client, since its fsspec class cuts names at '?' and '#'."""

import posixpath
from collections.abc import Iterator
from typing import BinaryIO, cast

from hdfs_native import Client, WriteOptions

from tfos_app.storage.store import Status


class HdfsStore:
    def __init__(self, scheme: str, authority: str) -> None:
        self._client = Client(f"{scheme}://{authority}")

    def status(self, path: str) -> Status:
        found = self._client.get_file_info(path)
        return Status(found.length, found.isdir)

    def children(self, path: str) -> Iterator[tuple[str, Status]]:
        for found in self._client.list_status(path):
            yield posixpath.basename(found.path), Status(found.length, found.isdir)

    def make_dirs(self, path: str) -> None:
        self._client.mkdirs(path, create_parent=True)

    def remove(self, path: str) -> None:
        self._client.delete(path, recursive=True)

    def rename(self, src: str, dst: str, *, replace: bool) -> None:
        self._client.rename(src, dst, overwrite=replace)

    def open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, self._client.read(path))

    def create(self, path: str) -> BinaryIO:
        return cast(BinaryIO, self._client.create(path, WriteOptions(overwrite=False)))
