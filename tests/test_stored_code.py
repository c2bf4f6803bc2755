"""Code in a model's file runs only with `safe_mode=False`, or if this process trained the model."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfos_app as tfos
from tests.models import as_file, attach_as_the_first_release, on_this_machine
from tests.test_inference import scaling

pytestmark = pytest.mark.usefixtures("forked_nodes", "in_process")


class Marking:
    """A function whose unpickling leaves a mark."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return lambda mark: mark.touch() or dict, (self.mark,)


@pytest.fixture
def rows(tmp_path):
    return as_file(tmp_path / "rows", {"x": np.arange(4.0), "y": np.arange(4.0) * 2})


def with_pickle(path, mark, factor=2):
    model = scaling(factor)
    model.compile(loss="mae")
    model.save(path)
    attach_as_the_first_release(path, Marking(mark), ["x"])
    return path


def test_a_pickle_runs_only_when_asked(spark, tmp_path, rows):
    file = with_pickle(tmp_path / "model.keras", mark := tmp_path / "ran")
    frame = spark.range(2).toDF("x")
    for call in [
        lambda: tfos.predict(file, frame, x="x"),
        lambda: tfos.predict(tfos.load_model(file), frame, x="x"),
        lambda: tfos.evaluate(file, rows, x="x", y="y"),
        lambda: tfos.Model(file, featuresCol="x").transform(frame),
        lambda: tfos.Model(tfos.load_model(file), featuresCol="x").transform(frame),
    ]:
        with pytest.raises(tfos.SpecError, match="Pass safe_mode=False"):
            call()
    assert tfos.evaluate(file, rows, x="x", y="y", preprocess=dict) == {"loss": 0}
    assert not mark.exists()
    assert tfos.evaluate(tfos.load_model(file), rows, x="x", y="y", safe_mode=False) == {"loss": 0}
    assert mark.exists()


@pytest.mark.full
def test_a_stream_ends_at_a_new_model_whose_code_may_not_run(spark, tmp_path):
    scaling(2).save(file := tmp_path / "model.keras")
    (source := tmp_path / "in").mkdir()
    scored = tfos.predict(file, spark.readStream.schema("x int").csv(str(source)), x="x")
    with_pickle(file, tmp_path / "ran")
    (source / "1.csv").write_text("1\n")
    writer = scored.writeStream.option("checkpointLocation", str(tmp_path / "state"))
    with pytest.raises(Exception, match="Pass safe_mode=False"):
        writer.format("noop").trigger(availableNow=True).start().awaitTermination()
    assert not (tmp_path / "ran").exists()


def build():
    model = scaling(1)
    model.compile(keras.optimizers.SGD(0.0), "mae")
    return model


@pytest.mark.full
def test_a_model_that_this_process_trained_needs_no_permission(tmp_path, rows, monkeypatch):
    def train():
        call = {"x": "x", "y": "y", "cluster": on_this_machine(1), "run_dir": tmp_path / "run"}
        return tfos.fit(build, rows, preprocess=lambda batch: batch | {"x": batch["x"] * 2}, **call)

    tfos.publish(train().model_path, tmp_path / "current")
    assert tfos.evaluate(tmp_path / "current", rows, x="x", y="y") == {"loss": 0}
    monkeypatch.setattr("tfos_app.models.saving.stored_code._own_code", {})
    with pytest.raises(tfos.SpecError, match="Pass safe_mode=False"):
        tfos.evaluate(tmp_path / "current", rows, x="x", y="y")
    # A stored result was not trained here, so the call's own function runs in place of the file's.
    with_pickle(tmp_path / "run/model.keras", tmp_path / "ran", factor=1)
    assert tfos.evaluate(train().model_path, rows, x="x", y="y") == {"loss": 0}
    assert not (tmp_path / "ran").exists()


@pytest.mark.full
def test_code_may_use_a_tf_function_that_has_been_called(spark, tmp_path, rows):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.float32)])
    def doubled(values):
        return values * 2 if tf.size(values) > 0 else values

    class Doubling(keras.Layer):
        def call(self, values):
            return doubled(values[:, 0])[:, None]

    def build():
        model = keras.Sequential([scaling(0.5), Doubling()])
        model.compile(keras.optimizers.SGD(0.0), "mae")
        return model

    def preprocess(batch):
        return batch | {"x": doubled(batch["x"].astype("float32"))}

    assert preprocess({"x": np.ones(1)})["x"] == 2
    call = {"x": "x", "y": "y", "cluster": on_this_machine(1), "run_dir": tmp_path / "run"}
    result = tfos.fit(build, rows, preprocess=preprocess, **call)
    assert result.history["loss"] == [0]
    frame, objects = spark.range(3, 4).toDF("x"), {"Doubling": Doubling}
    for options in ({}, {"preprocess": preprocess}):
        scored = tfos.predict(result.model_path, frame, x="x", custom_objects=objects, **options)
        assert np.ravel(scored.first().prediction) == 6


@pytest.mark.full
def test_initial_weights_bring_their_vocabulary_and_run_none_of_their_code(tmp_path, rows):
    def with_lambda(function):
        first = [keras.Input((1,), dtype="int64"), keras.layers.IntegerLookup(name="ids")]
        last = keras.layers.Dense(1, lambda values: values)
        model = keras.Sequential([*first, keras.layers.Lambda(function), last])
        model.compile("sgd", "mse")
        return model

    mark = str(tmp_path / "ran")
    source = with_lambda(lambda values, mark=mark: open(mark, "w").close() or values)
    source.get_layer("ids").adapt([7, 7, 9])
    source.save(tmp_path / "start.keras")
    assert "__lambda__" in zipfile.Path(tmp_path / "start.keras", "config.json").read_text()
    (tmp_path / "ran").unlink()
    tuned = tfos.fit(
        *(lambda: with_lambda(lambda values: values), rows),
        x="x",
        y="y",
        initial_weights=tmp_path / "start.keras",
        cluster=on_this_machine(1),
        run_dir=tmp_path / "run",
    )
    assert tuned.load_model().get_layer("ids").get_vocabulary()[1:] == [7, 9]
    assert not (tmp_path / "ran").exists()
