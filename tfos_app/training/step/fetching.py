"""Fetching the rows of all hollow tables before a step, in one call of each owner.

The step is traced once more, and cut down to what computes the ids. The rest of it then gets the
rows as inputs, and has no call of Python left in it that XLA could not compile.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_app.data.columns import Array
from tfos_app.models.embeddings import hollow, lookup
from tfos_app.models.embeddings.hollow import Hollow, Lookup, setting
from tfos_app.training.step.timing import waiting

Columns = dict[str, Any]
Fetched = list[tuple[Any, Any]]
"""For each lookup, its flat ids and their rows."""


class RowExchange:
    """What a step asks of the tables' owners. This one changes no row."""

    fetches_ahead = False

    def in_graph(self, take: Callable[..., list[Array]], ids: Sequence[Any], dtypes: Any) -> Any:
        return tf.numpy_function(waiting(take), ids, dtypes)

    def fetch_late(self, table: Hollow, ids: Any, seed: int | None) -> tuple[Any, Any]:
        """In a graph: a lookup that cannot be made before the step."""
        return lookup.fetch_alone(table, ids, seed)

    def take(self, lookups: Sequence[Lookup], upcoming: Sequence[Lookup]) -> list[Array]:
        return hollow.take(lookups)

    def push(self, optimizer: Any, gradients: Sequence[tuple[Any, Any, Any]]) -> None:
        """In a graph. For each table its variable, the id of each lookup, and its gradient."""


@dataclass(frozen=True, eq=False)
class Site:
    """One lookup in a step."""

    table: Hollow
    seed: int | None


@contextlib.contextmanager
def recording() -> Iterator[list[tuple[Site, Any]]]:
    """Yields the lookups of a trace, with their ids."""
    found = []

    def fetch(table: Hollow, ids: Any, seed: int | None) -> tuple[Any, Any]:
        found.append((Site(table, seed), ids))
        return lookup.fetch_alone(table, ids, seed)

    with setting(lookup.FETCH, fetch):
        yield found


def supplying(fetched: Fetched) -> contextlib.AbstractContextManager[None]:
    in_turn = iter(fetched)
    return setting(lookup.FETCH, lambda *_: next(in_turn)) if fetched else contextlib.nullcontext()


def follow_from_the_batch(ids: Sequence[Any]) -> bool:
    """Not so if a weight, a random draw or another lookup has a part in them."""
    graph, pending, seen = tf.compat.v1.get_default_graph(), [each.op for each in ids], set()
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            may_run_twice = not op.op_def.is_stateful or op.type.startswith(("Assert", "LookupT"))
            if op.graph is not graph or not may_run_twice:
                return False
            pending += [*(each.op for each in op.inputs), *op.control_inputs]
    return True


def refresh(matrices: Sequence[Hollow]) -> None:
    """In a graph: has TensorFlow's variables hold what the owners have now."""
    for matrix in matrices:
        lookups = [(matrix, np.arange(matrix.shape[0]), None)]
        values = tf.numpy_function(waiting(partial(hollow.take, lookups)), [], [tf.float32])
        tf.raw_ops.AssignVariableOp(
            resource=matrix.stand_in.handle, value=tf.nest.flatten(values)[0]
        )


def fetched(
    sites: Sequence[Site],
    trace: Callable[[Columns], object],
    exchange: RowExchange,
    batches: Sequence[Columns],
) -> Fetched:
    """The rows for the first of `batches`. A second is the one that comes next."""
    if not sites:
        return []
    ids_in, count = _ids_function(trace, batches[0]), len(sites)
    ids = [each for columns in batches for each in ids_in(columns)]

    def take(*given: Array) -> list[Array]:
        lookups = [(site.table, own, site.seed) for site, own in zip(cycle(sites), given)]
        return exchange.take(lookups[:count], lookups[count:])

    found = tf.nest.flatten(exchange.in_graph(take, ids, [tf.float32] * count))
    return [
        (own, tf.ensure_shape(rows, [None, site.table.shape[1]]))
        for site, own, rows in zip(sites, ids, found, strict=False)
    ]


def _ids_function(trace: Callable[[Columns], object], like: Columns) -> Callable[[Columns], Any]:
    def flat(columns: Columns) -> Any:
        return tf.nest.flatten(columns, expand_composites=True)

    def all_ids(*given: Any) -> list[Any]:
        with recording() as found:
            trace(tf.nest.pack_sequence_as(like, given, expand_composites=True))
        return [ids for _, ids in found]

    specs = [tf.TensorSpec(each.shape, each.dtype) for each in flat(like)]
    whole = tf.compat.v1.wrap_function(all_ids, specs)
    pruned = whole.prune(whole.inputs[: len(specs)], whole.outputs)

    def copied(columns: Columns) -> Any:
        """Into the step's own graph, as a call would cost it the executor of one thread."""
        given = map(tf.identity, [*flat(columns), *pruned.captured_inputs])
        inputs = {own.name: value for own, value in zip(pruned.inputs, given, strict=True)}
        names = [each.name for each in pruned.outputs]
        return tf.import_graph_def(pruned.graph.as_graph_def(add_shapes=True), inputs, names)

    return copied
