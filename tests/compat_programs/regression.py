"""Least squares in TensorFlowOnSpark's four styles. It knows nothing of tfos-app.

Usage: regression.py FOLDER, which gets results.json. Nothing in it depends on which worker gets
a row, since the original leaves that to chance.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from pyspark.sql import SparkSession
from tensorflowonspark import TFCluster, TFNode, dfutil
from tensorflowonspark.pipeline import TFEstimator


def report(folder, ctx, name, **values):
    facts = {key: getattr(ctx, key) for key in ("executor_id", "job_name", "task_index")}
    facts |= {"num_workers": ctx.num_workers, "path": ctx.absolute_path("/data")}
    facts["spec"] = {job: len(nodes) for job, nodes in ctx.cluster_spec.items()}
    facts["task"] = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task")
    draft = Path(folder, f".{name}-{ctx.executor_id}")
    draft.write_text(json.dumps(facts | values))
    draft.rename(Path(folder, f"{name}-{ctx.executor_id}"))


def reports(folder, name, count):
    """The original's shutdown does not wait for the nodes."""
    files, deadline = [Path(folder, f"{name}-{n}") for n in range(count)], time.monotonic() + 120
    while not all(map(Path.exists, files)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return [json.loads(file.read_text()) for file in files]


def fed(args, ctx):
    """Sums over its own rows, and then over all workers by TensorFlow's collectives."""
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    feed = TFNode.DataFeed(ctx.mgr, input_mapping={"x": "features", "y": "target"})
    sums = np.zeros((3, 4))
    while not feed.should_stop():
        batch = feed.next_batch(16)
        x = np.reshape(batch["features"], (-1, 3))
        sums += x.T @ np.column_stack([x, batch["target"]])
    total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(sums)), axis=None).numpy()
    weights = np.linalg.solve(total[:, :3], total[:, 3]).round(4)
    if ctx.job_name == "chief" and getattr(args, "export_dir", None):
        module = tf.Module()
        module.weights = tf.Variable(weights, dtype=tf.float32)
        module.serve = tf.function(
            lambda x: {"guess": tf.linalg.matvec(x, module.weights), "scaled": x * module.weights},
            input_signature=[tf.TensorSpec((None, 3))],
        )
        tf.saved_model.save(module, args.export_dir, module.serve)
    report(args.folder, ctx, args.name, sums=total.tolist(), weights=weights.tolist())


def from_files(argv, ctx):
    """Keeps its sum on the parameter server."""
    import tensorflow as tf

    if ctx.job_name == "ps":
        server = tf.distribute.Server(ctx.cluster_spec, "ps", ctx.task_index)
        report(sys.argv[1], ctx, "files")
        server.join()
    tf.config.experimental_connect_to_cluster(
        tf.train.ClusterSpec(ctx.cluster_spec), ctx.job_name, ctx.task_index
    )
    with tf.device("/job:ps/task:0"):
        total = tf.Variable(0.0)
    files = tf.io.gfile.glob(ctx.absolute_path(f"{argv[1]}/records/part-*"))
    for records in tf.data.TFRecordDataset(files).batch(32):
        parsed = tf.io.parse_example(records, {"y": tf.io.FixedLenFeature((), tf.float32)})
        total.assign_add(tf.reduce_sum(parsed["y"]))
    report(sys.argv[1], ctx, "files", total=float(total), device=total.device)


def scoring(args, ctx):
    feed = ctx.get_data_feed(train_mode=False)
    while not feed.should_stop():
        if batch := feed.next_batch(7):
            feed.batch_results([(sum(row.x), len(batch)) for row in batch])


def main(folder):
    spark = SparkSession.builder.getOrCreate()
    sc, results, modes = spark.sparkContext, {}, TFCluster.InputMode
    x = np.random.default_rng(0).integers(-9, 9, (90, 3)).astype(float)
    rows = [(n, f"row {n}", row.tolist(), float(row @ [2, -3, 0.5])) for n, row in enumerate(x)]
    df = spark.createDataFrame(
        sc.parallelize(rows, 4), "id int, name string, x array<double>, y double"
    )

    args = argparse.Namespace(folder=folder, name="fed")
    cluster = TFCluster.run(sc, fed, args, 2, 0, input_mode=modes.SPARK, master_node="chief")
    cluster.train(df.select("x", "y").rdd, 2)
    cluster.shutdown()
    results["fed"] = reports(folder, "fed", 2)

    cluster = TFCluster.run(sc, scoring, [], 2, 0, input_mode=modes.SPARK)
    results["inference"] = cluster.inference(df.rdd).collect()
    results["roles"] = cluster.cluster_meta["cluster_template"]
    cluster.shutdown()

    estimator = TFEstimator(fed, {"folder": folder, "name": "pipeline"}).setClusterSize(2)
    estimator.setInputMapping({"x": "features", "y": "target"}).setGraceSecs(0)
    model = estimator.setExportDir(f"{folder}/export").fit(df)
    results["pipeline"] = reports(folder, "pipeline", 2)
    model.setInputMapping({"x": "x"}).setSignatureDefKey("serving_default").setTagSet("serve")
    # One at a time, since the original may swap the columns of several outputs.
    for output in ("guess", "scaled"):
        scored = model.setOutputMapping({output: "column"}).transform(df)
        results[output] = [scored.dtypes, scored.collect()]

    dfutil.saveAsTFRecords(df, f"{folder}/records")
    loaded = dfutil.loadTFRecords(sc, f"{folder}/records")
    results["loaded"] = [loaded.dtypes, sorted(loaded.collect()), dfutil.isLoadedDF(loaded)]

    TFCluster.run(sc, from_files, ["program", folder], 2, 1, master_node="chief").shutdown()
    results["files"] = reports(folder, "files", 2)
    results["engine"] = Path(TFCluster.__file__).parent.name
    Path(folder, "results.json").write_text(json.dumps(results))
    spark.stop()


if __name__ == "__main__":
    main(sys.argv[1])
