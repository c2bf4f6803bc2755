"""Chooses the store that serves a URI, and keeps one client for it in each process."""

import os

from tfos_app.errors import SpecError
from tfos_app.storage import hadoop_conf
from tfos_app.storage.local import LocalStore
from tfos_app.storage.store import Store
from tfos_app.storage.uris import split

HADOOP_SCHEMES = ("hdfs", "viewfs")

# No client is ever dropped, since that waits for its threads, which may be stuck or, in a forked
# child, gone. The pid in the key keeps such a child from using its parent's clients.
_stores: dict[tuple[object, ...], Store] = {}
_retired: list[Store] = []


def locate(uri: str) -> tuple[Store, str]:
    """The store of a resolved URI, and the path in it."""
    scheme, authority, path = split(uri)
    settings = (hadoop_conf.folder(), os.environ.get("HADOOP_USER_NAME"))
    key = (os.getpid(), scheme, authority, settings)
    return _stores.get(key) or _stores.setdefault(key, _connect(scheme, authority)), path


def reconnect() -> None:
    """Makes later calls use new clients, since a silent connection may never come back."""
    _retired.extend(list(_stores.values()))
    _stores.clear()


def check_scheme(scheme: str) -> None:
    if scheme in HADOOP_SCHEMES:
        return
    import fsspec

    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise SpecError(
            f"Unknown storage scheme {scheme}://. Use a local path or hdfs://, "
            "or install the fsspec package that provides it."
        ) from None
    except ImportError as error:
        raise SpecError(f"The storage scheme {scheme}:// lacks a package: {error}") from None


def _connect(scheme: str, authority: str) -> Store:
    # The clients are imported on first use, to keep `import tfos_app` quick.
    if not scheme:
        return LocalStore()
    if scheme in HADOOP_SCHEMES:
        from tfos_app.storage.hdfs import HdfsStore

        return HdfsStore(scheme, authority)
    check_scheme(scheme)
    from tfos_app.storage.other import FsspecStore

    return FsspecStore(scheme, authority)
