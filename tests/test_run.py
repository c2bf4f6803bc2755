"""`run`: roles, TF_CONFIG, output, return values and the feed, on a local master."""

import atexit
import json
import logging
import os
import signal
import sys
import threading
import time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from pyspark import Row, TaskContext
from pyspark.ml.linalg import Vectors

import tfos_app as tfos
from tests import processes
from tfos_app.spark import internals

TWO = tfos.Cluster(2)
ALONE = tfos.Cluster(1, launcher=tfos.Local())


def describe(ctx):
    print(f"hello from {ctx.role}")
    print("and on stderr", file=sys.stderr)
    facts = {"config": json.loads(os.environ["TF_CONFIG"]), "pid": os.getpid()}
    return vars(ctx) | facts | {"_runtime": None, "fresh": TaskContext.get() is None}


def test_roles_on_two_cores(spark, tmp_path, capsys):
    handlers, SignalHandler = list(logging.root.handlers), signal.getsignal(signal.SIGTERM)
    cluster = tfos.Cluster(2, ps=1, evaluator=True, chief=True)
    values = tfos.run(describe, cluster=cluster, run_dir=tmp_path).values
    assert list(values) == ["chief:0", "worker:0", "ps:0", "evaluator:0"]
    assert [node["is_chief"] for node in values.values()] == [True, False, False, False]
    assert [node["rank"] for node in values.values()] == [0, 1, None, None]
    assert len({node["pid"] for node in values.values()}) == 4
    spec = values["ps:0"]["cluster_spec"]
    assert {role: len(endpoints) for role, endpoints in spec.items()} == {
        "chief": 1,
        "worker": 1,
        "ps": 1,
    }
    printed, logged = capsys.readouterr().out, next((tmp_path / "logs").iterdir()).read_text()
    for name, node in values.items():
        assert node["config"] == {"cluster": spec, "task": {"type": node["role"], "index": 0}}
        assert (node["attempt"], node["num_workers"], node["run_dir"]) == (1, 2, str(tmp_path))
        assert node["fresh"]
        for line in (f"[{name}] hello from {node['role']}", f"[{name}] and on stderr"):
            assert line in printed and line in logged
    assert not processes.nodes()
    assert logging.root.handlers == handlers and signal.getsignal(signal.SIGTERM) is SignalHandler


@pytest.mark.full
def test_the_driver_waits_for_a_slow_chief_and_not_for_a_blocked_ps(tmp_path, caplog):
    def export_late(ctx):
        if ctx.role == "ps":
            threading.Event().wait()
        while ctx.role == "evaluator" and not ctx.workers_done:
            time.sleep(0.05)
        if ctx.is_chief:
            atexit.register((tmp_path / "at-exit").touch)
            processes.wait_until((tmp_path / "worker:1").exists, "the other worker")
            time.sleep(0.5)
            (tmp_path / "export").write_text("whole")
        is_exported = (tmp_path / "export").exists()
        (tmp_path / f"{ctx.role}:{ctx.index}").touch()
        return is_exported

    result = tfos.run(
        export_late, cluster=tfos.Cluster(2, 1, True, launcher=tfos.Local()), run_dir=tmp_path
    )
    assert result.values == {"worker:0": True, "worker:1": False, "evaluator:0": True}
    assert (tmp_path / "at-exit").exists()
    assert "ps:0 had not returned" in caplog.text


def test_no_run_dir_makes_a_fresh_folder(in_process, tmp_path, monkeypatch):
    monkeypatch.setattr("tfos_app.api.arguments.DEFAULT_RUNS", str(tmp_path))
    folders = {tfos.run(lambda _: None, cluster=ALONE).run_dir for _ in range(2)}
    assert folders == set(map(str, tmp_path.iterdir())) and len(folders) == 2


def epochs_of_ids(ctx):
    ids = [n for batch in ctx.batches(64, epochs=2) for n in batch["id"].tolist()]
    return ids[: len(ids) // 2], ids[len(ids) // 2 :]


@pytest.mark.full
def test_each_row_once_in_a_new_order_whatever_the_source(spark, tmp_path):
    parts = [range(1000), range(1000, 1010), range(0)]
    rdd = spark.sparkContext.parallelize(parts, 3).flatMap(lambda part: [Row(id=n) for n in part])
    frame = spark.range(1010, numPartitions=1)
    frame.write.option("parquet.block.size", 1024).parquet(str(tmp_path / "parquet"))
    tfos.write_tfrecords(frame.repartition(3), tmp_path / "records")
    first, *others = (
        tfos.run(epochs_of_ids, data, cluster=TWO, run_dir=tmp_path / "run").values
        for data in (rdd, frame, tmp_path / "parquet", str(tmp_path / "records"))
    )
    assert all(other == first for other in others)
    for epoch in (0, 1):
        assert sorted(n for worker in first.values() for n in worker[epoch]) == list(range(1010))
    for one, two in first.values():
        assert one != two
        assert 400 < len(one) < 610
        # The first batch already spans the whole of the sorted data.
        assert min(one[:64]) < 150 and max(one[:64]) > 860


SCHEMA = (
    "`a.b` int, big long, real double, exact decimal(5,2), flag boolean, text string, blob binary,"
    "grid array<array<short>>, words array<string>"
)
ROWS = [
    (1, 2**40, 0.5, Decimal("1.25"), True, "数据", b"\x00\xff", [[1, 2], [3, 4]], ["a", ""]),
    (-7, 3, -1e300, Decimal("2.50"), False, "", b"", [[5, 6], [7, 300]], ["b", "c"]),
]
VECTORS = [Vectors.dense(1, 0, 2), Vectors.sparse(3, {1: 9})]


@pytest.fixture
def every_type(spark):
    vectors = spark.createDataFrame(zip([2**40, 3], VECTORS, strict=True), ["big", "vector"])
    joined = spark.createDataFrame(ROWS, SCHEMA).join(vectors, "big")
    return joined.orderBy("real", ascending=False)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["frame", "rdd", "parquet"])
def test_every_type_arrives_whole(every_type, in_process, tmp_path, kind):
    data, cluster = every_type.rdd if kind == "rdd" else every_type, tfos.Cluster(1)
    if kind == "parquet":
        data, cluster = str(tmp_path / "parquet"), ALONE
        every_type.write.parquet(data)
    result = tfos.run(
        lambda ctx: next(ctx.batches(2, shuffle=False)),
        data,
        cluster=cluster,
        run_dir=tmp_path / "run",
    )
    batch = result.values["worker:0"]
    names = ["a.b", "big", "real", "exact", "flag", "text", "blob", "grid", "words"]
    assert [batch[name].tolist() for name in names] == [
        list(column) for column in zip(*ROWS, strict=True)
    ]
    assert batch["vector"].tolist() == [[1, 0, 2], [0, 9, 0]]
    assert batch["big"].dtype == np.int64
    assert batch["grid"].dtype == (np.int64 if kind == "rdd" else np.int16)


@pytest.mark.full
@pytest.mark.parametrize("shuffles", [False, True])
def test_the_sessions_settings_reach_every_stage_of_the_query(spark, tmp_path, shuffles):
    own = spark.newSession()
    own.conf.set("spark.sql.adaptive.enabled", False)
    own.conf.set("spark.sql.legacy.timeParserPolicy", "LEGACY")
    parsed = "unix_timestamp(concat('2020-01-0', id + 1, ' or so'), 'yyyy-MM-dd')"
    frame = own.range(1).selectExpr(f"coalesce({parsed}, -1) AS time")
    frame = frame.repartition(2) if shuffles else frame
    result = tfos.run(
        lambda ctx: next(ctx.batches(1)), frame, cluster=tfos.Cluster(1), run_dir=tmp_path
    )
    assert result.values["worker:0"]["time"][0] == frame.first().time > 0
    with internals.under_settings(own):
        assert frame.select("*").rdd.first() == frame.first()
    assert own.sparkContext.getLocalProperty("spark.sql.legacy.timeParserPolicy") is None
    assert spark.getActiveSession().conf.get("spark.sql.adaptive.enabled") == "true"


@pytest.mark.parametrize(
    ("rows", "kind", "message"),
    [
        ([([1],), (None,)], "frame", "column 'bad' has a null"),
        pytest.param([([1, None],)], "rdd", "column 'bad' has a null", marks=pytest.mark.full),
        ([([1],), (None,)], "files", "column 'bad' has a null"),
    ],
)
def test_bad_rows_name_their_column(spark, in_process, tmp_path, rows, kind, message):
    if kind == "files":
        data, cluster = tmp_path / "rows.parquet", ALONE
        parquet.write_table(pa.table({"bad": [row[0] for row in rows]}), data)
    else:
        frame, cluster = spark.createDataFrame(rows, "bad array<int>"), TWO
        data = frame.rdd if kind == "rdd" else frame
    with pytest.raises(tfos.SpecError, match=message):
        tfos.run(print, data, cluster=cluster, run_dir=tmp_path / "run")
    processes.await_gone(processes.nodes())


# Last, as every later node of this module would be a fork.
@pytest.mark.full
def test_tensorflow_servers_and_equal_steps(spark, forked_nodes, tmp_path):
    def count_on_the_ps(ctx):
        import tensorflow as tf

        if ctx.role == "ps":
            ctx.serve()
        sizes = [len(batch["_1"]) for batch in ctx.dataset(4, epochs=2)]
        with tf.Graph().as_default(), tf.device("/job:ps/task:0"):
            total = tf.reduce_sum(tf.constant(sizes))
            target = f"grpc://{ctx.cluster_spec['ps'][0]}"
            _server = tf.distribute.Server(ctx.cluster_spec, ctx.role, ctx.index)
            only_ps = tf.compat.v1.ConfigProto(device_filters=["/job:ps"])
            with tf.compat.v1.Session(target, config=only_ps) as session:
                return len(sizes), int(session.run(total))

    # One worker has a row more, which alone would need another step.
    rows = spark.sparkContext.parallelize([(1, "a")] * 22 + [(n, "b") for n in range(3)], 3)
    values = tfos.run(count_on_the_ps, rows, cluster=tfos.Cluster(2, ps=1), run_dir=tmp_path).values
    (steps, rows), (other_steps, other_rows) = values.values()
    assert steps == other_steps == 8
    assert rows + other_rows == 50
