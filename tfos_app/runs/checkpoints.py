"""Storing, finding and pruning checkpoints.

A checkpoint is a folder. Its state is nested dicts and lists of arrays, in one `.npz` file with no
pickle in it. It exists only while it has its marker, which holds the state's size and checksum, and
is written last and removed first.

The rows of large tables are in files of their own, in one folder for all checkpoints, since later
ones build on earlier ones' files. The marker names all that its checkpoint needs.
"""

import contextlib
import json
import logging
import posixpath
import re
import secrets
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.runs.folder import FORMAT, RunFolder

MARKER = "COMMITTED"
_STATE = "state.npz"
_ROWS = "rows"
_TREE = "tree.json"
_NAME = re.compile(r"step-\d{12}")

_logger = logging.getLogger("tfos_app")


class DamagedArchive(Exception):
    pass


def name_of(updates: int) -> str:
    return f"step-{updates:012d}"


@dataclass(frozen=True)
class Checkpoints:
    folder: RunFolder
    scratch: Path

    def committed(self) -> list[str]:
        """Their names, oldest first."""
        return [name for name in self._names() if MARKER in self.folder.names_in(self.uri(name))]

    def uri(self, name: str, *inside: str) -> str:
        return storage.join(self.folder.checkpoints, name, *inside)

    def commit(self, name: str, state: Any, still_ours: Callable[[], None]) -> None:
        """Its files of rows have been uploaded."""
        with tempfile.NamedTemporaryFile(dir=self.scratch) as local:
            write_archive(state, local)
            local.flush()
            rows = [entry["name"] for entry in _row_files(state)]
            marker: dict[str, Any] = {**describe(local), "format": FORMAT, "rows": rows}
            still_ours()
            earlier = self.folder.names_in(self.uri(name))
            if MARKER in earlier:
                # A step may be stored twice, and the first must stay whole until the second counts.
                marker["state"] = f"state-{secrets.token_hex(4)}.npz"
            uri = self.uri(name, marker.get("state", _STATE))
            self.folder.retry(
                f"writing checkpoint {name}", lambda: storage.upload(Path(local.name), uri)
            )
        still_ours()  # an upload may outlast the lease
        self.folder.write_json(self.uri(name, MARKER), marker)
        for file in {*earlier} - {MARKER, storage.basename(uri)}:
            self.folder.remove(self.uri(name, file))
        _logger.debug("Committed checkpoint %s, of %d bytes", name, marker["bytes"])

    def read(self, uri: str) -> Any:
        """The state in the checkpoint at `uri`, or DamagedArchive."""
        _logger.info("Reading the checkpoint %s", uri)
        with tempfile.TemporaryFile(dir=self.scratch) as local:
            marker = self.folder.read_json(storage.join(uri, MARKER))
            if isinstance(marker, dict) and marker.get("format", 1) > FORMAT:
                raise SpecError(f"{uri} was written by a later release. Upgrade tfos-app.")
            state = marker.get("state", _STATE) if isinstance(marker, dict) else _STATE
            self._fetch(storage.join(uri, posixpath.basename(str(state))), local, marker)
            return read_archive(local)

    def upload_rows(self, local: IO[bytes], name: str) -> None:
        upload = partial(storage.upload, Path(local.name), self.uri(_ROWS, name))
        self.folder.retry(f"writing the rows of checkpoint {name}", upload)

    @contextlib.contextmanager
    def open_rows(self, entry: dict[str, Any]) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile(dir=self.scratch) as local:
            self._fetch(self.uri(_ROWS, posixpath.basename(entry["name"])), local, entry)
            local.seek(0)
            yield local

    def verify_rows(self, state: Any) -> None:
        for entry in _row_files(state):
            with self.open_rows(entry):
                pass

    def newest(
        self, warn: Callable[[str], None], load_rows: Callable[[Any], None] = lambda _: None
    ) -> tuple[str, Any] | None:
        """The newest checkpoint that is whole. Damaged ones after it stop counting."""
        damaged: dict[str, str] = {}
        for name in reversed(self.committed()):
            try:
                load_rows(state := self.read(self.uri(name)))
            except DamagedArchive as error:
                damaged[name] = str(error)
                continue
            for skipped, reason in damaged.items():
                warn(f"Checkpoint {skipped} is damaged ({reason}); falling back to {name}.")
                self.folder.remove(self.uri(skipped, MARKER))
            return name, state
        if damaged:
            raise SpecError(
                f"every checkpoint in {self.folder.checkpoints} is damaged: {json.dumps(damaged)}. "
                "Restore one from a backup, or choose another run_dir."
            )
        return None

    def prune(self, keep: int, spared: Collection[str] = ()) -> None:
        """Deletes what is older than the last `keep` committed checkpoints."""
        if len(self._names()) <= keep:
            return
        committed = self.committed()
        kept, spared = committed[-keep:], [*spared, *self._fallback(committed, keep)]
        for name in self._names():
            if kept and name < kept[0] and name not in spared:
                # The marker goes first, so that a crash leaves no half of a committed one.
                self.folder.remove(self.uri(name, MARKER))
                self.folder.remove(self.uri(name))
        self._prune_rows()

    def unscored(self) -> list[str]:
        scored = set(self.folder.scored())
        return [name for name in self.committed() if name not in scored]

    def _fallback(self, committed: list[str], keep: int) -> list[str]:
        """One more, if damage to one file of rows would spoil all that are kept."""

        def base_of(name: str) -> Any:
            marker = self.folder.read_json(self.uri(name, MARKER))
            return marker.get("rows", [])[:1] if isinstance(marker, dict) else []

        if keep == 1 or len(committed) <= keep or not (base := base_of(committed[-1])):
            return []
        return [name for name in committed if base_of(name) != base][-1:]

    def _prune_rows(self) -> None:
        """No upload is under way: the next checkpoint begins only after this."""
        if not (stored := self.folder.names_in(self.uri(_ROWS))):
            return
        markers = [self.folder.read_json(self.uri(name, MARKER)) for name in self.committed()]
        if markers and all(isinstance(marker, dict) for marker in markers):
            for name in {*stored}.difference(*(marker.get("rows", ()) for marker in markers)):
                self.folder.remove(self.uri(_ROWS, name))

    def _fetch(self, uri: str, local: IO[bytes], expected: Any) -> None:
        def copy() -> None:
            local.seek(0)
            local.truncate()
            with storage.open_read(uri) as remote:
                shutil.copyfileobj(remote, local, 1 << 20)

        try:
            self.folder.retry(f"reading {uri}", copy)
        except FileNotFoundError:
            raise DamagedArchive(f"its {storage.basename(uri)} is missing") from None
        if not (isinstance(expected, dict) and describe(local).items() <= expected.items()):
            raise DamagedArchive(f"its {storage.basename(uri)} does not match its {MARKER} marker")

    def _names(self) -> list[str]:
        names = self.folder.names_in(self.folder.checkpoints)
        return [name for name in names if _NAME.fullmatch(name)]


def _row_files(state: Any) -> list[dict[str, Any]]:
    return [entry for files in (state.get("tables") or {}).get("chain", ()) for entry in files]


def describe(stream: IO[bytes]) -> dict[str, int]:
    stream.seek(0)
    checksum = 0
    while block := stream.read(1 << 20):
        checksum = zlib.crc32(block, checksum)
    return {"bytes": stream.tell(), "crc32": checksum}


def write_archive(tree: Any, stream: IO[bytes]) -> None:
    arrays: list[Any] = []

    def reference(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")
        # NumPy's format has no bfloat16 or float8, and float32 holds each of their values.
        arrays.append(value.astype(np.float32) if value.dtype.isbuiltin == 2 else value)
        return {"$array": len(arrays) - 1}

    text = json.dumps(tree, default=reference)
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(_TREE, text)
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_archive(stream: IO[bytes]) -> Any:
    try:
        with zipfile.ZipFile(stream) as archive:

            def resolve(item: dict[str, Any]) -> Any:
                if "$array" not in item:
                    return item
                with archive.open(f"{item['$array']}.npy") as member:
                    return np.lib.format.read_array(member, allow_pickle=False)

            return json.loads(archive.read(_TREE), object_hook=resolve)
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise DamagedArchive(str(error)) from error
