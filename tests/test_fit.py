"""Models of each kind train, and each keyword of `fit` does what it says."""

import io
import json
import os
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfos_app as tfos
from tests import models
from tests.models import as_file, as_frame, as_rdd, on_this_machine, table
from tfos_app.mnist.data import SAMPLE_DIR, load_split

pytestmark = pytest.mark.usefixtures("forked_nodes", "in_process")
full = pytest.mark.full
CLASSIFY = {"x": "features", "y": "label"}
TWO = tfos.Cluster(2)


def stop_early(patience=1):
    return keras.callbacks.EarlyStopping(
        patience=patience, min_delta=0.05, restore_best_weights=True
    )


def digits(split, count):
    images, labels = load_split(str(SAMPLE_DIR), split)
    return {"image": images[:count], "label": labels[:count]}


@full
def test_a_convolutional_model_on_data_sorted_by_label(spark, tmp_path):
    def build():
        model = keras.Sequential([keras.Input((28, 28, 1)), layers.Rescaling(1 / 255)])
        model.add(layers.Conv2D(8, 5, strides=2, activation="relu"))
        model.add(layers.BatchNormalization(momentum=0.8))
        model.add(layers.Dropout(0.2))
        model.add(layers.Flatten())
        model.add(layers.Dense(10, "softmax"))
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    class KeepWeights(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
            np.savez(tmp_path / f"weights-{rank}.npz", *self.model.get_weights())

    train = digits("train", 1500)
    by_label = {name: values[np.argsort(train["label"])] for name, values in train.items()}
    result = tfos.fit(
        *(build, as_frame(spark, by_label)),
        x="image",
        y="label",
        validation=as_rdd(spark, digits("test", 500)),
        callbacks=[stop_early(), KeepWeights(), keras.callbacks.CSVLogger(tmp_path / "log.csv")],
        cluster=TWO,
        run_dir=tmp_path / "run",
        epochs=30,
        batch_size=50,
    )
    epochs = len(result.history["loss"])
    assert 2 < epochs < 30
    assert max(result.history["val_accuracy"]) > 0.85
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 1 + epochs
    first, second = (np.load(tmp_path / f"weights-{rank}.npz") for rank in (0, 1))
    assert all((first[name] == second[name]).all() for name in first)
    model = keras.saving.load_model(result.model_path)
    images = train["image"][:5].reshape(-1, 28, 28, 1).astype("float32")
    exported = tf.saved_model.load(str(tmp_path / "run/saved_model"))
    np.testing.assert_allclose(exported.serve(images), model(images), atol=1e-5)
    assert 1 <= len(list((tmp_path / "run/checkpoints").glob("*/COMMITTED"))) <= 3
    assert json.loads((tmp_path / "run/metrics.json").read_text()) == result.history
    assert "Epoch 1/30" in next((tmp_path / "run/logs").iterdir()).read_text()


def reviews(count, seed):
    random = np.random.default_rng(seed)
    good = random.integers(0, 2, count)
    words = np.array(["film", "plot", "the", "was", "très", "cast"])
    text = [" ".join([*random.choice(words, 3), ["dull", "great"][n]]) for n in good]
    return {
        "text": np.array(text),
        "city": random.choice(["Oslo", "Lima", "北京"], count),
        "age": random.normal(40, 10, count),
        "good": good,
    }


def text_model():
    text, city = keras.Input((), dtype="string"), keras.Input((1,), dtype="string")
    age = keras.Input((1,))
    tokens = layers.TextVectorization(20, output_sequence_length=4, name="words")(text)
    parts = [
        layers.GlobalAveragePooling1D()(layers.Embedding(20, 4)(tokens)),
        layers.Normalization(name="ages")(age),
        layers.Flatten()(layers.Embedding(5, 2)(layers.StringLookup(name="cities")(city))),
        layers.Discretization(num_bins=2, output_mode="one_hot", name="halves")(age),
    ]
    model = keras.Model([text, city, age], layers.Dense(1, "sigmoid")(layers.Concatenate()(parts)))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy", "auc"])
    return model


@full
def test_a_text_model_adapts_and_trains_asynchronously_with_an_evaluator(spark, tmp_path):
    train, call = reviews(300, 0), {"x": ["text", "city", "age"], "y": "good"}
    validation = as_frame(spark, reviews(80, 1))
    result = tfos.fit(
        *(text_model, as_frame(spark, train)),
        **call,
        adapt=True,
        validation=validation,
        callbacks=[stop_early()],
        cluster=tfos.Cluster(2, ps=1, evaluator=True),
        run_dir=tmp_path,
        epochs=20,
        keep_checkpoints=1,
    )
    assert len(result.history["loss"]) < 20
    assert result.history["val_accuracy"][-1] == 1
    scored = [scores["loss"] for scores in result.evaluations.values()]
    np.testing.assert_allclose(scored, result.history["val_loss"], rtol=1e-4)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1
    model, reference = result.load_model(), layers.TextVectorization(20)
    reference.adapt(train["text"].tolist())
    assert model.get_layer("words").get_vocabulary() == reference.get_vocabulary()
    assert set(model.get_layer("cities").get_vocabulary()[1:]) == set(train["city"])
    moments = model.get_layer("ages").get_weights()[:2]
    np.testing.assert_allclose(moments, [[train["age"].mean()], [train["age"].var()]], rtol=1e-5)
    assert model.get_layer("halves").bin_boundaries == [
        pytest.approx(np.median(train["age"]), abs=1)
    ]
    assert tfos.evaluate(result.model_path, validation, **call)["accuracy"] == 1


@full
def test_fine_tuning_keeps_the_vocabulary_and_not_the_optimizer(tmp_path):
    old, new = reviews(100, 0), reviews(100, 1)
    source = text_model()
    source.get_layer("words").adapt(["great great dull other words"])
    source.get_layer("cities").adapt(["Rome"])
    source.get_layer("ages").adapt(old["age"][:, None])
    source.get_layer("halves").adapt(old["age"])
    source.optimizer.build(source.trainable_weights)
    source.save(tmp_path / "old.keras")

    def build():
        model = text_model()
        model.optimizer.learning_rate = 0.0
        return model

    tuned = tfos.fit(
        *(build, as_file(tmp_path / "rows", new)),
        x=["text", "city", "age"],
        y="good",
        initial_weights=tmp_path / "old.keras",
        adapt=True,
        cluster=on_this_machine(),
        run_dir=tmp_path / "run",
    ).load_model()
    models.assert_same_weights(tuned, source)
    before, after = (each.get_layer("words").get_vocabulary() for each in (source, tuned))
    assert after[: len(before)] == before and "très" in after
    assert tuned.get_layer("halves").bin_boundaries == source.get_layer("halves").bin_boundaries


@full
@pytest.mark.extra
def test_two_inputs_and_two_outputs_on_several_asynchronous_ps(spark, tmp_path):
    result = tfos.fit(
        *(models.everything, as_frame(spark, table(400))),
        **models.EVERYTHING,
        validation=as_frame(spark, table(100, seed=1)),
        callbacks=[stop_early()],
        cluster=tfos.Cluster(2, ps=2, shared_memory=False),
        run_dir=tmp_path,
        epochs=40,
        batch_size=20,
    )
    assert len(result.history["loss"]) < 40
    assert result.history["val_tags_accuracy"][-1] > 0.95
    assert result.history["val_amount_mae"][-1] < 0.7
    rows = spark.createDataFrame(as_rdd(spark, table(4)))
    first = tfos.predict(result.model_path, rows, x=models.EVERYTHING["x"]).first().prediction
    assert (np.shape(first.tags), np.shape(first.amount)) == ((5, 3), (1,))


@full
def test_preprocess_runs_once_and_again_in_predict(spark, tmp_path):
    columns, blobs = table(60), []
    for row in columns["features"]:
        np.save(buffer := io.BytesIO(), row)
        blobs.append(buffer.getvalue())
    frame = spark.createDataFrame(
        zip(blobs, columns["label"].tolist(), strict=True), "blob binary, label int"
    )

    def counted(batch):
        with open(tmp_path / "decoded", "ab") as file:
            file.write(b"." * list(batch["blob"]).count(blobs[-1]))
        features = [np.load(io.BytesIO(blob)) for blob in batch["blob"]]
        return {"features": features, "label": batch["label"]}

    def note_the_end(logs):
        with open(tmp_path / "decoded", "ab") as file:
            file.write(b"|")

    options = {**CLASSIFY, "epochs": 3, "batch_size": 16}
    result = tfos.fit(
        *(models.classifier, frame),
        **options,
        callbacks=[keras.callbacks.LambdaCallback(on_train_end=note_the_end)],
        preprocess=counted,
        shuffle=False,
        cluster=TWO,
        run_dir=tmp_path / "run",
    )
    # Afterwards, the export tries which columns it needs.
    assert (tmp_path / "decoded").read_text().startswith(".|")
    expected = models.one_process(models.classifier, columns, **options)
    models.assert_same_weights(keras.saving.load_model(result.model_path), expected, 1e-5)
    scored = tfos.predict(result.model_path, frame.drop("label")).collect()
    np.testing.assert_allclose(
        [row.prediction for row in scored], expected(columns["features"]), atol=1e-5
    )


@full
def test_every_source_and_partitioning_gives_the_same_weights(spark, tmp_path):
    columns = {name: table(90)[name] for name in CLASSIFY.values()}
    frame = as_frame(spark, columns)
    tfos.write_tfrecords(frame.coalesce(1), tmp_path / "records")
    frame.repartition(5).write.parquet(str(tmp_path / "parquet"))
    sources = [
        as_rdd(spark, columns, [0, 89, 1]),
        frame.repartition(7),
        tmp_path / "records",
        tmp_path / "parquet",
    ]
    trained = [
        tfos.fit(
            models.with_dropout,
            source,
            **CLASSIFY,
            cluster=TWO,
            run_dir=tmp_path / f"run{n}",
            epochs=2,
        ).load_model()
        for n, source in enumerate(sources)
    ]
    for model in trained[1:]:
        models.assert_same_weights(model, trained[0])


@full
def test_a_batch_hook_sees_every_step_and_can_stop_one_worker_for_all(tmp_path):
    class StopOnTheSecondWorker(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
            with open(tmp_path / f"steps-{rank}", "a") as file:
                print(batch, logs["loss"], file=file)
            self.model.stop_training = rank == 1 and batch == 2

    result = tfos.fit(
        *(models.classifier, as_file(tmp_path / "rows", table(80))),
        **CLASSIFY,
        callbacks=[StopOnTheSecondWorker()],
        cluster=on_this_machine(),
        run_dir=tmp_path / "run",
        epochs=5,
        batch_size=8,
    )
    steps = (tmp_path / "steps-0").read_text()
    assert steps == (tmp_path / "steps-1").read_text()
    assert [line.split()[0] for line in steps.splitlines()] == ["0", "1", "2"]
    assert int(result.load_model().optimizer.iterations) == 3


@full
def test_a_custom_step_that_only_returns_its_loss(tmp_path):
    class Plain(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(data[0])[:, 0] - data[1]))
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"loss": loss, "root": tf.sqrt(loss)}

    def build():
        model = Plain([keras.Input((6,)), layers.Dense(1)])
        model.compile("sgd")
        return model

    call = {"x": "features", "y": "amount", "epochs": 2, "batch_size": 10}
    rows = as_file(tmp_path / "rows", table(40))
    options = call | {"shuffle": False, "cluster": on_this_machine(), "run_dir": tmp_path}
    with pytest.raises(tfos.SpecError, match=r"the log 'root'(?s:.*)per_worker=True"):
        tfos.fit(build, rows, **options)
    result = tfos.fit(build, rows, **options, per_worker=True)
    expected = models.one_process(build, table(40), **call).history.history
    np.testing.assert_allclose(result.history["loss"], expected["loss"], rtol=1e-4)


@full
def test_a_ps_is_refused_where_the_step_assigns_to_weights(tmp_path):
    def build():
        return models.classifier(None, layers.SpectralNormalization(layers.Dense(4)))

    with pytest.raises(tfos.SpecError, match=r"assigns to .*kernel outside its optimizer"):
        tfos.fit(
            build,
            as_file(tmp_path / "rows", table(8)),
            **CLASSIFY,
            cluster=on_this_machine(1, ps=1),
            run_dir=tmp_path,
        )


def uncompiled():
    return keras.Sequential([keras.Input((6,)), layers.Dense(3)])


class Opaque(layers.Layer):
    def __init__(self, lock):
        super().__init__()

    def call(self, inputs):
        return inputs


@full
def test_a_layer_whose_arguments_cannot_be_saved_trains_and_loads(tmp_path):
    def build():
        return models.classifier(None, Opaque(threading.Lock()))

    rows, call = as_file(tmp_path / "rows", table(8)), CLASSIFY | {"batch_size": 4}
    result = tfos.fit(
        build, rows, **call, shuffle=False, cluster=on_this_machine(1), run_dir=tmp_path
    )
    models.assert_same_weights(
        result.load_model(), models.one_process(build, table(8), **call), 1e-5
    )


@pytest.mark.parametrize(
    ("build", "x", "message"),
    [
        (models.classifier, "tokens", r"column 'tokens' has shape \(5,\), .* takes \(6,\)"),
        pytest.param(uncompiled, "features", "must call model.compile", marks=full),
        pytest.param(
            lambda: models.classifier(run_eagerly=True), "features", "run_eagerly", marks=full
        ),
    ],
)
def test_a_model_that_cannot_work_is_refused_by_name(tmp_path, build, x, message):
    with pytest.raises(tfos.SpecError, match=message):
        tfos.fit(
            build,
            as_file(tmp_path / "rows", table(8)),
            x=x,
            y="label",
            cluster=on_this_machine(1),
            run_dir=tmp_path,
        )
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "featurs"}, "no column 'featurs'.*Did you mean 'features'"),
        ({"x": 3}, "x must be a column's name"),
        ({"epochs": 0}, "epochs must be a whole number"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"sync": False}, "needs a parameter server"),
        ({"cluster": 2}, r"Cluster\(workers=2\)"),
        ({"cluster": tfos.Cluster(1, evaluator=True)}, "pass validation"),
        ({"cluster": tfos.Cluster(1, gpus=2)}, "one GPU for each worker"),
        ({"class_weight": {0: 1}, "sample_weight": "weight"}, "not both"),
        ({"initial_weights": "/no/such.keras"}, "does not exist"),
        ({"callbacks": [print]}, "must be Keras callbacks"),
        ({"validation": [1, 2]}, "must be a Spark or pandas DataFrame"),
        ({"validation": "/no/such/folder"}, "does not exist"),
    ],
)
def test_a_bad_call_starts_nothing(spark, tmp_path, options, message):
    frame = spark.createDataFrame(
        [([0.0] * 6, 1, 1.0)], "features array<float>, label int, weight float"
    )
    with pytest.raises(tfos.SpecError, match=message):
        tfos.fit(
            models.classifier, frame, **CLASSIFY | {"cluster": TWO, "run_dir": tmp_path} | options
        )
    assert not list(tmp_path.iterdir())


def test_a_model_in_place_of_its_builder_is_refused(spark):
    with pytest.raises(tfos.SpecError, match="must be a function that returns"):
        tfos.fit(models.classifier(), "data", **CLASSIFY, cluster=TWO)
