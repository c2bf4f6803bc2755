"""The second hop: the workers give every row its place, and pass it to the worker of that place.

Each worker sorts its range of keys. Once all have counted their rows, a row's rank among all rows
is known, and a seeded permutation of that rank is its place. So copies of a row, which have one key
but not one rank, are spread like any other rows. The invariants:

- Every worker goes through the same data sets and waves in the same order, in one thread.
- What one node sends to another arrives in order, so a `Report` follows the rows that it speaks of.
- Taking a message never waits for another node.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, repeat
from typing import Any

import numpy as np

from tfos_app.data.columns import Array, refuse
from tfos_app.data.feed.cache import Pages, PageWriter, RowCache
from tfos_app.data.feed.keys import order_sum, permuted
from tfos_app.data.feed.order import Geometry, Lanes
from tfos_app.data.feed.packed import Layout, Rows, cut
from tfos_app.data.feed.partition import (
    PIECE_SHIFT,
    Delivery,
    Partitioner,
    RowChunk,
    Summary,
    chunks,
    grouped,
)
from tfos_app.data.feed.shard import Dataset, Held
from tfos_app.data.feed.sorting import INDEX_BYTES, Sorter
from tfos_app.errors import TfosError

_RANKS_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class Report:
    """From one worker to every node of a data set, at the end of a stage."""

    stage: tuple[str, int, str]
    rank: int
    value: Any


@dataclass(frozen=True)
class Wave:
    deliveries: Callable[[], Iterator[Delivery]]
    """Reads this worker's splits."""
    fraction: float = 1.0
    """Of the source's bytes, those in this wave and in the earlier ones."""


class Shuffler:
    """One node's part. `send` reaches another node's `accept`, by its position in the cluster."""

    def __init__(
        self, cache: RowCache, position: int, attempt: int, send: Callable[[int, Any], None]
    ) -> None:
        self._cache, self._position, self._attempt, self._send = cache, position, attempt, send
        self._arrived = threading.Condition()
        self._sorters: dict[tuple[str, int, bool], Sorter] = {}
        self._summaries: dict[str, Summary] = {}
        self._reports: dict[tuple[str, int, str], dict[int, Any]] = defaultdict(dict)
        self._is_closed = False

    def accept(self, message: RowChunk | Summary | Report) -> None:
        """From any thread."""
        self._cache.moved()
        if isinstance(message, RowChunk):
            return self._sorter(message.dataset, message.wave, message.is_placed).add(message.rows)
        with self._arrived:
            if isinstance(message, Summary):
                self._summary(message.dataset).add(message)
            else:
                self._reports[message.stage][message.rank] = message.value
            return self._arrived.notify_all()

    def close(self) -> None:
        """Ends every wait for another node."""
        with self._arrived:
            self._is_closed = True
            self._arrived.notify_all()

    def shuffle(self, plan: Partitioner, waves: Sequence[Wave]) -> Iterator[Held]:
        """What this node holds after each wave. Rows from Spark must have been accepted by now."""
        name, is_worker = plan.dataset, self._position < plan.workers
        lanes = plan.lanes_at(self._position)
        writer = PageWriter(self._cache, stored_as := f"{name}-{self._attempt}")
        rows, placed_sum, geometry, early_rows = 0, 0, None, 0
        for number, wave in enumerate(waves):
            counts, summary = self._read(plan, number, wave)
            own_sum = self._deal(plan, number, rows, counts, summary) if is_worker else 0
            placed_sum += sum(self._meet(plan, number, "dealt", own_sum))
            early_rows, rows = rows, rows + sum(counts)
            geometry = geometry or (_geometry(plan, summary) if rows else None)
            if geometry:
                self._store(self._take_sorter(name, number, True), writer, lanes, geometry)
            dataset = Dataset(
                name=name,
                schema=summary.schema,
                rows=rows,
                expected_rows=round(summary.rows_by_piece.total() / wave.fraction),
                is_complete=number == len(waves) - 1,
                early_rows=early_rows if plan.seed is not None else 0,
                row_bytes=_row_bytes(summary),
                key_sum=summary.key_sum,
                order_sum=placed_sum % 2**64,
                geometry=geometry or Geometry(lanes.count, 1, 1),
                stored_as=stored_as,
            )
            yield Held(dataset, lanes, _checked(writer.flush(), lanes, rows))

    def deal_again(self, plan: Partitioner, dataset: Dataset, placed: Iterable[Rows]) -> Held:
        """For rows that another number of workers has held. They keep their places."""
        plan, lanes = replace(plan, copy_to=None), plan.lanes_at(self._position)
        for rows in placed:
            self._to_owners(plan, 0, rows, np.arange(len(rows)))
        self._meet(plan, 0, "dealt", None)
        geometry = replace(dataset.geometry, lanes=lanes.count)
        writer = PageWriter(self._cache, stored_as := f"{plan.dataset}-{self._attempt}")
        self._store(self._take_sorter(plan.dataset, 0, True), writer, lanes, geometry)
        dataset = replace(dataset, geometry=geometry, stored_as=stored_as)
        return Held(dataset, lanes, _checked(writer.flush(), lanes, dataset.rows))

    def _read(self, plan: Partitioner, number: int, wave: Wave) -> tuple[list[int], Summary]:
        """How many rows each worker has to sort, and what is known of all pieces so far."""
        for position, message in wave.deliveries():
            self._deliver(position, message)
        self._meet(plan, number, "read", None)
        own = self._sorter(plan.dataset, number, False).rows, self._summary(plan.dataset)
        reports, summary = self._meet(plan, number, "counted", own), Summary(plan.dataset)
        for _, part in reports:
            summary.add(part)
        refuse(plan.selection.problems(summary.schema))
        return [count for count, _ in reports], summary

    def _deal(
        self, plan: Partitioner, wave: int, start: int, counts: list[int], summary: Summary
    ) -> int:
        """Returns the `order_sum` of this worker's rows."""
        first, total, in_source = sum(counts[: self._position]), 0, _positions(summary)
        ranks = _Permuted(first, sum(counts), ("places", plan.seed, wave))
        for rows, order in self._take_sorter(plan.dataset, wave, False).rounds():
            places = np.zeros(len(rows), np.int64)
            places[order] = (
                in_source(rows.origins[order])
                if plan.seed is None
                else start + ranks.take(len(order))
            )
            total += order_sum(rows.keys[order], places[order])
            self._to_owners(plan, wave, rows.with_keys(places), order)
            del rows  # before the next round is made
        return total

    def _to_owners(self, plan: Partitioner, wave: int, placed: Rows, indices: Array) -> None:
        owners = plan.lanes_at(self._position).owners(placed.keys.view(np.int64)[indices])
        parts = [(position, indices[own]) for position, own in grouped(owners)]
        for position, chosen in [*parts, *([(plan.copy_to, indices)] if plan.copy_to else [])]:
            for delivery in chunks(position, RowChunk(plan.dataset, wave, True, placed), chosen):
                self._deliver(*delivery)

    def _store(self, sorter: Sorter, writer: PageWriter, lanes: Lanes, geometry: Geometry) -> None:
        """A page for each block, so that an epoch can read the blocks in any order."""
        size = max(1, lanes.own * geometry.block_stripes)
        for page in cut(sorter.sorted(), chain([size - writer.rows % size], repeat(size))):
            _check_places(page, lanes.places_of(np.arange(writer.rows, writer.rows + len(page))))
            writer.append(page)

    def _meet(self, plan: Partitioner, wave: int, title: str, value: Any) -> list[Any]:
        """Every worker's value, by rank."""
        stage = plan.dataset, wave, title
        if self._position < plan.workers:
            for position in [*range(plan.workers), *filter(None, [plan.copy_to])]:
                self._deliver(position, Report(stage, self._position, value))
        with self._arrived:
            reports = self._reports[stage]
            self._arrived.wait_for(lambda: len(reports) == plan.workers or self._is_closed)
            if self._is_closed:
                raise ConnectionAbortedError("the attempt has ended")
            del self._reports[stage]
        return [reports[rank] for rank in range(plan.workers)]

    def _deliver(self, position: int, message: Any) -> None:
        self._cache.moved()
        return self.accept(message) if position == self._position else self._send(position, message)

    def _summary(self, dataset: str) -> Summary:
        return self._summaries.setdefault(dataset, Summary(dataset))

    def _sorter(self, dataset: str, wave: int, is_placed: bool) -> Sorter:
        with self._arrived:
            if (key := (dataset, wave, is_placed)) not in self._sorters:
                name = f"{dataset}-{self._attempt}-wave{wave}-hop{1 + is_placed}"
                self._sorters[key] = Sorter(self._cache, name)
            return self._sorters[key]

    def _take_sorter(self, dataset: str, wave: int, is_placed: bool) -> Sorter:
        self._sorter(dataset, wave, is_placed)
        return self._sorters.pop((dataset, wave, is_placed))


class _Permuted:
    """Consecutive ranks, permuted many at a time, since a call costs as much as thousands."""

    def __init__(self, first: int, count: int, seeds: tuple[object, ...]) -> None:
        self._next, self._count, self._seeds = first, count, seeds
        self._ready = np.zeros(0, np.int64)

    def take(self, count: int) -> Array:
        if len(self._ready) < count:
            end = min(self._count, self._next + max(count, _RANKS_AT_ONCE))
            more = permuted(np.arange(self._next, end), self._count, *self._seeds)
            self._ready, self._next = np.concatenate([self._ready, more]), end
        taken, self._ready = np.split(self._ready, [count])
        return taken


def _row_bytes(summary: Summary) -> int:
    odd = [name for name, kind in summary.schema.items() if not kind.is_regular]
    varying = summary.text_bytes + 8 * sum(summary.numbers[name] for name in odd)
    fixed = Layout.of(summary.schema).number_bytes + 8 * len(odd)
    return fixed + varying // max(1, summary.rows_by_piece.total())


def _geometry(plan: Partitioner, summary: Summary) -> Geometry:
    # Where each worker has its own batches, its one lane is all that counts for a block's size.
    stripe_bytes = (_row_bytes(summary) + INDEX_BYTES) * (plan.batch_size or 1)
    return Geometry.of(plan.lanes_at(0).count, stripe_bytes)


def _positions(summary: Summary) -> Callable[[Array], Array]:
    """From origins to the rows' numbers in the source."""
    pieces = np.array(sorted(summary.rows_by_piece), np.int64)
    starts = np.array([*accumulate(map(summary.rows_by_piece.get, pieces.tolist()), initial=0)])

    def of(origins: Array) -> Array:
        piece, offset = np.divmod(origins, 1 << PIECE_SHIFT)
        return np.asarray(starts[pieces.searchsorted(piece)] + offset)

    return of


def _check_places(page: Rows, expected: Array) -> None:
    if not np.array_equal(page.keys.view(np.int64), expected):
        raise TfosError("rows were lost or repeated on their way to a worker. Run the job again.")


def _checked(pages: Pages, lanes: Lanes, rows: int) -> Pages:
    if pages.starts[-1] != lanes.rows_before(rows):
        raise TfosError("rows were lost on their way to a worker. Run the job again.")
    return pages
