"""The Spark job of a launch: running and watching it, and the cause when it fails."""

import contextlib
import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from pyspark import RDD, InheritableThread, SparkContext

from tfos_app.cluster.launchers.base import Cancelled, Launch, Lost
from tfos_app.cluster.launchers.spark import slots
from tfos_app.cluster.launchers.spark.turns import Turn
from tfos_app.cluster.node.checks import missing_module
from tfos_app.cluster.topology import Node
from tfos_app.errors import LaunchError, TfosError
from tfos_app.spark.task_errors import marked_error

DESCRIPTION = "tfos-app: TensorFlow nodes"
_CANCEL_WAIT_S = 10
_LOOK_EVERY_S = 0.3
_logger = logging.getLogger("tfos_app")
_HOST = re.compile(r"\(TID \d+\) \((\S+) executor")
_MODULE = re.compile(r"ModuleNotFoundError: No module named '([^']+)'")
_VERSIONS = re.compile(r"Python in worker has different version:? (.*?), PySpark", re.DOTALL)
_CANCELLED = re.compile(
    r"Job \d+ cancelled|SPARK_JOB_CANCELLED|OPERATION_CANCELED|SparkContext (was|has been) shut"
)
_LOSS = re.compile(
    "ExecutorLostFailure|FetchFailed|exited unexpectedly|EOFException|SocketException|"
    "Broken pipe|heartbeat timed out|decommission|[Pp]reempt"
)
_BARRIER_TASK = re.compile(r"barrier task ResultTask\(\d+, (\d+)\)")
_JAVA_FRAME = re.compile(r"^\s+(at \S+\(.*|\.\.\. \d+ more)\n", re.MULTILINE)


class SparkLaunch(Launch):
    def __init__(
        self,
        context: SparkContext,
        layout: slots.Layout,
        agents: Callable[["SparkLaunch"], RDD[Any]],
        most_workers: int | None = None,
    ) -> None:
        """`most_workers` is for an elastic cluster."""
        self._context = context
        self._layout = layout
        self.tag = f"tfos-{uuid.uuid4().hex}"
        self._agents_rdds: list[int] = []
        tasks = len(layout.nodes_by_task)
        self._most_tasks = most_workers and most_workers + layout.other_tasks
        self._demand = slots.Demand(context, tasks, self._most_tasks or tasks)
        self._room: int | None = None
        self._limits = slots.resource_limits(context)
        self.is_reserving = False
        """Whether the jobs that run before the agents' stage are waiting for slots too."""
        self.closed = threading.Event()
        self._preparation: object = None
        self._turn = Turn()
        self._thread = InheritableThread(self._run, args=(agents,), daemon=True)
        self._thread.start()
        # Calls into the JVM can block, so the controller never makes them itself.
        self._watcher = threading.Thread(target=self._watch, daemon=True, name="tfos-spark")
        self._watcher.start()

    def preparation(self) -> object:
        return self._turn.waiting() or self._preparation

    def formed(self) -> None:
        self._turn.formed()

    def room(self) -> int | None:
        return self._room

    def why_absent(self, nodes: Sequence[Node]) -> str:
        return self._limits + slots.WHY_ABSENT

    def close(self, wait_s: float) -> None:
        self._thread.join(wait_s)
        self.closed.set()
        self._turn.end()
        self._thread.join(_CANCEL_WAIT_S)

    def _watch(self) -> None:
        while self._thread.is_alive():
            began = time.monotonic()
            with contextlib.suppress(Exception):
                if self.closed.is_set():
                    # Again and again, because the thread may not have submitted its job yet.
                    self._context.cancelJobsWithTag(self.tag)
                else:
                    self._look()
            # With hundreds of stages, looking would keep the controller's thread from running.
            self._thread.join(max(_LOOK_EVERY_S, min(2, 4 * (time.monotonic() - began))))
        with contextlib.suppress(Exception):
            self._demand.withdraw()

    def _look(self) -> None:
        counts, has_agents, lacks_slots = [], False, False
        for stage in self._active_stages():
            if any(map(stage.rddIds().contains, self._agents_rdds)):
                has_agents = True
                self._look_at_agents(stage)
                lacks_slots |= stage.numActiveTasks() + stage.numCompleteTasks() < stage.numTasks()
            elif stage.numActiveTasks() and not self.is_reserving:
                done = stage.numCompleteTasks()
                counts.append((done, stage.inputRecords(), stage.shuffleWriteRecords()))
        if counts and self._preparation is None:
            _logger.info("Spark is computing and partitioning the data")
        if counts and counts != self._preparation:
            _logger.debug("For each stage, tasks done, records read and written: %s", counts)
        self._preparation = counts or None
        wants_more = has_agents and self._look_for_room(is_whole=not lacks_slots)
        if lacks_slots or wants_more:
            self._demand.keep_up()
        else:
            self._demand.withdraw()

    def _look_at_agents(self, stage: Any) -> None:
        """For a subclass."""

    def _look_for_room(self, is_whole: bool) -> bool:
        """Whether to ask for more executors. Spark counts no slot of one that is about to go."""
        if not self._most_tasks:
            return False
        own, total = len(self._layout.nodes_by_task), slots.count_slots(self._context)
        free = max(0, total - slots.count_running(self._context)) if is_whole else 0
        self._room = min(total, own + free) - self._layout.other_tasks
        return is_whole and not free and own < self._most_tasks

    def _active_stages(self) -> list[Any]:
        jvm_context = self._context._jsc.sc()
        tracker, store = jvm_context.statusTracker(), jvm_context.statusStore()
        active = self._stages_of(self.tag) & set(tracker.getActiveStageIds())
        return [store.lastStageAttempt(number) for number in sorted(active)]

    def _stages_of(self, tag: str) -> set[int]:
        tracker = self._context._jsc.sc().statusTracker()
        jobs = [tracker.getJobInfo(job).get() for job in tracker.getJobIdsForTag(tag)]
        return {number for job in jobs for number in job.stageIds()}

    def _run(self, agents: Callable[["SparkLaunch"], RDD[Any]]) -> None:
        try:
            if not self._turn.wait():
                return
            self._context.addJobTag(self.tag)
            self._context.setJobDescription(DESCRIPTION)
            stage = agents(self)
            self._agents_rdds.append(stage.id())
            self.is_reserving = False
            self._run_stage(stage)
        except Exception as error:
            self.fail(explain(error, self._layout.nodes_by_task))
        finally:
            self._turn.end()

    def _run_stage(self, stage: RDD[Any]) -> None:
        stage.collect()


def explain(error: Exception, nodes_by_task: Sequence[Sequence[Node]]) -> Exception:
    """The cause inside the long text of a failed Spark job."""
    text = str(error)
    host = found[1] if (found := _HOST.search(text)) else "an executor"
    if isinstance(error, TfosError):
        return error
    if ours := marked_error(text):
        return ours
    if module := _MODULE.search(text):
        return LaunchError(missing_module(module[1], host))
    if versions := _VERSIONS.search(text):
        return LaunchError(
            f"Python on {host} has version {versions[1]}. Point PYSPARK_PYTHON at the same "
            "release of Python as the driver's."
        )
    summary = _JAVA_FRAME.sub("", text).partition("Driver stacktrace:")[0].strip()
    if _CANCELLED.search(text):
        return Cancelled(summary)
    if _LOSS.search(text):
        task = _BARRIER_TASK.search(text)
        return Lost(summary, nodes_by_task[int(task[1])][0] if task else None)
    return LaunchError(f"Spark failed before the cluster formed: {summary}")
