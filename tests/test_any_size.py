"""Training on data of any size and shape, in the same batches at any number of workers."""

import contextlib
import os
import resource
import signal
import uuid

import keras
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from keras import layers
from pyspark.sql import functions

import tfos_app as tfos
from tests import models
from tests.drivers import Driver
from tests.faults.job import outcome_of
from tests.models import as_file, on_this_machine, table
from tfos_app import storage
from tfos_app.data import sources
from tfos_app.spark.internals import is_repeatable

pytestmark = [pytest.mark.usefixtures("forked_nodes", "in_process"), pytest.mark.no_saved_model]
full = pytest.mark.full
CLASSIFY = {"x": "features", "y": "label", "verbose": False}


def as_files(folder, columns, count):
    folder.mkdir()
    for n, rows in enumerate(np.array_split(np.arange(len(columns["label"])), count)):
        as_file(folder / f"part-{n:03}", {name: values[rows] for name, values in columns.items()})
    return folder


@pytest.fixture
def small_waves(monkeypatch):
    monkeypatch.setattr(sources, "FIRST_WAVE_BYTES", 1)
    monkeypatch.setattr(sources, "FIRST_WAVE_SPLITS", 4)


@full
def test_any_number_of_workers_trains_one_model_even_if_it_changes(tmp_path, small_waves, caplog):
    columns = table(4003)
    # Only the last wave shows that this column needs more than a byte.
    columns["weight"] = np.where(np.arange(4003) == 4002, 300, 1)
    data = as_files(tmp_path / "rows", columns, 24)
    held_out = as_file(tmp_path / "held-out", table(50, seed=1))

    def train(name, cluster, **options):
        return tfos.fit(
            *(lambda: models.classifier(keras.optimizers.SGD(0.02)), data),
            **CLASSIFY,
            sample_weight="weight",
            validation=held_out,
            epochs=2,
            batch_size=50,
            sync=True,
            cluster=cluster,
            run_dir=tmp_path / name,
            **options,
        )

    alone = train("1", on_this_machine(1))
    train("changing", on_this_machine(3), max_steps=100)
    for result in (
        train("2", on_this_machine(2, shared_memory=False)),
        train("3", on_this_machine(3, ps=1, cache_gb=0)),
        train("changing", on_this_machine(2)),
    ):
        models.assert_same_weights(result.load_model(), alone.load_model(), 1e-5)
        for name, values in alone.history.items():
            np.testing.assert_allclose(result.history[name], values, 1e-5, err_msg=name)
    assert "starts again" not in caplog.text


@full
@pytest.mark.parametrize("ps", [0, pytest.param(1, marks=pytest.mark.extra)])
def test_a_few_rows_repeated_reach_the_accuracy_of_keras(tmp_path, ps):
    def build():
        hidden = [layers.Dense(16), layers.BatchNormalization(momentum=0.9), layers.ReLU()]
        model = keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(1, "sigmoid")])
        model.compile(keras.optimizers.Adam(0.003), "binary_crossentropy", metrics=["accuracy"])
        return model

    random = np.random.default_rng(0)
    bits = random.integers(2, size=(40_000, 3))
    columns = {"features": bits, "label": bits.sum(1) % 2 ^ (random.random(40_000) < 0.3)}
    call = {"x": "features", "y": "label", "epochs": 2, "batch_size": 100}
    data = as_file(tmp_path / "rows", columns)
    result = tfos.fit(build, data, **call, cluster=on_this_machine(ps=ps), run_dir=tmp_path / "run")
    ours, theirs = (
        model.evaluate(*columns.values(), batch_size=4000, verbose=0)
        for model in (result.load_model(), models.one_process(build, columns, **call))
    )
    assert theirs[1] > 0.69
    np.testing.assert_allclose(ours, theirs, atol=0.01)
    assert abs(result.history["loss"][-1] - ours[0]) < 0.02


@full
def test_ten_times_the_cache_on_hdfs_resumes_bit_identically(hdfs, tmp_path, monkeypatch):
    cache_bytes, random = 4_000_000, np.random.default_rng(0)
    for n in range(40):
        values = random.normal(size=(520, 1000)).astype("float32")
        features = pa.FixedSizeListArray.from_arrays(values.ravel(), 1000)
        with storage.open_write(f"{hdfs}/rows/part-{n:02}") as stream:
            rows = pa.table({"features": features, "label": values[:, :3].argmax(1)})
            pq.write_table(rows, stream, use_dictionary=False)

    def build():
        model = keras.Sequential(
            [keras.Input((1000,)), layers.Dropout(0.1), layers.Dense(3, "softmax")]
        )
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            for cache in tmp_path.glob("tfos-node-*/rows"):
                with contextlib.suppress(FileNotFoundError):
                    (tmp_path / f"disk-{sum(p.stat().st_size for p in cache.iterdir())}").touch()
            is_due = (
                int(self.model.optimizer.iterations) == 40
                and '"index": 1' in os.environ["TF_CONFIG"]
            )
            if is_due and (tmp_path / "armed").exists():
                (tmp_path / "armed").rename(tmp_path / "fired")
                (tmp_path / "staged").write_text(
                    str(len([*storage.list_files(f"{hdfs}/run/staged-rows")]))
                )
                os.kill(os.getpid(), signal.SIGKILL)

    def train(run_dir, **options):
        cluster = on_this_machine(cache_gb=options.pop("cache_gb", None))
        return tfos.fit(
            build,
            f"{hdfs}/rows",
            **CLASSIFY,
            epochs=2,
            batch_size=800,
            cluster=cluster,
            run_dir=run_dir,
            **options,
        )

    undisturbed = train(tmp_path / "run")
    (tmp_path / "armed").touch()
    monkeypatch.setenv("TFOS_SCRATCH_DIR", str(tmp_path))
    result = train(
        f"{hdfs}/run", cache_gb=cache_bytes / 1e9, callbacks=[Watch()], checkpoint_every_s=0.001
    )
    assert result.attempts == 2 and outcome_of(result) == outcome_of(undisturbed)
    used = [int(path.name.split("-")[1]) for path in tmp_path.glob("disk-*")]
    assert cache_bytes / 4 < max(used) <= cache_bytes
    assert int((tmp_path / "staged").read_text()) > 2 and not storage.exists(
        f"{hdfs}/run/staged-rows"
    )


def test_training_starts_before_the_last_file_is_read(tmp_path, small_waves):
    data = as_files(tmp_path / "rows", table(960), 24)
    pq.write_table(pa.table({"features": [[0.0] * 6], "label": [None]}), data / "part-023")

    class Started(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            (tmp_path / "started").touch()

    with pytest.raises(tfos.SpecError, match="part-023: column 'label' has a null"):
        tfos.fit(
            *(models.classifier, data),
            **CLASSIFY,
            shuffle=False,
            callbacks=[Started()],
            cluster=on_this_machine(1),
            run_dir=tmp_path / "run",
        )
    assert (tmp_path / "started").exists()


def test_a_callback_gets_the_true_number_of_steps_and_a_narrow_sample_is_reported(
    tmp_path, small_waves, caplog
):
    class Steps(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            (tmp_path / f"steps-{self.params.get('steps')}").touch()

    data = as_files(tmp_path / "rows", table(4001), 24)
    call = {"max_steps": 2, "batch_size": 10, "callbacks": [Steps()], "run_dir": tmp_path / "run"}
    tfos.fit(models.classifier, data, **CLASSIFY, **call, cluster=on_this_machine(1))
    assert (tmp_path / "steps-401").exists()
    assert "come from only some files" in caplog.text


@full
@pytest.mark.extra
def test_a_restart_trains_on_the_rows_of_the_first_attempt(tmp_path):
    def train(spark):
        class LoseTheExecutor(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs=None):
                if epoch == 2 and not (tmp_path / "lost").exists():
                    (tmp_path / "lost").touch()
                    next(p for p in psutil.Process().parents() if p.name() == "java").kill()

        def draw(_):
            (tmp_path / f"drawn-{uuid.uuid4().hex}").touch()
            return np.random.default_rng().normal(size=6).tolist()

        features = functions.udf(draw, "array<double>")("id").alias("features")
        frame = spark.range(40, numPartitions=2).select(features, functions.lit(1).alias("label"))
        call = {"epochs": 4, "callbacks": [LoseTheExecutor()], "run_dir": tmp_path / "run"}
        result = tfos.fit(models.classifier, frame, **CLASSIFY, **call, cluster=tfos.Cluster(1))
        return result.attempts, len(result.history["loss"])

    with Driver(tmp_path / "driver", "local-cluster[1,1,512]") as driver:
        assert driver.call(train) == (2, 4)
    assert len([*tmp_path.glob("drawn-*")]) == 40
    assert not (tmp_path / "run/staged-rows").exists()


@full
def test_only_rows_that_may_change_are_kept_for_a_restart(spark, tmp_path):
    stored = spark.read.parquet(str(as_file(tmp_path / "rows.parquet", table(4))))
    plain = stored.where("label > 0").selectExpr("amount * 2 AS amount")
    assert is_repeatable(plain) and is_repeatable(plain.union(plain))
    changing = [
        stored.select(functions.udf(str)("label")),
        stored.select(functions.rand()),
        stored.limit(2),
        stored.groupBy("label").sum("amount"),
        spark.createDataFrame(stored.rdd, stored.schema),
        stored.rdd,
    ]
    assert not any(map(is_repeatable, changing))


@pytest.mark.parametrize("function", ["preprocess", "augment"])
def test_a_row_that_fails_is_named(tmp_path, function):
    def fussy(batch):
        if 137 in batch["label"]:
            raise ValueError("cannot decode")
        return batch

    columns = table(200)
    columns["label"][137] = 137
    data = as_files(tmp_path / "rows", columns, 2)
    with pytest.raises(tfos.JobFailed, match=rf"decode\n{function} failed on row 38 of .*part-001"):
        tfos.fit(
            *(models.classifier, data),
            **CLASSIFY,
            **{function: fussy},
            cluster=on_this_machine(1),
            run_dir=tmp_path / "run",
        )


@pytest.mark.parametrize(("width", "passes"), [(6, 1), (6000, 3)])
def test_rows_are_cached_in_their_smaller_form(tmp_path, width, passes):
    def widen(batch):
        with open(tmp_path / "seen", "a") as file:
            print(batch["label"].size, file=file)
        return {"features": np.tile(batch["features"], width // 6), "label": batch["label"]}

    def build():
        model = keras.Sequential([keras.Input((width,)), layers.Dense(3, "softmax")])
        model.compile(keras.optimizers.SGD(1 / width), "sparse_categorical_crossentropy")
        return model

    columns, call = table(500), {"x": "features", "y": "label", "epochs": 3, "batch_size": 50}
    data, held_out = as_file(tmp_path / "rows", columns), as_file(tmp_path / "held", table(200))
    options = {"preprocess": widen, "validation": held_out, "shuffle": False}
    result = tfos.fit(
        build, data, **call, **options, cluster=on_this_machine(1), run_dir=tmp_path / "run"
    )
    seen = [*map(int, (tmp_path / "seen").read_text().split())]
    # Less than one more pass shows the set-up what it returns, and the export what it reads.
    assert 0 < sum(seen) - 700 * passes < 700 and max(seen) * width * 8 < 9 << 20
    expected = models.one_process(build, widen(columns), **call)
    models.assert_same_weights(result.load_model(), expected, 1e-5)


@full
@pytest.mark.extra
def test_a_wide_table_equals_keras_with_few_open_files(spark, tmp_path):
    def build():
        if "TF_CONFIG" in os.environ:
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        model = keras.Sequential([keras.Input((600,)), layers.Dense(1)])
        model.compile(keras.optimizers.SGD(1e-3), "mse")
        return model

    names = [f"c.{n}" for n in range(600)]
    cells = [
        f"cast(id * {n} % 3 - 1 AS {('int', 'double')[n % 2]}) AS `{name}`"
        for n, name in enumerate(names)
    ]
    frame = spark.range(900, numPartitions=2).selectExpr(*cells, "id / 900 AS y")
    ids = np.arange(900)
    columns = {"x": np.outer(ids, np.arange(600)) % 3 - 1, "y": ids / 900}
    expected = models.one_process(build, columns, x="x", y="y", validation=columns, batch_size=64)
    result = tfos.fit(
        *(build, frame),
        x=names,
        y="y",
        validation=frame,
        batch_size=64,
        shuffle=False,
        cluster=tfos.Cluster(2),
        run_dir=tmp_path,
    )
    models.assert_same_weights(result.load_model(), expected, 1e-5)
    np.testing.assert_allclose(
        result.history["val_loss"], expected.history.history["val_loss"], 1e-4
    )


@full
def test_many_partitions_take_few_tasks_and_keep_their_order(spark, tmp_path):
    def ids(ctx):
        return np.concatenate([batch["id"] for batch in ctx.batches(99, shuffle=False)]).tolist()

    context, frame = spark.sparkContext, spark.range(1000, numPartitions=300)
    context.setJobGroup(group := uuid.uuid4().hex, "")
    result = tfos.run(ids, frame, cluster=tfos.Cluster(1), run_dir=tmp_path)
    assert result.values == {"worker:0": [*range(1000)]}
    tracker = context.statusTracker()
    jobs = map(tracker.getJobInfo, tracker.getJobIdsForGroup(group))
    assert 0 < sum(tracker.getStageInfo(n).numTasks for job in jobs for n in job.stageIds) < 30
