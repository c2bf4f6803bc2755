"""An attempt's agents as a query of a Connect session: the stage of the classic launcher."""

import contextlib
import re
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark import SparkConf
from pyspark.sql import DataFrame, SparkSession, functions

from tfos_app.cluster.launchers.base import Launch, Payloads
from tfos_app.cluster.launchers.spark import slots, tasks
from tfos_app.cluster.launchers.spark.launch import explain
from tfos_app.cluster.launchers.spark.limits import check_python_memory
from tfos_app.cluster.launchers.spark.turns import Turn
from tfos_app.cluster.messages import AttemptConfig
from tfos_app.cluster.needs import Needs
from tfos_app.cluster.topology import Node
from tfos_app.spark.arrow_batches import small_arrow_batches
from tfos_app.spark.server_calls import on_server
from tfos_app.spec import Cluster
from tfos_app.system.host import usable_cores

_CANCEL_WAIT_S = 10
# So many tries at a hash for each task that all but surely one fits.
_KEYS_PER_TASK = 64


@dataclass(frozen=True)
class Server:
    """What its settings tell. A client cannot count the executors that are there."""

    spark: SparkSession
    settings: dict[str, str]

    @property
    def master(self) -> str:
        return self.settings.get("spark.master", "")

    def getConf(self) -> SparkConf:
        return SparkConf(loadDefaults=False).setAll([*self.settings.items()])

    def layout_for(self, cluster: Cluster, needs: Needs) -> slots.Layout:
        """Refuses a cluster that cannot form."""
        if needs.tensorflow:
            check_python_memory(self.getConf().get)
        slots.check_gpus(self, cluster, needs)
        cores, promised = 0, slots.promised_slots(self)
        if local := re.fullmatch(r"local(?:\[\s*(\d+|\*).*\])?", self.master):
            usable = on_server(self.spark, usable_cores)
            threads = usable if local[1] == "*" else int(local[1] or 1)
            cores, promised = min(threads, usable), threads // slots.task_cpus(self)
        layout = slots.layout_for(self, cluster, cores)
        if promised is not None and promised < len(layout.nodes_by_task):
            raise slots.too_few(self, promised, layout)
        return layout


class ConnectLaunch(Launch):
    def __init__(
        self,
        spark: SparkSession,
        layout: slots.Layout,
        config: AttemptConfig,
        payloads: Payloads | None,
    ) -> None:
        self._spark, self._layout, self._config, self._payloads = spark, layout, config, payloads
        self._tag = f"tfos-{uuid.uuid4().hex}"
        self._preparation: object = None
        self._turn = Turn()
        self._thread = threading.Thread(target=self._run, daemon=True, name="tfos-spark")
        self._thread.start()

    def preparation(self) -> object:
        return self._turn.waiting() or self._preparation

    def formed(self) -> None:
        self._turn.formed()

    def why_absent(self, nodes: Sequence[Node]) -> str:
        return slots.WHY_ABSENT

    def close(self, wait_s: float) -> None:
        self._thread.join(wait_s)
        self._turn.end()
        for _ in range(_CANCEL_WAIT_S):
            if not self._thread.is_alive():
                return
            # Again and again, because the thread may not have submitted its query yet.
            threading.Thread(target=self._interrupt, daemon=True).start()
            self._thread.join(1)

    def _interrupt(self) -> None:
        with contextlib.suppress(Exception):
            self._spark.interruptTag(self._tag)

    def _run(self) -> None:
        if not self._turn.wait():
            return
        spark: Any = self._spark
        spark.addTag(self._tag)
        spark.registerProgressHandler(self._note_progress)
        try:
            host = partial(_host, self._config, self._layout)
            with small_arrow_batches(spark):
                self._inputs().mapInArrow(host, "done int", self._layout.barrier).collect()
        except Exception as error:
            self.fail(explain(error, self._layout.nodes_by_task))
        finally:
            self._turn.end()
            spark.removeProgressHandler(self._note_progress)

    def _note_progress(self, stages: Any, inflight_tasks: int, **_: object) -> None:
        """A handler runs in the thread whose query it is about."""
        if threading.current_thread() is self._thread:
            counts = [(each.num_completed_tasks, each.num_bytes_read) for each in stages or ()]
            self._preparation = counts if self._payloads and inflight_tasks else None

    def _inputs(self) -> DataFrame:
        """A partition for each task, and none empty, since Spark would drop such a one."""
        count = len(self._layout.nodes_by_task)
        empty = functions.lit(None).cast("binary").alias("payload")
        seeds = self._spark.range(count, numPartitions=count)
        if self._payloads is None:
            return seeds.select(empty)
        rows = seeds.coalesce(1).select(functions.col("id").alias("task"), empty)
        for frame in self._payloads.as_frames(self._layout.task_of(self._config.cluster)):
            rows = rows.union(frame)
        key = functions.get(functions.lit(self._keys(count)), functions.col("task").cast("int"))
        return rows.repartition(count, key.cast("long")).select("payload")

    def _keys(self, count: int) -> list[int]:
        """For each task, a value that Spark's hash sends there."""
        tried = self._spark.range(_KEYS_PER_TASK * count, numPartitions=1)
        rows = tried.selectExpr(f"pmod(hash(id), {count}) as task", "id").collect()
        found = {row.task: row.id for row in rows}
        return [found[task] for task in range(count)]


def _host(
    config: AttemptConfig, layout: slots.Layout, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    payloads = (each.as_py() for batch in batches for each in batch.column(0) if each.is_valid)
    tasks.host(config, layout, payloads)
    yield from ()
