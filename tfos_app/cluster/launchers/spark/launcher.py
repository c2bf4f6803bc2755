"""The Spark launcher: a task for each agent, after the stages that compute their payloads."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from pyspark import RDD, SparkContext

from tfos_app.cluster.launchers.base import Launcher, Payloads
from tfos_app.cluster.launchers.spark import slots
from tfos_app.cluster.launchers.spark import tasks as spark_tasks
from tfos_app.cluster.launchers.spark.addresses import driver_addresses
from tfos_app.cluster.launchers.spark.launch import SparkLaunch
from tfos_app.cluster.launchers.spark.limits import check_python_memory
from tfos_app.cluster.launchers.spark.node_jobs import NodeJobs
from tfos_app.cluster.messages import AttemptConfig
from tfos_app.cluster.needs import Needs
from tfos_app.cluster.topology import Node
from tfos_app.errors import SpecError
from tfos_app.spark.session import active_session
from tfos_app.spec import Cluster
from tfos_app.system import processes

_TASKS_END_S = 3


class SparkLauncher(Launcher):
    _may_divide = True

    def __init__(self, cluster: Cluster, needs: Needs) -> None:
        self._context = _running_context()
        self._asked = self._cluster = cluster
        self._payloads: Payloads | None = None
        self._shuffled: RDD[bytes] | None = None
        """Kept, so that a restart reads the same shuffle and does not compute the data again."""
        self._needs = needs
        self._fewest = self._layout = slots.layout_of(self._context, cluster)

    def driver_addresses(self) -> tuple[str, str]:
        return driver_addresses(dict(self._context.getConf().getAll()))

    def check(self) -> None:
        if self._needs.tensorflow:
            check_python_memory(self._context.getConf().get)
        slots.check_gpus(self._context, self._cluster, self._needs)
        slots.check_slots(self._context, self._cluster, self._layout)

    def await_replacements(self, giving_up: threading.Event) -> None:
        if self._layout.barrier:
            patience_s = self._cluster.timeouts.startup_s
            slots.await_slots(self._context, self._fewest, patience_s, giving_up)

    def count_room(self, staying: Sequence[Node]) -> int:
        held = sum(node.is_worker or not self._layout.is_local for node in staying)
        # Spark is still ending the tasks of the last attempt.
        processes.wait_until(lambda: slots.count_running(self._context) <= held, _TASKS_END_S)
        free = slots.count_slots(self._context) - slots.count_running(self._context)
        return held + free - self._layout.other_tasks

    def prepare(self, cluster: Cluster, payloads: Payloads | None) -> None:
        if cluster.worker_count != self._cluster.worker_count:
            self._layout = slots.layout_of(self._context, cluster)
        if cluster != self._cluster or payloads is None:
            self._shuffled = None
        self._cluster, self._payloads = cluster, payloads

    def start(self, config: AttemptConfig) -> SparkLaunch:
        most = self._asked.most_workers if self._asked.is_elastic else None
        if self._needs.outlasts_losses and self._may_divide and not self._layout.is_local:
            return NodeJobs(self._context, self._layout, config, lambda _: self._inputs(), most)
        return SparkLaunch(self._context, self._layout, partial(self._agents, config), most)

    def _agents(self, config: AttemptConfig, launch: SparkLaunch) -> RDD[None]:
        return self._stage(partial(spark_tasks.host, config, self._layout))

    def _stage(self, task: Callable[[Iterable[bytes]], list[None]]) -> RDD[None]:
        """Runs `task` on the payloads of each task of the layout."""
        inputs = self._inputs()
        return (inputs.barrier() if self._layout.barrier else inputs).mapPartitions(task)

    def _inputs(self) -> RDD[bytes]:
        if self._payloads is None:
            return self._context.parallelize([], len(self._layout.nodes_by_task))
        self._payloads.enter_thread()
        if self._shuffled is None:
            task_of = self._layout.task_of(self._cluster)
            self._shuffled = self._payloads.as_rdd(self._context, task_of)
        return self._shuffled


def _running_context() -> SparkContext:
    session = active_session()
    if session is None:
        raise SpecError(
            "no Spark session is running. Start one first, with SparkSession.builder.getOrCreate(),"
            " or choose another launcher, as in Cluster(launcher=Local())."
        )
    if type(session).__module__.startswith("pyspark.sql.connect"):
        raise SpecError(
            "only fit and run work through Spark Connect. Run this job with spark-submit, or on a "
            "classic session."
        )
    return session.sparkContext
