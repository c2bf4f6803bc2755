"""A launch with a Spark job for each node, so that the others go on when one's executor is lost.

Spark would end all tasks of a barrier stage, and of a plain stage it would run the survivors' again
once a shuffle's output is gone. The jobs share the stages that compute their payloads.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark import RDD, InheritableThread, SparkContext, TaskContext

from tfos_app.cluster.launchers.base import Lost
from tfos_app.cluster.launchers.spark import slots, tasks, turns
from tfos_app.cluster.launchers.spark.launch import DESCRIPTION, SparkLaunch, explain
from tfos_app.cluster.messages import AttemptConfig
from tfos_app.cluster.topology import Node, nodes_of
from tfos_app.system import processes

_MOST_TRIES = 8
_ACCOUNT_S = 1


@dataclass
class _Job:
    node: Node
    tag: str
    thread: threading.Thread | None = None
    failure: Exception | None = None
    is_dismissed: bool = False


class NodeJobs(SparkLaunch):
    is_divisible = True

    def __init__(
        self,
        context: SparkContext,
        layout: slots.Layout,
        config: AttemptConfig,
        inputs: Callable[[SparkLaunch], RDD[bytes]],
        most_workers: int | None,
    ) -> None:
        """`inputs` has a partition for each node."""
        self._config = config
        self._jobs: list[_Job] = []
        self._failed: list[_Job] = []
        self._regrouping = threading.Lock()
        super().__init__(context, layout, inputs, most_workers)

    def failure(self) -> Exception | None:
        failures = (job.failure for job in [*self._failed] if not job.is_dismissed)
        return super().failure() or next(failures, None)

    def dismiss(self, nodes: Sequence[Node]) -> None:
        for job in self._jobs:
            job.is_dismissed |= job.node in nodes

    def may_add_nodes(self) -> bool:
        """Not while another launch waits for slots, since each would then hold some."""
        return not turns.is_any_waiting()

    def regroup(self, config: AttemptConfig, places: Mapping[Node, Node]) -> None:
        nodes = nodes_of(config.cluster)
        with self._regrouping:
            for job in (each for each in self._jobs if not each.is_dismissed):
                job.node = places[job.node]
            self._config, self._room = config, None
            self._turn.lacks_nodes()
            self._layout = replace(self._layout, nodes_by_task=tuple((node,) for node in nodes))
            self._demand.count_on(len(nodes))
            nothing: RDD[bytes] = self._context.parallelize([], len(nodes))
            self._agents_rdds.append(nothing.id())
            self._submit(nothing, [node for node in nodes if node not in places.values()])

    def _run_stage(self, stage: RDD[Any]) -> None:
        self._submit(stage, nodes_of(self._config.cluster))
        for job in self._jobs:  # the list grows meanwhile
            assert job.thread
            job.thread.join()

    def _submit(self, inputs: RDD[bytes], nodes: Sequence[Node]) -> None:
        task = partial(_host_once, self._config, self._layout)
        for node in nodes:
            job = _Job(node, f"{self.tag}-{len(self._jobs)}")
            partition = self._layout.nodes_by_task.index((node,))
            run = partial(self._context.runJob, inputs, task, [partition])
            job.thread = InheritableThread(self._run_job, args=(job, run), daemon=True)
            job.thread.start()
            self._jobs.append(job)

    def _run_job(self, job: _Job, run: Callable[[], list[bool]]) -> None:
        try:
            for tag in (self.tag, job.tag):
                self._context.addJobTag(tag)
            self._context.setJobDescription(DESCRIPTION)
            if run():
                # Spark's account of the failure comes a moment later.
                processes.wait_until(lambda: self._look_for_failure(job), _ACCOUNT_S)
                self._note_failure(job, Lost("Spark had to run its task again"))
        except Exception as error:
            self._note_failure(job, error)

    def _note_failure(self, job: _Job, error: Exception) -> None:
        if not job.failure:
            cause = error if isinstance(error, Lost) else explain(error, ())
            job.failure = Lost(str(cause), job.node) if isinstance(cause, Lost) else cause
            self._failed.append(job)

    def _look(self) -> None:
        for job in self._jobs:
            if job.is_dismissed and job.thread and job.thread.is_alive():
                self._context.cancelJobsWithTag(job.tag)
        with self._regrouping:
            super()._look()

    def _look_at_agents(self, stage: Any) -> None:
        """A failed task may wait long for a slot to run again in, and its job says nothing."""
        for job in self._jobs if stage.numFailedTasks() else ():
            if stage.stageId() == max(self._stages_of(job.tag), default=None):
                self._look_for_failure(job)

    def _look_for_failure(self, job: _Job) -> Exception | None:
        store = self._context._jsc.sc().statusStore()
        stage = store.lastStageAttempt(max(self._stages_of(job.tag)))
        tried = store.taskList(stage.stageId(), stage.attemptId(), _MOST_TRIES)
        for task in map(tried.apply, range(tried.size())):
            if task.status() == "FAILED":
                where = f"(TID {task.taskId()}) ({task.host()} executor {task.executorId()})"
                self._note_failure(job, RuntimeError(f"{where}: {task.errorMessage().get()}"))
        return job.failure


def _host_once(
    config: AttemptConfig, layout: slots.Layout, payloads: Iterable[bytes]
) -> list[bool]:
    """Only the controller replaces a node. So a task that runs again just says that it does."""
    if (context := TaskContext.get()) and context.attemptNumber():
        return [True]
    tasks.host(config, layout, payloads)
    return []
