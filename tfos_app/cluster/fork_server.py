"""The fork server: it imports TensorFlow once on an executor, and forks the nodes of later calls.

`node/forks.py` is the other end. A client sends a node's name with its input and its output, and
gets the fork's id, and later its status. The input begins with the node's variables.
The invariants:

- The server runs no user code and sees no secret, so nothing passes from one run to the next.
- It has one thread, and has started none of TensorFlow's, so a fork holds no stale lock.
- A fork lives no longer than its client's connection.
- It ends with the session, when idle, and when a file that it has imported changes.
"""

import contextlib
import importlib
import io
import os
import pickle
import pkgutil
import select
import signal
import socket
import sys
import time
import traceback
import zipimport
from typing import NoReturn

import numpy as np
import psutil

from tfos_app.cluster.node import __main__ as node_program
from tfos_app.cluster.node.checks import import_tensorflow
from tfos_app.cluster.node.forks import MESSAGE_BYTES, is_own_user
from tfos_app.system import processes

IDLE_S = 300
_POLL_S = 0.1
_REQUEST_S = 2
_STARTED_WITH = [*os.environ]
"""The first client's variables, without those that importing TensorFlow sets."""


class ForkServer:
    def __init__(self, listener: socket.socket, session: psutil.Process) -> None:
        self._listener, self._session = listener, session
        self._imported = _imported_files()
        self._forks: dict[int, socket.socket] = {}
        self._idle_until = time.monotonic() + IDLE_S
        self._is_closing = False

    def run(self) -> None:
        # Its nodes may be writing the checkpoint that the same signal asked for.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_closing", True))
        while processes.is_alive(self._session) and (self._forks or self._is_wanted()):
            watched = [*self._forks.values(), *([] if self._is_closing else [self._listener])]
            ready = select.select(watched, [], [], _POLL_S)[0]
            for pid, client in [*self._forks.items()]:
                self._watch(pid, client, has_hung_up=client in ready)
            if self._listener in ready:
                self._serve(self._listener.accept()[0])
            if self._is_closing:
                self._listener.close()  # so that another may take its address
        for pid in self._forks:
            processes.kill_family(pid)

    def _is_wanted(self) -> bool:
        return not self._is_closing and time.monotonic() < self._idle_until

    def _watch(self, pid: int, client: socket.socket, has_hung_up: bool) -> None:
        if has_hung_up:
            processes.kill_family(pid)
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with client, contextlib.suppress(OSError):
                client.send(b"%d" % os.waitstatus_to_exitcode(status))
            del self._forks[pid]
            self._idle_until = time.monotonic() + IDLE_S
            if not (self._forks or "pyspark.sql" in sys.modules):
                self._import_spark()

    def _import_spark(self) -> None:
        """Users' modules often do, and each node would compile it anew from Spark's archive.

        It waits until the first nodes have ended, so that it does not hold them up.
        """
        with contextlib.suppress(ImportError):
            importlib.import_module("pyspark.sql")
        _forget_archives()
        self._imported = _imported_files() | self._imported

    def _serve(self, client: socket.socket) -> None:
        """A client that is turned away starts its node afresh."""
        self._is_closing |= _imported_files() != self._imported
        streams: list[int] = []
        with contextlib.suppress(OSError):
            client.settimeout(_REQUEST_S)
            if is_own_user(client) and not self._is_closing:
                name, streams, _, _ = socket.recv_fds(client, MESSAGE_BYTES, 2)
            if streams:
                pid = os.fork() or self._become_node(name.decode(), streams, client)
                self._forks[pid] = client
                client.send(b"%d" % pid)
        for stream in streams:
            os.close(stream)
        if client not in self._forks.values():
            client.close()

    def _become_node(self, name: str, streams: list[int], client: socket.socket) -> NoReturn:
        try:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for connection in (self._listener, client, *self._forks.values()):
                connection.close()
            for number, stream in enumerate([*streams, streams[1]]):
                os.dup2(stream, number)
            for stream in streams:
                os.close(stream)
            node_program.show_name(name)
            _reopen_streams()
            for variable in _STARTED_WITH:
                os.environ.pop(variable, None)
            os.environ.update(pickle.load(sys.stdin.buffer))
            importlib.invalidate_caches()
            np.random.seed()
            node_program.main()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


def _reopen_streams() -> None:
    """Python's own remember that they were opened on a file that can seek."""
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(n, "w", False), "utf-8", "backslashreplace", write_through=True)
        for n in (1, 2)
    )
    vars(sys).update(__stdin__=sys.stdin, __stdout__=sys.stdout, __stderr__=sys.stderr)


def _imported_files() -> dict[str, int | None]:
    """With their times of change. Archives on the path count, as forks do not read them again."""
    spaces = (getattr(module, "__dict__", {}) for module in [*sys.modules.values()])
    found: dict[str, int | None] = {}
    archives = filter(os.path.isfile, sys.path)
    for path in filter(None, [*archives, *(space.get("__file__") for space in spaces)]):
        found[path] = None
        with contextlib.suppress(OSError):
            found[path] = os.stat(path).st_mtime_ns
    return found


def _forget_archives() -> None:
    """Or each fork would read them again, and Spark puts a large jar on the path."""
    for entry, finder in [*sys.path_importer_cache.items()]:
        if isinstance(finder, zipimport.zipimporter):
            del sys.path_importer_cache[entry]


def main(listener: str, session: str, preload: str) -> None:
    watched = psutil.Process(int(session))
    import_tensorflow()
    pkgutil.resolve_name(preload)()
    _forget_archives()
    ForkServer(socket.socket(fileno=int(listener)), watched).run()
    os._exit(0)  # unloading TensorFlow takes a second


if __name__ == "__main__":
    main(*sys.argv[1:])
