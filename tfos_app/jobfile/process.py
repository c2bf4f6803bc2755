"""On a node: one process of the job, with its variables, its memory limit and its end."""

import contextlib
import math
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import psutil

from tfos_app.errors import LaunchError
from tfos_app.jobfile.enclosure import Enclosure, Invocation, account_of
from tfos_app.launch import join_secret
from tfos_app.launch.orders import users_folders
from tfos_app.node import usage
from tfos_app.node.link import Link
from tfos_app.node.runtime import Runtime
from tfos_app.topology import Node, cluster_spec, tf_config

_POLL_S = 0.25
_SERVER_GRACE_S = 5
_RUNTIME_S = 30
_OUT_OF_MEMORY = 128 + signal.SIGKILL
# It leaves the node's family, all of which is killed together, and acts when its input closes.
_JANITOR = 'exec 3<&0; (trap "" HUP INT TERM; read _ <&3; "$0" kill "$1"; "$0" rm -f "$1") &'


@dataclass(frozen=True)
class Limits:
    cpu: float | None
    memory_mb: float | None


@dataclass(frozen=True)
class Program:
    command: list[str]
    env: Mapping[str, str] = field(repr=False)
    enclosure: Enclosure
    limits: Mapping[str, Limits]
    """By role, those with no process included."""
    abort_on_fail: bool
    directory: str = field(default_factory=os.getcwd)
    secret: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)

    def invocation(
        self, node: Node, spec: Mapping[str, list[str]], cores: int, name: str
    ) -> Invocation:
        limits = self.limits[node.role]
        threads = str(math.ceil(limits.cpu or cores))
        variables = {
            "OMP_NUM_THREADS": threads,
            "TF_NUM_INTRAOP_THREADS": threads,
            "PYTHONUNBUFFERED": "1",
            **({} if self.enclosure.image else {"TFOS_PYTHON": sys.executable}),
            join_secret.VARIABLE: self.secret,
            **self.env,
            "TASK_ROLE": node.role,
            "TASK_INDEX": str(node.index),
            "TF_CONFIG": tf_config(spec, node),
            **{f"HOSTLIST_{role.upper()}": ",".join(spec.get(role, ())) for role in self.limits},
        }
        requests = [f"--cpu-shares={max(2, round(limits.cpu * 1024))}"] if limits.cpu else []
        requests += [f"--memory={math.ceil(limits.memory_mb)}m"] if limits.memory_mb else []
        return self.enclosure.invocation(self.command, variables, name, requests)


def run_program(program: Program, runtime: Runtime) -> int:
    """The exit code, where the job goes on without this process. 0 for a server that we stop."""
    node, link = runtime.node, runtime.link
    with contextlib.suppress(OSError):
        os.chdir(program.directory)
    program.enclosure.check()
    # Nothing starts unless everything can.
    link.gather(None, everyone=True)
    name = f"tfos-{secrets.token_hex(4)}-{node.role}-{node.index}"
    spec = cluster_spec(runtime.cluster, runtime.endpoints)
    invocation = program.invocation(node, spec, runtime.cores, name)
    with _started(invocation) as process:
        code = _watch(process, program.limits[node.role].memory_mb, node, link)
    if code and program.abort_on_fail:
        # The controller then shows the command's last output, where a traceback would be ours.
        os._exit(code)
    if code:
        link.warn(
            f"{node.name} failed with exit code {code}. AbortOnFail is off, so the rest go on."
        )
    return code


class _Process:
    def __init__(self, child: subprocess.Popen[bytes], invocation: Invocation) -> None:
        self.child = child
        self._invocation = invocation
        self._pid = None if invocation.container else child.pid

    @property
    def pid(self) -> int | None:
        """Of the command itself, once there is one."""
        if not self._pid:
            answer = self._ask_runtime("container", "inspect", "--format={{.State.Pid}}")
            self._pid = int(answer) if answer.isdecimal() else None
        return self._pid or None

    def send(self, number: signal.Signals) -> None:
        if self._invocation.container:
            self._ask_runtime("kill", f"--signal={number.name}")
            return
        for process in usage.family(self.child.pid):
            with contextlib.suppress(psutil.Error):
                # It would die at once, and take the command with it.
                if number == signal.SIGKILL or process.name() != "bwrap":
                    process.send_signal(number)

    def has_ended_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(seconds)
        return self.child.returncode is not None

    def stop(self, grace_s: float) -> None:
        # A shell dies at once, and the program that it started may need the time.
        members = usage.family(self.child.pid)
        self.send(signal.SIGTERM)
        deadline = time.monotonic() + grace_s
        while any(map(_is_alive, members)) and time.monotonic() < deadline:
            time.sleep(0.05)
        if self.child.poll() is None:
            self.send(signal.SIGKILL)
            self.has_ended_within(_RUNTIME_S)

    def _ask_runtime(self, *words: str) -> str:
        command = [self._invocation.words[0], *words, str(self._invocation.container)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_RUNTIME_S)
        except subprocess.TimeoutExpired:
            return ""
        return done.stdout.strip()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _watch(process: _Process, memory_mb: float | None, node: Node, link: Link) -> int:
    work = usage.Usage()
    while not process.has_ended_within(_POLL_S):
        if not node.is_worker and link.workers_done.is_set():
            process.stop(_SERVER_GRACE_S)
            return 0
        pid = process.pid
        # Before there is a pid, the runtime is fetching the image, and prints as it goes.
        if pid and work.was_busy(pid):
            link.note_progress()
        if pid and memory_mb and (held := usage.holds_more_than(pid, memory_mb * 2**20)):
            process.send(signal.SIGKILL)
            process.has_ended_within(_RUNTIME_S)
            print(
                f"Killed: it held {held >> 20} MB, and Mem is {memory_mb:g}. Raise its role's Mem."
            )
            return _OUT_OF_MEMORY
    status = process.child.returncode
    if status in (-signal.SIGKILL, _OUT_OF_MEMORY):
        print("Killed by SIGKILL, whose usual sender is a memory limit. Raise its role's Mem.")
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def _started(invocation: Invocation) -> Iterator[_Process]:
    with contextlib.ExitStack() as stack:
        if invocation.container:
            janitor = subprocess.Popen(
                ["/bin/sh", "-c", _JANITOR, invocation.words[0], invocation.container],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.enter_context(janitor).wait()
        try:
            child = subprocess.Popen(
                invocation.words, stdin=subprocess.DEVNULL, **_setting(invocation)
            )
        except OSError as error:
            raise LaunchError(
                f"cannot run {invocation.words[0]}: {error.strerror}. Check Cmd."
            ) from None
        yield _Process(child, invocation)


def _setting(invocation: Invocation) -> dict[str, Any]:
    env = dict(os.environ)
    # The command may run another Python, which must not see this one's libraries.
    path = users_folders(env.pop("PYTHONPATH").split(os.pathsep))
    env |= {"PYTHONPATH": os.pathsep.join(path)} if path else {}
    if not (invocation.user and (account := account_of(invocation.user))):
        return {"env": env | invocation.env}
    env |= {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
    return {
        "env": env | invocation.env,
        "user": account.pw_uid,
        "group": account.pw_gid,
        "extra_groups": os.getgrouplist(account.pw_name, account.pw_gid),
    }
