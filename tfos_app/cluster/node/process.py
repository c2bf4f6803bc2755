"""The node's process and its scratch folder, neither of which outlives the agent.

A janitor, a small shell process, removes both when the agent's pipe to it closes. A scheduler may
kill the janitor too. So a folder is locked while it is in use, and the user's next node on that
host removes those that are abandoned.
"""

import contextlib
import fcntl
import os
import pickle
import select
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tfos_app.cluster.messages import AttemptConfig
from tfos_app.cluster.needs import Needs
from tfos_app.cluster.node.forks import Fork
from tfos_app.cluster.node.usage import Usage
from tfos_app.cluster.topology import Node
from tfos_app.errors import LaunchError
from tfos_app.system import processes

CLEANUP_FILE = "cleanup.sh"
"""A node may leave this script, for what runs outside its process group."""
_CLEANUP_S = 60
MORE_DISK = "Point TFOS_SCRATCH_DIR or spark.local.dir at a larger disk, or use more workers."
STACKS_FILE = "stacks.txt"
# Otherwise glibc hands each step's tensors back to the kernel, and faults them in again.
FOR_A_STEADY_HEAP = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
_LONGEST_LINE_BYTES = 1 << 16
# Spark ends its Python workers with SIGKILL, so another process has to do the cleaning. It acts
# when its input closes, however the agent ended.
_JANITOR = f"""
trap "" HUP INT TERM
read group
read _
[ -z "$group" ] || kill -KILL "-$group"
[ ! -f "$0/{CLEANUP_FILE}" ] || timeout {_CLEANUP_S} sh "$0/{CLEANUP_FILE}"
rm -rf -- "$0" || {{ sleep 1; rm -rf -- "$0"; }}
"""
_PREFIX = "tfos-node-"
# A lock holds only within one kernel, and hosts may share the parent folder.
_KERNEL_FILE = "boot_id"


@dataclass(frozen=True)
class NodeResources:
    """What a launcher gives to one node."""

    node: Node
    cores: int
    address: str | None = None
    """None takes the address from which this host reaches the driver."""
    gpus: tuple[str, ...] = ()
    scratch_parent: str | None = None
    import_path: tuple[str, ...] = ()
    port: int | None = None
    """TensorFlow's. None takes a free one."""
    gpus_are_reserved: bool = False
    """The user or the scheduler asked for them. Otherwise they merely were there."""
    session_pid: int | None = None
    """A process that lasts for all calls of a session. Until it ends, a fork server may stay."""


@dataclass(frozen=True)
class NodeConfig:
    """Reaches the node through a pipe, since it holds the secret."""

    config: AttemptConfig
    resources: NodeResources
    scratch: Path


class NodeProcess:
    def __init__(self, config: AttemptConfig, resources: NodeResources) -> None:
        self.scratch, lock = _make_scratch(
            os.environ.get("TFOS_SCRATCH_DIR") or resources.scratch_parent
        )
        self._janitor = processes.start(
            ["/bin/sh", "-c", _JANITOR, self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[lock],
        )
        os.close(lock)
        threading.Thread(target=_remove_abandoned, args=(self.scratch.parent,), daemon=True).start()
        self._name, self._env = resources.node.name, _environment(resources, config.needs)
        self._input = pickle.dumps(NodeConfig(config, resources, self.scratch))
        self._usage, self._starting = Usage(), threading.Lock()
        self._child: processes.Child | Fork | None = None
        self._fork: Fork | None = None
        self._is_killed = False
        # CUDA does not survive a fork, and importing TensorFlow starts it.
        if (preload := config.needs.preload) and resources.session_pid and not resources.gpus:
            self._fork = Fork(self._name, self._env, resources.session_pid, preload)
        else:
            self._adopt(self._fresh())

    def _fresh(self) -> processes.Child:
        return processes.start(
            processes.module_command("tfos_app.cluster.node", self._name),
            send=self._input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._env,
        )

    def _adopt(self, child: processes.Child | Fork) -> None:
        self._child = child
        assert self._janitor.stdin
        os.write(self._janitor.stdin.fileno(), b"%d\n" % child.pid)

    def output(self) -> Iterator[list[str]]:
        """Lines as they come, until the process has exited. A fork starts in here."""
        if self._fork:
            has_started = self._fork.start(self._input)
            with self._starting:
                if not self._is_killed:
                    self._adopt(self._fork if has_started else self._fresh())
        if not (self._child and self._child.stdout):
            return
        with self._child.stdout as pipe:
            rest, readable = b"", select.poll()
            readable.register(pipe, select.POLLIN)
            # A process that the node started can hold the pipe open after the node is gone.
            while (ready := readable.poll(200)) or self._child.poll() is None:
                if ready:
                    if not (data := os.read(pipe.fileno(), 1 << 16)):
                        break
                    lines, rest = _split_lines(rest + data)
                    yield lines
            yield _split_lines(rest + b"\n")[0] if rest else []

    def wait(self) -> int:
        return self._child.wait() if self._child else -signal.SIGKILL

    def was_busy(self) -> bool:
        """Whether the node, or a process that it started, has worked since the last call."""
        return self._child is None or self._usage.was_busy(self._child.pid)

    def stacks(self) -> str:
        dump = self.scratch / STACKS_FILE
        if not (self._child and dump.exists()):
            return ""
        self._child.send_signal(signal.SIGUSR1)
        self._child.send_signal(signal.SIGCONT)
        time.sleep(0.1)  # a dump is written piece by piece
        processes.wait_until(lambda: dump.stat().st_size, 2, pause_s=0.1)
        return dump.read_text(errors="replace")

    def kill(self) -> None:
        with self._starting:
            self._is_killed = True
        if self._child:
            processes.kill(self._child)
        if self._fork:
            self._fork.hang_up()

    def clean_up(self) -> None:
        self.kill()
        self._janitor.communicate()


def _split_lines(data: bytes) -> tuple[list[str], bytes]:
    *lines, rest = data.split(b"\n")
    if len(rest) > _LONGEST_LINE_BYTES:
        lines, rest = [*lines, rest], b""
    # A progress bar redraws itself after each carriage return; its last state is the line.
    return [
        line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace") for line in lines
    ], rest


def _environment(resources: NodeResources, needs: Needs) -> dict[str, str]:
    defaults = {
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "TF_NUM_INTRAOP_THREADS": str(resources.cores),
        # TensorFlow's own strategies hang with a single inter-op thread.
        "TF_NUM_INTEROP_THREADS": "2",
        **FOR_A_STEADY_HEAP,
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
    fixed = {
        "CUDA_VISIBLE_DEVICES": ",".join(resources.gpus),
        "KERAS_BACKEND": "tensorflow",
        "OMP_NUM_THREADS": str(resources.cores),
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    if needs.few_arenas:
        fixed["MALLOC_ARENA_MAX"] = str(resources.cores)
    return defaults | processes.module_environment(fixed, resources.import_path)


def _make_scratch(parent: str | None) -> tuple[Path, int]:
    """The folder, and a descriptor to keep open for as long as it is in use."""
    try:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        lock = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise LaunchError(
            f"cannot make a scratch folder: {error}. Set TFOS_SCRATCH_DIR on the hosts to a "
            "folder on a local disk."
        ) from None
    # Without a lock there is no mark, and the folder never counts as abandoned.
    with contextlib.suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / _KERNEL_FILE).write_text(processes.boot_id())
    return folder, lock


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, lock)
            is_ours = os.fstat(lock).st_uid == os.geteuid()
            if is_ours and (folder / _KERNEL_FILE).read_text().strip() == processes.boot_id():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder)


def _remove(folder: Path) -> None:
    if (script := folder / CLEANUP_FILE).exists():
        with contextlib.suppress(processes.NoAnswer):
            processes.run(["/bin/sh", script], _CLEANUP_S)
    # The mark goes last, so that a removal that is cut short is taken up again.
    for inner in folder.iterdir():
        if inner.is_dir() and not inner.is_symlink():
            shutil.rmtree(inner)
    shutil.rmtree(folder)
