"""A node's part in the tables that all nodes share.

While steps run, the owners have the only copy. In a pause, a callback reads and assigns its
worker's variables, and when that ends the chief's are written to the owners.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from tfos_app.cluster.node.runtime import Runtime
from tfos_app.cluster.topology import ps_of, workers_of
from tfos_app.data.columns import Array
from tfos_app.models.embeddings import hollow
from tfos_app.models.embeddings.hollow import Hollow, Lookup
from tfos_app.models.embeddings.layout import Layout
from tfos_app.models.embeddings.lookup import fetch_alone
from tfos_app.models.embeddings.tables import Tables
from tfos_app.training.embeddings.linked import LinkedOwners
from tfos_app.training.embeddings.neighbours import NeighbouringOwners
from tfos_app.training.embeddings.node_owner import NodeOwner
from tfos_app.training.exchange.in_graph import in_python, in_turn
from tfos_app.training.exchange.shared_memory import SharedMemory
from tfos_app.training.exchange.transport import Transport
from tfos_app.training.step.fetching import RowExchange


class SharedTables(RowExchange):
    """With an empty layout it does nothing."""

    def __init__(self, layout: Layout, runtime: Runtime, sync: bool) -> None:
        self.layout, self._runtime, self._controller = layout, runtime, runtime.controller
        self._nodes = (
            (ps_of(runtime.cluster) or workers_of(runtime.cluster)) if layout.specs else []
        )
        self.owner = None
        if runtime.node in self._nodes:
            index = self._nodes.index(runtime.node)
            self.owner = NodeOwner(layout, runtime, index, len(self._nodes), sync)
        self.fetches_ahead = not sync
        self._background = ThreadPoolExecutor(1, "tfos-rows")
        self._ahead: tuple[Sequence[Lookup], Future[list[Array]]] | None = None
        self._last_push: Future[None] | None = None
        self._neighbours: Tables | None = None

    @property
    def is_served_here(self) -> bool:
        return bool(self.owner) and workers_of(self._runtime.cluster) != [self._runtime.node]

    @cached_property
    def tables(self) -> Tables:
        return self.connect()

    def connect(self) -> Tables:
        """For one thread of a worker."""
        owners = LinkedOwners(self._runtime, self._nodes, self.owner, not self.fetches_ahead)
        return Tables(self.layout.specs, owners, self._runtime.rank)

    def step_through(self, transport: Transport) -> None:
        """Every worker calls this. Steps then use its shared memory, if that joins all owners."""
        if self.owner and isinstance(transport, SharedMemory):
            owners = NeighbouringOwners(self.owner, transport.barrier, self._controller)
            self._neighbours = Tables(self.layout.specs, owners, self._runtime.rank)

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        with self._controller.awaiting_peers():
            return self.tables.ask_all(method, *arguments) if self._nodes else []

    def begin(self, are_loaded: bool) -> None:
        """Every worker calls this. Unless they `are_loaded`, the rows are the model's own."""
        if not self._nodes:
            return
        if self._runtime.node.is_chief:
            if not are_loaded:
                self.ask_all("start")
            self.ask_all("forget_the_model")
        self._controller.barrier()
        for variable, home in self.layout.homes_in(self.tables):
            variable.home = home
            variable.take_from(home)

    def in_graph(self, take: Callable[..., list[Array]], ids: Sequence[Any], dtypes: Any) -> Any:
        return (in_python if self._neighbours else super().in_graph)(take, ids, dtypes)

    def fetch_late(self, table: Hollow, ids: Any, seed: int | None) -> tuple[Any, Any]:
        """In turn, as from inside a branch or a call it could overtake a push."""
        return ids, in_turn(lambda: fetch_alone(table, ids, seed)[1])

    def take(self, lookups: Sequence[Lookup], upcoming: Sequence[Lookup]) -> list[Array]:
        if not upcoming:
            return hollow.take(lookups, self._neighbours)
        asked, rows = self._ahead or ((), None)
        is_same = all(np.array_equal(a[1], b[1]) for a, b in zip(asked, lookups, strict=False))
        rows = rows if rows and is_same else self._background.submit(hollow.take, lookups)
        self._ahead = upcoming, self._background.submit(hollow.take, upcoming)
        return rows.result()

    def push(self, optimizer: Any, gradients: Sequence[tuple[Any, Any, Any]]) -> None:
        # A whole matrix is fetched at the start of the next step, which must see this one.
        is_whole = self.layout.specs[self.layout.number_of(gradients[0][0])].is_whole
        at_once = (self._neighbours or self.tables).push
        push = self._push_later if self.fetches_ahead and not is_whole else at_once
        in_python(*self.layout.sending(optimizer, gradients, push), [])

    def settle(self) -> None:
        """Returns once this worker's updates are applied."""
        self._ahead = None
        with self._controller.awaiting_peers():
            self._await_last_push()
        self.ask_all("sizes")

    @contextlib.contextmanager
    def paused(self, *, changing: bool) -> Iterator[None]:
        self.fill_watched()
        yield
        self.publish(changing)

    def fill_watched(self) -> None:
        for variable in (each for each in self.layout if each.is_watched):
            variable.fill()

    def publish(self, changing: bool = True) -> None:
        if changing and self._nodes:
            self._controller.barrier()
            with self._controller.awaiting_peers():
                for variable in self.layout if self._runtime.node.is_chief else ():
                    variable.move_home(self._controller.note_progress)
            self._controller.barrier()
        for variable in (each for each in self.layout if not each.is_home):
            assert variable.home
            variable.take_from(variable.home)

    def spoiled(self) -> str | None:
        """The path of a table whose owners hold NaN or infinity."""
        tables = [table for table in self.ask_all("spoiled") if table is not None]
        return self.layout.parts[tables[0]][0].path if tables else None

    def gather_on_disk(self) -> None:
        """Every worker calls this last. The chief's variables are then mapped from its own disk."""
        if self._nodes:
            with self._controller.awaiting_peers():
                for variable in self.layout if self._runtime.node.is_chief else ():
                    variable.map_from(self._runtime.scratch, self._controller.note_progress)
            self._controller.barrier()

    def _push_later(self, *update: Any) -> None:
        self._await_last_push()
        self._last_push = self._background.submit(self.tables.push, *update)
        if not self._ahead:
            self._await_last_push()  # this step's lookups come one by one, and some may follow

    def _await_last_push(self) -> None:
        if self._last_push:
            self._last_push.result()
