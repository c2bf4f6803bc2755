"""`tfos launch`."""

from pathlib import Path
from typing import Annotated

import typer

from tfos_app.cli import launchers
from tfos_app.errors import SpecError
from tfos_app.spec import Timeouts, port_range

commands = typer.Typer()


@commands.command()
def launch(
    context: typer.Context,
    config: Annotated[Path | None, typer.Option("--config", "-c", help="The job file.")] = None,
    kind: Annotated[str, typer.Option("--type", "-t", help="Only tensorflow.")] = "tensorflow",
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", "-p", help="KEY=VALUE, as in Roles.1.Procs=4. Join several with &."),
    ] = None,
    name: Annotated[str | None, typer.Option("--name", "-n", help="Names the run folder.")] = None,
    runtime: Annotated[
        str | None, typer.Option(help="docker, podman or apptainer. Default: the first found.")
    ] = None,
    no_container: Annotated[
        bool, typer.Option("--no-container", help="Leave Image out; Volmap still applies.")
    ] = False,
    max_restarts: Annotated[int, typer.Option(min=0, help="Of the whole job.")] = 0,
    idle_timeout: Annotated[
        int, typer.Option(min=1, help="Seconds in which no process works or prints.")
    ] = int(Timeouts.progress_s),
    startup_timeout: Annotated[
        int, typer.Option(min=1, help="Seconds to wait for another node to start.")
    ] = int(Timeouts.startup_s),
    network: Annotated[str | None, typer.Option(help="An interface or a subnet to use.")] = None,
    ports: Annotated[str | None, typer.Option(help="LOW-HIGH, to listen in.")] = None,
    launcher: launchers.Launcher = None,
    hosts: launchers.HostFile = None,
    ssh: launchers.Ssh = None,
    python: launchers.Python = None,
    slurm_options: launchers.SlurmOptions = None,
    master: launchers.Master = None,
    conf: launchers.Conf = None,
    dry_run: launchers.DryRun = False,
) -> None:
    """Run a role-based job file, on this machine by default. Exits with 1 if a process fails."""
    from tfos_app.deploy.jobfile.plan import Options, make_plan
    from tfos_app.deploy.jobfile.reading import read_job_file

    if kind.strip().lower() != "tensorflow":
        raise SpecError(f"-t {kind} is not supported. The only type is tensorflow.")
    options = Options(
        launchers.choose(context, launchers.Kind.local),
        name or (config.stem if config else "job"),
        runtime,
        no_container,
        max_restarts,
        Timeouts(progress_s=idle_timeout, startup_s=startup_timeout),
        network,
        port_range("--ports", ports) if ports else None,
    )
    plan = make_plan(read_job_file(config, overrides or ()), options)
    if dry_run:
        print(plan.describe())
        return
    master = launchers.settings_of(conf or ()).get("spark.master", master)
    properties = [*plan.spark_properties(master), *(conf or ())]
    with launchers.session_for(options.launcher, options.name, master, properties):
        status = plan.run()
    raise typer.Exit(status)
