"""Connecting the workers: shared memory within each host, and links between the hosts' leaders."""

import os
from collections.abc import Iterable, Sequence
from queue import SimpleQueue
from typing import Any

import tensorflow as tf

from tfos_app.cluster.node.runtime import Runtime
from tfos_app.cluster.topology import Node, workers_of
from tfos_app.training.exchange import kernel, links
from tfos_app.training.exchange.network import Network, neighbours
from tfos_app.training.exchange.shared_memory import Region, SharedMemory, may_share
from tfos_app.training.exchange.transport import Alone, Transport


class WithinAndBetween(Transport):
    """Only the leader has a `network`. It passes a result back as a gather of its rows alone."""

    def __init__(self, memory: Transport, network: Transport | None) -> None:
        self._memory, self._network = memory, network

    def sum(self, flat: Any) -> Any:
        own = self._memory.sum(flat)
        total = self._network.sum(own) if self._network else own[:0]
        return tf.ensure_shape(self._memory.gather(total), flat.shape)

    def gather(self, rows: Any) -> Any:
        own = self._memory.gather(rows)
        return self._memory.gather(self._network.gather(own) if self._network else own[:0])

    def sum_all(self, buckets: Iterable[Any]) -> list[Any]:
        own = map(self._memory.sum, given := [*buckets])
        totals = self._network.sum_all(own) if self._network else [each[:0] for each in own]
        pairs = zip(totals, given, strict=True)
        return [tf.ensure_shape(self._memory.gather(total), like.shape) for total, like in pairs]


def connect_workers(runtime: Runtime) -> Transport:
    """Every worker calls this."""
    workers = workers_of(runtime.cluster)
    if len(workers) == 1:
        return Alone()
    memory, leader_of = _share_memory(runtime, workers)
    leaders = [worker for worker in workers if leader_of[worker] == worker]
    if runtime.node.is_chief:
        runtime.controller.inform(
            f"Of {len(workers)} workers, {len(leaders) if leaders[1:] else 0} sum over the network "
            f"with NumPy, and {len(workers) - len(leaders)} join another in the native kernel"
        )
    network = _link_leaders(runtime, leaders) if leaders[1:] else None
    if memory and leaders[1:]:
        return WithinAndBetween(memory, network)
    return memory or network or Alone()


def _share_memory(
    runtime: Runtime, workers: Sequence[Node]
) -> tuple[SharedMemory | None, dict[Node, Node]]:
    """A worker that cannot map the region of its host's first one, as in a container, leads too."""
    node, controller = runtime.node, runtime.controller
    here = [worker for worker in workers if may_share(runtime, node, worker)]
    library = _kernel(runtime) if here[1:] else None
    offers = library and node == here[0] and Region.create(library.tfos_region_bytes(len(here)))
    offered = dict(zip(workers, controller.gather(offers), strict=True))
    view = region.attach() if library and (region := offered[here[0]]) else None
    leader_of = dict(zip(workers, controller.gather(here[0] if view else node), strict=True))
    if offers:
        os.close(offers.descriptor)  # all have attached it, and a survivor makes one each attempt
    group = [worker for worker in workers if leader_of[worker] == leader_of[node]]
    memory = SharedMemory(view, group.index(node), len(group)) if view and group[1:] else None
    if memory:
        controller.on_interrupt(memory.interrupt)
    return memory, leader_of


def _kernel(runtime: Runtime) -> Any:
    try:
        return kernel.load()
    except OSError as error:
        runtime.controller.warn(
            "Workers on one host will sum through sockets, which is slower. The native kernel is "
            f"for x86-64 Linux, where installing tfos-app again should bring it: {error}"
        )
        return None


def _link_leaders(runtime: Runtime, leaders: Sequence[Node]) -> Network | None:
    """The port is open only until this leader's neighbours have connected."""
    if runtime.node not in leaders:
        runtime.controller.barrier()
        return None
    own, arrivals = leaders.index(runtime.node), SimpleQueue[links.Link]()
    peers = sorted(neighbours(own, len(leaders)))
    with links.listening(runtime, arrivals.put), runtime.controller.awaiting_peers():
        runtime.controller.barrier()
        found = [links.connect(runtime, leaders[peer]) for peer in peers if peer < own]
        found += [arrivals.get() for peer in peers if peer > own]
    for link in found:
        runtime.controller.on_interrupt(link.hang_up)
    return Network({leaders.index(link.peer): link for link in found}, own, len(leaders))
