"""Large and dynamic tables in `fit` equal one process, wherever their rows are."""

import json
import os
import re
import runpy
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import tfos_app as tfos
from tests import models, recommenders
from tests.commands import ROOT
from tests.models import as_file, assert_equals_keras, on_this_machine
from tests.recommenders import CALL, ITEMS, clicks, two_tables

pytestmark = pytest.mark.usefixtures("forked_nodes")
full = pytest.mark.full


def equals_keras(folder, build, cluster, rows=45, **options):
    call = CALL | {"epochs": 2, "batch_size": 11, "sync": True} | options
    return assert_equals_keras(None, folder, build, clicks(rows), cluster, **call)


def owners_in(run_dir):
    """The number of owners that wrote the newest checkpoint."""
    marker = max(run_dir.glob("checkpoints/*/COMMITTED"))
    return len({name.rpartition("-")[2] for name in json.loads(marker.read_text())["rows"]})


@pytest.mark.full
def test_workers_share_the_tables(tmp_path):
    equals_keras(tmp_path, recommenders.stock, tfos.Cluster(2), validation=clicks(15, 1))
    assert owners_in(tmp_path) == 2


@full
@pytest.mark.parametrize(
    "cluster",
    [
        pytest.param(tfos.Cluster(3), id="workers", marks=pytest.mark.extra),
        pytest.param(tfos.Cluster(2, ps=2), id="ps"),
    ],
)
def test_a_dynamic_table_beside_a_stock_one_under_xla(tmp_path, cluster):
    def build():
        model = recommenders.mixed()
        if "TF_CONFIG" in os.environ:
            model._jit_compile, vars(model)["_tfos_auto_jit"] = True, False
        return model

    equals_keras(tmp_path, build, cluster)
    assert owners_in(tmp_path) == (cluster.ps or cluster.workers)
    assert json.loads((tmp_path / "result.json").read_text())["xla"] is True


def decaying_all_but_tables():
    optimizer = optimizers.SGD(0.3, weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["embeddings"])
    return two_tables(optimizer)


def regularized():
    table = layers.Embedding(ITEMS, 8, mask_zero=True, embeddings_regularizer="l2")
    return two_tables(optimizers.Adagrad(0.3), items=table)


def pretrained_and_frozen():
    vectors = np.random.default_rng(0).normal(size=(ITEMS, 8))
    table = layers.Embedding(ITEMS, 8, mask_zero=True, weights=[vectors], trainable=False)
    return two_tables(optimizers.Adagrad(0.3), items=table)


@full
@pytest.mark.parametrize(
    ("build", "ps", "owners"),
    [
        pytest.param(lambda: two_tables(optimizers.AdamW(0.02, 0.1)), 2, 2, id="AdamW"),
        pytest.param(decaying_all_but_tables, 0, 2, id="decay elsewhere", marks=pytest.mark.extra),
        pytest.param(
            lambda: two_tables(optimizers.Adagrad(0.3, global_clipnorm=0.05)), 0, 0, id="clipping"
        ),
        pytest.param(regularized, 1, 0, id="regularizer", marks=pytest.mark.extra),
        pytest.param(pretrained_and_frozen, 2, 2, id="frozen", marks=pytest.mark.extra),
    ],
)
def test_a_table_has_owners_only_where_that_is_exact(tmp_path, build, ps, owners):
    equals_keras(tmp_path, build, tfos.Cluster(2, ps=ps))
    assert owners_in(tmp_path) == owners


class Factors(keras.Model):
    """Nothing but tables, built by its first step, with one lookup that follows from another."""

    def __init__(self, **options):
        super().__init__(**options)
        self.users, self.items = layers.Embedding(9, 8), layers.Embedding(ITEMS, 8)

    def call(self, inputs):
        user = self.users(inputs[0])
        favourite = self.items(keras.ops.argmax(user, -1))
        return keras.ops.sum(user * (self.items(inputs[1]) + favourite), -1)


@full
@pytest.mark.parametrize("ps", [pytest.param(0, marks=pytest.mark.extra), 2])
def test_a_model_of_tables_alone(tmp_path, ps):
    def build():
        model = Factors()
        model([np.zeros(1, int)] * 2)
        model.compile(optimizers.SGD(optimizers.schedules.ExponentialDecay(2.0, 1, 0.9)), "mse")
        return model

    equals_keras(tmp_path, build, tfos.Cluster(2, ps=ps), x=["user", "item"])
    assert owners_in(tmp_path) == 2


class Alternating(keras.Model):
    """Each half is updated after a pass that has seen the other's update."""

    def __init__(self, **options):
        super().__init__(**options)
        self.items, self.wide = layers.Embedding(ITEMS, 8), layers.Dense(1500, "tanh")
        self.square, self.head = layers.Dense(1500, "tanh"), layers.Dense(1)
        self.second = optimizers.SGD(0.002)
        self.items.build()

    def call(self, ids):
        return self.head(self.square(self.wide(self.items(ids) * 20)))[:, 0]

    def train_step(self, data):
        first = [*self.items.weights, *self.square.weights]
        for optimizer, half in ((self.optimizer, first), (self.second, self.head.weights)):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
            optimizer.apply(tape.gradient(loss, half), half)
        return {"error": loss}


@full
def test_a_step_sees_its_own_updates(tmp_path):
    def build():
        (model := Alternating())(np.zeros(1, int))
        model.compile(optimizers.SGD(0.02))
        return model

    equals_keras(tmp_path, build, tfos.Cluster(2, ps=2), 22, x="item", epochs=1)
    assert owners_in(tmp_path) == 2


@full
def test_weights_outside_the_model_and_lookups_in_a_kept_graph_stay_with_tensorflow(tmp_path):
    def build():
        teacher = keras.Sequential([keras.Input((8,)), layers.Dense(1500), layers.Dense(1500)])
        look_up = tf.function(lambda table, ids: table(ids))

        class Student(keras.Model):
            def __init__(self):
                super().__init__()
                self.items = layers.Embedding(ITEMS, 8)
                self.items.build()

            def call(self, ids):
                return look_up(self.items, ids)

        (model := Student()).predict_on_batch(np.zeros(1, np.int64))
        model.compile("sgd", lambda y, rows: tf.square(tf.reduce_sum(teacher(rows), -1) - y))
        return model

    equals_keras(tmp_path, build, tfos.Cluster(1, ps=1), 22, x="item", epochs=1)
    assert owners_in(tmp_path) == 0


class Shrinking(keras.callbacks.Callback):
    """Reads the table in each way, and changes it."""

    def on_train_begin(self, logs=None):
        self.table = self.model.get_layer("items").embeddings
        self.size = tf.function(lambda: tf.reduce_sum(tf.abs(self.table[:200])))

    def on_epoch_end(self, epoch, logs):
        logs["size"] = float(self.size())
        self.table.assign(self.table * 0.5)
        rows = clicks(4)
        logs["score"] = float(self.model.predict_on_batch(models.pick(rows, CALL["x"])).sum())


@full
def test_callbacks_read_and_change_the_tables(tmp_path):
    best = keras.callbacks.EarlyStopping("size", patience=9, mode="max", restore_best_weights=True)
    equals_keras(
        tmp_path, recommenders.mixed, tfos.Cluster(2), epochs=3, callbacks=[Shrinking(), best]
    )


@full
def test_lists_of_any_length_and_strings(tmp_path):
    def build():
        words = keras.Input((None,), dtype="string")
        rows = tfos.DynamicEmbedding(4, mask_zero=True)(words)
        model = keras.Model(words, layers.Dense(1)(layers.GRU(3)(rows)))
        model.compile(optimizers.Adagrad(0.3), "mse")
        return model

    columns = clicks(24)
    padded = np.where(columns["seen"], columns["seen"].astype(str), "")
    lists = np.array([[word for word in row if word] for row in padded.tolist()], object)
    call = {"x": "seen", "y": "liked", "batch_size": 8, "epochs": 2}
    expected = models.one_process(build, columns | {"seen": tf.constant(padded)}, **call)
    rows = as_file(tmp_path / "rows", columns | {"seen": lists})
    result = tfos.fit(
        build, rows, **call, shuffle=False, cluster=on_this_machine(), run_dir=tmp_path
    )
    asked = tf.constant(padded)
    np.testing.assert_allclose(result.load_model()(asked), expected(asked), 0, 1e-5)
    served = tf.saved_model.load(tmp_path / "saved_model")
    np.testing.assert_allclose(served.serve(asked), expected(asked), 0, 1e-5)


@full
def test_asynchronous_workers_learn_and_an_evaluator_scores_them(tmp_path):
    def build():
        users = tfos.DynamicEmbedding(4, max_rows=50)
        return two_tables(tfos.LazyAdam(0.05), users, metrics=["accuracy"])

    held_out = as_file(tmp_path / "held-out", clicks(200, 1))
    result = tfos.fit(
        *(build, as_file(tmp_path / "rows", clicks(3000))),
        **CALL,
        validation=held_out,
        epochs=3,
        cluster=on_this_machine(ps=2, evaluator=True),
        run_dir=tmp_path / "run",
    )
    scores = tfos.evaluate(result.model_path, held_out)
    assert scores["accuracy"] > 0.95 and owners_in(tmp_path / "run") == 2
    assert result.evaluations[max(result.evaluations)] == pytest.approx(scores, 1e-4)
    assert result.history["val_loss"][-1] == pytest.approx(scores["loss"], 1e-4)


@full
def test_adam_on_a_large_table_gets_a_hint_and_a_bad_id_an_error(tmp_path, caplog):
    def train(optimizer, rows, **options):
        def build():
            return two_tables(optimizer, items=layers.Embedding(1 << 19, 8))

        given = as_file(tmp_path / f"{optimizer}-rows", rows)
        tfos.fit(build, given, **CALL, cluster=on_this_machine(1), run_dir=tmp_path / optimizer)

    train("adam", clicks(8))
    assert "has 524,288 rows, and each step passes over all of it" in caplog.text
    with pytest.raises(tfos.JobFailed, match=r"id 600000 is outside .* 524288 rows"):
        train("adagrad", clicks(8) | {"item": np.full(8, 600_000)})


@full
def test_the_recommender(spark, tmp_path, monkeypatch, capsys):
    made_up = runpy.run_path(str(ROOT / "data_prep/clicks_data_setup.py"))["clicks"]
    made_up(spark, 90_000).write.parquet(table := f"file://{tmp_path}/clicks")
    monkeypatch.setattr(sys, "argv", ["job", "--table", table, "--output", f"file://{tmp_path}"])
    job = runpy.run_path(str(ROOT / "jobs/recommender.py"))
    job["train_and_recommend"](spark, job["parse_args"]())
    shown = capsys.readouterr().out
    assert min(map(float, re.findall(r"AUC on day [23]: ([\d.]+)", shown))) > 0.85
    assert len(re.findall(r"\| *user-\d+\|", shown)) == 9
