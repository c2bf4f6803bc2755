"""An Arrow column of any type as one that can be fed: numbers or text, in lists or not.

Dates become days, and timestamps and durations microseconds, all as whole numbers. Arrow counts
both from the start of 1970 in UTC, whatever time zone a session shows them in.
"""

import datetime
import decimal
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfos_app.data import integers
from tfos_app.data.columns import ColumnType, Unfit, Values, settled
from tfos_app.data.formats import vectors
from tfos_app.data.formats.arrow import is_text, leaf_type, nest, unnest
from tfos_app.errors import SpecError

MAX_NESTING = 8
# From this size on, sparse vectors stay sparse.
_WIDE_VECTOR = 4096
_NUMBERS = {pa.int32(), pa.int64(), pa.float32(), pa.float64()}
_MICROSECOND = datetime.timedelta(microseconds=1)
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class _Time(int):
    """A fill that remembers what it counts."""

    title = ""


class _Days(_Time):
    title = "date"


class _Moment(_Time):
    title = "datetime"


class _Duration(_Time):
    title = "timedelta"


def column_of(
    name: str, values: pa.Array, fill: Any = None, is_record: bool = False, keeps_text: bool = False
) -> Values:
    """With `is_record` every row is a list, and lists that all have one value become scalars.

    With `keeps_text`, a column of single texts stays in Arrow even if it is regular.
    """
    # A wide table has many of these in each batch.
    if fill is None and values.type in _NUMBERS and len(values) and not values.null_count:
        return values.to_numpy()
    try:
        if vectors.is_vector(values.type) and vectors.is_wide_and_sparse(values, _WIDE_VECTOR):
            return _sparse(name, values, fill)
        levels, leaves = _plain(name, values)
        if fill is not None:
            _check_unit(name, leaf_type(values.type), fill)
            levels, leaves = _filled(name, levels, leaves, fill, is_record)
    except SpecError as error:
        return Unfit(str(error), len(values))
    if is_record and len(levels) == 1 and pc.all(pc.equal(levels[0], 1)).as_py():
        there = levels[0].is_valid().to_numpy(zero_copy_only=False)
        scalars = leaves.take(pa.array(there.cumsum() - 1, mask=~there))
        return scalars if keeps_text and is_text(scalars.type) else settled(scalars)
    if keeps_text and is_text(leaves.type) and not levels:
        return leaves
    return _rectangle(levels, leaves) if _is_rectangle(levels, leaves) else nest(levels, leaves)


def in_unit_of(name: str, values: pa.Array, trained: pa.DataType) -> pa.Array | Unfit:
    """A date counts days and a timestamp microseconds, so neither may pass for the other."""
    levels, leaves = unnest(values)
    if pa.types.is_date(leaves.type) and pa.types.is_timestamp(trained):
        return nest(levels, leaves.cast(pa.timestamp("us")))
    if not (pa.types.is_timestamp(leaves.type) and pa.types.is_date(trained)):
        return values
    moments = leaves.cast(pa.timestamp(leaves.type.unit))
    if (days := moments.cast(pa.date32())).cast(moments.type) == moments:
        return nest(levels, days)
    problem = f"column {name!r} held dates in training, and now has times. Cast it to a date."
    return Unfit(problem, len(values))


def as_trained(name: str, values: pa.Array, trained: ColumnType) -> pa.Array | Unfit:
    """Undoes what nulls do to a few rows: lists lose their type, and pandas makes floats of ids."""
    if values.type == pa.null() and not trained.is_sparse:
        return pa.nulls(
            len(values), reduce(lambda kind, _: pa.list_(kind), trained.shape, pa.null())
        )
    if not (pa.types.is_floating(values.type) and "int" in trained.dtype):
        return values
    numbers = values.to_numpy(zero_copy_only=False)
    there = numbers[~(gaps := np.isnan(numbers))]
    if (there != np.rint(there)).any():
        return values
    if (np.abs(there) >= integers.EXACT_IN_A_DOUBLE).any():
        problem = f"column {name!r} held whole numbers in training, and now has rounded ones."
        return Unfit(f"{problem} In pandas, read it with dtype='Int64'.", len(values))
    whole = np.where(gaps, 0, numbers).astype(np.int64)
    fits = integers.holds(trained.dtype, integers.bounds_of(whole) or (0, 0))
    return pa.array(whole.astype(trained.dtype) if fits else whole, mask=gaps)


def fill_value(name: str, value: Any) -> Any:
    """What a user gave in `fill`, as plain numbers, text or lists in the column's own unit."""
    value = value.toArray() if hasattr(value, "toArray") else value
    match as_python(value) if isinstance(value, np.generic | np.ndarray) else value:
        case list() | tuple() as items:
            return [fill_value(name, item) for item in items]
        case datetime.datetime() as moment:
            since = moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH
            return _Moment(since // _MICROSECOND)
        case datetime.date() as day:
            return _Days((day - _EPOCH.date()).days)
        case datetime.timedelta() as duration:
            return _Duration(duration // _MICROSECOND)
        case decimal.Decimal() as amount:
            return fill_value(name, int(amount) if amount == amount // 1 else float(amount))
        case str() | bytes() | int() as plain:
            return plain
        case float() as number if math.isfinite(number):
            return number
    raise SpecError(
        f"fill gives {value!r} for {name!r}. Give a finite number, text, a date, a time, or a list."
    )


def as_python(values: Any) -> Any:
    """Of a NumPy array or scalar. `tolist` alone gives a time in nanoseconds as a bare number."""
    is_day = values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in ("Y", "M", "W", "D")
    is_time = values.dtype.kind in "Mm" and not is_day
    return (values.astype(f"{values.dtype.kind}8[us]") if is_time else values).tolist()


def _check_unit(name: str, kind: pa.DataType, fill: Any) -> None:
    if isinstance(fill, list):
        for item in fill:
            _check_unit(name, kind, item)
    elif isinstance(fill, _Time) and pa.types.is_temporal(kind):
        is_moment = pa.types.is_timestamp(kind)
        wanted = _Days if pa.types.is_date(kind) else _Moment if is_moment else _Duration
        if not isinstance(fill, wanted):
            raise SpecError(
                f"column {name!r} holds {kind}, and fill gives it a {fill.title}, which counts in "
                f"another way. Give a {wanted.title}."
            )


def _plain(name: str, values: pa.Array) -> tuple[list[pa.Array], pa.Array]:
    levels, leaves = unnest(values)
    if pa.types.is_dictionary(leaves.type) or vectors.is_vector(leaves.type):
        is_vector = vectors.is_vector(leaves.type)
        more, leaves = _plain(
            name, vectors.to_lists(leaves) if is_vector else leaves.dictionary_decode()
        )
        levels += more
    if len(levels) > MAX_NESTING:
        raise SpecError(f"column {name!r} nests arrays deeper than the limit of {MAX_NESTING}")
    return levels, _leaves(name, leaves)


def _leaves(name: str, values: pa.Array) -> pa.Array:
    kind, types = values.type, pa.types
    if types.is_integer(kind) or types.is_floating(kind) or kind in (pa.bool_(), pa.null()):
        return values
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return _utf8(name, values.cast(pa.large_string()))
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or (
        types.is_fixed_size_binary(kind)
    ):
        return values.cast(pa.large_binary())
    if types.is_decimal(kind):
        return integers.from_decimals(name, values)
    if types.is_date(kind):
        return values.cast(pa.date32()).view(pa.int32())
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_time(kind):
        return _microseconds(values)
    if types.is_struct(kind) or types.is_map(kind):
        part = kind[0].name if types.is_struct(kind) and len(kind) else "KEY"
        raise SpecError(
            f"column {name!r} has type {kind}. Name a part of it, as in {f'{name}.{part}'!r}."
        )
    raise SpecError(
        f"column {name!r} has type {kind}, which cannot be fed. Cast it to a number, a string, "
        "bytes, a date, a timestamp, an array of those or a vector, or drop it."
    )


def _utf8(name: str, texts: pa.Array) -> pa.Array:
    """Spark and Parquet let a string hold any bytes."""
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid:
        raise SpecError(
            f"column {name!r} has a string that is not UTF-8. Cast it to binary, or decode it."
        ) from None
    return texts


def _microseconds(values: pa.Array) -> pa.Array:
    counts = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    if values.type.unit == "ns":
        return pc.divide(counts, 1000)
    return pc.multiply(counts, {"s": 10**6, "ms": 1000, "us": 1}[values.type.unit])


def _is_rectangle(levels: Sequence[pa.Array], leaves: pa.Array) -> bool:
    if not len(leaves) or any(part.null_count for part in (*levels, leaves)):
        return False
    return not any(np.ptp(lengths.to_numpy()) for lengths in levels)


def _rectangle(levels: Sequence[pa.Array], leaves: pa.Array) -> Values:
    sizes = [lengths[0].as_py() for lengths in levels]
    return np.asarray(leaves.to_numpy(zero_copy_only=False)).reshape(-1, *sizes)


def _sparse(name: str, values: pa.Array, fill: Any) -> pa.Array:
    values = vectors.standard(values)
    if isinstance(fill, list):
        values = values.fill_null(vectors.from_lists(pa.array([fill]), vectors.TYPE)[0])
    elif fill is not None:
        *head, lists = values.flatten()
        lists = nest(*_filled(name, *unnest(lists), fill, False)).cast(lists.type)
        values = pa.StructArray.from_arrays([*head, lists], type=values.type, mask=values.is_null())
    if vectors.size_of(values) != vectors.size_of(values, "min"):
        raise vectors.differing_sizes(name)
    return values


def _filled(
    name: str, levels: list[pa.Array], leaves: pa.Array, fill: Any, is_record: bool
) -> tuple[list[pa.Array], pa.Array]:
    """A list replaces a null row. A single value replaces null items, and a null list is empty."""
    try:
        fill_levels, items = _plain(name, pa.array([fill]))
        kind = _common_leaf(leaves.type, items)
        leaves, items = leaves.cast(kind), items.cast(kind)
    except (pa.ArrowException, TypeError, OverflowError):
        raise _misfit(name, fill, leaves.type) from None
    if is_record and len(levels) == 1 and not fill_levels:
        fill_levels = [pa.array([1])]
    if not fill_levels:
        gaps = pc.is_null(leaves, nan_is_null=True)
        return [each.fill_null(0) for each in levels], pc.if_else(gaps, items[0], leaves)
    while len(levels) < len(fill_levels) and leaves.null_count == len(leaves):
        levels, leaves = [*levels, pa.nulls(len(leaves), pa.int64())], leaves[:0]
    while len(fill_levels) < len(levels) and not len(items):
        fill_levels.append(pa.array([], pa.int64()))
    if len(levels) != len(fill_levels):
        raise _misfit(name, fill, nest(levels, leaves).type)
    levels, leaves = unnest(nest(levels, leaves).fill_null(nest(fill_levels, items)[0]))
    if is_record and not isinstance(fill, list):
        leaves = pc.if_else(pc.is_null(leaves, nan_is_null=True), items[0], leaves)
    return levels, leaves


def _common_leaf(kind: pa.DataType, items: pa.Array) -> pa.DataType:
    """The column's own type if that holds the value, so that it does not depend on the rows."""
    if pa.null() in (kind, items.type):
        return items.type if kind == pa.null() else kind
    if is_text(kind) != is_text(items.type):
        raise TypeError
    try:
        returned = items.cast(kind).cast(items.type)
    except pa.ArrowInvalid:
        return kind if is_text(kind) else items.type
    return kind if pa.types.is_floating(kind) or returned == items else items.type


def _misfit(name: str, fill: Any, kind: pa.DataType) -> SpecError:
    what = str(kind).replace("large_", "")
    return SpecError(
        f"column {name!r} holds {what}, and fill gives it {fill!r}. Give a value of its own type."
    )
