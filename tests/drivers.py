"""A Spark driver in a process of its own, which a test can configure, freeze or kill."""

import contextlib
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import cloudpickle
import psutil
from pyspark.sql import SparkSession

from tests import jvm, processes, sessions
from tests.commands import PYTHONPATH

CONNECT = "connect:"
"""Before a master, it gives a Connect session, whose server is the driver's own child."""
LOOPBACK = {"spark.connect.grpc.binding.address": "127.0.0.1"}


class Driver(contextlib.AbstractContextManager):
    def __init__(self, folder, master, conf=None, *, env=None, prefix=()):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._numbers = folder, itertools.count()
        self.scratch = folder / "scratch"
        self.scratch.mkdir(exist_ok=True)
        settings = {"spark.executor.memory": "512m", "spark.local.dir": str(folder)} | (conf or {})
        variables = {
            "PYTHONPATH": PYTHONPATH,
            "SPARK_LOCAL_IP": "127.0.0.1",
            "PYSPARK_PYTHON": sys.executable,
            "TFOS_SCRATCH_DIR": str(self.scratch),
            "JAVA_TOOL_OPTIONS": jvm.options(),
        }
        with open(folder / "output", "ab") as output:
            self._child = subprocess.Popen(
                [*prefix, sys.executable, "-m", "tests.drivers", master, json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | variables | (env or {}),
                cwd=folder,
            )
        self.process = psutil.Process(self._child.pid)
        self._started = set()

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def family(self):
        """Every process that it has been seen to start, orphans included."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._started |= set(self.process.children(recursive=True))
        return self._started

    def nodes(self, name=""):
        def is_node(process):
            is_named = f"-m tfos_app.cluster.node {name}" in " ".join(process.cmdline())
            return is_named and process.environ().get("TFOS_SCRATCH_DIR") == str(self.scratch)

        return processes.anywhere(is_node)

    def submit(self, function):
        """Calls `function(spark)` there. The file that is returned gets the outcome."""
        request = self.folder / f"request-{self._child.pid}-{next(self._numbers)}"
        request.write_bytes(cloudpickle.dumps(function))
        self._child.stdin.write(f"{request}\n".encode())
        self._child.stdin.flush()
        return request.with_suffix(".outcome")

    def result(self, outcome):
        processes.wait_until(lambda: outcome.exists() or self.has_exited(), "the driver", 300)
        assert outcome.exists(), self.output[-5000:]
        value = pickle.loads(outcome.read_bytes())
        if isinstance(value, Exception):
            raise value
        return value

    def call(self, function):
        return self.result(self.submit(function))

    def has_exited(self):
        return self._child.poll() is not None

    def __exit__(self, *_):
        processes.send([self.process, *self.family()], signal.SIGKILL)
        self._child.communicate()


def _serve(master, settings):
    if master.startswith(CONNECT):
        builder = SparkSession.builder.remote(master.removeprefix(CONNECT))
        spark = builder.config(map=sessions.BASE | LOOPBACK | json.loads(settings)).getOrCreate()
    else:
        spark = sessions.session(master, json.loads(settings))
    for line in sys.stdin:
        request = Path(line.rstrip("\n"))
        try:
            value = pickle.loads(request.read_bytes())(spark)
        except Exception as error:
            value = (
                error if type(error).__module__.startswith("tfos") else RuntimeError(repr(error))
            )
        request.write_bytes(cloudpickle.dumps(value))
        request.rename(request.with_suffix(".outcome"))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
