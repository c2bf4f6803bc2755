import gzip
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfos_app import storage
from tfos_app.data.folders.splits import first_schema, plan_splits, read_split
from tfos_app.data.formats.tfrecord.example import encode_examples
from tfos_app.data.formats.tfrecord.framing import frame_records
from tfos_app.errors import SpecError


def tfrecord(**columns):
    return frame_records(encode_examples(pa.record_batch(columns)))


def parquet(group_rows=None, **columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=group_rows)
    return sink.getvalue().to_pybytes()


def folder(root, contents):
    for name, data in contents.items():
        storage.write_bytes(storage.join(str(root), name), data)
    return str(root)


def batches(uri, columns=None):
    return [batch for split in plan_splits(uri, 2) for batch in read_split(split, columns)]


def rows(uri, columns=None):
    return [row for batch in batches(uri, columns) for row in batch.to_pylist()]


def test_files_come_in_path_order_without_litter(tmp_path):
    contents = {
        "c": tfrecord(n=[3]),
        "b/x.parquet": gzip.compress(tfrecord(n=[1, 2])),
        "a.gz": gzip.compress(b""),
        "empty": b"",
        "_SUCCESS": b"{}",
        ".c.crc": b"crc",
        "_temporary/d": tfrecord(n=[9]),
    }
    uri = folder(tmp_path / "_hidden root", contents)
    splits = plan_splits(uri, 2)
    assert [split.size for split in splits] == [
        len(contents[name]) for name in ("a.gz", "b/x.parquet", "c")
    ]
    assert all(split.lists_only for split in pickle.loads(pickle.dumps(splits)))
    assert first_schema(splits).names == ["n"]
    assert rows(uri) == [{"n": [1]}, {"n": [2]}, {"n": [3]}]
    assert rows(f"{uri}/c") == [{"n": [3]}]


def test_parquet_is_split_by_row_groups(tmp_path):
    empty = parquet(other=pa.array([], pa.int64()))
    uri = folder(tmp_path, {"a": empty, "b": parquet(2, n=range(200))})
    assert 8 <= len(plan_splits(uri, 1)) < len(plan_splits(uri, 50)) == 101
    assert not plan_splits(uri, 1)[1].lists_only
    assert first_schema(plan_splits(uri, 1)).names == ["n"]
    assert rows(uri) == [{"n": n} for n in range(200)]


@pytest.mark.parametrize(("write", "one"), [(tfrecord, [1]), (parquet, 1)])
def test_only_the_columns_asked_for(tmp_path, write, one):
    uri = folder(tmp_path, {"f": write(**{"a.b": [1], "c": [2]})})
    assert [list(row.items()) for row in rows(uri, ["z", "a.b"])] == [[("z", None), ("a.b", one)]]
    assert rows(uri, ["z"]) == [{"z": None}]
    assert rows(uri, []) == [{}]


@pytest.mark.parametrize("write", [tfrecord, parquet])
def test_batches_are_bounded_in_rows_and_bytes(tmp_path, monkeypatch, write):
    uri = folder(tmp_path, {"small": write(n=range(5000)), "wide": write(b=[bytes(1000)] * 50)})
    assert [len(batch) for batch in batches(f"{uri}/small")] == [2048, 2048, 904]
    monkeypatch.setattr("tfos_app.data.formats.arrow.BATCH_BYTES", 5000)
    sizes = [len(batch) for batch in batches(f"{uri}/wide")]
    assert (sum(sizes), max(sizes) <= 5) == (50, True)


def test_a_feature_keeps_its_type_in_batches_that_lack_it(tmp_path):
    uri = folder(tmp_path, {"f": tfrecord(n=[1] + [None] * 3000)})
    assert [batch.schema.types for batch in batches(uri)] == [[pa.list_(pa.int64())]] * 2


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({}, "does not exist"),
        ({"_SUCCESS": b"", "empty": b""}, "holds no data files"),
        ({"a.csv": b"x,y\n1,2\n"}, "a.csv is neither TFRecord nor Parquet"),
        ({"a.gz": gzip.compress(b"x,y\n")}, "a.gz is neither TFRecord nor Parquet"),
        ({"a": tfrecord(n=[1]), "b": parquet(n=[1])}, "mixes TFRecord"),
        ({"a": parquet(n=[1])[:-9]}, "a cannot be read as Parquet"),
        ({"a": b"PAR1" + bytes(20) + parquet(n=[1])[24:]}, "a cannot be read as Parquet"),
        ({"a": tfrecord(n=[1])[:-1]}, "a, record at offset 0"),
        ({"a": frame_records([b"abcd"])}, "a: A record is not"),
        ({"a": tfrecord(n=[1]), "_COMMITTING": b""}, "interrupted"),
    ],
)
def test_errors_name_the_cause(tmp_path, contents, cause):
    with pytest.raises(SpecError, match=cause):
        rows(folder(tmp_path / "data", contents))


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*/a?", [1, 2, 4]),
        ("x/a[^1]", [2]),
        ("{x/b,y/{a1,none}}", [3, 4]),
        ("{x,x/a*}", [1, 2, 3]),
        ("[y]", [5]),
    ],
)
def test_globs(tmp_path, pattern, found):
    names = ["x/a1", "x/a2", "x/b", "y/a1", "[y]/a-literal", "_x/a1", "x/.a"]
    uri = folder(tmp_path / "r[oo]t", {n: tfrecord(n=[i]) for i, n in enumerate(names, 1)})
    assert [row["n"][0] for row in rows(f"{uri}/{pattern}")] == found


def test_a_glob_that_cannot_be_used(tmp_path):
    with pytest.raises(SpecError, match="Nothing matches"):
        rows(f"{tmp_path}/*.tfrecord")
    with pytest.raises(SpecError, match="limit of 1,000"):
        rows(f"{tmp_path}/" + "{a,b}" * 30)


@pytest.mark.parametrize("write", [tfrecord, parquet])
def test_partition_folders_are_columns(tmp_path, write):
    names = ["k=1/s=a%2Fb/f", "k=2.5/s=7/f", "k=__HIVE_DEFAULT_PARTITION__/f"]
    uri = folder(tmp_path / "outer=1", {name: write(n=[1], k=[9]) for name in names})
    expected = [{"k": 1.0, "s": "a/b"}, {"k": 2.5, "s": "7"}, {"k": None, "s": None}]
    assert rows(uri, ["k", "s"]) == rows(f"{uri}/k=*", ["k", "s"]) == expected
    assert sorted(first_schema(plan_splits(uri, 1)).names) == ["k", "n", "s"]


@pytest.mark.parametrize("texts", [["007", "7"], ["1.1", "1.10"]])
def test_folders_that_would_be_one_number_stay_text(tmp_path, texts):
    uri = folder(tmp_path, {f"k={text}/f": tfrecord(n=[1]) for text in texts})
    assert [row["k"] for row in rows(uri)] == texts


def test_a_double_that_would_become_infinite_is_refused():
    assert tfrecord(x=[float("inf"), 3e38])
    with pytest.raises(SpecError, match=r"'x' has the value -1e\+39"):
        tfrecord(x=[[float("inf"), -1e39]])


@given(st.data())
def test_damaged_parquet_raises_nothing_but_spec_errors(tmp_path_factory, data):
    damaged = bytearray(parquet(2, n=[1, 2, 3], lists=[[0.5], [], None]))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    uri = folder(tmp_path_factory.getbasetemp() / "damaged", {"f": damaged})
    try:
        assert all(batch.schema.names == ["n", "lists"] for batch in batches(uri, ["n", "lists"]))
    except SpecError as error:
        assert f"{uri}/f" in str(error)


def test_reading_train_and_test_together_warns(tmp_path, caplog):
    uri = folder(tmp_path, {"train/a": tfrecord(n=[1]), "test/a": tfrecord(n=[2])})
    assert len(rows(uri)) == 2
    assert "both train and test" in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("write", [tfrecord, parquet])
def test_on_hdfs(hdfs, write):
    uri = folder(hdfs, {f"part-{i}": write(n=range(3000)) for i in range(3)})
    assert len(rows(uri)) == 9000


@pytest.mark.full
def test_files_that_others_wrote(shared_data):
    import tensorflow as tf

    root = shared_data / "tfrecord"
    for name, codec in {
        "hadoop-plain": "",
        "hadoop-gzip.gz": "GZIP",
        "png-digits.tfrecord": "",
    }.items():
        records = tf.data.TFRecordDataset(str(root / name), codec).as_numpy_iterator()
        features = [tf.train.Example.FromString(record).features.feature for record in records]
        assert rows(str(root / name)) == [
            {key: getattr(f, f.WhichOneof("kind")).value[:] for key, f in each.items()}
            for each in features
        ]
    with pytest.raises(SpecError, match=r"not a tf\.train\.Example"):
        rows(str(root / "not-an-example.tfrecord"))


def test_sparks_int96_times_have_a_zone(tmp_path):
    def schema(time):
        trip = pa.struct([("n", pa.int8()), ("stops", pa.list_(pa.field("element", time)))])
        return pa.schema({"trip": trip, "by": pa.map_(pa.string(), time), "at": time})

    moments = pa.Table.from_pylist([{}], schema(pa.timestamp("us")))
    for name, as_spark, zone in [("spark", True, "UTC"), ("clock", False, None)]:
        pq.write_table(moments, tmp_path / name, use_deprecated_int96_timestamps=as_spark)
        assert first_schema(plan_splits(str(tmp_path / name), 1)) == schema(
            pa.timestamp("us", zone)
        )
