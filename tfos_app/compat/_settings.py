"""Our settings, for a program that cannot pass them: they come from Spark's properties."""

import os
import re
from dataclasses import fields, replace

from pyspark import SparkContext

from tfos_app import storage
from tfos_app.api import arguments
from tfos_app.errors import SpecError
from tfos_app.runs.folder import RunFolder, fresh_name
from tfos_app.session import for_spark
from tfos_app.spec import Cluster, Timeouts

_TIMEOUTS = "spark.tfos.timeouts."


def configured(cluster: Cluster, context: SparkContext) -> Cluster:
    conf = dict(context.getConf().getAll())
    chosen = {
        name.removeprefix(_TIMEOUTS): _seconds(name, text)
        for name, text in conf.items()
        if name.startswith(_TIMEOUTS)
    }
    return replace(
        cluster,
        network=conf.get("spark.tfos.network"),
        ports=_ports(conf.get("spark.tfos.ports")),
        timeouts=replace(cluster.timeouts, **chosen),
    )


def run_folder(cluster: Cluster, context: SparkContext) -> RunFolder:
    parent = arguments.resolve(context.getConf().get("spark.tfos.runDir", arguments.DEFAULT_RUNS))
    return arguments.run_folder(for_spark(storage.join(parent, fresh_name())), cluster)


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


def _ports(text: str | None) -> range | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*(\d{1,5})\s*-\s*(\d{1,5})\s*", text)):
        raise SpecError(f"spark.tfos.ports must be a range such as 7000-7099; got {text!r}")
    return range(int(found[1]), int(found[2]) + 1)
