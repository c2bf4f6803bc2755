"""TensorFlow's calls on whole files and folders, with the outcomes that it gets from a disk."""

import errno
import re
from fnmatch import fnmatchcase
from functools import partial

from tfos_app import storage
from tfos_app.filesystem.status import retried
from tfos_app.storage.failures import StorageRefused, missing
from tfos_app.storage.files import copy_file
from tfos_app.storage.folders import find
from tfos_app.storage.stores.base import is_scaffolding

_WILDCARD = re.compile(r"[*?[\\]")
# An escaped character, or a set, in which TensorFlow also negates with "^".
_DIFFERS_IN_PYTHON = re.compile(r"\\(.)|\[([!^]?)(\]?[^]]*)\]", re.DOTALL)
# libhdfs's name for fs.defaultFS.
_DEFAULT_HOST = re.compile(r"^hdfs://default(?=/|$)")


def resolved(name: str) -> str:
    return storage.resolve(_DEFAULT_HOST.sub("hdfs://", name))


def look_up(uri: str) -> storage.Entry | None:
    return retried(f"looking at {uri}", partial(find, uri))


def stat(uri: str) -> storage.Entry:
    if entry := look_up(uri):
        return entry
    raise missing(uri)


def require_no_folder(entry: storage.Entry | None) -> None:
    if entry and entry.is_dir:
        raise StorageRefused(f"{entry.uri} is a folder, where a file is needed.")


def children(name: str) -> list[str]:
    return [entry.name for entry in _listing(stat(resolved(name)).uri)]


def before_wildcards(pattern: str) -> str:
    """The folder in which they begin, or all of it if it has none."""
    wildcard = _WILDCARD.search(pattern)
    return pattern[: pattern.rindex("/", 0, wildcard.start())] if wildcard else pattern


def glob(pattern: str) -> list[str]:
    """The matches keep the pattern's own spelling. TensorFlow's would take an outage for none."""
    if (start := before_wildcards(pattern)) == pattern:
        return [pattern] if look_up(resolved(pattern)) else []
    root = look_up(resolved(start + "/"))
    level = [(start, root)] if root else []
    for part in filter(None, pattern.removeprefix(start).split("/")):
        wanted = _DIFFERS_IN_PYTHON.sub(_for_fnmatch, part)
        level = [
            (f"{name}/{child.name}", child)
            for name, entry in level
            for child in (_listing(entry.uri) if entry.is_dir else ())
            if fnmatchcase(child.name, wanted)
        ]
    return [name for name, _ in level]


def make_dir(uri: str) -> None:
    if look_up(uri):
        raise FileExistsError(errno.EEXIST, "It exists", uri)
    make_dirs(uri)


def make_dirs(uri: str) -> None:
    retried(f"making {uri}", partial(storage.make_dirs, uri))


def delete_file(uri: str) -> None:
    require_no_folder(stat(uri))
    _remove(uri)


def delete_dir(uri: str) -> None:
    if _listing(stat(uri).uri):
        raise StorageRefused(f"Cannot remove the folder {uri}, which is not empty.")
    _remove(uri)


def delete_tree(uri: str) -> None:
    _remove(stat(uri).uri)


def rename(source: str, target: str) -> None:
    if stat(source).is_dir and source != target and (taken := look_up(target)) and taken.is_dir:
        delete_dir(target)
    if source != target:
        retried(f"moving {source}", partial(storage.finish_move, source, target))


def copy(source: str, target: str) -> None:
    require_no_folder(stat(source))
    retried(f"copying {source}", partial(copy_file, source, target))


def _listing(uri: str) -> list[storage.Entry]:
    entries = retried(f"listing {uri}", partial(storage.list_dir, uri))
    return [entry for entry in entries if not is_scaffolding(entry.name)]


def _remove(uri: str) -> None:
    retried(f"removing {uri}", partial(storage.remove, uri))


def _for_fnmatch(found: re.Match[str]) -> str:
    if found[1] is not None:
        return f"[{found[1]}]" if found[1] in "*?[" else found[1]
    return f"[{'!' if found[2] else ''}{found[3]}]"
