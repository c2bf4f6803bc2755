"""The controller's deadlines and root causes, with their default lengths on a scripted clock."""

import logging
import math
import re
import signal

import pytest

import tfos_app as tfos
from tests.simulation import Simulation
from tfos_app.cluster import messages, needs
from tfos_app.cluster.controller.server import Closed
from tfos_app.cluster.launchers.base import Cancelled, Lost

TWO, WITH_PS = tfos.Cluster(2), tfos.Cluster(2, ps=1)
LIMITS = tfos.Timeouts()


@pytest.fixture
def simulation(tmp_path):
    return Simulation(tmp_path)


@pytest.fixture
def failure_of(simulation):
    def run(script, cluster=TWO, **options):
        with pytest.raises(tfos.JobFailed) as caught:
            simulation.run(cluster, script, **options)
        return caught.value

    return run


def returning(node):
    node.returns(node.name)
    yield 0


def on(name, action):
    """A script in which that node acts, and the others wait for it."""

    def script(node):
        yield 1
        node.awaits_peers = node.name != name
        if node.name == name:
            action(node)

    return script


def peer_loss():
    return type("UnavailableError", (Exception,), {})("socket closed")


@pytest.mark.parametrize(
    ("later_s", "last"), [(2, "ValueError: the real cause"), (5, "socket closed")]
)
def test_a_symptom_waits_briefly_for_the_cause_that_follows_it(failure_of, later_s, last):
    def fail(node):
        yield 0 if node.node.is_chief else later_s
        node.raises(peer_loss() if node.node.is_chief else ValueError("the real cause"))

    assert str(failure_of(fail)).endswith(last)


def test_a_passing_error_is_retried(simulation, caplog):
    def flaky(node):
        yield 0
        if node.launch.attempt < 3 and node.node.is_chief:
            node.raises(ConnectionError("try again"))
        else:
            node.returns(node.launch.attempt)

    outcome = simulation.run(TWO, flaky, max_restarts=2)
    assert (outcome.attempts, outcome.values["worker:1"]) == (3, 3)
    assert caplog.text.count("ConnectionError: try again") == 2


def test_a_killed_worker_is_retried_and_hints_at_memory(failure_of):
    killed = on("worker:1", lambda node: node.agent_says(messages.Exited(-signal.SIGKILL)))
    error = failure_of(killed, max_restarts=1)
    assert (error.root_cause.kind, error.root_cause.node) == ("vanished", "worker:1")
    assert re.search("attempt 2 of 2(?s:.*)killed by SIGKILL(?s:.*)memoryOverhead", str(error))


@pytest.mark.parametrize(
    ("kind", "summary"),
    [(needs.FUNCTION, "vanished, exit code 3"), (needs.COMMANDS, "failed, exit code 3")],
)
def test_an_exit_code_is_how_a_command_raises(failure_of, kind, summary):
    exiting = on("worker:1", lambda node: node.agent_says(messages.Exited(3)))
    assert failure_of(exiting, needs=kind).root_cause.summary == summary


@pytest.mark.parametrize(
    ("kind", "error"), [(needs.FIT, tfos.SpecError), (needs.FUNCTION, tfos.JobFailed)]
)
def test_only_our_own_refusal_is_raised_as_it_is(simulation, kind, error):
    refusing = on("worker:1", lambda node: node.raises(tfos.SpecError("no such column")))
    with pytest.raises(error, match="no such column"):
        simulation.run(TWO, refusing, needs=kind)


@pytest.mark.parametrize(
    ("part", "words"),
    [("is_frozen", "its process is frozen"), ("agent_is_frozen", "its executor is frozen")],
)
def test_silence_ends_at_the_heartbeat_deadline(simulation, failure_of, part, words):
    cause = failure_of(on("worker:1", lambda node: setattr(node, part, True))).root_cause
    assert (cause.kind, cause.node, cause.host) == ("frozen", "worker:1", "host-worker-1")
    assert words in cause.summary and "Timeouts(heartbeat_s=...)" in cause.summary
    assert LIMITS.heartbeat_s < simulation.launch.now < LIMITS.heartbeat_s + 15


@pytest.mark.parametrize("kind", [needs.FUNCTION, needs.FIT])
def test_a_stall_blames_the_node_that_the_others_wait_for(simulation, failure_of, kind):
    # For code that counts its steps, a busy processor is no progress.
    stuck = on("worker:1", lambda node: setattr(node, "is_busy", kind.reports_progress))
    cause = failure_of(stuck, needs=kind).root_cause
    assert (cause.kind, cause.node) == ("stalled", "worker:1")
    assert cause.detail == "main thread of worker:1"
    assert LIMITS.progress_s < simulation.launch.now < LIMITS.progress_s + 15


def test_a_frozen_host_is_blamed_although_its_agent_beat_last(failure_of):
    def script(node):
        node.is_frozen = node.name == "worker:1"
        yield 2
        node.agent_is_frozen = node.is_frozen

    assert "its executor is frozen" in failure_of(script).root_cause.summary


def test_when_all_wait_the_network_is_suspected(failure_of):
    assert "Check the network" in failure_of(on("nobody", print)).root_cause.detail


def test_slow_data_steady_steps_and_silent_work_are_progress(simulation):
    def late(node):
        node.launch.computing_until_s = node.starts_in_s = LIMITS.progress_s + 100

    def work(node):
        for _ in range(2):
            yield LIMITS.progress_s - 100
            node.says(messages.Beat(moved=True))
        node.is_frozen = node.is_busy = True
        yield LIMITS.progress_s + 100
        node.returns(True)

    assert simulation.run(tfos.Cluster(1), work, late).values == {"worker:0": True}


def test_data_that_stands_still_ends_in_a_deadline(simulation):
    def never(node):
        node.launch.computing_until_s = node.starts_in_s = math.inf
        node.launch.computes_steadily = False

    with pytest.raises(tfos.LaunchError, match="computing the data made no progress for 900 s"):
        simulation.run(TWO, returning, never)


def delayed(name, step, seconds):
    return lambda node: setattr(node, step, seconds if node.name == name else 0)


def test_a_node_that_never_starts_or_never_loads_is_named(simulation, failure_of):
    expected = r"3 nodes are needed, and 1 of them had not started after 300 s.* Look for ps:0"
    with pytest.raises(tfos.LaunchError, match=expected):
        simulation.run(WITH_PS, returning, delayed("ps:0", "starts_in_s", math.inf))
    cause = failure_of(returning, before=delayed("worker:1", "loads_in_s", math.inf)).root_cause
    assert (cause.kind, cause.node) == ("stalled", "worker:1") and "startup_s" in cause.summary


def test_the_log_explains_a_slow_start(simulation, caplog):
    def slow(node):
        delayed("ps:0", "starts_in_s", 15)(node)
        delayed("worker:0", "loads_in_s", 25)(node)
        delayed("worker:1", "caches_in_s", 20)(node)

    caplog.set_level(logging.DEBUG, "tfos_app")
    simulation.run(WITH_PS, returning, slow)
    for line in (
        "worker:1 (awaiting rows), ps:0 (not started)",
        "All 3 agents are there, after 15.0 s",
        "After 20 s, waiting for worker:0 (loading code), worker:1 (awaiting rows)\n",
        "worker:0 has loaded its code, after 25.0 s",
        "All nodes have their code and rows, after 35.0 s",
    ):
        assert line in caplog.text


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_slow_chief_and_a_busy_ps_are_waited_for(simulation, caplog, is_busy):
    def finish(node):
        node.is_busy = is_busy
        yield {"worker:0": 600, "worker:1": 0, "ps:0": 700}[node.name]
        node.returns()

    values = simulation.run(WITH_PS, finish).values
    assert list(values) == ["worker:0", "worker:1", "ps:0"][: 2 + is_busy]
    assert ("ps:0 had not returned" in caplog.text) != is_busy


@pytest.mark.parametrize(
    ("kind", "words", "after_s"),
    [(needs.FUNCTION, "nothing to checkpoint", 0), (needs.FIT, "no time to checkpoint", 25)],
)
def test_sigterm_leaves_time_only_to_code_that_can_use_it(
    simulation, failure_of, kind, words, after_s
):
    signalled = on("worker:1", lambda node: node.agent_says(messages.Terminate()))
    cause = failure_of(signalled, needs=kind).root_cause
    assert (cause.kind, cause.node) == ("terminated", "worker:1") and words in cause.summary
    assert messages.Terminate() in simulation.nodes["worker:0"].told
    assert after_s < simulation.launch.now < after_s + 5


def test_a_driver_that_was_suspended_blames_itself(failure_of):
    def suspend(node):
        node.launch.now += 100
        node.agent_says(Closed())

    cause = failure_of(on("worker:1", suspend)).root_cause
    assert (cause.kind, cause.node) == ("frozen", "the driver") and "for 100 s" in cause.summary


def test_the_scheduler_knows_which_agent_went_first(simulation, failure_of):
    def bystander(node):
        node.agent_says(Closed())
        lost = Lost("preempted", simulation.nodes["worker:1"].node)
        node.launch.after(1, lambda: node.launch.fail(lost))

    cause = failure_of(on("worker:0", bystander)).root_cause
    assert (cause.node, cause.summary) == ("worker:1", "vanished with its executor")
    assert "The scheduler said: preempted" in cause.detail


def test_a_cancelled_job_is_not_restarted(failure_of):
    error = failure_of(on("worker:0", lambda n: n.launch.fail(Cancelled("by ann"))), max_restarts=1)
    assert error.root_cause.kind == "cancelled" and "attempt 1 of 2" in str(error)
