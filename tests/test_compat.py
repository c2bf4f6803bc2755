"""`tfos_app.compat` where the original hangs, exits or cannot run."""

import json
import os
import stat
import sys
import time
import urllib.request
from itertools import chain
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from pyspark import SparkFiles
from pyspark.sql import Row
from pyspark.streaming import StreamingContext

import tfos_app as tfos
from tests import models, processes
from tests.commands import tfos_command
from tests.drivers import Driver
from tfos_app.compat import (
    TFCluster,
    TFNode,
    TFParallel,
    TFSparkNode,
    compat,
    dfutil,
    gpu_info,
    pipeline,
    reservation,
    util,
)

SPARK = TFCluster.InputMode.SPARK
LEGACY = "TF_USE_LEGACY_KERAS"


@pytest.fixture
def sc(spark, tmp_path):
    conf = spark.sparkContext._conf
    conf.set("spark.tfos.runDir", str(tmp_path / "runs"))
    yield spark.sparkContext
    conf._jconf.remove("spark.tfos.runDir")


def recording(folder, ctx):
    """Writes down its training rows, and answers each row with their number."""
    feed, rows = ctx.get_data_feed(), []
    while not feed.should_stop():
        batch = feed.next_batch(10)
        rows += [row for row in batch if isinstance(row, int)]
        feed.batch_results([(row, len(batch)) for row in batch])
    time.sleep(0.3)
    (folder / f"rows-{ctx.task_index}").write_text(json.dumps(rows))


def recorded(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("rows-*"))]


@pytest.mark.full
def test_more_nodes_than_slots_share_uneven_partitions_evenly(sc, tmp_path):
    parts = [list(range(1000)), list(range(1000, 1010)), [], [1010]]
    rows = sc.parallelize(parts, 4).flatMap(lambda part: part)
    cluster = TFCluster.run(sc, recording, tmp_path, 3, 0, input_mode=SPARK)
    cluster.train(rows, 2)
    words = cluster.inference(sc.parallelize([["a"] * 12, [], ["b"]], 3).flatMap(lambda part: part))
    assert words.collect() == [("a", 10)] * 10 + [("a", 2)] * 2 + [("b", 1)]
    cluster.shutdown()
    assert list(map(len, recorded(tmp_path))) == [674] * 3
    assert sorted(chain(*recorded(tmp_path))) == sorted([*range(1011)] * 2)
    with pytest.raises(Exception, match="before shutdown"):
        words.collect()


@pytest.mark.full
def test_a_worker_that_has_returned_gets_no_share_of_later_epochs(sc, tmp_path, caplog):
    def program(folder, ctx):
        if ctx.job_name == "worker":
            return recording(folder, ctx)
        return ctx.get_data_feed().next_batch(1)

    cluster = TFCluster.run(sc, program, tmp_path, 2, 0, input_mode=SPARK, master_node="chief")
    cluster.train(sc.range(10), 3)
    cluster.shutdown()
    (rows,) = recorded(tmp_path)
    assert sorted(rows[5:]) == sorted([*range(10)] * 2)
    assert caplog.text.count("chief:0 stopped taking rows") == 1


@pytest.mark.full
def test_too_few_results_are_an_error(sc):
    def forgetful(args, ctx):
        feed = ctx.get_data_feed(False)
        while not feed.should_stop():
            feed.batch_results(feed.next_batch(5)[1:])

    cluster = TFCluster.run(sc, forgetful, None, 1, 0, input_mode=SPARK)
    with pytest.raises(Exception, match="gave 4 results for 5 rows"):
        cluster.inference(sc.range(5, numSlices=1)).collect()
    with pytest.raises(tfos.JobFailed, match="gave 4 results for 5 rows"):
        cluster.shutdown()


@pytest.mark.full
def test_a_failure_during_the_feed_is_raised_and_spark_lives_on(sc):
    def failing(args, ctx):
        ctx.get_data_feed().next_batch(1)
        raise ValueError("bad row")

    cluster = TFCluster.run(sc, failing, None, 1, 0, input_mode=SPARK)
    with pytest.raises(tfos.JobFailed, match=r"Root cause: worker:0(?s:.*)bad row"):
        cluster.train(sc.range(100, numSlices=2))
    assert sc.range(3).count() == 3


@pytest.mark.full
def test_the_feed_timeout_counts_only_time_without_progress(sc, tmp_path):
    def slow_then_stuck(args, ctx):
        feed = ctx.get_data_feed()
        for _ in range(12):
            feed.next_batch(1)
            time.sleep(0.25)
        (tmp_path / "pid").write_text(str(os.getpid()))
        time.sleep(600)

    cluster = TFCluster.run(sc, slow_then_stuck, None, 1, 0, input_mode=SPARK)
    with pytest.raises(tfos.JobFailed, match=r"2 s \(feed_timeout\), and 8 wait"):
        cluster.train(sc.range(20, numSlices=1), 1, feed_timeout=2)
    pid = (tmp_path / "pid").read_text()
    processes.wait_until(lambda: not os.path.exists(f"/proc/{pid}"), "the node's end", 20)


@pytest.mark.full
def test_terminate_ends_a_stream_and_any_number_of_epochs(sc, tmp_path):
    def brief(args, ctx):
        feed = TFNode.DataFeed(ctx.mgr, input_mapping={"b": "second", "a": "first"})
        (tmp_path / "batch").write_text(json.dumps(feed.next_batch(2)))
        feed.terminate()
        sys.exit(0)

    rows = sc.parallelize([(1, 2), (3, 4), (5, 6)], 1)
    cluster = TFCluster.run(sc, brief, None, 1, 0, input_mode=SPARK)
    cluster.train(rows, 10**9)
    cluster.shutdown()
    assert json.loads((tmp_path / "batch").read_text()) == {"first": [1, 3], "second": [2, 4]}

    def stream(spark):
        ssc = StreamingContext(spark.sparkContext, 1)
        cluster = TFCluster.run(spark.sparkContext, brief, None, 1, 0, input_mode=SPARK)
        cluster.train(ssc.queueStream([[(7, 8)], [(9, 10)]]))
        ssc.start()
        cluster.shutdown(ssc)

    def failing(spark):
        ssc = StreamingContext(spark.sparkContext, 1)
        cluster = TFCluster.run(spark.sparkContext, brief, None, 1, 0, input_mode=SPARK)
        cluster.train(ssc.queueStream([[7, 8]]))
        ssc.start()
        with pytest.raises(Exception, match="'int' object"):
            cluster.shutdown(ssc)

    with Driver(tmp_path / "driver", "local[1]") as driver:
        driver.call(failing)
        driver.call(stream)  # which Spark refuses while another is running
    assert json.loads((tmp_path / "batch").read_text()) == {"first": [7, 9], "second": [8, 10]}


@pytest.mark.full
def test_another_process_of_the_same_user_stops_a_stream(tmp_path, monkeypatch):
    def start(spark):
        ssc = StreamingContext(spark.sparkContext, 1)
        cluster = TFCluster.run(spark.sparkContext, recording, tmp_path, 1, 0, input_mode=SPARK)
        cluster.train(ssc.queueStream([[7, 8]]))
        ssc.start()
        vars(spark)["running"] = cluster, ssc
        return cluster.cluster_meta["server_addr"]

    def shut_down(spark):
        cluster, ssc = vars(spark)["running"]
        cluster.shutdown(ssc)

    secret = {"TFOS_JOIN_SECRET": "the user's own secret"}
    with Driver(tmp_path / "driver", "local[1]", env=secret) as driver:
        address = driver.call(start)
        monkeypatch.setenv("TFOS_JOIN_SECRET", "the guess of a stranger")
        with pytest.raises(tfos.LaunchError, match="does not share this process's secret"):
            reservation.Client(address)
        monkeypatch.setenv(*secret, *secret.values())
        client = reservation.Client(list(map(str, address)))
        assert [node["job_name"] for node in client.get_reservations()] == ["worker"]
        client.request_stop()
        driver.call(shut_down)
    assert recorded(tmp_path) == [[7, 8]]


@pytest.mark.full
def test_a_program_for_keras_2_is_told_what_it_needs(sc, forked_nodes):
    def program(args, ctx):
        assert isinstance(ctx, TFSparkNode.TFNodeContext) and ctx.tmp_socket is None
        tf.keras.optimizers.Adam(lr=0.1)

    with pytest.raises(tfos.JobFailed, match=r"written for Keras 2.*TF_USE_LEGACY_KERAS=1"):
        TFCluster.run(sc, program, None, 1, 0).shutdown()


def test_a_programs_own_stage_inherits_params():
    class Stage(pipeline.TFParams, pipeline.HasBatchSize, pipeline.HasNumPS):
        args = pipeline.Namespace({"rate": 0.1})

    merged = Stage().setBatchSize(5).setNumPS(1).setDriverPSNodes(False).merge_args_params()
    assert vars(merged) == {"rate": 0.1, "batch_size": 5, "num_ps": 1, "driver_ps_nodes": False}


@pytest.mark.parametrize(
    ("variable", "options", "chosen"),
    [(None, [], "1"), ("0", [], "0"), (None, ["--conf", f"spark.executorEnv.{LEGACY}=0"], "0")],
)
def test_submit_selects_keras_2_unless_the_user_chose(variable, options, chosen, tmp_path):
    (job := tmp_path / "job.py").touch()
    env = os.environ | ({LEGACY: variable} if variable else {})
    local = ("--conf", "spark.master=local", "--dry-run")
    printed = tfos_command("submit", "--compat", *local, *options, job, env=env)
    assert printed.count(f"{LEGACY}={chosen}") == 2


@pytest.mark.full
def test_roles_tensorboard_and_nodes_that_never_return(sc, tmp_path):
    def node(args, ctx):
        task = json.loads(os.environ["TF_CONFIG"])["task"]
        (tmp_path / f"node-{ctx.executor_id}").write_text(f"{task['type']}:{task['index']}")
        if ctx.job_name == "ps":
            time.sleep(600)

    options = {"master_node": "master", "eval_node": True, "log_dir": str(tmp_path)}
    cluster = TFCluster.run(sc, node, {}, 4, 1, tensorboard=True, **options)
    assert urllib.request.urlopen(cluster.tensorboard_url(), timeout=120).status == 200
    with pytest.raises(tfos.SpecError, match=r"InputMode\.SPARK"):
        cluster.train(sc.range(1))
    cluster.shutdown()
    names = [file.read_text() for file in sorted(tmp_path.glob("node-*"))]
    assert names == ["ps:0", "master:0", "evaluator:0", "worker:0"]
    assert [f"{n['job_name']}:{n['task_index']}" for n in cluster.cluster_info] == names


@pytest.mark.full
def test_parallel_instances_in_waves_have_sparks_shared_variables_and_files(sc, tmp_path):
    def instance(args, ctx):
        assert ctx.absolute_path("out") == f"file://{here}/out"
        count.add(1 + ctx.worker_num)
        (tmp_path / f"rows-{ctx.worker_num}").write_text(
            json.dumps([ctx.num_workers, "TF_CONFIG" in os.environ, shared.value, added()])
        )

    def added():
        return Path(SparkFiles.get("added.txt")).read_text()

    shared, count, here = sc.broadcast("broadcast"), sc.accumulator(10), os.getcwd()
    (tmp_path / "added.txt").write_text("file")
    sc.addFile(str(tmp_path / "added.txt"))
    assert TFParallel.run(sc, instance, None, 3, use_barrier=False) is None
    assert recorded(tmp_path) == [[3, False, "broadcast", "file"]] * 3
    assert count.value == 16


@pytest.mark.full
@pytest.mark.extra
def test_a_retried_task_feeds_its_rows_once_and_a_killed_driver_leaves_nothing(tmp_path):
    def fail_once(rows):
        yield from rows
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise RuntimeError("lost")

    def retried(spark):
        sc = spark.sparkContext
        cluster = TFCluster.run(sc, recording, tmp_path, 2, 0, input_mode=SPARK)
        cluster.train(sc.range(999, numSlices=1).mapPartitions(fail_once), 1)
        cluster.shutdown()
        TFCluster.run(sc, recording, tmp_path, 1, 0, input_mode=SPARK)

    with Driver(tmp_path / "driver", "local[1,2]") as driver:
        driver.call(retried)
        assert list(driver.scratch.iterdir())
        driver.process.kill()
        processes.wait_until(lambda: not list(driver.scratch.iterdir()), "the clean-up", 30)
    assert (tmp_path / "failed").exists()
    assert sorted(chain(*recorded(tmp_path))) == list(range(999))


@pytest.mark.full
def test_several_outputs_go_to_their_own_columns(spark, tmp_path):
    module, spec = tf.Module(), tf.TensorSpec((None,))
    module.both = tf.function(lambda x: {"twice": 2 * x, "half": x / 2}, input_signature=[spec])
    tf.saved_model.save(module, str(tmp_path), module.both)
    model = pipeline.TFModel({}).setExportDir(str(tmp_path)).setInputMapping({"id": "x"})
    scored = model.setOutputMapping({"twice": "a", "half": "b"}).transform(spark.range(3, 4, 1, 1))
    assert scored.collect()[0].asDict() == {"a": 6, "b": 1.5}


def test_rows_to_examples_and_back():
    row = Row(data=bytearray(b"\xff"), flag=True, name="é", values=[0.5, 1.5])
    dtypes = [
        ("data", "binary"),
        ("flag", "boolean"),
        ("name", "string"),
        ("values", "array<double>"),
    ]
    pairs = dfutil.toTFExample(dtypes)([row])
    assert dfutil.fromTFExample(pairs, ["data"]) == [row]
    schema = dfutil.infer_schema(tf.train.Example.FromString(bytes(pairs[0][0])), ["data"])
    assert (
        schema.simpleString() == "struct<data:binary,flag:bigint,name:string,values:array<double>>"
    )


def test_only_the_chief_exports_a_keras_3_model(tmp_path):
    model = models.classifier()
    compat.export_saved_model(model, str(tmp_path / "other"))
    compat.export_saved_model(model, f"file://{tmp_path}/chief", is_chief=True)
    assert os.listdir(tmp_path) == ["chief"]
    rows = keras.ops.ones((2, 6))
    exported = tf.saved_model.load(tmp_path / "chief")
    np.testing.assert_allclose(exported.serve(rows), model(rows), atol=1e-6)


@pytest.mark.parametrize(
    ("default_fs", "path", "full"),
    [
        ("hdfs://nn:1", "a", "hdfs://nn:1/user/ann/a"),
        ("hdfs://nn:1", "/a", "hdfs://nn:1/a"),
        ("file://", "a", "file:///work/a"),
        ("file://", "s3://b/a", "s3://b/a"),
    ],
)
def test_paths(monkeypatch, default_fs, path, full):
    monkeypatch.setenv("LOGNAME", "ann")
    assert (
        TFNode.TFNodeContext(defaultFS=default_fs, working_dir="/work").absolute_path(path) == full
    )


def test_workers_take_free_gpus_in_turn(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "unset")
    assert not gpu_info.is_gpu_available()
    (fake := tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\ncase $1 in *apps*) echo B ;; *) printf "0, A\\n1, B\\n2, C\\n" ;; esac\n'
    )
    fake.chmod(stat.S_IRWXU)
    assert [gpu_info.get_gpus(1, worker) for worker in (0, 1)] == ["0", "2"]
    util.single_node_env(1, 2, ["a:1", "b:1", "b:2"])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2"
    with pytest.raises(tfos.LaunchError, match="3 free GPUs are needed"):
        gpu_info.get_gpus(3)
