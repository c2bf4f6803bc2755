"""What must stay the same for a call to resume a run."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfos_app.errors import SpecError
from tfos_app.feed.share import Dataset
from tfos_app.training.anatomy import compile_arguments
from tfos_app.training.recipe import Recipe
from tfos_app.training.updates import optimizers_of

# These vary between processes, or are large and follow from the data.
_IGNORED = {"name", "module", "registered_name", "shared_object_id", "code", "closure", "defaults"}
_IGNORED |= {
    "vocabulary",
    "idf_weights",
    "bin_boundaries",
    "layers",
    "input_layers",
    "output_layers",
}


def fingerprint(recipe: Recipe, model: Any, data: Dataset) -> dict[str, Any]:
    """Plain values and not a hash, so that a newer Keras may add settings and still resume."""
    uses = recipe.uses
    compiled = compile_arguments(model)
    lambdas = [each for each in model._flatten_layers() if isinstance(each, keras.layers.Lambda)]
    parts = {
        "data": {
            "rows": data.rows,
            "content": data.key_sum,
            "x": uses.x,
            "y": uses.y,
            "preprocess": _constants(recipe.preprocess),
        },
        "model": {
            "weight_shapes": [tuple(variable.shape) for variable in model.weights],
            "lambdas": [_constants(each.function) for each in lambdas],
            "trainable": [variable.trainable for variable in model.weights],
            "layer": list(model._flatten_layers(include_self=False)),
        },
        "optimizer": optimizers_of(model),
        "loss": {
            "function": compiled.get("loss"),
            "loss_weights": compiled.get("loss_weights"),
            "sample_weight": uses.sample_weight,
            "class_weight": recipe.class_weight,
        },
        "batch size": recipe.batch_size,
        "seed": recipe.seed,
        "shuffle": recipe.shuffle,
    }
    return {part: _plain(value) for part, value in parts.items()}


def require_same(stored: Mapping[str, Any], given: Mapping[str, Any], run_dir: str) -> None:
    for part, value in stored.items():
        if difference := _difference(value, given[part], part):
            raise SpecError(
                f"{run_dir} holds a run with other {part}: {difference}. Choose another run_dir; "
                "to go on from these weights, pass this one as initial_weights."
            )


def _plain(value: Any, is_config: bool = False) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        keys = [key for key in value if not (is_config and key in _IGNORED)]
        return {str(key): _plain(value[key], is_config) for key in keys}
    if isinstance(value, list | tuple):
        return [_plain(item, is_config) for item in value]
    if inspect.isfunction(value):
        return value.__name__
    return {"class": type(value).__name__, **_plain(_config(value), is_config=True)}


def _constants(function: Any) -> list[float] | None:
    """The numbers written in a function: a sign of an edit that holds across Python releases."""
    if function is None:
        return None
    written = function.__code__.co_consts if inspect.isfunction(function) else ()
    return sorted(value for value in written if type(value) in (int, float))


def _config(value: Any) -> Any:
    try:
        return value.get_config()
    except (AttributeError, NotImplementedError):
        return {}


def _difference(stored: Any, given: Any, path: str) -> str | None:
    if isinstance(stored, dict) and isinstance(given, dict):
        # Keras's own objects gain and lose settings between releases.
        is_config = "class" in stored or "class_name" in stored
        keys = [key for key in stored | given if not is_config or (key in stored and key in given)]
        parts = [(stored.get(key), given.get(key), f"{path}.{key}") for key in keys]
    elif isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        parts = [(old, given[n], f"{path}[{n}]") for n, old in enumerate(stored)]
    elif repr(stored) == repr(given) or stored == given:
        return None
    else:
        return f"{path} was {stored!r:.200} and is now {given!r:.200}"
    return next(filter(None, (_difference(*part) for part in parts)), None)
