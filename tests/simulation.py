"""Scripted agents and nodes for the real controller, on a clock that the script moves.

A script is a generator function. It gets a `FakeNode` once the cluster has started, acts through
it, and yields the seconds to let pass. A node whose script has ended sits idle, and keeps beating.
"""

import contextlib
import heapq
import itertools
import pickle
from dataclasses import dataclass

from tfos_app.cluster import messages
from tfos_app.cluster.controller.job import Job
from tfos_app.cluster.controller.restarts import run_job
from tfos_app.cluster.controller.server import Clock, Closed, ControllerServer, Event
from tfos_app.cluster.launchers.base import Launch, Launcher
from tfos_app.cluster.node.client import PeerLost, describe
from tfos_app.cluster.topology import nodes_of
from tfos_app.runs.folder import RunFolder
from tfos_app.system.host import HostFacts


@dataclass(eq=False)
class Connection:
    post: object
    is_open: bool = True

    def hang_up(self):
        self.is_open = False


class FakeNode:
    def __init__(self, launch, node, script):
        self.launch, self.node, self.name, self._script = launch, node, node.name, script
        self.agent_is_frozen = self.is_frozen = self.is_busy = self.awaits_peers = False
        self.loads_in_s = self.caches_in_s = self.starts_in_s = 0
        self.told = []
        self.has_checkpoint = True
        self.earlier = None
        """Itself in the last attempt, if its agent has stayed."""
        self._agent, self._client = Connection(self._to_agent), Connection(self._to_node)

    def start(self):
        facts = HostFacts(f"host-{self.node.role}-{self.node.index}", {}, "", False)
        hello = messages.AgentHello(self.node, facts, "127.0.0.1", 7000, 0)
        self.agent_says(hello, self.starts_in_s)
        self.says(messages.NodeHello(self.node), self.starts_in_s)

    def says(self, message, in_s=0):
        self.launch.after(in_s, lambda: Event(self.node, False, message, self._client))

    def agent_says(self, message, in_s=0):
        self.launch.after(in_s, lambda: Event(self.node, True, message, self._agent))

    def returns(self, value=None):
        self.says(messages.Returned(pickle.dumps(value)))

    def raises(self, error):
        self.says(describe(error))

    def _to_agent(self, message):
        self.told.append(message)
        match message:
            case _ if self.agent_is_frozen:
                pass
            case messages.Beat():
                self.agent_says(messages.Beat(active=self.is_busy))
                if not self.is_frozen:
                    self.says(messages.Beat(active=not self.awaits_peers))
            case messages.Formed():
                self.agent_says(messages.Cached({}), self.caches_in_s)
            case messages.DumpStacks():
                self.agent_says(messages.Stacks(f"another thread\n\nmain thread of {self.name}"))
            case messages.EndNode():
                self.is_frozen = True
                self.agent_says(messages.Exited(-9))
            case messages.Rejoin(config, node):
                self.launch.simulation.add(config, node, earlier=self)
            case messages.Stop():
                self.agent_says(Closed())

    def _to_node(self, message):
        self.told.append(message)
        if isinstance(message, messages.Code):
            self.says(messages.Ready(), self.loads_in_s)
        elif isinstance(message, messages.Go):
            self._advance(self._script(self))
        elif isinstance(message, messages.Interrupt) and not self.is_busy:
            self.raises(PeerLost())
        elif isinstance(message, messages.Rescue):
            self.says(messages.Rescued(self.has_checkpoint))

    def _advance(self, steps):
        if (pause_s := next(steps, None)) is not None:
            self.launch.after(pause_s, lambda: self._advance(steps))


class FakeLaunch(ControllerServer, Launch):
    """One attempt: both the launch, and the server through which the controller sees it."""

    def __init__(self, simulation):
        super().__init__()
        self.simulation, self.is_divisible = simulation, simulation.is_divisible
        self.now, self.computing_until_s, self.computes_steadily = 0.0, 0, True
        self.clock = Clock(lambda: self.now)
        self._due, self._numbers = [], itertools.count()

    def after(self, seconds, action):
        heapq.heappush(self._due, (self.now + seconds, next(self._numbers), action))

    def listening(self, listener):
        self._readable.close()
        return contextlib.closing(listener)

    def next_event(self, timeout_s):
        if self._due and self._due[0][0] <= self.now:
            return heapq.heappop(self._due)[2]()
        self.now += 0.25
        return None

    def preparation(self):
        if self.now >= self.computing_until_s:
            return None
        return self.now if self.computes_steadily else "stuck"

    def why_absent(self, nodes):
        return f"Look for {nodes[0].name}"

    def dismiss(self, nodes):
        pass

    def regroup(self, config, places):
        self.simulation.start(config, staying=places.values())

    def close(self, wait_s):
        pass


class Simulation(Launcher):
    """`before` gets each node before its agent starts."""

    def __init__(self, run_dir):
        self._run_dir = run_dir
        self.nodes, self.sizes, self.slots = {}, [], 0
        self.is_divisible = False

    def run(self, cluster, script, before=lambda node: None, max_restarts=0, **job):
        self._script, self._before = script, before
        folder = RunFolder(str(self._run_dir), 60)
        return run_job(Job(b"", cluster, folder, max_restarts, **job), self, self._new_launch)

    def _new_launch(self):
        self.launch = FakeLaunch(self)
        return self.launch

    def driver_addresses(self):
        return "127.0.0.1", "127.0.0.1"

    def count_room(self, staying=()):
        return self.slots

    def start(self, config, staying=()):
        self.launch.attempt = config.attempt
        self.sizes.append(config.cluster.workers)
        if self.slots:
            self.launch.room = self.count_room
        for node in nodes_of(config.cluster):
            if node not in staying:
                self.add(config, node)
        return self.launch

    def add(self, config, node, earlier=None):
        fake = self.nodes[node.name] = FakeNode(self.launch, node, self._script)
        fake.earlier = earlier
        self._before(fake)
        fake.start()
