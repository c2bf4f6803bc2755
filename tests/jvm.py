"""How the tests start Java. Run as a module, it records Spark's classes, to halve each start."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
CLASSES = ROOT / ".build" / "spark-classes.jsa"
# These JVMs do little work, and the optimizing compiler would take one of the two cores.
_SHORT_LIVED = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:MetaspaceSize=256m "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
_TYPICAL_WORK = """
from tests.sessions import session
spark = session("local[2]")
rows = spark.createDataFrame([(1, [1.0])], "a int, b array<float>")
rows = rows.mapInArrow(lambda batches: batches, rows.schema)
rows.rdd.map(tuple).partitionBy(2).barrier().mapPartitions(list).collect()
rows.groupBy("a").count().write.parquet("counts")
spark.read.parquet("counts").collect()
import psutil, shlex
print(shlex.join(psutil.Process().children()[0].cmdline()))
"""


def options():
    """A JVM with other jars ignores the recording."""
    return _SHORT_LIVED + (f' "-XX:SharedArchiveFile={CLASSES}"' if CLASSES.exists() else "")


def record_classes():
    CLASSES.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CLASSES.parent) as name:
        folder = Path(name)
        listing = f"{_SHORT_LIVED} -XX:DumpLoadedClassList=%p.list"
        env = {"JAVA_TOOL_OPTIONS": listing, "PYTHONPATH": str(ROOT), "SPARK_LOCAL_IP": "127.0.0.1"}
        env |= {"PYSPARK_PYTHON": sys.executable}
        printed = subprocess.check_output(
            [sys.executable, "-c", _TYPICAL_WORK], cwd=folder, env=os.environ | env, text=True
        )
        java, *words = shlex.split(printed.splitlines()[-1])
        # The shorter list is from the JVM that only works out Spark's command line.
        names = max(folder.glob("*.list"), key=lambda file: file.stat().st_size)
        dump = ("-Xshare:dump", "-XX:+UseSerialGC", f"-XX:SharedClassListFile={names}")
        draft, jars = folder / CLASSES.name, words[words.index("-cp") + 1]
        command = [java, *dump, f"-XX:SharedArchiveFile={draft}", "-cp", jars]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        draft.replace(CLASSES)


if __name__ == "__main__":
    record_classes()
