"""`tfos board`, `tfos status` and `tfos logs`."""

import typer

commands = typer.Typer()
