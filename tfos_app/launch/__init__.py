"""Launchers start an agent for each node, and know nothing of what the nodes do."""

import threading
from collections.abc import Sequence
from typing import Protocol

from tfos_app.control.messages import Ticket
from tfos_app.feed.sources import SparkSource
from tfos_app.spec import Cluster

ADD_EXECUTORS = "spark.tfos.addExecutors"
"""Where this Spark property is true, a cluster asks YARN for the executors that it lacks."""


class Launch(Protocol):
    """The agents of one attempt."""

    def preparation(self) -> object:
        """While the data is being computed, a value that changes with its progress; else None."""

    def failure(self) -> Exception | None:
        """Why the launch ended early: a TfosError, `Cancelled`, or `Lost`."""

    def close(self, wait_s: float) -> None:
        """Gives the agents that long to end, and then takes their resources back."""


class Launcher(Protocol):
    def driver_addresses(self) -> tuple[str, str]:
        """The address for the controller to bind, and the one at which hosts reach it."""

    def check(self) -> None:
        """Refuses at once a cluster that cannot form."""

    def await_replacements(self, giving_up: threading.Event) -> None:
        """Before a restart, waits for what the failure took away."""

    def start(self, ticket: Ticket) -> Launch: ...


def launcher_for(cluster: Cluster, sources: Sequence[SparkSource], is_fit: bool) -> Launcher:
    from tfos_app.launch.spark import SparkLauncher

    return SparkLauncher(cluster, sources, is_fit)
