"""An output folder of data files: tasks write to a hidden folder, and the driver commits."""

import logging
import posixpath
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.formats.listing import COMMIT_MARKER, SUCCESS_MARKER
from tfos_app.formats.partitions import is_partition
from tfos_app.storage import threads

_PART = re.compile(r"part-(\d+)-[0-9a-f]{8}\.(tfrecord(\.gz|\.deflate)?|csv|parquet|pickle)")
_STAGING = re.compile(r"_staging-[0-9a-f]{8}")
_MOVES_AT_ONCE = 8

_Move = tuple[str, str]

_logger = logging.getLogger(__name__)


class Mode(StrEnum):
    """What to do where there is earlier output. The names are Spark's."""

    ERROR = "error"
    APPEND = "append"
    OVERWRITE = "overwrite"
    IGNORE = "ignore"

    @classmethod
    def of(cls, name: object = None, overwrite: bool = False) -> "Mode":
        text = str(name or (cls.OVERWRITE if overwrite else cls.ERROR)).lower()
        text = cls.ERROR if text in ("errorifexists", "default") else text
        if text not in list(cls):
            raise SpecError(f"mode must be one of {', '.join(cls)}; got {name!r}")
        if overwrite and text != cls.OVERWRITE:
            raise SpecError(f"overwrite=True and mode={name!r} disagree. Give one of them.")
        return cls(text)


@dataclass(frozen=True)
class Part:
    """A staged file."""

    name: str
    suffix: str
    folder: str = ""
    """Where it belongs, relative to the output."""


def is_ignored(uri: str, mode: Mode) -> bool:
    if mode is not Mode.IGNORE or not storage.exists(uri):
        return False
    return not storage.is_dir(uri) or bool(_entries(uri))


def check_output(uri: str, mode: Mode) -> list[str]:
    """The relative paths that a write to `uri` would replace, or a SpecError if it must not."""
    if not storage.exists(uri):
        return []
    if not storage.is_dir(uri):
        raise SpecError(f"{uri} is a file, and the output is a folder. Choose another path.")
    if mode is Mode.APPEND:
        return _check_append(uri)
    paths = list(_own_files(uri, ""))
    if paths and mode is not Mode.OVERWRITE:
        raise SpecError(
            f"{uri} already exists. Choose another path, or replace it with overwrite=True "
            "(--overwrite on a command line)."
        )
    # The success marker goes first, so that it never stands beside a part of the files.
    return sorted(set(paths) - {COMMIT_MARKER}, key=lambda path: (path != SUCCESS_MARKER, path))


class StagedOutput:
    """One write. As a context manager it cleans up after itself; tasks get a pickled copy."""

    def __init__(self, uri: str, mode: Mode) -> None:
        check_output(uri, mode)
        self._uri, self._mode = uri, mode
        self._id = uuid.uuid4().hex[:8]
        self.staging = storage.join(uri, f"_staging-{self._id}")
        self._marker = storage.join(uri, COMMIT_MARKER)
        self._is_new = not storage.exists(uri)
        self._touched: set[str] = set()

    def __enter__(self) -> "StagedOutput":
        storage.make_dirs(self.staging)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.clean_up(failed=error_type is not None)

    def write_part(self, content: Iterable[bytes], suffix: str, folder: str = "") -> Part:
        """Stages one file, under a name that no other attempt shares."""
        part = Part(uuid.uuid4().hex, suffix, folder)
        with storage.open_write(storage.join(self.staging, part.name)) as stream:
            stream.writelines(content)
        return part

    def commit(self, parts: Sequence[Part]) -> None:
        """Moves these staged files in and the replaced ones out, or puts everything back."""
        old = check_output(self._uri, self._mode)
        self._require_staged(parts)
        storage.write_bytes(storage.join(self.staging, "done"), b"")
        outgoing = [(storage.join(self._uri, n), storage.join(self.staging, "old", n)) for n in old]
        new = self._final_paths(parts)
        self._touched = {posixpath.dirname(path) for path in [*old, *new]}
        incoming = list(map(self._unstaging, [part.name for part in parts], new))
        last = self._unstaging("done", SUCCESS_MARKER)
        self._move_all([outgoing[:1], outgoing[1:], incoming, [last]])

    def clean_up(self, *, failed: bool) -> None:
        try:
            if failed and storage.exists(self._marker):
                return  # the old files may be in the staging folder
            storage.remove(self.staging)
            # An append leaves them, as one may belong to another append that is running.
            if not failed and self._mode is not Mode.APPEND:
                self._remove_stale_staging()
            self._remove_empty_folders()
        except OSError as error:
            _logger.warning("Could not remove %s, which readers skip: %s", self.staging, error)

    def _final_paths(self, parts: Sequence[Part]) -> list[str]:
        """Appended files sort after the earlier ones."""
        appended = {part.folder for part in parts} if self._mode is Mode.APPEND else ()
        entries = (e for name in appended for e in storage.list_dir(storage.join(self._uri, name)))
        numbers = [int(found[1]) for entry in entries if (found := _PART.fullmatch(entry.name))]
        first = max(numbers, default=-1) + 1
        digits = max(5, len(str(first + len(parts))))
        return [
            posixpath.join(part.folder, f"part-{number:0{digits}}-{self._id}{part.suffix}")
            for number, part in enumerate(parts, first)
        ]

    def _unstaging(self, staged: str, path: str) -> _Move:
        return storage.join(self.staging, staged), storage.join(self._uri, path)

    def _require_staged(self, parts: Sequence[Part]) -> None:
        staged = {file.uri for file in storage.list_files(self.staging)}
        if {storage.join(self.staging, part.name) for part in parts} - staged:
            raise SpecError(
                f"The driver cannot see the files that the executors wrote under {self._uri}. "
                "Write to storage that they share, such as HDFS, and from one job at a time."
            )

    def _move_all(self, steps: Sequence[Sequence[_Move]]) -> None:
        """The marker stops readers meanwhile, so no move needs to be atomic."""
        was_interrupted = storage.exists(self._marker)
        storage.write_bytes(self._marker, b"")
        begun = []

        def move(pair: _Move) -> None:
            begun.append(pair)
            storage.move(*pair)

        try:
            for step in steps:
                # On an object store each move is a copy inside the store, which takes a while.
                threads.for_each(move, step, _MOVES_AT_ONCE)
        except BaseException:
            for source, target in reversed(begun):
                _undo_move(source, target)
            if not was_interrupted:
                storage.remove(self._marker)
            raise
        storage.remove(self._marker)

    def _remove_stale_staging(self) -> None:
        for entry in storage.list_dir(self._uri):
            if _STAGING.fullmatch(entry.name):
                storage.remove(entry.uri)

    def _remove_empty_folders(self) -> None:
        for folder in sorted(self._touched, reverse=True):
            while folder and not storage.list_dir(uri := storage.join(self._uri, folder)):
                storage.remove(uri)
                folder = posixpath.dirname(folder)
        if self._is_new and not storage.list_dir(self._uri):
            storage.remove(self._uri)


def _check_append(uri: str) -> list[str]:
    names = {entry.name for entry in _entries(uri)}
    if COMMIT_MARKER in names:
        raise SpecError(
            f"{uri} is being written, or its write was interrupted ({COMMIT_MARKER} is there), so "
            "nothing can be appended. Wait for the write, or replace the folder with overwrite."
        )
    return sorted(names & {SUCCESS_MARKER})


def _own_files(uri: str, folder: str) -> Iterator[str]:
    for entry in _entries(storage.join(uri, folder)):
        path = posixpath.join(folder, entry.name)
        if entry.is_dir and is_partition(entry.name):
            yield from _own_files(uri, path)
        elif not entry.is_dir and _is_ours(path):
            yield path
        else:
            raise SpecError(
                f"{uri} already exists and holds {path!r}, which this library did not write and "
                "will not overwrite. Choose another path, or remove the folder yourself."
            )


def _undo_move(source: str, target: str) -> None:
    """A move that failed may have made its copy, or even have finished."""
    if storage.exists(source):
        storage.remove(target)
    else:
        storage.move(target, source)


def _entries(uri: str) -> list[storage.Entry]:
    """Without what other tools and failed writes leave behind."""
    entries = storage.list_dir(uri)
    return [e for e in entries if not (e.name.startswith(".") or _STAGING.fullmatch(e.name))]


def _is_ours(path: str) -> bool:
    is_marker = path in (SUCCESS_MARKER, COMMIT_MARKER)
    return is_marker or bool(_PART.fullmatch(posixpath.basename(path)))
