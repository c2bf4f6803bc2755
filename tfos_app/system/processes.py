"""Starting, watching and ending child processes.

A child leads a session of its own, so that Ctrl-C reaches only its parent, which decides what
becomes of it. Ending a child ends its descendants too. No wait here is without a deadline.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil

from tfos_app.errors import LaunchError

Child = subprocess.Popen[bytes]
Command = Sequence[str | os.PathLike[str]]

_KILL_S = 30
_logger = logging.getLogger("tfos_app")


class Process(Protocol):
    """A child, or what stands for another's child."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...


class NoAnswer(LaunchError):
    """A command ran out of time, and was killed."""


def start(command: Command, *, advice: str = "", send: bytes | None = None, **popen: Any) -> Child:
    """Starts a program. By default it has no input, and this process's output and variables.

    Args:
        command: The program and its arguments.
        advice: The fix to name if it cannot be run.
        send: All of its input. This waits until the child has read what a pipe cannot hold.
        **popen: As for `subprocess.Popen`.
    """
    stdin = subprocess.DEVNULL if send is None else subprocess.PIPE
    options: dict[str, Any] = {"stdin": stdin, "start_new_session": True, **popen}
    try:
        child: Child = subprocess.Popen(command, **options)
    except OSError as error:
        raise LaunchError(f"cannot run {command[0]}: {error.strerror}. {advice}".rstrip()) from None
    _logger.debug("Started %s as process %d", command[0], child.pid)
    if send is not None and child.stdin:
        # If it has ended already, its status and its output say why.
        with contextlib.suppress(BrokenPipeError), child.stdin as pipe:
            pipe.write(send)
    return child


def run(
    command: Command,
    timeout_s: float,
    *,
    advice: str = "",
    send: bytes = b"",
    check: bool = False,
    **popen: Any,
) -> subprocess.CompletedProcess[str]:
    """Runs a program to its end, with the arguments of `start`, and collects its output as text.

    Raises:
        NoAnswer: It took longer than `timeout_s`.
        LaunchError: It cannot be run, or, with `check`, it failed.
    """
    popen = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | popen
    with start(command, advice=advice, **popen) as child:
        try:
            outputs = child.communicate(send, timeout_s)
        except BaseException as error:
            kill(child)
            if isinstance(error, subprocess.TimeoutExpired):
                raise NoAnswer(f"{command[0]} gave no answer in {timeout_s:g} s.") from None
            raise
    out, err = ((each or b"").decode(errors="replace") for each in outputs)
    if check and child.returncode:
        raise LaunchError(f"{command[0]} failed: {err.strip() or out.strip()}")
    return subprocess.CompletedProcess(command, child.returncode, out, err)


def module_command(module: str, *arguments: str) -> list[str]:
    """Runs a module with this Python. Give it `module_environment()`."""
    return [sys.executable, "-P", "-u", "-m", module, *arguments]


def module_environment(
    variables: Mapping[str, str] | None = None, import_path: Iterable[str] = ()
) -> dict[str, str]:
    """This process's variables and `variables`, for a child that can import what it can."""
    # Spark adds --py-files to the path of its processes, not to their environment.
    path = os.pathsep.join(dict.fromkeys(filter(None, [*sys.path, *import_path])))
    return {**os.environ, "PYTHONPATH": path, **(variables or {})}


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def pid_space() -> str:
    """The same for two processes only if a process id means the same to both."""
    try:
        return f"{boot_id()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def has_ended(child: Process, within_s: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(within_s)
    return child.poll() is not None


def stop(child: Child, grace_s: float, number: int = signal.SIGTERM) -> None:
    """Asks a child that leads its session to end, and kills it after `grace_s`."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, number)
    if not has_ended(child, grace_s):
        kill(child)


def kill(child: Process) -> None:
    """Kills the child, its process group and the descendants that have left that group."""
    kill_family(child.pid, is_running=child.poll() is None)
    has_ended(child, _KILL_S)


def kill_family(pid: int, is_running: bool = True) -> None:
    # Parents first, or a shell would go on to its next command.
    for process in family(pid) if is_running else ():
        with contextlib.suppress(psutil.Error):
            process.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def family(pid: int) -> list[psutil.Process]:
    """That process and then its descendants, or nothing if it has gone."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def shell_status(returncode: int) -> int:
    """As a shell reports it: 128 plus the signal's number for a process that one ended."""
    return returncode if returncode >= 0 else 128 - returncode


def wait_until(condition: Callable[[], object], timeout_s: float, pause_s: float = 0.05) -> bool:
    """Whether the condition came true in time."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause_s)
    return True
