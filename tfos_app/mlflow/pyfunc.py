"""A stored model as MLflow calls it: from a pandas frame of raw columns to arrays."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from tfos_app.data import objects, tables
from tfos_app.errors import SpecError
from tfos_app.mlflow import columns
from tfos_app.models.outputs import declared_outputs, to_arrow
from tfos_app.models.saving.loading import PackedModel
from tfos_app.models.scoring import Request
from tfos_app.models.table_model import loaded


class RawColumnsModel:
    def __init__(self, packed: PackedModel) -> None:
        self._packed, self._scorer = packed, Request().scorer(packed)
        self._scorer.check_model()
        self._columns = columns.raw_columns(packed.inputs)

    def predict(self, frame: pd.DataFrame, params: object = None) -> Any:
        """An array with a row for each row, or a frame with a column for each output."""
        outputs = self._scored(frame)
        if not pa.types.is_struct(outputs.type):
            return _as_array(outputs)
        parts = zip(outputs.type, outputs.flatten(), strict=True)
        return pd.DataFrame({field.name: [*_as_array(part)] for field, part in parts})

    def get_raw_model(self) -> Any:
        return loaded(self._packed)

    def signature(self, example: pd.DataFrame | None) -> ModelSignature:
        inputs = [ColSpec(columns.input_type(each), each.name) for each in self._columns]
        kind = self._output_type() if example is None else self._scored(example).type
        if pa.types.is_struct(kind):
            outputs = [ColSpec(columns.output_type(each.type), each.name) for each in kind]
        else:
            outputs = [ColSpec(columns.output_type(kind))]
        return ModelSignature(Schema(inputs), Schema(outputs))

    def _scored(self, frame: pd.DataFrame) -> pa.Array:
        table = columns.restored(frame, self._columns)
        return self._scorer.column(tables.read_table(table, self._scorer.selection, is_utc=True))

    def _output_type(self) -> pa.DataType:
        if (outputs := declared_outputs(self._scorer.model)) is not None:
            return to_arrow(outputs).type
        stored = self._packed.inputs
        blanks = {n: objects.blank(1, stored.columns[n], 1) for n in stored.needs or stored.columns}
        try:
            return self._scorer.column(blanks).type
        except Exception as error:
            raise SpecError(
                "a subclassed model shows its outputs only by running, and failed on a made-up "
                f"row ({error}). Pass input_example=..., with a few real rows."
            ) from None


def _as_array(values: pa.Array) -> Any:
    """MLflow takes no null in place of a row of numbers, so such a row is all NaN."""
    whole = tables.as_arrays(values.drop_null())
    if not values.null_count:
        return whole if whole.dtype != object else values.to_pylist()
    if len(whole) and whole.dtype == object:
        return values.to_pylist()
    is_list = pa.types.is_list(values.type)
    rows = np.full((len(values), *(whole.shape[1:] if len(whole) else (1,) * is_list)), np.nan)
    if len(whole):
        rows[values.is_valid().to_numpy(zero_copy_only=False)] = whole
    return rows
