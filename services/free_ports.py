"""Prints NAME=PORT for each name given, with a loopback port that is free."""

import random
import socket
import sys

# Below the ports of outgoing connections, one of which could take a stopped daemon's port.
CANDIDATES = range(20000, 32000)


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


if __name__ == "__main__":
    ports = filter(is_free, random.sample(CANDIDATES, len(CANDIDATES)))
    for name in sys.argv[1:]:
        print(f"{name}={next(ports)}")
