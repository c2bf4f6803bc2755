"""Several fits at once, from the threads of one session."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import optuna
import pytest
from optuna_integration import KerasPruningCallback

import tfos_app as tfos
from tests import models, processes, sessions
from tfos_app.cluster.launchers.spark.turns import Turn, is_any_waiting

pytestmark = pytest.mark.no_saved_model
ROWS = models.table(60)
DYNAMIC = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.dynamicAllocation.initialExecutors": "1",
    "spark.executor.memory": "512m",
}


def test_a_turn_comes_when_all_older_ones_have_their_nodes():
    first, second, third = turns = Turn(), Turn(), Turn()
    try:
        assert first.wait() and first.waiting() is None and second.waiting() != second.waiting()
        with ThreadPoolExecutor() as pool:
            waits = [pool.submit(turn.wait) for turn in (second, third)]
            first.formed()
            assert waits[0].result(30) and not waits[1].done() and second.waiting()
            third.end()
            assert waits[1].result(30) is False
        first.end()
        assert second.waiting() is None and is_any_waiting()
        second.formed()
        assert not is_any_waiting()
        second.lacks_nodes()
        assert is_any_waiting()
    finally:
        for turn in turns:
            turn.end()


@pytest.mark.full
@pytest.mark.parametrize("slots", [4, 2])
def test_a_study_of_two_trials_at_a_time(slots, tmp_path, forked_nodes):
    frame = models.as_frame(sessions.session(f"local[{slots}]"), ROWS)
    # With four slots, the first two trials get past it only if both are training.
    together, rates = threading.Barrier(slots // 2, timeout=200), [0.05, 0.05, 0.0]

    def objective(trial):
        rate = rates[trial.number]
        meet = keras.callbacks.LambdaCallback(
            on_train_begin=lambda _: trial.number < 2 and together.wait()
        )
        result = tfos.fit(
            lambda: models.classifier(keras.optimizers.Adam(rate)),
            frame,
            x="features",
            y="label",
            epochs=4,
            batch_size=10,
            cluster=tfos.Cluster(2),
            run_dir=tmp_path / str(trial.number),
            driver_callbacks=[meet, KerasPruningCallback(trial, "loss")],
        )
        assert result.attempts == 1
        return result.history["loss"][-1]

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1, n_warmup_steps=2))
    study.optimize(objective, len(rates), n_jobs=2)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "COMPLETE", "PRUNED"]
    processes.wait_until(lambda: not processes.nodes(), "the nodes' end", 20)
    assert not frame.sparkSession.sparkContext.statusTracker().getActiveJobsIds()


@pytest.mark.full
def test_plain_tasks_never_hold_each_others_slots_and_waiting_is_not_late(tmp_path):
    """Under dynamic allocation there is no barrier. Three clusters want two of three slots."""
    spark = sessions.session("local-cluster[1,3,512]", DYNAMIC)
    spark.sparkContext.range(3, numSlices=3).map(str).count()
    cluster = tfos.Cluster(2, timeouts=tfos.Timeouts(startup_s=12))

    def hold(ctx):
        threading.Event().wait(5)
        return ctx.rank

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda n: tfos.run(hold, cluster=cluster, run_dir=tmp_path / n), "abc")
        assert [sorted(each.values.values()) for each in results] == [[0, 1]] * 3
