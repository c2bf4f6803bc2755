"""Tracking and storing models with MLflow, which the extra `mlflow` installs.

The names in `__all__` are public. Logged models name this package as their loader. It may import
`api` and everything below that.
"""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from tfos_app import storage
from tfos_app.api import tracking
from tfos_app.api.result import FitResult
from tfos_app.errors import SpecError
from tfos_app.models.saving import registry
from tfos_app.runs.folder import MODEL_FILE, SAVED_MODEL, RunFolder
from tfos_app.spark import session
from tfos_app.spec import Timeouts, check_flag

__all__ = ["autolog", "log_model"]

_REQUIRED = ("tfos-app", "tensorflow", "keras", "numpy", "cloudpickle")


def autolog(disable: bool = False) -> None:
    """Records every later `fit` of this process in MLflow's active run, or else in a new one.

    It logs the arguments, the data's source, each epoch's metrics and the run folder. A call that
    resumes with no active run goes on in the earlier one. A server that is down stops no training.

    Args:
        disable: True turns it off again.

    Raises:
        SpecError: MLflow is not installed.
    """
    check_flag("disable", disable)
    registry.import_mlflow()
    tracking.is_automatic = not disable


def log_model(
    model: Any,
    name: str = "model",
    *,
    input_example: Any = None,
    custom_objects: Mapping[str, Any] | None = None,
    safe_mode: bool = True,
    **options: Any,
) -> Any:
    """Stores a trained model in MLflow, with a signature of the raw columns that it takes.

    Its pyfunc applies `fill` and `preprocess`, and answers as `predict` does. With no active run,
    the model goes to the run that `autolog` made for it.

    Args:
        model: What `fit` returned, a model that `load_model` gave, or a URI as for that.
        name: The model's name within its run.
        input_example: A few raw rows as a pandas frame, which MLflow stores with the model.
        custom_objects: Your own layers, losses and functions, by name. They are stored too.
        safe_mode: False lets code that is stored in the model run, here and wherever MLflow loads
            it. A model that this process trained needs no such permission.
        **options: For `mlflow.pyfunc.log_model`, such as `registered_model_name`, `code_paths`
            or `pip_requirements`.

    Returns:
        MLflow's `ModelInfo`, whose `model_uri` works wherever a model is taken.

    Raises:
        SpecError: The model cannot be loaded, or `fit` did not train it.
    """
    mlflow = registry.import_mlflow()
    from tfos_app.mlflow.pyfunc import RawColumnsModel
    from tfos_app.models.saving.loading import Loading

    loading = Loading(custom_objects, safe_mode)
    if isinstance(model, FitResult):
        objects = {**pickle.loads(model._custom_objects), **(custom_objects or {})}
        model, loading = session.for_spark(model._folder().uri), Loading(objects, safe_mode=False)
    packed = loading.pack(model)
    if packed.is_saved_model or packed.inputs.x is None:
        raise SpecError(
            "log_model takes a .keras model that fit trained, which knows its columns. For any "
            "other, use mlflow.keras.log_model or mlflow.tensorflow.log_model."
        )
    # This also refuses stored code that may not run, which MLflow's loaders would then trust.
    options.setdefault("signature", RawColumnsModel(packed).signature(input_example))
    if not {"conda_env", "pip_requirements"} & options.keys():
        more = options.pop("extra_pip_requirements", None) or ()
        more = [f"-r {more}"] if isinstance(more, str) else more
        options["pip_requirements"] = [*_requirements(), *more]
    run = _run_folder(model)
    with tempfile.TemporaryDirectory(prefix="tfos-model-") as scratch, _in_its_run(mlflow, run):
        (data := Path(scratch, registry.FOLDER)).mkdir()
        (data / MODEL_FILE).write_bytes(packed.file)
        if objects := packed.objects_in_use():
            registry.store_objects(data, objects)
        if run and run.has(run.saved_model):
            storage.download(run.saved_model, data / SAVED_MODEL)
        return mlflow.pyfunc.log_model(
            name=name,
            loader_module=__name__,
            data_path=str(data),
            input_example=input_example,
            **options,
        )


def _load_pyfunc(folder: str) -> Any:
    """MLflow calls this. Whoever loads a pyfunc runs its code, unless MLflow is told otherwise."""
    from tfos_app.mlflow.pyfunc import RawColumnsModel
    from tfos_app.models.saving.loading import PackedModel

    trusted = os.environ.get("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "").lower() not in (
        "0",
        "false",
    )
    objects = registry.stored_objects(folder) if trusted else {}
    file = Path(folder, MODEL_FILE).read_bytes()
    return RawColumnsModel(PackedModel.from_file(file, objects, trusted))


def _requirements() -> list[str]:
    found = []
    for name in _REQUIRED:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name}=={metadata.version(name)}")
    return found


def _run_folder(model: Any) -> RunFolder | None:
    if not isinstance(model, str | os.PathLike) or registry.is_mlflows(model):
        return None
    folder = RunFolder(session.locate(model), Timeouts.storage_s)
    if storage.basename(folder.uri) == MODEL_FILE:
        folder = replace(folder, uri=storage.parent(folder.uri))
    return folder if folder.has(folder.manifest) else None


def _in_its_run(mlflow: Any, folder: RunFolder | None) -> contextlib.AbstractContextManager[Any]:
    if not mlflow.active_run() and folder and (run_id := tracking.run_id_in(folder)):
        # It may have been deleted, or be of another experiment or server.
        with contextlib.suppress(mlflow.MlflowException):
            resumed: contextlib.AbstractContextManager[Any] = mlflow.start_run(run_id)
            return resumed
    return contextlib.nullcontext()
