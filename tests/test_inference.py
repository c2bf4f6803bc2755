"""`predict`, `evaluate` and `load_model` agree with local Keras."""

import os
from unittest import mock

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from pyspark.ml.linalg import Vectors

import tfos_app as tfos
from tests import models
from tests.models import attach_as_the_first_release
from tests.test_formats_files import parquet
from tfos_app.models import calls, scoring
from tfos_app.models.saving.loading import PackedModel


@pytest.fixture(scope="module")
def model():
    return models.one_process(models.classifier, models.table(64), x="features", y="label")


def test_predictions_keep_every_row_and_column(spark, model):
    features = models.table(30)["features"]
    rows = [(f"row-{n}", None, Vectors.dense(values)) for n, values in enumerate(features)]
    schema = spark.createDataFrame([("", 1, Vectors.dense(0))], ["the.id", "note", "x"]).schema
    scored = tfos.predict(
        model, spark.createDataFrame(rows, schema).repartition(4), x="x", batch_size=4
    )
    assert scored.columns == ["the.id", "note", "x", "prediction"]
    by_id = {row[0]: row for row in scored.collect()}
    assert [by_id[row[0]][:3] for row in rows] == rows
    np.testing.assert_allclose(
        [by_id[row[0]].prediction for row in rows], model(features), atol=1e-6
    )


def test_a_model_that_returns_too_few_results_is_an_error(spark):
    inputs = keras.Input((1,))
    short = keras.Model(
        inputs, keras.layers.Lambda(lambda rows: rows[1:], output_shape=(1,))(inputs)
    )
    with pytest.raises(Exception, match="returned 4 results for 5 rows"):
        tfos.predict(short, spark.range(5, numPartitions=1), x="id").collect()


@pytest.mark.full
def test_evaluate_covers_all_rows_of_any_source(spark, model, tmp_path):
    columns = models.table(45, seed=2)
    expected = model.evaluate(columns["features"], columns["label"], verbose=0, return_dict=True)
    model.save(tmp_path / "model.keras")
    frame = models.as_frame(spark, columns, [40, 0, 5])
    frame.write.parquet(str(tmp_path / "rows"))
    for data in (frame, frame.rdd, tmp_path / "rows"):
        scores = tfos.evaluate(
            tmp_path / "model.keras", data, x="features", y="label", batch_size=7
        )
        assert scores == pytest.approx(expected, rel=1e-5)
    with pytest.raises(tfos.SpecError, match="column 'label' has a null"):
        nulls = frame.selectExpr("features", "nullif(label, 1) as label")
        tfos.evaluate(model, nulls, x="features", y="label")


def test_large_rows_and_long_lists_are_scored_in_smaller_batches(monkeypatch):
    def noting(model, x):
        shapes.append(x.shape)
        return predict_on_batch(model, x)

    shapes, predict_on_batch, random = [], keras.Model.predict_on_batch, np.random.default_rng(0)
    monkeypatch.setattr(keras.Model, "predict_on_batch", noting)
    monkeypatch.setattr(calls, "_MOST_BATCH_TOKENS", 60)
    monkeypatch.setattr(calls, "_MOST_BATCH_BYTES", 1600)
    layers = keras.layers.Embedding(9, 2, mask_zero=True), keras.layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    lists = [random.integers(1, 9, 30 if n % 10 == 0 else 2).tolist() for n in range(40)]
    found = tfos.predict(model, {"ids": lists}, x="ids")["prediction"]
    np.testing.assert_allclose(found, [model(np.array([ids]))[0] for ids in lists], atol=1e-6)
    assert shapes[-4:] == [(2, 30), (2, 30), (30, 2), (6, 2)]

    model = keras.Sequential([keras.Input((100,)), keras.layers.Dense(1)])
    wide = {"x": random.random((10, 100), np.float32)}
    for size, sizes in ((None, [4, 4, 2]), (1024, [10])):
        shapes.clear()
        found = tfos.predict(model, wide, x="x", batch_size=size)["prediction"]
        np.testing.assert_allclose(found, model(wide["x"]), atol=1e-5)
        assert [rows for rows, _ in shapes] == sizes


def test_evaluate_traces_once_for_all_partitions(model, monkeypatch):
    made, columns = mock.Mock(wraps=scoring.own_step), models.table(20)
    monkeypatch.setattr(scoring, "own_step", made)
    scorer = scoring.Request("features", "label", evaluates=True).scorer(PackedModel.of(model))
    batch = {name: columns[name] for name in ("features", "label")}
    states = [state for _ in range(3) for state in scorer.measure([batch])]
    expected = model.evaluate(*batch.values(), verbose=0, return_dict=True)
    assert scorer.combine(states) == pytest.approx(expected, rel=1e-5)
    assert made.call_count <= 1


def test_an_evaluation_does_not_spoil_the_next():
    model, columns = models.classifier(), models.table(6)
    x, y = columns["features"], columns["label"]
    with pytest.raises(tfos.SpecError, match="has shape"):
        tfos.evaluate(model, {"x": x[:, :5], "y": y}, x="x", y="y")
    expected = model.evaluate(x, y, verbose=0, return_dict=True)
    for table in ({"x": x, "y": y}, {"x": x.reshape(6, 2, 3), "y": y[:, None]}):
        assert tfos.evaluate(model, table, x="x", y="y") == pytest.approx(expected, rel=1e-5)


def test_evaluate_weighs_each_outputs_loss_by_rows(tmp_path):
    features = keras.Input((6,))
    model = keras.Model(features, [keras.layers.Dense(1, name=n)(features) for n in "ab"])
    model.compile(loss=["mse", "mae"])
    columns = models.table(10)
    pq.write_table(pa.table({k: v.tolist() for k, v in columns.items()}), tmp_path / "rows")
    expected = model.test_on_batch(columns["features"], [columns["amount"]] * 2, return_dict=True)
    scores = tfos.evaluate(model, tmp_path / "rows", x="features", y=["amount"] * 2, batch_size=7)
    assert scores == pytest.approx(expected, rel=1e-5)


def test_what_is_not_a_model_is_named(tmp_path):
    (tmp_path / "cut.keras").write_bytes(b"PK")
    with pytest.raises(tfos.SpecError, match=r"is not a \.keras file"):
        tfos.load_model(tmp_path / "cut.keras")
    with pytest.raises(tfos.SpecError, match=r"model\.keras does not exist"):
        tfos.load_model(tmp_path)


def scaling(factor):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.full((1, 1), factor)])
    return model


@pytest.mark.full
def test_several_inputs_and_outputs_from_either_kind_of_file(spark, tmp_path):
    model, columns = models.everything(), models.table(20)
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "versions/10", verbose=False)
    (tmp_path / "versions/11").mkdir()
    expected = model.predict(models.pick(columns, models.EVERYTHING["x"]), verbose=0)
    frame = models.as_frame(spark, columns | {"id": np.arange(20)}).repartition(2)
    x = ["tokens", "features"]
    frame = tfos.predict(tmp_path / "model.keras", frame, x=x, output="a")
    frame = tfos.predict(tmp_path / "versions", frame, x=x, output="b")
    found = sorted(frame.collect(), key=lambda row: row.id)
    for output in "ab":
        for name, values in expected.items():
            np.testing.assert_allclose([row[output][name] for row in found], values, atol=1e-5)


def test_a_saved_model_is_evaluated_with_a_given_loss(model, tmp_path):
    columns = models.table(20)
    model.export(tmp_path / "saved", verbose=False)
    (tmp_path / "rows").write_bytes(parquet(**{n: v.tolist() for n, v in columns.items()}))
    arguments = {"data": tmp_path / "rows", "x": "features", "y": "label"}
    with pytest.raises(tfos.SpecError, match="Pass loss="):
        tfos.evaluate(tmp_path / "saved", **arguments)
    loss = keras.losses.SparseCategoricalCrossentropy()
    loaded = tfos.load_model(tmp_path / "saved")
    scores = tfos.evaluate(loaded, **arguments, loss=loss, metrics=["accuracy"])
    outputs = model(columns["features"]).numpy()
    accuracy = np.mean(outputs.argmax(1) == columns["label"])
    expected = {"loss": float(loss(columns["label"], outputs)), "accuracy": accuracy}
    assert scores == pytest.approx(expected)


def test_a_saved_model_from_tensorflow_1(tmp_path):
    old = tf.compat.v1
    with tf.Graph().as_default(), old.Session() as session:
        x, factors = old.placeholder(tf.float32, (None, 2)), old.Variable([[1.0], [10.0]])
        session.run(factors.initializer)
        old.saved_model.simple_save(session, str(tmp_path / "old"), {"x": x}, {"y": x @ factors})
    scored = tfos.predict(tmp_path / "old", {"pair": [[1, 2], [3, 4]]}, x="pair")
    assert scored["prediction"].ravel().tolist() == [21, 43]


@pytest.mark.full
def test_a_signature_that_keras_did_not_write(spark, tmp_path):
    module, spec = tf.Module(), tf.TensorSpec((None,))
    module.minus = tf.function(lambda b, a: {"difference": b - a}, input_signature=[spec, spec])
    tf.saved_model.save(module, str(tmp_path), {"one": module.minus, "two": module.minus})
    frame = spark.createDataFrame([(5.0, 2.0), (None, 1.0)], "p double, q double").coalesce(1)
    with pytest.raises(tfos.SpecError, match=r"it has \['one', 'two'\]"):
        tfos.load_model(tmp_path)
    with pytest.raises(tfos.SpecError, match="inputs have no order"):
        tfos.predict(tmp_path, frame, x=["p", "q"], signature="one")
    scored = tfos.predict(tmp_path, frame, x={"b": "p", "a": "q"}, signature="one")
    assert [tuple(row) for row in scored.collect()] == [(5, 2, 3), (None, 1, None)]


@pytest.mark.full
def test_a_custom_model_loads_once_in_each_worker(spark, tmp_path):
    loads = tmp_path / "loads"

    class Doubling(keras.Model):
        def call(self, values):
            return 2 * values

        @classmethod
        def from_config(cls, config):
            with open(loads, "a") as file:
                print(os.getpid(), file=file)
            return cls()

    (model := Doubling())(np.ones(1))
    model.save(tmp_path / "m.keras")
    with pytest.raises(tfos.SpecError, match=r"custom_objects.*Doubling"):
        tfos.load_model(tmp_path / "m.keras")
    rows, objects = spark.range(12, numPartitions=12), {"Doubling": Doubling}
    scored = tfos.predict(tmp_path / "m.keras", rows, x="id", custom_objects=objects)
    assert [row.prediction for row in scored.collect()] == list(range(0, 24, 2))
    pids = loads.read_text().split()
    assert 1 < len(pids) == len(set(pids)) < 12


@pytest.mark.full
def test_a_loaded_model_keeps_its_preprocess_and_other_columns_pass_by(spark, tmp_path):
    def shifted(batch):
        return {"x": batch["id"] + 10}

    scaling(2).save(file := tmp_path / "model.keras")
    rows = spark.range(2, numPartitions=1).selectExpr("id", "now() as at", "nullif(id, 0) as gap")
    given = tfos.predict(file, rows, x="x", preprocess=shifted, output="given")
    attach_as_the_first_release(file, shifted, ["id"])
    both = tfos.predict(tfos.load_model(file, safe_mode=False), given, x="x")
    assert [(row.given, row.prediction) for row in both.collect()] == [([20], [20]), ([22], [22])]


@pytest.mark.full
def test_a_batch_is_scored_by_one_model_while_another_is_published(spark, tmp_path):
    for factor in (2, 5):
        scaling(factor).save(tmp_path / f"{factor}.keras")
    tfos.publish(tmp_path / "2.keras", tmp_path / "current")
    scored = tfos.predict(tmp_path / "current", spark.range(1, 3, numPartitions=2), x="id")
    first = scored.first()
    tfos.publish(tmp_path / "5.keras", tmp_path / "current")
    assert [first.prediction, *(row.prediction for row in scored.collect())] == [[2], [2], [4]]


@pytest.mark.full
def test_a_stream_follows_the_file(spark, tmp_path):
    file, source = tmp_path / "model.keras", tmp_path / "in"
    source.mkdir()
    scaling(2).save(file)
    scored = tfos.predict(file, spark.readStream.schema("n int").csv(str(source)), x="n")
    writer = scored.writeStream.option("checkpointLocation", str(tmp_path / "state"))
    query = writer.format("memory").queryName("scored").start()
    changes = [lambda: None, lambda: file.write_bytes(b"PK"), lambda: scaling(5).save(file)]
    try:
        for n, change in enumerate(changes, 1):
            change()
            (source / "_draft").write_text(f"{n}\n")
            (source / "_draft").rename(source / f"{n}.csv")
            query.processAllAvailable()
    finally:
        query.stop()
    assert sorted(map(tuple, spark.table("scored").collect())) == [(1, [2]), (2, [4]), (3, [15])]
