"""Runs a trial in a fresh process, under a deadline, and ends everything that it started."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks import trial
from benchmarks.trial import ROOT, WORKERS, Job

POLL_S = 0.1
LOG_LINES = 40
PR_SET_CHILD_SUBREAPER = 36
# These would point a trial at a real cluster or at another installation of Spark.
FOREIGN = {"HADOOP_CONF_DIR", "SPARK_CONF_DIR", "SPARK_HOME", "TF_CONFIG", "YARN_CONF_DIR"}


class TrialFailed(Exception):
    pass


def take_charge() -> None:
    """Give all later trials the same two cores, and adopt the processes that they orphan."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:WORKERS])
    # Spark's daemons leave their process group and can outlive their parents.
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphaned processes")


def run(
    python: Path,
    entry: str,
    job: Job,
    deadline_s: float,
    watch: Callable[[], None] = lambda: time.sleep(POLL_S),
) -> Any:
    """Return `entry(job)`, run in a new folder under `job.scratch`; `watch` spends the wait."""
    with (
        tempfile.TemporaryDirectory(dir=job.scratch) as name,
        # Apart from the scratch folder, because a Unix socket's path must be short.
        tempfile.TemporaryDirectory() as temporary,
    ):
        folder = Path(name)
        trial.save(replace(job, scratch=folder), folder / "job")
        try:
            problem = _wait(_start(python, entry, folder, temporary), deadline_s, watch)
        finally:
            _end_descendants()
        if problem:
            lines = (folder / "log").read_text(errors="replace").splitlines()
            raise TrialFailed("\n".join([problem, *lines[-LOG_LINES:]]))
        return trial.load(folder / "result")


def _start(python: Path, entry: str, folder: Path, temporary: str) -> subprocess.Popen[bytes]:
    with (folder / "log").open("wb") as log:
        return subprocess.Popen(
            [python, "-m", trial.__name__, entry, folder],
            cwd=folder,
            env=_environment(python, folder, temporary),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _environment(python: Path, folder: Path, temporary: str) -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key not in FOREIGN} | {
        "CUDA_VISIBLE_DEVICES": "",
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "PYSPARK_DRIVER_PYTHON": str(python),
        "PYSPARK_PYTHON": str(python),
        "PYTHONPATH": str(ROOT),
        "SPARK_LOCAL_DIRS": str(folder),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "TMPDIR": temporary,
    }


def _wait(
    process: subprocess.Popen[bytes], deadline_s: float, watch: Callable[[], None]
) -> str | None:
    """Wait for the process, and say what went wrong, if anything did."""
    end = time.monotonic() + deadline_s
    while process.poll() is None:
        if time.monotonic() > end:
            return f"still running after {deadline_s:g} s (--deadline changes this)"
        watch()
    return f"exit code {process.returncode}" if process.returncode else None


def _end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
