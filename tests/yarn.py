"""Driving the real YARN clusters of `./build.sh services` as a user's shell would."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

from tests import processes
from tests.commands import ROOT

BIN = Path(sys.executable).parent
SUBMIT = (BIN / "tfos", "submit", "--conf-file", "conf/yarn.conf")
ARCHIVES = os.environ.get("TFOS_CACHE_DIR", str(ROOT / ".build/archives"))


def services(*words):
    done = subprocess.run(
        ["bash", ROOT / "services/main.sh", *words], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def started(name):
    """The cluster. Its idle daemons would slow the other tests, so it is stopped afterwards."""
    before = services("status").split()
    try:
        yield Yarn(dict(word.split("=", 1) for word in shlex.split(services("start", name))[1::2]))
    finally:
        if new := [daemon for daemon in services("status").split() if daemon not in before]:
            services("stop", *new)
        for daemon in new:
            # Each NodeManager has unpacked gigabytes.
            shutil.rmtree(ROOT / ".build/services" / name / daemon / "local", ignore_errors=True)


class Yarn:
    def __init__(self, exports):
        hints = ("PYSPARK", "PYTHONPATH", "LD_LIBRARY_PATH", "CLASSPATH", "HADOOP", "SPARK_HOME")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(hints)}
        self.env |= exports | {"PATH": f"{BIN}:{os.environ['PATH']}"}
        self.env["TFOS_CACHE_DIR"] = ARCHIVES

    def run(self, *command, status=0, cwd=ROOT, **env):
        done = subprocess.run(
            command, cwd=cwd, env=self.env | env, capture_output=True, text=True, timeout=1200
        )
        assert done.returncode == status, done.stdout[-4000:] + done.stderr[-8000:]
        return done

    @contextlib.contextmanager
    def running(self, log, *command):
        with log.open("w") as file:
            process = subprocess.Popen(command, cwd=ROOT, env=self.env, stdout=file, stderr=file)
        try:
            yield process
        finally:
            process.terminate()
            process.wait(120)
            print(log.read_text()[-8000:])

    def last_application(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.env['TFOS_YARN']}/ws/v1/cluster/apps", timeout=30) as reply:
            return max(json.load(reply)["apps"]["app"], key=lambda each: each["startedTime"])


def in_containers(text=""):
    """The processes under this checkout's NodeManagers whose command line holds `text`."""
    files = (ROOT / ".build/services").glob("*nodemanager*.pid")
    return [each for file in files for each in processes.descendants(text, int(file.read_text()))]


def kill_container_of(process):
    """Every process of a container is in one group."""
    jvm = next(each for each in process.parents() if each.name() == "java")
    os.killpg(os.getpgid(jvm.pid), signal.SIGKILL)


def await_text(process, log, text):
    def is_there():
        assert process.poll() is None, "tfos submit ended early"
        return text in log.read_text()

    processes.wait_until(is_there, repr(text), 600)
