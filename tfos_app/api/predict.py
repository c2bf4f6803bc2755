"""`predict`."""

import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, functions
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructField, StructType

from tfos_app.cluster.launchers.spark.limits import check_python_memory
from tfos_app.data import tables
from tfos_app.data.formats.array_blocks import restored, restored_columns
from tfos_app.errors import SpecError
from tfos_app.models.columns import BatchFunction, Columns
from tfos_app.models.devices import off_gpu, on_task_devices
from tfos_app.models.following import Following
from tfos_app.models.outputs import declared_outputs, to_arrow
from tfos_app.models.saving.loading import Loading, PackedModel
from tfos_app.models.scoring import Request, Scorer
from tfos_app.spark import session
from tfos_app.spark.arrow_batches import map_batches
from tfos_app.spark.frames import (
    column_for_python,
    is_reached_by_tasks,
    numbered,
    select_for_python,
    source_columns,
)
from tfos_app.storage.settings import carried

Table = TypeVar("Table")

_FIRST_ROWS = 100
_arrow_udf: Any = getattr(functions, "arrow_udf", None)


def predict(
    model: Any,
    df: Table,
    *,
    x: Columns | None = None,
    output: str = "prediction",
    batch_size: int | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    preprocess: BatchFunction | None = None,
    safe_mode: bool = True,
    signature: str | None = None,
) -> Table:
    """Adds a model's output to a table, as one more column. On Spark it is lazy.

    Args:
        model: A Keras model, or a URI as for `load_model`. It is read once, but a stream follows
            its changes.
        df: A Spark DataFrame, which may be a stream, or a pandas-on-Spark frame. A pandas frame, an
            Arrow table or a dict of arrays is scored in this process.
        x: The model's input, as for `fit`. By default, the columns that it was trained on.
        output: The new column's name.
        batch_size: Rows in one call of the model; by default 1,024, or fewer if they are large.
        custom_objects: Your own layers, losses and functions, by name.
        preprocess: A function on a batch, in place of the one that `fit` stored in the model.
        safe_mode: False lets code that is stored in the model run: a `Lambda` layer, or the
            `preprocess` or `build_model` of a model that another process trained.
        signature: For a SavedModel, the signature to call.

    Returns:
        A table of the same kind as `df`, with an array for each row, or a struct of several
            outputs. A row with a null that neither `fill` nor `preprocess` replaces gets a null.

    Raises:
        SpecError: The model cannot be loaded, or does not fit the columns.
        StorageError: The model's store is down.
    """
    loading = Loading(custom_objects, safe_mode, signature)
    request = Request(x, batch_size=batch_size, preprocess=preprocess)
    scored: Table = _scored(model, df, loading, request, output)
    return scored


def _scored(model: Any, df: Any, loading: Loading, request: Request, output: str) -> Any:
    if tables.is_table(df):
        _check_output(output, tables.names_in(df))
        scorer = request.scorer(loading.pack(model, lambda _: True))
        scorer.check_model()
        scores = scorer.column(tables.read_table(df, scorer.selection))
        return tables.with_column(df, output, scores)
    if session.is_pandas_on_spark(df):
        index = [f"index-{uuid.uuid4().hex}" for _ in df.index.names]
        scored = _on_spark(model, df.to_spark(index), loading, request, output).pandas_api(index)
        scored.index.names = df.index.names
        return scored
    if not session.is_data_frame(df):
        raise SpecError(
            "predict takes a Spark or pandas DataFrame, an Arrow table or a dict of arrays; got a "
            f"{type(df).__module__}.{type(df).__name__}"
        )
    return _on_spark(model, df, loading, request, output)


def _on_spark(
    model: Any, df: DataFrame, loading: Loading, request: Request, output: str
) -> DataFrame:
    # A stream's tasks follow a model that changes, and read it whole.
    is_reached = (lambda _: False) if df.isStreaming else partial(is_reached_by_tasks, df)
    packed = loading.pack(model, is_reached)
    return add_predictions(packed, df, request, output, Following() if df.isStreaming else None)


def _check_output(output: str, present: Iterable[str]) -> None:
    if not isinstance(output, str) or output.lower() in map(str.lower, present):
        raise SpecError(f"the data already has a column {output!r}. Choose another output=...")


def add_predictions(
    packed: PackedModel,
    df: DataFrame,
    request: Request,
    output: str,
    following: Following | None = None,
    finish: Callable[[Any], Any] = lambda outputs: outputs,
) -> DataFrame:
    """`finish` gets the model's outputs as arrays, and gives those to keep."""
    _check_output(output, df.columns)
    scorer = request.scorer(packed)
    check_python_memory(df.sparkSession.conf.get)
    if not (columns := source_columns(df, scorer.selection)):
        raise SpecError(f"the data has none of the model's columns; it has {df.columns}")
    outputs = off_gpu(_declared_outputs, scorer.outline)
    outputs = _first_outputs(scorer.outline, df, columns) if outputs is None else outputs
    task = _Task(scorer, following, columns, finish, to_arrow(finish(outputs)).type)
    return (_by_function if _arrow_udf else _by_map)(task, df, output)


@dataclass(frozen=True)
class _Task:
    scorer: Scorer
    following: Following | None
    columns: Sequence[str]
    finish: Callable[[Any], Any]
    output_type: pa.DataType

    def run(self, inputs: Iterable[Sequence[pa.Array]]) -> Iterator[pa.Array]:
        """An output for each batch of input columns, before the next one is read."""
        return on_task_devices(self._score_all, inputs)

    def _score_all(self, inputs: Iterable[Sequence[pa.Array]]) -> Iterator[pa.Array]:
        scorer = self.following.newest(self.scorer) if self.following else self.scorer
        return (self._score(scorer, arrays) for arrays in inputs)

    def _score(self, scorer: Scorer, arrays: Sequence[pa.Array]) -> pa.Array:
        """A row that lacks an input gets a null."""
        if not len(arrays[0]):
            return pa.nulls(0, self.output_type)
        scorer.selection.sources_in(self.columns)  # a stream's new model may need others
        batch = scorer.selection.read(dict(zip(self.columns, arrays, strict=True)))
        return scorer.column(batch, self.output_type, self.finish)


def _by_function(task: _Task, df: DataFrame, output: str) -> DataFrame:
    """Only the inputs go to Python, and only the output comes back."""
    run = carried(task.run)

    def score(batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        yield from run([*map(restored, b if isinstance(b, tuple) else [b])] for b in batches)

    inputs = [column_for_python(df, name) for name in task.columns]
    function = _arrow_udf(score, from_arrow_type(task.output_type))
    return df.withColumn(output, function(*inputs))


def _by_map(task: _Task, df: DataFrame, output: str) -> DataFrame:
    """Before Spark 4.1, whole rows make the trip."""
    run, positions = carried(task.run), [df.columns.index(name) for name in task.columns]

    def score(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        waiting: deque[pa.RecordBatch] = deque()

        def inputs() -> Iterator[list[pa.Array]]:
            for batch in batches:
                waiting.append(batch)
                yield [batch.column(n) for n in positions]

        for outputs in run(inputs()):
            yield waiting.popleft().append_column("output", outputs)

    plain = numbered(df)
    added = StructField("output", from_arrow_type(task.output_type))
    return map_batches(plain, score, StructType([*plain.schema, added])).toDF(*df.columns, output)


def _declared_outputs(scorer: Scorer) -> Any:
    scorer.check_model()
    return declared_outputs(scorer.model)


def _first_outputs(scorer: Scorer, df: DataFrame, columns: Sequence[str]) -> Any:
    """A subclassed model shows its outputs only by running."""
    selection = scorer.selection

    def first_batch(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            read = selection.read(restored_columns(batch.columns, columns))
            yield pa.record_batch({"batch": [pickle.dumps(read)]})

    chosen = select_for_python(df, columns)
    # Rows with nulls may do, and may be all that there are.
    for rows in () if df.isStreaming else (chosen.dropna().limit(1), chosen.limit(_FIRST_ROWS)):
        for found in session.collect(map_batches(rows, first_batch, "batch binary")):
            if pieces := off_gpu(lambda b: [*scorer.predict(b)], pickle.loads(found.batch)):
                return pieces[0][1]
    raise SpecError(
        "a subclassed model needs a first row to show its outputs, and this data is empty or "
        "a stream. Wrap it: inputs = keras.Input(...); keras.Model(inputs, model(inputs))."
    )
