"""What the controller asks of any launcher.

A launcher brings an `AttemptConfig` to `node.agent.host_nodes` on each host. The invariants:

- The config holds the run's secret, so it travels by no command line and no variable.
- A launcher never retries. It reports how a launch ended, and the controller decides.
- The controller asks `preparation`, `failure` and `room` many times a second, so none may block.
"""

import abc
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from tfos_app.cluster.messages import AttemptConfig
from tfos_app.cluster.topology import Node
from tfos_app.spec import Cluster


class Payloads(Protocol):
    """Bytes for each task, which the launcher hands to that task's first agent, unread.

    `task_of` has the task of each node.
    """

    def enter_thread(self) -> None:
        """In each thread whose Spark jobs may compute `as_rdd`."""

    def as_rdd(self, context: Any, task_of: Sequence[int]) -> Any:
        """With a partition for each task."""

    def as_frames(self, task_of: Sequence[int]) -> list[Any]:
        """DataFrames with the columns `task` and `payload`."""


class Cancelled(Exception):
    """Someone stopped the job on purpose, so it must not restart."""


class Lost(Exception):
    """The scheduler lost a task or a host: that of `node`, where it says."""

    def __init__(self, message: str, node: Node | None = None) -> None:
        super().__init__(message)
        self.node = node


class Launch(abc.ABC):
    """The agents of one attempt, and of the later ones that they stay for."""

    is_divisible = False
    """Whether some of them can end, and others be added, while the rest go on."""
    _failure: Exception | None = None

    def preparation(self) -> object:
        """While data is computed or a job is queued, a value that changes with it; else None."""
        return None

    def failure(self) -> Exception | None:
        """Why the launch ended early: a TfosError, `Cancelled`, or `Lost`."""
        return self._failure

    def room(self) -> int | None:
        """If elastic: how many workers could run, its own too. None until it asks for slots."""
        return None

    def formed(self) -> None:  # noqa: B027
        """All agents have come."""

    def dismiss(self, nodes: Sequence[Node]) -> None:
        """If divisible: takes back what those hold, and forgets their failures."""
        raise NotImplementedError

    def may_add_nodes(self) -> bool:
        return self.is_divisible

    def regroup(self, config: AttemptConfig, places: Mapping[Node, Node]) -> None:  # noqa: B027
        """Its agents take those new `places`. If divisible, it starts the attempt's others."""

    def fail(self, reason: Exception | None) -> None:
        """The first reason stands."""
        self._failure = self._failure or reason

    @abc.abstractmethod
    def why_absent(self, nodes: Sequence[Node]) -> str:
        """Advice for nodes that never came, as sentences without the last full stop."""

    @abc.abstractmethod
    def close(self, wait_s: float) -> None:
        """Gives the agents that long to end, and then takes their resources back."""


class Launcher(abc.ABC):
    @abc.abstractmethod
    def driver_addresses(self) -> tuple[str, str]:
        """The address for the controller to bind, and the one at which hosts reach it."""

    def check(self) -> None:  # noqa: B027
        """Refuses at once a cluster that cannot form."""

    def await_replacements(self, giving_up: threading.Event) -> None:  # noqa: B027
        """Before a restart, waits for what the failure took away. May raise `Cancelled`."""

    def count_room(self, staying: Sequence[Node]) -> int:
        """For an elastic cluster, between attempts: how many workers could run, those included."""
        raise NotImplementedError

    def prepare(self, cluster: Cluster, payloads: Payloads | None) -> None:  # noqa: B027
        """Before each attempt, with its size and what it needs delivered."""

    @abc.abstractmethod
    def start(self, config: AttemptConfig) -> Launch: ...
