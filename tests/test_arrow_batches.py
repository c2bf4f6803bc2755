"""Large rows cross to Python in batches of a bounded size. `test_older_spark` runs this on 3.5."""

import datetime
import decimal

import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions

from tfos_app.spark.arrow_batches import map_batches, small_arrow_batches
from tfos_app.spark.frames import select_for_python

LARGE = {
    "floats": "array_repeat(float(id), 150000)",
    "in a list": "array(array(repeat(string(id % 10), 600000)))",
    "nested": "map('k', named_struct('a.b', array(repeat(string(id % 10), 600000))))",
}


@pytest.mark.parametrize("kind", LARGE)
def test_large_rows_after_small_ones_come_in_small_batches(spark, kind):
    def measure(batches):
        for batch in batches:
            ids = batch.column(0).to_pylist()
            yield pa.record_batch({"ids": [ids], "size": [batch.nbytes]})

    value = functions.expr(f"if(id < 500, null, {LARGE[kind]})")
    frame = spark.range(600, numPartitions=1).withColumn("value", value)
    with small_arrow_batches(spark):
        sent = select_for_python(frame, frame.columns)
        batches = map_batches(sent, measure, "ids array<long>, size long").collect()
    assert [each for batch in batches for each in batch.ids] == list(range(600))
    sizes = [batch.size for batch in batches]
    assert sum(sizes) > 60e6 and max(sizes) < 40e6


def test_rows_of_every_type_come_back_as_they_were(spark):
    day, price = datetime.date(2020, 2, 29), decimal.Decimal("1.5")
    rows = [
        (1, "x" * 50_000, [[1.0], None], {"k": b"v"}, (day, price), Vectors.dense([1.0] * 2000)),
        (None, None, None, None, None, None),
        (3, "", [], {}, (None, None), Vectors.sparse(9, {4: 2.0})),
    ]
    frame = spark.createDataFrame(rows, ["id", "text", "lists", "map", "pair", "vector"])
    frame = frame.selectExpr("*", "array(named_struct('a`b c', text, 'd', array(text))) AS odd")
    frame = frame.withColumn("vectors", functions.array("vector"))
    assert map_batches(frame, lambda each: each, frame.schema).collect() == frame.collect()


def test_a_table_of_many_strings_comes_back_as_it_was(spark):
    frame = spark.range(3).selectExpr(*(f"string(id + {n}) AS s{n}" for n in range(700)))
    assert map_batches(frame, lambda each: each, frame.schema).collect() == frame.collect()
