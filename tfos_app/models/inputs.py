"""Columns as the `(x, y, sample_weight)` that a Keras model takes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfos_app.data import integers
from tfos_app.data.columns import (
    NO_TYPE,
    Batch,
    ColumnType,
    Schema,
    as_lists,
    conformed,
    refuse,
    require_columns,
    type_of,
)
from tfos_app.errors import SpecError
from tfos_app.models import keras_internals
from tfos_app.models.columns import Columns, ColumnUses, names_in
from tfos_app.models.embeddings.dynamic import DynamicEmbedding
from tfos_app.models.tensors import cast, dense, is_ragged, is_sparse

CANNOT_FAIL = "tfos_cannot_fail"
"""The name for an operation whose input is known to pass its check."""
JOINED = "tfos_joined"
"""A column that stands for all those of `Inputs.joined`, if the caller has joined them."""
LONGEST = "tfos_longest "
"""Before a column's name, an entry with the least length to pad its lists to."""

_ID_LAYERS = (
    DynamicEmbedding,
    keras.layers.CategoryEncoding,
    keras.layers.Embedding,
    keras.layers.HashedCrossing,
    keras.layers.Hashing,
    keras.layers.IntegerLookup,
)


class Inputs:
    """Works on tensors, in or outside a graph."""

    def __init__(
        self, model: Any, uses: ColumnUses, class_weight: Mapping[int, float] | None = None
    ) -> None:
        self._uses = uses
        self._class_weight = class_weight
        self._is_sequential = isinstance(model, keras.Sequential)
        self._declared = list(getattr(model, "inputs", None) or ())
        self.structure: Any = graph.input if (graph := keras_internals.graph_of(model)) else None
        self._takes_dict = isinstance(self.structure, Mapping)

    def __call__(self, columns: Mapping[str, Any]) -> Any:
        """What Keras's `fit` gives to a step."""
        uses = self._uses
        require_columns(uses.targets if JOINED in columns else uses.columns, list(columns))
        x, y = self.features(columns), _select(uses.y, columns)
        weight = _select(uses.sample_weight, columns)
        if self._class_weight:
            weight = _class_weights(keras.tree.flatten(y)[0], self._class_weight)
        return (x, y, weight) if weight is not None else keras.utils.pack_x_y_sample_weight(x, y)

    @property
    def joined(self) -> tuple[list[str], str]:
        """The columns that make up the model's one input, if there are several, and its type."""
        x, declared = self._uses.x, self._declared
        has_one = len(declared) == 1 or (self._is_sequential and not declared)
        names = list(x) if has_one and isinstance(x, list | tuple) and x[1:] else []
        return names, declared[0].dtype if declared else keras.config.floatx()

    @property
    def ordered(self) -> list[str]:
        """The columns of `x`, in the order of the places that they fill."""
        x, names = self._uses.x, names_in("x", self._uses.x)
        if isinstance(x, Mapping):
            return [x[key] for key in (self._named if set(x) == set(self._named) else sorted(x))]
        return [*self.structure] if self._takes_dict and {*names} == {*self.structure} else names

    @cached_property
    def variable(self) -> dict[str, Any]:
        """The columns whose Input takes lists of any length, with that Input."""
        pairs = () if self.joined[0] else self.destinations()
        return {
            name: wanted
            for name, wanted in pairs
            if wanted.shape[1:2] == (None,) and None not in wanted.shape[2:]
        }

    @property
    def padded(self) -> list[str]:
        """The columns of `x` that are padded, if they hold lists."""
        ragged = {name for name, wanted in self.destinations() if wanted.ragged}
        return [name for name in names_in("x", self._uses.x) if name not in ragged]

    @property
    def takes_ragged(self) -> bool:
        return any(each.ragged for each in self._declared)

    @property
    def has_special(self) -> bool:
        """Whether an Input takes ragged or sparse tensors."""
        return any(each.ragged or each.sparse for each in self._declared)

    def list_type(self, name: str, kind: ColumnType) -> ColumnType:
        """For a column in `variable`, of which `kind` describes a few rows."""
        wanted, is_empty = self.variable[name], kind.dtype == NO_TYPE or not kind.longest
        if is_empty and kind.shape:
            dtype = wanted.dtype if kind.dtype == NO_TYPE else kind.dtype
            return replace(kind, dtype=dtype, shape=tuple(wanted.shape[1:]))
        return as_lists(kind)

    def with_lists(self, batch: Batch, padded: Iterable[str] = ()) -> Batch:
        """With those columns as lists, though these rows may have one length.

        `padded` names more of them, such as those of a model that declares no Input.
        """
        kinds = {name: type_of(batch[name]) for name in self.variable}
        lists = {n: self.list_type(n, kind) for n, kind in kinds.items() if not kind.is_sparse}
        for name in filter(batch.__contains__, padded):
            lists.setdefault(name, as_lists(type_of(batch[name])))
        return batch | {name: conformed(batch[name], kind) for name, kind in lists.items()}

    def features(self, columns: Mapping[str, Any]) -> Any:
        x, declared, (names, dtype) = self._uses.x, self._declared, self.joined
        if names:
            whole = columns[JOINED] if JOINED in columns else _joined(names, columns, dtype)
            title = " + ".join(names)
            return (
                self._nested(fitted({title: whole}, [(title, declared[0])])) if declared else whole
            )
        if not declared:
            return _select(x, columns)
        if isinstance(x, Mapping):
            return self._by_name(x, columns)
        names = [x] if isinstance(x, str) else list(x)
        if len(names) != len(declared):
            raise SpecError(
                f"the model takes {len(declared)} inputs, {[each.name for each in declared]}, and "
                f"x names {len(names)}. Give a list or a dict with a column for each."
            )
        if self._takes_dict:
            keys = names if set(names) == set(self.structure) else self.structure
            return self._by_name(dict(zip(keys, names, strict=True)), columns)
        return self._nested(fitted(columns, zip(names, declared, strict=True)))

    def check_integers(self, columns: Schema | Batch) -> None:
        """Refuses whole numbers that the cast to an Input's type would wrap around or merge."""
        for name, wanted in self._exact_destinations:
            if (column := columns.get(name)) is None:
                continue
            dtype = tf.as_dtype(wanted.dtype)
            bounds = (column if isinstance(column, ColumnType) else type_of(column)).bounds
            if bounds and not integers.holds(dtype.name, bounds):
                raise SpecError(
                    f"column {name!r} has whole numbers from {bounds[0]} to {bounds[1]}, which the "
                    f"model's {dtype.name} input {wanted.name!r} cannot hold exactly. Give that "
                    'Input dtype="int64".'
                )

    @cached_property
    def _exact_destinations(self) -> list[tuple[str, Any]]:
        pairs = list(self.destinations())
        exact = {key: _must_be_exact(each) for key, each in {id(w): w for _, w in pairs}.items()}
        return [(name, wanted) for name, wanted in pairs if exact[id(wanted)]]

    def destinations(self) -> Iterable[tuple[str, Any]]:
        """Each column of `x` with its Input. `features` reports those that do not pair up."""
        x, names = self._uses.x, names_in("x", self._uses.x)
        if len(self._declared) == 1:
            return [(name, self._declared[0]) for name in names]
        if isinstance(x, Mapping):
            return [(x[key], wanted) for key, wanted in self._named.items() if key in x]
        if self._takes_dict and set(names) == set(self.structure):
            return list(self._named.items())
        return zip(names, self._named.values(), strict=False)

    @property
    def _named(self) -> Mapping[str, Any]:
        return self.structure if self._takes_dict else {each.name: each for each in self._declared}

    def _by_name(self, x: Mapping[str, str], columns: Mapping[str, Any]) -> Any:
        named = self._named
        if set(x) != set(named):
            raise SpecError(f"the keys of x are {list(x)}, and the model's inputs {list(named)}")
        parts = fitted(columns, [(x[key], wanted) for key, wanted in named.items()])
        return dict(zip(named, parts, strict=True)) if self._takes_dict else self._nested(parts)

    def _nested(self, flat: list[Any]) -> Any:
        return keras.tree.pack_sequence_as(self.structure, flat)


def _must_be_exact(wanted: Any) -> bool:
    dtype = tf.as_dtype(wanted.dtype)
    # An int64 keeps all the bits of a uint64, and so its ids apart.
    return (dtype.is_integer and dtype != tf.int64) or (
        dtype in (tf.float16, tf.float32, tf.float64) and _holds_ids(wanted)
    )


def _holds_ids(tensor: Any) -> bool:
    return any(isinstance(each, _ID_LAYERS) for each in keras_internals.readers_of_input(tensor))


def _select(names: Columns | None, columns: Mapping[str, Any]) -> Any:
    if names is None:
        return None
    if isinstance(names, str):
        return _standard(dense(columns[names], columns.get(LONGEST + names)))
    if isinstance(names, Mapping):
        return {key: _select(name, columns) for key, name in names.items()}
    selected = tuple(_select(name, columns) for name in names)
    return selected if names[1:] else selected[0]


def _standard(tensor: Any) -> Any:
    """One type for all floats and one for all integers, however narrowly each was stored."""
    if tensor.dtype.is_floating:
        return tf.cast(tensor, keras.config.floatx())
    return tf.cast(tensor, tf.int64) if tensor.dtype.is_integer else tensor


def _cast(name: str, tensor: Any, dtype: str) -> Any:
    if (tensor.dtype == tf.string) != (dtype == "string"):
        given = "text or bytes" if tensor.dtype == tf.string else "numbers"
        raise SpecError(
            f"column {name!r} holds {given}, and the model takes {dtype}. Convert it with "
            "preprocess=..., or change the dtype of the model's Input."
        )
    return cast(tensor, dtype)


def _each(fit: Callable[[str, Any], Any], pairs: Iterable[tuple[str, Any]]) -> list[Any]:
    """One error names every column that does not fit."""
    results, problems = [], []
    for name, wanted in pairs:
        try:
            results.append(fit(name, wanted))
        except SpecError as error:
            problems.append(str(error))
    refuse(problems)
    return results


def _joined(names: Sequence[str], columns: Mapping[str, Any], dtype: str) -> Any:
    def flat(name: str, tensor: Any) -> Any:
        if is_ragged(tensor):
            raise _ragged_error(name, "it is joined with other columns")
        tensor = dense(_cast(name, tensor, dtype))
        return tf.reshape(tensor, (-1, math.prod(tensor.shape[1:])))

    def scalar_type(name: str) -> Any:
        tensor = columns[name]
        is_scalar = isinstance(tensor, tf.Tensor) and tensor.shape.rank == 1
        return (
            tensor.dtype
            if is_scalar and (tensor.dtype == tf.string) == (dtype == "string")
            else None
        )

    # Tracing takes its time by the operation, so neighbours of one type share theirs.
    parts: list[tuple[str, Any]] = []
    for kind, run in groupby(names, scalar_type):
        pairs = [(name, columns[name]) for name in run]
        parts += [(pairs[0][0], tf.stack([each for _, each in pairs], 1))] if kind else pairs
    return tf.concat(_each(flat, parts), 1)


def fitted(columns: Mapping[str, Any], pairs: Iterable[tuple[str, Any]]) -> list[Any]:
    """Each named column, as its Input takes it."""
    return _each(lambda n, wanted: _fit(n, columns[n], wanted, columns.get(LONGEST + n)), pairs)


def _ragged_error(name: str, why_not: str) -> SpecError:
    return SpecError(
        f"column {name!r} holds lists of differing lengths, and {why_not}. Give it an "
        "Input((None,)) of its own, or pad or cut it in preprocess. If some were null, fill it "
        "with a whole list."
    )


def _fit(name: str, tensor: Any, wanted: Any, length: Any) -> Any:
    """Spark's arrays are flat, so 784 values fill an input of 28 x 28 x 1."""
    tensor, shape = _cast(name, tensor, wanted.dtype), tuple(wanted.shape[1:])
    if is_ragged(tensor) and None not in shape:
        raise _ragged_error(name, f"the model's input {wanted.name!r} takes {shape}")
    if not (wanted.ragged if is_ragged(tensor) else is_sparse(tensor) and wanted.sparse):
        tensor = dense(tensor, length)
    if shape == (None,) and tensor.shape.rank == 1:
        tensor = tensor[:, None]
    if wanted.ragged and not is_ragged(tensor):
        tensor = tf.RaggedTensor.from_tensor(tensor)
    if None in shape or tuple(tensor.shape[1:]) == shape:
        return tensor
    if math.prod(tensor.shape[1:]) != math.prod(shape):
        raise SpecError(
            f"column {name!r} has shape {tuple(tensor.shape[1:])}, and the model's input "
            f"{wanted.name!r} takes {shape}"
        )
    return tf.reshape(tensor, (-1, *shape))


def _class_weights(labels: Any, weights: Mapping[int, float]) -> Any:
    if labels.shape.rank > 1:
        labels = tf.argmax(labels, -1) if labels.shape[-1] > 1 else tf.squeeze(labels, -1)
    classes = tf.cast(tf.round(labels) if labels.dtype.is_floating else labels, tf.int64)
    # The last entry stands for every class that has no weight.
    table = np.ones(max(weights) + 2, keras.config.floatx())
    table[list(weights)] = list(weights.values())
    other = len(table) - 1
    entries = tf.where((classes < 0) | (classes > other), np.int64(other), classes)
    return tf.gather(table, entries, name=CANNOT_FAIL)
