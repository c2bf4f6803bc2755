"""What each format's first release stored opens whole, and gives the figures that it gave then."""

import os
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from pyspark.ml import Pipeline

import tfos_app as tfos
from tests import models
from tests.commands import run
from tests.test_estimator import frame
from tfos_app.models.saving.stored_code import PYTHON_RELEASE

pytestmark = pytest.mark.usefixtures("forked_nodes")
FIXTURES = Path(__file__).parent / "fixtures"
RUN = FIXTURES / "run-v1-finished"
LOSSES = {"loss": 2.1438675, "val_loss": 1.8968554}
RAW = {"a": [1.0, np.nan], "b": [4.0, 5.0]}
PUBLISHED, LOGGED = [[-0.388744], [-0.794927]], [[-0.780802], [-1.061117]]
needs_its_python = pytest.mark.skipif(PYTHON_RELEASE != "3.11", reason="it holds a pickle")


def doubled(batch):
    return batch | {"features": batch["features"] * 2}


@pytest.mark.full
def test_a_finished_run_is_returned_and_continued(tmp_path, caplog):
    def train(**options):
        call = {"x": "features", "y": "label", "batch_size": 8, "shuffle": False}
        call |= {"preprocess": doubled, "cluster": models.on_this_machine(), "run_dir": run_dir}
        return tfos.fit(models.with_dropout, rows, **call | options).history

    run_dir = shutil.copytree(RUN, tmp_path / "run")
    rows = models.as_file(tmp_path / "rows", models.table(24))
    held_out = models.as_file(tmp_path / "held-out", models.table(8, seed=1))
    with pytest.raises(tfos.SpecError, match="holds a run with validation data"):
        train()
    assert train(validation=held_out)["loss"] == pytest.approx([LOSSES["loss"]])
    assert "recorded no code" in caplog.text

    class NotingTheStart(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            state = [*self.model.trainable_weights, *self.model.optimizer.variables]
            np.savez(tmp_path / f"start-{os.getpid()}", *state)

    history = train(validation=held_out, epochs=2, callbacks=[NotingTheStart()])
    assert {name: history[name][0] for name in LOSSES} == pytest.approx(LOSSES, 1e-5)
    assert len(history["loss"]) == 2
    stored = keras.saving.load_model(RUN / "model.keras")
    first, second = (np.load(path) for path in tmp_path.glob("start-*"))
    for n, variable in enumerate([*stored.trainable_weights, *stored.optimizer.variables]):
        assert np.array_equal(first[f"arr_{n}"], variable)
        assert np.array_equal(second[f"arr_{n}"], variable)


@needs_its_python
def test_a_model_applies_its_preprocess(tmp_path):
    rows = models.as_file(tmp_path / "rows", models.table(24))
    scores = tfos.evaluate(RUN, rows, x="features", y="label", safe_mode=False)
    assert scores == pytest.approx({"loss": 1.6462635, "accuracy": 1 / 3}, 1e-5)
    columns = models.table(24)
    outputs = (model := tfos.load_model(RUN, safe_mode=False)).predict(columns, x="features")
    loss = keras.losses.SparseCategoricalCrossentropy()(columns["label"], outputs)
    assert float(loss + sum(model.losses)) == pytest.approx(1.6462635, 1e-5)


@needs_its_python
def test_a_model_knows_its_columns_and_fill():
    model = tfos.load_model(FIXTURES / "table-model-v1.keras", safe_mode=False)
    rows = {"place": [{"floor": 3}, None], "tags": [["b", "a"], None]}
    np.testing.assert_allclose(
        model.predict(rows), [[-0.13785244524478912], [0.05861100181937218]], 1e-5
    )


@needs_its_python
def test_a_model_is_rebuilt_with_its_weights_and_vocabulary():
    model = tfos.load_model(FIXTURES / "rebuilt-model-v1.keras", safe_mode=False)
    rows = {"city": tf.constant(["Lima", "Pune", "Rome"]), "size": tf.constant([1.0, 4.0, 9.0])}
    np.testing.assert_allclose(model(rows), [[1.1527697], [1.0112975], [4.363689]], 1e-5)


@needs_its_python
@pytest.mark.full
@pytest.mark.extra
def test_a_pipeline_with_a_cluster_trains(spark, tmp_path):
    pipeline = Pipeline.load(str(FIXTURES / "pipeline-v1-with-cluster"))
    stage = pipeline.getStages()[1].setRunDir(str(tmp_path))
    cluster = tfos.Cluster(1, 1, shared_memory=False, timeouts=tfos.Timeouts(progress_s=123))
    assert stage.getFitOptions() == {"cluster": cluster, "sync": True}
    assert len(pipeline.fit(frame(spark, 16)[0]).stages[1].history["loss"]) == 2


def test_a_published_folder_is_served_and_takes_no_second_copy(tmp_path):
    folder = shutil.copytree(FIXTURES / "published-v1", tmp_path / "published")
    before = sorted(folder.rglob("*"))
    assert Path(tfos.publish(folder, folder)) in before and sorted(folder.rglob("*")) == before
    for model in (folder, folder / "serving"):
        np.testing.assert_allclose(tfos.predict(model, RAW)["prediction"], PUBLISHED, 1e-5)


@needs_its_python
@pytest.mark.full
def test_a_logged_model_has_its_own_layer():
    import mlflow

    model = mlflow.pyfunc.load_model(str(FIXTURES / "mlflow-model-v1"))
    np.testing.assert_allclose(model.predict(pd.DataFrame(RAW)), LOGGED, 1e-5)


def test_the_status_of_a_run_tells_its_origin():
    shown = run(sys.executable, "-m", "tfos_app", "status", FIXTURES / "run-v2-chain")
    assert "30 rows of /data/rows" in shown and "tfos-app 0.2.0" in shown


def test_partitioned_and_compressed_records(spark):
    rows = tfos.read_tfrecords(spark, FIXTURES / "tfrecords-v1-partitioned").collect()
    assert [row.asDict() for row in rows] == [
        {"id": 1, "name": b"a", "raw": b"\xff", "x": [1.5, 2.5], "day": "mon"},
        {"id": 2, "name": None, "raw": b"", "x": [3.5, 4.5], "day": "tue"},
    ]
