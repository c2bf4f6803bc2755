"""Looks at, lists, makes, moves and removes files and folders."""

import contextlib

from tfos_app.errors import SpecError
from tfos_app.storage import schemes
from tfos_app.storage.failures import StorageRefused, missing
from tfos_app.storage.stores.base import Entry, Status, Store
from tfos_app.storage.threads import progress
from tfos_app.storage.uris import basename, join, parent, split


def find(uri: str) -> Entry | None:
    def look(store: Store, path: str) -> Entry | None:
        try:
            return _entry(uri, store.status(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    return schemes.call("look at", uri, look)


def exists(uri: str) -> bool:
    return find(uri) is not None


def is_dir(uri: str) -> bool:
    entry = find(uri)
    return entry is not None and entry.is_dir


def list_dir(uri: str) -> list[Entry]:
    """What a folder holds, hidden names too, sorted by name. A missing folder holds nothing."""
    entry = find(uri)
    if entry and not entry.is_dir:
        raise StorageRefused(f"Cannot list {uri}: it is a file, not a directory. Give a folder.")
    return _children(uri) if entry else []


def list_files(uri: str) -> list[Entry]:
    """Every file at or under `uri`, hidden ones too, sorted by URI."""
    return sorted((entry for entry in walk(uri) if not entry.is_dir), key=lambda entry: entry.uri)


def walk(uri: str) -> list[Entry]:
    """`uri` and everything under it, each folder before what it holds."""
    root = find(uri)
    entries = [root] if root else []
    for entry in entries:
        if entry.is_dir:
            entries.extend(_children(entry.uri))
    return entries


def make_dirs(uri: str) -> None:
    schemes.call("make the folder", uri, lambda store, path: store.make_dirs(path))


def make_private(uri: str) -> None:
    """Makes a folder, new or not, one that only its owner can enter."""
    make_dirs(uri)
    schemes.call("set the permissions of", uri, lambda store, path: store.make_private(path))


def remove(uri: str) -> None:
    """Removes a file or a whole tree, if it is there."""
    if not basename(join(uri)):
        raise SpecError(f"{uri} is the root of its store and is never removed. Name a folder.")

    def remove_if_there(store: Store, path: str) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            store.remove(path)

    schemes.call("remove", uri, remove_if_there)


def move(src: str, dst: str) -> None:
    """Renames within one store, making parents. Only a file may replace, and only a file."""
    if split(src).at("/") != split(dst).at("/"):
        raise SpecError(f"Cannot move {src} to another store, {dst}. Use download and upload.")
    source, target = find(src), find(dst)
    if source is None:
        raise missing(src)
    if target and (target.is_dir or source.is_dir):
        raise StorageRefused(f"Cannot move {src} to {dst}, which exists. Remove that first.")
    if dst.startswith(src.rstrip("/") + "/"):
        raise StorageRefused(f"Cannot move {src} into itself, to {dst}. Choose another place.")

    def rename(store: Store, path: str) -> None:
        store.prepare_folder(split(parent(dst)).path)
        progress().step()
        store.rename(path, split(dst).path, replace=not source.is_dir)

    if src != dst:
        schemes.call(f"move to {dst} from", src, rename)


def finish_move(src: str, dst: str) -> None:
    """A `move` that is safe to repeat. An earlier try may have moved some of a folder's keys."""
    if is_dir(src) and is_dir(dst):
        for file in list_files(src):
            move(file.uri, dst + file.uri.removeprefix(src))
        remove(src)
    elif exists(src):
        move(src, dst)


def moves_at_once(uri: str) -> bool:
    """Whether a folder there does. On an object store it moves key by key."""
    return split(uri).scheme in ("", *schemes.HADOOP_SCHEMES)


def _children(uri: str) -> list[Entry]:
    def listing(store: Store, path: str) -> list[tuple[str, Status]]:
        found = []
        try:
            for child in store.children(path):
                found.append(child)
                progress().step()
        except FileNotFoundError:
            return []
        return found

    children = sorted(schemes.call("list", uri, listing), key=lambda child: child[0])
    return [_entry(_child(uri, name), found) for name, found in children]


def _child(folder: str, name: str) -> str:
    """An object store takes any key, and one such as "a/../../b" would lead out of its folder."""
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise StorageRefused(
            f"Cannot list {folder}: a key in it has the part {name!r}, which no path can name. "
            "Rename or remove that key with the store's own tools."
        )
    return join(folder, name)


def _entry(uri: str, status: Status) -> Entry:
    return Entry(
        uri, basename(uri), 0 if status.is_dir else status.size, status.is_dir, status.modified_ms
    )
