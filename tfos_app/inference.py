"""Using a trained model: `load_model`, `predict` and `evaluate`.

Spark is imported only for data that is in Spark, so a host without it can load a model.
"""

import io
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import keras
import pyarrow as pa

from tfos_app import session
from tfos_app.errors import SpecError
from tfos_app.feed.columns import from_arrow
from tfos_app.feed.rows import batches_from_rows
from tfos_app.feed.sources import file_batches, file_splits
from tfos_app.runs.model_file import read_model_file, read_preprocess
from tfos_app.spec import check_count
from tfos_app.task_errors import marking_errors, unmarking_errors
from tfos_app.training.outputs import output_type, to_arrow
from tfos_app.training.recipe import BatchFunction, Columns, Roles
from tfos_app.training.scoring import PackedModel, Scorer

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_DEFAULT_BATCH_SIZE = 1024


def load_model(
    uri: str | os.PathLike[str],
    custom_objects: Mapping[str, Any] | None = None,
    *,
    safe_mode: bool = True,
) -> Any:
    """The Keras model in a `.keras` file, or in a finished run's folder, on any store."""
    return PackedModel(read_model_file(_resolve(uri)), custom_objects, trusted=not safe_mode).load()


def predict(
    model: Any,
    df: "DataFrame",
    *,
    x: Columns,
    output: str = "prediction",
    batch_size: int | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    preprocess: BatchFunction | None = None,
    safe_mode: bool = True,
) -> "DataFrame":
    """`df` with the model's output as one more column. Lazy.

    `model` is a Keras model, or a URI as for `load_model`. The `preprocess` that a saved model was
    trained with is applied, unless another is given. Several outputs make a struct.
    """
    from pyspark.sql.pandas.types import from_arrow_type
    from pyspark.sql.types import StructField, StructType

    from tfos_app.frames import check_columns

    if not hasattr(df, "mapInArrow"):
        raise SpecError(f"predict takes a DataFrame; got a {type(df).__name__}")
    if output in df.columns:
        raise SpecError(f"the data already has a column {output!r}. Choose another output=...")
    scorer, columns = _scorer(model, Roles(x), batch_size, custom_objects, preprocess, safe_mode)
    if scorer.preprocess:
        columns = [name for name in columns or () if name in df.columns]
    check_columns(df, columns := columns or df.columns)
    plain = df.toDF(*(f"c{n}" for n in range(len(df.columns))))
    added = StructField("output", from_arrow_type(output_type(scorer.model)))
    positions = {name: df.columns.index(name) for name in columns}
    task = partial(_predict_task, scorer, positions)
    return plain.mapInArrow(task, StructType([*plain.schema, added])).toDF(*df.columns, output)


def evaluate(
    model: Any,
    data: Any,
    *,
    x: Columns,
    y: Columns | None = None,
    sample_weight: Columns | None = None,
    batch_size: int | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    preprocess: BatchFunction | None = None,
    safe_mode: bool = True,
) -> dict[str, Any]:
    """The model's loss and metrics over all rows. Files are read by this process."""
    roles = Roles(x, y, sample_weight)
    scorer, columns = _scorer(model, roles, batch_size, custom_objects, preprocess, safe_mode)
    if not scorer.model.compiled:
        raise SpecError("the model was never compiled, so it has no loss or metrics")
    with unmarking_errors():
        tallies = _tallies(scorer, data, columns)
    if not tallies:
        raise SpecError("the data has no rows")
    return scorer.combine(tallies)


def _scorer(
    model: Any,
    roles: Roles,
    batch_size: int | None,
    custom_objects: Mapping[str, Any] | None,
    preprocess: BatchFunction | None,
    safe_mode: bool,
) -> tuple[Scorer, Sequence[str] | None]:
    """Also the columns that it needs; None stands for all."""
    batch_size = _DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    check_count("batch_size", batch_size, 1)
    columns: Sequence[str] | None = None if preprocess else roles.columns
    if isinstance(model, keras.Model):
        return Scorer(PackedModel.of(model), roles, preprocess, batch_size), columns
    packed = PackedModel(read_model_file(_resolve(model)), custom_objects, trusted=not safe_mode)
    if preprocess is None and (stored := read_preprocess(io.BytesIO(packed.file))):
        preprocess = stored
        # Targets may be made by the function, so it gets whatever the data has.
        columns = None if roles.targets else [n for n in stored.columns if n not in stored.targets]
    return Scorer(packed, roles, preprocess, batch_size), columns


def _resolve(uri: str | os.PathLike[str]) -> str:
    return session.resolve(session.active_session(), uri)


def _tallies(scorer: Scorer, data: Any, columns: Sequence[str] | None) -> list[Any]:
    if isinstance(data, str | os.PathLike):
        splits = file_splits(_resolve(data), columns, readers=1)
        return list(scorer.tally(batch for s in splits for batch in file_batches(s, columns)))
    from pyspark import RDD

    from tfos_app.frames import check_columns, select_plain

    if isinstance(data, RDD):
        return session.collect(data.mapPartitions(partial(_tally_rows, scorer, columns)))
    if not hasattr(data, "mapInArrow"):
        raise SpecError(f"data must be a DataFrame, an RDD or a URI; got a {type(data).__name__}")
    check_columns(data, columns := columns or data.columns)
    task = partial(_tally_arrow, scorer, columns)
    rows = session.collect(select_plain(data, columns).mapInArrow(task, "tally binary"))
    return [pickle.loads(row.tally) for row in rows]


def _tally_rows(scorer: Scorer, columns: Sequence[str] | None, rows: Iterable[Any]) -> list[Any]:
    with marking_errors():
        return list(scorer.tally(batches_from_rows(rows, columns)))


def _tally_arrow(
    scorer: Scorer, columns: Sequence[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    with marking_errors():
        named = (batch.rename_columns(list(columns)) for batch in batches if batch.num_rows)
        for tally in scorer.tally(map(from_arrow, named)):
            yield pa.record_batch({"tally": [pickle.dumps(tally)]})


def _predict_task(
    scorer: Scorer, positions: Mapping[str, int], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if batch.num_rows:
            wanted = pa.record_batch({name: batch.column(n) for name, n in positions.items()})
            yield batch.append_column("output", to_arrow(scorer.predict(from_arrow(wanted))))
