"""The SavedModel, which takes raw columns by name or as Examples, through `fill` and `preprocess`.

A tensor has no nulls. NaN stands for one among numbers, so whole numbers that may be null come as
doubles, and `NULL_TEXT` among strings. An Example simply lacks the feature.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from tfos_app.data import integers, objects
from tfos_app.data.columns import Batch, ColumnType, as_lists, conformed
from tfos_app.data.formats.arrow import is_list
from tfos_app.models import keras_internals
from tfos_app.models.columns import BatchFunction, ColumnUses
from tfos_app.models.embeddings.hooks import exporting
from tfos_app.models.inputs import LONGEST, Inputs
from tfos_app.models.saving.export import for_any_host
from tfos_app.models.saving.stored_inputs import IN_SAVED_MODEL, LENGTHS, StoredInputs
from tfos_app.models.tensors import as_tensor, dense, is_ragged, rows_of
from tfos_app.models.tf_internals import nodes_in

EXAMPLES = "examples"
NULL_TEXT = "\0"

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


class NotTraceable(Exception):
    """Says why a graph cannot do what `preprocess` does."""


@dataclass(frozen=True)
class Serving:
    model: Any
    stored: StoredInputs
    preprocess: BatchFunction | None
    sample: Batch
    """A few raw rows, once filled."""

    def export(self, folder: Path, keras_file: str) -> None:
        """`keras_file` is the digest of the one that holds the same model."""
        if self.preprocess:
            self._verify()
        archive, specs = keras.export.ExportArchive(), self._specs
        for resource in (self.model, *_resources_of(self.preprocess)):
            archive.track(resource)
        is_plain = not self.stored.changes_columns and not self._inputs.has_special
        with for_any_host(self.model), keras_internals.without_default_signatures(), exporting():
            if is_plain:
                archive.add_endpoint("serve", self._bare, [self._bare_specs()])
            else:
                archive.add_endpoint("serve", self._by_name, [specs])
            archive.add_endpoint("serving_default", self._by_name, [specs])
            if all(None not in kind.shape[1:] for kind in self._kinds.values()):
                serialized = tf.TensorSpec([None], tf.string, EXAMPLES)
                archive.add_endpoint(EXAMPLES, self._from_examples, [serialized])
            archive.write_out(str(folder), verbose=False)
        own = replace(self.stored, keras_file=keras_file)
        if not is_plain:
            y = None if self.preprocess else own.y
            own = replace(own, x={name: name for name in self._kinds}, y=y, pad_to={})
        (folder / IN_SAVED_MODEL).parent.mkdir(exist_ok=True)
        (folder / IN_SAVED_MODEL).write_bytes(own.to_json())

    def _bare(self, x: Any) -> Any:
        return self.model(x, training=False)

    def _bare_specs(self) -> Any:
        if (declared := self._inputs.structure) is not None:
            return keras.tree.map_structure(
                lambda each: tf.TensorSpec(each.shape, each.dtype, each.name), declared
            )
        traced = tf.function(lambda columns: self._features(self._lists(columns)), autograph=False)
        x = traced.get_concrete_function(self._specs).structured_outputs
        return tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape, each.dtype), x)

    def _by_name(self, columns: Mapping[str, Any]) -> Any:
        return self._bare(self._features(self._lists(columns)))

    def _from_examples(self, serialized: Any) -> Any:
        features = {n: tf.io.RaggedFeature(_feature_type(k)) for n, k in self._kinds.items()}
        parsed = tf.io.parse_example(serialized, features)
        columns = {n: self._shaped(n, parsed[n]) for n, kind in self._kinds.items() if kind.shape}
        for names in self._scalars:
            columns |= zip(names, self._one_each(names, [*map(parsed.get, names)]), strict=True)
        return self._bare(self._features({name: columns[name] for name in self._kinds}))

    def _features(self, columns: Mapping[str, Any]) -> Any:
        least = {LONGEST + n: np.int64(size) for n, size in self.stored.pad_to.items()}
        return self._inputs.features(self._prepared(columns) | least)

    def _prepared(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        batch = {n: self._filled([n], v) if self._kinds[n].shape else v for n, v in columns.items()}
        for names in self._scalars:
            if self._may_lack(names[0]):
                filled = self._filled(names, tf.stack([columns[name] for name in names], 1))
                batch |= zip(names, tf.unstack(filled, axis=1), strict=True)
        if not self.preprocess:
            return batch
        rows = rows_of(next(iter(batch.values())))
        for name in self.stored.for_targets:
            row = dense(
                as_tensor(objects.blank(1, replace(self.stored.columns[name], has_nulls=False)))
            )
            batch[name] = tf.repeat(row, rows, axis=0)
        result, like = self.preprocess(batch), self._eager
        return {
            name: result[name]
            if is_ragged(result[name]) or isinstance(like[name], pa.Array)
            else tf.ensure_shape(result[name], (None, *like[name].shape[1:]))
            for name in like
        }

    def _filled(self, names: Sequence[str], values: Any) -> Any:
        """`values` is one column, or some of the `_scalars` side by side."""
        fills, kind = [*map(self.stored.fill.get, names)], self._kinds[names[0]]
        if is_ragged(values):
            return values.with_flat_values(self._filled(names, values.flat_values))
        if fills[0] is not None and not isinstance(fills[0], list):
            if kind.is_text:
                values = tf.where(values == NULL_TEXT, fills, values)
            elif values.dtype.is_floating:
                values = tf.where(
                    tf.math.is_nan(values), np.array(fills, values.dtype.name), values
                )
        return values if kind.is_text or kind.has_nulls else tf.cast(values, kind.numpy_type)

    def _lists(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """With each padded list ragged."""
        return {
            name: tf.RaggedTensor.from_tensor(columns[name], columns.get(name + LENGTHS))
            if kind.shape[:1] == (None,)
            else columns[name]
            for name, kind in self._kinds.items()
        }

    def _shaped(self, name: str, flat: Any) -> Any:
        """A feature's values, for each Example, in the column's shape."""
        kind = self._kinds[name]
        flat, inner = tf.cast(flat, self._specs[name].dtype), [size or 0 for size in kind.shape[1:]]
        if kind.shape[:1] == (None,):
            items = tf.reshape(flat.values, (-1, *inner))
            return tf.RaggedTensor.from_row_lengths(items, flat.row_lengths() // math.prod(inner))
        size, counts = math.prod(size or 0 for size in kind.shape), flat.row_lengths()
        may_lack = self._may_lack(name)
        fits = tf.reduce_all((counts == size) | ((counts == 0) & may_lack))
        with tf.control_dependencies([tf.Assert(fits, [f"{name!r} must have {size} values"])]):
            values = tf.reshape(flat.to_tensor(shape=(None, size)), (-1, *kind.shape))
        if not may_lack:
            return values
        is_lacking = tf.reshape(counts == 0, (-1, *[1] * len(kind.shape)))
        return tf.where(is_lacking, self._stand_ins([name])[0], values)

    def _one_each(self, names: Sequence[str], features: Sequence[Any]) -> list[Any]:
        """The same for some of the `_scalars`."""
        dtype, may_lack = self._specs[names[0]].dtype, self._may_lack(names[0])
        splits = tf.stack([each.row_splits for each in features])
        counts = splits[:, 1:] - splits[:, :-1]
        misfits = tf.reduce_any((counts != 1) & ((counts != 0) | (not may_lack)), 1)
        errors = tf.boolean_mask([f"{name!r} must have 1 value" for name in names], misfits)
        with tf.control_dependencies([tf.Assert(tf.size(errors) == 0, [errors])]):
            values = tf.cast(tf.concat([each.values for each in features], 0), dtype)
        if not may_lack:
            return [*tf.unstack(tf.reshape(values, (len(names), -1)))]
        whole = tf.broadcast_to(self._stand_ins(names)[:, None], tf.shape(counts))
        whole = tf.tensor_scatter_nd_update(whole, tf.where(counts == 1), values)
        return [*tf.unstack(whole, len(names))]

    def _stand_ins(self, names: Sequence[str]) -> Any:
        """For Examples that lack those features, which have one type."""
        fills = [np.nan if fill is None else fill for fill in map(self.stored.fill.get, names)]
        dtype = self._specs[names[0]].dtype
        return tf.constant(np.array(fills, dtype.as_numpy_dtype), dtype)

    def _may_lack(self, name: str) -> bool:
        kind, fill = self._kinds[name], self.stored.fill.get(name)
        return kind.has_nulls or (fill is not None and isinstance(fill, list) == bool(kind.shape))

    def _verify(self) -> None:
        """Tracing can succeed and be wrong, as when it turns a batch's size into a constant."""
        for name, kind in self._kinds.items():
            if kind.has_nulls and (kind.shape or not self._specs[name].dtype.is_floating):
                raise NotTraceable(f"no tensor holds the nulls of {name!r}. Give it a fill")
        expected = self._eager
        try:
            function = tf.function(
                lambda given: self._prepared(self._lists(given)), autograph=False
            )
            traced = function.get_concrete_function(self._specs)
            found = traced(self._sample_tensors())
        except Exception as error:
            last = (str(error).strip().splitlines() or [""])[-1].strip(" .")
            raise NotTraceable(f"on tensors it raises {type(error).__name__}: {last}") from error
        if _PYTHON_OPS.intersection(node.op for node in nodes_in(traced.graph)):
            raise NotTraceable("it calls back into Python, which a server does not have")
        for name, values in expected.items():
            ours, theirs = (dense(each).numpy() for each in (found[name], as_tensor(values)))
            if ours.shape != theirs.shape or not _are_close(ours, theirs):
                raise NotTraceable(f"on tensors it gives other values for {name!r} than on arrays")

    def _sample_tensors(self) -> dict[str, Any]:
        given, found = objects.Given(self.sample, self.stored.columns), dict[str, Any]()
        for name, kind in self._kinds.items():
            values = self.sample[name]
            if kind.shape[:1] == (None,):
                lists = as_tensor(conformed(values, kind))
                found |= {name: dense(lists), name + LENGTHS: lists.row_lengths()}
            else:
                is_lists = isinstance(values, pa.Array) and is_list(values.type)
                found[name] = dense(as_tensor(values if is_lists else given[name]))
        return {name: tf.cast(found[name], spec.dtype) for name, spec in self._specs.items()}

    @cached_property
    def _eager(self) -> Batch:
        assert self.preprocess and self.stored.x
        wanted, schema = ColumnUses(self.stored.x).columns, self.stored.columns
        copy = {n: v.copy() if isinstance(v, np.ndarray) else v for n, v in self.sample.items()}
        return objects.applied("preprocess", self.preprocess, copy, schema, wanted).batch

    @cached_property
    def _inputs(self) -> Inputs:
        assert self.stored.x
        return Inputs(self.model, ColumnUses(self.stored.x))

    @cached_property
    def _kinds(self) -> dict[str, ColumnType]:
        """Of the columns that it takes. The model may take other lengths than it was trained on."""
        kinds = {name: self.stored.columns[name] for name in self.stored.needs or ()}
        for name, wanted in () if self.preprocess else self._inputs.destinations():
            if name in self._inputs.variable and kinds[name].shape:
                kinds[name] = as_lists(kinds[name])
            elif None in wanted.shape[1:] and len(wanted.shape[1:]) == len(kinds[name].shape):
                kinds[name] = replace(kinds[name], shape=tuple(wanted.shape[1:]))
        return kinds

    @cached_property
    def _scalars(self) -> list[list[str]]:
        """In groups that share their operations, or a wide table would take long to trace."""
        groups = defaultdict(list)
        for name, kind in self._kinds.items():
            if not kind.shape:
                is_filled = self.stored.fill.get(name) is not None
                key = kind.dtype, kind.has_nulls, is_filled, self._may_lack(name)
                groups[*key, self._specs[name].dtype].append(name)
        return [*groups.values()]

    @cached_property
    def _specs(self) -> dict[str, Any]:
        specs = {}
        for name, kind in self._kinds.items():
            fill = self.stored.fill.get(name)
            may_be_null = kind.has_nulls or not (fill is None or isinstance(fill, list))
            is_exact = kind.bounds is None or integers.holds("float64", kind.bounds)
            is_double = may_be_null and is_exact and not kind.dtype.startswith("float")
            dtype = "string" if kind.is_text else "float64" if is_double else kind.numpy_type
            shape = [None if size == -1 else size for size in kind.shape]
            specs[name] = tf.TensorSpec((None, *shape), dtype, name)
            if kind.shape[:1] == (None,) and self._inputs.takes_ragged:
                specs[name + LENGTHS] = tf.TensorSpec([None], tf.int64, name + LENGTHS)
        return specs


def _feature_type(kind: ColumnType) -> Any:
    return tf.string if kind.is_text else tf.float32 if "float" in kind.numpy_type else tf.int64


def _are_close(one: Any, other: Any) -> bool:
    if object in (one.dtype, other.dtype):
        return bool(np.array_equal(one, other))
    return bool(np.allclose(one, other, 1e-6, 1e-6, equal_nan=True))


def _resources_of(function: Any) -> list[Any]:
    """The tables, variables and layers that it names, which the SavedModel must hold."""
    if not inspect.isfunction(function):
        return []
    named = inspect.getclosurevars(function)
    kinds = (keras.Layer, tf.Module, tf.Variable, tf.saved_model.experimental.TrackableResource)
    found = (*named.nonlocals.values(), *named.globals.values())
    return [each for each in found if isinstance(each, kinds) and getattr(each, "built", True)]
