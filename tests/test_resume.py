"""The same call with the same run folder goes on exactly where the last one stopped."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import tfos_app as tfos
from tests import models, processes, sessions
from tests.drivers import Driver
from tests.faults import job
from tests.faults.job import disturbed
from tests.models import as_file, as_rdd, on_this_machine, table
from tfos_app.models.columns import ColumnUses
from tfos_app.runs.checkpoints import Checkpoints
from tfos_app.runs.folder import RunFolder
from tfos_app.training.checkpoints.fingerprint import Fingerprint, Program, fingerprint

pytestmark = [pytest.mark.usefixtures("forked_nodes"), pytest.mark.no_saved_model]
full = pytest.mark.full
TWO = tfos.Cluster(2)
FIXTURE = Path(__file__).parent / "fixtures" / "run-v1"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    return job.outcome_of(job.train(sessions.session("local[2]"), job.Gate(folder), folder, TWO))


def steps_in(run_dir):
    return sorted(int(path.parent.name[5:]) for path in run_dir.glob("checkpoints/*/COMMITTED"))


@full
def test_a_run_killed_mid_epoch_ends_bit_identical(spark, tmp_path, undisturbed, caplog):
    gate, resumed_from = job.Gate(tmp_path), []

    def kill_a_worker():
        processes.wait_until(lambda: 20 in steps_in(tmp_path / "run"), "a mid-epoch checkpoint")
        resumed_from.append(steps_in(tmp_path / "run")[-1])
        processes.nodes("worker:1")[0].kill()

    result = disturbed(
        gate, "epoch", 21, kill_a_worker, lambda: job.train(spark, gate, tmp_path / "run", TWO)
    )
    assert result.attempts == 2 and resumed_from[0] % job.STEPS
    assert "Root cause: worker:1" in caplog.text
    assert job.outcome_of(result) == undisturbed
    assert len(result.history["val_loss"]) == job.EPOCHS


@full
def test_larger_limits_continue_and_a_finished_run_only_returns(
    spark, tmp_path, undisturbed, caplog
):
    def train(**options):
        return job.train(
            spark, job.Gate(tmp_path), tmp_path, TWO, checkpoint_every_s=999, **options
        )

    assert len(train(max_steps=8).history["loss"]) == 2
    assert steps_in(tmp_path) == [6, 8]
    assert len(train(epochs=4).history["loss"]) == 4
    (tmp_path / "checkpoints/step-000000000024/state.npz").write_bytes(b"damaged")
    assert job.outcome_of(train()) == undisturbed
    assert "Checkpoint step-000000000024 is damaged" in caplog.text
    written = (tmp_path / "model.keras").stat().st_mtime_ns
    assert job.outcome_of(train()) == undisturbed
    assert (tmp_path / "model.keras").stat().st_mtime_ns == written
    with pytest.raises(tfos.SpecError, match="has been used, and resume=False"):
        train(resume=False)
    with pytest.raises(tfos.SpecError, match="other seed: seed was 0 and is now 1"):
        train(seed=1)


@full
def test_another_mode_starts_the_epoch_again(spark, tmp_path, caplog):
    gate = job.Gate(tmp_path)
    job.train(spark, gate, tmp_path, tfos.Cluster(1), max_steps=8)
    result = job.train(spark, gate, tmp_path, tfos.Cluster(2, ps=2), epochs=2, sync=False)
    assert "epoch 2 starts again" in caplog.text
    assert len(result.history["loss"]) == 2
    assert int(result.load_model().optimizer.iterations) == 8 + job.STEPS


@full
def test_sigterm_on_a_node_checkpoints_first(spark, tmp_path, undisturbed, caplog):
    gate = job.Gate(tmp_path)
    result = disturbed(
        *(gate, "epoch", 8, lambda: processes.nodes("worker:1")[0].terminate()),
        lambda: job.train(spark, gate, tmp_path, TWO, checkpoint_every_s=999, keep_checkpoints=99),
    )
    assert "Root cause: worker:1 on" in caplog.text and "SIGTERM, after a checkpoint" in caplog.text
    assert [step for step in steps_in(tmp_path) if step % job.STEPS] == [9]
    assert job.outcome_of(result) == undisturbed


@full
@pytest.mark.extra
def test_sigterm_on_the_driver_checkpoints_and_then_takes_effect(tmp_path):
    gate = job.Gate(tmp_path)
    gate.arm("epoch", 8)
    with Driver(tmp_path / "driver", "local[2]") as driver:
        driver.submit(lambda spark: job.train(spark, gate, tmp_path, TWO, epochs=10_000))
        gate.await_chief()
        driver.family()
        nodes = processes.nodes(root=driver.process.pid)
        driver.process.terminate()
        gate.release()
        processes.wait_until(driver.has_exited, "the driver to end")
        assert driver._child.returncode == -signal.SIGTERM
        processes.await_gone(nodes)
    log = "".join(path.read_text() for path in (tmp_path / "logs").iterdir())
    assert "Root cause: the driver, stopped on SIGTERM, after a checkpoint" in log
    assert steps_in(tmp_path)[-1] > 8


@full
@pytest.mark.extra
def test_a_full_disk_loses_nothing_that_was_committed(spark, tmp_path, small_disk, undisturbed):
    gate, run_dir = job.Gate(tmp_path), small_disk / "run"
    # The lease cannot be given back on a full disk, so the second call waits it out.
    cluster = tfos.Cluster(2, timeouts=tfos.Timeouts(storage_s=1, lease_s=10))

    def fill():
        processes.wait_until(lambda: 14 in steps_in(run_dir), "a checkpoint")
        subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler"], capture_output=True)

    with pytest.raises(tfos.JobFailed, match="No space left"):
        disturbed(
            *(gate, "epoch", 15, fill),
            lambda: job.train(spark, gate, run_dir, cluster, max_restarts=0, keep_checkpoints=99),
        )
    assert 14 in steps_in(run_dir)
    (small_disk / "filler").unlink()
    assert job.outcome_of(job.train(spark, gate, run_dir, cluster)) == undisturbed


def train_fixture(spark, run_dir, *more_callbacks, **options):
    """How the fixture was made, with max_steps=5."""
    return tfos.fit(
        *(models.with_dropout, as_rdd(spark, table(24))),
        x="features",
        y="label",
        callbacks=[
            keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True),
            *more_callbacks,
        ],
        preprocess=lambda batch: batch | {"features": batch["features"] * 2},
        cluster=TWO,
        run_dir=run_dir,
        epochs=2,
        batch_size=8,
        keep_checkpoints=1,
        **options,
    )


def test_a_run_folder_of_format_1_resumes(spark, tmp_path, caplog):
    run_dir = shutil.copytree(FIXTURE, tmp_path / "run")
    stored = json.loads((FIXTURE / "metrics.json").read_text())
    saved = Checkpoints(RunFolder(str(run_dir), 5), tmp_path).newest(pytest.fail)[1]
    assert (saved["position"]["epoch"], saved["position"]["step"]) == (1, 2)
    assert tfos.load_model(run_dir).count_params() == sum(array.size for array in saved["weights"])

    class Begin(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            state = [*self.model.trainable_weights, *self.model.optimizer.variables]
            np.savez(tmp_path / f"begin-{os.getpid()}", *(each.numpy() for each in state))

    result = train_fixture(spark, run_dir, Begin())
    # Its order is not kept, so the three steps of the open epoch follow the five before.
    assert "epoch 2 starts again" in caplog.text and steps_in(run_dir) == [8]
    assert result.history["loss"][0] == stored["loss"][0] and len(result.history["loss"]) == 2
    checkpointed = {array.tobytes() for array in (*saved["weights"], *saved["optimizer"])}
    restored = [array for path in tmp_path.glob("begin-*") for array in np.load(path).values()]
    assert len(restored) == 2 * (6 + len(saved["optimizer"]))
    assert all(array.tobytes() in checkpointed for array in restored)


@full
def test_a_checkpoint_as_initial_weights(tmp_path):
    def frozen():
        model = models.with_dropout()
        model.optimizer.learning_rate = 0.0
        return model

    (checkpoint,) = (FIXTURE / "checkpoints").iterdir()
    tuned = tfos.fit(
        *(frozen, as_file(tmp_path / "rows", table(8))),
        x="features",
        y="label",
        initial_weights=checkpoint,
        preprocess=dict,
        cluster=on_this_machine(1),
        run_dir=tmp_path,
    ).load_model()
    saved = Checkpoints(RunFolder(str(FIXTURE), 5), tmp_path).read(str(checkpoint))
    np.testing.assert_array_equal(tuned.get_weights()[0], saved["weights"][0])


def fingerprint_of(build=models.classifier, key_sum=1, **changes):
    call = {
        "uses": ColumnUses("x", "y"),
        "class_weight": None,
        "batch_size": 8,
        "seed": 0,
        "preprocess": None,
        "fill": None,
        "shuffle": True,
    }
    config = type("FitConfig", (), call | changes)
    program = Program(
        code={}, settings={}, data={}, build_model="", weights_as_built=0, callbacks={}
    )
    rows = SimpleNamespace(rows=10, key_sum=key_sum)
    whole = Fingerprint(fingerprint(config, build()), program).with_rows(rows)
    return json.loads(json.dumps(whole.fingerprint))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_sum": 2}, "other data"),
        ({"uses": ColumnUses("x", "z")}, r"other data: data\.y was 'y' and is now 'z'"),
        ({"build": lambda: models.classifier(None, keras.layers.ReLU())}, "other model"),
        ({"build": lambda: models.classifier(keras.optimizers.SGD())}, "other optimizer.*SGD"),
        ({"build": lambda: models.classifier(keras.optimizers.Adam(0.5))}, "learning_rate was"),
        ({"build": lambda: models.classifier(loss="mse")}, "other loss.*'mse'"),
        ({"class_weight": {1: 2.0}}, "other loss"),
        ({"preprocess": lambda batch: batch}, r"data\.preprocess was None"),
        ({"batch_size": 9}, "other batch size"),
        ({"seed": 9}, "other seed"),
    ],
)
def test_another_call_is_refused_by_name(change, message):
    def edits(**change):
        saved = {"fingerprint": fingerprint_of(), "position": {"history": {}}}
        return list(Fingerprint(fingerprint_of(**change), None).edits_since(saved, False, False))

    assert not edits()
    assert re.search(message, edits(**change)[0])
