"""The options that choose a launcher."""

import contextlib
import enum
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tfos_app.errors import SpecError
from tfos_app.spec import Hosts, LauncherSpec, Local, Slurm, Spark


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
    if not isinstance(launcher, Spark):
        return contextlib.nullcontext()
    from tfos_app.cli.spark_session import spark_session

    return spark_session(name, master, properties)
