"""Running a job: locking its folder, and starting attempts until one ends it."""

import logging
import os
import pickle
import signal
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tfos_app.cluster.controller.attempt import run_attempt
from tfos_app.cluster.controller.causes import LOSSES, AttemptFailed, cancelled, listed
from tfos_app.cluster.controller.console import Console, LocalScreen, Screen
from tfos_app.cluster.controller.coordinator import Coordinator
from tfos_app.cluster.controller.feed import Feed
from tfos_app.cluster.controller.job import Caller, Job
from tfos_app.cluster.controller.server import ControllerServer
from tfos_app.cluster.controller.sizing import Sizing
from tfos_app.cluster.controller.survivors import Survivors
from tfos_app.cluster.launchers.base import Cancelled, Launcher
from tfos_app.cluster.launchers.choice import launcher_for
from tfos_app.cluster.launchers.joined.external import ExternalCluster
from tfos_app.cluster.launchers.joined.rendezvous import take_part
from tfos_app.errors import JobFailed, LaunchError, SpecError
from tfos_app.runs import earlier
from tfos_app.runs.checkpoints import Checkpoints
from tfos_app.runs.folder import fresh_name
from tfos_app.runs.lease import Lease, check_held
from tfos_app.runs.logs import LogWriter
from tfos_app.system.signals import SignalHandler

_MOST_FRUITLESS_LOSSES = 4
_logger = logging.getLogger("tfos_app")


@dataclass(frozen=True)
class Outcome:
    pickled: dict[str, bytes]
    attempts: int
    run_dir: str

    @cached_property
    def values(self) -> dict[str, Any]:
        """Loaded where they are used, since a Connect server may lack their classes."""
        return {name: pickle.loads(value) for name, value in self.pickled.items()}


def run_job(
    job: Job,
    launcher: Launcher | None = None,
    make_server: Callable[[], ControllerServer] = ControllerServer,
    make_screen: Callable[[bool], Screen] = LocalScreen,
    caller: Caller = lambda _: None,
) -> Outcome:
    """By default the launcher is the one that the job's cluster names."""
    if launcher is None and isinstance(job.cluster.launcher, ExternalCluster):
        return take_part(job.cluster, partial(run_job, job, caller=caller))
    feed = Feed(job)
    launcher = launcher or launcher_for(job.cluster, job.needs)
    launcher.check()
    job.folder.open()
    sigterm = threading.Event()
    try:
        with (
            Lease(job.folder, job.cluster.timeouts.lease_s) as lease,
            SignalHandler(sigterm.set),
        ):
            _clear_the_way(job, lease)
            with feed.cleaning_up(lease.uri), Survivors() as survivors:
                screen = partial(make_screen, job.needs.reports_progress and job.verbose)
                attempts = job, feed, launcher, survivors, make_server, screen, caller
                return _run_attempts(*attempts, lease, sigterm)
    finally:
        if sigterm.is_set():
            # The signal was only put off for the checkpoint; now it has its usual effect.
            os.kill(os.getpid(), signal.SIGTERM)


def _clear_the_way(job: Job, lease: Lease) -> None:
    earlier.finish_setting_aside(job.folder)
    if job.set_aside and (uri := earlier.set_aside(job.folder, job.set_aside, lease.uri)):
        _logger.warning("Training afresh. The earlier run is now in %s", uri)
    if not job.resume and job.folder.is_used():
        raise SpecError(
            f"{job.folder.uri} has been used, and resume=False. Choose another run_dir, leave "
            'resume on to continue that run, or pass resume="restart" to set it aside.'
        )
    job.folder.upgrade()


def _run_attempts(
    job: Job,
    feed: Feed,
    launcher: Launcher,
    survivors: Survivors,
    make_server: Callable[[], ControllerServer],
    make_screen: Callable[[], Screen],
    caller: Caller,
    lease: Lease,
    sigterm: threading.Event,
) -> Outcome:
    call, number, log, budget = fresh_name(), 0, None, _Budget(job)
    sizing, memos = Sizing(job.cluster), dict[str, bytes]()
    while True:
        number += 1
        if job.cluster.is_elastic:
            feed.resize(sizing.begin(launcher.count_room(survivors.nodes)))
        if not feed.take_over(survivors.places_in(feed.job.cluster)):
            survivors.dismiss()
            launcher.prepare(feed.job.cluster, feed.payloads())
        name, size = f"{call}-attempt-{number}", feed.job.cluster.worker_count
        _logger.info("Starting attempt %d of %s, in %s", number, job.needs.name, job.folder.uri)
        lease.journal.begin_attempt(name, size if job.cluster.is_elastic else None)
        log = LogWriter(job.folder, name, job.log_every_s, earlier=log)
        with closing(Console(log, make_screen())) as console:
            try:
                server = make_server()
                coordinator = Coordinator(feed, sizing, memos, number, lease, console, server.clock)
                values = run_attempt(coordinator, server, launcher, survivors, caller, sigterm)
                return Outcome(values, number, job.folder.uri)
            except AttemptFailed as failure:
                lease.journal.fail_attempt(failure.cause)
                may_restart = budget.spend(failure) and not sigterm.is_set()
                error = budget.error(number, failure)
                if not may_restart:
                    console.record(f"JobFailed: {error}")
                    raise error from None
                is_resized = failure.cause.kind == "resized"
                console.warn(f"Resizing {failure}" if is_resized else f"Restarting after {error}")
        check_held(job.folder, lease.uri)
        _await_replacements(launcher, sigterm, error)


def _await_replacements(launcher: Launcher, sigterm: threading.Event, error: JobFailed) -> None:
    try:
        launcher.await_replacements(sigterm)
    except Cancelled as reason:
        raise JobFailed(error.args[0], cancelled(str(reason)).cause) from None
    except LaunchError as shortage:
        raise JobFailed(f"{error.args[0]}\nCannot restart: {shortage}", error.root_cause) from None
    if sigterm.is_set():
        raise error


class _Budget:
    """Which failures allow a restart. An elastic run's losses are free while it gets on."""

    def __init__(self, job: Job) -> None:
        self._job, self._failures, self._fruitless = job, 0, 0
        self._newest = self._newest_checkpoint() if job.cluster.is_elastic else []

    def spend(self, failure: AttemptFailed) -> bool:
        if failure.is_free:
            return True
        if not (self._job.cluster.is_elastic and failure.cause.kind in LOSSES):
            self._failures += 1
            return failure.retryable and self._failures <= self._job.max_restarts
        before, self._newest = self._newest, self._newest_checkpoint()
        self._fruitless = self._fruitless + 1 if before == self._newest else 0
        return self._fruitless < _MOST_FRUITLESS_LOSSES

    def error(self, number: int, failure: AttemptFailed) -> JobFailed:
        left = self._job.max_restarts + 1 - self._failures
        message = f"attempt {number}"
        if self._fruitless >= _MOST_FRUITLESS_LOSSES:
            message += f", the last of {self._fruitless} in a row that ended with no new checkpoint"
        elif not self._job.cluster.is_elastic:
            message += f" of {number + left}"
        if left > 0 and not failure.retryable:
            message += ", and a restart would not help"
        message += f"; logs in {self._job.folder.logs}"
        if failure.stopped:
            message += f"\nStopped after losing a peer: {listed(failure.stopped)}"
        return JobFailed(message, failure.cause)

    def _newest_checkpoint(self) -> list[str]:
        return Checkpoints(self._job.folder, scratch=Path()).committed()[-1:]
