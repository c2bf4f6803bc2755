"""Runs a cluster of one node in the test's own process, as submitit's debug executor does.

Import the `in_process` fixture and use it. Under it, `Cluster(1, launcher=Local())` starts no
process: the controller, the agent and their sockets are the real ones, and the node is a thread.
Clusters with more nodes start as usual.

A thread cannot be killed or signalled, its output does not reach the run's log, and TensorFlow is
already initialized in it. Tests of those things need real nodes.
"""

import contextlib
import os
import shutil
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest

from tests.node_server import skip_saved_models
from tfos_app.cluster import messages
from tfos_app.cluster.launchers.base import Launch
from tfos_app.cluster.launchers.commands import LocalLauncher
from tfos_app.cluster.node import __main__ as node_program
from tfos_app.cluster.node import agent
from tfos_app.cluster.node.client import ControllerClient
from tfos_app.cluster.node.process import NodeConfig, NodeResources
from tfos_app.cluster.node.runtime import Survivor
from tfos_app.cluster.topology import nodes_of


class Ended(BaseException):
    """Unwinds a node that waits for a controller that has gone."""


class Client(ControllerClient):
    def __init__(self, config, node):
        super().__init__(config, node, on_lost=self.end)

    def end(self):
        self.ended.set()
        self._inbox.put(messages.Exit())
        self._orders.put(messages.Exit())
        self._channel.close()

    def await_rows(self):
        if self.ended.is_set():
            raise Ended
        super().await_rows()

    def receive(self):
        if self.ended.is_set() or isinstance(message := super().receive(), messages.Exit):
            raise Ended
        return message


class NodeThread:
    """Stands in for `NodeProcess`."""

    def __init__(self, config, resources):
        self.scratch = Path(tempfile.mkdtemp(prefix="tfos-thread-"))
        self._client = Client(config, resources.node)
        node_config = NodeConfig(config, resources, self.scratch)
        self._thread = threading.Thread(target=self._run, args=(node_config,), daemon=True)
        self._thread.start()

    def _run(self, node_config):
        with contextlib.suppress(Ended):
            node_program.run_node(node_config, self._client, Survivor())

    def output(self):
        return ()

    def wait(self):
        self._thread.join()
        return 0

    def was_busy(self):
        return True

    def stacks(self):
        return ""

    def kill(self):
        self._client.end()

    def clean_up(self):
        self.kill()
        shutil.rmtree(self.scratch, ignore_errors=True)


class AgentThread(Launch):
    """Stands in for the launch of the agents' process."""

    def __init__(self, config):
        resources = [NodeResources(node, cores=1) for node in nodes_of(config.cluster)]
        self._thread = threading.Thread(
            target=agent.host_nodes, args=(config, resources), daemon=True
        )
        self._thread.start()

    def why_absent(self, nodes):
        return "See the warning about the thread of its agent"

    def close(self, wait_s):
        self._thread.join(10)


@pytest.fixture
def in_process(monkeypatch, request):
    if request.node.get_closest_marker("no_saved_model"):
        skip_saved_models(monkeypatch.setattr)
    start = LocalLauncher.start

    def start_here(launcher, config):
        return start(launcher, config) if nodes_of(config.cluster)[1:] else AgentThread(config)

    monkeypatch.setattr(LocalLauncher, "start", start_here)
    monkeypatch.setattr(agent, "NodeProcess", NodeThread)
    # These two prepare a fresh process, and would change this one for good.
    monkeypatch.setattr(agent.settings, "adopt", lambda stores: None)
    monkeypatch.setattr(node_program, "import_tensorflow", lambda: __import__("keras"))
    with mock.patch.dict(os.environ):
        yield
