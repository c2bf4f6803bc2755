import os
import subprocess
import sys
from pathlib import Path

import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from tests.test_formats_files import folder, parquet, rows, tfrecord
from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.tfrecords import read_tfrecords, write_tfrecords

FIXTURE = Path(__file__).parent / "fixtures" / "tfrecords-v1"


def test_importing_loads_nothing_heavy():
    code = "import sys, tfos_app.tfrecords; print({'pyspark', 'pyarrow', 'numpy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_reads_the_files_of_the_first_release(spark):
    df = read_tfrecords(spark, str(FIXTURE))
    assert df.dtypes == [
        ("id", "bigint"),
        ("name", "binary"),
        ("scores", "array<float>"),
        ("tags", "array<binary>"),
    ]
    assert [tuple(row) for row in df.collect()] == [
        (-1, b"a", [0.5, 1.5], [b"x", b"y"]),
        (300, None, [], [b""]),
        (2**40, "é".encode(), [2.0], None),
    ]


def test_types_vectors_and_odd_names_round_trip(spark, tmp_path):
    names = ["", "A", "a", "a.b/`c d`"]
    data = [
        (True, "x", [1, 2], Vectors.dense(0.5, 1)),
        (False, None, [], Vectors.sparse(2, {1: 3})),
        (None, "", None, None),
    ]
    write_tfrecords(spark.createDataFrame(data, names), str(tmp_path))
    df = read_tfrecords(spark, str(tmp_path))
    assert df.columns == names
    assert [tuple(row) for row in df.collect()] == [
        (1, b"x", [1, 2], [0.5, 1.0]),
        (0, None, [], [0.0, 3.0]),
        (None, b"", None, None),
    ]


def test_the_schema_comes_from_all_files(spark, tmp_path):
    uri = folder(tmp_path, {"a": tfrecord(n=[1]), "b": tfrecord(n=[[2, 3]], late=[0.5])})
    assert [tuple(r) for r in read_tfrecords(spark, uri).collect()] == [(None, [1]), (0.5, [2, 3])]


def test_rows_with_no_features_still_count(spark, tmp_path):
    write_tfrecords(spark.range(3).selectExpr("cast(null as int) as n"), str(tmp_path))
    assert [tuple(row) for row in read_tfrecords(spark, str(tmp_path)).collect()] == [()] * 3


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({"a": tfrecord(n=[1]), "b": tfrecord(n=["x"])}, "'n' holds bytes .* int64"),
        ({"a": tfrecord(n=[1, 2])[:-1]}, "a, record at offset 30"),
        ({"a": parquet(n=[1])}, "spark.read.parquet"),
    ],
)
def test_bad_files_fail_the_call(spark, tmp_path, contents, cause):
    with pytest.raises(SpecError, match=cause):
        read_tfrecords(spark, folder(tmp_path, contents))


def test_empty_partitions_then_overwriting_the_source(spark, tmp_path):
    uri = str(tmp_path)
    write_tfrecords(spark.range(2, numPartitions=4), uri)
    doubled = read_tfrecords(spark, uri).select((F.col("id") * 2).alias("id"))
    with pytest.raises(SpecError, match="already exists"):
        write_tfrecords(doubled, uri)
    write_tfrecords(doubled, uri, overwrite=True)
    assert rows(uri) == [{"id": [0]}, {"id": [2]}]
    assert len(os.listdir(uri)) == 3


def test_an_empty_dataframe(spark, tmp_path):
    write_tfrecords(spark.range(0), str(tmp_path))
    assert os.listdir(tmp_path) == ["_SUCCESS"]
    assert read_tfrecords(spark, str(tmp_path)).collect() == []


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (["current_date() as day"], "'day' has type date"),
        (["array(array(id)) as grid"], "'grid' has type array<array<bigint>>"),
        (["id", "id"], "2 columns are named 'id'"),
        (["array(id, null) as pair"], "'pair' has a null inside an array"),
    ],
)
def test_a_bad_column_leaves_nothing(spark, tmp_path, columns, cause):
    with pytest.raises(SpecError, match=cause):
        write_tfrecords(spark.range(1, numPartitions=1).selectExpr(*columns), f"{tmp_path}/out")
    assert os.listdir(tmp_path) == []


def test_a_failed_job_keeps_the_old_output(spark, tmp_path):
    uri = str(tmp_path / "out")
    storage.upload(FIXTURE, uri)
    before = rows(uri)
    failing = spark.range(3, numPartitions=3).selectExpr("if(id = 2, raise_error('boom'), id) id")
    with pytest.raises(Exception, match="boom"):
        write_tfrecords(failing, uri, overwrite=True)
    assert rows(uri) == before
    assert storage.exists(storage.join(uri, "_SUCCESS"))


@pytest.mark.full
def test_a_retried_task_writes_its_rows_once(tmp_path):
    from tests.sessions import session

    failed = tmp_path / "failed"

    def fail_once(batches):
        yield from batches
        if not failed.exists():
            failed.touch()
            raise RuntimeError("lost")

    df = session("local[2,2]").range(30_000, numPartitions=2).mapInArrow(fail_once, "id long")
    write_tfrecords(df, f"{tmp_path}/out")
    assert failed.exists()
    assert rows(f"{tmp_path}/out") == [{"id": [n]} for n in range(30_000)]


@pytest.mark.full
def test_on_hdfs(spark, hdfs):
    write_tfrecords(spark.range(5000, numPartitions=3), hdfs)
    write_tfrecords(read_tfrecords(spark, hdfs).where("id >= 10"), hdfs, overwrite=True)
    assert [row.id for row in read_tfrecords(spark, hdfs).collect()] == list(range(10, 5000))
    assert len(storage.list_dir(hdfs)) == 4
