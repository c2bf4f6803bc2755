"""What runs inside a task of the agents' stage, and what Spark has given that task."""

import os
from collections.abc import Iterable

import psutil
from pyspark import BarrierTaskContext, TaskContext

from tfos_app.cluster.launchers.spark.slots import Layout
from tfos_app.cluster.messages import AttemptConfig
from tfos_app.cluster.node.agent import host_nodes
from tfos_app.cluster.node.process import NodeResources
from tfos_app.spark.task_errors import marking_errors
from tfos_app.system import gpus
from tfos_app.system.host import usable_cores
from tfos_app.system.network import resolve_host


def host(config: AttemptConfig, layout: Layout, payloads: Iterable[bytes]) -> list[None]:
    with marking_errors():
        host_nodes(config, resources_of(config, layout), payloads)
    return []


def resources_of(config: AttemptConfig, layout: Layout) -> list[NodeResources]:
    context = TaskContext.get()
    assert context is not None
    return [
        NodeResources(
            node,
            min(layout.cores, usable_cores()),
            _address(context, config, layout),
            task_gpus(config.cluster.gpus) if node.may_use_gpu else (),
            spark_scratch(),
            layout.import_path,
            gpus_are_reserved=True,
            session_pid=os.getppid(),  # PySpark's daemon, or else the executor
        )
        for node in layout.nodes_by_task[context.partitionId()]
    ]


def spark_scratch() -> str | None:
    return os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None


def _address(context: TaskContext, config: AttemptConfig, layout: Layout) -> str | None:
    """The address that Spark itself uses for this executor."""
    if layout.is_local:
        return resolve_host(config.controller[0])
    name = os.environ.get("SPARK_LOCAL_IP")
    if name in (None, "", "0.0.0.0"):
        name = _executor_host(context)
    return resolve_host(name) if name and name != "0.0.0.0" else None


def _executor_host(context: TaskContext) -> str | None:
    if isinstance(context, BarrierTaskContext):
        return context.getTaskInfos()[context.partitionId()].address.rpartition(":")[0]
    # A plain task is not told, and every cluster manager starts an executor with this option.
    executor = executor_process()
    words = executor.cmdline() if executor else []
    return words[words.index("--hostname") + 1] if "--hostname" in words else None


def executor_process() -> psutil.Process | None:
    return next((each for each in psutil.Process().parents() if each.name() == "java"), None)


def task_gpus(most: int | None = None) -> tuple[str, ...]:
    """Those that Spark assigned to the running task, by CUDA's names for them."""
    context = TaskContext.get()
    resource = context.resources().get("gpu") if context else None
    return gpus.devices_at(resource.addresses[:most], gpus.confinement()) if resource else ()


def allowed_gpus() -> tuple[str, ...] | None:
    """The task's, or else the executor's. None stands for all of the host's."""
    return task_gpus() or gpus.confinement()
