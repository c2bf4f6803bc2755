"""`tfos pack` and `tfos submit`."""

import typer

commands = typer.Typer()
