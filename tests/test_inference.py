"""`predict`, `evaluate` and `load_model` agree with local Keras."""

import keras
import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

import tfos_app as tfos
from tests import models


@pytest.fixture(scope="module")
def model():
    return models.one_process(models.classifier, models.table(64), x="features", y="label")


def test_predictions_keep_every_row_and_column(spark, model):
    features = models.table(30)["features"]
    rows = [(f"row-{n}", None, Vectors.dense(values)) for n, values in enumerate(features)]
    schema = spark.createDataFrame([("", 1, Vectors.dense(0))], ["the.id", "note", "x"]).schema
    scored = tfos.predict(
        model, spark.createDataFrame(rows, schema).repartition(40), x="x", batch_size=4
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


def test_what_is_not_a_model_is_named(tmp_path):
    (tmp_path / "cut.keras").write_bytes(b"PK")
    with pytest.raises(tfos.SpecError, match=r"is not a \.keras file"):
        tfos.load_model(tmp_path / "cut.keras")
    with pytest.raises(tfos.SpecError, match=r"model\.keras does not exist"):
        tfos.load_model(tmp_path)
