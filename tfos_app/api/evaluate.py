"""`evaluate`."""

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import pyarrow as pa

from tfos_app.cluster.launchers.spark.limits import check_python_memory
from tfos_app.data import tables
from tfos_app.data.columns import rows_in
from tfos_app.data.formats.array_blocks import restored_columns
from tfos_app.data.objects import batches_from_rows
from tfos_app.data.sources import file_batches, file_splits
from tfos_app.errors import SpecError
from tfos_app.models.columns import BatchFunction, Columns
from tfos_app.models.devices import off_gpu, on_task_devices
from tfos_app.models.saving.loading import Loading, PackedModel
from tfos_app.models.scoring import Request, Scorer
from tfos_app.spark import session
from tfos_app.spark.task_errors import marking_errors, unmarking_errors
from tfos_app.storage.settings import carried
from tfos_app.system.pickling import dumps_with_source


def evaluate(
    model: Any,
    data: Any,
    *,
    x: Columns | None = None,
    y: Columns | None = None,
    sample_weight: Columns | None = None,
    loss: Any = None,
    metrics: Any = None,
    batch_size: int | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    preprocess: BatchFunction | None = None,
    safe_mode: bool = True,
    signature: str | None = None,
) -> dict[str, Any]:
    """Computes a model's loss and metrics over all rows.

    Args:
        model: A Keras model, or a URI as for `load_model`.
        data: As for `fit`. This process reads files and tables in memory itself.
        x: The model's input, as for `fit`. By default, the columns that it was trained on.
        y: The target, with the same default.
        sample_weight: The column of each row's weight.
        loss: As for `compile`, in place of the model's own. A SavedModel needs one.
        metrics: As for `compile`, in place of the model's own.
        batch_size: Rows in one call of the model; by default 1,024, or fewer if they are large.
        custom_objects: Your own layers, losses and functions, by name.
        preprocess: A function on a batch, in place of the one that `fit` stored in the model.
        safe_mode: False lets code that is stored in the model run: a `Lambda` layer, or the
            `preprocess` or `build_model` of a model that another process trained.
        signature: For a SavedModel, the signature to call.

    Returns:
        A dict from the name of the loss and of each metric to its value.

    Raises:
        SpecError: The model cannot be loaded, has no loss, or does not fit the data.
        StorageError: A store is down.
    """
    data = session.plain(data)
    packed = Loading(custom_objects, safe_mode, signature).pack(model, partial(_is_reached, data))
    if loss is not None or metrics is not None:
        packed = _compiled(packed, loss, metrics)
    scorer = Request(x, y, sample_weight, batch_size, preprocess, evaluates=True).scorer(packed)
    if not off_gpu(_is_compiled, scorer.outline):
        raise SpecError(
            "the model is a SavedModel or was never compiled, so it has no loss or metrics. Pass "
            "loss=... and metrics=[...]."
        )
    with unmarking_errors():
        states = _metric_states(scorer, data)
    if not states:
        raise SpecError("the data has no rows")
    return off_gpu(scorer.outline.combine, states)


def _is_reached(data: Any, uri: str) -> bool:
    if isinstance(data, str | os.PathLike) or tables.is_table(data):
        return True
    from tfos_app.spark.frames import is_reached_by_tasks

    return is_reached_by_tasks(data, uri)


def _is_compiled(scorer: Scorer) -> bool:
    scorer.check_model()
    return bool(scorer.model.compiled)


def _compiled(packed: PackedModel, loss: Any, metrics: Any) -> PackedModel:
    loss = off_gpu(lambda: getattr(packed.outline.shared(), "loss", None)) if loss is None else loss
    if loss is None:
        raise SpecError("the model has no loss of its own, so pass loss=... with the metrics")
    options = {"optimizer": None, "loss": loss, "metrics": metrics}
    # A Keras object is pickled as its config, so loading it takes its class.
    classes = {type(each).__name__: type(each) for each in keras.tree.flatten(options)}
    return replace(packed, compile_with=dumps_with_source((classes, dumps_with_source(options))))


def _metric_states(scorer: Scorer, data: Any) -> list[Any]:
    selection = scorer.selection
    if isinstance(data, str | os.PathLike):
        splits = file_splits(session.locate(data), selection, readers=1)
        return list(scorer.measure(batch for s in splits for batch in file_batches(s, selection)))
    if tables.is_table(data):
        whole = tables.read_table(data, selection)
        return list(scorer.measure([whole] if rows_in(whole) else []))
    from pyspark import RDD

    from tfos_app.spark.arrow_batches import map_batches
    from tfos_app.spark.frames import select_for_python, source_columns

    if isinstance(data, RDD):
        check_python_memory(data.context.getConf().get)
        return session.collect(data.mapPartitions(carried(partial(_measure_rows, scorer))))
    if not session.is_data_frame(data):
        raise SpecError(f"data must be a table, an RDD or a URI; got a {type(data).__name__}")
    if data.isStreaming:
        raise SpecError("a stream has no last row. Call evaluate in writeStream.foreachBatch.")
    check_python_memory(data.sparkSession.conf.get)
    columns = source_columns(data, selection)
    task = carried(partial(_measure_arrow, scorer, columns))
    rows = session.collect(map_batches(select_for_python(data, columns), task, "state binary"))
    return [pickle.loads(row.state) for row in rows]


def _measure_rows(scorer: Scorer, rows: Iterable[Any]) -> list[Any]:
    with marking_errors():
        return list(on_task_devices(scorer.measure, batches_from_rows(rows, scorer.selection)))


def _measure_arrow(
    scorer: Scorer, columns: Sequence[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    with marking_errors():
        named = (restored_columns(batch.columns, columns) for batch in batches if batch.num_rows)
        for state in on_task_devices(scorer.measure, map(scorer.selection.read, named)):
            yield pa.record_batch({"state": [pickle.dumps(state)]})
