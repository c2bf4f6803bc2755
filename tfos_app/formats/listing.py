"""Finds the data files that a URI means: a file, a folder or a glob."""

import logging
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.storage.folders import find

# Present in a folder only while a write swaps its files.
COMMIT_MARKER = "_COMMITTING"
SUCCESS_MARKER = "_SUCCESS"
MAX_ALTERNATIVES = 1000

_WILDCARD = re.compile(r"[*?[{]")
_BRACES = re.compile(r"\{([^{}]*)\}")

_logger = logging.getLogger(__name__)


def data_files(uri: str) -> list[storage.Entry]:
    """The files under a resolved URI that are neither hidden nor empty, sorted by path."""
    if root := find(uri):
        roots = [root]
    elif not _WILDCARD.search(uri):
        raise SpecError(
            f"{uri} does not exist. Check the path; one with no scheme is on Spark's default "
            "file system, and a local one starts with file://."
        )
    elif not (roots := _matches(uri)):
        raise SpecError(f"Nothing matches {uri}. Check the pattern against {base_of(uri)}.")
    files = {file.uri: file for root in roots for file in _walk(root) if file.size}
    return [files[name] for name in sorted(files)]


def base_of(uri: str) -> str:
    """The part of a URI that is no pattern. A path that exists is never one."""
    while _WILDCARD.search(uri) and not storage.exists(uri) and storage.parent(uri) != uri:
        uri = storage.parent(uri)
    return uri


def is_empty_output(uri: str) -> bool:
    """Whether this is what a DataFrame with no rows writes."""
    is_finished = storage.is_dir(uri) and storage.exists(storage.join(uri, SUCCESS_MARKER))
    return is_finished and not data_files(uri)


def _matches(uri: str) -> list[storage.Entry]:
    base = base_of(uri)
    start, found = find(base), []
    for pattern in _alternatives(uri.removeprefix(base)):
        level = [start] if start else []
        for part in filter(None, pattern.replace("[^", "[!").split("/")):
            children = (child for entry in level if entry.is_dir for child in _visible(entry.uri))
            level = [child for child in children if fnmatchcase(child.name, part)]
        found += level
    return found


def _alternatives(pattern: str) -> set[str]:
    """`{a,b}` written out, from the innermost braces on."""
    finished, pending = set(), {pattern}
    while pending:
        if braces := _BRACES.search(text := pending.pop()):
            before, after = text[: braces.start()], text[braces.end() :]
            pending |= {before + choice + after for choice in braces[1].split(",")}
        else:
            finished.add(text)
        if len(finished) + len(pending) > MAX_ALTERNATIVES:
            raise SpecError(
                f"The braces in {pattern} give more than the limit of {MAX_ALTERNATIVES:,} "
                "patterns. Use * or [0-9] for some of them."
            )
    return finished


def _walk(entry: storage.Entry) -> Iterator[storage.Entry]:
    if not entry.is_dir:
        yield entry
        return
    children = _visible(entry.uri)
    if {"train", "test"} <= {child.name for child in children}:
        _logger.warning("Reading both train and test in %s; add /train for one of them", entry.uri)
    for child in children:
        yield from _walk(child)


def _visible(folder: str) -> list[storage.Entry]:
    entries = storage.list_dir(folder)
    if any(entry.name == COMMIT_MARKER for entry in entries):
        raise SpecError(
            f"{folder} is being written, or its write was interrupted ({COMMIT_MARKER} is there). "
            "Wait for the write, or run it again with overwrite."
        )
    return [entry for entry in entries if not _is_hidden(entry)]


def _is_hidden(entry: storage.Entry) -> bool:
    # As in Spark, a partition folder counts even if its column's name starts with "_".
    is_partition = entry.is_dir and "=" in entry.name
    return entry.name.startswith("." if is_partition else ("_", "."))
