"""Small models and data for the training tests, and one-process Keras to compare with."""

import json
from dataclasses import replace

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from keras import layers

import tfos_app as tfos
from tfos_app.models.saving.stored_code import PYTHON_RELEASE, copy_members
from tfos_app.system.pickling import dumps_with_source


def table(rows, seed=0):
    random = np.random.default_rng(seed)
    features = random.normal(size=(rows, 6)).astype("float32")
    lengths = random.integers(1, 6, size=(rows, 1))
    tokens = random.integers(1, 12, size=(rows, 5)) * (np.arange(5) < lengths)
    return {
        "features": features,
        "label": features[:, :3].argmax(1),
        "amount": features.sum(1),
        "tokens": tokens,
        "tags": tokens % 3,
        "weight": random.uniform(0.1, 3, rows).astype("float32"),
    }


def as_rdd(spark, columns, sizes=None):
    """The rows in order, in partitions of the given sizes."""
    count = len(next(iter(columns.values())))
    rows = [{name: values[n].tolist() for name, values in columns.items()} for n in range(count)]
    ends = np.cumsum(sizes or [count // 2, count - count // 2])
    assert ends[-1] == count
    parts = [
        rows[end - size : end] for end, size in zip(ends, np.diff(ends, prepend=0), strict=True)
    ]
    return spark.sparkContext.parallelize(parts, len(parts)).flatMap(lambda part: part)


def as_frame(spark, columns, sizes=None):
    return spark.createDataFrame(as_rdd(spark, columns, sizes))


def as_file(path, columns):
    """For the Local launcher, which needs no JVM."""
    pq.write_table(pa.table({name: values.tolist() for name, values in columns.items()}), path)
    return path


def on_this_machine(workers=2, **options):
    return tfos.Cluster(workers, launcher=tfos.Local(), **options)


def pick(columns, names):
    if names is None or isinstance(names, str):
        return names and columns[names]
    if isinstance(names, dict):
        return {key: columns[name] for key, name in names.items()}
    return [columns[name] for name in names]


def one_process(build, columns, *, x, y=None, sample_weight=None, validation=None, **options):
    """What plain Keras makes of the same batches."""
    keras.utils.set_random_seed(0)
    model = build()
    if validation:
        options["validation_data"] = tuple(pick(validation, n) for n in (x, y, sample_weight) if n)
    arrays = pick(columns, x), pick(columns, y)
    weights = pick(columns, sample_weight)
    model.fit(*arrays, sample_weight=weights, shuffle=False, verbose=0, **options)
    return model


def assert_equals_keras(spark, run_dir, build, columns, cluster, *, sizes=None, **options):
    """With no `spark`, the rows are in files and the nodes on this machine."""
    ours = {name: options.pop(name) for name in ("sync",) if name in options}
    expected = one_process(build, columns, **options)
    rows = as_rdd(spark, columns, sizes) if spark else as_file(run_dir / "rows", columns)
    if held_out := options.get("validation"):
        options["validation"] = (
            as_rdd(spark, held_out) if spark else as_file(run_dir / "held-out", held_out)
        )
    result = tfos.fit(
        build,
        rows,
        cluster=cluster if spark else replace(cluster, launcher=tfos.Local()),
        run_dir=run_dir,
        shuffle=False,
        **options,
        **ours,
    )
    assert result.attempts == 1
    assert_same_weights(result.load_model(), expected, 1e-5)
    assert result.history.keys() == expected.history.history.keys()
    for name, values in expected.history.history.items():
        np.testing.assert_allclose(result.history[name], values, 1e-4, 1e-5, err_msg=name)
    return result


def assert_same_weights(model, expected, tolerance=0):
    for got, wanted in zip(model.weights, expected.weights, strict=True):
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), 0, tolerance, err_msg=wanted.path)


def classifier(optimizer=None, *extra_layers, **compile_options):
    model = keras.Sequential(
        [
            keras.Input((6,)),
            layers.Dense(8, "tanh", kernel_regularizer=keras.regularizers.L2(0.01)),
            *extra_layers,
            layers.Dense(3, "softmax"),
        ]
    )
    options = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    model.compile(optimizer or keras.optimizers.Adam(0.01), **options | compile_options)
    return model


def with_dropout():
    return classifier(None, layers.BatchNormalization(), layers.Dropout(0.3))


def everything():
    """Two inputs and two outputs, an embedding, a mask, a summed loss and regularizers."""
    features = keras.Input((6,), name="features")
    tokens = keras.Input((5,), dtype="int32", name="tokens")
    embedded = layers.Embedding(12, 4, mask_zero=True)(tokens)
    tags = layers.Dense(3, "softmax", name="tags")(embedded)
    joined = layers.Concatenate()([features, layers.GlobalAveragePooling1D()(embedded)])
    hidden = layers.Dense(8, "tanh", kernel_regularizer="l2", activity_regularizer="l1")(joined)
    outputs = {"tags": tags, "amount": layers.Dense(1, name="amount")(hidden)}
    model = keras.Model({"features": features, "tokens": tokens}, outputs)
    model.compile(
        keras.optimizers.Adam(0.01),
        {"tags": "sparse_categorical_crossentropy", "amount": keras.losses.Huber(reduction="sum")},
        loss_weights={"tags": 1.0, "amount": 0.1},
        metrics={"tags": ["accuracy"], "amount": ["mae"]},
    )
    return model


EVERYTHING = {
    "x": {"features": "features", "tokens": "tokens"},
    "y": {"tags": "tags", "amount": "amount"},
}


class TwoOptimizers(keras.Model):
    """A custom step that updates each half with its own optimizer."""

    def __init__(self, **options):
        super().__init__(**options)
        self.body, self.head = layers.Dense(8, "tanh"), layers.Dense(1)
        self.head_optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
        self.error = keras.metrics.Mean("error")

    def build(self, shape):
        self.body.build(shape)
        self.head.build((None, 8))

    def call(self, features):
        return self.head(self.body(features))[:, 0]

    def train_step(self, data):
        features, amount = data
        for optimizer, half in ((self.optimizer, self.body), (self.head_optimizer, self.head)):
            with tf.GradientTape() as tape:
                errors = tf.square(self(features) - amount)
                loss = tf.reduce_mean(errors)
            optimizer.apply(tape.gradient(loss, half.trainable_weights), half.trainable_weights)
        self.error.update_state(errors)
        return {"error": self.error.result()}

    def test_step(self, data):
        self.error.update_state(tf.square(self(data[0]) - data[1]))
        return {"error": self.error.result()}


def two_optimizers():
    model = TwoOptimizers()
    model.build((None, 6))
    model.compile(keras.optimizers.Adam(0.01))
    return model


def attach_as_the_first_release(file, preprocess, columns):
    """Its manifest named the columns that the function got."""
    manifest = {"format": 1, "python": PYTHON_RELEASE, "columns": columns, "targets": {}}
    members = {"json": json.dumps(manifest), "pkl": dumps_with_source(preprocess)}
    copy_members({f"tfos/preprocess.{end}": data for end, data in members.items()}, file)
