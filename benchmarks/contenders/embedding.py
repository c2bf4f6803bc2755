"""The same rows and steps, with a small and a large table, under plain SGD."""

from functools import partial

import keras
import numpy as np
import pyarrow as pa
from pyarrow import parquet

import tfos_app as tfos
from benchmarks import workload
from benchmarks.trial import BATCH_SIZE, WORKERS, Job, Outcome

ROWS = 1_000_000
WIDTH = 16


def build_model(table_rows: int) -> keras.Model:
    item, value = keras.Input((), dtype="int64"), keras.Input((1,))
    joined = keras.layers.Concatenate()([keras.layers.Embedding(table_rows, WIDTH)(item), value])
    model = keras.Model([item, value], keras.layers.Dense(1, "sigmoid")(joined))
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", metrics=["accuracy"])
    return model


def measure(table_rows: int, job: Job) -> Outcome:
    random = np.random.default_rng(0)
    columns = {"item": random.integers(table_rows, size=ROWS), "value": random.normal(size=ROWS)}
    table = pa.table(columns | {"label": (columns["value"] > 0).astype(np.int8)})
    parquet.write_table(table, job.scratch / "rows", row_group_size=100_000)
    history = tfos.fit(
        partial(build_model, table_rows),
        job.scratch / "rows",
        x=["item", "value"],
        y="label",
        epochs=job.epochs,
        batch_size=BATCH_SIZE,
        cluster=tfos.Cluster(WORKERS, launcher=tfos.Local()),
        run_dir=job.scratch / "run",
        callbacks=[workload.clock(keras)],
        verbose=False,
    ).history
    return Outcome(history["clock"], ROWS, history["accuracy"][-1])


small, large = partial(measure, 100_000), partial(measure, 1_000_000)
