"""The launcher that has the package tensorflowonspark reserve the executors.

It sees every node as a worker in its Spark input mode, which frees the slots. Our own stage then
takes them, and sends each agent its payloads, on the port that the package held for TensorFlow.
"""

import argparse
import contextlib
import importlib
import logging
import os
import queue
import signal
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from pyspark import RDD, SparkContext, TaskContext

from tfos_app.cluster.channel import Channel, connect, serve
from tfos_app.cluster.launchers.base import Cancelled
from tfos_app.cluster.launchers.spark import slots
from tfos_app.cluster.launchers.spark.launch import SparkLaunch
from tfos_app.cluster.launchers.spark.launcher import SparkLauncher
from tfos_app.cluster.launchers.spark.slots import Layout
from tfos_app.cluster.launchers.spark.tasks import spark_scratch, task_gpus
from tfos_app.cluster.messages import AttemptConfig
from tfos_app.cluster.node.agent import host_nodes
from tfos_app.cluster.node.process import NodeResources
from tfos_app.cluster.topology import Node
from tfos_app.errors import LaunchError, SpecError, TfosError
from tfos_app.spark.task_errors import marking_errors
from tfos_app.system import gpus, network
from tfos_app.system.host import usable_cores

# The package keeps the state of a reservation in its modules.
_ONE_AT_A_TIME = threading.Lock()
_END = b""


class TensorFlowOnSparkLauncher(SparkLauncher):
    _may_divide = False  # the package reserves all executors at once

    def check(self) -> None:
        _package()
        conf = self._context.getConf()
        reuses_workers = conf.get("spark.python.worker.reuse", "true").lower() == "true"
        if self._layout.is_local or not self._layout.barrier or not reuses_workers:
            raise SpecError(
                "tensorflowonspark cannot work on a local master, under dynamic allocation or "
                "without spark.python.worker.reuse. Change that, or use the launcher Spark()."
            )
        super().check()
        if slots.count_slots(self._context) > slots.count_executors(self._context):
            raise SpecError(
                "tensorflowonspark needs one task slot on each executor. Set spark.task.cpus to "
                "spark.executor.cores, or use the launcher Spark()."
            )

    def _agents(self, config: AttemptConfig, launch: SparkLaunch) -> RDD[None]:
        if self._payloads:
            # First, so that no node waits while the data is computed.
            self._context.runJob(self._inputs(), lambda _: [], [0])
        with _ONE_AT_A_TIME:
            launch.is_reserving = True
            nodes = self._reserve(config, launch)
        addresses = {node["executor_id"]: (node["host"], node["port"]) for node in nodes}
        return self._stage(partial(_send_payloads, config, addresses))

    def _reserve(self, config: AttemptConfig, launch: SparkLaunch) -> list[dict[str, Any]]:
        package, (bound, advertised) = _package(), self.driver_addresses()
        status = package.TFCluster.tf_status
        status.clear()
        package.util.get_ip_address = lambda: advertised
        context = _GuardedContext(self._context, launch.tag, advertised)
        gpus = {} if self._cluster.gpus is None else {"num_gpus": self._cluster.gpus}
        with (
            _reservation_server(package, bound, self._cluster.ports),
            contextlib.suppress(SystemExit),
        ):
            reserved = package.TFCluster.run(
                context,
                partial(_host, config, self._layout),
                argparse.Namespace(**gpus),
                num_executors=len(self._layout.nodes_by_task),
                num_ps=0,
                input_mode=package.TFCluster.InputMode.SPARK,
                # The controller has the deadline, and ends the wait by cancelling the tasks.
                reservation_timeout=2 * self._cluster.timeouts.startup_s,
            )
            context.await_tasks(launch.closed)
            if "error" not in status:
                return list(reserved.cluster_info)
        raise RuntimeError(status.get("error", "tensorflowonspark gave up"))


class _GuardedContext:
    """What the package gets for a SparkContext, which it would stop on any error."""

    def __init__(self, context: SparkContext, tag: str, driver: str) -> None:
        self._context, self._tag, self._driver = context, tag, driver
        self._jsc = context._jsc
        self._ended = threading.Event()

    def parallelize(self, items: Any, slices: int) -> "_GuardedContext":
        self._rdd = self._context.parallelize(items, slices)
        return self

    def foreachPartition(self, function: Callable[[Any], None]) -> None:
        try:
            self._context.addJobTag(self._tag)
            self._rdd.foreachPartition(partial(_reserve_in_task, function, self._driver))
        finally:
            self._ended.set()

    def await_tasks(self, giving_up: threading.Event) -> None:
        while not self._ended.wait(0.1):
            if giving_up.is_set():
                raise Cancelled("the attempt ended during the reservation")

    def cancelAllJobs(self) -> None:
        self._context.cancelJobsWithTag(self._tag)

    def stop(self) -> None:
        return None


@contextlib.contextmanager
def _reservation_server(package: Any, address: str, ports: range | None) -> Iterator[None]:
    """It unpickles whatever it is sent, so it gets one address, and no longer than it needs."""
    original, servers = package.reservation.Server, []
    listener = network.bind(address, ports)
    listener.listen(socket.SOMAXCONN)

    def make_server(count: int) -> Any:
        servers.append(server := original(count))
        server.start_listening_socket = lambda: listener
        return server

    package.reservation.Server = make_server
    try:
        yield
    finally:
        package.reservation.Server = original
        for server in servers:
            server.stop()
        # A connection wakes its thread, which then closes the listener.
        with contextlib.suppress(OSError):
            socket.create_connection(listener.getsockname()[:2], 5).close()
        if not servers:
            listener.close()


def _package() -> Any:
    # Its import configures root logging, unless that has a handler.
    logging.getLogger().addHandler(guard := logging.NullHandler())
    try:
        with warnings.catch_warnings(action="ignore"):
            for name in ("TFCluster", "reservation", "util"):
                importlib.import_module(f"tensorflowonspark.{name}")
    except ImportError as error:
        raise LaunchError(
            f"tensorflowonspark does not import ({error}). On the driver and the executors, run: "
            "pip install 'tfos-app[tensorflowonspark]'"
        ) from None
    finally:
        logging.getLogger().removeHandler(guard)
    return importlib.import_module("tensorflowonspark")


def _reserve_in_task(function: Callable[[Any], None], driver: str, items: Iterable[int]) -> None:
    """Runs the package's own task. Left alone, it finds its address by a route to the internet."""
    named = os.environ.get("SPARK_LOCAL_IP", "0.0.0.0")
    address = (
        network.address_towards([driver]) if named == "0.0.0.0" else network.resolve_host(named)
    )
    importlib.import_module("tensorflowonspark.util").get_ip_address = lambda: address  # type: ignore[attr-defined]
    # It would ask the manager of an earlier attempt, which `_host` has ended.
    importlib.import_module("tensorflowonspark.TFSparkNode").TFSparkNode.mgr = None
    function(items)


def _host(config: AttemptConfig, layout: Layout, _: object, context: Any) -> None:
    """The package's `map_fun`, which it calls in a process of its own."""
    (node,) = layout.nodes_by_task[context.executor_id]
    address, _, port = context.cluster_spec["worker"][context.task_index].rpartition(":")
    arrivals: queue.SimpleQueue[Channel] = queue.SimpleQueue()
    # Our feed needs none of the manager's queues, and it would outlive the run.
    os.kill(context.mgr._process.pid, signal.SIGKILL)
    listener = network.bind_exactly(address, int(port), "Run the job again.")
    with serve(listener, config.secret, arrivals.put):
        channel = arrivals.get(timeout=config.cluster.timeouts.startup_s)
    with contextlib.closing(channel):
        payloads = _received(channel)
        try:
            host_nodes(config, [_resources(config, layout, node, address)], payloads)
        except TfosError as error:
            channel.try_send(error)
            for _ in payloads:  # closing with rows unread would discard the error
                pass


def _resources(config: AttemptConfig, layout: Layout, node: Node, address: str) -> NodeResources:
    """The package chooses GPUs as if the executor could use all of the host's."""
    assigned, confined = task_gpus(config.cluster.gpus), gpus.confinement()
    chosen = gpus.listed_in(os.environ.get(gpus.VISIBLE, ""))
    if confined is not None and not set(chosen) <= set(confined):
        chosen = confined[: len(chosen)]
    devices = (assigned or chosen) if node.may_use_gpu else ()
    cores = min(layout.cores, usable_cores())
    return NodeResources(
        node, cores, address, devices, spark_scratch(), gpus_are_reserved=bool(assigned)
    )


def _send_payloads(
    config: AttemptConfig, addresses: Mapping[int, tuple[str, int]], payloads: Iterable[bytes]
) -> list[None]:
    """Holds its slot until the agent has ended, as a task of the Spark launcher does."""
    task = TaskContext.get()
    assert task is not None
    with (
        marking_errors(),
        contextlib.closing(_connect(config, addresses[task.partitionId()])) as channel,
    ):
        # The controller hears from the agent why it stopped taking rows.
        with contextlib.suppress(ConnectionError):
            for payload in payloads:
                channel.send(payload)
            channel.send(_END)
        for error in channel:
            raise error
    return []


def _received(channel: Channel) -> Iterator[bytes]:
    for message in channel:
        if message == _END:
            return
        yield message
    raise LaunchError("the task that sent the rows ended before the last of them")


def _connect(config: AttemptConfig, address: tuple[str, int]) -> Channel:
    timeout_s = config.cluster.timeouts.heartbeat_s
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return connect(address, config.secret, timeout_s)
        except OSError as error:
            if time.monotonic() > deadline:
                raise LaunchError(
                    f"cannot reach the node that tensorflowonspark reserved at {address[0]}, "
                    f"port {address[1]}: {error}. Check the firewall, or raise "
                    "Timeouts(heartbeat_s=...)."
                ) from None
            time.sleep(0.1)
