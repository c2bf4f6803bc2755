"""`load_model`."""

import os
from collections.abc import Mapping
from typing import Any

from tfos_app.models.saving.loading import Loading
from tfos_app.models.table_model import loaded


def load_model(
    uri: str | os.PathLike[str],
    custom_objects: Mapping[str, Any] | None = None,
    *,
    safe_mode: bool = True,
    signature: str | None = None,
) -> Any:
    """Loads a model from any store.

    Args:
        uri: A `.keras` file, a finished run's folder, a folder that `publish` keeps, a SavedModel,
            a folder of numbered ones, or MLflow's `models:/` or `runs:/` URI.
        custom_objects: Your own layers, losses and functions, by name.
        safe_mode: False lets code that is stored in the model run: a `Lambda` layer, or the
            `preprocess` or `build_model` of a model that another process trained.
        signature: For a SavedModel, the signature to call.

    Returns:
        A Keras model, or a `TableModel` if it prepares its columns. One that wraps a
            SavedModel predicts, and neither trains nor saves.

    Raises:
        SpecError: There is no model at `uri`, or Keras cannot load it.
        StorageError: The store is down.
    """
    return loaded(Loading(custom_objects, safe_mode, signature).pack(uri))
