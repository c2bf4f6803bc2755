"""After a loss, the others keep their process, their rows and their state."""

import gc
import json
import logging
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest

import tfos_app as tfos
from tests import processes
from tests.drivers import Driver
from tests.simulation import Simulation
from tfos_app.cluster import messages, needs
from tfos_app.cluster.controller.server import Closed
from tfos_app.system.signals import SignalHandler

ROWS, BATCH_SIZE, EPOCHS = 240, 12, 2
# It lies in the second epoch, and a snapshot falls between its start and this.
LAST_STEP = 31
BUILDS = []


@pytest.fixture
def simulation(tmp_path):
    return Simulation(tmp_path)


def losing(lose, name="worker:1"):
    def script(node):
        node.says(messages.Interruptible())
        yield 1
        if node.launch.attempt > 1:
            node.returns()
        elif node.name == name:
            lose(node)

    return script


def crash(node):
    node.agent_says(messages.Exited(-9))


def vanish(node):
    node.agent_says(Closed())


def run(simulation, cluster, script, max_restarts=1, **options):
    outcome = simulation.run(cluster, script, max_restarts=max_restarts, needs=needs.FIT, **options)
    nodes = [simulation.nodes[name] for name in outcome.values]
    return {node.name: node.earlier and (node.earlier.name, kept(node.earlier)) for node in nodes}


def kept(node):
    return next(each for each in node.told if isinstance(each, messages.Rejoin)).keeps_process


def test_where_only_a_process_is_lost_every_agent_stays(simulation):
    assert run(simulation, tfos.Cluster(2), losing(crash)) == {
        "worker:0": ("worker:0", True),
        "worker:1": ("worker:1", False),
    }


@pytest.mark.parametrize("is_divisible", [False, True])
def test_a_lost_chief_is_replaced_and_another_rescues(simulation, is_divisible):
    simulation.is_divisible, first = is_divisible, {}

    def note(node):
        first.setdefault(node.name, node)

    found = run(simulation, tfos.Cluster(3), losing(vanish, "worker:0"), before=note)
    asked = [n for n, node in first.items() if messages.Rescue({}) in node.told]
    assert asked == ["worker:1"] and found.pop("worker:0") is None
    assert not first["worker:0"]._client.is_open
    assert found == {name: (name, True) if is_divisible else None for name in found}


def test_the_last_worker_fills_the_gap_of_a_smaller_cluster(simulation):
    def lose(node):
        simulation.slots = 2
        vanish(node)

    simulation.is_divisible, simulation.slots = True, 3
    assert run(simulation, tfos.Cluster((1, 3)), losing(lose, "worker:0")) == {
        "worker:0": ("worker:2", True),
        "worker:1": ("worker:1", True),
    }


def test_a_node_that_does_not_obey_is_ended(simulation):
    def stick(node):
        node.is_busy = node.name == "worker:0"

    found = run(simulation, tfos.Cluster(3), losing(crash), before=stick)
    assert [is_kept for _, is_kept in found.values()] == [False, False, True]


def test_with_no_checkpoint_only_the_agents_stay(simulation):
    def untrained(node):
        node.has_checkpoint = False

    found = run(simulation, tfos.Cluster(2), losing(crash), before=untrained)
    assert found == {name: (name, False) for name in found}


def test_an_error_leaves_no_survivors(simulation):
    script = losing(lambda node: node.raises(OSError("flaky")))
    assert not any(run(simulation, tfos.Cluster(2), script).values())


def test_sigterm_between_attempts_stops_the_survivors(simulation):
    simulation.await_replacements = lambda _: signal.raise_signal(signal.SIGTERM)
    passed_on = threading.Event()
    with SignalHandler(passed_on.set), pytest.raises(tfos.JobFailed, match="attempt 1 of 2"):
        run(simulation, tfos.Cluster(2), losing(crash))
    assert passed_on.is_set() and simulation.sizes == [2]
    assert all(messages.Stop() in node.told for node in simulation.nodes.values())


def test_a_survivor_that_never_comes_is_a_loss(simulation):
    def stay_away(node):
        node.starts_in_s = 10**6 if node.earlier and node.name == "worker:0" else 0

    with pytest.raises(tfos.JobFailed, match=r"(?s)attempt 2 of 2.*worker:0.*no heartbeat"):
        run(simulation, tfos.Cluster(2), losing(crash), before=stay_away)


@pytest.mark.parametrize("is_survivor", [True, False])
def test_code_that_cannot_run_twice_gets_fresh_processes_for_free(simulation, is_survivor):
    def script(node):
        if node.earlier and kept(node.earlier) == is_survivor:
            return node.raises(tfos.SpecError("already built"))
        return (yield from losing(crash)(node)) if not node.earlier else None

    assert not any(run(simulation, tfos.Cluster(2), script).values())
    assert simulation.launch.attempt == 3


def table():
    random = np.random.default_rng(0)
    features = random.normal(3, 2, (ROWS, 4)).astype("float32")
    return {"features": features, "label": (features.sum(1) > 12).astype("int64")}


@dataclass(frozen=True)
class Training:
    """It notes in `folder` who took which step, and all workers stop once for a loss."""

    folder: Path
    is_random: bool = True

    def fit(self, data, cluster, name="run", pauses=True):
        import keras

        def step_ended(batch, logs):
            if pauses:
                self.note()

        (self.folder / "steps").mkdir(exist_ok=True)
        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_end=step_ended),
            keras.callbacks.EarlyStopping("loss", 10, 99, restore_best_weights=self.is_random),
            keras.callbacks.CSVLogger(self.folder / f"{name}.csv"),
        ]
        options = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "callbacks": callbacks}
        where = {"cluster": cluster, "run_dir": self.folder / name}
        result = tfos.fit(self.build, data, x="features", y="label", adapt=True, **options, **where)
        model = result.load_model()
        values = [each.numpy() for each in (*model.weights, *model.optimizer.variables)]
        return values, result.history, (self.folder / f"{name}.csv").read_text()

    def build(self):
        import keras
        from keras import layers

        assert not BUILDS, "this module was not loaded again"
        random = [layers.BatchNormalization(), layers.Dropout(0.2)] if self.is_random else []
        hidden = [layers.Normalization(), layers.Dense(8, "tanh"), *random]
        model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1, "sigmoid")])
        model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
        gc.collect()
        earlier = vars(sys).setdefault("models_of_this_test", [])
        (self.folder / f"leaks-{os.getpid()}").write_text(str(sum(bool(m()) for m in earlier)))
        earlier.append(weakref.ref(model))
        BUILDS.append(weakref.ref(model))
        return model

    def note(self):
        step = int(BUILDS[-1]().optimizer.iterations)
        with (self.folder / "steps" / str(os.getpid())).open("a") as file:
            file.write(f"{step}\n")
        if not (self.folder / "lost").exists():
            # Past the time for a snapshot, and short of that for an elastic run's checkpoint.
            time.sleep(2.1 * (step == LAST_STEP - 3))
            if step == LAST_STEP:
                self.pause(json.loads(os.environ["TF_CONFIG"])["task"]["index"])

    def pause(self, rank):
        (self.folder / f"paused-{rank}").write_text(str(os.getpid()))
        processes.wait_until((self.folder / "lost").exists, "the loss", 60)

    def lose(self, rank, workers, kill):
        """`kill` gets that worker's process."""
        files = [self.folder / f"paused-{n}" for n in range(workers)]
        processes.wait_until(lambda: all(f.exists() and f.read_text() for f in files), "the pause")
        kill(victim := psutil.Process(int(files[rank].read_text())))
        processes.await_gone([victim])
        (self.folder / "lost").touch()
        return [int(file.read_text()) for n, file in enumerate(files) if n != rank]

    def steps_of(self, pid):
        return [*map(int, (self.folder / "steps" / str(pid)).read_text().split())]

    def assert_went_on(self, survivors):
        """In their own processes, from a snapshot within the epoch."""
        for pid in survivors:
            again = self.steps_of(pid)[LAST_STEP:]
            assert again == [*range(again[0], EPOCHS * ROWS // BATCH_SIZE + 1)]
            assert LAST_STEP - 3 < again[0] <= LAST_STEP + 1
            assert (self.folder / f"leaks-{pid}").read_text() == "0"


def disturbed(training, data, cluster, rank, kill):
    with ThreadPoolExecutor() as pool:
        survivors = pool.submit(training.lose, rank, cluster.most_workers, kill)
        outcome = training.fit(data, cluster)
        training.assert_went_on(survivors.result())
    return outcome


def assert_equal(one, other, tolerance=0):
    for ours, theirs in zip(one[0], other[0], strict=True):
        np.testing.assert_allclose(ours, theirs, 0, tolerance)
    if not tolerance:
        assert one[1:] == other[1:]


@pytest.mark.full
@pytest.mark.parametrize(("rank", "shared_memory"), [(0, True), (2, False)])
def test_a_killed_process_costs_the_others_a_few_steps(tmp_path, caplog, rank, shared_memory):
    from tests import models

    def kill(node):
        node.kill()
        # Were the rows read again, there would be none.
        rows.rename(tmp_path / "moved")

    caplog.set_level(logging.INFO, "tfos_app")
    training, rows = Training(tmp_path), Path(models.as_file(tmp_path / "rows", table()))
    cluster = tfos.Cluster(3, launcher=tfos.Local(), shared_memory=shared_memory)
    expected = training.fit(rows, cluster, "undisturbed", pauses=False)
    assert_equal(disturbed(training, rows, cluster, rank, kill), expected)
    assert f"worker:{int(rank == 0)} has rescued" in caplog.text


def kill_executor(node):
    processes.executor_of(node).kill()


def frame_of(spark):
    columns = table()
    rows = zip(columns["features"].tolist(), columns["label"].tolist(), strict=True)
    return spark.createDataFrame([*rows], "features array<float>, label long")


@pytest.mark.full
def test_the_others_outlast_an_executor(tmp_path):
    def fixed(spark):
        training, cluster = Training(tmp_path / "fixed"), tfos.Cluster(2)
        training.folder.mkdir()
        expected = training.fit(frame_of(spark), cluster, "undisturbed", pauses=False)
        assert_equal(disturbed(training, frame_of(spark), cluster, 0, kill_executor), expected)
        # Spark computes these rows again, for fresh nodes, and they start from the snapshot.
        training, table_uri = Training(tmp_path / "recomputed"), (tmp_path / "table").as_uri()
        training.folder.mkdir()
        frame_of(spark).write.parquet(table_uri)
        with ThreadPoolExecutor() as pool:
            loss = pool.submit(training.lose, 1, 2, kill_executor)
            outcome = pool.submit(training.fit, spark.read.parquet(table_uri), cluster)
            loss.result()
        assert_equal(outcome.result(), expected)
        firsts = [training.steps_of(file.name)[0] for file in training.folder.glob("steps/*")]
        assert sorted(first > LAST_STEP - 3 for first in firsts) == [False, False, True, True]

    def shrinking(spark):
        def take_away(node):
            words = processes.executor_of(node).cmdline()
            context.killExecutor(words[words.index("--executor-id") + 1])

        training, context = Training(tmp_path / "elastic", False), spark.sparkContext._jsc.sc()
        training.folder.mkdir()
        expected = training.fit(frame_of(spark), tfos.Cluster(1), "undisturbed", pauses=False)
        processes.wait_until(lambda: context.getExecutorIds().size() == 3, "three executors")
        outcome = disturbed(training, frame_of(spark), tfos.Cluster((2, 3)), 0, take_away)
        assert_equal(outcome, expected, 1e-5)

    with Driver(tmp_path, "local-cluster[3,1,512]") as driver:
        driver.call(fixed)
        driver.call(shrinking)
