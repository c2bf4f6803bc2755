"""What a node runs: the program's `map_fun`, in the environment that it expects."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark import SparkFiles

from tfos_app.cluster import messages
from tfos_app.cluster.launchers import SPARK_FILES
from tfos_app.cluster.node.client import describe
from tfos_app.cluster.node.runtime import Runtime
from tfos_app.cluster.topology import Node
from tfos_app.compat import gpu_info
from tfos_app.compat._feed import secret
from tfos_app.compat._feed.messages import Access
from tfos_app.compat._feed.server import FeedServer
from tfos_app.compat.TFNode import TFNodeContext, _Manager
from tfos_app.errors import StorageError
from tfos_app.filesystem import plugin
from tfos_app.spark import internals
from tfos_app.system import network

# How long these may go on once the workers are done. They often never return.
_AFTER_THE_WORKERS_S = {"ps": 1, "evaluator": 15}
_ORDER_OF_ROLES = ("ps", "chief", "evaluator", "worker")


@dataclass(frozen=True)
class Program:
    map_fun: Callable[[Any, Any], Any]
    args: Any
    default_fs: str
    working_dir: str
    queues: Sequence[str] = ()
    master: str | None = None
    """The program's name for the chief."""
    instances: tuple[int, int] | None = None
    """For nodes that work alone: the number of the first, and of all."""
    keeps_socket: bool = False


def run_program(program: Program, access: Access, runtime: Runtime) -> dict[int, Any]:
    """Returns what the program has added to Spark's accumulators."""
    secret.known[access.registry[1]] = access.secret
    server = FeedServer(runtime, access, program.queues)
    context = _context(program, runtime, server)
    _export_tf_config(context)
    _choose_gpus(program.args, runtime)
    SparkFiles._root_directory, SparkFiles._is_running_on_worker = os.environ[SPARK_FILES], True
    if isinstance(program.args, list):
        sys.argv = program.args
    host, port = runtime.address_of(runtime.node)
    place = {name: getattr(context, name) for name in ("executor_id", "job_name", "task_index")}
    if program.keeps_socket:
        context.tmp_socket = network.share(host, port)
    server.open(place | {"host": host, "port": port})
    if runtime.node.role in _AFTER_THE_WORKERS_S:
        threading.Thread(target=_yield_to_the_end, args=(runtime,), daemon=True).start()
    try:
        program.map_fun(program.args, context)
    except SystemExit as ending:
        if ending.code:
            raise
    except Exception as error:
        if advice := _keras_advice(error):
            error.add_note(advice)
        raise
    server.terminate("returned before this partition had its results")
    return internals.accumulator_updates()


def _keras_advice(error: Exception) -> str | None:
    """Keras 3 fails on a program for Keras 2 in many ways, and none says so."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    is_in_keras_3 = any(f"{os.sep}keras{os.sep}src{os.sep}" in file for file in files)
    if "tf_keras" in sys.modules and not is_in_keras_3:
        return None
    if not (is_in_keras_3 or "keras" in str(error).lower()):
        return None
    return (
        "If this program was written for Keras 2, it needs tf_keras, and must use it as tf.keras. "
        "`tfos submit --compat` selects that, and on YARN brings it along. Otherwise install "
        "'tfos-app[compat]' on every host, and set spark.executorEnv.TF_USE_LEGACY_KERAS=1. The "
        "driver needs both too, if the program imports Keras outside map_fun."
    )


def _context(program: Program, runtime: Runtime, server: FeedServer) -> TFNodeContext:
    places = (program.default_fs, program.working_dir)
    if program.instances:
        first, count = program.instances
        context = TFNodeContext(first + runtime.node.index, "", 0, {}, *places)
        context.num_workers = count
        return context

    def job_name(node: Node) -> str:
        return program.master if program.master and node.role == "chief" else node.role

    nodes = sorted(
        runtime.endpoints, key=lambda node: (_ORDER_OF_ROLES.index(node.role), node.index)
    )
    spec: dict[str, list[str]] = {}
    for node in nodes:
        spec.setdefault(job_name(node), []).append(runtime.endpoints[node])
    own = runtime.node
    return TFNodeContext(
        nodes.index(own), job_name(own), own.index, spec, *places, _Manager(server)
    )


def _export_tf_config(context: TFNodeContext) -> None:
    """Without a chief, a program's nodes expect to work apart."""
    del os.environ["TF_CONFIG"]
    if {"chief", "master"} & context.cluster_spec.keys():
        task = {"type": context.job_name, "index": context.task_index}
        config = {"cluster": context.cluster_spec, "task": task, "environment": "cloud"}
        os.environ["TF_CONFIG"] = json.dumps(config)


def _choose_gpus(args: Any, runtime: Runtime) -> None:
    """Spark's, if it assigned any. Otherwise the nodes of a host take its free ones in turn."""
    wanted, node = getattr(args, "num_gpus", None), runtime.node
    gpus = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    # A pod can see GPUs that belong to others.
    may_look = node.may_use_gpu and "SPARK_EXECUTOR_POD_IP" not in os.environ
    if not gpus and may_look and wanted != 0 and gpu_info.is_gpu_available():
        here = [n for n in runtime.endpoints if n.may_use_gpu and runtime.shares_host_with(n)]
        gpus = list(gpu_info.get_gpus(wanted or 1, here.index(node), gpu_info.AS_LIST))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[:wanted])


def _yield_to_the_end(runtime: Runtime) -> None:
    runtime.controller.workers_done.wait()
    time.sleep(_AFTER_THE_WORKERS_S[runtime.node.role])
    try:
        plugin.settle()
    except StorageError as error:
        runtime.controller.send(describe(error))
    runtime.controller.send(messages.Serving())
