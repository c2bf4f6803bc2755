"""`tfos sync`."""

import typer

commands = typer.Typer()
