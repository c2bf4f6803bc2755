"""The owners' checkpoints, and what becomes of a table after its run."""

import json
import os
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from keras import layers, optimizers

import tfos_app as tfos
from tests import models, processes, recommenders
from tests.faults import job
from tests.models import as_file, on_this_machine
from tests.recommenders import CALL, ITEMS, clicks, two_tables
from tfos_app import storage
from tfos_app.models.saving import mapped
from tfos_app.models.saving.loading import Loading
from tfos_app.models.saving.stored import StoredModel
from tfos_app.runs.checkpoints import Checkpoints
from tfos_app.training.embeddings import choice

pytestmark = pytest.mark.usefixtures("forked_nodes")
full = pytest.mark.full
FIXTURES = Path(__file__).parent / "fixtures"


def needed_by(run_dir):
    """For each checkpoint, its files of rows."""
    markers = sorted(run_dir.glob("checkpoints/*/COMMITTED"))
    names = (json.loads(marker.read_text()).get("rows", ()) for marker in markers)
    return [[run_dir / "checkpoints/rows" / name for name in own] for own in names]


def dying_in_an_upload(flag):
    """On ps:1, once: a file that is cut short gets there."""
    upload = Checkpoints.upload_rows

    def cut_short(checkpoints, local, name):
        if name >= "step-000000000009" and name.endswith("-1") and not flag.exists():
            flag.touch()
            storage.write_bytes(checkpoints.uri("rows", name), b"half")
            os.kill(os.getpid(), signal.SIGKILL)
        upload(checkpoints, local, name)

    Checkpoints.upload_rows = cut_short


@full
def test_lost_servers_and_a_third_one_change_no_bit(tmp_path, hdfs, caplog):
    gate, flag = job.Gate(tmp_path), tmp_path / "died"
    rows = as_file(tmp_path / "rows", clicks(job.STEPS * 16))

    def train(run_dir, ps, epochs, **options):
        def build():
            dying_in_an_upload(flag)
            return recommenders.mixed()

        return tfos.fit(
            *(build, rows),
            **CALL,
            epochs=epochs,
            batch_size=16,
            sync=True,
            **options,
            callbacks=[gate.callback()],
            cluster=on_this_machine(ps=ps),
            run_dir=run_dir,
        )

    first = job.disturbed(
        gate,
        "epoch",
        4,
        lambda: processes.nodes("ps:0")[0].kill(),
        lambda: train(hdfs, 2, 2, checkpoint_every_s=0.001),
    )
    assert first.attempts == 3 and flag.exists()
    assert "Root cause: ps:0" in caplog.text and "Root cause: ps:1" in caplog.text
    assert job.outcome_of(train(hdfs, 3, 3)) == job.outcome_of(train(tmp_path / "calm", 1, 3))


def one_table(rows=ITEMS):
    model = keras.Sequential([keras.Input((), dtype="int64"), layers.Embedding(rows, 8)])
    model.add(layers.Dense(1))
    model.compile(optimizers.Adagrad(0.3), "mse")
    return model


def test_later_checkpoints_hold_the_changed_rows_and_keep_what_they_need(
    tmp_path, in_process, caplog
):
    def train(epochs):
        cluster = on_this_machine(1)
        model = tfos.fit(
            one_table, rows, **call, epochs=epochs, shuffle=False, cluster=cluster, run_dir=tmp_path
        ).load_model()
        expected = models.one_process(one_table, columns, **call, epochs=epochs)
        models.assert_same_weights(model, expected, 1e-5)
        assert {*(tmp_path / "checkpoints/rows").iterdir()} == set().union(*needed_by(tmp_path))

    columns = {"id": np.arange(0, ITEMS, 100), "y": np.ones(ITEMS // 100 + 1)}
    rows, call = as_file(tmp_path / "rows", columns), {"x": "id", "y": "y", "batch_size": 400}
    train(6)
    assert [*map(len, needed_by(tmp_path))] == [4, 5, 6]
    whole, *_, newest = needed_by(tmp_path)[-1]
    assert newest.stat().st_size < whole.stat().st_size / 50
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    train(13)
    assert f"damaged (its {newest.name} does not match" in caplog.text
    assert [*map(len, needed_by(tmp_path))] == [10, 1, 2, 3]
    needed_by(tmp_path)[-1][0].unlink()
    train(14)
    assert "falling back to step-000000000020" in caplog.text


@full
def test_adam_goes_on_from_servers_to_none(tmp_path):
    def build():
        return two_tables(optimizers.Adam(0.02))

    rows, call = as_file(tmp_path / "rows", clicks(30)), CALL | {"batch_size": 10}
    for epochs, ps in enumerate([2, 0], 1):
        mode = {"cluster": on_this_machine(1, ps=ps), "sync": True, "shuffle": False}
        result = tfos.fit(build, rows, **call, **mode, epochs=epochs, run_dir=tmp_path)
    assert [*map(len, needed_by(tmp_path))] == [2, 0]
    expected = models.one_process(build, clicks(30), **call, epochs=2)
    models.assert_same_weights(result.load_model(), expected, 1e-5)


def small_table():
    return one_table(120)


def dynamic_table():
    table = tfos.DynamicEmbedding(8, min_count=2, max_rows=5, seed=1)
    model = keras.Sequential([keras.Input((), dtype="int64"), table, layers.Dense(1)])
    model.compile(optimizers.Adagrad(0.3), "mse")
    return model


def train_fixture(build, folder, epochs):
    """How the fixtures were made, with one epoch or two: that of format 1 by its release."""
    columns = {"id": np.arange(30) ** 3 % 11 * 10, "y": np.arange(30) % 3}
    call = {"x": "id", "y": "y", "batch_size": 5, "epochs": epochs}
    own = {"shuffle": False, "cluster": on_this_machine(1), "run_dir": folder / "run"}
    result = tfos.fit(build, as_file(folder / "rows", columns), **call, **own)
    return result, models.one_process(build, columns, **call)


@pytest.mark.parametrize(
    ("name", "build"),
    [("run-v1-table", small_table), ("run-v2", dynamic_table), ("run-v2-chain", small_table)],
)
def test_a_stored_run_goes_on_with_its_table(tmp_path, in_process, monkeypatch, name, build):
    monkeypatch.setattr(choice, "LARGE_VALUES", 1)
    run_dir = shutil.copytree(FIXTURES / name, tmp_path / "run")
    stored = json.loads((run_dir / "metrics.json").read_text())["loss"]
    result, expected = train_fixture(build, tmp_path, epochs=len(stored) + 1)
    assert result.history["loss"][:-1] == stored
    models.assert_same_weights(result.load_model(), expected, 1e-5)
    assert needed_by(run_dir)[-1] and json.loads((run_dir / "run.json").read_text())["format"] == 2


@pytest.mark.parametrize("start", ["model.keras", "checkpoints/step-000000000004"])
@pytest.mark.full
def test_the_next_day_starts_from_the_tables(tmp_path, in_process, monkeypatch, start):
    def train(day, **options):
        rows, cluster = as_file(tmp_path / f"rows-{day}", days[day]), on_this_machine(1)
        call = CALL | {"batch_size": 8, "shuffle": False, "run_dir": tmp_path / str(day)}
        return tfos.fit(recommenders.mixed, rows, **call, cluster=cluster, **options).load_model()

    def from_the_first_day():
        (model := recommenders.mixed()).set_weights(first.get_weights())
        return model

    monkeypatch.setattr(mapped, "LARGE_FILE_BYTES", 0)
    days = [clicks(32), clicks(16, 1) | {"user": np.arange(16) % 4 + 7}]
    first, second = train(0), train(1, initial_weights=tmp_path / "0" / start)
    expected = models.one_process(from_the_first_day, days[1], **CALL, batch_size=8)
    models.assert_same_weights(second, expected, 1e-5)


def test_a_table_that_diverges_ends_the_run(tmp_path, in_process):
    def build():
        model = one_table()
        model.layers[1].trainable = False
        model.compile(optimizers.SGD(1e38), "mse")
        return model

    rows = as_file(tmp_path / "rows", {"id": np.array([5]), "y": np.array([1e6])})
    with pytest.raises(tfos.JobFailed, match="embeddings holds NaN or infinity"):
        tfos.fit(build, rows, x="id", y="y", cluster=on_this_machine(1), run_dir=tmp_path)
    assert not needed_by(tmp_path)


@full
def test_scoring_maps_the_tables_and_keeps_them_from_the_driver(
    spark, tmp_path, hdfs, in_process, monkeypatch
):
    def build():
        users = tfos.DynamicEmbedding(4096, name="users")
        return two_tables(optimizers.Adagrad(0.1), users, metrics=["mae"], jit_compile=False)

    columns = clicks(200) | {"user": np.arange(200) * 2**40 - 5}
    rows, cluster = as_file(tmp_path / "rows", columns), on_this_machine(1)
    result = tfos.fit(build, rows, **CALL, cluster=cluster, run_dir=f"{hdfs}/run")
    model, asked = result.load_model(), columns | {"user": columns["user"] + np.arange(200) % 2}
    x, frame = models.pick(asked, CALL["x"]), models.as_frame(spark, asked, [50] * 4)
    expected = model.predict_on_batch(x)
    monkeypatch.setattr(mapped, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(StoredModel, "read", lambda _: pytest.fail("the driver read it all"))
    monkeypatch.setattr(mapped, "on_this_host", lambda _: pytest.fail("the driver fetched it"))
    tfos.publish(result.run_dir, published := f"{hdfs}/published")
    scored = tfos.predict(published, frame)
    np.testing.assert_allclose([row.prediction for row in scored.collect()], expected, 0, 1e-6)
    scores = model.evaluate(x, asked["liked"], verbose=0, return_dict=True)
    assert tfos.evaluate(published, frame) == pytest.approx(scores, 1e-5)

    folder = spark.sparkContext.parallelize([0], 1).map(lambda _: os.environ["SPARK_LOCAL_DIRS"])
    (copy,) = [path for path in Path(folder.first()).glob("tfos-*") if not path.suffix]
    children = psutil.Process().children(recursive=True)
    maps = (child.as_dict(["memory_maps"], ())["memory_maps"] for child in children)
    assert any(each.path == str(copy) for own in maps for each in own)
    storage.download(f"{hdfs}/run/saved_model", tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve([*map(tf.constant, x)]), expected, 0, 1e-6)


def test_a_large_model_stays_as_it_was_loaded_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "LARGE_FILE_BYTES", 0)
    (first := one_table()).save(path := tmp_path / "model.keras")
    packed = Loading().pack(path, lambda _: True)
    table = (loaded := packed.load()).layers[0].embeddings
    assert len(packed.file) < 50_000 and table.source.values.filename
    loaded.save(path)
    one_table(ITEMS + 1).save(path)
    Loading().pack(path, lambda _: True).load()
    assert not table.source.values.filename.exists()
    np.testing.assert_array_equal(table.numpy(), first.layers[0].embeddings)
    first.save(path)
    packed = Loading().pack(path, lambda _: True)
    one_table(ITEMS + 2).save(path)
    with pytest.raises(tfos.SpecError, match="has changed since"):
        packed.load()
