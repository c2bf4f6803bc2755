"""Agents that outlast the Spark tasks that start them, which leaves the slots to other jobs.

Run as a module, this is the process of such agents.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import psutil

from tfos_app.cluster.launchers.commands import quoted_end
from tfos_app.cluster.launchers.spark.tasks import executor_process
from tfos_app.cluster.messages import AttemptConfig
from tfos_app.cluster.node.agent import host_nodes
from tfos_app.cluster.node.process import NodeResources
from tfos_app.errors import LaunchError
from tfos_app.spark.task_errors import marked_error, marking_errors
from tfos_app.system import processes

_FORMED = "tfos-app: the cluster has formed"


def detach(
    config: AttemptConfig, placed: Iterable[NodeResources], variables: Mapping[str, str]
) -> None:
    """In a task. It keeps its slot until all have one, so that no two tasks take the same."""
    executor = executor_process()
    child = processes.start(
        processes.module_command(__name__),
        send=pickle.dumps((config, list(placed), executor and executor.pid)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=processes.module_environment(variables),
    )
    assert child.stdout
    threading.Thread(target=child.wait, daemon=True).start()
    output = ""
    with child.stdout as lines:
        for line in lines:
            if _FORMED in (output := output + line.decode(errors="replace")):
                return
    raise marked_error(output) or LaunchError(f"an agent ended early{quoted_end(output)}")


def _end_with(pid: int) -> None:
    """The scheduler has taken the executor's memory and cores back."""
    with contextlib.suppress(psutil.Error):
        psutil.Process(pid).wait()
    os._exit(1)


def _report_formed(once: Any) -> None:
    if once.acquire(blocking=False):
        print(_FORMED, flush=True)
        # Nobody reads the pipe from now on.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _main() -> None:
    config, placed, executor = pickle.load(sys.stdin.buffer)
    if executor:
        threading.Thread(target=_end_with, args=(executor,), daemon=True).start()
    with marking_errors():
        host_nodes(config, placed, (), partial(_report_formed, threading.Lock()))


if __name__ == "__main__":
    _main()
