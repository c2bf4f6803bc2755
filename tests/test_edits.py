"""An edited program is never answered with an earlier program's result, and a rerun one is."""

import json
import linecache
import os
import random
import re
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import tfos_app as tfos
from tests import models
from tests.commands import PYTHONPATH
from tests.models import as_file, on_this_machine, table
from tfos_app.models.saving import building
from tfos_app.training import code_digest
from tfos_app.training.checkpoints import program
from tfos_app.training.checkpoints.fingerprint import Program
from tfos_app.training.checkpoints.program import describe

pytestmark = [pytest.mark.usefixtures("forked_nodes", "in_process"), pytest.mark.no_saved_model]

SCRIPT = """
import argparse, functools, keras, numpy as np, tensorflow as tf, re
from keras import layers, ops

args = argparse.Namespace(epochs=3, scale=2.0)
CONFIG = {"run_dir": "a", "floor": 0.0, "shift": 1}
MEANS, rng = np.array([1.0, 2.0]), np.random.default_rng()
robust = keras.losses.Huber(1.5)

def clip(values):
    return np.maximum(values, CONFIG["floor"]) + CONFIG.get("shift")

def preprocess(batch):
    amounts = np.log1p(clip(batch["x"]))
    looked_up = towns(batch["town"]) + CODES.lookup(batch["code"]) + BIAS + Units().of(batch["u"])
    return {"x": amounts * args.scale - MEANS, "z": centre(steps(looked_up) + KNOWN.lookup(1))}

towns, BIAS = layers.StringLookup(vocabulary=["Lima", "Pune"]), tf.Variable(0.125)
CODES = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["k"], [17]), 0)
centre = layers.Normalization(mean=[6.5], variance=[1.0])

KNOWN = tf.lookup.StaticVocabularyTable(
    tf.lookup.KeyValueTensorInitializer(np.array([91]), np.array([0])), num_oov_buckets=23
)

class Times(layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, values):
        return values * self.factor

steps = keras.Sequential([Times(4.25), layers.Lambda(lambda v: v % 19), layers.RandomCrop(2, 2)])

class Units:
    METRES = {"km": 1000}

    def of(self, name):
        return self.METRES[name]

NOISY = re.compile("x|y")

@np.errstate(all="ignore")
def noise(size):
    return rng.normal(0, size)

def jitter(batch, size):
    return {name: batch[name] + noise(size) for name in {"x", "y", "z"} if NOISY.match(name)}

augment = functools.partial(jitter, size=0.1)

def error(target, output):
    return ops.square(target - output) + robust(target, output)

def swish(values):
    return values * ops.sigmoid(values)

class Gate(layers.Layer):
    OFFSETS = [0.0, 1.5]

    def __init__(self, settings):
        super().__init__()
        self.settings = settings

    def call(self, values):
        return ops.tanh(values) * self.settings.scale + self.OFFSETS

class Trainer(keras.Model):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)

def build_model():
    first = keras.Input((2,))
    second = layers.Dense(2, swish)(first)
    third = layers.Dense(2)(second)
    joined = layers.Add()([Gate(args)(third), second]) * 0.5
    shifted = layers.Lambda(lambda values: ops.cos(values))(joined)
    words = layers.IntegerLookup(vocabulary=[4, 5], output_mode="count")(ops.cast(first, "int64"))
    model = Trainer(first, layers.Concatenate()([shifted, ops.cast(words, "float32")]))
    model.layers[1].bias.assign([1.0, 1.0])
    model.compile("sgd", error, metrics=["mae"])
    return model

callbacks = [
    keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
    keras.callbacks.EarlyStopping(patience=2),
    keras.callbacks.TensorBoard("logs/monday"),
]
"""


def program_of(source):
    names = {"__name__": "__main__"}
    random.seed()  # as in a fresh process
    exec(source, names)
    config = SimpleNamespace(**names, adapt=False, initial_weights=None)
    functions = program.functions_in(config)
    keras.utils.set_random_seed(0)
    model = config.build_model()
    found = describe(config, model, functions, program.given_vocabularies(model), {})
    return Program(**json.loads(json.dumps(asdict(found))))


@pytest.fixture(scope="module")
def stored():
    return program_of(SCRIPT)


def edits(stored, old, new, is_finished=True):
    assert old in SCRIPT
    return "; ".join(program_of(SCRIPT.replace(old, new)).edits_since(stored, is_finished))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ops.square(", "ops.abs(", "other code: error has changed"),
        ("target - output", "target + output", "error has changed"),
        ("Huber(1.5)", "Huber(2.5)", "error has changed"),
        ("np.log1p", "np.exp", "other code: preprocess has changed"),
        ("np.maximum", "np.minimum", "preprocess has changed"),
        ('"floor": 0.0', '"floor": 0.5', "preprocess has changed"),
        ('"shift": 1', '"shift": 2', "preprocess has changed"),
        ("[1.0, 2.0]", "[1.0, 3.0]", "preprocess has changed"),
        ('"Pune"', '"Rome"', "other code: preprocess has changed"),
        ("0.125", "0.375", "other code: preprocess has changed"),
        ("[17]", "[18]", "other code: preprocess has changed"),
        ("[6.5]", "[7.5]", "other code: preprocess has changed"),
        ("[91]", "[92]", "other code: preprocess has changed"),
        ("buckets=23", "buckets=24", "other code: preprocess has changed"),
        ("4.25", "4.75", "other code: preprocess has changed"),
        ("v % 19", "v % 18", "other code: preprocess has changed"),
        ("1000", "100", "other code: preprocess has changed"),
        ("scale=2.0", "scale=3.0", r"Gate\.call has changed, preprocess has changed"),
        ("size=0.1", "size=0.2", "other code: augment has changed"),
        ('"x|y"', '"x"', "other code: augment has changed"),
        ("rng.normal", "rng.uniform", "other code: augment has changed"),
        ("[0.0, 1.5]", "[0.0, 2.5]", r"other code: Gate\.call has changed"),
        ("ops.tanh", "ops.relu", r"other code: Gate\.call has changed"),
        ("ops.sigmoid", "ops.tanh", "other code: swish has changed"),
        ("ops.cos", "ops.sin", "other code: <lambda> has changed"),
        ("train_step(data)", "train_step(data[:2])", r"Trainer\.train_step has changed"),
        ("(third), second]", "(third), first]", r"other wiring: .*Add \d+ on"),
        ("* 0.5", "* 0.25", r"other wiring: .*0\.5.*0\.25"),
        ("[4, 5]", "[5, 4]", "other vocabularies"),
        ('["mae"]', '["mse"]', "other metrics: .*'mae' and is now 'mse'"),
        ("[1.0, 1.0]", "[1.0, 0.0]", "other starting weights"),
        ("rate / 2", "rate / 3", "other callbacks: <lambda> has changed"),
        ("patience=2", "patience=3", r"other callbacks: .*patience was 2 and is now 3"),
    ],
)
def test_an_edit_is_named(stored, old, new, message):
    assert re.search(message, edits(stored, old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\n"),
        ("\n", "  # a comment\n\n"),
        ("def clip(values):\n", 'def clip(values):\n    """Explained."""\n'),
        ("ops.square(target - output)", "ops.square(\n target\n - output\n)"),
        ("amounts", "logs"),
        ("epochs=3", "epochs=9"),
        ('"run_dir": "a"', '"run_dir": "b"'),
        ("logs/monday", "logs/tuesday"),
        ("    return model", "    print(model.name)\n    return model"),
        (
            "import argparse, functools, keras, numpy as np,",
            "np = __import__('numpy')\nimport argparse, functools, keras,",
        ),
    ],
)
def test_what_changes_no_result_is_no_edit(stored, old, new):
    assert edits(stored, old, new) == ""


def test_drawn_seeds_and_tuples_are_no_reason_to_store_the_code():
    class Tower(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.parts = [keras.layers.RandomCrop(2, 2), keras.layers.Flatten()]

        def call(self, values):
            return self.parts[1](self.parts[0](values))

    zoom = keras.layers.RandomZoom((-0.05, -0.15))
    model = keras.Sequential([keras.Input((4, 4, 1)), zoom, Tower()])
    assert building.keras_can_load(model, program.have_same_settings)


def test_callbacks_may_change_while_epochs_are_left(stored):
    assert edits(stored, "rate / 2", "rate / 3", is_finished=False) == ""


def test_code_from_another_python_is_not_taken_for_the_same(stored):
    older = Program(**asdict(stored) | {"python": "3.10"})
    assert "code from Python 3.10" in next(stored.edits_since(older, is_finished=False))


def test_an_edit_in_a_module_that_a_function_imports_is_seen(tmp_path, monkeypatch):
    def prepare(batch):
        from own_features import scaled

        return scaled(batch)

    def digest_with(text):
        (tmp_path / "own_features.py").write_text(text)
        sys.modules.pop("own_features", None)
        linecache.clearcache()
        return code_digest.digest(prepare)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    first = digest_with("def scaled(batch): return batch + 1")
    assert digest_with("def other(): pass\ndef scaled(batch): return batch + 1") == first
    assert digest_with("def scaled(batch): return batch - 1") != first


@pytest.mark.full
def test_a_digest_is_the_same_in_every_process():
    program = """
from tfos_app.training.code_digest import digest
WORDS = {word: len(word) for word in {"one", "three", "seven"}}
print(digest(lambda text: text in {"a", "b", "c"} or sorted(WORDS)))
"""
    envs = [os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": PYTHONPATH} for seed in "123"]
    assert len({subprocess.check_output([sys.executable, "-c", program], env=e) for e in envs}) == 1


def train(folder, loss=lambda target, output: (target - output) ** 2, columns=None, **options):
    def build():
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1)])
        model.compile("sgd", loss)
        return model

    rows = as_file(folder / "rows.parquet", columns or table(40))
    call = {"x": "features", "y": "amount", "batch_size": 8, "cluster": on_this_machine(1)}
    return tfos.fit(build, rows, run_dir=folder / "run", **call | options)


def test_a_stored_result_says_so_and_is_not_given_for_another_loss(tmp_path, caplog):
    first = train(tmp_path)
    assert "Nothing was trained" not in caplog.text
    assert train(tmp_path).history == first.history
    assert "Nothing was trained" in caplog.text
    with pytest.raises(tfos.SpecError, match="holds a run with other code: <lambda> has changed"):
        train(tmp_path, lambda target, output: abs(target - output))


def test_other_validation_or_initial_weights_and_lower_limits_are_refused(tmp_path):
    def start(value):
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1)])
        model.set_weights([np.full((6, 1), value), np.zeros(1)])
        model.save(tmp_path / "start.keras")
        return {"initial_weights": tmp_path / "start.keras", "epochs": 2}

    first = train(tmp_path, **start(1))
    assert train(tmp_path, **start(1)).history == first.history
    for value, change, message in [
        (2, {}, "other initial_weights"),
        (1, {"validation": tmp_path / "rows.parquet"}, "other validation data"),
        (1, {"epochs": 1}, "2 epochs behind it, more than epochs=1"),
        (1, {"max_steps": 7}, "10 updates behind it, more than max_steps=7"),
        (np.nan, {}, "start.keras is from a run that diverged"),
    ]:
        with pytest.raises(tfos.SpecError, match=message):
            train(tmp_path, **start(value) | change)


@pytest.mark.full
def test_without_shuffling_an_epoch_goes_on_only_in_the_same_order(tmp_path):
    options = {"shuffle": False, "cluster": on_this_machine(2)}
    backwards = {name: values[::-1] for name, values in table(40).items()}
    train(tmp_path, **options, max_steps=2)
    with pytest.raises(tfos.SpecError, match="the same rows in another order"):
        train(tmp_path, **options, columns=backwards)
    resumed = train(tmp_path, **options).load_model()
    (whole := tmp_path / "whole").mkdir()
    models.assert_same_weights(resumed, train(whole, **options).load_model())
    assert len(train(tmp_path, **options, columns=backwards, epochs=2).history["loss"]) == 2
