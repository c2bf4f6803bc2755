"""Moves bytes to and from local disks, HDFS, S3, OBS and other fsspec stores.

`resolve` turns what a user wrote into a resolved URI: "/a/b" or "scheme://authority/a/b", never
percent-encoded. Every other function takes resolved URIs. A missing file raises
FileNotFoundError, and any other failure of a store raises StorageError.

A call passes from `files` or `folders` through `schemes`, which finds the client, and `deadlines`,
which watches it, to one of the `stores`. It may import `system`, `spec` and `errors`.
"""

from tfos_app.storage.deadlines import with_retries
from tfos_app.storage.files import (
    create_new,
    download,
    open_read,
    open_write,
    read_bytes,
    upload,
    write_bytes,
)
from tfos_app.storage.folders import (
    exists,
    finish_move,
    is_dir,
    list_dir,
    list_files,
    make_dirs,
    make_private,
    move,
    moves_at_once,
    remove,
)
from tfos_app.storage.resolution import resolve
from tfos_app.storage.stores.base import Entry
from tfos_app.storage.uris import basename, is_local, join, parent

__all__ = [
    "Entry",
    "basename",
    "create_new",
    "download",
    "exists",
    "finish_move",
    "is_dir",
    "is_local",
    "join",
    "list_dir",
    "list_files",
    "make_dirs",
    "make_private",
    "move",
    "moves_at_once",
    "open_read",
    "open_write",
    "parent",
    "read_bytes",
    "remove",
    "resolve",
    "upload",
    "with_retries",
    "write_bytes",
]
