"""Spark sessions for tests. A process has one at a time, so equal requests share it."""

from pyspark.sql import SparkSession

BASE = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "2",
}
_current = {}


def session(master, conf=None):
    wanted = (master, conf or {})
    if _current.get("request") != wanted:
        stop()
        builder = SparkSession.builder.master(master).config(map={**BASE, **(conf or {})})
        _current.update(request=wanted, session=builder.getOrCreate())
        _current["session"].sparkContext.setLogLevel("ERROR")
    return _current["session"]


def stop():
    if _current:
        spark, (_, conf) = _current["session"], _current["request"]
        system = spark.sparkContext._jvm.System
        spark.stop()
        # The first session's settings become properties of the JVM, which outlives it.
        for key in conf:
            system.clearProperty(key)
        _current.clear()
