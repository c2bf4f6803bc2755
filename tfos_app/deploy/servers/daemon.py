"""The servers of one host: running one, and starting or stopping them in the background.

ssh runs this module with a JSON request as its input, and reads the line that starts with `REPLY`.
A record names one process for good, so `down` never kills another that has taken its pid.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from tfos_app.deploy.servers.client import Server, problem_at
from tfos_app.errors import LaunchError
from tfos_app.spark.task_errors import marking_errors
from tfos_app.system import network, processes
from tfos_app.system.host import private_folder, usable_cores
from tfos_app.system.signals import SignalHandler

REPLY = "tfos-app: reply "
_END_S = 10

ClusterSpec = dict[str, list[str]]


def serve(cluster: ClusterSpec, role: str, index: int) -> None:
    """Until SIGTERM or Ctrl-C."""
    own = cluster[role][index]
    host, _, port = own.rpartition(":")
    with contextlib.suppress(OSError):
        if not network.is_own_address(network.resolve_host(host)):
            print(f"Warning: clients look for {role}:{index} on {host}, which is not this host")
    # It calls its clients back, wherever they are. To gRPC, an empty value means no proxy.
    os.environ["grpc_proxy"] = ""  # noqa: SIM112
    for pool in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(pool, str(usable_cores()))
    with network.hold_for_tensorflow(host, int(port)):
        import tensorflow as tf

        _server = tf.distribute.Server(cluster, role, index, "grpc")
    # A server cannot be stopped, and Python would wait for it at exit.
    for number in (signal.SIGINT, signal.SIGTERM):
        SignalHandler(lambda: os._exit(0), number)
    print(f"Serving {role}:{index} at {own}", flush=True)
    threading.Event().wait()


def up(servers: list[Server], cluster: ClusterSpec, patience_s: float) -> list[str]:
    """The names of those that it started. If one fails, it leaves none of them."""
    wanted = [server for server in servers if not _pid_of(server, cluster)]
    for server in wanted:
        advice = f"Free it, or give {server} another port."
        network.bind_exactly("0.0.0.0", server.port, advice).close()
    try:
        children = [_start(server, cluster) for server in wanted]
        deadline = time.monotonic() + patience_s
        for server, child in zip(wanted, children, strict=True):
            _await_answer(server, child, deadline)
    except BaseException:
        down(wanted, cluster)
        raise
    return [server.name for server in wanted]


def down(servers: list[Server], cluster: ClusterSpec) -> list[str]:
    """The names of those that it stopped."""
    return [server.name for server in servers if _stop(server, cluster)]


def _start(server: Server, cluster: ClusterSpec) -> processes.Child:
    task = [cluster, server.role, server.index]
    with _file(server, "log").open("wb") as log:
        command = processes.module_command("tfos_app.deploy.servers.daemon", "serve")
        child = processes.start(command, send=json.dumps(task).encode(), stdout=log, stderr=log)
    record = {"pid": child.pid, "born": _birth(child.pid), "task": task}
    _file(server, "json").write_text(json.dumps(record))
    return child


def _await_answer(server: Server, child: processes.Child, deadline: float) -> None:
    while problem_at("127.0.0.1", server.port):
        if (has_ended := processes.has_ended(child, 0.2)) or time.monotonic() > deadline:
            log = _file(server, "log")
            what = "ended" if has_ended else "did not answer in time (--timeout)"
            last = log.read_text(errors="replace").strip().splitlines()[-5:]
            raise LaunchError("\n  | ".join([f"{server} {what}; its log is {log}", *last]))


def _stop(server: Server, cluster: ClusterSpec) -> bool:
    if pid := _pid_of(server, cluster):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        if not processes.wait_until(lambda: not _pid_of(server, cluster), _END_S):
            raise LaunchError(f"{server} (pid {pid}) has not ended on SIGKILL")
    _file(server, "json").unlink(missing_ok=True)
    return bool(pid)


def _pid_of(server: Server, cluster: ClusterSpec) -> int | None:
    """From this host's record of that port, if the process still runs."""
    with contextlib.suppress(OSError, ValueError, LookupError):
        record = json.loads(_file(server, "json").read_text())
        if _birth(pid := int(record["pid"])) == record["born"]:
            if record["task"] == [cluster, server.role, server.index]:
                return pid
            raise LaunchError(
                f"{server.endpoint} (pid {pid}) serves another host list, {record['task'][0]}. "
                "Use that list with `tfos cluster down`, or choose another port."
            )
    return None


def _file(server: Server, suffix: str) -> Path:
    # Hosts often share the home folder.
    return private_folder("servers") / f"{socket.gethostname()}-{server.port}.{suffix}"


def _birth(pid: int) -> str:
    """Pids are used again. This names one process, whatever happens to the clock."""
    state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return "" if state == "Z" else f"{processes.boot_id()} {fields[18]}"


if __name__ == "__main__":
    request = json.load(sys.stdin)
    if sys.argv[1:] == ["serve"]:
        serve(*request)
    own = [Server(**fields) for fields in request.pop("servers")]
    with marking_errors():
        names = up(own, **request) if "patience_s" in request else down(own, **request)
    print(REPLY + json.dumps(names))
