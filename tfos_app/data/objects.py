"""Columns as the user's Python code gets them and gives them: RDDs, `preprocess` and `augment`."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfos_app.data import integers
from tfos_app.data.arrow_columns import as_python, column_of
from tfos_app.data.columns import (
    Array,
    Batch,
    ColumnType,
    Schema,
    Unfit,
    Values,
    as_arrow,
    bytes_per_row,
    conformed,
    missing_column,
    null_rows,
    refuse,
    require_columns,
    rows_in,
    settled,
    type_of,
)
from tfos_app.data.formats import vectors
from tfos_app.data.formats.arrow import nest, offsets_of, unnest
from tfos_app.data.selection import KEYS, VALUES, Selection
from tfos_app.errors import SpecError

_FIRST_BATCH_ROWS = 16
_MOST_BATCH_ROWS = 8192
_BATCH_BYTES = 8 << 20


class Given(dict[str, Any]):
    """What a user's function gets: a NumPy array for each column. It notes which are `read`."""

    def __init__(self, batch: Batch, schema: Schema | None = None) -> None:
        self.unfit = {name: v.problem for name, v in batch.items() if isinstance(v, Unfit)}
        super().__init__(
            (name, _for_python(values, (schema or {}).get(name)))
            for name, values in batch.items()
            if name not in self.unfit
        )
        self.read: set[str] = set()
        self._batch, self._schema = batch, schema or {}

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __missing__(self, name: str) -> Array:
        """A map's keys are not known in advance."""
        for whole in [each.removesuffix(KEYS) for each in self if each.endswith(KEYS)]:
            if (key := str(name).removeprefix(whole + ".")) == name:
                continue
            if (values := whole + VALUES) not in self:
                key, _, field = key.partition(".")
                values += f".{field}"
            pairs = zip(self[whole + KEYS], self[values], strict=True)
            maps = ({} if k is None else dict(zip(map(str, k), v, strict=True)) for k, v in pairs)
            found = [each.get(key) for each in maps]
            kind = self._schema.get(values) or type_of(self._batch[values])
            if (kind.is_text or kind.shape[1:]) and all(item is None for item in found):
                return np.array(found, object)  # as beside a row that has the key
            # In the form of a column with nulls, even if these rows all have the key.
            kind = replace(kind, shape=kind.shape[1:], has_nulls=True)
            return _for_python(as_arrow(from_python(name, found)), kind)
        raise _NoColumn(self.unfit.get(name) or missing_column(str(name), list(self)))


class _NoColumn(KeyError):
    """Says why not."""


@dataclass(frozen=True)
class Applied:
    """What a user's function made of a batch."""

    title: str
    batch: Batch
    read: set[str]
    """The columns that it looked up or passed on."""
    listed: set[str]
    """Those that it gave row by row, so that other rows may have other lengths."""
    gaps: dict[str, Array]
    """For each column in which it has left nulls, whether each row has one."""

    def refuse_gaps(self) -> None:
        refuse(
            [
                f"{self.title} leaves a null or NaN in column {name!r}. Replace it there, or give "
                "fit a value for the column that it comes from, with fill=..."
                for name in self.gaps
            ]
        )


def applied(
    title: str,
    function: Callable[[dict[str, Any]], object],
    batch: Batch,
    schema: Schema | None,
    wanted: Sequence[str],
) -> Applied:
    given = Given(batch, schema)
    arrays = dict(given)
    try:
        result = function(given)
    except _NoColumn as error:
        raise SpecError(f"{title} reads a column that it cannot have: {error.args[0]}") from None
    if isinstance(result, Mapping):
        refuse([given.unfit[n] for n in wanted if n in given.unfit and n not in result])
    made = from_function(title, result, rows_in(batch), wanted)
    assert isinstance(result, Mapping)
    read = {n for n in arrays if n in given.read or (n in wanted and result[n] is arrays[n])}
    odd = [n for n in batch if isinstance(batch[n], pa.Array) and (n in read or n in wanted)]
    had_null = np.logical_or.reduce(
        [np.zeros(rows_in(batch), bool), *(null_rows(batch[n]) for n in odd)]
    )
    gaps = {
        name: null_rows(values) | (had_null & _nan_rows(values) if had_null.any() else False)
        for name, values in made.items()
        if isinstance(values, pa.Array) or had_null.any()
    }
    listed = {name for name in wanted if _is_by_row(result[name])}
    return Applied(title, made, read, listed, {n: rows for n, rows in gaps.items() if rows.any()})


def blank(rows: int, kind: ColumnType, value: int = 0) -> Values:
    """A column that has one value throughout, which is empty if it is text and `value` is 0."""
    shape = (rows, *(1 if size is None or size < 0 else size for size in kind.shape))
    text = str(value or "")
    if kind.is_text:
        return conformed(
            np.full(shape, text.encode() if kind.dtype == "bytes" else text, object), kind
        )
    if np.dtype(kind.numpy_type).kind in "iu":
        value = int(np.clip(value, np.iinfo(kind.dtype).min, min(np.iinfo(kind.dtype).max, 2**62)))
    return conformed(np.full(shape, value, kind.numpy_type), kind)


def batches_from_rows(rows: Iterable[Any], selection: Selection) -> Iterator[Batch]:
    remaining, size = iter(rows), _FIRST_BATCH_ROWS
    while records := [_as_mapping(row) for row in islice(remaining, size)]:
        present = list(dict.fromkeys(name for record in records for name in record))
        columns = {
            name: _from_objects(name, [record.get(name) for record in records], is_local=True)
            for name in selection.sources_in(present)
        }
        yield (batch := selection.read(columns))
        size = max(1, min(_MOST_BATCH_ROWS, _BATCH_BYTES // bytes_per_row(batch)))


def from_function(function_name: str, result: object, rows: int, wanted: Sequence[str]) -> Batch:
    """The wanted columns of what a user's function on a batch returned."""
    if not isinstance(result, Mapping):
        raise SpecError(
            f"{function_name} must return a dict of arrays, like the one that it is given; "
            f"it returned {type(result).__name__}"
        )
    require_columns(wanted, list(result), f"the result of {function_name}")
    batch = {name: _from_values(name, result[name]) for name in wanted}
    refuse([values.problem for values in batch.values() if isinstance(values, Unfit)])
    for name, values in batch.items():
        shape = values.shape if isinstance(values, np.ndarray) else (len(values),)
        if shape[:1] != (rows,):
            raise SpecError(
                f"{function_name} must return one row for each row: it got {rows}, and its "
                f"column {name!r} has shape {shape}"
            )
    return batch


def _is_by_row(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return values.ndim == 1 and values.dtype == object
    return isinstance(values, list | tuple) or hasattr(values, "row_splits")


def _nan_rows(values: Values) -> Array:
    if isinstance(values, pa.Array):
        levels, leaves = unnest(values)
        is_nan = pc.is_null(leaves, nan_is_null=True)
        return null_rows(nest(levels, pc.if_else(is_nan, None, is_nan)))
    is_float = values.dtype.kind == "f"
    return (
        np.isnan(values).reshape(len(values), -1).any(1)
        if is_float
        else np.zeros(len(values), bool)
    )


def from_python(name: str, values: Sequence[Any]) -> Values:
    column = _from_objects(name, values)
    return column_of(name, column) if isinstance(column, pa.Array) else column


def _from_values(name: str, values: Any) -> Values:
    if hasattr(values, "row_splits"):
        values = list(values.numpy())
    if isinstance(values, list | tuple) and values:
        return from_python(name, [v.numpy() if hasattr(v, "numpy") else v for v in values])
    array = np.asarray(values)
    if array.dtype.kind in "biuf" or not array.size or not array.ndim:
        return array
    column = arrow_of(name, array)
    return column_of(name, column) if isinstance(column, pa.Array) else column


def arrow_of(name: str, values: Any) -> pa.Array | Unfit:
    if isinstance(values, pa.ChunkedArray | pa.Array):
        return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if hasattr(values, "iloc") and values.dtype != object:
        return arrow_of(name, pa.array(values))
    if hasattr(values, "iloc") or isinstance(values, list | tuple):
        gaps = values.isna() if hasattr(values, "iloc") else [False] * len(values)
        return _from_objects(name, [None if g else v for v, g in zip(values, gaps, strict=True)])
    array = np.asarray(values)
    if array.dtype.kind in "biufMm":
        return as_arrow(array)
    leaves = _from_objects(name, array.ravel().tolist())
    if isinstance(leaves, Unfit):
        return Unfit(leaves.problem, len(array))
    return nest(unnest(as_arrow(np.empty(array.shape, bool)))[0], leaves)


def _from_objects(name: str, values: Sequence[Any], is_local: bool = False) -> pa.Array | Unfit:
    """With `is_local` a time with no zone is in that of this process, as in PySpark's rows."""
    there = [value for value in values if value is not None]
    try:
        if there and all(hasattr(value, "toArray") for value in there):
            return _from_vectors(values)
        if there and all(_is_numbers(value, there[0]) for value in there):
            lengths = pa.array([None if value is None else len(value) for value in values])
            return nest([lengths], as_arrow(np.concatenate([*filter(len, there)] or there)))
        is_flat = not there or isinstance(there[0], int | float | str | bytes)
        return _inferred(values if is_flat else [_plain(value, is_local) for value in values])
    except (pa.ArrowException, OverflowError, TypeError) as error:
        return Unfit(
            f"column {name!r} must hold one type of number, string, bytes, date, array or vector: "
            f"{error}",
            len(values),
        )


def _is_numbers(value: Any, like: Any) -> bool:
    is_numeric = isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "biuf"
    return is_numeric and value.shape[1:] == like.shape[1:]


def _from_vectors(values: Sequence[Any]) -> pa.Array:
    """Spark's vectors and matrices."""

    def fields(vector: Any) -> dict[str, Any]:
        is_sparse = hasattr(vector, "indices")
        sparse = {"size": vector.size, "indices": vector.indices} if is_sparse else {}
        return {"type": int(not is_sparse), "values": vector.values} | sparse

    if any(hasattr(value, "numRows") for value in values):
        return _from_objects("", [None if v is None else v.toArray() for v in values])
    return pa.array([None if value is None else fields(value) for value in values], vectors.TYPE)


def _plain(value: Any, is_local: bool) -> Any:
    if isinstance(value, np.ndarray) or hasattr(value, "toArray"):
        is_array = isinstance(value, np.ndarray)
        return _plain(as_python(value if is_array else value.toArray()), is_local)
    if isinstance(value, Mapping) or hasattr(value, "__fields__"):
        return {str(key): _plain(item, is_local) for key, item in _as_mapping(value).items()}
    if isinstance(value, list | tuple):
        is_flat = not value or isinstance(value[0], int | float | str | bytes)
        return value if is_flat else [_plain(item, is_local) for item in value]
    has_zone = isinstance(value, datetime.datetime) and (value.tzinfo or is_local)
    return value.astimezone(datetime.UTC) if has_zone else value


def _inferred(values: Sequence[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except OverflowError:
        # Arrow takes every Python integer for an int64.
        kind, first = pa.uint64(), values[0]
        while isinstance(first, list | tuple) and first:
            kind, first = pa.list_(kind), first[0]
        return pa.array(values, kind)


def _as_mapping(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    if not isinstance(row, tuple | list):
        raise SpecError(
            f"an RDD must hold Rows, dicts or tuples; this one holds {type(row).__name__}. "
            "Wrap single values with rdd.map(lambda value: (value,))."
        )
    names = getattr(row, "__fields__", None) or getattr(row, "_fields", None)
    return dict(zip(names or (f"_{n + 1}" for n in range(len(row))), row, strict=True))


def _for_python(values: Values, kind: ColumnType | None) -> Array:
    """A null number is NaN, and any other null is None. Lists come as an array of arrays."""
    if isinstance(values, np.ndarray):
        return values
    kind = kind or type_of(values)
    if vectors.is_vector(values.type):
        dense = vectors.to_lists(values)
        return _for_python(dense if kind.has_nulls else settled(dense), kind)
    levels, leaves = unnest(values)
    # A null inside one row must not change the form of the others.
    for depth, part in enumerate([*levels, leaves][1:], 1):
        if part.null_count:
            has_null = null_rows(nest([each.fill_null(0) for each in levels[:depth]], part))
            if not has_null.all():
                rows = np.empty(len(values), object)
                for chosen in (has_null, ~has_null):
                    rows[chosen] = _for_python(values.filter(chosen), kind)
                return rows
    flat = _with_gaps(leaves, kind, bool(leaves.null_count or (kind.has_nulls and not levels)))
    for depth, lengths in reversed([*enumerate(levels)]):
        if depth and (size := kind.shape[depth]) and size > 0 and not lengths.null_count:
            flat = flat.reshape(-1, size, *flat.shape[1:])
            continue
        rows, ends = np.empty(len(lengths), object), offsets_of(lengths.fill_null(0).to_numpy())
        for n in np.flatnonzero(lengths.is_valid().to_numpy(zero_copy_only=False)):
            rows[n] = flat[ends[n] : ends[n + 1]]
        flat = rows
    return flat


def _with_gaps(leaves: pa.Array, kind: ColumnType, has_gaps: bool) -> Array:
    if kind.is_text or (has_gaps and kind.bounds and not integers.holds("float64", kind.bounds)):
        return np.array(leaves.to_pylist(), object)
    if leaves.type == pa.null() or (has_gaps and not pa.types.is_floating(leaves.type)):
        leaves = leaves.cast(pa.float64(), safe=False)
    return np.array(leaves.to_numpy(zero_copy_only=False))
