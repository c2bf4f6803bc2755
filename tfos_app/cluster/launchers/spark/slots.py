"""What a Spark application has to offer, asking it for more, and which task hosts which node."""

import logging
import math
import os
import re
import sys
import threading
import time
from dataclasses import dataclass, replace
from typing import Any, Protocol

from pyspark import SparkConf, SparkContext

from tfos_app.cluster.launchers import ADD_EXECUTORS
from tfos_app.cluster.launchers.spark.limits import slots_by_resource, slots_per_executor
from tfos_app.cluster.needs import Needs
from tfos_app.cluster.topology import Node, nodes_of, workers_of
from tfos_app.errors import LaunchError, SpecError
from tfos_app.spec import Cluster, Timeouts
from tfos_app.system.host import usable_cores

# The default wait for another executor, where the settings do not say that one is coming.
_SETTLE_S = 15
WHY_ABSENT = (
    "Other jobs may hold the slots, or the cluster may have no more executors to grant. Free some, "
    "ask for fewer nodes"
)
_logger = logging.getLogger("tfos_app")


class Application(Protocol):
    """The part of a SparkContext that Spark Connect can tell too."""

    @property
    def master(self) -> str | None: ...

    def getConf(self) -> SparkConf: ...


@dataclass(frozen=True)
class Layout:
    nodes_by_task: tuple[tuple[Node, ...], ...]
    cores: int
    is_local: bool
    barrier: bool
    import_path: tuple[str, ...] = ()
    """Local workers share the driver's disk, so they can import whatever it can."""

    def task_of(self, cluster: Cluster) -> list[int]:
        """For each node, by its position."""
        tasks = {node: task for task, nodes in enumerate(self.nodes_by_task) for node in nodes}
        return [tasks[node] for node in nodes_of(cluster)]

    @property
    def other_tasks(self) -> int:
        """Those that host no worker."""
        return sum(not nodes[0].is_worker for nodes in self.nodes_by_task)


def layout_of(context: SparkContext, cluster: Cluster) -> Layout:
    threads = count_slots(context) * task_cpus(context) if _is_local(context) else 0
    return layout_for(context, cluster, min(threads, usable_cores()))


def layout_for(context: Application, cluster: Cluster, local_cores: int) -> Layout:
    # Spark refuses a barrier stage under dynamic allocation. The controller waits for every agent
    # in any case, so plain tasks do as well.
    barrier = not is_dynamic(context)
    if not _is_local(context):
        tasks = tuple((node,) for node in nodes_of(cluster))
        return Layout(tasks, task_cpus(context), is_local=False, barrier=barrier)
    # On one machine the other roles ride along with the workers, and need no slot.
    workers, others = workers_of(cluster), nodes_of(cluster)[cluster.worker_count :]
    shared = tuple((node, *others[n :: len(workers)]) for n, node in enumerate(workers))
    cores = max(1, local_cores // len(workers))
    return Layout(shared, cores, True, barrier, tuple(map(os.path.abspath, sys.path)))


def task_cpus(context: Application) -> int:
    return _number(context, "spark.task.cpus", 1)


def on_fewer_tasks(layout: Layout, tasks: int) -> Layout:
    """The last tasks' nodes ride along with the first ones."""
    nodes = (sum(layout.nodes_by_task[task::tasks], ()) for task in range(tasks))
    return replace(layout, nodes_by_task=tuple(filter(None, nodes)))


def check_slots(context: SparkContext, cluster: Cluster, layout: Layout) -> None:
    needed = len(layout.nodes_by_task)
    promised = count_slots(context) if layout.is_local else promised_slots(context)
    most = needed + cluster.most_workers - cluster.worker_count
    if promised is not None and promised < most and _may_add_executors(context):
        promised = _request_slots(context, most)
    if promised is not None and max(promised, count_slots(context)) < needed:
        raise too_few(context, max(promised, count_slots(context)), layout)
    if layout.barrier:
        patience_s = cluster.timeouts.startup_s
        if promised is None and patience_s == Timeouts.startup_s:
            patience_s = _SETTLE_S
        await_slots(context, layout, patience_s, threading.Event())


def check_gpus(context: Application, cluster: Cluster, needs: Needs) -> None:
    assigned = float(context.getConf().get("spark.task.resource.gpu.amount", "0"))
    if assigned and _is_local(context):
        raise SpecError(
            "a local master assigns no GPUs, so its tasks would wait for ever. Remove "
            "spark.task.resource.gpu.amount. To use this machine's GPUs, take launcher=Local()."
        )
    if needs.one_gpu and (assigned if cluster.gpus is None else cluster.gpus) > 1:
        raise SpecError(
            f"{needs.name} uses one GPU for each worker. Set "
            "spark.task.resource.gpu.amount=1 or Cluster(gpus=1), and ask for more workers."
        )
    if cluster.gpus and cluster.gpus > -(-assigned // 1):
        raise LaunchError(
            f"Cluster(gpus={cluster.gpus}) needs that many GPUs in each task, and Spark assigns "
            f"{assigned:g}. Set spark.task.resource.gpu.amount, spark.executor.resource.gpu.amount "
            "and its discoveryScript."
        )


def await_slots(
    context: SparkContext, layout: Layout, patience_s: float, giving_up: threading.Event
) -> None:
    needed, most, deadline = len(layout.nodes_by_task), -1, time.monotonic() + patience_s
    while (available := count_slots(context)) < needed and not giving_up.wait(0.1):
        if available > most:
            _logger.info("Waiting for executors: Spark has %d of %d task slots", available, needed)
            most, deadline = available, time.monotonic() + patience_s
        if time.monotonic() > deadline:
            waited = f" No executor has joined for {patience_s:g} s (Timeouts(startup_s=...))."
            raise too_few(context, available, layout, waited)


def too_few(context: Application, available: int, layout: Layout, note: str = "") -> LaunchError:
    needed = len(layout.nodes_by_task)
    fix = (
        f"Use the master local[{needed}]"
        if layout.is_local
        else "Raise --num-executors, --executor-cores or spark.dynamicAllocation.maxExecutors"
    )
    return LaunchError(
        f"too few Spark task slots: {needed} needed, {available} available.{note} "
        f"{resource_limits(context)}{fix}, lower spark.task.cpus, or ask for fewer nodes."
    )


def resource_limits(context: Application) -> str:
    """For errors: a sentence and a space for each resource that a slot needs besides cores."""
    return "".join(
        f"Each node, a ps too, takes spark.task.resource.{name}.amount, so an executor's "
        f"{'GPUs' if name == 'gpu' else name} (spark.executor.resource.{name}.amount) leave room "
        f"for {slots}. "
        for name, slots in slots_by_resource(_settings(context)).items()
    )


def count_slots(context: SparkContext) -> int:
    jvm_context = context._jsc.sc()
    profile = jvm_context.resourceProfileManager().defaultResourceProfile()
    return int(jvm_context.maxNumConcurrentTasks(profile))


def count_running(context: SparkContext) -> int:
    """Tasks, of any job. The status tracker's figures may be seconds old."""
    counts = context._jsc.sc().taskScheduler().runningTasksByExecutors().values().mkString(" ")
    return sum(map(int, counts.split()))


def count_executors(context: SparkContext) -> int:
    return int(context._jsc.sc().getExecutorIds().size())


def promised_slots(context: Application) -> int | None:
    """The most slots that the settings can ever give, where they say."""
    executors, cores = 0, _number(context, "spark.executor.cores", 0)
    if test_cluster := re.fullmatch(r"local-cluster\[\s*(\d+)\s*,\s*(\d+).*", str(context.master)):
        executors, cores = int(test_cluster[1]), cores or int(test_cluster[2])
        executors *= int(test_cluster[2]) // cores
    elif str(context.master).startswith(("yarn", "k8s")):
        executors, cores = _number(context, "spark.executor.instances", 2), cores or 1
    elif most_cores := _number(context, "spark.cores.max", 0):
        if not cores:
            return most_cores // task_cpus(context)
        executors = most_cores // cores
    if is_dynamic(context):
        most = _number(context, "spark.dynamicAllocation.maxExecutors", 0)
        is_capped = executors and not str(context.master).startswith(("yarn", "k8s"))
        executors = min(executors, most or executors) if is_capped else most
    return executors * slots_per_executor(_settings(context), cores) or None


def _may_add_executors(context: SparkContext) -> bool:
    return context.master == "yarn" and _is_on(context, ADD_EXECUTORS) and not is_dynamic(context)


def _request_slots(context: SparkContext, needed: int) -> int:
    each = slots_per_executor(_settings(context), _number(context, "spark.executor.cores", 1))
    jvm: Any = context._jvm
    # A total, so that asking again for a second cluster adds nothing.
    context._jsc.sc().requestTotalExecutors(-(-needed // each), 0, jvm.PythonUtils.toScalaMap({}))
    return needed


def _is_local(context: Application) -> bool:
    return bool(re.fullmatch(r"local(\[.*\])?", str(context.master)))


def is_dynamic(context: Application) -> bool:
    return _is_on(context, "spark.dynamicAllocation.enabled")


def _settings(context: Application) -> dict[str, str]:
    return dict(context.getConf().getAll())


def _is_on(context: Application, key: str) -> bool:
    return context.getConf().get(key, "").strip().lower() == "true"


def _number(context: Application, key: str, default: int) -> int:
    return max(default and 1, int(float(context.getConf().get(key, str(default)))))


class Demand:
    """Has dynamic allocation ask for an executor for every node.

    With `executorAllocationRatio` below 1, Spark asks for that share of what its tasks need, and
    expects them to take turns. Nodes must all run at once. So while some lack a slot, a job of
    empty tasks waits behind them, and makes up the difference. So it does while an elastic
    cluster has fewer `tasks` than are `wanted`.
    """

    def __init__(self, context: SparkContext, tasks: int, wanted: int) -> None:
        ratio = context.getConf().get("spark.dynamicAllocation.executorAllocationRatio", "1")
        self._context = context
        self._total = math.ceil(wanted / float(ratio)) if is_dynamic(context) else 0
        self._job: Any = None
        self.count_on(tasks)

    def count_on(self, tasks: int) -> None:
        self.withdraw()
        self._extra = self._total - tasks

    def keep_up(self) -> None:
        """Call it again and again: a slot that a node passes over lets the empty tasks finish."""
        if self._extra > 0 and (self._job is None or self._job.isDone()):
            self._context.setJobDescription("tfos-app: asking for executors")
            self._job = self._context._jsc.parallelize([], self._extra).countAsync()

    def withdraw(self) -> None:
        if self._job is not None:
            job, self._job = self._job, None
            job.cancel(True)
