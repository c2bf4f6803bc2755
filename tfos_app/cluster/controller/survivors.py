"""What outlasts a loss: the other agents with their rows, and their nodes with the newest state.

`salvage` ends the attempt for them, and `Survivors` holds them until the next. The invariants:

- When `salvage` returns, every survivor's node is idle or has exited, so none writes any more.
- Survivors are a short cut. Wherever they cannot stay, all agents start afresh.
- They keep their names, unless the next attempt has too few workers for that.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence

from tfos_app.cluster import messages
from tfos_app.cluster.controller import causes
from tfos_app.cluster.controller.coordinator import Coordinator
from tfos_app.cluster.controller.member import Member
from tfos_app.cluster.controller.server import ControllerServer
from tfos_app.cluster.launchers.base import Launch, Lost
from tfos_app.cluster.topology import Node, nodes_of, workers_of
from tfos_app.errors import RootCause
from tfos_app.spec import Cluster
from tfos_app.storage.background import meanwhile

WIND_DOWN_S = 5.0
Pump = Callable[[Callable[[], bool], float], None]
"""Handles messages until a condition holds, or for at most so many seconds."""

_logger = logging.getLogger("tfos_app")


def salvage(coordinator: Coordinator, launch: Launch, cause: RootCause, pump: Pump) -> list[Member]:
    """Has the newest state stored, and returns the members that may stay."""
    is_loss = cause.kind in causes.LOSSES and cause.node != "the driver"
    if not (is_loss and coordinator.job.needs.outlasts_losses and coordinator.has_all_rows):
        return []
    # Where an executor is about to go, Spark does not say which.
    if cause.kind == "resized" and not coordinator.is_growing:
        return []
    coordinator.ending = True
    _settle(coordinator, _left(coordinator, launch), cause, pump)
    if not _rescue(coordinator, _left(coordinator, launch), pump):
        # A second model may share trained layers with the first, and no checkpoint resets them.
        _end_nodes(_left(coordinator, launch), pump)
    left = [m for m in _left(coordinator, launch) if m.has_unwound or m.has_exited]
    lost = [member.node for member in coordinator.members if member not in left]
    if lost and launch.is_divisible:
        launch.dismiss(lost)
    return [] if launch.failure() or (lost and not launch.is_divisible) else left


def _left(coordinator: Coordinator, launch: Launch) -> list[Member]:
    heard_since = coordinator.clock.now - coordinator.job.cluster.timeouts.heartbeat_s
    blamed = failure.node if isinstance(failure := launch.failure(), Lost) else None
    return [
        member
        for member in coordinator.members
        if member.agent and member.agent_heard_at >= heard_since
        if member.node != blamed and not member.got_sigterm
    ]


def _settle(coordinator: Coordinator, left: Sequence[Member], cause: RootCause, pump: Pump) -> None:
    for member in coordinator.members:
        is_frozen = cause.kind == "frozen" and member.node.name == cause.node
        if member in left and member.is_interruptible and not is_frozen:
            member.tell_node(messages.Interrupt())
        else:
            _end_node(member)
    grace_s = coordinator.job.cluster.timeouts.grace_s
    pump(lambda: all(_is_idle(each) for each in left if each.is_interruptible), grace_s)
    _end_nodes([each for each in left if not each.has_unwound], pump)


def _is_idle(member: Member) -> bool:
    return member.has_unwound or member.has_exited or not member.agent


def _end_nodes(members: Sequence[Member], pump: Pump) -> None:
    for member in members:
        _end_node(member)
    pump(lambda: all(map(_is_idle, members)), WIND_DOWN_S)


def _end_node(member: Member) -> None:
    member.is_interruptible = member.has_unwound = False
    member.tell_agent(messages.EndNode())


def _rescue(coordinator: Coordinator, left: Sequence[Member], pump: Pump) -> bool:
    """Whether there is a checkpoint then. The chief goes first, as only it can end its uploads."""
    cluster = coordinator.job.cluster

    def is_over() -> bool:
        is_gone = member.has_exited or not member.agent
        return bool(member.rescued or is_gone or member.silence(coordinator.clock.now, cluster))

    for member in (each for each in left if each.has_unwound):
        member.tell_node(messages.Rescue(coordinator.memos))
        pump(is_over, cluster.timeouts.progress_s)
        if member.rescued:
            return member.rescued.has_checkpoint
        _end_nodes([member], pump)
    return False


def places_of(nodes: Sequence[Node], cluster: Cluster) -> dict[Node, Node]:
    """Each survivor's node in that cluster, by its present one. Empty if they do not fit."""
    present, wanted = set(nodes), set(nodes_of(cluster))
    vacant = [node for node in workers_of(cluster) if node not in present]
    moving = [node for node in nodes if node not in wanted]
    if len(moving) > len(vacant):
        return {}
    return {node: node for node in nodes} | dict(zip(moving, vacant, strict=False))


class Survivors(contextlib.AbstractContextManager["Survivors", None]):
    """Empty, except between two attempts."""

    def __init__(self) -> None:
        self._members: list[Member] = []
        self._launch: Launch | None = None
        self._places: dict[Node, Node] = {}
        self._beating, self._connections = contextlib.ExitStack(), contextlib.ExitStack()

    def __exit__(self, *_: object) -> None:
        self.dismiss()

    @property
    def nodes(self) -> list[Node]:
        return [member.node for member in self._members]

    def keep(
        self,
        members: list[Member],
        launch: Launch,
        server: ControllerServer,
        config: messages.AttemptConfig,
    ) -> None:
        def beat() -> None:
            for member in members:
                member.tell_agent(messages.Beat())

        self._members, self._launch = members, launch
        self._connections.close()
        self._connections.callback(server.hang_up)
        self._beating.enter_context(meanwhile(beat, config.beat_s))

    def places_in(self, cluster: Cluster) -> dict[Node, Node]:
        """As `places_of`, and empty too if their launch cannot add the rest."""
        self._places = places_of(self.nodes, cluster)
        is_whole = len(self._places) == len(nodes_of(cluster))
        return self._places if self._launch and (is_whole or self._launch.may_add_nodes()) else {}

    def rejoin(self, config: messages.AttemptConfig, members: Sequence[Member]) -> Launch | None:
        """Sends them on to the attempt of those `members`. Their launch is then that attempt's."""
        if not (launch := self._launch):
            return None
        places, by_node = self._places, {each.node: each for each in members}
        launch.regroup(config, places)
        self._beating.close()
        kept = 0
        for member in self._members:
            successor = by_node[places[member.node]]
            successor.has_survived = True
            successor.is_reused = member.has_unwound and not member.has_exited
            order = messages.Rejoin(config, successor.node, successor.is_reused)
            member.tell_agent(order)
            if successor.is_reused:
                member.tell_node(order)
                kept += 1
        _logger.info("%d agents stay, and %d of them keep their node", len(places), kept)
        self._members, self._launch = [], None
        return launch

    def dismiss(self) -> None:
        self._beating.close()
        for member in self._members:
            member.tell_agent(messages.Stop())
        launch, self._members, self._launch = self._launch, [], None
        self._connections.close()
        if launch:
            launch.close(WIND_DOWN_S)
