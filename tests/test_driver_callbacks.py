"""Callbacks in the caller's thread, on one node in this process."""

import argparse
import functools
import threading
import time

import keras
import numpy as np
import optuna
import pytest
from optuna_integration import KerasPruningCallback

import tfos_app as tfos
from tests import models
from tfos_app.training.callback_digest import callbacks_digest as digest_of

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.no_saved_model]
ROWS = models.table(40)


class Notes(keras.callbacks.Callback):
    def __init__(self, at_an_epochs_end=lambda callback, epoch: None):
        self.calls, self.logs, self.act = [], [], at_an_epochs_end
        self.threads = {threading.current_thread()}  # which cannot be pickled

    def on_train_begin(self, logs=None):
        self.calls.append("begin")

    def on_epoch_begin(self, epoch, logs=None):
        self.calls.append(f"<{epoch}")

    def on_epoch_end(self, epoch, logs=None):
        self.calls.append(f"{epoch}>")
        self.logs.append(dict(logs))
        self.threads.add(threading.current_thread())
        self.act(self, epoch)

    def on_train_end(self, logs=None):
        self.calls.append("end")


def stop_after_the_second(callback, epoch):
    callback.model.stop_training = epoch == 1


@pytest.fixture
def train(tmp_path):
    def train(**options):
        call = {"x": "features", "y": "label", "epochs": 3, "batch_size": 20, "run_dir": tmp_path}
        call["cluster"] = models.on_this_machine(1)
        return tfos.fit(models.classifier, ROWS, **call | options)

    return train


def test_each_epoch_comes_once_across_a_restart_and_a_stop_keeps_the_model(
    train, tmp_path, monkeypatch
):
    from tfos_app.training.trainer import Trainer

    checkpoint, failures = Trainer._checkpoint, [OSError("once")]

    def fail_after_the_stop(trainer):
        if trainer._position.epoch == 2 and failures:
            raise failures.pop()
        checkpoint(trainer)

    monkeypatch.setattr(Trainer, "_checkpoint", fail_after_the_stop)
    notes = Notes(stop_after_the_second)
    result = train(driver_callbacks=[notes], validation=ROWS)
    assert result.attempts == 2 and notes.threads == {threading.current_thread()}
    assert notes.calls == ["begin", "<0", "0>", "<1", "1>", "end"]
    assert [logs["val_loss"] for logs in notes.logs] == result.history["val_loss"]
    assert int(result.load_model().optimizer.iterations) == 4

    same = train(driver_callbacks=[Notes(stop_after_the_second)], validation=ROWS)
    assert same.history == result.history
    # The stop was that callback's, so a call without it goes on.
    later = Notes()
    assert len(train(driver_callbacks=[later], validation=ROWS).history["loss"]) == 3
    assert later.calls == ["begin", "<2", "2>", "end"]
    with pytest.raises(tfos.SpecError, match="might have stopped it sooner"):
        train(driver_callbacks=[notes], validation=ROWS)


def test_what_a_callback_raises_reaches_the_caller_with_no_restart(train, tmp_path):
    error = OSError("a kind that a worker would retry")

    def fail(callback, epoch):
        raise error

    with pytest.raises(OSError) as caught:
        train(driver_callbacks=[notes := Notes(fail)])
    assert caught.value is error and notes.calls == ["begin", "<0", "0>"]
    assert not (tmp_path / "model.keras").exists()


@pytest.mark.parametrize("argument", ["callbacks", "driver_callbacks"])
def test_optuna_prunes(train, argument):
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=1))
    study.optimize(lambda trial: train(**{argument: [KerasPruningCallback(trial, "loss")]}), 1)
    (trial,) = study.trials
    assert trial.state.name == "PRUNED" and list(trial.intermediate_values) == [0, 1]


@pytest.mark.full
@pytest.mark.parametrize(("progress_s", "fails"), [(900, False), (4, True)])
def test_a_slow_callback_has_the_deadline_for_progress(train, progress_s, fails):
    timeouts = tfos.Timeouts(heartbeat_s=3, progress_s=progress_s)
    call = {"cluster": models.on_this_machine(1, timeouts=timeouts), "epochs": 1}
    call["driver_callbacks"] = [Notes(lambda *_: time.sleep(5))]
    if fails:
        with pytest.raises(tfos.JobFailed, match="a callback ran for over 4 s"):
            train(**call)
    else:
        assert train(**call).attempts == 1


@pytest.mark.parametrize(
    "callback",
    [
        keras.callbacks.ReduceLROnPlateau(),
        keras.callbacks.EarlyStopping(restore_best_weights=True),
        keras.callbacks.EarlyStopping("val_accuracy"),
    ],
)
def test_one_that_needs_the_model_is_refused(train, callback):
    with pytest.raises(tfos.SpecError, match=r"needs the model, so give it .* callbacks="):
        train(driver_callbacks=[callback])


def test_kerass_own_early_stopping_stops(train):
    stopping = keras.callbacks.EarlyStopping("loss", min_delta=10, patience=1)
    assert [len(train(driver_callbacks=[stopping]).history["loss"]) for _ in range(2)] == [2, 2]


def test_reading_the_model_names_the_fix(train):
    with pytest.raises(tfos.SpecError, match=r"model's weights.*in callbacks="):
        train(driver_callbacks=[Notes(lambda callback, _: callback.model.weights)])


def test_an_edit_changes_the_digest_and_what_was_seen_does_not():
    def stopping(limit, seen):
        hook = lambda _, logs: seen.append(logs["loss"] < limit)  # noqa: E731
        return digest_of([keras.callbacks.LambdaCallback(on_epoch_end=hook)])

    assert stopping(0.1, []) == stopping(0.1, [True]) != stopping(-0.1, [])
    hooks = (lambda _, logs: all(v < 1 for v in logs)), (lambda _, logs: all(v < 2 for v in logs))
    assert len({digest_of([keras.callbacks.LambdaCallback(on_epoch_end=h)]) for h in hooks}) == 2


def test_settings_in_lists_dicts_and_objects_count_as_edits():
    class Bounded(keras.callbacks.Callback):
        def __init__(self, names):
            self.names, self.best = names, 9.0

        def on_epoch_end(self, epoch, logs):
            self.best = min(self.best, *(logs[name] for name in self.names))

    def stopping(limit, factor, seen):
        limits, args = {"loss": limit}, argparse.Namespace(factor=factor, run=object())

        def hook(epoch, logs):
            seen[epoch] += logs["loss"] * args.factor < limits["loss"]

        return digest_of([keras.callbacks.LambdaCallback(on_epoch_end=hook)])

    assert stopping(1, 1, {}) == stopping(1, 1, {0: 1})
    assert len({stopping(1, 1, {}), stopping(2, 1, {}), stopping(1, 2, {})}) == 3
    used, notes = Bounded(["loss"]), Notes()
    for callback in (used, notes):
        callback.on_epoch_end(0, {"loss": 1.0})
    assert digest_of([used, notes]) == digest_of([Bounded(["loss"]), Notes()])
    assert digest_of([used]) != digest_of([Bounded(["val_loss"])])


def test_what_a_hook_collects_is_no_edit():
    class Stopper:
        best = 9.0

        def hook(self, epoch, logs):
            self.best = logs["loss"]

    def record(seen, epoch, logs, kept=[]):  # noqa: B006
        seen.append(epoch)
        kept.append(epoch)

    def hook(epoch, logs):
        by_name[f"e{epoch + 1}"] = nested["loss"][epoch] = losses[epoch] = logs["loss"]
        state.count += 1
        record(passed, epoch, logs)
        stopper.hook(epoch, logs)
        return stopper.best, state.count, passed[-1], losses[0]

    by_name, nested, losses, passed = {}, {"loss": {}}, np.zeros(2), []
    state, stopper = argparse.Namespace(count=0), Stopper()
    for each in (hook, Stopper().hook, functools.partial(record, [])):
        before = digest_of(callbacks := [keras.callbacks.LambdaCallback(on_epoch_end=each)])
        each(0, {"loss": 1.0})
        assert digest_of(callbacks) == before


def test_an_inner_function_reads_only_what_it_names():
    def stopping(**settings):
        hook = lambda _, logs: any(v < settings["limit"] for v in logs)  # noqa: E731
        return digest_of([keras.callbacks.LambdaCallback(on_epoch_end=hook)])

    assert stopping(limit=1, epochs=1) == stopping(limit=1, epochs=2) != stopping(limit=2, epochs=1)
