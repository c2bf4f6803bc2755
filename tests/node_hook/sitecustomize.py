"""Python runs this as it starts. A node hands its work to `tests.node_server`, if that is up."""

import gc
import os
import sys


def hand_over(address):
    """This process stays as the agent's child, and the fork lives exactly as long."""
    import json
    import signal
    import socket

    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([dict(os.environ), os.getcwd(), sys.path]).encode() + b"\n")
        fork = int(server.recv(32))
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, _: os.kill(fork, number))
        server.recv(1)
    os._exit(1)


# The tests' processes mostly import libraries, and the collector would keep walking those.
gc.set_threshold(20_000)
ADDRESS = os.environ.get("TFOS_TEST_NODE_SERVER", "")
if sys.orig_argv[-3:-1] == ["-m", "tfos_app.cluster.node"] and os.path.exists(ADDRESS):
    hand_over(ADDRESS)
# The tests' own server outlives a Spark session, and so saves more.
if "tfos_app.cluster.fork_server" in sys.orig_argv and os.path.exists(ADDRESS):
    os._exit(0)
