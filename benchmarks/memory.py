"""Peak memory of the nodes' processes and of their agents, apart from the page cache."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_COUNTED = re.compile(r"^Rss(?:Anon|Shmem):\s+(\d+) kB$", re.MULTILINE)
# An agent's peak on MNIST is shorter than the time between two searches for processes.
_READINGS, _READ_EVERY_S = 10, 0.01


def held_bytes(status: str) -> int:
    """RssAnon + RssShmem from /proc/PID/status. RssFile is cache that the kernel can take back."""
    return sum(int(kib) for kib in _COUNTED.findall(status)) * 1024


def role_of(command: list[str]) -> str | None:
    """That of a node process."""
    line = " ".join(command)
    found = "tfos_app.cluster.node" in line and re.search(r"\b(worker|ps):\d+", line)
    return found[1] if found else None


class Peaks:
    """The most that a worker's "node", its "agent", a "ps" and the "largest" process have held."""

    def __init__(self) -> None:
        self.bytes: dict[str, int] = {}

    def sample(self) -> None:
        """Takes a tenth of a second."""
        watched = [*_parts()]
        for _ in range(_READINGS):
            for part, pid in watched:
                with suppress(FileNotFoundError, ProcessLookupError):  # it just ended
                    held = held_bytes(Path(f"/proc/{pid}/status").read_text())
                    self.bytes[part] = max(held, self.bytes.get(part, 0))
            time.sleep(_READ_EVERY_S)


def _parts() -> Iterator[tuple[str, int]]:
    for process in psutil.Process().children(recursive=True):
        yield "largest", process.pid
        with suppress(psutil.Error):
            command, parent = process.cmdline(), psutil.Process(process.ppid())
            # A fork of the node is not the node.
            if (role := role_of(command)) and not role_of(parent.cmdline()):
                yield "ps" if role == "ps" else "node", process.pid
            # A node may be the fork server's child, but its janitor is always its agent's.
            if command[:1] == ["/bin/sh"] and "/tfos-node-" in command[-1]:
                yield "agent", parent.pid
