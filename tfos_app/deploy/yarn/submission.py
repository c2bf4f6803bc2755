"""Carrying out a plan: uploading, running spark-submit, showing the job's output, and killing it.

Whatever ends the command early also kills the application, which it finds by the plan's tag.
"""

import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import IO, TextIO, TypeVar

import javaproperties

from tfos_app import storage
from tfos_app.deploy.yarn.installation import STORAGE_S
from tfos_app.deploy.yarn.plan import Plan
from tfos_app.errors import LaunchError, SpecError, StorageError
from tfos_app.storage.hadoop import conf
from tfos_app.system import processes
from tfos_app.system.signals import SignalHandler

T = TypeVar("T")

_STATE = re.compile(r"Application report for \S+ \(state: (\w+)\)")
_CHATTER = re.compile(
    r" INFO (?!.*Uploading resource)|^\tat |^\t (client token|ApplicationMaster|start time|user)"
)
_UNFINISHED = "NEW,NEW_SAVING,SUBMITTED,ACCEPTED,RUNNING"
_KILL_S = 60
_PAUSE_S = 0.5
_LAST_CHARACTERS = 6000
_STDERR = 2
_logger = logging.getLogger("tfos_app")


def submit(plan: Plan, queue_timeout_s: float) -> int:
    """The job's exit status."""
    if plan.secrets and not plan.spark.home and not plan.spark.conf_folder.is_dir():
        raise SpecError(
            "Secret properties go in a file that replaces the site's spark-defaults.conf, which "
            "was not found. Set SPARK_CONF_DIR to its folder."
        )
    _upload(plan)
    with contextlib.ExitStack() as stack:
        secrets = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".conf"))
        if plan.secrets:
            # That file takes the place of the site's defaults, so it holds them too.
            secrets.write(javaproperties.dumps(plan.spark.defaults() | plan.secrets))
            secrets.flush()
        signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.enter_context(SignalHandler(partial(signals.append, number), number))
        child = _start(plan, plan.command(secrets.name))
        if plan.reports:
            return _follow(plan, child, _Reports(plan.reports), signals, queue_timeout_s)
        # The driver is that child, with our output, and the application ends with it.
        while not processes.has_ended(child, _PAUSE_S):
            if signals:
                processes.stop(child, _KILL_S, signals[0])
        return 128 + signals[0] if signals else processes.shell_status(child.returncode)


def _upload(plan: Plan) -> None:
    if plan.properties["spark.master"] == "yarn" and conf.folder() is None:
        raise SpecError(
            "YARN's address is unknown. Set HADOOP_CONF_DIR to the folder that holds the cluster's "
            'yarn-site.xml, or run eval "$(./build.sh services start yarn)" for a local one.'
        )
    if keytab := plan.setting("spark.kerberos.keytab"):
        # Kerberos then fetches a ticket by itself, for our own HDFS client.
        os.environ.setdefault("KRB5_CLIENT_KTNAME", keytab)
    if plan.staging:
        # It holds the user's packages, and what the job prints.
        protect = partial(storage.make_private, plan.staging)
        storage.with_retries(protect, f"making {plan.staging} private", STORAGE_S)
    for uri, write in plan.uploads.items():
        if not storage.with_retries(partial(storage.exists, uri), f"looking for {uri}", STORAGE_S):
            _say(f"Uploading {uri}, once.")
            write(uri)
        _logger.info("%s is in place", uri)


def _start(plan: Plan, command: list[str]) -> processes.Child:
    env = os.environ | ({"SPARK_HOME": str(plan.spark.home)} if plan.spark.home else {})
    if not plan.reports:
        return processes.start(command, env=env)
    # In cluster mode, Spark would hand these to containers as paths of this host.
    for name in ("PYSPARK_PYTHON", "PYSPARK_DRIVER_PYTHON", "PYTHONPATH"):
        env.pop(name, None)
    return processes.start(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


class _Reports:
    """Shows what `tfos_driver` has sent, and keeps the end of each attempt's errors."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._shown = ""
        self._errors: dict[int, str] = defaultdict(str)
        self._statuses: dict[int, int] = {}
        self.attempt = 0

    @property
    def status(self) -> int | None:
        """The job's exit status in the latest attempt, if it lived to tell."""
        return self._statuses.get(self.attempt)

    def show_new(self, patience_s: float) -> None:
        def retry(action: Callable[[str], T], uri: str) -> T:
            return storage.with_retries(lambda: action(uri), "following the job", patience_s)

        # An outage must not end a job that is running well.
        with contextlib.suppress(StorageError):
            for entry in retry(storage.list_dir, self._folder):
                if entry.name.endswith(".json") and entry.name[0].isdecimal():
                    if entry.name > self._shown:
                        self._show(**json.loads(retry(storage.read_bytes, entry.uri)))
                        self._shown = entry.name
                    retry(storage.remove, entry.uri)

    def failures(self) -> list[str]:
        """Of each attempt that failed. The first comes last, as later ones may be its echo."""
        failed = sorted((n for n, status in self._statuses.items() if status), reverse=True)
        return [
            f"The job exited with status {self._statuses[n]} in application attempt {n}:\n"
            + self._errors[n].rstrip()
            for n in failed
        ]

    def remove(self) -> None:
        with contextlib.suppress(StorageError):
            storage.with_retries(lambda: storage.remove(self._folder), "tidying up", 5)

    def _show(self, attempt: int, output: list[tuple[int, str]], status: int | None) -> None:
        if attempt > max(1, self.attempt):
            _say(f"YARN has started application attempt {attempt}.")
        self.attempt = attempt
        for descriptor, text in output:
            _write(text, sys.stderr if descriptor == _STDERR else sys.stdout)
            if descriptor == _STDERR:
                self._errors[attempt] += text
                if len(self._errors[attempt]) > _LAST_CHARACTERS:
                    end = self._errors[attempt][-_LAST_CHARACTERS:]
                    self._errors[attempt] = end.partition("\n")[2] or end
        if status is not None:
            self._statuses[attempt] = status


def _follow(
    plan: Plan, child: processes.Child, reports: _Reports, signals: list[int], timeout_s: float
) -> int:
    running = threading.Event()
    relay = threading.Thread(target=_relay, args=(child.stdout, running), daemon=True)
    relay.start()
    deadline = time.monotonic() + timeout_s
    try:
        while not signals and not processes.has_ended(child, _PAUSE_S):
            reports.show_new(patience_s=5)
            if not (reports.attempt or running.is_set()) and time.monotonic() > deadline:
                raise LaunchError(
                    f"YARN did not start the driver in {timeout_s:g} s (--queue-timeout). "
                    "Check that the ResourceManager is up and that the queue has room."
                )
        if signals:
            return 128 + signals[0]
        relay.join(_KILL_S)
        reports.show_new(STORAGE_S)
        return _conclude(child.returncode, reports, plan.tag)
    finally:
        # A JVM that gets a signal too exits with a positive status.
        if signals or child.poll() is None or not 0 <= child.returncode <= 128:
            # First, so that it cannot submit after we have looked.
            processes.stop(child, _KILL_S)
            _kill_application(plan)
        reports.remove()


def _conclude(spark_status: int, reports: _Reports, tag: str) -> int:
    if not spark_status and not reports.status:
        return 0
    if not reports.status:
        _say(
            "spark-submit failed with no error from the job; YARN's diagnostics are above. A "
            "driver killed for memory needs a larger spark.driver.memoryOverhead, and every job "
            "must start a Spark session. If contact with YARN was lost, the job may still run: "
            f"yarn application -list -appTags {tag}"
        )
    for failure in reports.failures():
        _say(f"\n{failure}")
    return reports.status or max(1, spark_status)


def _relay(pipe: IO[bytes], running: threading.Event) -> None:
    """spark-submit's lines, but for its chatter and those that repeat the application's state."""
    state = None
    for line in (data.decode(errors="replace") for data in pipe):
        found = _STATE.search(line)
        is_news = found[1] != state if found else not _CHATTER.search(line)
        if is_news:
            _say(line.rstrip())
        state = found[1] if found else state
        if state == "RUNNING":
            running.set()


def _kill_application(plan: Plan) -> None:
    """By its tag, since a site's log level may hide its id."""
    try:
        ask = plan.spark.yarn_application
        listing = ask("-list", "-appTags", plan.tag, "-appStates", _UNFINISHED)
        for application in set(re.findall(r"application_\d+_\d+", listing)):
            ask("-kill", application)
            _say(f"Killed {application}.")
    except LaunchError:
        _say(
            "YARN did not answer, so the application may still run. Find it with: "
            f"yarn application -list -appTags {plan.tag}"
        )


def _say(line: str) -> None:
    _write(f"{line}\n", sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    """A closed pipe is no reason to end the job."""
    with contextlib.suppress(OSError):
        print(text, end="", file=stream, flush=True)
