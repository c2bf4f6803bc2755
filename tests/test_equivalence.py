"""Synchronous training equals one-process Keras on the same batches."""

import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfos_app as tfos
from tests import models
from tests.models import as_file, assert_equals_keras, on_this_machine, table
from tests.sessions import session

pytestmark = [pytest.mark.usefixtures("forked_nodes"), pytest.mark.no_saved_model]
full = pytest.mark.full
CLASSIFY = {"x": "features", "y": "label"}
TWO = tfos.Cluster(2)
MODES = [
    pytest.param(TWO, id="all-reduce, shared memory"),
    pytest.param(tfos.Cluster(2, shared_memory=False), id="all-reduce, links", marks=full),
    pytest.param(tfos.Cluster(2, ps=1), id="ps, shared memory", marks=full),
    pytest.param(tfos.Cluster(2, ps=2, shared_memory=False), id="two ps, links", marks=full),
]


def now_and_then(mode):
    return pytest.param(*mode.values, id=mode.id, marks=pytest.mark.extra)


@pytest.mark.parametrize("cluster", MODES)
def test_uneven_and_empty_partitions(request, tmp_path, cluster):
    # The exchange does not depend on the launcher, so two modes are enough on Spark.
    spark = request.getfixturevalue("spark") if cluster.shared_memory else None
    assert_equals_keras(
        *(spark, tmp_path, models.everything, table(100), cluster),
        sizes=[89, 0, 11, 0],
        sync=True,
        epochs=2,
        batch_size=10,
        **models.EVERYTHING,
    )


@full
@pytest.mark.parametrize("cluster", [MODES[0], *map(now_and_then, MODES[1:3]), MODES[3]])
def test_fewer_rows_than_workers(tmp_path, cluster):
    assert_equals_keras(
        *(None, tmp_path, models.everything, table(1), cluster),
        sync=True,
        epochs=3,
        batch_size=4,
        **models.EVERYTHING,
    )


@full
def test_a_ps_rounds_alike_on_the_workers_host_and_over_links(tmp_path):
    def build():
        model = models.with_dropout()
        model.compile(keras.optimizers.Adagrad(0.3), model.loss)
        return model

    def weights(shared_memory):
        cluster = tfos.Cluster(2, 1, launcher=tfos.Local(), shared_memory=shared_memory)
        where = {"cluster": cluster, "run_dir": tmp_path / str(shared_memory)}
        result = tfos.fit(build, table(96), **CLASSIFY, epochs=2, batch_size=16, sync=True, **where)
        return result.load_model().get_weights()

    np.testing.assert_equal(weights(True), weights(False))


@full
@pytest.mark.extra
def test_sixteen_nodes(tmp_path):
    assert_equals_keras(
        *(session("local[14]"), tmp_path, models.everything, table(100), tfos.Cluster(14, ps=2)),
        sync=True,
        epochs=2,
        batch_size=20,
        **models.EVERYTHING,
    )


@full
@pytest.mark.parametrize("shared_memory", [pytest.param(True, marks=pytest.mark.extra), False])
def test_five_workers(tmp_path, caplog, shared_memory):
    caplog.set_level("INFO", "tfos_app")
    cluster = tfos.Cluster(5, shared_memory=shared_memory)
    assert_equals_keras(
        None, tmp_path, models.everything, table(48), cluster, batch_size=12, **models.EVERYTHING
    )
    assert f"{4 * shared_memory} join another in the native kernel" in caplog.text


@full
def test_shuffled_batches_under_xla(tmp_path):
    # A row's weight is its number, which shows each worker's batches to `augment`.
    columns = table(45) | {"weight": np.arange(45, dtype="float32")}

    def note_rows(batch):
        with open(tmp_path / f"seen-{os.getpid()}", "a") as file:
            print(*batch["weight"].astype(int), file=file)
        return batch

    def build():
        return models.classifier(jit_compile=True)

    result = tfos.fit(
        *(build, as_file(tmp_path / "rows", columns)),
        **CLASSIFY,
        sample_weight="weight",
        cluster=on_this_machine(),
        run_dir=tmp_path / "run",
        epochs=2,
        batch_size=10,
        augment=note_rows,
    )
    # The first line is the row that the model is traced with.
    by_worker = [path.read_text().splitlines()[1:] for path in tmp_path.glob("seen-*")]
    batches = [[*map(int, f"{a} {b}".split())] for a, b in zip(*by_worker, strict=True)]
    assert [len(batch) for batch in batches] == [10, 10, 10, 10, 5] * 2
    epochs = [np.concatenate(batches[:5]).tolist(), np.concatenate(batches[5:]).tolist()]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(45))
    assert epochs[0] != epochs[1]
    keras.utils.set_random_seed(0)
    expected = models.classifier()
    for rows in batches:
        expected.train_on_batch(*(columns[name][rows] for name in ("features", "label", "weight")))
    models.assert_same_weights(result.load_model(), expected, 1e-5)
    assert json.loads((tmp_path / "run/result.json").read_text())["xla"] is True


class TestTraps:
    """Each case is far from Keras when gradients are simply averaged by rows."""

    def test_clipping_sees_the_summed_gradient(self, tmp_path):
        def build():
            return models.classifier(keras.optimizers.SGD(0.5, global_clipnorm=0.1))

        assert_equals_keras(
            *(None, tmp_path, build, table(40), TWO),
            **CLASSIFY,
            epochs=3,
            batch_size=8,
            class_weight={0: 3.0, 2: 0.5},
            validation=table(21, seed=1),
            callbacks=[keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.7)],
        )

    @full
    def test_an_embedding_stays_sparse_under_adam(self, tmp_path):
        def build():
            pooled = [layers.Embedding(12, 4), layers.GlobalAveragePooling1D(), layers.Dense(1)]
            model = keras.Sequential([keras.Input((5,), dtype="int32"), *pooled])
            model.compile(keras.optimizers.Adam(0.05), "mse")
            return model

        assert_equals_keras(
            None, tmp_path, build, table(40), TWO, x="tokens", y="amount", batch_size=8
        )

    @full
    def test_batch_normalization_on_a_worker_with_no_rows(self, tmp_path):
        def build():
            return models.classifier(None, layers.BatchNormalization(momentum=0.5))

        # With one row, one worker has every batch to itself and the other has none.
        assert_equals_keras(
            None, tmp_path, build, table(1), TWO, **CLASSIFY, epochs=3, batch_size=4
        )

    @full
    def test_a_summed_loss_counts_regularizers_once(self, tmp_path):
        def build():
            loss = keras.losses.SparseCategoricalCrossentropy(reduction="sum")
            return models.classifier(keras.optimizers.SGD(0.02), loss=loss)

        assert_equals_keras(None, tmp_path, build, table(40), TWO, **CLASSIFY, batch_size=8)

    @full
    def test_a_masked_loss_is_weighted_by_unmasked_elements(self, tmp_path):
        def build():
            tagger = [layers.Embedding(12, 4, mask_zero=True), layers.Dense(4, "tanh")]
            tokens = keras.Input((5,), dtype="int32")
            model = keras.Sequential([tokens, *tagger, layers.Dense(3, "softmax")])
            model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
            return model

        assert_equals_keras(
            None, tmp_path, build, table(40), TWO, x="tokens", y="tags", batch_size=8
        )


@full
@pytest.mark.parametrize("cluster", [TWO, tfos.Cluster(2, ps=2)])
def test_a_custom_step_with_two_optimizers(tmp_path, cluster):
    result = assert_equals_keras(
        *(None, tmp_path, models.two_optimizers, table(40), cluster),
        x="features",
        y="amount",
        sync=True,
        epochs=3,
        batch_size=8,
        validation=table(15, seed=1),
        callbacks=[keras.callbacks.EarlyStopping("val_error", mode="min", min_delta=100)],
    )
    assert len(result.history["val_error"]) == 2


@full
@pytest.mark.parametrize("ps", [0, 2])
def test_an_optimizer_that_branches_and_needs_all_its_weights(tmp_path, caplog, ps):
    def build():
        if "TF_CONFIG" in os.environ and ps:
            tf.config.experimental.enable_op_determinism()
        options = {"global_clipnorm": 0.2, "use_ema": True, "gradient_accumulation_steps": 2}
        inner = keras.optimizers.AdamW(0.02, **options)
        loss = keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
        return models.classifier(keras.optimizers.LossScaleOptimizer(inner, 8.0, 3), loss=loss)

    assert_equals_keras(
        *(None, tmp_path, build, table(64), tfos.Cluster(2, ps=ps)),
        **CLASSIFY,
        sample_weight="weight",
        sync=True,
        epochs=2,
        batch_size=8,
    )
    assert ("All weights stay on ps:0" in caplog.text) == bool(ps)


class Optimistic(keras.optimizers.Optimizer):
    """It keeps the last gradient as it came."""

    def build(self, variables):
        super().build(variables)
        self.before = [self.add_variable_from_reference(each, "before") for each in variables]

    def update_step(self, gradient, variable, learning_rate):
        before = self.before[self._get_variable_index(variable)]
        self.assign_sub(variable, learning_rate * (2 * gradient - before))
        self.assign(before, gradient)


def with_a_write_that_no_weight_waits_for():
    return models.classifier(keras.optimizers.Lion(0.05, use_ema=True))


def with_a_kept_gradient():
    model = keras.Sequential([keras.Input((6,)), layers.Dense(3, "softmax", use_bias=False)])
    model.compile(Optimistic(0.1), "sparse_categorical_crossentropy")
    return model


@full
@pytest.mark.parametrize("build", [with_a_write_that_no_weight_waits_for, with_a_kept_gradient])
def test_an_update_through_a_mailbox_is_apart_from_the_next(tmp_path, build):
    cluster, options = tfos.Cluster(1, ps=1), {"sync": True, "epochs": 2, "batch_size": 8}
    assert_equals_keras(None, tmp_path, build, table(24), cluster, **CLASSIFY, **options)


@full
@pytest.mark.parametrize(("ps", "clipvalue"), [(1, 9.0), (2, None)], ids=["whole", "divided"])
def test_weights_larger_than_any_buffer_or_message(tmp_path, ps, clipvalue):
    def build():
        wide = [layers.Dense(1500, "tanh"), layers.Dense(1500, "tanh")]
        return models.classifier(keras.optimizers.Adagrad(0.01, clipvalue=clipvalue), *wide)

    cluster = tfos.Cluster(2, ps=ps)
    assert_equals_keras(
        *(None, tmp_path, build, table(24), cluster),
        **CLASSIFY,
        sync=True,
        epochs=2,
        batch_size=8,
        validation=table(9, seed=1),
        callbacks=[keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.5)],
    )
    stored = [path.stat().st_size for path in tmp_path.glob("checkpoints/rows/step-000000000003-*")]
    assert stored == pytest.approx([] if clipvalue else [1500 * 1500 * 4] * 2, 0.01)


@full
@pytest.mark.parametrize(("ps", "table_type"), [(0, None), (1, "mixed_float16")])
def test_mixed_float16_with_an_embedding_skips_the_steps_that_keras_skips(tmp_path, ps, table_type):
    def build():
        keras.mixed_precision.set_global_policy("mixed_float16")
        embedding = layers.Embedding(12, 4, dtype=table_type)
        pooled = [embedding, layers.GlobalAveragePooling1D(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((5,), dtype="int32"), *pooled])
        model.compile(keras.optimizers.Adam(0.01), "mse")
        keras.mixed_precision.set_global_policy("float32")
        return model

    class Counting(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["updates"] = int(self.model.optimizer.iterations)

    columns = table(160)
    columns["amount"] += 3
    call = {"x": "tokens", "y": "amount", "batch_size": 16, "epochs": 2}
    expected = models.one_process(build, columns, **call, callbacks=[Counting()])
    result = tfos.fit(
        *(build, as_file(tmp_path / "rows", columns)),
        **call,
        callbacks=[Counting()],
        shuffle=False,
        sync=True,
        cluster=on_this_machine(ps=ps),
        run_dir=tmp_path / "run",
    )
    assert result.history["updates"][-1] == int(expected.optimizer.iterations) < 20
    models.assert_same_weights(result.load_model(), expected, 1e-3)
    np.testing.assert_allclose(result.history["loss"], expected.history.history["loss"], 1e-3)
