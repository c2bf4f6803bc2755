"""Using a large `.keras` file without reading it: its big arrays are mapped from the local disk.

A thin copy of the file has, in place of each such array, a note of where it lies in the original.
"""

import contextlib
import fcntl
import io
import os
import tempfile
import zipfile
from collections.abc import Iterator
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.models import keras_internals
from tfos_app.models.embeddings.hooks import LARGE_VALUES, making_tables_hollow
from tfos_app.models.saving.stored import (
    WEIGHTS,
    StoredModel,
    open_weights,
    reading_weights,
    require_checksums,
    require_zip,
)

LARGE_FILE_BYTES = 128 << 20
_NOTE = b"tfos-app: an array elsewhere"
# An application's own folders on a host, under YARN and a standalone master, and an executor's.
_SPARKS_FOLDERS = ("LOCAL_DIRS", "SPARK_EXECUTOR_DIRS", "SPARK_LOCAL_DIRS")


def thin_copy(uri: str) -> bytes:
    with storage.open_read(uri) as file, reading_weights(uri):
        require_zip(file, uri)
        with zipfile.ZipFile(file) as stored, zipfile.ZipFile(content := io.BytesIO(), "w") as thin:
            for name in stored.namelist():
                member = _thin_weights(file) if name == WEIGHTS else stored.read(name)
                thin.writestr(zipfile.ZipInfo(name), member)
    return content.getvalue()


def fetch(uri: str, path: Path) -> None:
    """Nothing checks a mapped array when it is used, so this does."""
    storage.download(uri, path)
    with path.open("rb") as file, reading_weights(uri):
        require_zip(file, uri)
        require_checksums(file)


def _thin_weights(file: IO[bytes]) -> bytes:
    with open_weights(file) as (stored, start), h5py.File(content := io.BytesIO(), "w") as thin:

        def copy(path: str, item: Any) -> None:
            if isinstance(item, h5py.Group):
                thin.require_group(path).attrs.update(item.attrs)
            elif start is not None and _is_mappable(item):
                place = np.array([start + item.id.get_offset(), *item.shape], "<i8")
                thin[path] = np.frombuffer(_NOTE + place.tobytes(), np.uint8)
            else:
                stored.copy(item, thin, path)

        stored.visititems(copy)
    return content.getvalue()


def _is_mappable(item: Any) -> bool:
    is_matrix = isinstance(item, h5py.Dataset) and item.ndim == 2 and item.dtype == "<f4"
    return is_matrix and item.size >= LARGE_VALUES and item.id.get_offset() is not None


def resolved(original: Path | None, values: Any) -> Any:
    """With no `original`, zeros of the right shape."""
    if values.dtype != np.uint8 or values.ravel()[: len(_NOTE)].tobytes() != _NOTE:
        return values
    start, rows, width = np.frombuffer(values[len(_NOTE) :].tobytes(), "<i8").tolist()
    if original is None:
        return np.broadcast_to(np.float32(0), (rows, width))
    return np.memmap(original, np.float32, "r", start, (rows, width))


@contextlib.contextmanager
def mapping(original: Path | None) -> Iterator[None]:
    """Around the loading of a thin copy."""
    with (
        keras_internals.reading_weights_as(partial(resolved, original)),
        making_tables_hollow(),
    ):
        yield


def on_this_host(model: StoredModel) -> Path:
    """A copy to map. One process makes it, and the others of the host wait for that.

    A local file is copied too, since Keras saves over a file in place.
    """
    place, state = (
        sha256(repr(each).encode()).hexdigest()[:16] for each in (model.uri, model.files)
    )
    path = _cache_folder() / f"tfos-{place}-{state}"
    with path.with_name(f"tfos-{place}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _require_unchanged(model)
            for older in path.parent.glob(f"tfos-{place}-*"):
                older.unlink()  # whoever has mapped it keeps it
            fetch(model.uri, draft := path.with_suffix(".draft"))
            _require_unchanged(model)
            draft.rename(path)
    return path


def _require_unchanged(model: StoredModel) -> None:
    if StoredModel.find(model.uri).files != model.files:
        raise SpecError(
            f"{model.uri} has changed since it was given to predict or evaluate, and a model of "
            "its size is read where it is used. Call again, or give a path that stays as it is."
        )


def _cache_folder() -> Path:
    """One that is deleted when the application ends."""
    for folders in filter(None, map(os.environ.get, _SPARKS_FOLDERS)):
        if (folder := Path(min(folders.replace(",", os.pathsep).split(os.pathsep)))).is_dir():
            return folder
    return Path(_own_folder().name)


@cache
def _own_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tfos-model-")
