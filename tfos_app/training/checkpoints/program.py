"""The user's code and starting point in a call of `fit`, as plain values for its fingerprint."""

import inspect
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import keras

from tfos_app.models import keras_internals, vocabularies
from tfos_app.models.keras_internals import layers_of
from tfos_app.models.state import blocks_of
from tfos_app.training import code_digest, users_code
from tfos_app.training.callbacks import CHIEF_ONLY
from tfos_app.training.checkpoints.fingerprint import Program, settings_of
from tfos_app.training.config import FitConfig

_APART = (keras.Layer, keras.random.SeedGenerator)


def functions_in(config: FitConfig) -> dict[str, Any]:
    """Call it before they have run, and filled a cache or counted."""
    given = {name: getattr(config, name) for name in ("build_model", "preprocess", "augment")}
    digests = {
        name: function and code_digest.digest(function, with_state=name != "build_model")
        for name, function in given.items()
    }
    return digests | {"callbacks": _callbacks(config.callbacks)}


def code_in(*roots: Any) -> dict[str, list[str]]:
    """The digests of the user's functions and methods that Keras objects hold, by name."""
    found = defaultdict(set)
    for part in _users_parts(roots):
        if inspect.isroutine(part) or isinstance(part, partial):
            found[getattr(part, "__name__", "partial")].add(code_digest.digest(part))
        else:
            for name, digest in code_digest.method_digests(part):
                found[name].add(digest)
    return {name: sorted(digests) for name, digests in found.items()}


def have_same_settings(model: Any, copy: Any) -> bool:
    """Not so where a `get_config` leaves out an argument, and the copy has its default."""

    def settings(layer: Any, other: Any) -> str:
        names = users_code.attributes_read(type(layer)) & vars(layer).keys() & vars(other).keys()
        found = code_digest.settings_of(layer) | {name: vars(layer)[name] for name in names}
        # A seed may have been drawn. Inner layers have their own turn.
        found.pop("seed", None)
        leaves = {name: keras.tree.flatten(value) for name, value in found.items()}
        plain = {n: [v for v in each if not isinstance(v, _APART)] for n, each in leaves.items()}
        return code_digest.digest(plain)

    ours, theirs = layers_of(model), layers_of(copy)
    return len(ours) == len(theirs) and all(
        settings(one, other) == settings(other, one)
        for one, other in zip(ours, theirs, strict=True)
    )


def _callbacks(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Those that can change the result."""
    acting = [each for each in callbacks if type(each) not in CHIEF_ONLY]
    settings = [
        {"class": type(each).__name__}
        | {name: value for name, value in vars(each).items() if _is_setting(each, name, value)}
        for each in acting
    ]
    return {"settings": settings, "code": code_in(*acting)}


def wiring(model: Any) -> list[list[str]]:
    """For each Functional model inside, what each of its layers and operations is called on."""
    return [_wiring(each) for each in layers_of(model, keras.Function)]


def given_vocabularies(model: Any) -> list[str]:
    """Before any is adapted, when it would follow from the data."""
    return [code_digest.digest(each) for each in vocabularies.of_all(model)]


def weights_checksum(model: Any) -> int:
    """Without what `adapt` computes, whose rounding depends on the number of workers."""
    layers = layers_of(model, keras.layers.Normalization)
    adapted, checksum = {id(weight) for layer in layers for weight in layer.weights}, 0
    for weight in (weight for weight in model.weights if id(weight) not in adapted):
        for block in blocks_of(weight):
            checksum = zlib.crc32(block.tobytes(), checksum)
    return checksum


def _users_parts(roots: Iterable[Any]) -> Iterator[Any]:
    pending, seen = list(roots), {}
    while pending:
        part = users_code.unwrapped(pending.pop())
        if isinstance(part, str | int | float | type) or id(part) in seen:
            continue
        seen[id(part)] = part
        if isinstance(part, Mapping | list | tuple):
            pending += part.values() if isinstance(part, Mapping) else part
        elif inspect.isroutine(part):
            function = users_code.unwrapped(getattr(part, "__func__", part))
            if inspect.isfunction(function) and users_code.is_users(function):
                yield part
        elif any(kind.__module__.startswith("keras.") for kind in type(part).__mro__):
            pending += getattr(part, "__dict__", {}).values()
            yield part
        elif callable(part):
            yield part


def _is_setting(callback: Any, name: str, value: Any) -> bool:
    """The user's own callbacks count by the attributes that their code reads."""
    is_plain = isinstance(value, str | int | float) and not name.startswith("_")
    return is_plain and name != "verbose" and not users_code.is_users(type(callback))


def _wiring(graph: Any) -> list[str]:
    # By position, since Keras numbers its names by how many layers the process has made.
    places = {id(each): f"{type(each).__name__} {n}" for n, each in enumerate(graph.operations)}
    tensors = {id(each): f"input {n}" for n, each in enumerate(graph.inputs)}

    def words(values: Any) -> str:
        given = (each for each in keras.tree.flatten(values) if each is not None)
        return ", ".join(tensors.get(id(each)) or code_digest.digest(each) for each in given)

    lines = []
    for node in keras_internals.calls_in(graph):
        operation, arguments = node.operation, node.arguments
        # A layer's settings are compared elsewhere, and an operation's only here.
        settings = None if isinstance(operation, keras.Layer) else operation
        given = words([arguments.args, arguments.kwargs, settings])
        lines.append(f"{places[id(operation)]} on ({given})")
        for n, output in enumerate(node.outputs):
            tensors[id(output)] = f"output {n} of call {len(lines)}"
    return [*lines, f"outputs ({words(graph.output)})"]


def describe(
    config: FitConfig, model: Any, functions: dict[str, Any], given_words: list[str], data: Any
) -> Program:
    """`functions` and `given_words` are from before the model was built and adapted."""
    given = {name: functions[name] for name in ("preprocess", "augment") if functions[name]}
    checksum = weights_checksum(model)
    settings = settings_of(config, model) | {
        "wiring": wiring(model),
        "vocabularies": given_words,
        "initial_weights": config.initial_weights and f"weights with CRC-32 {checksum:08x}",
    }
    return Program(
        code=code_in(model) | given,
        settings=settings,
        data=data,
        build_model=functions["build_model"],
        weights_as_built=checksum,
        callbacks=functions["callbacks"],
    )
