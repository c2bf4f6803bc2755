"""Starting from another run's weights: a saved model, a checkpoint, or a run folder."""

import warnings
import zipfile
from typing import Any

import keras

from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.node.runtime import Runtime
from tfos_app.runs.archive import DamagedArchive
from tfos_app.runs.checkpoints import Checkpoints
from tfos_app.training.adapt import binners_of, lookups_of, unfitted
from tfos_app.training.export import custom_objects
from tfos_app.training.state import ModelState, preserving


class InitialWeights:
    def __init__(self, uri: str, runtime: Runtime) -> None:
        self._uri, self._runtime = uri, runtime
        self._file = None
        if uri.endswith((".keras", ".h5")):
            self._file = file = runtime.scratch / f"initial-{storage.basename(uri)}"
            with runtime.link.under_storage_deadline():
                runtime.folder.patiently(f"reading {uri}", lambda: storage.download(uri, file))

    def load_vocabularies(self, model: Any) -> None:
        """An embedding means nothing under another vocabulary, and weights do not include it."""
        if not (empty := unfitted(model)):
            return
        if not (self._file and zipfile.is_zipfile(self._file)):
            raise SpecError(
                f"{self._uri} holds no vocabulary or bins for {empty[0].name!r}. Pass a .keras "
                "file as initial_weights."
            )
        saved = keras.saving.load_model(self._file, custom_objects(model), False, safe_mode=False)
        for layer, source in zip(binners_of(model), binners_of(saved), strict=False):
            if layer in empty:
                layer.bin_boundaries = list(source.bin_boundaries)
        for layer, source in zip(lookups_of(model), lookups_of(saved), strict=False):
            if layer in empty:
                idf = getattr(getattr(source, "_lookup_layer", source), "idf_weights", None)
                words = source.get_vocabulary()
                layer.set_vocabulary(words, None if idf is None else idf.numpy()[: len(words)])

    def load(self, model: Any, state: ModelState) -> None:
        try:
            if self._file:
                # Only the weights: a Keras file also holds the optimizer's state and rate.
                with preserving(state.optimizer), warnings.catch_warnings(action="ignore"):
                    model.load_weights(self._file)
            else:
                checkpoints = Checkpoints(self._runtime.folder, self._runtime.scratch)
                with self._runtime.link.under_storage_deadline():
                    state.load_weights(checkpoints.read(self._uri)["weights"])
        except (ValueError, KeyError, zipfile.BadZipFile, DamagedArchive) as error:
            raise SpecError(
                f"initial_weights {self._uri} is damaged or does not fit this model: {error}"
            ) from None
