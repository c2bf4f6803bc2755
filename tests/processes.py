"""Finding the processes that a test started, and waiting for things to happen."""

import contextlib
import os
import signal
import time

import psutil


def wait_until(condition, what, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # Some conditions read all of /proc, so a long wait asks less often.
        time.sleep(min(0.25, 0.05 + (time.monotonic() - deadline + timeout_s) / 50))
    return found


def descendants(text="", root=None):
    """Those of `root`, or of this process, whose command line holds `text`."""
    found = []
    for process in psutil.Process(root or os.getpid()).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if text in " ".join(process.cmdline()):
                found.append(process)
    return found


def nodes(name="", root=None):
    return descendants(f"-m tfos_app.cluster.node {name}".strip(), root)


def anywhere(condition):
    """For a fork server and its nodes, which are orphans once Spark has retired an idle worker."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] if condition(process) else []
    return found


def executor_of(node):
    """On a standalone master, which gives each the address of a log of its own."""

    def marks(process):
        return [process.environ().get(n) for n in ("SPARK_LOG_URL_STDOUT", "TFOS_SCRATCH_DIR")]

    (executor,) = anywhere(lambda each: each.name() == "java" and marks(each) == marks(node))
    return executor


def name_of(node):
    return " ".join(node.cmdline()).split()[-1]


def kill_with_descendants(child):
    if child.poll() is None:
        send(descendants(root=child.pid), signal.SIGKILL)
        child.kill()
        child.wait()


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def await_gone(processes):
    wait_until(lambda: all(map(is_gone, processes)), f"the end of {processes}", 60)


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
