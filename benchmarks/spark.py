"""The Spark session of a trial."""

from pyspark.sql import SparkSession

QUIET = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}


def session(master: str, conf: dict[str, str] | None = None) -> SparkSession:
    return SparkSession.builder.master(master).config(map=QUIET | (conf or {})).getOrCreate()
