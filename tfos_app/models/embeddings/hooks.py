"""The lasting changes to Keras that hollow variables need. Each leaves all others as they were."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import keras
import tensorflow as tf

from tfos_app.models import keras_internals, tf_internals
from tfos_app.models.embeddings import sources
from tfos_app.models.embeddings.hollow import ONLY_NAMING, Dynamic, Hollow, setting
from tfos_app.models.embeddings.layout import Layout, require_rows
from tfos_app.models.embeddings.lookup import EXPORTED, FETCH, looked_up
from tfos_app.models.embeddings.owner import Owner
from tfos_app.models.embeddings.tables import Here, Tables
from tfos_app.models.tensors import is_sparse

LARGE_VALUES = 1 << 19
"""Below this, a pass over a whole table costs less than asking its owners for rows."""
LARGE_MATRIX_VALUES = 1 << 21
"""From this size, parameter servers divide any other weight by its rows too."""

_MAKING: ContextVar[Any] = ContextVar("making", default=(None, None))
_OWN_TABLES = "_tfos_tables"


@contextlib.contextmanager
def making_tables_hollow(any_matrix: bool = False) -> Iterator[list[weakref.ref[Hollow]]]:
    """The large ones that are made inside, which it yields."""
    made: list[weakref.ref[Hollow]] = []

    def is_wanted(variable: Any) -> bool:
        # An optimizer's slots are named after their weights.
        is_table = "embeddings" in variable.name and is_matrix_of(variable, LARGE_VALUES)
        return is_table or (any_matrix and is_matrix_of(variable, LARGE_MATRIX_VALUES))

    install()
    with setting(_MAKING, (is_wanted, made)):
        yield made


def is_matrix_of(variable: Any, least: int) -> bool:
    is_float_matrix = len(variable.shape) == 2 and variable.dtype == "float32"
    return is_float_matrix and math.prod(variable.shape) >= least


def exporting() -> contextlib.AbstractContextManager[None]:
    """Inside, no lookup calls Python."""
    return setting(EXPORTED, {}) if EXPORTED.get() is None else contextlib.nullcontext()


@cache
def install() -> None:
    optimizer, hook = keras.optimizers.Optimizer, keras_internals.hook
    hook(keras.Variable, "_initialize_with_initializer", _initialize)
    hook(keras.layers.Embedding, "call", _look_up)
    hook(optimizer, "_var_key", _only_naming)
    hook(optimizer, "add_variable_from_reference", _add_slot)
    hook(optimizer, "_backend_apply_gradients", _apply)
    hook(type(keras.export.ExportArchive()), "write_out", _write_out)


def _initialize(original: Any, variable: Any, initializer: Any) -> None:
    is_wanted, made = _MAKING.get()
    if (
        is_wanted
        and is_wanted(variable)
        and (source := sources.source_of(initializer, (*variable.shape,)))
    ):
        empty = tf_internals.unfilled_variable(source.shape, variable.trainable, variable.name)
        keras_internals.set_backend_variable(variable, empty)
        made.append(weakref.ref(Hollow.adopt(variable, source)))
    else:
        original(variable, initializer)


def _look_up(original: Any, layer: Any, inputs: Any) -> Any:
    table = keras_internals.plain_table(layer)
    if not isinstance(table, Hollow) or is_sparse(inputs) or _must_not_call_python():
        return original(layer, inputs)
    ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
    return tf.cast(looked_up(table, tf.cast(ids, tf.int64)), layer.compute_dtype)


def _must_not_call_python() -> bool:
    is_compiled = not FETCH.get() and tf_internals.is_under_xla()
    # Such a graph may be kept, and the table yet become an ordinary variable.
    is_early = _MAKING.get()[0] is not None and not tf.executing_eagerly()
    return EXPORTED.get() is not None or is_compiled or is_early


def _only_naming(original: Any, *args: Any, **kwargs: Any) -> Any:
    with setting(ONLY_NAMING):
        return original(*args, **kwargs)


def _add_slot(original: Any, optimizer: Any, reference_variable: Any, *args: Any, **kw: Any) -> Any:
    slot = _only_naming(original, optimizer, reference_variable, *args, **kw)
    return Dynamic.empty(slot) if isinstance(reference_variable, Dynamic) else slot


def _apply(original: Any, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
    pairs = [*zip(grads, variables, strict=True)]
    for gradient, variable in (pair for pair in pairs if isinstance(pair[1], Dynamic)):
        _update_in_this_process(optimizer, variable, gradient)
    if others := [pair for pair in pairs if not isinstance(pair[1], Dynamic)]:
        original(optimizer, *map(list, zip(*others, strict=True)))


def _update_in_this_process(optimizer: Any, variable: Dynamic, gradient: Any) -> None:
    own = vars(optimizer).setdefault(_OWN_TABLES, _Untracked()).by_variable
    if id(variable) not in own:
        (layout := Layout()).add(variable, optimizer)
        tables = Tables(layout.specs, Here(Owner(layout.specs)))
        own[id(variable)] = layout, tables, layout.homes_in(tables)
    layout, tables, homes = own[id(variable)]

    def push(*update: Any) -> None:
        # They may have been loaded, or trained by another optimizer.
        for each, home in homes:
            each.home = home
            each.move_home()
        tables.push(*update)

    require_rows(variable, gradient)
    rows = [(variable, gradient.indices, gradient.values)]
    tf.numpy_function(*layout.sending(optimizer, rows, push), [])


class _Untracked:
    """Keras looks into an optimizer's dicts for variables to save."""

    def __init__(self) -> None:
        self.by_variable: dict[int, Any] = {}


def _write_out(original: Any, *args: Any, **kwargs: Any) -> Any:
    with exporting():
        return original(*args, **kwargs)
