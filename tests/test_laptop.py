"""Tables in memory, a cluster that `fit` picks, starting afresh, and a run's origin."""

import datetime
import json
import os
import time
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tfos_app as tfos
from tests import models, stores
from tests.commands import tfos_command
from tfos_app import storage
from tfos_app.api import origin
from tfos_app.data import objects, tables
from tfos_app.data.selection import Selection, checked_fill
from tfos_app.runs import earlier
from tfos_app.runs.folder import RunFolder
from tfos_app.runs.monitoring.status import describe, status_of
from tfos_app.training import adapt
from tfos_app.training.callbacks import watches_batches

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.no_saved_model]
ROWS = {name: models.table(50)[name] for name in ("features", "label")}
CALL = {"x": "features", "y": "label", "batch_size": 16}
KINDS = {
    "dict": ROWS,
    "pandas": pd.DataFrame({n: [*v] for n, v in ROWS.items()}, index=range(100, 0, -2)),
    "arrow": pa.table({name: values.tolist() for name, values in ROWS.items()}),
}


@pytest.fixture(autouse=True)
def no_spark(request):
    if "spark" not in request.fixturenames:
        request.getfixturevalue("monkeypatch").setattr(
            "tfos_app.spark.session.active_session", lambda: None
        )


@pytest.fixture(scope="module")
def keras_model():
    return models.one_process(models.classifier, ROWS, **CALL)


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_trains_as_in_keras_and_comes_back_in_its_kind(kind, keras_model, tmp_path, capsys):
    table = KINDS[kind]
    result = tfos.fit(
        models.classifier, table, validation=table, shuffle=False, run_dir=tmp_path, **CALL
    )
    assert "cluster=Cluster(workers=1, launcher=Local())" in capsys.readouterr().out
    assert not (tmp_path / "staged-rows").exists()
    models.assert_same_weights(result.load_model(), keras_model, 1e-5)
    scored = tfos.predict(tmp_path, table)
    assert type(scored) is type(table) and len(tfos.predict(tmp_path, table, output="a")["a"]) == 50
    found = scored["prediction"].to_pylist() if kind == "arrow" else [*scored["prediction"]]
    np.testing.assert_allclose(found, keras_model(ROWS["features"]), atol=1e-5)
    assert kind != "pandas" or scored.index.equals(table.index)
    assert tfos.evaluate(tmp_path, table)["loss"] == pytest.approx(result.history["val_loss"][0])


def test_a_frame_as_pandas_makes_them(tmp_path):
    frame = pd.DataFrame(
        {
            "age": pd.array([30, None, 50, 60], "Int64"),
            "size": [1.5, np.nan, 2, 3],
            "town": pd.Categorical(["a", "b", "a", "b"]),
            "day": pd.to_datetime(["2020-01-01", "2020-01-02", None, "2020-01-04"]).date,
            "price": np.float16([1, 2, 3, 4]),
            "unused": [object()] * 4,
            7: 0,
        }
    )

    def prepare(rows):
        columns = [rows["age"], rows["size"], rows["town"] == "a", rows["day"] - 18262]
        return {"x": np.stack(columns, 1).astype("float32"), "y": rows["price"]}

    def build():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    fill = {"age": 40, "size": 0, "day": datetime.date(2020, 1, 3)}
    result = tfos.fit(build, frame, x="x", y="y", fill=fill, preprocess=prepare, run_dir=tmp_path)
    filled = np.float32([[30, 1.5, 1, 0], [40, 0, 0, 1], [50, 2, 1, 2], [60, 3, 0, 3]])
    scored = tfos.predict(tmp_path, frame.drop(columns="price"))
    np.testing.assert_allclose([*scored.prediction], result.load_model().model(filled), 1e-5)
    # As `read_csv` and `to_datetime` give dates.
    parsed = frame.assign(day=pd.to_datetime(frame.day))
    np.testing.assert_array_equal(
        [*tfos.predict(tmp_path, parsed).prediction], [*scored.prediction]
    )
    with pytest.raises(tfos.SpecError, match="held dates in training, and now has times"):
        tfos.predict(tmp_path, parsed.assign(day=parsed.day + pd.Timedelta(hours=1)))


NOON = datetime.datetime(1970, 1, 2, 12)
NOON_US = 36 * 3600 * 10**6


def read(table, **fill):
    return tables.read_table(table, Selection(everything=True, fill=checked_fill(fill)))


def test_times_with_no_zone_count_as_utc_in_any_form(request, monkeypatch):
    request.addfinalizer(time.tzset)
    nanoseconds = np.array([NOON], "datetime64[ns]")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5")
        time.tzset()
        found = read({"a": [NOON], "b": [{"at": NOON}], "c": [nanoseconds], "d": nanoseconds})
    assert [int(np.ravel(values)[0]) for values in found.values()] == [NOON_US] * 4


def test_a_fill_counts_as_its_column_does_or_is_refused():
    moments, days = {"a": [NOON, None]}, {"a": [NOON.date(), None]}
    for fill in (NOON, pd.Timestamp(NOON), np.datetime64(NOON, "ns")):
        assert read(moments, a=fill)["a"].tolist() == [NOON_US] * 2
        assert "Give a date." in read(days, a=fill)["a"].problem
    for fill in (NOON.date(), np.datetime64(NOON, "D")):
        assert read(days, a=fill)["a"].tolist() == [1, 1]
        assert "Give a datetime." in read(moments, a=fill)["a"].problem


def test_a_missing_key_of_a_map_is_none_whatever_the_other_rows():
    maps = pa.array([[("size", "L")], [("colour", "red")]], pa.map_(pa.string(), pa.string()))
    for count in (1, 2):
        assert objects.Given(read({"m": maps[:count]}))["m.colour"][0] is None


def test_a_maps_numbers_have_one_type_whether_or_not_a_row_lacks_the_key():
    maps = pa.array([[("size", 3)], []], pa.map_(pa.string(), pa.int64()))
    for count in (1, 2):
        assert str(objects.Given(read({"m": maps[:count]}))["m.size"][0]) == "3.0"


@pytest.mark.parametrize(("row", "beside"), [([1, 2], [3, None]), ([[1, 2]], [[3, 4], None])])
def test_a_null_inside_a_list_changes_no_other_row(row, beside):
    alone, found = (
        objects.Given(read({"ids": [row, other]}))["ids"][0] for other in (None, beside)
    )
    assert repr(found) == repr(alone) and np.asarray(found).dtype == np.int64


@pytest.mark.parametrize("name", ["at", "trip.at", "stops"])
def test_a_time_that_had_a_zone_must_have_one(name):
    noon = datetime.datetime(1970, 1, 2, 12)
    table = pa.table({"at": [noon], "trip": [{"at": noon}], "stops": [[noon]]})
    assert tables.read_table(table, Selection((name,)))[name].ravel().tolist() == [NOON_US]
    with pytest.raises(tfos.SpecError, match="has no time zone, and had one"):
        tables.read_table(
            table, Selection((name,), is_lenient=True, times={name: pa.timestamp("us", "UTC")})
        )


def test_a_row_with_a_null_gets_a_null(keras_model):
    rows = [ROWS["features"][0], None]
    assert tfos.predict(keras_model, {"f": rows}, x="f")["prediction"][1] is None
    scored = tfos.predict(keras_model, pd.DataFrame({"f": rows}), x="f")
    assert scored.prediction.isna().tolist() == [False, True]
    assert tfos.predict(keras_model, scored.iloc[:0, :1], x="f").columns[-1] == "prediction"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ROWS | {"label": ROWS["label"][:3]}, "differ in length"),
        (ROWS | {"label": 1}, "'label' must be an array or a list"),
        (KINDS["pandas"][:0], "no rows"),
        (KINDS["pandas"][["features", "label", "label"]], "2 columns are named 'label'"),
        ({"feature": ROWS["features"], "label": ROWS["label"]}, "Did you mean 'feature'"),
        (ROWS["features"], "a dict of arrays.* got a numpy.ndarray"),
    ],
)
def test_bad_tables_are_refused_before_anything_is_written(data, message, tmp_path):
    with pytest.raises(tfos.SpecError, match=message):
        tfos.fit(models.classifier, data, run_dir=tmp_path, **CALL)
    assert not os.listdir(tmp_path)


@pytest.mark.full
def test_pandas_on_spark_keeps_its_index(spark, keras_model, tmp_path, capsys, forked_nodes):
    frame = models.as_frame(spark, ROWS | {"id": np.arange(50)[::-1]}).pandas_api("id")
    result = tfos.fit(models.classifier, frame, shuffle=False, run_dir=tmp_path, **CALL)
    assert "on Spark, with cluster=Cluster(workers=1)" in capsys.readouterr().out
    models.assert_same_weights(result.load_model(), keras_model, 1e-5)
    scored = tfos.predict(tmp_path, frame)
    assert type(scored) is type(frame) and list(scored) == ["features", "label", "prediction"]
    found = scored.to_pandas().sort_index(ascending=False)
    assert found.index.name == "id"
    np.testing.assert_allclose([*found.prediction], keras_model(ROWS["features"]), atol=1e-5)


def test_restart_sets_a_run_aside_whole_and_can_start_from_it(tmp_path):
    (tmp_path / "each").mkdir()
    (mine := tmp_path / "each/pretrained.keras").write_text("mine")
    files = [keras.callbacks.CSVLogger(tmp_path / "log.csv")]
    files.append(keras.callbacks.ModelCheckpoint(tmp_path / "each/{epoch}.keras"))
    first = tfos.fit(models.classifier, ROWS, epochs=2, run_dir=tmp_path, callbacks=files, **CALL)
    weights = first.load_model()
    with pytest.raises(tfos.SpecError, match='resume="restart"'):
        tfos.fit(models.classifier, ROWS, seed=1, run_dir=tmp_path, **CALL)

    def frozen():
        return models.classifier(keras.optimizers.SGD(0.0))

    again = {"resume": "restart", "initial_weights": tmp_path, "callbacks": files}
    second = tfos.fit(frozen, ROWS, run_dir=tmp_path, **again, **CALL)
    (aside,) = (tmp_path / "earlier-runs").iterdir()
    models.assert_same_weights(second.load_model(), weights)
    now, then = (status_of(RunFolder(str(each), 5)) for each in (tmp_path, aside))
    assert (len(now["history"]["loss"]), len(now["attempts"])) == (1, 1)
    assert (then["state"], then["history"]) == ("finished", first.history)
    assert now["origin"]["started_from"] == str(aside) and now["earlier_runs"] == [aside.name]
    assert (
        len((aside / "log.csv").read_text().split()) == 3 and len(os.listdir(aside / "each")) == 2
    )
    assert int(first.load_model().optimizer.iterations) == 8
    assert mine.read_text() == "mine"
    assert (
        len(tfos.fit(models.classifier, ROWS, epochs=3, run_dir=aside, **CALL).history["loss"]) == 3
    )


@pytest.mark.parametrize("kind", ["local", pytest.param("s3", marks=pytest.mark.full)])
def test_setting_aside_is_finished_wherever_it_was_cut(kind, request, monkeypatch):
    names = ["checkpoints/a/x", "checkpoints/b/x", "logs/1", "model.keras", "result.json"]
    root, move = stores.fresh_folder(request, kind), storage.move
    for cut in range(4):
        (folder := RunFolder(f"{root}/{cut}", 5)).open()
        for name in names:
            storage.write_bytes(f"{folder.uri}/{name}", name.encode())
        identity, left = folder.identity(), iter(range(cut))

        def cut_short(source, target, left=left):
            if next(left, None) is None:
                if source.endswith("checkpoints"):  # as an object store would leave it
                    storage.write_bytes(f"{target}/a/x", b"checkpoints/a/x")
                raise KeyboardInterrupt
            move(source, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("tfos_app.storage.folders.move", cut_short)
            earlier.set_aside(folder, earlier.Move.of(folder, []), f"{folder.leases}/000002.json")
        aside = RunFolder(earlier.finish_setting_aside(folder), 5)
        assert [storage.read_bytes(f"{aside.uri}/{name}").decode() for name in names] == names
        assert aside.identity() == identity != folder.identity() and not folder.is_used()


def test_the_origin_is_in_the_folder_and_the_status_and_holds_no_secret(tmp_path, monkeypatch):
    secret = "a-secret-of-some-length"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    data = models.as_file(tmp_path / "rows.parquet", ROWS)
    hook = keras.callbacks.LambdaCallback(token=secret)
    call = {"validation": KINDS["pandas"][:7], "driver_callbacks": [hook], "epochs": 2}
    tfos.fit(models.classifier, data, run_dir=(run := tmp_path / "run"), **call, **CALL)
    stored = json.loads(text := (run / "origin.json").read_text())
    assert secret not in text and stored["versions"]["Keras"] == keras.__version__
    assert stored["data"] == {"source": str(data), "rows": 50}
    shown = describe(status_of(RunFolder(str(run), 5)))
    for part in (f"50 rows of {data}", "7 rows of a pandas DataFrame", "epochs=2", "'classifier'"):
        assert part in shown
    assert json.loads(tfos_command("status", run, "--json"))["origin"] == stored
    for uri in ("ftp://me:hidden@host/a", "https://host/a?sig=hidden", f"s3://host/a/{secret}"):
        assert "host/a" in (plain := origin._without_secrets(uri))
        assert ":hidden" not in plain and "=hidden" not in plain and secret not in plain


def test_a_dataframes_origin_names_its_tables_and_paths(spark, tmp_path):
    spark.range(3).write.parquet(path := str(tmp_path / "rows"))
    spark.range(3).write.option("path", str(tmp_path / "table")).saveAsTable("sales")
    joined = spark.read.parquet(path).join(spark.table("sales"), "id").where("id != 12345")
    found = origin._source(joined)
    spark.sql("drop table sales")
    assert found == f"a Spark DataFrame from file:{path}, spark_catalog.default.sales"


def test_a_layer_on_an_input_adapts_on_its_column_alone(tmp_path, monkeypatch):
    def build():
        inputs = {name: keras.Input((1,), name=name) for name in "abc"}
        scaled = [keras.layers.Normalization(name=f"of_{n}")(inputs[n]) for n in "ab"]
        scaled += [keras.layers.Normalization(name="of_c")(inputs["c"] * 2 + scaled[0])]
        model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.concatenate(scaled)))
        model.compile("sgd", "mse")
        return model

    monkeypatch.setattr(adapt, "plain_batches", passes := mock.Mock(wraps=adapt.plain_batches))
    table = dict(zip("abcy", np.random.default_rng(0).random((4, 50)), strict=True))
    model = tfos.fit(build, table, x=[*"abc"], y="y", adapt=True, run_dir=tmp_path).load_model()
    a = table["a"]
    expected = table | {"c": table["c"] * 2 + (a - a.mean()) / a.std()}
    for name in "abc":
        moments = np.ravel(model.get_layer(f"of_{name}").get_weights()[:2])
        np.testing.assert_allclose(moments, [expected[name].mean(), expected[name].var()], 1e-4)
    assert sorted(call.args[2:] for call in passes.call_args_list) == [(), ("a",), ("b",)]


def test_a_series_is_adapted_with_the_axis_that_the_model_adds(tmp_path):
    def build():
        layers = keras.layers.Normalization(name="scale"), keras.layers.GlobalAveragePooling1D()
        model = keras.Sequential([keras.Input((None, 1)), *layers, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    table = {"x": np.arange(12.0).reshape(4, 3), "y": np.zeros(4)}
    model = tfos.fit(build, table, x="x", y="y", adapt=True, run_dir=tmp_path).load_model()
    assert model.get_layer("scale").get_weights()[0] == pytest.approx([5.5])


def test_only_hooks_that_need_every_batch_hold_the_workers_up(tmp_path):
    class Saver(keras.callbacks.ModelCheckpoint):
        pass

    class Watcher(keras.callbacks.TerminateOnNaN):
        def on_batch_end(self, batch, logs=None):
            pass

    path, board = tmp_path / "m.keras", keras.callbacks.TensorBoard
    assert not watches_batches([keras.callbacks.TerminateOnNaN(), Saver(path), board(tmp_path)])
    for callback in (Watcher(), Saver(path, save_freq=5), board(tmp_path, update_freq=5)):
        assert watches_batches([callback])
