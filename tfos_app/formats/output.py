"""An output folder of TFRecord files: tasks write to a hidden folder, and the driver commits."""

import logging
import re
import uuid
from collections.abc import Iterable, Sequence
from itertools import chain

import pyarrow as pa

from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.formats.example import encode_examples
from tfos_app.formats.files import COMMIT_MARKER, bounded_slices
from tfos_app.formats.tfrecord import frame_records
from tfos_app.storage import threads

SUCCESS_MARKER = "_SUCCESS"

_PART = re.compile(r"part-\d+-[0-9a-f]{8}\.tfrecord")
_STAGING = re.compile(r"_staging-[0-9a-f]{8}")
_MOVES_AT_ONCE = 8

_Move = tuple[str, str]

log = logging.getLogger(__name__)


def check_output(uri: str, *, overwrite: bool) -> list[str]:
    """The names that a write to `uri` would replace, or a SpecError if it must not."""
    if not storage.exists(uri):
        return []
    if not storage.is_dir(uri):
        raise SpecError(f"{uri} is a file, and the output is a folder. Choose another path.")
    entries = [entry for entry in storage.list_dir(uri) if not _is_litter(entry.name)]
    foreign = [entry.name for entry in entries if entry.is_dir or not _is_ours(entry.name)]
    if foreign:
        raise SpecError(
            f"{uri} already exists and holds {min(foreign)!r}, which write_tfrecords did not "
            "write and will not overwrite. Choose another path, or remove the folder yourself."
        )
    if entries and not overwrite:
        raise SpecError(
            f"{uri} already exists. Choose another path, or replace it with overwrite=True "
            "(--overwrite on a command line)."
        )
    # The success marker goes first, so that it never stands beside a part of the files.
    return sorted(entry.name for entry in entries if entry.name != COMMIT_MARKER)


class StagedOutput:
    """One write. As a context manager it cleans up after itself; tasks get a pickled copy."""

    def __init__(self, uri: str, *, overwrite: bool) -> None:
        check_output(uri, overwrite=overwrite)
        self._uri, self._overwrite = uri, overwrite
        self._id = uuid.uuid4().hex[:8]
        self._staging = storage.join(uri, f"_staging-{self._id}")
        self._marker = storage.join(uri, COMMIT_MARKER)
        self._is_new = not storage.exists(uri)

    def __enter__(self) -> "StagedOutput":
        storage.make_dirs(self._staging)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self._clean_up(failed=error_type is not None)
        except OSError as error:
            log.warning("Could not remove %s, which readers skip: %s", self._staging, error)

    def write_part(self, batches: Iterable[pa.RecordBatch]) -> str | None:
        """Stages one file and returns its name, which no other attempt shares; None if no rows."""
        slices = chain.from_iterable(map(bounded_slices, batches))
        first = next(slices, None)
        if first is None:
            return None
        name = uuid.uuid4().hex
        with storage.open_write(storage.join(self._staging, name)) as stream:
            for batch in chain([first], slices):
                stream.write(frame_records(encode_examples(batch)))
        return name

    def commit(self, parts: Sequence[str]) -> None:
        """Replaces the folder's files with these staged ones, or puts everything back."""
        old = check_output(self._uri, overwrite=self._overwrite)
        self._require_staged(parts)
        storage.write_bytes(storage.join(self._staging, "done"), b"")
        outgoing = [(storage.join(self._uri, n), storage.join(self._staging, n)) for n in old]
        digits = max(5, len(str(len(parts))))
        incoming = [
            self._unstaging(part, f"part-{index:0{digits}}-{self._id}.tfrecord")
            for index, part in enumerate(parts)
        ]
        last = self._unstaging("done", SUCCESS_MARKER)
        self._move_all([outgoing[:1], outgoing[1:], incoming, [last]])

    def _unstaging(self, staged: str, name: str) -> _Move:
        return storage.join(self._staging, staged), storage.join(self._uri, name)

    def _require_staged(self, parts: Sequence[str]) -> None:
        if set(parts) - {entry.name for entry in storage.list_dir(self._staging)}:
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

    def _clean_up(self, *, failed: bool) -> None:
        if not failed:
            for entry in storage.list_dir(self._uri):
                if _STAGING.fullmatch(entry.name):
                    storage.remove(entry.uri)
        elif not storage.exists(self._marker):  # or the old files may be in the staging folder
            storage.remove(self._staging)
            if self._is_new and not storage.list_dir(self._uri):
                storage.remove(self._uri)


def _undo_move(source: str, target: str) -> None:
    """A move that failed may have made its copy, or even have finished."""
    if storage.exists(source):
        storage.remove(target)
    else:
        storage.move(target, source)


def _is_litter(name: str) -> bool:
    return name.startswith(".") or bool(_STAGING.fullmatch(name))


def _is_ours(name: str) -> bool:
    return name in (SUCCESS_MARKER, COMMIT_MARKER) or bool(_PART.fullmatch(name))
