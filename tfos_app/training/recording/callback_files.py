"""Keras's three callbacks that write files write them on the chief's disk, and we move them."""

import hashlib
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import keras

from tfos_app import storage
from tfos_app.cluster.node.runtime import Runtime
from tfos_app.runs.summaries.events import EventReader
from tfos_app.runs.summaries.stream import check_writable
from tfos_app.storage.background import BackgroundThread
from tfos_app.training.recording.event_streams import EventStreams

Saved = dict[str, Any] | None
"""Each one's state by its key, or None if the run starts afresh."""

_MOST_WAITING = 4


class Uploader:
    """A file that is still waiting gives way to a newer one for the same URI."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._thread = runtime, BackgroundThread("callback-files")
        self.flush, self.wait = self._thread.flush, self._thread.wait

    def put(self, local: Path, uri: str) -> None:
        """Takes `local` away."""
        name = f"upload-{hashlib.sha256(os.fsencode(uri)).hexdigest()}"
        waiting = local.replace(self._runtime.scratch / name)
        self._thread.submit(partial(self._upload, waiting, uri), key=uri)
        if self._thread.waiting > _MOST_WAITING:
            with self._runtime.controller.under_storage_deadline():
                self.flush()

    def _upload(self, waiting: Path, uri: str) -> None:
        if waiting.exists():  # or the task before this one came late enough to take it
            taken = waiting.replace(waiting.with_name("uploading"))
            self._runtime.folder.retry(f"writing {uri}", lambda: storage.upload(taken, uri))
            taken.unlink()


class CallbackFiles:
    key: str
    streams: EventStreams | None = None

    def collect(self) -> None:
        """Sends on what the callback has written since the last call."""

    def state(self) -> Any:
        return None


def redirect(
    callback: Any, runtime: Runtime, uploader: Uploader, saved: Saved, epoch: int
) -> CallbackFiles | None:
    if isinstance(callback, keras.callbacks.TensorBoard):
        return _Summaries(callback, runtime, uploader, saved)
    if isinstance(callback, keras.callbacks.CSVLogger):
        return _Table(callback, runtime, uploader, saved, epoch)
    if isinstance(callback, keras.callbacks.ModelCheckpoint) and _is_remote(callback.filepath):
        return _Models(callback, runtime, uploader)
    return None


class _Models(CallbackFiles):
    def __init__(self, callback: Any, runtime: Runtime, uploader: Uploader) -> None:
        self.key = f"ModelCheckpoint {callback.filepath}"
        # A folder's name may hold a placeholder too.
        self._uri = callback.filepath.partition("{")[0].rpartition("/")[0]
        check_writable(self._uri, "ModelCheckpoint")
        self._local, self._uploader = _staging(runtime), uploader
        literal = str(self._local).replace("{", "{{").replace("}", "}}")
        callback.filepath = literal + callback.filepath.removeprefix(self._uri)

    def collect(self) -> None:
        for file in _files_in(self._local):
            self._uploader.put(file, storage.join(self._uri, str(file.relative_to(self._local))))


class _Table(CallbackFiles):
    def __init__(
        self, callback: Any, runtime: Runtime, uploader: Uploader, saved: Saved, epoch: int
    ) -> None:
        self._uri, self._uploader = storage.resolve(callback.filename), uploader
        self.key = f"CSVLogger {self._uri}"
        callback.append = callback.append or saved is not None
        self._local = Path(callback.filename)
        if not storage.is_local(self._uri):
            check_writable(storage.parent(self._uri), "CSVLogger")
            self._local = _staging(runtime) / "log.csv"
            callback.filename = str(self._local)
            if callback.append and runtime.folder.has(self._uri):
                runtime.folder.retry(
                    f"reading {self._uri}", lambda: storage.download(self._uri, self._local)
                )
        self._sent_bytes = self.state()
        if saved and self.key in saved and self._sent_bytes > saved[self.key]:
            kept = without_rows_from(self._local.read_bytes(), saved[self.key], epoch, callback.sep)
            storage.write_bytes(str(self._local.resolve()), kept)
            self.collect()

    def collect(self) -> None:
        if not storage.is_local(self._uri) and (size := self.state()) != self._sent_bytes:
            self._sent_bytes = size
            shutil.copy(self._local, copy := self._local.with_name("copy"))
            self._uploader.put(copy, self._uri)

    def state(self) -> int:
        return self._local.stat().st_size if self._local.is_file() else 0


def without_rows_from(table: bytes, size: int, epoch: int, separator: str) -> bytes:
    """Drops the epochs that were logged after the table had `size` bytes, and will be run again.

    Rows that do not continue those are another run's, and stay.
    """
    rest = table[size:].splitlines(keepends=True)
    kept = table[:size] if size else rest.pop(0)  # the header
    while rest and rest[0].startswith(f"{epoch}{separator}".encode()):
        rest.pop(0)
        epoch += 1
    return kept + b"".join(rest)


class _Summaries(CallbackFiles):
    streams: EventStreams

    def __init__(self, callback: Any, runtime: Runtime, uploader: Uploader, saved: Saved) -> None:
        self._uri, self._uploader = storage.resolve(callback.log_dir), uploader
        self.key = f"TensorBoard {self._uri}"
        check_writable(self._uri, "TensorBoard")
        self._local = _staging(runtime)
        callback.log_dir = str(self._local)
        own = {} if saved is None else saved.get(self.key)
        if own:
            callback.write_graph = False  # it is there already
        # Other runs may share the folder, so this run's files carry its id.
        self.streams = EventStreams(self._uri, runtime.folder.identity(), runtime, own)
        for name, tail in self.streams.tails.items():
            self.streams[name].add(tail)
        self._readers: dict[Path, EventReader] = {}

    def collect(self) -> None:
        for file in _files_in(self._local):
            inside = file.relative_to(self._local)
            if "tfevents" not in file.name:
                self._uploader.put(file, storage.join(self._uri, str(inside)))
                continue
            if file not in self._readers:
                self._readers[file] = EventReader(file)
            self.streams[str(inside.parent)].add(self._readers[file].records())

    def state(self) -> dict[str, Any]:
        return self.streams.state()


def _is_remote(path: str) -> bool:
    return not storage.is_local(storage.resolve(path))


def _staging(runtime: Runtime) -> Path:
    return Path(tempfile.mkdtemp(prefix="callback-", dir=runtime.scratch))


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())
