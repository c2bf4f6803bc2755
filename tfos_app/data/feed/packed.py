"""Rows as the feed holds them: an Arrow batch whose cost does not grow with the number of columns.

Scalar columns of one type share one Arrow column, a row of which is their values back to back.
Integers are as narrow as their values allow. A column that is not regular stays as it is, and an
unfit one is left out. The bytes of `Rows` are an Arrow stream that describes itself, so
nothing that comes back from a store is unpickled.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfos_app.data import integers
from tfos_app.data.columns import (
    TEXT_TYPES,
    Array,
    Batch,
    ColumnType,
    Schema,
    Values,
    aligned_empty,
    conformed,
    merge_schemas,
    schema_of,
    type_of,
)
from tfos_app.data.formats.arrow import is_text, leaves_of, text_array

_LAYOUT = b"tfos.layout"
_FIRST_GROUP = 2
_ARROW, _SPARSE = "arrow", "sparse"
# What the Python objects of one `Rows` weigh.
_OVERHEAD_BYTES = 2 << 10
# Arrow's own allocator keeps twice what a sort has used, for each thread that took part.
_POOL = pa.system_memory_pool()


class Group(NamedTuple):
    """The columns that share an Arrow column."""

    names: list[str]
    dtype: str
    stored: str
    shape: list[Any]

    @property
    def is_arrow(self) -> bool:
        return self.stored in (_ARROW, _SPARSE)

    @property
    def width(self) -> int:
        return 0 if self.is_arrow else len(self.names) * int(math.prod(self.shape))


class Layout:
    def __init__(self, text: bytes) -> None:
        self.text = text
        self.groups = [Group(*fields) for fields in json.loads(text)]
        self.places = {
            name: (number, n)
            for number, group in enumerate(self.groups)
            for n, name in enumerate(group.names)
        }

    @staticmethod
    def of(schema: Schema) -> "Layout":
        members: dict[object, list[str]] = {}
        for name, kind in schema.items():
            if not kind.problem:
                is_alone = kind.shape or kind.is_text or not kind.is_regular
                members.setdefault((name,) if is_alone else kind.dtype, []).append(name)
        groups: list[object] = []
        for names in members.values():
            kind, ends = schema[names[0]], [end for n in names for end in schema[n].bounds or ()]
            stored = integers.narrowest(kind.dtype, (min(ends), max(ends))) if ends else kind.dtype
            as_it_is = (_SPARSE if kind.is_sparse else _ARROW, kind.inner_sizes)
            groups.append(
                (names, kind.dtype, *((stored, kind.shape) if kind.is_regular else as_it_is))
            )
        return _parsed(json.dumps(groups).encode())

    @property
    def number_bytes(self) -> int:
        """Of a row, with its key and origin, and without its text and what is not regular."""
        numeric = (g for g in self.groups if g.width and g.dtype not in TEXT_TYPES)
        return 16 + sum(group.width * np.dtype(group.stored).itemsize for group in numeric)


_parsed = lru_cache(maxsize=32)(Layout)


class Rows:
    def __init__(self, layout: Layout, table: pa.RecordBatch) -> None:
        """`table` has the keys, the origins, and a column for each group."""
        self.layout, self.table = layout, table
        self._matrices: dict[int, Values] = {}

    @classmethod
    def of(cls, batch: Batch, schema: Schema, keys: Array, origins: Array) -> "Rows":
        """The NumPy arrays in `batch` are of columns that `schema` has as regular."""
        layout = Layout.of(schema)
        odd = {n: v for n, v in batch.items() if not _is_as_stored(v, schema[n])}
        batch = batch | {name: conformed(values, schema[name]) for name, values in odd.items()}
        groups = [_packed(group, batch, len(keys)) for group in layout.groups]
        return cls._from_arrays(layout, [_as_arrow(keys), _as_arrow(origins), *groups])

    @classmethod
    def of_words(cls, keys: Array, origins: Array, **columns: Array) -> "Rows":
        """With nothing but 64-bit integers."""
        layout = _parsed(json.dumps([([name], "int64", "int64", []) for name in columns]).encode())
        return cls._from_arrays(layout, [*map(_as_arrow, (keys, origins, *columns.values()))])

    @classmethod
    def from_bytes(cls, data: Any) -> "Rows":
        table = pa.ipc.open_stream(data).read_next_batch()
        return cls(_parsed(table.schema.metadata[_LAYOUT]), table.replace_schema_metadata())

    def to_bytes(self) -> pa.Buffer:
        table = self.table.replace_schema_metadata({_LAYOUT: self.layout.text})
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(_POOL), table.schema) as stream:
            stream.write_batch(table)
        return sink.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows.from_bytes, (self.to_bytes(),)

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @cached_property
    def nbytes(self) -> int:
        return int(self.table.nbytes)

    @property
    def text_bytes(self) -> int:
        """Exact, however the rows are cut."""
        return sum(
            int(np.diff(_view(texts, np.int64, len(texts) + 1)[[0, -1]])[0]) + 8 * len(texts)
            for number, group in enumerate(self.layout.groups)
            if group.dtype in TEXT_TYPES and (group.width or group.is_arrow)
            if len(texts := leaves_of(self.table.column(_FIRST_GROUP + number)).drop_null())
        )

    @cached_property
    def keys(self) -> Array:
        """What the rows are sorted by."""
        return _view(self.table.column(0), np.uint64, len(self))

    @cached_property
    def origins(self) -> Array:
        """For each row, its piece of the source in the high bits and its offset in the low ones."""
        return _view(self.table.column(1), np.int64, len(self))

    def with_keys(self, keys: Array) -> "Rows":
        return self._from_arrays(self.layout, [_as_arrow(keys), *self.table.columns[1:]])

    def take(self, indices: Array) -> "Rows":
        return Rows(self.layout, pc.take(self.table, _as_arrow(indices), memory_pool=_POOL))

    def slice(self, start: int, end: int | None = None) -> "Rows":
        end = len(self) if end is None else min(end, len(self))
        return Rows(self.layout, self.table.slice(start, end - start))

    def pieces(self, nbytes: int, indices: Array | None = None) -> Iterator["Rows"]:
        """Slices of about that size, of all rows or of those that `indices` takes."""
        step = max(1, len(self) * nbytes // max(1, self.nbytes))
        if indices is None:
            return (self.slice(start, start + step) for start in range(0, len(self), step))
        return (self.take(indices[start : start + step]) for start in range(0, len(indices), step))

    def column(self, name: str) -> Values:
        """As it is stored, and not to be written to."""
        if name not in self.layout.places:
            return pa.nulls(len(self))
        number, n = self.layout.places[name]
        matrix, group = self._matrix(number), self.layout.groups[number]
        if group.is_arrow:
            return matrix
        return matrix.reshape(len(self), *group.shape) if group.shape else matrix[:, n]

    def batch(self, schema: Schema | None = None) -> Batch:
        """A copy, in the types of `schema` or else in those that the source gave these rows."""

        def copied(name: str, dtype: str) -> Values:
            values = self.column(name)
            return values.astype(dtype) if isinstance(values, np.ndarray) else values

        if schema:
            return {
                n: conformed(copied(n, k.numpy_type) if k.is_regular else self.column(n), k)
                for n, k in schema.items()
            }
        return {
            name: copied(name, "O" if group.dtype in TEXT_TYPES else group.dtype)
            for group in self.layout.groups
            for name in group.names
        }

    def joined(self, names: Sequence[str], dtype: str) -> Array:
        """Those columns of numbers, flat and side by side."""
        spans: list[list[int]] = []
        for number, n in map(self.layout.places.__getitem__, names):
            if spans and spans[-1][0] == number and spans[-1][2] == n and n:
                spans[-1][2] += 1
            else:
                group = self.layout.groups[number]
                spans.append([number, n, group.width if group.shape else n + 1])
        parts = [self._matrix(number)[:, start:end] for number, start, end in spans]
        out = aligned_empty((len(self), sum(part.shape[1] for part in parts)), np.dtype(dtype))
        return np.concatenate(parts, axis=1, out=out, casting="unsafe")

    def _matrix(self, number: int) -> Values:
        if number not in self._matrices:
            column = self.table.column(_FIRST_GROUP + number)
            self._matrices[number] = _unpacked(self.layout.groups[number], column)
        return self._matrices[number]

    @classmethod
    def _from_arrays(cls, layout: Layout, arrays: list[pa.Array]) -> "Rows":
        return cls(layout, pa.RecordBatch.from_arrays(arrays, [*map(str, range(len(arrays)))]))


class Joiner:
    """Makes parts of at least some size, since each call on one costs as much as many rows."""

    def __init__(self, nbytes: int) -> None:
        self._least, self._parts, self._bytes = nbytes, list[Rows](), 0

    def add(self, rows: Rows) -> list[Rows]:
        """A part, if one is complete."""
        self._parts.append(rows)
        self._bytes += rows.nbytes + _OVERHEAD_BYTES
        return self.flush() if self._bytes >= self._least else []

    def flush(self) -> list[Rows]:
        parts, self._parts, self._bytes = self._parts, [], 0
        return [concat(parts)] if parts else []


def concat(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    if len({part.layout.text for part in parts}) > 1:
        parts = _in_one_layout(parts)
    columns = zip(*(part.table.columns for part in parts), strict=True)
    return Rows._from_arrays(
        parts[0].layout, [pa.concat_arrays([*each], _POOL) for each in columns]
    )


def reordered(parts: Sequence[Rows], order: Array) -> Rows:
    """`concat(parts).take(order)` for a permutation. Numbers are copied once, and not twice."""
    layout, types = parts[0].layout, parts[0].table.schema.types
    is_fixed = all(group.width and group.dtype not in TEXT_TYPES for group in layout.groups)
    if not is_fixed or any(part.layout.text != layout.text for part in parts):
        return concat(parts).take(order)
    targets = np.empty_like(order)
    targets[order] = np.arange(len(order))
    by_part, arrays = np.split(targets, np.cumsum([*map(len, parts)])[:-1]), []
    for number, kind in enumerate(types):
        buffer, item = pa.allocate_buffer(len(order) * kind.byte_width), f"V{kind.byte_width}"
        for part, places in zip(parts, by_part, strict=True):
            np.frombuffer(buffer, item)[places] = _view(part.table.column(number), item, len(part))
        arrays.append(pa.Array.from_buffers(kind, len(order), [None, buffer]))
    return Rows._from_arrays(layout, arrays)


def cut(parts: Iterable[Rows], sizes: Iterable[int]) -> Iterator[Rows]:
    """The same rows in pieces of those sizes, all above 0. The last may be short."""
    parts, rest = iter(parts), None
    for missing in sizes:
        taken = []
        while missing and (rest := rest or next(parts, None)) is not None:
            taken.append(rest.slice(0, missing))
            missing, rest = missing - len(taken[-1]), rest.slice(len(taken[-1]))
        if not taken:
            return
        yield concat(taken)


def _in_one_layout(parts: Sequence[Rows]) -> list[Rows]:
    schema = merge_schemas(schema_of(part.batch()) for part in parts if len(part))
    wanted = Layout.of(schema).text
    return [
        part
        if part.layout.text == wanted
        else Rows.of(part.batch(schema), schema, part.keys, part.origins)
        for part in parts
        if len(part)
    ]


def _is_as_stored(values: Values, kind: ColumnType) -> bool:
    if not isinstance(values, pa.Array):
        return True
    return is_text(values.type) and kind.is_regular and kind == type_of(values)


def _packed(group: Group, batch: Batch, rows: int) -> pa.Array:
    first = batch[group.names[0]]
    if not group.width:
        return first if group.is_arrow else pa.nulls(rows)
    if group.dtype in TEXT_TYPES:
        texts = first if isinstance(first, pa.Array) else text_array(first.flat)
        texts = texts.view(pa.large_string()) if group.dtype == "string" else texts
        # Arrow reorders lists far more slowly than single values.
        return texts if group.width == 1 else pa.FixedSizeListArray.from_arrays(texts, group.width)
    values = first if group.shape else np.array([batch[n] for n in group.names], group.stored).T
    data = np.ascontiguousarray(values, group.stored)
    return pa.Array.from_buffers(
        pa.binary(group.width * data.itemsize), rows, [None, pa.py_buffer(data)]
    )


def _unpacked(group: Group, column: pa.Array) -> Values:
    if group.is_arrow:
        return column
    shape, has_text = (len(column), group.width), group.dtype in TEXT_TYPES
    if not math.prod(shape):
        return np.empty(shape, object if has_text else group.stored)
    if has_text:
        # `to_numpy` would import pandas.
        return np.array(leaves_of(column).to_pylist(), object).reshape(shape)
    return _view(column, (group.stored, (group.width,)), len(column))


def _as_arrow(words: Array) -> pa.Array:
    """Of 64-bit integers. `pa.array` would import pandas, which most processes do without."""
    data = pa.py_buffer(np.ascontiguousarray(words))
    return pa.Array.from_buffers(pa.int64(), len(words), [None, data])


def _view(column: pa.Array, dtype: Any, count: int) -> Array:
    return np.frombuffer(
        column.buffers()[1], dtype, count, column.offset * np.dtype(dtype).itemsize
    )
