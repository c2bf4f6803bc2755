"""Launchers start an agent for each node, and know nothing of what the nodes do."""

from collections.abc import Sequence
from typing import Protocol

from tfos_app.control.messages import Ticket
from tfos_app.feed.sources import SparkSource
from tfos_app.spec import Cluster


class Launch(Protocol):
    """The agents of one attempt."""

    def is_preparing(self) -> bool:
        """Whether work that must come before the agents is under way."""

    def failure(self) -> Exception | None:
        """Why the launch ended early: a TfosError, `Cancelled`, or `Lost`."""

    def close(self, wait_s: float) -> None:
        """Gives the agents that long to end, and then takes their resources back."""


class Launcher(Protocol):
    def driver_addresses(self) -> tuple[str, str]:
        """The address for the controller to bind, and the one at which hosts reach it."""

    def check(self) -> None:
        """Refuses at once a cluster that cannot form."""

    def start(self, ticket: Ticket) -> Launch: ...


def launcher_for(cluster: Cluster, sources: Sequence[SparkSource], is_fit: bool) -> Launcher:
    from tfos_app.launch.spark import SparkLauncher

    return SparkLauncher(cluster, sources, is_fit)
