"""Injects seeded faults into real runs, one in each attempt, and checks what comes of each."""

import contextlib
import itertools
import random
import re
import signal
from dataclasses import dataclass
from functools import partial

import tfos_app as tfos
from tests import processes
from tests.drivers import CONNECT, Driver
from tests.faults import job

NODES = {"chief": "worker:0", "worker": "worker:1", "ps": "ps:0"}
TARGETS = (*NODES, "executor", "driver")
ACTIONS = ("kill", "freeze")
MOMENTS = ("start-up", "epoch", "checkpoint")
# An elastic run may use no restart, and one with tables has them on its ps.
KINDS = ("plain", "elastic", "connect", "tables")
FAULTS_PER_RUN = 5
TIMEOUTS = tfos.Timeouts(heartbeat_s=5, lease_s=6)
MASTER = "local-cluster[3,1,512]"
CONF = {"spark.deploy.maxExecutorRetries": "-1"}


@dataclass(frozen=True)
class Fault:
    target: str
    action: str
    moment: str

    def __str__(self):
        return f"{self.action} the {self.target} at {self.moment}"

    @property
    def cause(self):
        """The root cause that the driver must report."""
        if self.target == "driver":
            return "the driver, silent for"
        node = NODES.get(self.target, "worker:1")
        if self.target == "executor":
            how = {"kill": "vanished with its executor", "freeze": ".*its executor is frozen"}
        else:
            how = {"kill": "vanished, killed by SIGKILL", "freeze": ".*its process is frozen"}
        return rf"{node} on \S+, {how[self.action]}"


def draw(count, seed, kind="plain"):
    """Every ten faults hold each target and action, and every thirty each combination."""
    if kind == "connect":
        # The driver is then a client, and the controller is in another process.
        return [fault for fault in draw(2 * count + 10, seed) if fault.target != "driver"][:count]
    chooser, faults = random.Random(seed), []
    while len(faults) < count:
        pairs = list(itertools.product(TARGETS, ACTIONS))
        first = chooser.randrange(3)
        for turn in range(first, first + 3):
            ten = [Fault(*pair, MOMENTS[(n + turn) % 3]) for n, pair in enumerate(pairs)]
            faults += chooser.sample(ten, len(ten))
    return faults[:count]


class Campaign(contextlib.AbstractContextManager):
    def __init__(self, folder, seed, report=print, kind="plain"):
        self._kind = kind
        self._folder, self._random, self._report = folder, random.Random(seed), report
        self._gate = job.Gate(folder)
        self._runs = itertools.count()
        self._undisturbed = {}
        self._driver = self._new_driver()

    def __exit__(self, *_):
        self._driver.__exit__()

    def inject(self, faults):
        """Yields each fault once its run has ended just as an undisturbed one does."""
        for start in range(0, len(faults), FAULTS_PER_RUN):
            some = faults[start : start + FAULTS_PER_RUN]
            self._run(some)
            yield from some

    def _run(self, faults):
        ps = int(any(fault.target == "ps" for fault in faults) or self._random.random() < 0.3)
        ps = 1 if self._kind == "tables" else ps
        if ps not in self._undisturbed:
            self._undisturbed[ps] = self._driver.call(self._job(ps, shared_memory=True))
        self._call = self._job(ps, shared_memory=self._random.random() < 0.5)
        # Each fault lies in an epoch of its own, so that there is always training left.
        due = [(n + 1) * job.STEPS + self._random.randrange(4) for n in range(len(faults))]
        self._gate.arm(faults[0].moment, due[0])
        self._outcome = self._driver.submit(self._call)
        for number, fault in enumerate(faults):
            self._gate.await_chief()
            self._fire(fault)
            if number + 1 < len(faults):
                self._await_cause(fault, partial(self._arm, faults, due, number + 1))
            else:
                self._await_cause(fault, self._gate.release)
        assert self._driver.result(self._outcome) == self._undisturbed[ps], "the result differs"
        self._report(f"The run with those {len(faults)} faults ended bit-identical")
        assert not self._driver.nodes()
        processes.wait_until(lambda: not any(self._driver.scratch.iterdir()), "the caches to go")

    def _arm(self, faults, due, number):
        self._gate.arm(faults[number].moment, due[number])

    def _fire(self, fault):
        driver = self._driver
        driver.family()
        self._nodes, self._seen = driver.nodes(), len(driver.output)
        self._victims = self._victims_of(fault)
        assert self._victims and not any(map(processes.is_gone, self._victims))
        processes.send(self._victims, signal.SIGKILL if fault.action == "kill" else signal.SIGSTOP)
        hit = processes.is_gone if fault.action == "kill" else lambda p: p.status() == "stopped"
        processes.wait_until(lambda: all(map(hit, self._victims)), f"{fault} to fire")

    def _victims_of(self, fault):
        if fault.target == "driver":
            return [self._driver.process]
        (node,) = self._driver.nodes(NODES.get(fault.target, "worker:1"))
        self._hit = node
        if fault.target != "executor":
            return [node]
        executor = processes.executor_of(node)
        # A frozen host stops everything on it. A killed JVM leaves its children to notice.
        return [executor, *[node, *executor.children(recursive=True)] * (fault.action == "freeze")]

    def _await_cause(self, fault, open_gate):
        # Released too soon, a small job could finish without its executor's JVM, or without its
        # driver between two rounds.
        if fault.target == "driver":
            processes.await_gone(self._nodes)
        elif fault.target == "executor" and fault.action == "kill":
            processes.await_gone([self._hit])
        open_gate()
        if fault.target == "driver" and fault.action == "kill":
            processes.wait_until(lambda: not any(self._driver.scratch.iterdir()), "the caches")
            self._driver.__exit__()
            self._driver = self._new_driver()
            self._outcome = self._driver.submit(self._call)
            return self._report(f"{fault}: nothing left behind; called again")
        if fault.action == "freeze" and fault.target == "driver":
            processes.send(self._victims, signal.SIGCONT)
        cause = processes.wait_until(
            lambda: re.search("Root cause: (.*)\n", self._driver.output[self._seen :]), "a cause"
        )[1]
        assert re.match(fault.cause, cause), f"{fault} was reported as: {cause}"
        if fault.action == "freeze" and fault.target == "executor":
            processes.send(self._victims, signal.SIGCONT)
        processes.await_gone(self._nodes if fault.target == "driver" else [self._hit])
        return self._report(f"{fault}: {cause}")

    def _job(self, ps, shared_memory):
        is_elastic = self._kind == "elastic"
        options = {
            "tables": self._kind == "tables",
            "max_restarts": FAULTS_PER_RUN * (not is_elastic),
        }
        workers = (2, 2) if is_elastic else 2
        cluster = tfos.Cluster(workers, ps, shared_memory=shared_memory, timeouts=TIMEOUTS)
        # On HDFS a commit is so slow that this small job would end before its later faults.
        gate, run_dir = self._gate, f"file://{self._folder}/run-{next(self._runs)}"
        return lambda spark: job.outcome_of(job.train(spark, gate, run_dir, cluster, **options))

    def _new_driver(self):
        return Driver(self._folder / "driver", CONNECT * (self._kind == "connect") + MASTER, CONF)
