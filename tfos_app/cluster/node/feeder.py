"""An agent's part in the feed: it runs the shuffle over the network, and fills its node's cache."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from tfos_app import storage
from tfos_app.cluster import messages
from tfos_app.cluster.channel import Channel, Secret, connect
from tfos_app.cluster.messages import AttemptConfig
from tfos_app.cluster.node.client import PeerLost
from tfos_app.cluster.topology import Node, nodes_of
from tfos_app.data.feed.cache import Pages, RowCache, Staging
from tfos_app.data.feed.packed import Rows
from tfos_app.data.feed.partition import Partitioner
from tfos_app.data.feed.shard import Dataset, Held
from tfos_app.data.feed.shuffle import Shuffler, Wave
from tfos_app.data.sources import Assignment, read_pieces
from tfos_app.errors import StorageError
from tfos_app.spec import Cluster
from tfos_app.system import malloc

ROWS = "rows"
"""The cache's folder, in the scratch folder."""
_END_OF_ROWS = "end of rows"
# Enough for the set-up to try the model on.
_FIRST_ROWS = 64


def staging_of(parent: str, node: Node) -> str:
    return storage.join(parent, f"{node.role}-{node.index}")


def cache_of(
    config: AttemptConfig,
    node: Node,
    scratch: Path,
    tell: Callable[[object], None],
    moved: Callable[[], None],
) -> RowCache:
    """The agent fills it, and then its node reads it."""
    (folder := scratch / ROWS).mkdir(exist_ok=True)
    cluster, uri = config.cluster, staging_of(config.staging, node)
    staging = Staging(uri, cluster.timeouts.storage_s, partial(tell, messages.Staging()))
    limit = math.inf if cluster.cache_gb is None else cluster.cache_gb * 1e9
    return RowCache(folder, limit, staging, moved)


class Feeder:
    def __init__(
        self,
        config: AttemptConfig,
        node: Node,
        scratch: Path,
        tell: Callable[[object], None],
        earlier: "Feeder | None" = None,
    ) -> None:
        """The files of the `earlier` attempt's cache are in this one's folder."""
        self._config, self._scratch, self._tell = config, scratch, tell
        self._nodes = nodes_of(config.cluster)
        self._position = self._nodes.index(node)
        self._cache = cache_of(config, node, scratch, tell, self._note_progress)
        self._shuffler = Shuffler(self._cache, self._position, config.attempt, self._send)
        self._addresses: dict[Node, tuple[str, int]] = {}
        self._channels: dict[Node, Channel] = {}
        self._held: dict[str, Held] = {}
        self._inherited: dict[str, Held] = earlier._held if earlier else {}
        self._inherited_uri: str = (earlier or self)._cache.staging.uri
        Held.withdraw_all(scratch)
        self._is_closed = False
        self.accept = self._shuffler.accept
        self.moved = False
        self.delivered = threading.Event()
        """Set when the launcher has handed over its last row."""
        self.wanted = threading.Event()
        """Set when training has begun. Until then, later waves would only slow the start."""

    def run(self, formed: messages.Formed) -> None:
        self._addresses = formed.feed_addresses
        self.delivered.wait()
        # A data set that comes in waves goes last, since its first wave starts the nodes.
        ordered: list[Assignment] = sorted(formed.assignments, key=lambda each: len(each.waves))
        is_kept = [self._fill(each) for each in ordered]
        for node in self._channels:
            self._send(self._nodes.index(node), _END_OF_ROWS)
        self._finish(all(is_kept))

    def receive_from(self, channel: Channel) -> None:
        with contextlib.closing(channel):
            for message in channel:
                if isinstance(message, str):
                    return
                self.accept(message)
        raise PeerLost("a worker stopped while it was sending rows")

    def close(self) -> None:
        """Ends `run` at its next step."""
        self._is_closed = True
        self._shuffler.close()
        self.delivered.set()
        self.wanted.set()
        for channel in [*self._channels.values()]:
            channel.close()

    def _fill(self, assignment: Assignment) -> bool:
        """False if the rows were to be kept for a restart, and could not be."""
        plan, last = assignment.partitioner, len(assignment.waves) - 1
        own = self._inherited.get(plan.dataset)
        if own and not assignment.uses_own:
            self._cache.discard(f"{own.dataset.stored_as}-")
            own = None
        if kept := assignment.kept:
            self._held[plan.dataset] = self._regained(plan, kept, assignment.kept_in, own)
            return not assignment.keep
        waves = [
            Wave(partial(read_pieces, plan, pieces, number, last), fraction, is_uneven)
            for number, (pieces, fraction, is_uneven) in enumerate(assignment.waves)
        ]
        for held in self._shuffler.shuffle(plan, waves):
            self._held[plan.dataset] = held
            if not held.dataset.is_complete and held.dataset.rows >= _FIRST_ROWS:
                self._publish(is_kept=False)
                self.wanted.wait()
        return not assignment.keep or self._keep(self._held[plan.dataset])

    def _regained(
        self, plan: Partitioner, kept: Dataset, kept_in: list[str] | None, own: Held | None
    ) -> Held:
        if kept_in is not None:
            others = (rows for uri in kept_in for rows in self._staged(uri, kept.stored_as))
            placed = chain(self._given_up(own) if own else (), others)
            return self._shuffler.deal_again(plan, kept, placed)
        lanes = plan.lanes_at(self._position)
        return own or Held(kept, lanes, Pages.staged(self._cache, kept.stored_as))

    def _given_up(self, own: Held) -> Iterator[Rows]:
        """Its files leave the disk as they are read."""
        cache, pages = self._reader(self._cache.folder, self._inherited_uri), own.pages
        for number in range(len(pages)):
            yield pages.read(cache, number)
            if number in pages.last_in_file and cache.holds(pages.file_of(number)):
                self._cache.remove(pages.file_of(number))
        self._cache.discard(f"{own.dataset.stored_as}-")

    def _staged(self, uri: str, name: str) -> Iterator[Rows]:
        # Not the cache's folder, since every node's files have the same names.
        pages = Pages.staged(cache := self._reader(self._scratch, uri), name)
        return (pages.read(cache, number) for number in range(len(pages)))

    def _reader(self, folder: Path, uri: str) -> RowCache:
        return RowCache(folder, 0, Staging(uri, self._config.cluster.timeouts.storage_s))

    def _keep(self, held: Held) -> bool:
        try:
            held.pages.stage(self._cache)
        except StorageError as error:
            self._tell(
                messages.Notice(
                    f"A restart will compute the rows again, and they may differ: {error}"
                )
            )
            return False
        return True

    def _finish(self, is_kept: bool) -> None:
        # The sorting is over, so its room is free.
        for held in self._held.values():
            held.pages.fetch(self._cache)
        self._publish(is_kept)
        malloc.give_back()

    def _publish(self, is_kept: bool) -> None:
        for held in self._held.values():
            held.publish(self._scratch)
        self._tell(messages.Cached({n: held.dataset for n, held in self._held.items()}, is_kept))

    def _note_progress(self) -> None:
        if self._is_closed:
            raise PeerLost("the attempt has ended")
        self.moved = True

    def _send(self, position: int, message: Any) -> None:
        node = self._nodes[position]
        if node not in self._channels:
            address, config = self._addresses[node], self._config
            self._channels[node] = reach(node, address, config.secret, config.cluster)
        try:
            self._channels[node].send(message)
        except OSError as error:
            raise PeerLost(f"{node.name} stopped taking rows: {error}") from None


def reach(node: Node, address: tuple[str, int], secret: Secret, cluster: Cluster) -> Channel:
    try:
        return connect(address, secret, cluster.timeouts.heartbeat_s)
    except OSError as error:
        raise PeerLost(
            f"cannot reach {node.name} at {address[0]}, port {address[1]}: {error}. If a firewall "
            "is in the way, set Cluster(network=..., ports=...)."
        ) from None
