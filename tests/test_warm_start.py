"""Sizes from the data, and training again on data with other tokens."""

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from keras import layers

import tfos_app as tfos
from tests.models import on_this_machine

pytestmark = [pytest.mark.usefixtures("forked_nodes", "in_process"), pytest.mark.no_saved_model]

OLD = [f"old{n}" for n in range(6)]
NEW = [f"new{n}" for n in range(24)]


def fit(folder, build, tokens, workers=1, **options):
    """Earlier tokens are more common, and so get the lower ids."""
    folder.mkdir()
    words = [word for n, word in enumerate(tokens) for _ in range(len(tokens) - n)]
    amounts = np.random.default_rng(0).normal(len(tokens), 2, len(words))
    y = [tokens.index(word) % 3 for word in words]
    pq.write_table(pa.table({"word": words, "amount": amounts, "y": y}), folder / "rows")
    call = {"x": ["word", "amount"], "y": "y", "adapt": True, "batch_size": 8} | options
    cluster = on_this_machine(workers)
    return tfos.fit(build, folder / "rows", **call, cluster=cluster, run_dir=folder / "run")


def embedded(word, **options):
    lookup = layers.StringLookup(name="lookup", **options)
    return layers.Flatten()(layers.Embedding(lookup.vocabulary_size(), 3)(lookup(word)))


def padded(word):
    ids = layers.StringLookup(40, name="lookup")(word)
    return layers.Flatten()(layers.Embedding(40, 3)(ids))


def one_hot(word, **options):
    lookup = layers.StringLookup(output_mode="multi_hot", name="lookup", **options)
    return keras.ops.cast(lookup(word), "float32")


def encoded(word, **options):
    lookup = layers.StringLookup(name="lookup", **options)
    return layers.CategoryEncoding(lookup.vocabulary_size())(lookup(word))


def text(word):
    lookup = layers.TextVectorization(output_sequence_length=2, name="lookup")
    return layers.Flatten()(layers.Embedding(lookup.vocabulary_size(), 3)(lookup(word)))


def builder(encode, rate=0.1, outputs=1, **options):
    def build():
        word, amount = keras.Input((1,), dtype="string"), keras.Input((1,))
        scaled = layers.Normalization(name="scale")(amount)
        hidden = layers.Concatenate()([scaled, encode(word, **options), scaled])
        hidden = layers.Dense(4, "tanh", name="body")(hidden)
        model = keras.Model([word, amount], layers.Dense(outputs, name="head")(hidden))
        loss = "mse" if outputs == 1 else "sparse_categorical_crossentropy"
        model.compile(keras.optimizers.SGD(rate), loss)
        return model

    return build


def scores(result, words):
    return result.load_model()([tf.constant(words)[:, None], tf.ones((len(words), 1))]).numpy()


def vocabulary(result):
    return result.load_model().get_layer("lookup").get_vocabulary(include_special_tokens=False)


@pytest.mark.parametrize(
    ("encode", "workers"),
    [
        (embedded, 1),
        (one_hot, 1),
        *(pytest.param(each, 1, marks=pytest.mark.full) for each in (padded, encoded, text)),
        pytest.param(embedded, 2, marks=pytest.mark.full),
    ],
)
def test_old_tokens_score_the_same_in_a_grown_vocabulary(tmp_path, encode, workers):
    first = fit(tmp_path / "1", builder(encode), OLD, workers)
    assert vocabulary(first) == OLD
    tokens = NEW + OLD[:1:-1]
    second = fit(
        tmp_path / "2", builder(encode, 0.0), tokens, workers, initial_weights=first.run_dir
    )
    assert vocabulary(second) == OLD + NEW
    np.testing.assert_allclose(scores(second, [*OLD, "?x"]), scores(first, [*OLD, "?x"]), 0, 1e-6)
    assert len(np.unique(scores(second, [*NEW, "?x"]))) == 25


@pytest.mark.parametrize(
    "encode", [embedded, one_hot, pytest.param(encoded, marks=pytest.mark.full)]
)
@pytest.mark.parametrize("words", [NEW + OLD[:0:-1], OLD[::-1]], ids=["longer", "reordered"])
def test_rows_follow_their_tokens_into_the_users_own_vocabulary(tmp_path, encode, words):
    first = fit(tmp_path / "1", builder(encode, vocabulary=OLD), OLD)
    build = builder(encode, 0.0, vocabulary=words)
    second = fit(tmp_path / "2", build, words, initial_weights=first.run_dir)
    assert vocabulary(second) == words
    np.testing.assert_allclose(scores(second, OLD[1:]), scores(first, OLD[1:]), 0, 1e-6)


def test_tokens_that_cannot_be_followed_are_refused(tmp_path):
    def by_arithmetic(word, **options):
        return keras.ops.cast(layers.StringLookup(name="lookup", **options)(word), "float32")

    first = fit(tmp_path / "1", builder(by_arithmetic, vocabulary=OLD), OLD)
    build = builder(by_arithmetic, vocabulary=OLD[::-1])
    with pytest.raises(tfos.SpecError, match="tokens of 'lookup' have other ids"):
        fit(tmp_path / "2", build, OLD, initial_weights=first.run_dir)


def test_a_new_head_starts_afresh_when_asked_to(tmp_path, caplog):
    first, build = fit(tmp_path / "1", builder(embedded), OLD), builder(embedded, 0.0, outputs=3)
    with pytest.raises(tfos.SpecError, match="skip_mismatch=True"):
        fit(tmp_path / "2", build, OLD, initial_weights=first.run_dir)
    second = fit(tmp_path / "3", build, OLD, initial_weights=first.run_dir, skip_mismatch=True)
    assert "start afresh: ['head']" in caplog.text
    before, after = (each.load_model().get_weights()[:-2] for each in (first, second))
    assert len(before) == 6 and all(map(np.array_equal, before, after))


def test_preprocess_and_fill_are_not_left_behind(tmp_path):
    def halve(batch):
        return batch | {"amount": batch["amount"] / 2}

    first = fit(tmp_path / "1", builder(embedded), OLD, preprocess=halve, fill={"word": "old3"})
    options = {"initial_weights": first.run_dir}
    with pytest.raises(tfos.SpecError, match="was trained with preprocess"):
        fit(tmp_path / "2", builder(embedded), OLD, **options)
    second = fit(tmp_path / "3", builder(embedded, 0.0), OLD, **options, preprocess=halve)
    rows = {"word": [None, "old3"], "amount": [1.0, 1.0]}
    answers = [each.load_model().predict(rows) for each in (first, second)]
    assert np.ptp(answers) == 0


@pytest.mark.full
def test_a_feature_space_grows(tmp_path):
    def builder(rate):
        def build():
            features = {"word": "string_categorical", "amount": "float_normalized"}
            space = keras.utils.FeatureSpace(features)
            model = keras.Model(space.get_inputs(), layers.Dense(1)(space.get_encoded_features()))
            model.compile(keras.optimizers.SGD(rate), "mse")
            return model

        return build

    first = fit(tmp_path / "1", builder(0.1), OLD)
    second = fit(tmp_path / "2", builder(0.0), NEW + OLD, initial_weights=first.run_dir)
    rows = {"word": tf.constant(OLD)[:, None], "amount": tf.ones((6, 1))}
    np.testing.assert_allclose(second.load_model()(rows), first.load_model()(rows), 0, 1e-6)
    assert second.load_model().weights[-2].shape[0] == first.load_model().weights[-2].shape[0] + 24


def test_past_a_new_layer_no_weights_of_a_checkpoint_go_to_a_neighbour(tmp_path, caplog):
    def stack(*names):
        kinds = {"norm": lambda name: layers.LayerNormalization(name=name)}
        hidden = [kinds.get(n, lambda name: layers.Dense(1, name=name))(n) for n in names]
        (model := keras.Sequential([keras.Input((1,)), *hidden])).compile(
            keras.optimizers.SGD(0.0), "mse"
        )
        return model

    call = {"x": "amount", "adapt": False}
    first = fit(tmp_path / "1", lambda: stack("a", "b", "c"), OLD, **call)
    (checkpoint,) = (tmp_path / "1/run/checkpoints").glob("step-*")
    call |= {"initial_weights": checkpoint, "skip_mismatch": True, "seed": 1}
    second = fit(tmp_path / "2", lambda: stack("a", "norm", "b", "c"), OLD, **call)
    assert "start afresh: ['norm', 'b', 'c']" in caplog.text
    assert second.load_model().get_weights()[0] == first.load_model().get_weights()[0]
