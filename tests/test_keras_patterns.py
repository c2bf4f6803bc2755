"""A model that trains in Keras trains here to the same weights, or is refused by name."""

import collections
import functools
import json
import os
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfos_app as tfos
from tests import keras_patterns, models
from tests.keras_patterns import PATTERNS, Extreme, compiled, network, table
from tests.models import as_file, on_this_machine
from tfos_app.models.saving import stored_code

pytestmark = [pytest.mark.usefixtures("forked_nodes", "in_process"), pytest.mark.no_saved_model]
full = pytest.mark.full
ROWS, HELD_OUT, CALL = table(43), table(23, seed=1), {"epochs": 2, "batch_size": 10}
# A ps changes only how a summed gradient is applied, so these stand for the rest at each commit.
WITH_PS = ("a_gan_with", "accumulating", "the_dice", "synchronized", "an_embedding_in")
CASES = [
    pytest.param(name, ps, marks=[pytest.mark.extra] * (ps and not name.startswith(WITH_PS)))
    for name in PATTERNS
    for ps in (0, 1)
]


def tensors(columns, names):
    found = models.pick(columns, names)
    return keras.tree.map_structure(lambda a: a if a is None else tf.constant(a), found)


def in_one_process(build, x, y, validates=False, initial_weights=None):
    keras.utils.set_random_seed(0)
    model = build()
    if initial_weights:
        model.set_weights(initial_weights)
    held_out = (tensors(HELD_OUT, x), tensors(HELD_OUT, y)) if validates else None
    arrays = tensors(ROWS, x), tensors(ROWS, y)
    model.fit(*arrays, validation_data=held_out, shuffle=False, verbose=0, **CALL)
    return model


@functools.lru_cache(1)
def expected_of(name):
    pattern = PATTERNS[name]
    build = functools.partial(pattern.reference, ROWS) if pattern.reference else pattern.build
    return in_one_process(build, pattern.x, pattern.y, pattern.validates)


def train(folder, build, x="features", y="amount", validates=False, **options):
    wanted = keras.tree.flatten([x, y or []])

    def file(name, columns):
        return as_file(folder / name, {each: columns[each] for each in wanted})

    call = {"cluster": on_this_machine(), "run_dir": folder / "run", "shuffle": False, **CALL}
    call["validation"] = file("held-out", HELD_OUT) if validates else None
    return tfos.fit(build, file("rows", ROWS), x=x, y=y, verbose=False, **call | options)


def assert_equal(result, expected, x, tolerance=1e-5):
    assert result.history.keys() == expected.history.history.keys()
    for name, values in expected.history.history.items():
        # Keras weights an output's own loss by a static batch size, which a short batch may lack.
        if name.removeprefix("val_") in ("amount_loss", "tags_loss"):
            continue
        np.testing.assert_allclose(
            result.history[name], values, 10 * tolerance, tolerance, err_msg=name
        )
    models.assert_same_weights(model := result.load_model(), expected, tolerance)
    outputs = [keras.tree.flatten(each(tensors(HELD_OUT, x))) for each in (model, expected)]
    for ours, theirs in zip(*outputs, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=10 * tolerance)


@full
@pytest.mark.parametrize(("name", "ps"), CASES)
def test_two_workers_equal_one_process(tmp_path, name, ps):
    pattern = PATTERNS[name]
    options = {"cluster": on_this_machine(ps=ps), "sync": True, **pattern.options}
    call = functools.partial(
        train, tmp_path, pattern.build, pattern.x, pattern.y, pattern.validates
    )
    if refusal := pattern.refusal or (ps and pattern.refusal_with_ps):
        with pytest.raises(tfos.SpecError, match=refusal):
            call(**options)
        return
    result = call(**options)
    assert_equal(result, expected_of(name), pattern.x, pattern.tolerance)
    assert zipfile.Path(result.model_path, "tfos/build_model.pkl").exists() == pattern.is_rebuilt


def test_there_are_enough_patterns_and_most_train():
    assert sum(pattern.refusal is None for pattern in PATTERNS.values()) >= 25


@full
def test_per_worker_accepts_what_is_refused_and_one_worker_equals_keras(tmp_path):
    pattern = PATTERNS["retrieval_with_keras_rs"]
    call = functools.partial(train, tmp_path, pattern.build, pattern.x, pattern.y)
    alone = call(cluster=on_this_machine(1), run_dir=tmp_path / "alone")
    assert_equal(alone, expected_of("retrieval_with_keras_rs"), pattern.x)
    # With fewer negatives in a share, the loss is lower.
    assert call(per_worker=True).history["loss"][0] < alone.history["loss"][0]


@full
def test_a_loss_scale_that_overflows_at_first_hides_no_difference(tmp_path):
    class Centred(keras.Layer):
        def call(self, values):
            return values - keras.ops.mean(values, axis=0)

    def build():
        model = network(layers.Dense(5, dtype="mixed_float16"), Centred())
        scaling = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**30)
        return compiled(model, optimizer=scaling)

    with pytest.raises(tfos.SpecError, match="per_worker=True"):
        train(tmp_path, build)


def test_a_stop_as_an_epoch_begins_leaves_one_step(tmp_path):
    class Stopping(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.stop_training = epoch == 1

    def build():
        return compiled(network())

    result = train(tmp_path, build, cluster=on_this_machine(1), callbacks=[Stopping()])
    call = {"x": "features", "y": "amount", "callbacks": [Stopping()], **CALL}
    models.assert_same_weights(result.load_model(), models.one_process(build, ROWS, **call), 1e-5)


@full
def test_an_application_is_unfrozen_and_trained_further(tmp_path):
    frozen = train(
        tmp_path, lambda: keras_patterns.mobile_net(True), "image", cluster=on_this_machine(1)
    )
    unfrozen, start = lambda: keras_patterns.mobile_net(False), frozen.load_model().get_weights()
    result = train(
        tmp_path, unfrozen, "image", initial_weights=frozen.run_dir, run_dir=tmp_path / "more"
    )
    assert_equal(
        result, in_one_process(unfrozen, "image", "amount", initial_weights=start), "image"
    )
    assert not np.array_equal(result.load_model().get_weights()[0], start[0])


@full
def test_low_rank_adaptation_resumes_although_keras_merges_it_when_it_saves(tmp_path):
    def build():
        (model := network()).layers[0].enable_lora(2)
        return compiled(model)

    train(tmp_path, build, epochs=1)
    model, expected = (
        train(tmp_path, build).load_model(),
        in_one_process(build, "features", "amount"),
    )
    np.testing.assert_allclose(model.layers[0].kernel, expected.layers[0].kernel, atol=1e-5)
    np.testing.assert_allclose(model(ROWS["features"]), expected(ROWS["features"]), atol=1e-5)


@full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "a_loss_and_a_metric_of_ones_own_over_the_batch",
            {"cluster": on_this_machine(shared_memory=False)},
        ),
        ("synchronized_batch_normalization", {"cluster": on_this_machine(3, shared_memory=False)}),
    ],
)
def test_between_hosts_with_calls_of_tf_config(tmp_path, name, options):
    pattern = PATTERNS[name]

    def build():
        tf.config.threading.set_intra_op_parallelism_threads(2)
        tf.config.set_visible_devices([], "GPU")
        return pattern.build()

    result = train(tmp_path, build, pattern.x, pattern.y, validates=True, **options)
    assert_equal(result, expected_of(name), pattern.x)


@full
def test_asynchronous_workers_validate_on_kerass_batches(tmp_path):
    def build():
        return compiled(network(units=6, activation="sigmoid"), "dice")

    result = train(tmp_path, build, y="flags", validates=True, cluster=on_this_machine(ps=1))
    held_out = HELD_OUT["features"], HELD_OUT["flags"]
    expected = result.load_model().evaluate(*held_out, batch_size=10, verbose=0)
    assert result.history["val_loss"][-1] == pytest.approx(expected, 1e-5)


@full
def test_random_layers_are_no_difference_and_draw_anew_on_each_worker_and_restart(tmp_path):
    def note(drawn):
        with open(tmp_path / f"drawn-{os.getpid()}", "a") as file:
            print(drawn, file=file)

    class Noisy(layers.Layer):
        def call(self, values, training=False):
            if training:
                tf.numpy_function(note, [tf.random.uniform(())], [])
            return values + tf.random.normal(tf.shape(values))

    def build():
        random = [layers.Dropout(0.4), layers.GaussianNoise(1.0), Noisy()]
        return compiled(network(layers.BatchNormalization(), *random))

    train(tmp_path, build, epochs=1)
    train(tmp_path, build)
    # The probe's draws are constant.
    drawn = [{*file.read_text().split()} - {"0.75"} for file in tmp_path.glob("drawn-*")]
    assert [len(each) for each in drawn] == [5] * 4 and len(set.union(*drawn)) == 20


def test_global_settings_travel(tmp_path, request):
    def build():
        note.write_text(json.dumps([keras.config.dtype_policy().name, keras.config.epsilon()]))
        return compiled(network())

    note = tmp_path / "note"
    request.addfinalizer(functools.partial(keras.config.set_epsilon, keras.config.epsilon()))
    request.addfinalizer(functools.partial(keras.mixed_precision.set_global_policy, "float32"))
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    keras.config.set_epsilon(1e-4)
    model = train(tmp_path, build, epochs=1).load_model()
    assert json.loads(note.read_text()) == ["mixed_bfloat16", 1e-4]
    assert model.layers[0].compute_dtype == "bfloat16"


def test_a_callback_keeps_counting_after_a_restart(tmp_path):
    class Counting(keras.callbacks.Callback):
        def __init__(self, factor):
            self.factor, self.begun, self.recent = factor, 0, collections.deque(maxlen=2)

        def on_train_begin(self, logs=None):
            self.batches = collections.defaultdict(int)

        def on_epoch_begin(self, epoch, logs=None):
            self.begun, self.epoch = self.begun + 1, epoch

        def on_train_batch_end(self, batch, logs=None):
            if (self.epoch, batch) == (1, 3) and not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise OSError("a disk error")
            self.batches[self.epoch] += 1
            self.recent.append((self.epoch, batch))

        def on_epoch_end(self, epoch, logs=None):
            logs.update(begun=self.begun * self.factor, batches=sum(self.batches.values()))
            assert list(self.recent) == [(epoch, 3), (epoch, 4)]

    def run(factor, epochs):
        options = {"callbacks": [Counting(factor)], "epochs": epochs, "checkpoint_every_s": 1e-3}
        return train(tmp_path, lambda: compiled(network()), cluster=on_this_machine(1), **options)

    result = run(1, epochs=2)
    assert (result.attempts, result.history["begun"], result.history["batches"]) == (
        2,
        [1, 2],
        [5, 10],
    )
    assert run(10, epochs=3).history["begun"] == [1, 2, 30]


@full
def test_evaluate_merges_a_maximum_and_refuses_what_it_cannot_merge(spark):
    frame, model = (
        models.as_frame(spark, models.table(20)),
        compiled(network(), metrics=[Extreme()]),
    )
    columns, call = models.table(20), {"x": "features", "y": "amount"}
    expected = model.evaluate(columns["features"], columns["amount"], verbose=0, return_dict=True)
    assert tfos.evaluate(model, frame, **call) == pytest.approx(expected, 1e-5)
    with pytest.raises(tfos.SpecError, match="the metric 'extreme' keeps a value"):
        tfos.evaluate(model, frame, **call, loss="mse", metrics=[Extreme(0.9)])


@full
def test_a_model_that_keras_cannot_load_resumes_scores_and_starts_another(
    spark, tmp_path, monkeypatch
):
    pattern, one = PATTERNS["a_feature_space_in_a_subclassed_model"], on_this_machine(1)
    call = functools.partial(train, tmp_path, pattern.build, pattern.x, cluster=one, adapt=True)
    call(epochs=1)
    result, expected = call(), expected_of("a_feature_space_in_a_subclassed_model")
    tfos.publish(result.model_path, tmp_path / "current")
    frame = spark.read.parquet(str(tmp_path / "rows"))
    wanted = expected(tensors(ROWS, pattern.x))
    for model in (tmp_path / "current", result.load_model()):
        scored = tfos.predict(model, frame, x=pattern.x).collect()
        np.testing.assert_allclose([row.prediction for row in scored], wanted, atol=1e-4)
    monkeypatch.setattr(stored_code, "_own_code", {})
    with pytest.raises(tfos.SpecError, match=r"carries its build_model.*safe_mode=False"):
        tfos.load_model(tmp_path / "current")
    models.assert_same_weights(
        tfos.load_model(tmp_path / "current", safe_mode=False), expected, 1e-5
    )
    # Other rows would give another vocabulary, under which the weights mean nothing.
    monkeypatch.setitem(ROWS, "city", np.array(["Pune"] * 43))
    tuned = call(initial_weights=result.run_dir, run_dir=tmp_path / "tuned", epochs=1).load_model()
    assert tuned.space.preprocessors["city"].get_vocabulary()[1:] == ["Oslo", "Lima", "Pune"]
