"""The agent: starts one node, caches its rows, and tells the controller how it is doing.

It may serve several attempts, each with a connection and ports of its own.
"""

import contextlib
import pickle
import re
import socket
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tfos_app.cluster import messages
from tfos_app.cluster.channel import Channel, connect, serve
from tfos_app.cluster.messages import AttemptConfig
from tfos_app.cluster.node.client import describe
from tfos_app.cluster.node.feeder import ROWS, Feeder
from tfos_app.cluster.node.process import NodeProcess, NodeResources
from tfos_app.errors import LaunchError
from tfos_app.storage import settings
from tfos_app.system import malloc, network
from tfos_app.system.host import address_space_note, this_host
from tfos_app.system.signals import SignalHandler

# TensorFlow prints these on import, whatever its log level.
_BANNER = re.compile(
    r"absl::InitializeLog|oneDNN custom operations are on|failed call to cuInit|cuda_status\.cc"
    r"|^=== Source Location Trace|^\s*$"
)
_LAST_WRITE_S = 3
_POLL_S = 1


def host_nodes(
    config: AttemptConfig,
    placed: Sequence[NodeResources],
    payloads: Iterable[bytes] = (),
    on_formed: Callable[[], None] = lambda: None,
) -> None:
    """Runs an agent for each of those nodes until it is stopped. A failed node does not raise.

    `payloads` are what the launcher delivers, for the first node: each a pickled `Part`.
    Each agent calls `on_formed` once the whole cluster has its places.
    """
    malloc.share_one_arena()  # the threads that receive rows take turns at sorting them
    settings.adopt(config.stores)
    with contextlib.ExitStack() as stack:
        first, *_ = agents = [Agent(config, each, stack, on_formed) for each in placed]
        stack.enter_context(SignalHandler(first.ask_to_terminate))
        for part in map(pickle.loads, payloads):
            if first.ended.is_set():
                break
            first.guarded(first.feeder.accept, part)
        else:
            for agent in agents:
                agent.feeder.delivered.set()
        for agent in agents:
            _await_end(agent, agents)


def _await_end(agent: "Agent", neighbours: Iterable["Agent"]) -> None:
    has_ended = False
    while not has_ended:
        has_ended = agent.ended.wait(_POLL_S)
        if failure := next(filter(None, (each.failure for each in neighbours)), None):
            raise failure


class Agent:
    def __init__(
        self,
        config: AttemptConfig,
        resources: NodeResources,
        stack: contextlib.ExitStack,
        on_formed: Callable[[], None],
    ) -> None:
        self._on_formed = on_formed
        self._config, self._resources = config, resources
        self._feeding: threading.Thread | None = None
        self._terminating = False
        self._stopping = False
        self.ended = threading.Event()
        self.failure: Exception | None = None
        """Why it could not join a later attempt."""
        self._sockets = stack.enter_context(contextlib.ExitStack())
        channel, hello = self._connect()
        self._process = NodeProcess(config, resources)
        stack.callback(lambda: self._process.clean_up())
        stack.callback(self.ended.set)
        self._join(channel, hello, earlier=None)
        stack.callback(self._stop_feeding)
        self._relay = _thread(self._relay_output)
        _thread(self._obey)
        _thread(self._beat)

    def guarded(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self._channel.try_send(describe(error))

    def ask_to_terminate(self) -> None:
        # This runs in a signal handler, where the channel's lock may already be held.
        self._terminating = True

    def _connect(self) -> tuple[Channel, messages.AgentHello]:
        """Reaches the controller, and reserves the ports."""
        cluster, resources, stack = self._config.cluster, self._resources, self._sockets
        channel = stack.enter_context(contextlib.closing(_reach_controller(self._config)))
        # The controller beats, so silence ends `_obey`, and with it the node.
        channel.set_timeout(cluster.timeouts.heartbeat_s)
        address = resources.address or channel.local_address
        if cluster.network:
            address = network.address_on(cluster.network)
        hold = network.hold if self._config.needs.own_server else network.hold_for_tensorflow
        self._held = hold(address, resources.port or cluster.ports)
        stack.enter_context(self._held)
        listener = network.bind(address, cluster.ports)
        stack.enter_context(serve(listener, self._config.secret, self._receive_rows))
        ports = self._held.getsockname()[1], listener.getsockname()[1]
        return channel, messages.AgentHello(resources.node, this_host(), address, *ports)

    def _join(self, channel: Channel, hello: messages.AgentHello, earlier: Feeder | None) -> None:
        scratch = self._process.scratch
        self.feeder = Feeder(self._config, hello.node, scratch, channel.try_send, earlier)
        channel.try_send(hello)
        self._channel = channel  # only now, since no beat may come before the hello

    def _rejoin(self, order: messages.Rejoin) -> None:
        self._stop_feeding()
        self._sockets.close()
        self._config, self._resources = order.config, replace(self._resources, node=order.node)
        channel, hello = self._connect()
        if is_replaced := not (order.keeps_process and self._relay.is_alive()):
            self._end_node()
            ended, self._process = self._process, NodeProcess(self._config, self._resources)
            (ended.scratch / ROWS).rename(self._process.scratch / ROWS)
            ended.clean_up()
        self._join(channel, hello, earlier=self.feeder)
        self.feeder.delivered.set()  # the launcher brings rows only to a fresh agent
        if is_replaced:
            self._relay = _thread(self._relay_output)

    def _end_node(self) -> None:
        self._process.kill()
        self._relay.join(5)

    def _receive_rows(self, channel: Channel) -> None:
        self.guarded(self.feeder.receive_from, channel)

    def _stop_feeding(self) -> None:
        self.feeder.close()
        if self._feeding:
            # So that no write to the store ends after the driver has cleaned up there.
            self._feeding.join(_LAST_WRITE_S)

    def _obey(self) -> None:
        try:
            while order := self._obey_in_attempt():
                self._rejoin(order)
        except Exception as error:
            self.failure = error
        finally:
            self._end_node()
            self.ended.set()

    def _obey_in_attempt(self) -> messages.Rejoin | None:
        for message in self._channel:
            match message:
                case messages.Formed():
                    self.guarded(self._start_reading, message)
                    self.guarded(self._on_formed)
                case messages.RowsWanted():
                    self.feeder.wanted.set()
                case messages.DumpStacks():
                    self._channel.try_send(messages.Stacks(self._process.stacks()))
                case messages.EndNode():
                    self._process.kill()
                case messages.Rejoin():
                    return message
                case messages.Stop(wait_s):
                    self._await_exit(wait_s)
                    break
        return None

    def _await_exit(self, wait_s: float) -> None:
        self._stopping = True
        self._relay.join(wait_s)
        if wait_s and self._relay.is_alive():
            text = f"Ended, as it had not exited {wait_s:g} s after its run (Timeouts(grace_s=...))"
            self._channel.try_send(messages.Output([text]))

    def _start_reading(self, formed: messages.Formed) -> None:
        if self._config.needs.free_port:
            self._held.close()  # every node has its own by now
        self._feeding = _thread(lambda: self.guarded(self.feeder.run, formed))

    def _relay_output(self) -> None:
        process = self._process
        for lines in process.output():
            if lines := [line for line in lines if not _BANNER.search(line)]:
                text = settings.without_keys("\n".join(lines))
                self._channel.try_send(messages.Output(text.split("\n")))
        status = process.wait()
        if status and not self._stopping and (note := address_space_note()):
            self._channel.try_send(messages.Output([note]))
        self._channel.try_send(messages.Exited(status))

    def _beat(self) -> None:
        while not self.ended.wait(self._config.beat_s):
            moved, self.feeder.moved = self.feeder.moved, False
            self._channel.try_send(messages.Beat(moved, self._process.was_busy()))
            if self._terminating:
                self._channel.try_send(messages.Terminate())


def _reach_controller(config: AttemptConfig) -> Channel:
    try:
        return connect(config.controller, config.secret, config.cluster.timeouts.heartbeat_s)
    except OSError as error:
        host, port = config.controller
        raise LaunchError(
            f"{socket.gethostname()} cannot reach the driver at {host}, port {port}: {error}. "
            "Set Cluster(network=..., ports=...) to choose a route or pass a firewall. On Spark, "
            "check spark.driver.host too."
        ) from None


def _thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True, name="tfos-agent")
    thread.start()
    return thread
