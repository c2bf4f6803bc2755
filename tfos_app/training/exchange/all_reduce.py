"""Synchronous training with no ps: every worker applies the sum of all gradients."""

import contextlib
from collections.abc import Callable
from typing import Any

from tfos_app.training.exchange.applying import applier
from tfos_app.training.exchange.transport import Transport
from tfos_app.training.step.fetching import RowExchange
from tfos_app.training.step.updates import Packed, Update, dense_and_sparse


class AllReduce:
    """The `Exchange` that `ParameterServers` extends."""

    def __init__(
        self, transport: Transport, leads: bool = True, rows: RowExchange | None = None
    ) -> None:
        self.transport, self.leads, self.rows = transport, leads, rows or RowExchange()

    def updater(self, index: int, update: Update, xla: bool) -> Callable[[Packed], object]:
        apply = applier(update, xla)
        return lambda packed: apply(self.combine(packed))

    def sum(self, flat: Any) -> Any:
        return self.transport.sum(flat)

    def gather(self, rows: Any) -> Any:
        return self.transport.gather(rows)

    def combine(self, packed: Packed) -> Packed:
        buckets, sparse = dense_and_sparse(packed)
        totals = self.transport.sum_all(buckets) if buckets[1:] else map(self.sum, buckets)
        # Rows of an embedding are joined, not summed: Adam treats a dense gradient differently.
        return [*totals, *map(self.gather, sparse)]

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def publish(self) -> None:
        """Makes the chief's weights and optimizer state the current ones."""

    def paused(self, *, changing: bool) -> contextlib.AbstractContextManager[None]:
        """Inside, each worker's model holds the current state, which it may be `changing`."""
        return contextlib.nullcontext()
