"""The Spark launcher for nodes that are fed while they run, and so must hold no task slot."""

from collections.abc import Iterable
from functools import partial

from pyspark import RDD, SparkFiles

from tfos_app.cluster.launchers import ALLOWED_GPUS, SPARK_FILES
from tfos_app.cluster.launchers.base import Cancelled
from tfos_app.cluster.launchers.spark import slots
from tfos_app.cluster.launchers.spark import tasks as spark_tasks
from tfos_app.cluster.launchers.spark.launch import SparkLaunch
from tfos_app.cluster.launchers.spark.launcher import SparkLauncher
from tfos_app.cluster.messages import AttemptConfig
from tfos_app.cluster.needs import COMPAT
from tfos_app.compat._feed.agents import detach
from tfos_app.spark.task_errors import marking_errors
from tfos_app.spec import Cluster


class DetachedLauncher(SparkLauncher):
    def __init__(self, cluster: Cluster, ps_need_slots: bool = True) -> None:
        super().__init__(cluster, COMPAT)
        self.cancelled: Cancelled | None = None
        """Set this to end the attempt."""
        self._cached: RDD[None] | None = None
        tasks = len(self._layout.nodes_by_task)
        if self._layout.is_local:
            tasks = min(tasks, slots.count_slots(self._context))
        elif not ps_need_slots:
            tasks -= cluster.ps
        self._layout = slots.on_fewer_tasks(self._layout, tasks)

    def start(self, config: AttemptConfig) -> SparkLaunch:
        return _DetachedLaunch(self, config)

    def _agents(self, config: AttemptConfig, launch: SparkLaunch) -> RDD[None]:
        stage = self._stage(partial(_start_agents, config, self._layout))
        if not self._layout.barrier:
            # Dynamic allocation takes idle executors back, but not those with cached data.
            self._cached = stage.cache()
        return stage


class _DetachedLaunch(SparkLaunch):
    def __init__(self, launcher: DetachedLauncher, config: AttemptConfig) -> None:
        self._launcher = launcher
        super().__init__(launcher._context, launcher._layout, partial(launcher._agents, config))

    def failure(self) -> Exception | None:
        return self._launcher.cancelled or super().failure()

    def close(self, wait_s: float) -> None:
        super().close(wait_s)
        if self._launcher._cached is not None and self._context._jsc is not None:
            self._launcher._cached.unpersist()


def _start_agents(config: AttemptConfig, layout: slots.Layout, _: Iterable[object]) -> list[None]:
    with marking_errors():
        placed = spark_tasks.resources_of(config, layout)
        allowed = spark_tasks.allowed_gpus()
        variables = {
            SPARK_FILES: SparkFiles.getRootDirectory(),
            ALLOWED_GPUS: "all" if allowed is None else ",".join(allowed),
        }
        detach(config, placed, variables)
    return [None]
