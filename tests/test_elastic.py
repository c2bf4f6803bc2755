"""`Cluster(workers=(2, 8))`: the controller's choices on a scripted clock, and a real run."""

import threading

import pytest

import tfos_app as tfos
from tests.drivers import Driver
from tests.sessions import session
from tests.simulation import Simulation
from tfos_app.cluster import messages, needs
from tfos_app.cluster.controller import sizing
from tfos_app.cluster.controller.server import Closed
from tfos_app.runs.checkpoints import MARKER, name_of

ELASTIC = tfos.Cluster((2, 4))


class Terminated(Exception):
    pass


@pytest.fixture
def simulation(tmp_path):
    return Simulation(tmp_path)


def commit(run_dir, updates):
    (folder := run_dir / "checkpoints" / name_of(updates)).mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()


def training(run_dir, seconds, each_second=lambda node, step: None):
    """As a trainer does, it reports its steps, and stops after a checkpoint when it is told to."""

    def script(node):
        for step in range(seconds):
            node.says(messages.Progress(0, 1, step, seconds, {}))
            each_second(node, step)
            yield 1
            if messages.Terminate() in node.told:
                commit(run_dir, node.launch.attempt)
                return node.raises(Terminated())
        return node.returns()

    return script


def run(simulation, script, slots, **options):
    simulation.slots = slots
    return simulation.run(ELASTIC, script, needs=needs.FIT, verbose=False, **options)


@pytest.mark.parametrize(("slots", "size"), [(2, 2), (3, 3), (9, 4)])
def test_it_starts_with_the_slots_that_are_free(simulation, tmp_path, slots, size):
    assert len(run(simulation, training(tmp_path, 3), slots).values) == size


def test_executors_that_arrive_in_turn_cost_one_restart(simulation, tmp_path):
    def arrive(node, step):
        simulation.slots = max(simulation.slots, {10: 3, 13: 4}.get(step, 0))

    run(simulation, training(tmp_path, 60, arrive), slots=2)
    assert simulation.sizes == [2, 4]


def test_it_does_not_grow_when_the_end_is_nearer_than_a_start(simulation, tmp_path):
    def arrive(node, step):
        simulation.slots = 4 if step > 20 else 2

    run(
        simulation, training(tmp_path, 60, arrive), 2, before=lambda n: setattr(n, "loads_in_s", 30)
    )
    assert simulation.sizes == [2]


@pytest.mark.parametrize("sizes", [[4, 3], [2, 2]])
def test_a_decommission_gets_a_checkpoint_first(simulation, tmp_path, caplog, sizes):
    def announce(node, step):
        is_going = node.launch.attempt == 1 and step >= 5
        simulation.slots = sizes[0] - 1 if is_going else sizes[node.launch.attempt - 1]

    run(simulation, training(tmp_path, 20, announce), slots=sizes[0])
    assert simulation.sizes == sizes and f"Resizing the cluster, from {sizes[0]} " in caplog.text
    assert (tmp_path / "checkpoints" / name_of(1)).exists()


@pytest.mark.parametrize(
    ("slots", "is_a_barrier", "sizes"),
    [(3, False, [3, 2]), (20, False, [8, 2]), (8, True, [8, 7, 6, 5, 4, 3, 2])],
)
def test_slots_on_which_nothing_starts_are_given_up(
    simulation, tmp_path, slots, is_a_barrier, sizes
):
    def take_slots(node):
        is_blocked = simulation.sizes[-1] > 2 if is_a_barrier else node.node.index >= 2
        node.starts_in_s = 10**6 if is_blocked else 0

    simulation.slots = slots
    options = {"needs": needs.FIT, "verbose": False, "before": take_slots}
    simulation.run(tfos.Cluster((2, 8)), training(tmp_path, 60), **options)
    assert simulation.sizes == sizes


def test_a_slot_that_was_given_up_is_tried_again(simulation, tmp_path, monkeypatch):
    def take_a_slot(node):
        node.starts_in_s = 10**6 if (node.name, node.launch.attempt) == ("worker:2", 1) else 0

    monkeypatch.setattr(sizing, "_NEXT_TRY_S", 20)
    run(simulation, training(tmp_path, 60), slots=3, before=take_a_slot)
    assert simulation.sizes == [3, 2, 3]


@pytest.mark.parametrize("gets_on", [True, False])
def test_losses_are_free_while_the_run_gets_on(simulation, tmp_path, gets_on):
    def preempt(node, step):
        if (node.name, step) == ("worker:1", 2) and node.launch.attempt < 9:
            commit(tmp_path, node.launch.attempt if gets_on else 1)
            node.agent_says(Closed())

    if gets_on:
        assert run(simulation, training(tmp_path, 10, preempt), slots=4).attempts == 9
        return
    with pytest.raises(tfos.JobFailed, match=r"(?s)attempt 5, the last of 4 in.*1, vanished"):
        run(simulation, training(tmp_path, 10, preempt), slots=4)


def test_an_error_still_uses_up_restarts(simulation, tmp_path):
    def fail(node, step):
        commit(tmp_path, node.launch.attempt)
        node.raises(OSError("flaky"))

    with pytest.raises(tfos.JobFailed, match="flaky"):
        run(simulation, training(tmp_path, 10, fail), slots=2, max_restarts=1)
    assert simulation.sizes == [2, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tfos.Cluster((3, 2)), "the most workers must be a whole number, 3 or more"),
        (lambda: tfos.Cluster([0, 2]), "the fewest workers must be"),
        (lambda: tfos.Cluster((1, 2, 3)), "workers must be a whole number"),
        (lambda: tfos.Cluster((1, 2), launcher=tfos.Local()), r"needs the launcher Spark\(\)"),
        (lambda: tfos.run(print, cluster=ELASTIC), "only fit can change its size"),
        (lambda: tfos.fit(dict, "a", x="x", cluster=tfos.Cluster((1, 2), 1)), "Pass sync=True"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tfos.SpecError, match=message):
        call()


@pytest.mark.full
def test_one_worker_is_held_to_what_several_could_share(forked_nodes, tmp_path):
    from tests import keras_patterns, models

    def call(name):
        pattern = keras_patterns.PATTERNS[name]
        rows = models.as_file(tmp_path / name, columns)
        options = {"x": pattern.x, "y": pattern.y, "batch_size": 10}
        where = {"cluster": tfos.Cluster((1, 2)), "run_dir": tmp_path / f"{name}-run"}
        result = tfos.fit(pattern.build, rows, shuffle=False, **options, **where)
        return result.load_model(), models.one_process(pattern.build, columns, **options)

    session("local[1]")
    columns = keras_patterns.table(23)
    models.assert_same_weights(*call("the_dice_loss"), 1e-5)
    with pytest.raises(tfos.SpecError, match="per_worker=True"):
        call("retrieval_with_keras_rs")


@pytest.mark.full
def test_three_workers_then_two_then_three_on_a_standalone_master(forked_nodes, tmp_path):
    def stretch(spark):
        from tests.elastic import shrink_and_grow

        return shrink_and_grow(spark, tmp_path / "run", tmp_path)

    with Driver(tmp_path, "local-cluster[3,1,512]") as driver:
        assert driver.call(stretch) == [3, 2, 3]


@pytest.mark.full
@pytest.mark.extra
def test_it_has_dynamic_allocation_ask_for_more(forked_nodes, tmp_path):
    def grow(spark):
        from tests import elastic

        run = elastic.Run(tmp_path / "run", tmp_path)
        threading.Thread(target=run.hurry, args=(2,), daemon=True).start()
        return run.fit(elastic.table(spark).coalesce(1), (1, 2)).history["total"], run.sizes

    conf = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.shuffleTracking.enabled": "true",
        "spark.executor.cores": "1",
    }
    with Driver(tmp_path, "local-cluster[2,1,512]", conf) as driver:
        assert driver.call(grow) == ([499_500] * 2, [1, 2])
