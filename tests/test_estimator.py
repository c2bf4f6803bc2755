"""`Estimator` and `Model` among Spark ML's own stages."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

import tfos_app as tfos
from tests import models
from tests.drivers import Driver
from tfos_app.integrations.spark_ml.tasks import Meaning

pytestmark = [pytest.mark.usefixtures("forked_nodes"), pytest.mark.no_saved_model]
FIXTURE = Path(__file__).parent / "fixtures" / "pipeline-v1"
NAMES = list("abcdef")


def frame(spark, rows):
    columns = models.table(rows)
    data = [
        (*x.tolist(), float(y)) for x, y in zip(columns["features"], columns["label"], strict=True)
    ]
    return spark.createDataFrame(data, [*NAMES, "label"]), columns["features"]


def dense(units, activation, loss):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(units, activation)])
    model.compile(loss=loss)
    return model


@pytest.mark.parametrize(
    ("units", "loss", "outputs", "expected"),
    [
        (3, "categorical_crossentropy", [0.2, 0.7, 0.1], {"predictionCol": 1}),
        (1, "binary_crossentropy", [0.8], {"probabilityCol": [0.2, 0.8], "predictionCol": 1}),
        (
            1,
            {"out": keras.losses.BinaryCrossentropy(from_logits=True)},
            [-np.log(3)],
            {"probabilityCol": [0.75, 0.25], "predictionCol": 0},
        ),
        (
            2,
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            [900, 900 + np.log(4)],
            {"probabilityCol": [0.2, 0.8], "rawPredictionCol": [900, 900 + np.log(4)]},
        ),
        (1, "mse", [7.5], {"predictionCol": 7.5}),
        (2, "binary_crossentropy", [0.9, 0.8], {"predictionCol": [0.9, 0.8]}),
    ],
)
def test_the_loss_says_what_the_output_means(units, loss, outputs, expected):
    found = Meaning.of(dense(units, None, loss), "auto")(np.array([outputs]))
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], [values])


def test_an_activation_is_not_applied_twice_and_nan_is_no_class():
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    found = Meaning.of(dense(1, "sigmoid", loss), "auto")(np.array([[0.2], [np.nan]]))
    np.testing.assert_allclose(found["probabilityCol"][0], [0.8, 0.2])
    np.testing.assert_array_equal(found["predictionCol"], [0, np.nan])


def test_a_gate_that_is_made_last_does_not_pass_logits_off_as_probabilities():
    class Gated(keras.Model):
        def __init__(self):
            super().__init__()
            self.out, self.gate = keras.layers.Dense(1), keras.layers.Dense(1, "sigmoid")

    model = Gated()
    model.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True))
    with pytest.raises(tfos.SpecError, match="Make the output layer last"):
        Meaning.of(model, "auto")(np.array([[0.2], [-1.5]]))


def test_params_are_sparks_own():
    stage = tfos.Estimator(models.classifier, epochs=3).setBatchSize(8)
    copy = stage.copy({stage.epochs: 5})
    assert (stage.getEpochs(), copy.getEpochs(), copy.getBatchSize()) == (3, 5, 8)
    assert "rows behind one weight update (default: 32, current: 8)" in stage.explainParams()
    for bad in ({"epochs": "many"}, {"task": "ranking"}, {"batch_size": 1}):
        with pytest.raises(TypeError, match=next(iter(bad))):
            tfos.Estimator(**bad)


def test_reads_the_pipeline_of_the_first_release(spark):
    rows = spark.createDataFrame([(1.0, 3.0), (None, 0.0)], "a double, b double").dropna()
    (row,) = PipelineModel.load(str(FIXTURE)).transform(rows).collect()
    assert (row.guess, row.rawPrediction) == (1.0, Vectors.dense(1, 3))
    np.testing.assert_allclose(row.probability, np.exp([1, 3]) / np.exp([1, 3]).sum())


@pytest.mark.full
def test_a_tuned_pipeline_loads_in_a_new_process(spark, tmp_path):
    def build(rate):
        class Halving(keras.layers.Layer):
            def call(self, values):
                return values / 2

        return models.classifier(keras.optimizers.Adam(rate), Halving())

    df, features = frame(spark, 200)
    stage = tfos.Estimator(build, epochs=4, batchSize=10, workers=1, runDir=str(tmp_path / "runs"))
    pipeline = Pipeline(stages=[VectorAssembler(inputCols=NAMES, outputCol="features"), stage])
    pipeline.save(str(tmp_path / "untrained"))
    pipeline = Pipeline.load(str(tmp_path / "untrained"))
    grid = ParamGridBuilder().addGrid(stage.modelArgs, [{"rate": 1e-6}, {"rate": 0.05}]).build()
    evaluator = MulticlassClassificationEvaluator(metricName="accuracy")
    tuned = CrossValidator(
        estimator=pipeline, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2, parallelism=2
    ).fit(df)
    assert tuned.avgMetrics[0] < 0.6 < 0.8 < tuned.avgMetrics[1]
    assert len(list(tmp_path.glob("runs/*/model.keras"))) == 5
    expected = tuned.bestModel.stages[1].load_model()(features)
    saved, rows, names = str(tmp_path / "saved"), list(map(tuple, df.collect())), df.columns
    tuned.bestModel.save(saved)
    (tmp_path / "runs").rename(tmp_path / "gone")

    def score(spark):
        model = PipelineModel.load(saved)
        scored = model.transform(spark.createDataFrame(rows, names)).collect()
        return [row.probability for row in scored], model.stages[1].history

    with Driver(tmp_path / "other", "local[1]") as driver:
        probabilities, history = driver.call(score)
    np.testing.assert_allclose(probabilities, expected, atol=1e-6)
    assert len(history["loss"]) == 4


@pytest.mark.full
def test_a_model_replaces_its_own_folder_and_refuses_a_later_format(spark, tmp_path):
    path, keras_model = str(tmp_path / "stage"), dense(1, None, "mse")
    tfos.Model(keras_model, featuresCol="id").save(path)
    with pytest.raises(Exception, match="already exists"):
        tfos.Model(keras_model).save(path)
    tfos.Model.load(path).write().overwrite().save(path)
    (row,) = tfos.Model.load(path).transform(spark.range(1, 2, numPartitions=1)).collect()
    assert row.asDict() == {"id": 1, "prediction": keras_model.get_weights()[0].item()}
    with pytest.raises(tfos.SpecError, match=r"not a tfos_app\.Estimator"):
        tfos.Estimator.load(path)
    (file,) = tmp_path.glob("stage/metadata/part-*")
    metadata = json.loads(file.read_text())
    metadata["tfos"]["format"] += 1
    file.unlink()
    file.with_name("edited").write_text(json.dumps(metadata))
    with pytest.raises(tfos.SpecError, match="later release"):
        tfos.Model.load(path)


def test_options_that_another_python_saved_are_not_trained_without(spark, tmp_path, monkeypatch):
    options = {"callbacks": [keras.callbacks.EarlyStopping()]}
    tfos.Estimator(models.classifier, fitOptions=options).save(str(tmp_path / "stage"))
    monkeypatch.setattr("tfos_app.integrations.spark_ml.saving.PYTHON_RELEASE", "3.99")
    stage = tfos.Estimator.load(str(tmp_path / "stage")).setBuildModel(models.classifier)
    with pytest.raises(tfos.SpecError, match="so fitOptions could not be loaded"):
        stage.fit(spark.range(1))
