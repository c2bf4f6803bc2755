"""Our settings, for a program that cannot pass them: they come from Spark's properties."""

import os
from dataclasses import fields, replace

from pyspark import SparkContext

from tfos_app.api import arguments
from tfos_app.errors import SpecError
from tfos_app.runs.folder import RunFolder
from tfos_app.spec import Cluster, Timeouts, port_range

_TIMEOUTS = "spark.tfos.timeouts."


def configured(cluster: Cluster, context: SparkContext) -> Cluster:
    conf = dict(context.getConf().getAll())
    chosen = {
        name.removeprefix(_TIMEOUTS): _seconds(name, text)
        for name, text in conf.items()
        if name.startswith(_TIMEOUTS)
    }
    ports = conf.get("spark.tfos.ports")
    return replace(
        cluster,
        network=conf.get("spark.tfos.network"),
        ports=None if ports is None else port_range("spark.tfos.ports", ports),
        timeouts=replace(cluster.timeouts, **chosen),
    )


def run_folder(cluster: Cluster, context: SparkContext) -> RunFolder:
    parent = context.getConf().get("spark.tfos.runDir", arguments.DEFAULT_RUNS)
    return arguments.run_folder(arguments.fresh_run_dir(parent), cluster)


def default_fs(context: SparkContext) -> str:
    """In a form to which an absolute path can be added."""
    name = str(context._jsc.hadoopConfiguration().get("fs.defaultFS"))
    return "file://" if name == "file:///" else name


def tensorboard_port() -> int | None:
    text = os.environ.get("TENSORBOARD_PORT")
    if text and not text.isdecimal():
        raise SpecError(f"TENSORBOARD_PORT must be a port; got {text!r}")
    return int(text) if text else None


def _seconds(name: str, text: str) -> float:
    if name.removeprefix(_TIMEOUTS) not in (known := [each.name for each in fields(Timeouts)]):
        raise SpecError(f"there is no property {name}. After {_TIMEOUTS} comes one of {known}.")
    try:
        return float(text)
    except ValueError:
        raise SpecError(f"{name} must be a number of seconds; got {text!r}") from None
