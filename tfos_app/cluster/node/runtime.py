"""Everything that a job's function has on its node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfos_app.cluster.channel import Secret
from tfos_app.cluster.node.client import ControllerClient
from tfos_app.cluster.topology import Node
from tfos_app.data.feed.shard import Shard
from tfos_app.runs.folder import RunFolder
from tfos_app.spec import Cluster

TRAINING_DATA = "train"
VALIDATION_DATA = "validation"


@dataclass
class Survivor:
    """What a node's process takes from one attempt to the next."""

    attempts: int = 0
    """Those that it has served before this one."""
    snapshot: Any = None
    rescue: Callable[[Mapping[str, bytes]], bool] | None = None
    """Takes the controller's memos, stores the state, and says whether there is a checkpoint."""


@dataclass(frozen=True)
class Runtime:
    node: Node
    cluster: Cluster
    attempt: int
    endpoints: dict[Node, str]
    folder: RunFolder
    lease_uri: str
    scratch: Path
    cores: int
    shards: dict[str, Shard]
    controller: ControllerClient
    secret: Secret
    source_types: Any = None
    """The Arrow schema of the training data's source, if that declares one."""
    memos: Mapping[str, bytes] = field(default_factory=dict)
    survivor: Survivor = field(default_factory=Survivor)

    @property
    def rank(self) -> int:
        """0 on a node that is no worker, which holds all of its rows itself."""
        return self.node.rank or 0

    def address_of(self, node: Node) -> tuple[str, int]:
        host, _, port = self.endpoints[node].rpartition(":")
        return host.strip("[]"), int(port)

    def host_of(self, node: Node) -> str:
        return self.address_of(node)[0]

    def shares_host_with(self, node: Node) -> bool:
        return self.host_of(node) == self.host_of(self.node)
