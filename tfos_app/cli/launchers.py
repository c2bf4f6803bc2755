"""The options that choose a launcher, and the Spark session that a command starts for itself."""

import contextlib
import enum
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfos_app.errors import LaunchError, SpecError
from tfos_app.spec import Hosts, LauncherSpec, Local, Slurm, Spark

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class Kind(enum.StrEnum):
    local = "local"
    slurm = "slurm"
    hosts = "hosts"
    spark = "spark"


Launcher = Annotated[Kind | None, typer.Option(case_sensitive=False, help="Where nodes run.")]
HostFile = Annotated[Path | None, typer.Option(help="Hosts: a file of `host:port role` lines.")]
Ssh = Annotated[str | None, typer.Option(help="Hosts: the ssh command, with its options.")]
Python = Annotated[str | None, typer.Option(help="Python's path on the hosts. Default: as here.")]
SlurmOptions = Annotated[str | None, typer.Option(help="Slurm: options for sbatch or srun.")]
Master = Annotated[str | None, typer.Option(help="Spark's master URL.")]
Conf = Annotated[list[str] | None, typer.Option(help="A Spark property, as KEY=VALUE. Repeatable.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, and start nothing.")]

_OWNERS = {
    "hosts": [Kind.hosts],
    "ssh": [Kind.hosts],
    "slurm_options": [Kind.slurm],
    "master": [Kind.spark],
    "conf": [Kind.spark],
    "python": [Kind.hosts, Kind.slurm],
}


def choose(context: typer.Context, default: Kind) -> LauncherSpec:
    """From the command's options above. Without `--launcher`, one that only it has chooses it."""
    options = context.params
    given = {name: owners for name, owners in _OWNERS.items() if options.get(name)}
    implied = next((owners[0] for owners in given.values() if len(owners) == 1), default)
    kind = Kind(options["launcher"] or implied)
    for name, owners in given.items():
        if kind not in owners:
            flag = "--" + name.replace("_", "-")
            raise SpecError(f"{flag} is for --launcher {' or '.join(owners)}, and this is {kind}")
    if kind is Kind.hosts:
        if not options["hosts"]:
            raise SpecError("--launcher hosts needs --hosts FILE")
        return Hosts(options["hosts"], ssh=options["ssh"] or "ssh", python=options["python"])
    if kind is Kind.slurm:
        return Slurm(options["slurm_options"] or (), python=options["python"])
    return Spark() if kind is Kind.spark else Local()


def session_for(
    launcher: LauncherSpec, name: str, master: str | None, properties: Sequence[str]
) -> contextlib.AbstractContextManager[object]:
    """Spark, where the launcher needs it."""
    is_needed = isinstance(launcher, Spark)
    return spark_session(name, master, properties) if is_needed else contextlib.nullcontext()


def settings_of(properties: Sequence[str]) -> dict[str, str]:
    if malformed := [text for text in properties if "=" not in text]:
        raise SpecError(f"--conf takes KEY=VALUE; got {malformed[0]!r}")
    return dict(text.split("=", 1) for text in properties)


def spark_session(name: str, master: str | None, properties: Sequence[str] = ()) -> "SparkSession":
    from pyspark.sql import SparkSession

    given = settings_of(properties)
    _check_this_host()
    settings = {"spark.app.name": name, "spark.ui.showConsoleProgress": "false"}
    if master:
        settings["spark.master"] = master
    if master is None or master.startswith("local"):
        # Spark would otherwise take whichever python3 comes first on PATH.
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    if master and master.startswith("local"):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder
    for key, value in (settings | given).items():
        builder = builder.config(key, value)
    spark = builder.getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    return spark


def _check_this_host() -> None:
    from tfos_app.system import host

    home = os.environ.get("JAVA_HOME")
    if not shutil.which(Path(home, "bin", "java") if home else "java"):
        raise LaunchError(
            "Spark needs Java 17 or later. Install it (Debian, Ubuntu: apt-get install "
            "openjdk-17-jre-headless), and correct or unset JAVA_HOME."
        )
    if problem := host.unfit(host.this_host()):
        raise LaunchError(problem)
