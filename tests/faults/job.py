"""The job that faults are injected into. Its chief pauses at the moment that a test asks for."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tfos_app as tfos
from tests.processes import wait_until
from tfos_app.spark.internals import jvm_of

EPOCHS, STEPS = 8, 6


@dataclass(frozen=True)
class Gate:
    """Files through which the test and the chief take turns."""

    folder: Path

    def arm(self, moment, updates=0):
        """It lets a waiting chief go on, and is for a later attempt than that one's."""
        reached = self.folder / "reached"
        spared = reached.read_text() if reached.exists() else ""
        (self.folder / "arming").write_text(json.dumps([moment, updates, spared]))
        for name in ("reached", "fired"):
            (self.folder / name).unlink(missing_ok=True)
        (self.folder / "arming").rename(self.folder / "armed")

    def await_chief(self):
        wait_until((self.folder / "reached").exists, "the chief to reach the fault", 240)

    def release(self):
        (self.folder / "fired").touch()

    def pass_through(self, moment, updates=math.inf):
        if json.loads(os.environ["TF_CONFIG"])["task"] != {"type": "worker", "index": 0}:
            return
        armed = self.folder / "armed"
        wanted, from_update, spared = json.loads(armed.read_text() if armed.exists() else "[0,0,0]")
        # Each attempt has other ports.
        if wanted == moment and updates >= from_update and spared != os.environ["TF_CONFIG"]:
            (self.folder / "reaching").write_text(os.environ["TF_CONFIG"])
            armed.unlink()
            (self.folder / "reaching").rename(self.folder / "reached")
        elif moment == "checkpoint":
            return
        # While a checkpoint is held up, training must not run on to its end.
        wait_until(self._is_open, "the fault")

    def hold_up_commits(self):
        """On a node."""
        from tfos_app.runs.folder import RunFolder

        write_json = RunFolder.write_json

        def pausing(folder, uri, content):
            if uri.endswith("COMMITTED"):
                self.pass_through("checkpoint", int(uri.split("/")[-2].removeprefix("step-")))
            write_json(folder, uri, content)

        RunFolder.write_json = pausing

    def callback(gate):
        import keras

        class Pause(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                if 0 < batch < STEPS - 1:
                    gate.pass_through("epoch", int(self.model.optimizer.iterations))

        return Pause()

    def _is_open(self):
        return (self.folder / "fired").exists() or not (self.folder / "reached").exists()


def disturbed(gate, moment, updates, disturb, train):
    def act():
        gate.await_chief()
        try:
            disturb()
        finally:
            gate.release()

    gate.arm(moment, updates)
    with ThreadPoolExecutor() as pool:
        acted = pool.submit(act)
        result = train()
        acted.result()
    return result


def train(spark, gate, run_dir, cluster, more_callbacks=(), tables=False, **options):
    """A model with Dropout and BatchNormalization, and callbacks that keep state.

    With `tables`, it is a recommender whose tables are divided.
    """
    import keras

    from tests import models, recommenders

    def rows(count, seed, sizes=None):
        columns = (recommenders.clicks if tables else models.table)(count, seed)
        # Spark Connect has no RDD.
        return models.as_rdd(spark, columns, sizes) if jvm_of(spark) else columns

    def build():
        gate.hold_up_commits()
        gate.pass_through("start-up")
        return recommenders.stock() if tables else models.with_dropout()

    callbacks = [
        gate.callback(),
        keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=10, factor=0.5),
        keras.callbacks.EarlyStopping(patience=99, min_delta=0.3, restore_best_weights=True),
        *more_callbacks,
    ]
    settings = {"epochs": EPOCHS, "checkpoint_every_s": 0.001, "sync": True, "verbose": False}
    return tfos.fit(
        build,
        rows(STEPS * 16, 0, [70, 0, 26]),
        **(recommenders.CALL if tables else {"x": "features", "y": "label"}),
        validation=rows(20, 1),
        batch_size=16,
        callbacks=callbacks,
        cluster=cluster,
        run_dir=run_dir,
        **settings | options,
    )


def outcome_of(result):
    """All that must be bit-identical to an undisturbed run."""
    model = result.load_model()
    values = [each.numpy().tobytes() for each in (*model.weights, *model.optimizer.variables)]
    return values, result.history
