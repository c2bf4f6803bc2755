"""Calling the user's `build_model`, and the `.keras` file of a model that only that can make again.

Keras loads a model from its config. Many that keras.io teaches have none, or one that does not
load. Their file holds the pickled `Builder`, the weights in order, and what `adapt` found.
"""

import contextlib
import inspect
import io
import json
import random
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from tfos_app.errors import SpecError
from tfos_app.models import keras_internals, vocabularies
from tfos_app.models.embeddings.hollow import TRACING_A_STEP, setting
from tfos_app.models.embeddings.hooks import making_tables_hollow
from tfos_app.models.keras_internals import layers_of, patched
from tfos_app.models.saving import mapped, stored_code
from tfos_app.models.saving.export import custom_objects
from tfos_app.models.saving.stored import WEIGHTS
from tfos_app.models.settings import KerasSettings
from tfos_app.models.state import load_weights, values_of
from tfos_app.models.vocabularies import Vocabulary

VOCABULARIES = "tfos/vocabularies.json"
STAND_IN_SIZE = 2
_AUTO_JIT = "_tfos_auto_jit"
_FOUND = "_tfos_found_in_building"
_UNSIZED = "_tfos_unsized_lookups"
_BUILDER = "_tfos_builder"


@dataclass(frozen=True)
class Builder:
    build_model: Callable[[], Any]
    settings: KerasSettings
    batch: Any = None
    """The specs of what `train_step` gets, for layers that are built only by running."""

    def stored(self) -> dict[str, Any]:
        """What is pickled. It names no class of ours, so those are free to move."""
        return vars(self) | {"settings": asdict(self.settings)}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Builder":
        return cls(stored["build_model"], KerasSettings(**stored["settings"]), stored["batch"])

    def build(self, fit_space: Callable[[Any], None], early: Mapping[str, Vocabulary]) -> Any:
        """`fit_space` gets each `FeatureSpace` when first needed: its sizes shape the model.

        So do those of `early`, which has a vocabulary for some of the lookup layers, by their
        numbers in the order of their making. A layer that is asked for its size before it has one
        gives a stand-in, and the model is then a draft: see `unsized_lookups`.
        """
        self.settings.apply()
        compile_model, spaces = keras.Model.compile, []
        lookups: dict[str, Any] = {}
        asked: set[int] = set()

        def note_lookup(layer: Any) -> None:
            lookups[number := str(len(lookups))] = layer
            if number in early:
                layer.set_vocabulary(early[number]["words"], early[number]["idf"])

        def stand_in_size(layer: Any) -> int:
            asked.add(id(layer))
            return STAND_IN_SIZE

        def compile_and_note(model: Any, *args: Any, **kwargs: Any) -> Any:
            # Afterwards, nothing tells "auto" from an explicit value.
            given = inspect.signature(compile_model).bind(model, *args, **kwargs).arguments
            vars(model)[_AUTO_JIT] = given.get("jit_compile", "auto") == "auto"
            return compile_model(model, *args, **kwargs)

        def fit_and_note(space: Any) -> None:
            fit_space(space)
            spaces.append([vocabularies.of(space.preprocessors[name]) for name in space.features])

        with (
            patched(keras.Model, "compile", compile_and_note),
            keras_internals.adapting_feature_spaces(fit_and_note),
            keras_internals.watching_lookups(note_lookup, stand_in_size),
        ):
            model = self.build_model()
            _check(model)
            for space in layers_of(model, keras.utils.FeatureSpace):
                space.get_encoded_features()
        unsized = {n: layer for n, layer in lookups.items() if id(layer) in asked}
        vars(model)[_FOUND] = lambda: {"spaces": spaces, "early": early}
        vars(model)[_UNSIZED] = lambda: {
            n: v for n, v in unsized.items() if vocabularies.is_lacking(v)
        }
        return model

    def rebuild(self, file: bytes, original: Path | None = None) -> Any:
        """`file` may be a thin copy of the `original`."""
        with zipfile.ZipFile(io.BytesIO(file)) as archive, _keeping_global_state():
            stored = json.loads(archive.read(VOCABULARIES))
            model = self.build(_restoring(stored["spaces"]), stored.get("early", {}))
            weights = read_weights(archive, original)
            vocabularies.fill(model, stored["layers"])
            if len(model.weights) != len(weights):
                with setting(TRACING_A_STEP):
                    tf.function(model.train_step).get_concrete_function(self.batch)
        if [each.shape for each in model.weights] != [each.shape for each in weights]:
            raise SpecError(
                "this model's build_model now gives other weights than it was saved with"
            )
        load_weights(model, weights)
        return self.attach_to(model)

    def attach_to(self, model: Any) -> Any:
        """From now on `save` stores this builder in place of a config."""
        vars(model)[_BUILDER] = lambda: self
        return model


def requested_xla(model: Any) -> bool | None:
    """None leaves the choice to us."""
    return None if vars(model).get(_AUTO_JIT) else bool(model.jit_compile)


def builder_of(model: Any) -> Builder | None:
    found: Builder | None = vars(model).get(_BUILDER, lambda: None)()
    return found


def unsized_lookups(model: Any) -> dict[str, Any]:
    """By their numbers. Once they are adapted, the model must be built again."""
    return dict(vars(model)[_UNSIZED]())


def _restoring(spaces: Sequence[Sequence[Any]]) -> Callable[[Any], None]:
    """What gives each `FeatureSpace` in turn the vocabularies that were stored for it."""
    remaining = iter(spaces)

    def fit_space(space: Any) -> None:
        for name, found in zip(space.features, next(remaining), strict=True):
            vocabularies.give(space.preprocessors[name], found)

    return fit_space


def keras_can_load(model: Any, are_alike: Callable[[Any, Any], bool]) -> bool:
    """Tries it, since Keras saves without complaint many a model that it cannot load.

    `are_alike` judges the model and a copy whose weights have the right shapes.
    """
    objects = custom_objects(model)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            _keeping_global_state(),
            making_tables_hollow(),
        ):
            config = json.loads(json.dumps(keras.saving.serialize_keras_object(model)))
            # Apart, or the copy's optimizer would take as much memory as the model's.
            compiled = config.pop("compile_config", None)
            keras.saving.deserialize_keras_object(compiled, objects, safe_mode=False)
            copy = keras.saving.deserialize_keras_object(config, objects, safe_mode=False)
            shapes = [[weight.shape for weight in each.weights] for each in (model, copy)]
            return shapes[0] == shapes[1] and are_alike(model, copy)
    except Exception:
        return False


def save(model: Any, path: Path) -> None:
    if (builder := builder_of(model)) is None:
        with vocabularies.saved_exactly(model), keras_internals.saving_through_the_disk():
            model.save(path)
    else:
        with h5py.File(draft := path.with_name(WEIGHTS), "w") as weights:
            for n, (values,) in enumerate(values_of([each]) for each in model.weights):
                # HDF5 has no bfloat16 or float8, and float32 holds each of their values.
                weights[f"vars/{n}"] = (
                    values.astype(np.float32) if values.dtype.kind == "V" else values
                )
        with zipfile.ZipFile(path, "w") as archive:
            archive.write(draft, WEIGHTS)
        draft.unlink()
        stored_code.attach(path, stored_code.BUILDER, builder.stored())
    if (layers := vocabularies.of_all(model)) or builder:
        found = vars(model).get(_FOUND, lambda: {"spaces": []})()
        stored_code.copy_members({VOCABULARIES: json.dumps(found | {"layers": layers})}, path)


def read_weights(archive: zipfile.ZipFile, original: Path | None) -> list[Any]:
    with h5py.File(io.BytesIO(archive.read(WEIGHTS)), "r") as file:
        stored: Mapping[str, Any] = file["vars"]
        return [mapped.resolved(original, np.asarray(stored[str(n)])) for n in range(len(stored))]


@contextlib.contextmanager
def _keeping_global_state() -> Iterator[None]:
    """A model that is made on the side must not change the caller's settings or seeds."""
    settings, seeds = KerasSettings.current(), random.getstate()
    try:
        yield
    finally:
        settings.apply()
        random.setstate(seeds)


def _check(model: Any) -> None:
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise SpecError(f"build_model must return a Keras 3 model; it returned a {kind}")
    if not model.compiled:
        raise SpecError("build_model must call model.compile(...) before it returns the model")
    if model.run_eagerly:
        raise SpecError("run_eagerly=True cannot work here, since steps run in a graph. Remove it.")
    for layer in layers_of(model):
        if getattr(layer, "stateful", False):
            raise SpecError(
                f"the layer {layer.name!r} is stateful, and rows do not keep their place from one "
                "batch to the next. Set stateful=False."
            )
    if model.distribute_strategy is not tf.distribute.get_strategy():
        raise SpecError("build the model outside any tf.distribute strategy; fit distributes it")
