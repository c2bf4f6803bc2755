"""What we add to a `.keras` file. It is a zip, and Keras ignores the members it does not know."""

import io
import json
import pickle
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np

from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.runs.folder import MODEL_FILE

FORMAT = 1
_MANIFEST = "tfos/preprocess.json"
_FUNCTION = "tfos/preprocess.pkl"
_MEMBERS = (_MANIFEST, _FUNCTION)
PYTHON_RELEASE = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Preprocess:
    function: Callable[[dict[str, Any]], Any]
    columns: Sequence[str]
    """The columns that it was given in training."""
    targets: Mapping[str, Mapping[str, Any]]
    """The dtype and shape of those among them that the model is to predict."""

    def __call__(self, batch: dict[str, Any]) -> Any:
        """Blanks stand in for the targets, since the function may well pass them on."""
        rows = len(next(iter(batch.values())))
        blanks = {name: _blank(rows, **kind) for name, kind in self.targets.items()}
        return self.function(blanks | batch)


def _blank(rows: int, dtype: str, shape: Sequence[int]) -> Any:
    text = {"string": "", "bytes": b""}
    return np.full((rows, *shape), text.get(dtype, 0), object if dtype in text else dtype)


def read_model_file(uri: str) -> bytes:
    """`uri` is resolved, and names the file or the run folder that holds it."""
    if storage.is_dir(uri):
        uri = storage.join(uri, MODEL_FILE)
    if not storage.exists(uri):
        raise SpecError(f"{uri} does not exist. Give a .keras file or a finished run's folder.")
    content = storage.read_bytes(uri)
    if not zipfile.is_zipfile(io.BytesIO(content)):
        raise SpecError(f"{uri} is not a .keras file, or is cut short")
    return content


def attach_preprocess(model_file: Path, preprocess: Preprocess) -> None:
    manifest = {
        "format": FORMAT,
        "python": PYTHON_RELEASE,
        "columns": preprocess.columns,
        "targets": preprocess.targets,
    }
    with zipfile.ZipFile(model_file, "a") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest))
        archive.writestr(_FUNCTION, cloudpickle.dumps(preprocess.function))


def preprocess_members(model_file: bytes) -> dict[str, bytes]:
    """As they are stored, so that no code runs."""
    with zipfile.ZipFile(io.BytesIO(model_file)) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name in _MEMBERS}


def copy_preprocess(members: Mapping[str, bytes], model_file: Path) -> None:
    with zipfile.ZipFile(model_file, "a") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def read_preprocess(model_file: IO[bytes]) -> Preprocess | None:
    with zipfile.ZipFile(model_file) as archive:
        if _MANIFEST not in archive.namelist():
            return None
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] > FORMAT:
            raise SpecError("this model was saved by a later release. Upgrade tfos-app.")
        if manifest["python"] != PYTHON_RELEASE:
            raise SpecError(
                f"this model's preprocess function was saved by Python {manifest['python']}, and "
                f"this is {PYTHON_RELEASE}. Pass the function again as preprocess=..."
            )
        return Preprocess(
            pickle.loads(archive.read(_FUNCTION)), manifest["columns"], manifest["targets"]
        )
