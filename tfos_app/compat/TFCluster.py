"""Starts a cluster that calls `map_fun(tf_args, ctx)` on each node, feeds it and shuts it down."""

import contextlib
import logging
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from pyspark import RDD, SparkContext

from tfos_app.compat._feed.cluster import LiveCluster
from tfos_app.compat._node import Program
from tfos_app.compat._start import default_fs, start, tensorboard_port
from tfos_app.errors import SpecError
from tfos_app.runs.monitoring.board import Board
from tfos_app.spark.session import locate
from tfos_app.spec import Cluster, Timeouts, check_count, check_seconds

__all__ = ["InputMode", "TFCluster", "run"]

_EPOCHS_IF_ZERO = 10
_STREAM_POLL_S = 1
_logger = logging.getLogger("tfos_app")


class InputMode:
    """Where the nodes' rows come from.

    Attributes:
        TENSORFLOW: The nodes read their own files.
        SPARK: Spark feeds the rows of an RDD.
    """

    TENSORFLOW = 0
    SPARK = 1


class TFCluster:
    """The running cluster that `run` returns.

    Attributes:
        sc: The SparkContext.
        input_mode: The `InputMode` that it was started with.
        cluster_info: For each node, its `executor_id`, `job_name`, `task_index`, `host` and `port`.
        cluster_meta: Its `id`, `cluster_template`, `num_executors`, `default_fs`, `working_dir`
            and `server_addr`, which is for `reservation.Client`.
    """

    def __init__(
        self, sc: SparkContext, live: LiveCluster, nodes: list[dict[str, Any]], program: Program
    ) -> None:
        self.sc, self._live, self._queues = sc, live, program.queues
        self.input_mode = InputMode.SPARK if program.queues else InputMode.TENSORFLOW
        self.cluster_info = sorted(nodes, key=lambda node: node["executor_id"])
        template: dict[str, list[int]] = {}
        for node in self.cluster_info:
            template.setdefault(node["job_name"], []).append(node["executor_id"])
        self.cluster_meta = self.meta = {
            "id": secrets.randbits(64),
            "cluster_template": template,
            "num_executors": len(nodes),
            "default_fs": program.default_fs,
            "working_dir": program.working_dir,
            "server_addr": live.address,
        }
        self._streamed: list[str] = []
        self._board = contextlib.ExitStack()
        self._board_url: str | None = None

    def train(
        self, dataRDD: Any, num_epochs: int = 0, feed_timeout: float = 600, qname: str = "input"
    ) -> None:
        """Feeds rows to the workers, and returns when they have taken them.

        Args:
            dataRDD: An RDD, or a DStream, each of whose batches is then fed once as it comes.
            num_epochs: The passes over an RDD, where 0 means 10.
            feed_timeout: The seconds for which no worker may take a row.
            qname: The queue to feed.

        Raises:
            SpecError: The cluster is not in `InputMode.SPARK`, or has no such queue.
            JobFailed: A node failed, or `feed_timeout` passed.
        """
        self._check_feed("train", dataRDD, feed_timeout, qname)
        check_count("num_epochs", num_epochs, 0)
        if not isinstance(dataRDD, RDD):
            self._streamed.append(qname)
            _logger.info(
                "reservation.Client(%r).request_stop() ends the stream", self._live.address
            )
            dataRDD.foreachRDD(_Stream(self._live, qname, feed_timeout).feed)
            return
        with self._closing_board_on_error():
            for _ in range(num_epochs or _EPOCHS_IF_ZERO):
                if not self._live.feed(dataRDD, qname, feed_timeout):
                    break

    def inference(self, dataRDD: Any, feed_timeout: float = 600, qname: str = "input") -> RDD[Any]:
        """Has the workers answer each row. Use the result before `shutdown`.

        Args:
            dataRDD: An RDD.
            feed_timeout: The seconds for which a worker may take no row and give no result.
            qname: The queue to feed.

        Returns:
            A lazy RDD with one result for each row, in order.

        Raises:
            SpecError: As for `train`.
            JobFailed: A node has failed.
        """
        self._check_feed("inference", dataRDD, feed_timeout, qname)
        if not isinstance(dataRDD, RDD):
            raise SpecError("inference takes an RDD. Call it from the stream's transform().")
        return self._live.score(dataRDD, qname, feed_timeout)

    def shutdown(self, ssc: Any = None, grace_secs: float = 0, timeout: float = 259200) -> None:
        """Ends the feed, and waits for the workers to return.

        Args:
            ssc: A StreamingContext to wait for, and to stop once a worker calls `terminate` or
                anyone calls `reservation.Client.request_stop`.
            grace_secs: Not needed, and ignored.
            timeout: The most seconds to wait for the workers. 0 or less sets no limit.

        Raises:
            JobFailed: A node failed, or `timeout` passed.
        """
        with self._board:
            if ssc is not None:
                self._await_stream(ssc)
            self._live.finish(timeout if timeout > 0 else None)

    def tensorboard_url(self) -> str | None:
        """Returns TensorBoard's address, or None if `run` did not start it."""
        return self._board_url

    def _await_stream(self, ssc: Any) -> None:
        try:
            while not ssc.awaitTerminationOrTimeout(_STREAM_POLL_S):
                if self._live.wants_to_stop(self._streamed):
                    ssc.stop(stopSparkContext=False, stopGraceFully=True)
        except BaseException:
            # Or it would go on taking input that no worker gets.
            self._live.cancel()
            ssc.stop(stopSparkContext=False)
            raise

    def _check_feed(self, method: str, data: Any, feed_timeout: float, qname: str) -> None:
        if self.input_mode != InputMode.SPARK:
            raise SpecError(f"{method} needs a cluster with input_mode=InputMode.SPARK")
        if qname not in self._queues:
            raise SpecError(f"there is no queue {qname!r}; the cluster has {list(self._queues)}")
        if not isinstance(data, RDD) and not hasattr(data, "foreachRDD"):
            raise SpecError(f"{method} takes an RDD; got a {type(data).__name__}. Use df.rdd.")
        check_seconds("feed_timeout", feed_timeout)

    def _closing_board_on_error(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.push(lambda kind, *_: self._board.close() if kind else None)
        return stack


class _Stream:
    """Spark pickles a stream's functions, and calls the original as long as it exists."""

    def __init__(self, live: LiveCluster | None, queue: str, timeout_s: float) -> None:
        self._live, self._queue, self._timeout_s = live, queue, timeout_s

    def feed(self, _: object, rows: RDD[Any]) -> None:
        if self._live is None:
            raise SpecError("a stream from a checkpoint has no cluster. Call train() on it again.")
        self._live.feed(rows, self._queue, self._timeout_s)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stream, (None, self._queue, self._timeout_s)


def run(
    sc: SparkContext,
    map_fun: Callable[[Any, Any], Any],
    tf_args: Any,
    num_executors: int,
    num_ps: int,
    tensorboard: bool = False,
    input_mode: int = InputMode.TENSORFLOW,
    log_dir: str | None = None,
    driver_ps_nodes: bool = False,
    master_node: str | None = None,
    reservation_timeout: float = 600,
    queues: Sequence[str] = ["input", "output", "error"],
    eval_node: bool = False,
    release_port: bool = True,
) -> TFCluster:
    """Starts the nodes. Their ids go to the ps, the chief, the evaluator and then the workers.

    Args:
        sc: The SparkContext.
        map_fun: Each node calls it with `tf_args` and its `TFNodeContext`.
        tf_args: Any picklable value. A list also becomes the nodes' `sys.argv`.
        num_executors: The number of nodes, of all roles.
        num_ps: How many of those are parameter servers.
        tensorboard: Whether the driver serves `log_dir`.
        input_mode: An `InputMode`.
        log_dir: The folder of the summaries.
        driver_ps_nodes: Whether the ps share the workers' executors, and need none of their own.
        master_node: The chief's job name. Only with "chief" or "master" do nodes get `TF_CONFIG`.
        reservation_timeout: The seconds without progress after which the start fails.
        queues: The names of the queues that can be fed.
        eval_node: Whether one node is an evaluator.
        release_port: False gives each node a `ctx.tmp_socket`.

    Returns:
        A `TFCluster`, once every node is running.

    Raises:
        SpecError: An argument cannot work as given.
        LaunchError: No cluster formed.
        JobFailed: A node failed before all were running.
    """
    check_count("num_executors", num_executors, 1)
    check_count("num_ps", num_ps, 0)
    check_seconds("reservation_timeout", reservation_timeout)
    if input_mode not in (InputMode.TENSORFLOW, InputMode.SPARK):
        raise SpecError(f"input_mode must be InputMode.TENSORFLOW or SPARK; got {input_mode!r}")
    if (workers := num_executors - num_ps - bool(eval_node)) < 1:
        raise SpecError(f"num_executors={num_executors} leaves none for a worker. Raise it.")
    if master_node in ("ps", "evaluator"):
        raise SpecError(f"master_node must be a name such as 'chief'; got {master_node!r}")
    cluster = Cluster(
        workers,
        num_ps,
        bool(eval_node),
        chief=master_node not in (None, "", "worker"),
        timeouts=Timeouts(startup_s=reservation_timeout),
    )
    inputs = tuple(queues) if input_mode == InputMode.SPARK else ()
    places = default_fs(sc), os.getcwd()
    program = Program(map_fun, tf_args, *places, inputs, master_node, keeps_socket=not release_port)
    with contextlib.ExitStack() as stack:
        board = None
        if tensorboard:
            board = Board(locate(log_dir or "tensorboard"), tensorboard_port())
            stack.enter_context(board)
        live, nodes = start(sc, program, cluster, ps_need_slots=not driver_ps_nodes)
        started = TFCluster(sc, live, [node.facts for node in nodes], program)
        started._board, started._board_url = stack.pop_all(), board.url if board else None
    return started
