"""Starting from another run's weights: a saved model, a checkpoint, or a run folder.

The rows of a weight follow their tokens into a changed vocabulary. The driver has already checked
that a `.keras` file's `preprocess` and `fill` are not left behind.
"""

import contextlib
import json
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import keras

from tfos_app import storage
from tfos_app.cluster.node.runtime import Runtime
from tfos_app.data.columns import Array
from tfos_app.errors import SpecError
from tfos_app.models import keras_internals, vocabularies
from tfos_app.models.columns import ColumnUses, check_order
from tfos_app.models.embeddings.hollow import Dynamic, Hollow
from tfos_app.models.inputs import Inputs
from tfos_app.models.keras_internals import layers_of
from tfos_app.models.saving import building, mapped, stored_code
from tfos_app.models.saving.export import custom_objects
from tfos_app.models.saving.stored_inputs import StoredInputs
from tfos_app.models.state import load_weights, values_of
from tfos_app.models.tensors import tensors
from tfos_app.models.vocabularies import Vocabulary
from tfos_app.runs.checkpoints import Checkpoints, DamagedArchive
from tfos_app.training import divergence, token_rows
from tfos_app.training.batches import BatchSource
from tfos_app.training.checkpoints.tables import with_tables
from tfos_app.training.config import FitConfig

_CONFIG = "config.json"


class InitialWeights:
    def __init__(self, uri: str, config: FitConfig, runtime: Runtime) -> None:
        self._uri, self._config, self._runtime = uri, config, runtime
        self._file: Path | None = None
        self._original: Path | None = None
        """Where the large arrays are, if `_file` is a thin copy."""
        self._earlier: Sequence[Vocabulary | None] | None = None
        if uri.endswith((".keras", ".h5")):
            self._file = runtime.scratch / f"initial-{storage.basename(uri)}"
            with runtime.controller.under_storage_deadline():
                runtime.folder.retry(f"reading {uri}", partial(self._fetch, self._file))

    def _fetch(self, file: Path) -> None:
        sizes = [entry.size for entry in storage.list_files(self._uri)]
        if self._uri.endswith(".h5") or sum(sizes) < mapped.LARGE_FILE_BYTES:
            return storage.download(self._uri, file)
        self._original = file.with_name(f"whole-{file.name}")
        mapped.fetch(self._uri, self._original)
        file.write_bytes(mapped.thin_copy(str(self._original)))
        return None

    def spaces(self) -> Iterator[Sequence[Vocabulary | None]]:
        """For each of the model's FeatureSpaces that has to be adapted, those of its features."""
        yield from self._stored_vocabularies.get("spaces", ())
        raise SpecError(
            f"{self._uri} holds no vocabularies for the FeatureSpace. Pass a .keras file that fit "
            "wrote, or adapt the FeatureSpace in build_model."
        )

    def vocabularies_for(self, model: Any) -> dict[int, Vocabulary]:
        """By the id of each layer. An embedding means nothing without its vocabulary."""
        layers = vocabularies.layers_with_one(model)
        if not (layers and self._is_keras_file):
            if empty := vocabularies.lacking(model):
                raise SpecError(
                    f"{self._uri} holds no vocabulary or bins for {empty[0].name!r}. Pass a .keras "
                    "file as initial_weights."
                )
            return {}
        with self._refusing(), mapped.mapping(self._original):
            assert self._file
            self._earlier = self._earlier or self._stored_vocabularies.get("layers")
            self._earlier = self._earlier or vocabularies.of_all(
                _load_with_own_code(self._file, model)
            )
        if len(self._earlier) != len(layers):
            raise SpecError(
                f"initial_weights {self._uri} has {len(self._earlier)} lookup or binning layers, "
                f"and this model {len(layers)}, so their tokens cannot be matched. Keep the same "
                "ones, or load the weights yourself in build_model."
            )
        pairs = zip(layers, self._earlier, strict=True)
        return {id(layer): found for layer, found in pairs if found}

    def load(self, model: Any, source: BatchSource) -> None:
        self._check_order(model)
        with self._refusing(), mapped.mapping(self._original):
            found = self._read(model)
        spans = self._token_spans(model, source, found)
        values: dict[int, Array | None] = {}
        skipped = []
        for layer in layers_of(model):
            own = keras_internals.own_weights(layer)
            fitted = {id(w): _fitted(found.get(id(w)), w, spans.get(id(w))) for w in own}
            if any(each is None for each in fitted.values()):
                skipped.append(layer.name)
            else:
                values |= fitted
        self._report(skipped, len(found))
        load_weights(model, [values.get(id(weight)) for weight in model.weights])
        if symptom := divergence.in_variables(model.weights):
            raise SpecError(f"initial_weights {self._uri} is from a run that diverged: {symptom}")

    def _report(self, skipped: Sequence[str], found: int) -> None:
        if skipped and not (self._config.skip_mismatch and found):
            raise SpecError(
                f"initial_weights {self._uri} is damaged or does not fit this model: it has no "
                f"weights of the right shapes for {list(skipped)}. To start those layers afresh, "
                "pass skip_mismatch=True."
            )
        if skipped and self._runtime.node.is_chief:
            self._runtime.controller.warn(
                f"These layers do not match initial_weights, and start afresh: {list(skipped)}"
            )

    def _check_order(self, model: Any) -> None:
        if self._file and self._is_keras_file:
            with self._file.open("rb") as stream:
                x = StoredInputs.of(stream).x
            before, now = (
                Inputs(model, ColumnUses(each or self._config.uses.x)).ordered for each in (x, None)
            )
            check_order("x", before, now)

    def _read(self, model: Any) -> dict[int, Array]:
        """By the id of each weight, what is stored in its place, whatever the shape of that."""
        if self._file and not self._member(f"tfos/{stored_code.BUILDER}.json"):
            return self._read_as_keras_does(model)
        if self._file:
            with zipfile.ZipFile(self._file) as archive:
                values = building.read_weights(archive, self._original)
        else:
            values = self._read_checkpoint()
        # In the order of the model's weights, and so with nothing to tell one layer from another.
        pairs = [*zip(model.weights, values, strict=not self._config.skip_mismatch)]
        if len(values) != len(model.weights):
            # Past a layer that is new or gone, each would get its neighbour's.
            pairs = [*takewhile(lambda pair: pair[0].shape == pair[1].shape, pairs)]
        return {id(weight): value for weight, value in pairs}

    def _read_as_keras_does(self, model: Any) -> dict[int, Array]:
        with contextlib.ExitStack() as stack:
            found = stack.enter_context(keras_internals.noting_assignments(Hollow, Dynamic))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            # Their vocabularies have brought the frequencies of their tokens.
            for layer in layers_of(model, vocabularies.LOOKUPS) if self._earlier else ():
                stack.enter_context(
                    keras_internals.patched(layer, "load_own_variables", lambda store: None)
                )
            model.load_weights(self._file, skip_mismatch=self._config.skip_mismatch)
        return {id(weight): found[id(weight)] for weight in model.weights if id(weight) in found}

    def _read_checkpoint(self) -> list[Array]:
        folder = replace(self._runtime.folder, uri=storage.parent(storage.parent(self._uri)))
        checkpoints = Checkpoints(folder, self._runtime.scratch)
        with self._runtime.controller.under_storage_deadline():
            saved = checkpoints.read(self._uri)
        trained, config = saved["fingerprint"]["data"], self._config
        for name, opt_out in (("preprocess", "dict"), ("fill", "{}")):
            if trained.get(name) is not None and getattr(config, name) is None:
                raise SpecError(
                    f"initial_weights {self._uri} was trained with {name}. Pass it again, or pass "
                    f"{name}={opt_out} if the columns are ready as they are."
                )
        return list(with_tables(saved, checkpoints, self._runtime, slots=False)["weights"])

    def _token_spans(
        self, model: Any, source: BatchSource, found: dict[int, Array]
    ) -> dict[int, token_rows.Spans]:
        earlier, changes = self.vocabularies_for(model), []
        for layer in (each for each in vocabularies.layers_with_one(model) if id(each) in earlier):
            before, now = earlier[id(layer)], vocabularies.of(layer) or {}
            if before.get("bins") != now.get("bins") and not self._config.skip_mismatch:
                raise SpecError(
                    f"the layer {layer.name!r} has other bins than in initial_weights, whose "
                    "weights depend on them. Give it none, and it gets the earlier ones."
                )
            if "words" in before and before["words"] != now["words"]:
                changes.append(token_rows.Change(layer, before["words"], now["words"]))
        is_same = all(w.shape == found[id(w)].shape for w in model.weights if id(w) in found)
        if not changes or (is_same and all(change.keeps_ids for change in changes)):
            return {}
        x = source.inputs.features(tensors(source.samples))
        return token_rows.spans_by_weight(model, x, changes)

    @property
    def _is_keras_file(self) -> bool:
        return bool(self._file and zipfile.is_zipfile(self._file))

    def _member(self, name: str) -> zipfile.Path | None:
        if not (self._file and self._is_keras_file):
            return None
        return member if (member := zipfile.Path(self._file, name)).exists() else None

    @cached_property
    def _stored_vocabularies(self) -> Any:
        member = self._member(building.VOCABULARIES)
        return json.loads(member.read_bytes()) if member else {}

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError, zipfile.BadZipFile, DamagedArchive) as error:
            raise SpecError(
                f"initial_weights {self._uri} is damaged or does not fit this model: {error}\n"
                "To load only the layers that match, pass skip_mismatch=True."
            ) from None


def _fitted(before: Array | None, weight: Any, spans: token_rows.Spans | None) -> Array | None:
    if before is not None and spans:
        return token_rows.moved(before, values_of([weight])[0], spans)
    return before if before is not None and weight.shape == before.shape else None


def _load_with_own_code(file: Path, model: Any) -> Any:
    """In Keras's safe mode: the lambdas of `model` stand in for those that the file holds."""
    objects, copy = custom_objects(model), file.with_name("own-code.keras")
    with zipfile.ZipFile(file) as stored, zipfile.ZipFile(copy, "w") as changed:
        config = json.loads(stored.read(_CONFIG))
        with warnings.catch_warnings(action="ignore"):
            own = list(_lambdas(keras.saving.serialize_keras_object(model)))
        for n, (theirs, ours) in enumerate(zip(list(_lambdas(config)), own, strict=False)):
            objects[name := f"lambda_{n}"] = _function(ours)
            theirs.update(module="builtins", class_name="function", config=name)
        for member in stored.namelist():
            changed.writestr(
                member, json.dumps(config) if member == _CONFIG else stored.read(member)
            )
    return keras.saving.load_model(copy, objects, compile=False, safe_mode=True)


def _lambdas(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and config.get("class_name") == "__lambda__":
        yield config
    elif isinstance(config, dict | list | tuple):
        for part in config.values() if isinstance(config, dict) else config:
            yield from _lambdas(part)


def _function(config: dict[str, Any]) -> Any:
    if "value" in config["config"]:
        return keras.saving.deserialize_keras_object(config, safe_mode=False)
    layer = keras.layers.Lambda.from_config({"function": config, "arguments": {}}, safe_mode=False)
    return layer.function
