"""Loading a `.keras` file or a SavedModel, here or in the Spark tasks that it travels to."""

import contextlib
import hashlib
import io
import json
import os
import pickle
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfos_app.errors import SpecError
from tfos_app.models.saving import building, mapped, registry, stored_code
from tfos_app.models.saving.export import custom_objects
from tfos_app.models.saving.stored import GRAPH_FILE, StoredModel
from tfos_app.models.saving.stored_code import members_of
from tfos_app.models.saving.stored_inputs import (
    IN_KERAS_FILE,
    IN_SAVED_MODEL,
    LENGTHS,
    StoredInputs,
)
from tfos_app.models.tensors import dense
from tfos_app.runs.folder import MODEL_FILE
from tfos_app.system.pickling import WithSource, dumps_with_source

_CONFIG = "config.json"
_DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class Loading:
    custom_objects: Mapping[str, Any] | None = None
    safe_mode: bool = True
    signature: str | None = None

    def pack(
        self, model: Any, is_reached: Callable[[str], bool] = lambda _: False
    ) -> "PackedModel":
        """A large file stays in its store, if its URI `is_reached` from where it will be used."""
        # A `TableModel`'s own model remembers its preprocess too.
        model = model.model if hasattr(model, "_packed_as_loaded") else model
        if isinstance(model, keras.Model):
            packed = PackedModel.of(model)
            objects = {**packed.objects, **(self.custom_objects or {})}
            trusted = packed.trusted or not self.safe_mode
            signature = self.signature or packed.signature
            return replace(packed, objects=objects, trusted=trusted, signature=signature)
        if not isinstance(model, str | os.PathLike):
            raise SpecError(
                f"model must be a Keras 3 model or a URI; got a {type(model).__name__}. For a "
                "result of fit, give its model_path."
            )
        trusted, objects = not self.safe_mode, registered_objects()
        with registry.located(model) as uri:
            stored, is_download = StoredModel.find(uri), registry.is_mlflows(model)
            if is_download and trusted:
                objects |= registry.stored_objects(uri)
            is_thin = stored.is_one_file and stored.files[0][1] >= mapped.LARGE_FILE_BYTES
            is_thin = is_thin and not is_download and is_reached(stored.uri)
            file = mapped.thin_copy(stored.uri) if is_thin else stored.read()
        return PackedModel.from_file(
            file,
            {**objects, **(self.custom_objects or {})},
            trusted,
            signature=self.signature,
            origin=None if is_download else stored,
            is_thin=is_thin,
        )


@dataclass(frozen=True, eq=False)
class PackedModel:
    """A model as the bytes of its file, with what it takes to load them."""

    file: bytes = field(repr=False)
    """A `.keras` file, or a zip of a SavedModel."""
    objects: Mapping[str, Any]
    trusted: bool
    """Whether the code that is stored in it may run."""
    signature: str | None = None
    compile_with: bytes | None = field(default=None, repr=False)
    """Arguments of `compile` in place of the saved ones, pickled beside their classes."""
    origin: StoredModel | None = None
    builder: bytes | None = field(default=None, repr=False)
    """The pickle that makes the model again, if Keras cannot and if it may run."""
    is_thin: bool = False
    """Whether the large arrays are only in the `origin`."""
    is_outline: bool = False

    @property
    def outline(self) -> "PackedModel":
        """For a look at its shapes and its metrics. A thin one then has zeros for those arrays."""
        return replace(self, is_outline=self.is_thin) if self.is_thin else self

    @classmethod
    def from_file(
        cls, file: bytes, objects: Mapping[str, Any], trusted: bool, **more: Any
    ) -> "PackedModel":
        found = stored_code.vetted(file, stored_code.BUILDER, trusted)
        return cls(file, objects, trusted, builder=found[1] if found else None, **more)

    @classmethod
    def of(cls, model: Any) -> "PackedModel":
        if isinstance(packed := getattr(model, "_packed", lambda: None)(), PackedModel):
            return packed
        with tempfile.TemporaryDirectory(prefix="tfos-model-") as folder:
            building.save(model, path := Path(folder, MODEL_FILE))
            # Keras saves only its own members, and the model may have been trained further.
            members, trusted = getattr(model, "_tfos_members", lambda: ({}, True))()
            stored_code.copy_members(members, path)
            file = path.read_bytes()
        # A builder that is in memory has run already.
        found = stored_code.vetted(file, stored_code.BUILDER, trusted=True)
        return cls(file, custom_objects(model), trusted, builder=found[1] if found else None)

    def with_file(self, file: bytes) -> "PackedModel":
        """In a task, where a class would not pickle to the same bytes twice."""
        if file is self.file:
            return self
        changed = replace(self, file=file)
        if (
            len({(*members_of(each, stored_code.BUILDER).values(),) for each in (file, self.file)})
            > 1
        ):
            changed = replace(changed, builder=self.from_file(file, {}, self.trusted).builder)
        vars(changed)["identity"] = (hashlib.sha256(file).digest(), *self.identity[1:])
        return changed

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"objects": WithSource(self.objects)}

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """Computed on the driver, and pickled with the rest. A class may have been redefined."""
        parts = self.file, dumps_with_source(self.objects_in_use()), self.compile_with or b""
        elsewhere = self.is_thin and (self.origin, self.is_outline)
        digests = (hashlib.sha256(part).digest() for part in parts)
        return *digests, self.trusted, self.signature, elsewhere

    def objects_in_use(self) -> dict[str, Any]:
        """Keras's registry holds every class of the program, and most models need none."""
        with zipfile.ZipFile(io.BytesIO(self.file)) as archive:
            config = archive.read(_CONFIG).decode() if _CONFIG in archive.namelist() else ""
        return {name: each for name, each in self.objects.items() if json.dumps(name) in config}

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackedModel) and self.identity == other.identity

    @property
    def is_saved_model(self) -> bool:
        return GRAPH_FILE in zipfile.ZipFile(io.BytesIO(self.file)).namelist()

    @cached_property
    def inputs(self) -> StoredInputs:
        stored = StoredInputs.of(self.file)
        if self.signature and stored.needs:
            return replace(stored, x={name: name for name in stored.needs}, pad_to={})
        return stored

    def shared(self) -> Any:
        """A process loads it once, however many tasks it runs."""
        return _load_once(self)

    def load(self) -> Any:
        model = self._load_saved_model() if self.is_saved_model else self._load_keras()
        if self.compile_with:
            classes, options = pickle.loads(self.compile_with)
            with keras.saving.custom_object_scope(classes):
                model.compile(**pickle.loads(options))
        if self.is_thin:
            model.jit_compile = False  # XLA would need the tables in memory
        return model

    def _load_keras(self) -> Any:
        if self.signature is not None:
            raise SpecError("signature is for a SavedModel, and this is a .keras file")
        builder = building.Builder.from_stored(pickle.loads(self.builder)) if self.builder else None
        with contextlib.ExitStack() as stack:
            original = None
            if self.is_thin and self.origin:
                if not self.is_outline:
                    original = mapped.on_this_host(self.origin)
                stack.enter_context(mapped.mapping(original))
            model = builder.rebuild(self.file, original) if builder else self._from_config()
        if self.inputs != StoredInputs():
            members = members_of(self.file, stored_code.PREPROCESS)
            members[IN_KERAS_FILE] = self.inputs.to_json()
            trusted = self.trusted or not self.inputs.has_preprocess
            vars(model)["_tfos_members"] = lambda: (members, trusted)
        return model

    def _from_config(self) -> Any:
        with tempfile.TemporaryDirectory(prefix="tfos-model-") as folder:
            (path := Path(folder, MODEL_FILE)).write_bytes(self.file)
            try:
                return keras.saving.load_model(path, dict(self.objects), safe_mode=not self.trusted)
            except (TypeError, ValueError, KeyError, OSError, zipfile.BadZipFile) as error:
                raise SpecError(
                    "Keras cannot load this model. Pass its own layers and functions as "
                    "custom_objects, and safe_mode=False for a Lambda that you trust. Keras said: "
                    f"{_first_cause(error)}"
                ) from error

    def _load_saved_model(self) -> Any:
        # A graph may open its assets at any time, so the folder lasts as long as the model.
        folder = tempfile.TemporaryDirectory(prefix="tfos-model-")
        zipfile.ZipFile(io.BytesIO(self.file)).extractall(folder.name)
        try:
            model = _wrap(folder.name, self.signature, folder)
        except (OSError, ValueError, RuntimeError, IndexError, tf.errors.OpError) as error:
            raise SpecError(f"TensorFlow cannot load this SavedModel: {error}") from error
        # Keras cannot save the wrapper, so it remembers where it came from.
        model._packed = lambda: self
        return model


def registered_objects() -> dict[str, Any]:
    """Also by their bare names: a class from a script reaches the nodes unregistered."""
    registered: dict[str, Any] = keras.saving.get_custom_objects()
    return {name.rpartition(">")[2]: each for name, each in registered.items()} | registered


@lru_cache(maxsize=2)
def _load_once(packed: PackedModel) -> Any:
    return packed.load()


def _first_cause(error: Exception) -> str:
    """Keras repeats the whole configuration at each level of the model."""
    return str(error).rpartition("Exception encountered: ")[2].partition("Full object config")[0]


class Endpoint(keras.layers.Layer):  # type: ignore[misc]
    """A SavedModel's function as a layer, so that the rest need not tell the two kinds apart."""

    def __init__(self, function: Any, outputs: Any, kept: object) -> None:
        super().__init__(autocast=False, name="saved_model")
        self._function = function
        # Behind functions, since Keras would look into them for state. The function holds its
        # variables and tables only weakly, so their owner is kept.
        self._outputs: Callable[[], Any] = lambda: outputs
        self._kept: Callable[[], Any] = lambda: kept

    def call(self, inputs: Any) -> Any:
        return self._function(inputs)

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.tree.map_structure(
            lambda spec: keras.KerasTensor(spec.shape.as_list(), spec.dtype.name), self._outputs()
        )


def is_wrapper(model: Any) -> bool:
    return isinstance(model.layers[-1], Endpoint) if model.layers else False


def _wrap(folder: str, signature: str | None, kept: object) -> Any:
    """`kept` stays alive with the model."""
    loaded = tf.saved_model.load(folder)
    traces = getattr(getattr(loaded, "serve", None), "concrete_functions", ())
    if signature is None and traces and len(traces[0].structured_input_signature[0]) == 1:
        # Keras exports this beside the signatures, with the model's own nesting and order.
        function, outputs = loaded.serve, traces[0].structured_outputs
        inputs = traces[0].structured_input_signature[0][0]
    else:
        function, inputs, outputs = _signature(loaded.signatures, signature)
    for spec in keras.tree.flatten([inputs, outputs]):
        if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
            raise SpecError(
                f"this SavedModel has the tensor {spec}, and each must be dense, with a known rank "
                "and the batch first. Export it with such an input_signature."
            )
    declared = _declared(inputs)
    if isinstance(inputs, Mapping) and Path(folder, IN_SAVED_MODEL).exists():
        function, declared = _with_ragged_lists(function, declared)
    return keras.Model(declared, Endpoint(function, outputs, (loaded, kept))(declared))


def _with_ragged_lists(function: Any, declared: Mapping[str, Any]) -> tuple[Any, Any]:
    """In place of padded ones and their lengths."""
    lists = {n: v for n, v in declared.items() if n + LENGTHS in declared and None in v.shape[1:]}

    def call(inputs: Mapping[str, Any]) -> Any:
        lengths = {name + LENGTHS: inputs[name].row_lengths() for name in lists}
        return function({**inputs, **lengths} | {name: dense(inputs[name]) for name in lists})

    kept = {n: each for n, each in declared.items() if n not in {k + LENGTHS for k in lists}}
    ragged = {n: keras.Input(v.shape[1:], dtype=v.dtype, ragged=True) for n, v in lists.items()}
    return call, kept | ragged


def output_keys(model: Any, signature: str) -> list[str]:
    return list(model.layers[-1]._kept()[0].signatures[signature].structured_outputs)


def _signature(signatures: Mapping[str, Any], name: str | None) -> tuple[Any, Any, Any]:
    if name is None:
        name = next(iter(signatures)) if len(signatures) == 1 else _DEFAULT_SIGNATURE
    if name not in signatures:
        raise SpecError(
            f"this SavedModel has no signature {name!r}; it has {sorted(signatures)}. Name one as "
            "signature=..., or export it with one."
        )
    function = signatures[name]
    specs = function.structured_input_signature[1]
    # A keyword has an underscore where its input has a dot.
    names = {key: getattr(spec, "name", None) or key for key, spec in specs.items()}
    if len({*names.values()}) < len(names):
        names = {key: key for key in specs}

    def call(inputs: Mapping[str, Any]) -> Any:
        return _only(function(**{key: inputs[name] for key, name in names.items()}))

    # A model from TensorFlow 1 has its graph's tensors there.
    outputs = {
        key: tf.TensorSpec(each.shape, each.dtype) if isinstance(each, tf.Tensor) else each
        for key, each in function.structured_outputs.items()
    }
    return call, {names[key]: specs[key] for key in specs}, _only(outputs)


def _only(outputs: Mapping[str, Any]) -> Any:
    """A signature gives a dict even for one output."""
    return next(iter(outputs.values())) if len(outputs) == 1 else dict(outputs)


def _declared(specs: Any, name: str | None = None) -> Any:
    if isinstance(specs, Mapping):
        return {key: _declared(spec, key) for key, spec in specs.items()}
    if isinstance(specs, list | tuple):
        return [_declared(spec) for spec in specs]
    name = (name or specs.name or "").replace("/", "_") or None
    return keras.Input(specs.shape.as_list()[1:], dtype=specs.dtype.name, name=name)
