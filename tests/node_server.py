"""Forks nodes from a process that has imported TensorFlow, which is most of a small test's time.

The `forked_nodes` fixture turns it on, and `node_hook/sitecustomize.py` is the other end. A fork is
not the agent's child, and all forks hash strings alike, so tests of launching and of supervision do
without it.
"""

import fcntl
import functools
import importlib
import json
import os
import socket
import socketserver
import sys
from pathlib import Path

NO_SAVED_MODEL = ".no-saved-model"
"""While there is a file with that suffix beside the address, forks export none."""


def skip_saved_models(patch):
    """Exporting one is a fifth of a small run."""
    patch(
        importlib.import_module("tfos_app.training.export"), "_export_saved_model", lambda *_: None
    )


@functools.cache
def node_program():
    importlib.import_module("tfos_app.cluster.node.checks").import_tensorflow()
    importlib.import_module("tfos_app.training.roles")
    return importlib.import_module("tfos_app.cluster.node.__main__").main


class Node(socketserver.StreamRequestHandler):
    def handle(self):
        if Path(self.server.server_address).with_suffix(NO_SAVED_MODEL).exists():
            skip_saved_models(setattr)
        _, streams, _, _ = socket.recv_fds(self.request, 1, 3)
        env, folder, sys.path[:] = json.loads(self.rfile.readline())
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.environ.clear()
        os.environ.update(env)
        os.chdir(folder)
        os.setsid()  # a node that loses its driver kills its process group
        importlib.invalidate_caches()
        # When the other end closes, the kernel ends this process with SIGIO.
        fcntl.fcntl(self.request, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self.request, fcntl.F_SETFL, os.O_ASYNC)
        self.request.sendall(b"%d" % os.getpid())
        node_program()()


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = 32
    timeout = 1

    def process_request(self, request, client_address):
        node_program()  # not before, since the tests that were selected may start no node
        super().process_request(request, client_address)


if __name__ == "__main__":
    tests, server = os.getppid(), Server(sys.argv.pop(), Node)
    while os.getppid() == tests:
        server.handle_request()
