"""A cluster that runs beside the driver's own code, which feeds it."""

import atexit
import contextlib
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from pyspark import RDD, SparkContext

from tfos_app.cluster.channel import Channel, serve
from tfos_app.cluster.controller.job import Job
from tfos_app.cluster.controller.restarts import run_job
from tfos_app.cluster.launchers.base import Cancelled
from tfos_app.cluster.needs import COMPAT
from tfos_app.cluster.topology import nodes_of
from tfos_app.compat._feed import messages
from tfos_app.compat._feed.launcher import DetachedLauncher
from tfos_app.compat._feed.messages import Access, Register, Status, Turn, WhyGone, ask
from tfos_app.compat._feed.secret import make_secret
from tfos_app.compat._feed.tasks import Feeder
from tfos_app.errors import JobFailed, RootCause, TfosError
from tfos_app.runs.folder import RunFolder
from tfos_app.spark import internals, session
from tfos_app.spec import Cluster
from tfos_app.system import network

_POLL_S = 0.05
# How long the controller gets to name the cause, once a node is gone.
_DIAGNOSIS_S = 20
_logger = logging.getLogger("tfos_app")


class LiveCluster:
    """The controller runs in a thread, and holds every deadline but those of the feed."""

    def __init__(self, context: SparkContext, cluster: Cluster, ps_need_slots: bool) -> None:
        self._context, self._cluster = context, cluster
        self._launcher = DetachedLauncher(cluster, ps_need_slots)
        self._registry = FeedRegistry(self._why_gone)
        self._passes = itertools.count()
        self._tag = f"tfos-{uuid.uuid4().hex}"
        self._open = contextlib.ExitStack()
        self._lines: dict[str, Channel] = {}
        self._asking = threading.Lock()
        self._ended = threading.Event()
        self._error: BaseException | None = None

    def start(self, folder: RunFolder, function: Callable[[Access], bytes]) -> list[Register]:
        """Returns once every node has registered. `function` gives what the nodes run."""
        bound, advertised = self._launcher.driver_addresses()
        listener = network.bind(bound, self._cluster.ports)
        self.address = advertised, listener.getsockname()[1]
        secret = make_secret(self.address[1])
        self._access = Access(self.address, secret, self._cluster.timeouts.heartbeat_s)
        self._open.enter_context(serve(listener, secret, self._registry.attend))
        try:
            job = Job(function(self._access), self._cluster, folder, 0, needs=COMPAT)
        except BaseException:
            self._open.close()
            raise
        threading.Thread(target=self._run, args=(job,), daemon=True, name="tfos-compat").start()
        atexit.register(self.cancel)
        with self._cancelling_on_error():
            while len(self._registry.nodes) < len(nodes_of(self._cluster)) and self.is_running():
                time.sleep(_POLL_S)
        return list(self._registry.nodes.values())

    def is_running(self) -> bool:
        """Raises the cluster's failure, if that is how it ended."""
        if self._ended.is_set() and self._error:
            raise self._error
        return not self._ended.is_set()

    def feed(self, rows: RDD[Any], queue: str, timeout_s: float) -> bool:
        """One pass, until the workers have taken it. Whether any of them wants more."""
        with self._cancelling_on_error():
            takers = self._still_taking(self._statuses(queue)) if self.is_running() else []
            if not takers:
                return False
            feed = partial(Feeder(self._access, takers, queue).feed, next(self._passes))
            self._context.addJobTag(self._tag)
            try:
                session.collect(rows.mapPartitionsWithIndex(feed))
            except Exception:
                if self.is_running():
                    raise
            finally:
                self._context.removeJobTag(self._tag)
            left = self._still_taking(self._drained(queue, timeout_s))
        if left and (ended := [node.name for node in takers if node not in left]):
            _logger.warning(
                "%s stopped taking rows, and what was left of its share of this epoch is dropped. "
                "Later rows all go to the other workers.",
                ", ".join(ended),
            )
        return bool(left)

    def score(self, rows: RDD[Any], queue: str, timeout_s: float) -> RDD[Any]:
        self.is_running()
        feeder = Feeder(self._access, self._workers, queue)
        return rows.mapPartitionsWithIndex(partial(feeder.score, timeout_s))

    def wants_to_stop(self, queues: Iterable[str]) -> bool:
        statuses = (status for queue in queues for status in self._statuses(queue))
        is_over = self._registry.is_asked_to_stop or not self.is_running()
        return is_over or any(status.terminated for status in statuses)

    def finish(self, timeout_s: float | None) -> None:
        """Ends the feed, and waits for the programs to return."""
        with self._cancelling_on_error():
            for node in self._registry.nodes.values() if self.is_running() else ():
                # The controller knows of a node that cannot be reached.
                with contextlib.suppress(OSError):
                    self._ask(node, messages.End())
            if not self._ended.wait(timeout_s):
                raise _stalled("the cluster", f"still running after {timeout_s:g} s (timeout)")
            self.is_running()
        self.cancel()

    def cancel(self) -> None:
        self._launcher.cancelled = Cancelled("the driver gave the cluster up")
        self._ended.wait(self._cluster.timeouts.grace_s + _DIAGNOSIS_S)
        self._open.close()
        atexit.unregister(self.cancel)

    def _run(self, job: Job) -> None:
        try:
            for updates in filter(None, run_job(job, self._launcher).values.values()):
                internals.add_to_accumulators(updates)
        except BaseException as error:
            self._error = error
        self._ended.set()
        with contextlib.suppress(Exception):
            self._context.cancelJobsWithTag(self._tag)

    def _why_gone(self) -> str | None:
        if not self._ended.wait(min(_DIAGNOSIS_S, self._access.timeout_s / 2)):
            return "a task lost its connection to a node. Check the network between the hosts."
        return f"{type(self._error).__name__}: {self._error}" if self._error else None

    @property
    def _workers(self) -> list[Register]:
        workers = (node for node in self._registry.nodes.values() if node.rank is not None)
        return sorted(workers, key=lambda node: node.rank or 0)

    def _still_taking(self, statuses: list[Status]) -> list[Register]:
        pairs = zip(self._workers, statuses, strict=False)
        return [worker for worker, status in pairs if not status.terminated]

    def _drained(self, queue: str, timeout_s: float) -> list[Status]:
        statuses, moved_at = self._statuses(queue), time.monotonic()
        while any(status.waiting for status in statuses):
            time.sleep(_POLL_S)
            before, statuses = statuses, self._statuses(queue)
            if statuses != before:
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > timeout_s:
                node, status = max(zip(self._workers, statuses, strict=True), key=_waiting_rows)
                raise _stalled(
                    node.name,
                    f"no worker has taken a row for {timeout_s:g} s (feed_timeout), and "
                    f"{status.waiting:,} wait here. A program that needs no more must return, or "
                    "call terminate() on its DataFeed.",
                )
        return statuses

    def _statuses(self, queue: str) -> list[Status]:
        """None at all once the cluster has ended well."""
        try:
            return [self._ask(worker, messages.Poll(queue)) for worker in self._workers]
        except OSError as error:
            self._ended.wait(self._access.timeout_s + _DIAGNOSIS_S)
            if self.is_running():
                raise TfosError(f"the driver cannot reach a node's feed: {error}") from None
            return []

    def _ask(self, node: Register, question: object) -> Any:
        """Over a lasting connection. A node that is deep in C may take long to answer."""
        with self._asking:
            if node.name not in self._lines:
                self._lines[node.name] = channel = self._access.connect(node.address)
                channel.set_timeout(self._cluster.timeouts.progress_s)
                self._open.callback(channel.close)
            return ask(self._lines[node.name], question)

    @contextlib.contextmanager
    def _cancelling_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.cancel()
            raise


def _waiting_rows(pair: tuple[Register, Status]) -> int:
    return pair[1].waiting


def _stalled(node: str, summary: str) -> JobFailed:
    return JobFailed("the cluster was stopped", RootCause("stalled", node, "", summary))


class FeedRegistry:
    """The driver's point of contact for nodes and tasks."""

    def __init__(self, why_gone: Callable[[], str | None]) -> None:
        self.nodes: dict[str, Register] = {}
        self._why_gone = why_gone
        self._lock = threading.Lock()
        self._turns: dict[tuple[int, int], int] = {}
        self._next = 0
        self.is_asked_to_stop = False

    def attend(self, channel: Channel) -> None:
        with contextlib.closing(channel):
            for message in channel:
                channel.try_send(self._answer(message))

    def _answer(self, message: object) -> object:
        match message:
            case Register(name):
                self.nodes[name] = message
            case Turn(key, rows):
                return self._turn(key, rows)
            case WhyGone():
                return self._why_gone()
            case messages.Nodes():
                return [node.facts for node in [*self.nodes.values()]]
            case messages.StopStream():
                self.is_asked_to_stop = True
        return None

    def _turn(self, key: tuple[int, int], rows: int) -> int:
        """So the workers' totals never differ by more than one. A retry gets the same answer."""
        with self._lock:
            if key not in self._turns:
                self._turns[key], self._next = self._next, self._next + rows
            return self._turns[key]
