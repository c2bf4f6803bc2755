"""A model gives one answer for a raw row, wherever it is asked."""

import datetime
import re
import runpy
import shlex
import sys
import textwrap
import zipfile

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from keras import layers

import tfos_app as tfos
from tests.bare_server import served
from tests.commands import ROOT
from tests.models import on_this_machine
from tests.test_manual import DOCS, blocks, shell
from tfos_app import storage
from tfos_app.storage.stores.s3 import store as s3_store

pytestmark = pytest.mark.usefixtures("forked_nodes", "in_process")


def plain(value):
    return round(value.timestamp() * 10**6) if isinstance(value, datetime.datetime) else value


def assert_all_give(expected, model, saved_model, frame, raw_columns):
    """`frame` has one partition, and `raw_columns` are those that a server is sent."""

    def check(scores):
        np.testing.assert_allclose(scores, expected, 0, 1e-5)

    check([row.prediction for row in tfos.predict(model, frame).select("prediction").collect()])
    check([row.prediction for row in tfos.predict(saved_model, frame).collect()])
    check([row.prediction for row in tfos.Model(model, task="output").transform(frame).collect()])
    by_signature = tfos.predict(saved_model, frame, signature="serving_default")
    check([row.prediction for row in by_signature.collect()])
    check(tfos.load_model(model).predict(frame.toArrow()))
    rows = frame.select(raw_columns).collect()
    columns = {name: [plain(row[n]) for row in rows] for n, name in enumerate(raw_columns)}
    columns = {
        n: [bytes(v) if isinstance(v, bytearray) else v for v in c] for n, c in columns.items()
    }
    answers = served(saved_model, columns)
    check(answers["serving_default"])
    check(answers["examples"])


def test_the_manual_quotes_the_table_example():
    job = (ROOT / "jobs/flights.py").read_text()
    for block in blocks(DOCS / "tables.md", "python"):
        assert any(textwrap.indent(block, " " * n) in job for n in (0, 4, 8)), block


@pytest.mark.full
def test_the_table_example(spark, tmp_path, monkeypatch, capsys):
    (tmp_path / "data_prep").symlink_to(ROOT / "data_prep")
    assert "336,776 flights" in shell(tmp_path, "tables.md", 1)
    monkeypatch.chdir(tmp_path)
    script, *words = shlex.split(blocks(DOCS / "tables.md", "sh")[2])[3:]
    words = [w if w.startswith("-") else f"file://{tmp_path}/{w}" for w in words]
    monkeypatch.setattr(sys, "argv", [script, *words])
    job = runpy.run_path(str(ROOT / script))
    job["train_and_score"](spark, args := job["parse_args"]())
    # Always answering "on time" would give 71% and 79%.
    accuracies = re.findall(r"Accuracy in month \d: ([\d.]+)%", capsys.readouterr().out)
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 85

    output = tmp_path / args.output.rpartition("/")[2]
    march, april = (tfos.load_model(output / f"month-{n}") for n in (3, 4))
    before, after = (
        max((each.get_vocabulary() for each in model.layers if "lookup" in each.name), key=len)
        for model in (march, april)
    )
    assert after[: len(before)] == before and len(after) > len(before) + 100

    may = spark.read.parquet(args.table).where("month = 5")
    kinds = ["tailnum is null", "dep_delay is null", "size(earlier_dests) > 1", "arr_delay > 15"]
    rows = [row for kind in kinds for row in may.where(kind).limit(15).collect()]
    frame = spark.createDataFrame(rows, may.schema).coalesce(1)
    raw = [*job["NUMBERS"], *job["CATEGORIES"], "earlier_dests", "time_hour"]
    by_hand = {n: [r[0] for r in frame.select(n).collect()] for n in raw}
    by_hand = {n: [job["FILL"][n] if v is None else v for v in c] for n, c in by_hand.items()}
    by_hand["hour"] = [each.astimezone(datetime.UTC).hour for each in by_hand.pop("time_hour")]
    by_hand["earlier_dests"] = [[*row, *[""] * 9][:9] for row in by_hand["earlier_dests"]]
    expected = april.model({name: tf.constant(values) for name, values in by_hand.items()}).numpy()
    published = output / "published"
    _, newest = sorted((published / "serving").iterdir())
    assert_all_give(expected, published, newest, frame, raw)

    late = np.array([(row.arr_delay or 0) > 15 for row in rows], "float32")[:, None]
    labelled = frame.selectExpr("*", "coalesce(arr_delay > 15, false) as late")
    loss = float(keras.losses.BinaryCrossentropy()(late, expected))
    assert tfos.evaluate(published, labelled)["loss"] == pytest.approx(loss, abs=1e-5)


def small_cnn():
    first = [
        keras.Input((8, 8, 3)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(2, 3),
        layers.Flatten(),
    ]
    model = keras.Sequential([*first, layers.Dense(2, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def pictures(folder, sizes):
    random = np.random.default_rng(0)
    folder.mkdir()
    images = [random.integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    for n, image in enumerate(images):
        (folder / f"{n:02}-{n % 2}.png").write_bytes(tf.io.encode_png(image).numpy())
    return images


@pytest.mark.full
def test_an_image_model_with_a_decoder(spark, tmp_path):
    def decode(batch):
        def one(data):
            return tf.image.resize(tf.io.decode_png(data, 3), (8, 8))

        images = tf.map_fn(one, batch["content"], fn_output_signature=tf.float32)
        return {"image": images, "label": batch["label"]}

    images = pictures(tmp_path / "png", [(9 + n % 4, 12) for n in range(20)])
    files = spark.read.format("binaryFile").load(str(tmp_path / "png")).orderBy("path").coalesce(1)
    frame = files.selectExpr("*", "int(substr(path, -5, 1)) as label")
    call = {"x": "image", "y": "label", "preprocess": decode, "batch_size": 8}
    result = tfos.fit(small_cnn, frame, **call, cluster=tfos.Cluster(1), run_dir=tmp_path / "run")
    expected = result.load_model().model(tf.stack([tf.image.resize(i, (8, 8)) for i in images]))
    assert_all_give(expected, tmp_path / "run", tmp_path / "run/saved_model", files, ["content"])
    loss = float(keras.losses.SparseCategoricalCrossentropy()(np.arange(20) % 2, expected))
    assert tfos.evaluate(tmp_path / "run", frame)["loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.full
def test_sparks_image_source(spark, tmp_path):
    def unpack(batch):
        blue_first = tf.reshape(tf.io.decode_raw(batch["image.data"], tf.uint8), (-1, 8, 8, 3))
        return batch | {"pixels": blue_first[..., ::-1]}

    images = pictures(tmp_path / "png", [(8, 8)] * 6)
    files = spark.read.format("image").load(str(tmp_path / "png")).orderBy("image.origin")
    frame = files.selectExpr("*", "int(substr(image.origin, -5, 1)) as label")
    call = {"x": "pixels", "y": "label", "preprocess": unpack}
    result = tfos.fit(small_cnn, frame, **call, cluster=tfos.Cluster(1), run_dir=tmp_path / "run")
    scores = [row.prediction for row in tfos.predict(tmp_path / "run", files).collect()]
    np.testing.assert_allclose(scores, result.load_model().model(np.stack(images)), 0, 1e-5)


def linear(width=2):
    model = keras.Sequential([keras.Input((width,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


ROWS = {"a": [1.0, None, 3.0, float("nan")], "b": [4, 5, None, 7], "y": [0.0, 1.0, 0.0, 1.0]}
FILLED = np.array([[1, 4], [-1, 5], [3, -2], [-1, 7]], "float32")


def trained(folder, build=linear, rows=ROWS, name="run", **options):
    pq.write_table(pa.table(rows), folder / "rows.parquet")
    call = {"x": ["a", "b"], "y": "y", "fill": {"a": -1, "b": -2}} | options
    return tfos.fit(
        build, folder / "rows.parquet", **call, cluster=on_this_machine(1), run_dir=folder / name
    )


def test_fill_and_the_columns_travel_with_the_model(tmp_path):
    model = trained(tmp_path).load_model()
    expected = model.model(FILLED).numpy()
    np.testing.assert_allclose(model.predict(ROWS), expected, 0, 1e-6)
    loss = np.mean((expected[:, 0] - ROWS["y"]) ** 2)
    model.save(tmp_path / "copy.keras")
    for each in (model, tmp_path / "copy.keras"):
        assert tfos.evaluate(each, tmp_path / "rows.parquet")["loss"] == pytest.approx(loss, 1e-5)
    with pytest.raises(tfos.SpecError, match=r"in the order \['a', 'b'\]"):
        tfos.evaluate(model, tmp_path / "rows.parquet", x=["b", "a"])
    renamed = model.predict({"c": ROWS["a"], "b": ROWS["b"]}, x=["c", "b"])
    np.testing.assert_allclose(renamed, expected, 0, 1e-6)
    for bypass in (model.predict, model.predict_on_batch, model):
        with pytest.raises(tfos.SpecError, match=r"\.model"):
            bypass(FILLED)
    saved = tf.saved_model.load(str(tmp_path / "run/saved_model")).signatures["serving_default"]
    columns = {n: tf.constant(np.array(ROWS[n], float)) for n in "ab"}
    np.testing.assert_allclose(saved(**columns)["output_0"], expected, 0, 1e-6)


def with_numpy(batch):
    return batch | {"a": np.sqrt(np.abs(batch["a"]))}


def through_python(batch):
    return batch | {"a": tf.numpy_function(np.abs, [batch["a"]], tf.float64)}


def differently_on_tensors(batch):
    return batch | {"a": batch["a"] * (2 if isinstance(batch["a"], np.ndarray) else 3)}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (with_numpy, "raises"),
        (through_python, "into Python"),
        (differently_on_tensors, "other val"),
    ],
)
def test_no_saved_model_lacks_its_preprocess(tmp_path, caplog, function, reason):
    model = trained(tmp_path, preprocess=function).load_model()
    assert not (tmp_path / "run/saved_model").exists()
    assert re.search(f"no SavedModel.*cannot trace preprocess.*{reason}", caplog.text)
    a = function({"a": FILLED[:, 0].astype(float)})["a"]
    expected = model.model(np.column_stack([a, FILLED[:, 1]]))
    np.testing.assert_allclose(model.predict({n: ROWS[n] for n in "ab"}), expected, 0, 1e-6)


def test_a_preprocess_that_depends_on_the_batch_is_refused(tmp_path):
    with pytest.raises(tfos.SpecError, match=r"other rows of its batch, in \['b'\]"):
        trained(tmp_path, preprocess=lambda batch: batch | {"b": batch["b"] - batch["b"].mean()})


def test_a_server_follows_what_is_published(tmp_path):
    def newest():
        folder = max((tmp_path / "models/serving").iterdir(), key=lambda path: int(path.name))
        assert len(tf.saved_model.load(str(folder)).signatures) == 3
        return tfos.load_model(tmp_path / "models/serving").predict(
            {"a": FILLED[:, 0], "b": FILLED[:, 1]}, verbose=0
        )

    results = [trained(tmp_path, name=f"run-{seed}", seed=seed) for seed in (1, 2)]
    first = tfos.publish(results[0].run_dir, tmp_path / "models")
    for model, result in ((results[1].run_dir, results[1]), (first, results[0])):
        for _ in range(2):
            tfos.publish(model, tmp_path / "models")
        np.testing.assert_allclose(newest(), result.load_model().model(FILLED), 0, 1e-6)
    assert len([*(tmp_path / "models/serving").iterdir()]) == 3
    linear().save(tmp_path / "bare.keras")
    with pytest.raises(tfos.SpecError, match="has no SavedModel"):
        tfos.publish(tmp_path / "bare.keras", tmp_path / "models")
    np.testing.assert_allclose(
        tfos.load_model(tmp_path / "models").predict(ROWS), newest(), 0, 1e-6
    )


def test_each_of_many_scalars_keeps_its_own_value_and_fill(tmp_path):
    def build():
        numbers, towns = keras.Input((5,), name="numbers"), keras.Input((2,), dtype="string")
        found = layers.StringLookup(vocabulary=["x", "y", "z"])(towns)
        joined = layers.Concatenate()([numbers, keras.ops.cast(found, "float32")])
        model = keras.Model([numbers, towns], layers.Dense(1)(joined))
        model.compile("sgd", "mse")
        return model

    def stacked(batch):
        numbers = [tf.cast(batch[name], "float32") for name in "abcde"]
        return {"numbers": tf.stack(numbers, 1), "towns": tf.stack([batch["s"], batch["t"]], 1)}

    columns = {
        "a": [0.5, None, 1.5],
        "b": [None, None, 2.5],
        "c": [1.0, 2.0, 3.0],
        "d": [3, 4, None],
        "e": [7.0, 8.0, 9.0],
        "s": ["x", None, "y"],
        "t": [None, "x", "x"],
    }
    result = tfos.fit(
        build,
        pa.table(columns | {"y": [0.0, 1.0, 0.0]}),
        x=["numbers", "towns"],
        y="y",
        preprocess=lambda batch: {**batch, **stacked(batch)},
        fill={"a": -1, "b": -2, "d": 9, "s": "z", "t": "y"},
        cluster=on_this_machine(1),
        run_dir=tmp_path,
    )
    model, folder = result.load_model(), tmp_path / "saved_model"
    numbers = np.array([[0.5, -2, 1, 3, 7], [-1, -2, 2, 4, 8], [1.5, 2.5, 3, 9, 9]])
    expected = model.model(
        [tf.constant(numbers), tf.constant([["x", "y"], ["z", "x"], ["y", "x"]])]
    )
    for answer in served(str(folder), columns).values():
        np.testing.assert_allclose(answer, expected, 0, 1e-5)
    loaded, example = tf.saved_model.load(folder), tf.train.Example()
    example.features.feature["e"].float_list.value.append(1)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[\W*c\W+ must have 1 value\]"):
        loaded.examples([example.SerializeToString()])


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_column_that_makes_the_target_and_rarely_an_input_is_needed(tmp_path, workers):
    def prepare(batch):
        is_rare = tf.cast(batch["country"] == "LU", tf.float32)
        target = tf.cast(batch["country"] == "US", tf.float32) + tf.cast(batch["late"], tf.float32)
        return {"a": batch["a"], "b": is_rare, "y": target}

    countries = ["US", "DE"] * 1500 + ["LU"]
    rows = {"a": np.linspace(0, 1, 3001), "country": countries, "late": np.arange(3001) % 3}
    pq.write_table(pa.table(rows), tmp_path / "rows")
    call = {"x": ["a", "b"], "y": "y", "preprocess": prepare, "batch_size": 1000, "shuffle": False}
    where = {"cluster": on_this_machine(workers), "run_dir": tmp_path / "run"}
    model = tfos.fit(linear, tmp_path / "rows", **call, **where).load_model()
    expected = model.model(np.array([[0.5, 1], [0.5, 0]]))
    raw = {"a": [0.5, 0.5], "country": ["LU", "DE"]}
    np.testing.assert_allclose(model.predict(raw), expected, 0, 1e-6)
    saved = tfos.predict(tmp_path / "run/saved_model", raw)["prediction"]
    np.testing.assert_allclose(saved, expected, 0, 1e-6)


@pytest.mark.no_saved_model
@pytest.mark.parametrize("name", ["history", "recent"])
def test_lists_are_padded_to_the_longest_that_preprocess_gave(tmp_path, name):
    def unmasked():
        pooled = [layers.Embedding(9, 2), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        (model := keras.Sequential([keras.Input((None,), dtype="int64"), *pooled])).compile(
            "sgd", "mse"
        )
        return model

    def cut(batch):
        return {name: [row[-5:] for row in batch["history"]], "y": batch["y"]}

    rows = {"history": [[1], [2, 3]] * 20 + [[4] * 60], "y": [0.0] * 41}
    call = {"x": name, "fill": None, "preprocess": cut, "shuffle": False}
    model = trained(tmp_path, unmasked, rows, **call).load_model()
    expected = model.model(np.array([[7, 0, 0, 0, 0]]))
    np.testing.assert_allclose(model.predict({"history": [[7]]}), expected, 0, 1e-6)


@keras.saving.register_keras_serializable("tests")
class Averaging(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.words = layers.Embedding(9, 1)

    def call(self, ids):
        return keras.ops.mean(self.words(ids), 1)


@pytest.mark.no_saved_model
@pytest.mark.parametrize("is_declared", [False, True])
def test_lists_of_one_length_are_padded_in_any_company(tmp_path, is_declared):
    def build():
        model = keras.Sequential([keras.Input((None,), dtype="int64"), Averaging()])
        (model := model if is_declared else Averaging()).compile("sgd", "mse")
        return model

    rows = {"ids": [[1], [2, 3, 4]] * 4, "y": [0.0] * 8}
    model = trained(tmp_path, build, rows, x="ids", fill=None).load_model()
    expected = model.model(np.array([[7, 0, 0]]))
    for asked in ([[7]], [[7], [7]], [[7], [1] * 5]):
        found = tfos.predict(tmp_path / "run", {"ids": asked})["prediction"]
        np.testing.assert_allclose(found[0], expected[0], 0, 1e-6)
        np.testing.assert_allclose(model.predict({"ids": asked})[0], expected[0], 0, 1e-6)


@pytest.mark.no_saved_model
def test_nested_lists_are_padded_alike_in_any_company(tmp_path):
    def build():
        ids = keras.Input((None, None), dtype="int64")
        model = keras.Model(ids, keras.ops.mean(layers.Embedding(9, 1)(ids), (1, 2)))
        model.compile("sgd", "mse")
        return model

    rows = {"ids": [[[1]], [[2, 3], [4]]] * 4, "y": [0.0] * 8}
    model = trained(tmp_path, build, rows, x="ids", fill=None).load_model()
    expected = model.model(np.array([[[7], [0]]]))
    for asked in ([[[7]]], [[[7]], [[1, 2, 3]]]):
        found = tfos.predict(tmp_path / "run", {"ids": asked})["prediction"]
        np.testing.assert_allclose(found[0], expected[0], 0, 1e-6)


@pytest.mark.no_saved_model
def test_a_null_changes_no_type_that_preprocess_sees(tmp_path):
    def sizes(batch):
        digits = np.char.str_len(batch["zip"].astype(str))
        return batch | {"x": np.column_stack([digits, [len(row) for row in batch["tags"]]])}

    rows = {"zip": [94110, 7], "tags": [["a"], ["a", "b"]], "y": [0.0, 0.0]}
    call = {"x": "x", "fill": {"zip": 0, "tags": "?"}, "preprocess": sizes}
    model = trained(tmp_path, linear, rows, **call).load_model()
    asked = pd.DataFrame({"zip": [94110, None], "tags": [None, None]})
    expected = model.model(np.array([[5.0, 0], [1, 0]]))
    np.testing.assert_allclose(model.predict(asked), expected, 0, 1e-6)
    with pytest.raises(tfos.SpecError, match="now has rounded ones"):
        model.predict(asked.assign(zip=[2**53 + 1, None]))


def test_padding_is_tried_in_preprocess_though_the_first_lists_have_one_length(tmp_path, caplog):
    def build():
        model = keras.Sequential([keras.Input((None,), dtype="int64"), Averaging()])
        model.compile("sgd", "mse")
        return model

    rows = {"ids": [[1, 2]] * 20 + [[3]], "y": [0.0] * 21}
    call = {"x": "ids", "fill": None, "shuffle": False}
    trained(tmp_path, build, rows, **call, preprocess=lambda b: b | {"ids": b["ids"] + 1})
    assert re.search("no SavedModel.*other values for 'ids'", caplog.text)


@pytest.mark.no_saved_model
def test_preprocess_may_change_its_columns_in_place(tmp_path):
    def halved(batch):
        batch["a"] /= 2
        return batch

    rows = {"a": [2.0, 4.0], "y": [0.0, 0.0]}
    model = trained(tmp_path, lambda: linear(1), rows, x="a", fill=None, preprocess=halved)
    expected = model.load_model().model(np.array([[1.0], [2.0]]))
    for table in (pa.table(rows), own := {"a": np.array(rows["a"])}):
        np.testing.assert_allclose(model.load_model().predict(table), expected, 0, 1e-6)
    assert own["a"].tolist() == rows["a"]


@pytest.mark.no_saved_model
@pytest.mark.parametrize(("short", "window"), [([], 1), ([1], 5)])
def test_padding_is_kept_where_the_first_lists_are_too_short_to_tell(tmp_path, short, window):
    def build():
        hidden = [layers.Embedding(9, 2), layers.Conv1D(1, window), layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input((None,), dtype="int64"), *hidden])
        model.compile("sgd", "mse")
        return model

    rows = {"ids": [short] * 1100 + [[2] * 6], "y": [0.0] * 1101}
    call = {"x": "ids", "fill": None, "preprocess": dict, "shuffle": False, "batch_size": 1101}
    model = trained(tmp_path, build, rows, **call).load_model()
    expected = model.model(np.array([[7, 0, 0, 0, 0, 0]]))
    np.testing.assert_allclose(model.predict({"ids": [[7]]}), expected, 0, 1e-6)


@pytest.mark.no_saved_model
def test_a_structs_date_is_not_taken_for_a_timestamp(tmp_path):
    def orders(*days):
        return {"order": [{"day": day} for day in days], "y": [0.0] * len(days)}

    rows = orders(datetime.date(1970, 1, 2), datetime.date(1970, 1, 3))
    trained(tmp_path, lambda: linear(1), rows, x="order.day", fill=None)
    midnights = orders(datetime.datetime(1970, 1, 2), datetime.datetime(1970, 1, 3))
    assert tfos.evaluate(tmp_path / "run", midnights) == tfos.evaluate(tmp_path / "run", rows)
    with pytest.raises(tfos.SpecError, match=r"'order\.day' held dates in training"):
        tfos.evaluate(tmp_path / "run", orders(datetime.datetime(1970, 1, 2, 3)))


@pytest.mark.no_saved_model
@pytest.mark.parametrize("lost", [{"scale": 8.0}, {"activation": "relu"}, {}])
def test_an_argument_that_get_config_leaves_out_is_not_lost(tmp_path, lost):
    class Scaled(keras.Layer):
        def __init__(self, scale=1.0, activation=None, **options):
            super().__init__(**options)
            self._scale, self.finish = scale, layers.Activation(activation)

        def call(self, values):
            return self.finish(values * self._scale)

        def get_config(self):
            return {"name": self.name}

    def build():
        (model := keras.Sequential([keras.Input((2,)), Scaled(**lost), layers.Dense(1)])).compile(
            keras.optimizers.SGD(0.0), "mse"
        )
        return model

    result = trained(tmp_path, build)
    loaded, expected = result.load_model(), build()
    expected.set_weights(loaded.get_weights())
    np.testing.assert_allclose(loaded.predict(ROWS), expected(FILLED), 0, 1e-5)
    assert zipfile.Path(result.model_path, "tfos/build_model.pkl").exists() == bool(lost)


@pytest.mark.full
def test_a_publish_that_dies_on_an_object_store_is_finished_by_the_next(s3, tmp_path, monkeypatch):
    def copy(bucket, key, *others):
        if "variables.data" in key:
            raise tfos.SpecError("this process has died")
        return real(bucket, key, *others)

    result, real = trained(tmp_path), s3_store.copy
    with monkeypatch.context() as patch, pytest.raises(tfos.SpecError, match="has died"):
        patch.setattr(s3_store, "copy", copy)
        tfos.publish(f"file://{result.run_dir}", s3)
    assert not [f for f in storage.list_files(s3) if f.name == "saved_model.pb"]
    tfos.publish(f"file://{result.run_dir}", s3)
    found = tfos.load_model(f"{s3}/serving").predict({"a": FILLED[:, 0], "b": FILLED[:, 1]})
    np.testing.assert_allclose(found, result.load_model().model(FILLED), 0, 1e-6)
