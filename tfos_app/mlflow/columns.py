"""A model's raw columns in MLflow's types, and back from what pandas and JSON have made of them."""

import base64
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.types import DataType
from mlflow.types.schema import AnyType, Array
from pyarrow import types
from pyspark import TaskContext

from tfos_app.data.columns import require_columns
from tfos_app.data.formats import vectors
from tfos_app.data.formats.arrow import is_list
from tfos_app.data.integers import EXACT_IN_A_DOUBLE
from tfos_app.data.selection import source_of
from tfos_app.errors import SpecError
from tfos_app.models.saving.stored_inputs import StoredInputs

_TIME_ZONE = "spark.sql.session.timeZone"
_UTC = ("UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00")
_TEXTS = {"string": pa.string(), "bytes": pa.binary(), "null": pa.float64()}


def raw_columns(stored: StoredInputs) -> list[pa.Field]:
    """Those of the source that the inputs follow from. Where nulls were seen, they are nullable."""
    source, found = stored.source_types, dict[str, pa.Field]()
    wanted = [n for n in stored.columns if n not in stored.for_targets]
    for name in wanted if stored.needs is None else stored.needs:
        whole = source_of(name, source) or name
        kind = source[whole] if whole in source else _type_as_fed(stored, name)
        has_nulls = name in stored.fill or getattr(stored.columns.get(name), "has_nulls", False)
        has_nulls |= whole in found and found[whole].nullable
        found[whole] = pa.field(whole, kind, has_nulls)
    return [*found.values()]


def input_type(column: pa.Field) -> Any:
    """MLflow refuses a null among whole numbers or lists, unless the column may be left out."""
    kind = _mlflow_type(_widest(column.type))
    takes_nulls = kind in (DataType.double, DataType.string, DataType.datetime)
    return kind if takes_nulls or not column.nullable else AnyType()


def output_type(kind: pa.DataType) -> Any:
    if is_list(kind):
        return Array(output_type(kind.value_type))
    return DataType.float if kind == pa.float32() else _mlflow_type(kind)


def restored(frame: pd.DataFrame, columns: Sequence[pa.Field]) -> dict[str, Any]:
    require_columns((each.name for each in columns), list(frame))
    if any(types.is_timestamp(kind) for each in columns for kind in _leaves(each.type)):
        _require_utc_in_spark()
    return {each.name: _as_in_training(each, frame[each.name]) for each in columns}


def _as_in_training(column: pa.Field, values: pd.Series) -> Any:
    """MLflow widens numbers, and `preprocess` may wrap or round them by their type."""
    if column.nullable and _mlflow_type(column.type) == DataType.binary:
        values = values.map(lambda each: base64.b64decode(each) if isinstance(each, str) else each)
    wide = _restored(column.name, values, _widest(column.type))
    if isinstance(wide, pa.Array) and wide.type == _widest(column.type):
        with contextlib.suppress(pa.ArrowException):  # a larger number than the type holds
            return wide.cast(column.type)
    return wide


def _restored(name: str, values: pd.Series, kind: pa.DataType) -> Any:
    if any(types.is_decimal(each) or types.is_null(each) for each in _leaves(kind)):
        return values
    try:
        if vectors.is_vector(kind):
            is_struct = isinstance(next(iter(values.dropna()), None), dict)
            return pa.array(values, kind, from_pandas=True) if is_struct else values
        if types.is_timestamp(kind) or types.is_date(kind):
            return pa.array(pd.to_datetime(values, utc=True, format="ISO8601"))
        if any(map(types.is_integer, _leaves(kind))):
            values = pd.Series([_exact(name, each, kind) for each in values], dtype=object)
        return pa.array(values.astype(object), kind, from_pandas=True)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise SpecError(f"column {name!r} must hold {kind}, as in training: {error}") from None


def _exact(name: str, value: Any, kind: pa.DataType) -> Any:
    """Beside a null, pandas turns whole numbers into floats."""
    if isinstance(value, dict) and types.is_struct(kind):
        return {each.name: _exact(name, value.get(each.name), each.type) for each in kind}
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return value.tolist()
    if is_list(kind) and isinstance(value, list | np.ndarray):
        return [_exact(name, item, kind.value_type) for item in value]
    if not (types.is_integer(kind) and isinstance(value, float | np.floating)):
        return value
    if np.isnan(value):
        return None
    if abs(float(value)) >= EXACT_IN_A_DOUBLE or value != int(value):
        raise SpecError(
            f"column {name!r} held whole numbers in training, and came as the float {value}. "
            "pandas rounds large ids beside a null, so fill the nulls first, or use tfos.predict."
        )
    return int(value)


def _require_utc_in_spark() -> None:
    """A pandas UDF gets times in the session's zone, and with no word of that zone."""
    task = TaskContext.get()
    # In another environment, the model is in a child of Spark's worker, and cannot ask.
    is_in_spark = task is not None or "PYTHON_WORKER_FACTORY_SECRET" in os.environ
    if is_in_spark and not (task and task.getLocalProperty(_TIME_ZONE) in _UTC):
        raise SpecError(
            "this model takes a timestamp, which spark_udf shifts into the session's time zone. "
            f'Set {_TIME_ZONE} to UTC and keep env_manager="local", or use tfos.predict.'
        )


def _type_as_fed(stored: StoredInputs, name: str) -> pa.DataType:
    """An RDD and TFRecords declare no types."""
    if (column := stored.columns.get(name)) is None or column.is_sparse:
        return vectors.TYPE if column else pa.null()
    kind = _TEXTS.get(column.dtype) or pa.from_numpy_dtype(np.dtype(column.dtype))
    for _ in column.shape:
        kind = pa.list_(kind)
    return kind


def _widest(kind: pa.DataType) -> pa.DataType:
    if types.is_dictionary(kind):
        return _widest(kind.value_type)
    if is_list(kind):
        return pa.list_(_widest(kind.value_type))
    if types.is_struct(kind) and not vectors.is_vector(kind):
        return pa.struct([(each.name, _widest(each.type)) for each in kind])
    if types.is_integer(kind) and kind != pa.uint64():
        return pa.int64()
    return pa.float64() if types.is_floating(kind) else kind


def _leaves(kind: pa.DataType) -> Iterator[pa.DataType]:
    if not kind.num_fields:
        yield kind
    for number in range(kind.num_fields):
        yield from _leaves(kind.field(number).type)


def _mlflow_type(kind: pa.DataType) -> Any:
    if is_list(kind):
        item = _mlflow_type(kind.value_type)
        return AnyType() if isinstance(item, AnyType) else Array(item)
    if types.is_timestamp(kind) or types.is_date(kind):
        return DataType.datetime
    named = {"bool": DataType.boolean, "int64": DataType.long, "double": DataType.double}
    named |= {"string": DataType.string, "binary": DataType.binary}
    return named.get(str(kind).removeprefix("large_"), AnyType())
