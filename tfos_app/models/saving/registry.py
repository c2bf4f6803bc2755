"""Models that MLflow keeps, by their `models:/` and `runs:/` URIs."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tfos_app.errors import SpecError, StorageError
from tfos_app.models.saving import stored_code
from tfos_app.runs.folder import MODEL_FILE
from tfos_app.spark import session

FOLDER = "tfos"
"""What `log_model` puts in a model's `data`. It is laid out as a finished run's folder."""
_OBJECTS_FILE = "custom_objects.zip"
# Ours, and then those of MLflow's flavours for Keras and TensorFlow.
_PLACES = (f"data/{FOLDER}", f"data/{MODEL_FILE}", "data/model", "tf2model")


def import_mlflow() -> ModuleType:
    try:
        import mlflow
    except ModuleNotFoundError as error:
        raise SpecError(f"this needs MLflow ({error}): pip install 'tfos-app[mlflow]'") from None
    module: ModuleType = mlflow
    return module


def is_mlflows(uri: object) -> bool:
    return isinstance(uri, str) and uri.startswith(("models:/", "runs:/"))


@contextlib.contextmanager
def located(uri: session.PathLike) -> Iterator[str]:
    """The resolved URI of any model. That of MLflow's is a download, which lasts for the block."""
    if not is_mlflows(uri):
        yield session.locate(uri)
        return
    with tempfile.TemporaryDirectory(prefix="tfos-model-") as scratch:
        root = _download(os.fspath(uri), scratch)
        yield str(next((root / name for name in _PLACES if (root / name).exists()), root))


def store_objects(folder: Path, objects: dict[str, Any]) -> None:
    stored_code.attach(folder / _OBJECTS_FILE, stored_code.OBJECTS, objects)


def stored_objects(folder: str) -> dict[str, Any]:
    """The custom layers and functions of a model that the caller trusts."""
    file = Path(folder, _OBJECTS_FILE)
    found = file.exists() and stored_code.vetted(file.read_bytes(), stored_code.OBJECTS, True)
    return pickle.loads(found[1]) if found else {}


def _download(uri: str, scratch: str) -> Path:
    mlflow = import_mlflow()
    try:
        return Path(mlflow.artifacts.download_artifacts(uri, dst_path=scratch)).resolve()
    except mlflow.MlflowException as error:
        if "API request to" in error.message:
            raise StorageError(
                f"Cannot fetch {uri}: {error.message} Check that MLflow's server is up."
            ) from None
        raise SpecError(
            f"MLflow cannot give {uri}: {error.message} Check it, and MLflow's tracking URI."
        ) from None
