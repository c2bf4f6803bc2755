"""The hardware and versions that a set of figures belongs to."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import peers

PACKAGES = ("tfos-app", "tensorflow", "keras", "pyspark")


def describe(with_peers: bool) -> dict[str, str]:
    cores = f"{len(os.sched_getaffinity(0))} of {os.cpu_count()} cores"
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB"
    facts = {
        "Hardware": f"{_processor()}, {cores}, {memory}",
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "Load average before the first run": f"{os.getloadavg()[0]:.1f}",
        "Versions": ", ".join(f"{package} {version(package)}" for package in PACKAGES),
    }
    if with_peers:
        facts["Peers' versions"] = ", ".join(pin.replace("==", " ") for pin in peers.pins())
    return facts


def _processor() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return model[1] if model else platform.machine()
