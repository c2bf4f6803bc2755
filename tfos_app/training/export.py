"""The end of a run: the chief writes the model, with what it has learned of its columns."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfos_app import storage
from tfos_app.data.columns import Batch
from tfos_app.data.formats.arrow import is_list
from tfos_app.models.saving import building, stored_code
from tfos_app.models.saving.export import upload_saved_model
from tfos_app.models.saving.serving import NotTraceable, Serving
from tfos_app.models.saving.stored import digest_of
from tfos_app.models.saving.stored_inputs import IN_KERAS_FILE, StoredInputs
from tfos_app.runs.folder import MODEL_FILE
from tfos_app.training.batches import chunk_rows
from tfos_app.training.preparation import Preparation
from tfos_app.training.setup import Setup

_SEARCHED_ROWS = 1024


def export(setup: Setup, stored: StoredInputs) -> None:
    config, runtime, folder = setup.config, setup.runtime, setup.runtime.folder
    model_file = runtime.scratch / MODEL_FILE
    building.save(setup.model, model_file)
    stored_code.copy_members({IN_KERAS_FILE: stored.to_json()}, model_file)
    if config.preprocess:
        stored_code.attach(model_file, stored_code.PREPROCESS, config.preprocess)
    with runtime.controller.under_storage_deadline():
        folder.retry("writing the model", lambda: storage.upload(model_file, folder.model))
        folder.remove(folder.saved_model)
    _export_saved_model(setup, stored, digest_of(model_file))


def _export_saved_model(setup: Setup, stored: StoredInputs, keras_file: str) -> None:
    config, runtime, folder = setup.config, setup.runtime, setup.runtime.folder
    saved_model = runtime.scratch / "saved_model"
    sample = _sample(setup.source.preparation, stored)
    lacking = f"The run has {MODEL_FILE} but no SavedModel"
    try:
        Serving(setup.model, stored, config.preprocess, sample).export(saved_model, keras_file)
    except NotTraceable as error:
        return runtime.controller.warn(
            f"{lacking}, as TensorFlow cannot trace preprocess: {error}. To get one, write it with "
            "TensorFlow's operations, or as layers of the model."
        )
    except Exception as error:
        return runtime.controller.warn(f"{lacking}; Keras said: {error}")
    with runtime.controller.under_storage_deadline():
        upload = partial(upload_saved_model, saved_model, folder.saved_model)
        return folder.retry("writing the SavedModel", upload)


def _sample(made: Preparation, stored: StoredInputs) -> Batch:
    """With lists of differing lengths, which show whether `preprocess` takes padding for items."""
    if not (rows := made.preprocessed and made.shard.first(min(_SEARCHED_ROWS, chunk_rows(made)))):
        return made.first_rows.batch(stored.columns)
    chosen = [*range(min(len(rows), len(made.first_rows)))]
    for lists in map(rows.column, stored.needs or ()):
        if isinstance(lists, pa.Array) and is_list(lists.type):
            lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
            chosen += [lengths.argmin(), lengths.argmax()]
    return rows.take(np.unique(chosen)).batch(stored.columns)
