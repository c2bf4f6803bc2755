"""What the controller, the agents and the node processes say to each other, in order of use.

Each node has two connections to the controller: its agent's, which outlives the node's process,
and its own. The invariants:

- A connection starts with a hello. The first hello for a node wins, and a second is ignored.
- `Formed` follows the last agent's hello. `Go` follows `Cached` and `Ready` from every node, so no
  user code runs before all have their code and their first rows.
- Every member of a group sends the same `Gather`s in the same order, one at a time.
- A node that has sent `Returned` or `Raised` stays alive until it is told to go, since its peers
  may still use its servers.
- Only the controller judges a node late. An agent's one deadline is for the controller's `Beat`,
  and an agent or node whose connection closes ends the node.
- After a loss, each node that is left gets `Interrupt`, or its agent `EndNode`. Then the agent gets
  `Stop`, or else `Rejoin`, and with that starts over at its hello.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from tfos_app.cluster.channel import Secret
from tfos_app.cluster.needs import Needs
from tfos_app.cluster.topology import Node
from tfos_app.spec import Cluster
from tfos_app.storage import settings
from tfos_app.system.host import HostFacts


@dataclass(frozen=True)
class AttemptConfig:
    """All that an agent needs to join an attempt. The launcher delivers it."""

    controller: tuple[str, int]
    secret: Secret
    cluster: Cluster
    attempt: int
    run_dir: str
    staging: str
    """The folder for rows that the nodes' disks do not hold."""
    needs: Needs
    stores: settings.Settings = field(default_factory=settings.current)
    """The driver's endpoints and keys."""

    @property
    def beat_s(self) -> float:
        timeouts = self.cluster.timeouts
        return min(1.0, timeouts.heartbeat_s / 5, timeouts.progress_s / 5)


@dataclass(frozen=True)
class AgentHello:
    node: Node
    facts: HostFacts
    address: str
    tensorflow_port: int
    feed_port: int


@dataclass(frozen=True)
class NodeHello:
    node: Node


@dataclass(frozen=True)
class Formed:
    """To agents, once all are here: the files to read, and where their peers take rows."""

    feed_addresses: dict[Node, tuple[str, int]]
    assignments: list[Any]


@dataclass(frozen=True)
class Cached:
    """From an agent, after each wave: what it knows of the data sets that it holds."""

    datasets: dict[str, Any]
    is_kept: bool = False
    """Whether all that was to be kept for a restart is on the store."""


@dataclass(frozen=True)
class Staging:
    """From an agent or a node, before it first puts rows on the store."""


@dataclass(frozen=True)
class RowsWanted:
    """From a node, and then to the agents: go on to the later waves."""


@dataclass(frozen=True)
class Code:
    """To nodes: the pickled function, and the driver's lease, which each must be able to see."""

    function: bytes
    lease_uri: str


@dataclass(frozen=True)
class Ready:
    """From a node: the code is loaded and the run folder is writable."""


@dataclass(frozen=True)
class Go:
    endpoints: dict[Node, str]
    datasets: dict[str, Any]
    source_types: Any
    """The Arrow schema of the first data set's source, if that declares one."""
    memos: dict[str, bytes]


@dataclass(frozen=True)
class Memo:
    """From a node, for the later attempts of this call. It replaces one of the same subject."""

    subject: str
    payload: bytes


@dataclass(frozen=True)
class Beat:
    """`moved` is progress since the last beat. `active` is, from an agent, that its node used
    the processor, and from a node, that it is running code of its own and awaits no peer."""

    moved: bool = False
    active: bool = False


@dataclass(frozen=True)
class Output:
    lines: list[str]


class Route(Enum):
    """Who gets which payloads of a gather. Only the first grows with the square of the nodes."""

    ALL_TO_ALL = auto()
    TO_CHIEF = auto()
    FROM_CHIEF = auto()


@dataclass(frozen=True)
class Gather:
    """Answered with `Gathered` once every member of the group has sent its own."""

    workers_only: bool
    route: Route
    payload: bytes


@dataclass(frozen=True)
class Gathered:
    payloads: list[bytes]


@dataclass(frozen=True)
class Progress:
    epoch: int
    epochs: int
    step: int
    steps: int
    logs: dict[str, Any]
    epoch_done: bool = False


@dataclass(frozen=True)
class ForCaller:
    """From a node, for the code that started the job. It may await that code's `Answer`."""

    event: object
    awaits_answer: bool


@dataclass(frozen=True)
class Answer:
    value: object


@dataclass(frozen=True)
class Notice:
    """A warning for the user."""

    text: str


@dataclass(frozen=True)
class Remark:
    """For the driver's log, at the level INFO."""

    text: str


@dataclass(frozen=True)
class Serving:
    """From a node that works for the others, and need not return."""


@dataclass(frozen=True)
class WorkersDone:
    """To the other nodes, when the last worker has returned."""


@dataclass(frozen=True)
class Terminate:
    """Someone got a SIGTERM: checkpoint and stop."""


@dataclass(frozen=True)
class Returned:
    payload: bytes


@dataclass(frozen=True)
class Raised:
    classes: tuple[str, ...]
    """The names of the exception's class and of its bases."""
    message: str
    traceback: str
    row: tuple[str, str, int] | None = None
    """If one row is to blame: the user's function, the data set and the row's origin."""


@dataclass(frozen=True)
class Exited:
    status: int


@dataclass(frozen=True)
class DumpStacks:
    """To an agent, which answers with `Stacks`."""


@dataclass(frozen=True)
class Stacks:
    text: str


@dataclass(frozen=True)
class Stop:
    """To an agent: end the node, send its last output and close the channel."""

    wait_s: float = 0
    """How long the node gets to exit by itself."""


@dataclass(frozen=True)
class Exit:
    """To a node that has returned, after a success: exit as any Python program does."""


@dataclass(frozen=True)
class Interruptible:
    """From a node that from now on obeys `Interrupt`, and can then serve another attempt."""


@dataclass(frozen=True)
class Interrupt:
    """To a node: stop waiting for peers, which ends its function with `Raised`."""


@dataclass(frozen=True)
class EndNode:
    """To an agent: end the node, and keep its rows."""


@dataclass(frozen=True)
class Rescue:
    """To one interrupted node: store the newest state that it holds, and answer with `Rescued`."""

    memos: dict[str, bytes]


@dataclass(frozen=True)
class Rescued:
    has_checkpoint: bool
    """Whether the run is known to have one now, new or not."""


@dataclass(frozen=True)
class Rejoin:
    """To an agent, and to its node if that stays too: take that place in the next attempt."""

    config: AttemptConfig
    node: Node
    keeps_process: bool
