"""The node process: fresh, or a fork of a clean one. Spark's workers keep TensorFlow's state."""

import faulthandler
import os
import pickle
import signal
import sys
from dataclasses import replace

import cloudpickle
from setproctitle import getthreadtitle, setproctitle, setthreadtitle

from tfos_app.cluster import messages
from tfos_app.cluster.node import checks
from tfos_app.cluster.node.checks import import_tensorflow
from tfos_app.cluster.node.client import ControllerClient, describe
from tfos_app.cluster.node.feeder import cache_of
from tfos_app.cluster.node.process import STACKS_FILE, NodeConfig
from tfos_app.cluster.node.runtime import Runtime, Survivor
from tfos_app.cluster.topology import cluster_spec, tf_config
from tfos_app.data.feed.shard import Shard
from tfos_app.errors import TfosError
from tfos_app.filesystem import plugin
from tfos_app.runs.folder import RunFolder
from tfos_app.storage import settings
from tfos_app.system import network, processes
from tfos_app.system.signals import SignalHandler


def main() -> None:
    config: NodeConfig = pickle.load(sys.stdin.buffer)
    _allow_stack_dumps(config)
    settings.adopt(config.config.stores)
    survivor, controller = Survivor(), _connect(config)
    while order := run_node(config, controller, survivor):
        node, earlier = config.resources.node, controller
        config = NodeConfig(
            order.config, replace(config.resources, node=order.node), config.scratch
        )
        controller = _connect(config)
        earlier.close()
        if earlier.is_signalled:
            controller.note_sigterm()
        survivor.attempts, survivor.rescue = survivor.attempts + 1, None
        if order.node != node:
            show_name(order.node.name)


def _connect(config: NodeConfig) -> ControllerClient:
    controller = ControllerClient(config.config, config.resources.node, on_lost=_end_this_node)
    if config.config.needs.on_sigterm != "die":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # it may have inherited SIG_IGN
        SignalHandler(controller.note_sigterm)
    return controller


def run_node(
    config: NodeConfig, controller: ControllerClient, survivor: Survivor
) -> messages.Rejoin | None:
    """Calls the job's function and reports its outcome. It needs no process of its own."""
    try:
        outcome: object = messages.Returned(_pickled(_call_function(config, controller, survivor)))
    except SystemExit as error:
        outcome = describe(error) if error.code else messages.Returned(_pickled(None))
    except BaseException as error:
        outcome = describe(error)
    controller.send(outcome)
    # Peers may still be using this node's servers, so the controller decides when it ends.
    while isinstance(order := controller.await_order(), messages.Rescue):
        has_checkpoint = False
        try:
            has_checkpoint = bool(survivor.rescue and survivor.rescue(order.memos))
        except TfosError as error:
            controller.warn(f"The steps since the last checkpoint could not be stored: {error}")
        controller.send(messages.Rescued(has_checkpoint))
    return order if isinstance(order, messages.Rejoin) else None


def show_name(name: str) -> None:
    """Gives this process the command line of a fresh node."""
    program = getthreadtitle()
    setproctitle(" ".join(processes.module_command("tfos_app.cluster.node", name)))
    setthreadtitle(program)  # the name that `top` shows


def _end_this_node() -> None:
    """The attempt is over. If the agent is frozen, nothing else will end this process."""
    os.killpg(0, signal.SIGKILL)


def _allow_stack_dumps(node_config: NodeConfig) -> None:
    faulthandler.enable()
    # The agent signals only once the file has its name, and by then the handler is in place.
    pending = node_config.scratch / "stacks.pending"
    faulthandler.register(signal.SIGUSR1, os.open(pending, os.O_WRONLY | os.O_CREAT))
    pending.rename(node_config.scratch / STACKS_FILE)


def _call_function(
    node_config: NodeConfig, controller: ControllerClient, survivor: Survivor
) -> object:
    config, node = node_config.config, node_config.resources.node
    code: messages.Code = controller.receive()
    folder = RunFolder(config.run_dir, config.cluster.timeouts.storage_s)
    if config.needs.run_folder:
        checks.probe_storage(folder, code.lease_uri, node)
    if not survivor.attempts:
        plugin.register_with_tensorflow(node_config.scratch)
        if config.needs.tensorflow:
            import_tensorflow()  # while the rows arrive
        checks.check_gpus(config, node_config.resources, controller.warn)
    function = checks.load_function(code.function)
    controller.send(messages.Ready())
    go: messages.Go = controller.receive()
    os.environ["TF_CONFIG"] = tf_config(cluster_spec(config.cluster, go.endpoints), node)
    os.environ.update(network.without_proxy(go.endpoints.values(), os.environ))
    cache = cache_of(config, node, node_config.scratch, controller.send, controller.note_progress)
    runtime = Runtime(
        node=node,
        cluster=config.cluster,
        attempt=config.attempt,
        endpoints=go.endpoints,
        folder=folder,
        lease_uri=code.lease_uri,
        scratch=node_config.scratch,
        cores=node_config.resources.cores,
        shards={
            name: Shard.open(dataset, cache, node_config.scratch, controller.await_rows)
            for name, dataset in go.datasets.items()
        },
        controller=controller,
        secret=config.secret,
        source_types=go.source_types,
        memos=go.memos,
        survivor=survivor,
    )
    with plugin.settling():
        return function(runtime)


def _pickled(value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise TypeError(
            f"the function's return value, a {type(value).__name__}, cannot be pickled: {error}. "
            "Return plain data, and save the rest in ctx.run_dir."
        ) from None


if __name__ == "__main__":
    main()
