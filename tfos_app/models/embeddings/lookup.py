"""Looking up a hollow table's rows, in a graph or outside one."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_app.models.embeddings import hollow
from tfos_app.models.embeddings.hollow import Dynamic, Hollow
from tfos_app.models.embeddings.ids import KEY_COLUMNS, ids_in
from tfos_app.models.tensors import as_tensor, is_ragged

Fetch = Callable[[Hollow, Any, int | None], tuple[Any, Any]]
"""Takes a table, flat ids and the seed for unknown ones. Gives those ids, and a row for each."""

EXPORTED: ContextVar[dict[int, Any] | None] = ContextVar("exported", default=None)
"""While a SavedModel is traced: by the id of each dynamic table, the variables that hold it."""


def fetch_alone(table: Hollow, ids: Any, seed: int | None) -> tuple[Any, Any]:
    return ids, tf.numpy_function(
        lambda own: hollow.take([(table, own, seed)])[0], [ids], tf.float32
    )


FETCH: ContextVar[Fetch | None] = ContextVar("fetch", default=None)
"""Set where a step's lookups are made before it."""
FETCH_LATE: ContextVar[Fetch] = ContextVar("fetch_late", default=fetch_alone)


def looked_up(table: Hollow, ids: Any, seed: int | None = None) -> Any:
    """`ids` are int64. The table's gradient has a row for each, as that of a gather has."""
    if is_ragged(ids):
        return ids.with_flat_values(looked_up(table, ids.flat_values, seed))
    flat, width = tf.reshape(ids, [-1]), table.shape[1]
    if (exported := EXPORTED.get()) is not None:
        rows = _searched(table, flat, exported)
    else:
        if not isinstance(table, Dynamic):
            flat = tf.where(flat < 0, flat + table.shape[0], flat)
        flat, rows = (FETCH.get() or FETCH_LATE.get())(table, flat, seed)
        rows = _with_gradient(table, flat, tf.ensure_shape(rows, [None, width]))
    shaped = tf.reshape(rows, tf.concat([tf.shape(ids), [width]], 0))
    return tf.ensure_shape(shaped, [*ids.shape, width])


def _with_gradient(table: Hollow, ids: Any, rows: Any) -> Any:
    def attached(_: Any) -> tuple[Any, Callable[[Any], Any]]:
        def backward(upstream: Any) -> Any:
            shape = tf.constant(tuple(table.shape), tf.int64)
            return tf.IndexedSlices(tf.convert_to_tensor(upstream), ids, shape)

        return tf.identity(rows), backward

    if table.stand_in is None:
        return rows  # Keras is only inferring shapes, and has made no variable yet
    as_written = tf.autograph.experimental.do_not_convert(attached)
    return tf.custom_gradient(as_written)(table.stand_in.read_value())


def _searched(table: Hollow, ids: Any, exported: dict[int, Any]) -> Any:
    """With TensorFlow's own operations, since a server has no Python."""
    if id(table) not in exported:
        with tf.init_scope():
            matrix = table.numpy()
            keys = np.concatenate([np.zeros(0, np.int64), *map(ids_in, table.source.blocks())])
            exported[id(table)] = [tf.Variable(as_tensor(v), False) for v in (keys, matrix)]
    keys, matrix = exported[id(table)]
    if not (count := keys.shape[0]):
        return tf.zeros([tf.size(ids), table.shape[1]])
    # Read as tensors: a gather from the variable would have each later read copy it.
    keys, matrix = keys.read_value(), matrix.read_value()
    places = tf.minimum(tf.searchsorted(keys, ids, out_type=tf.int64), count - 1)
    rows = tf.gather(matrix, places)[:, :-KEY_COLUMNS]
    return tf.where((tf.gather(keys, places) == ids)[:, None], rows, 0.0)
