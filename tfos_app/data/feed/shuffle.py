"""The workers give every row its place, and pass it to the worker of that place.

The worker that got a row from the source spools it, and sends only a ticket with its key to the
worker that sorts that range of keys. Once all have counted, a ticket's rank among all tickets is
known, and a seeded permutation of that rank is its row's place. So copies of a row, which have one
key but not one rank, are spread like any other rows. The ticket returns with the place, and the row
then travels once. A narrow row is its own ticket, and goes on from where it was ranked. The
invariants:

- Every node goes through the same data sets, waves and meetings in the same order, in one thread.
  So each choice of a way follows from the summary of all workers, and never from a node's own.
- What one node sends to another arrives in order, so a `Report` follows the rows that it speaks of.
- Taking a message never waits for another node.
"""

import enum
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, count, repeat
from typing import Any

import numpy as np

from tfos_app.data.columns import Array, refuse
from tfos_app.data.feed.cache import Pages, PageWriter, RowCache
from tfos_app.data.feed.keys import order_sum, permuted
from tfos_app.data.feed.order import Geometry, Lanes
from tfos_app.data.feed.packed import Layout, Rows, cut
from tfos_app.data.feed.partition import PIECE_SHIFT, Part, Partitioner, RowChunk, Summary, grouped
from tfos_app.data.feed.shard import Dataset, Held
from tfos_app.data.feed.sorting import INDEX_BYTES, Sorter
from tfos_app.data.feed.spool import Spool
from tfos_app.errors import TfosError

# Up to this size, sorting a row twice costs less than sorting its ticket twice and the row once.
_NARROW_BYTES = 128
_MESSAGE_BYTES = 2 << 20
_LOST = "rows were lost or repeated on their way to a worker. Run the job again."

_Placed = Iterator[tuple[Rows, Array]]
"""Rows with their places."""


class _Hop(enum.Enum):
    TICKETS = "by key, to be ranked"
    PLACES = "by their rows' numbers in the spool, with the places as origins"
    ROWS = "by place"


@dataclass(frozen=True)
class ToSort:
    """Rows for one of the receiver's sorters."""

    sorter: tuple[str, int, _Hop]
    rows: Rows


@dataclass(frozen=True)
class Report:
    """From one worker to every node of a data set, at the end of a stage."""

    stage: tuple[str, int, str]
    rank: int
    value: Any


@dataclass(frozen=True)
class Wave:
    read: Callable[[], Iterable[Part]]
    """This worker's splits."""
    fraction: float = 1.0
    """Of the source's bytes, those in this wave and in the earlier ones."""
    is_uneven: bool = False
    """Whether a worker reads far more than its share, so that the others must spool some of it."""


class Shuffler:
    """One node's part. `send` reaches another node's `accept`, by its position in the cluster."""

    def __init__(
        self, cache: RowCache, position: int, attempt: int, send: Callable[[int, Any], None]
    ) -> None:
        self._cache, self._position, self._attempt, self._send = cache, position, attempt, send
        self._arrived = threading.Condition()
        self._spools: dict[tuple[str, int], Spool] = {}
        self._sorters: dict[tuple[str, int, _Hop], Sorter] = {}
        self._summaries: dict[str, Summary] = {}
        self._reports: dict[tuple[str, int, str], dict[int, Any]] = defaultdict(dict)
        self._is_closed = False

    def accept(self, message: Part | ToSort | Report) -> None:
        """From any thread."""
        self._cache.moved()
        if isinstance(message, RowChunk):
            return self._spool(message.dataset, message.wave).add(message.rows)
        if isinstance(message, ToSort):
            return self._sorter(*message.sorter).add(message.rows)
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
        name, lanes = plan.dataset, plan.lanes_at(self._position)
        writer = PageWriter(self._cache, stored_as := f"{name}-{self._attempt}")
        rows, placed_sum, geometry, early_rows = 0, 0, None, 0
        for number, wave in enumerate(waves):
            summary = self._read(plan, number, wave)
            own = self._deal(plan, number, self._placed(plan, number, rows, summary))
            counts, sums = zip(*self._meet(plan, number, "dealt", own), strict=True)
            early_rows, rows, placed_sum = rows, rows + sum(counts), placed_sum + sum(sums)
            geometry = geometry or (_geometry(plan, summary) if rows else None)
            if geometry:
                self._store(self._take_sorter(name, number, _Hop.ROWS), writer, lanes, geometry)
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
            if dataset.is_complete and rows != summary.rows_by_piece.total():
                raise TfosError(_LOST)
            yield Held(dataset, lanes, _checked(writer.flush(), lanes, rows))

    def deal_again(self, plan: Partitioner, dataset: Dataset, placed: Iterable[Rows]) -> Held:
        """For rows that another number of workers has held. They keep their places."""
        plan, lanes = replace(plan, copy_to=None), plan.lanes_at(self._position)
        for rows in placed:
            self._to_owners(plan, 0, rows)
        self._meet(plan, 0, "dealt", None)
        geometry = replace(dataset.geometry, lanes=lanes.count)
        writer = PageWriter(self._cache, stored_as := f"{plan.dataset}-{self._attempt}")
        self._store(self._take_sorter(plan.dataset, 0, _Hop.ROWS), writer, lanes, geometry)
        dataset = replace(dataset, geometry=geometry, stored_as=stored_as)
        return Held(dataset, lanes, _checked(writer.flush(), lanes, dataset.rows))

    def _read(self, plan: Partitioner, number: int, wave: Wave) -> Summary:
        """Gives what is known of all pieces so far."""
        turns: dict[int, Iterator[int]] = defaultdict(lambda: count(self._position))
        for part in wave.read():
            if wave.is_uneven and isinstance(part, RowChunk):
                self._deliver(next(turns[part.wave]) % plan.workers, part)
            else:
                self.accept(part)
        summary = Summary(plan.dataset)
        for each in self._meet(plan, number, "read", self._summary(plan.dataset)):
            summary.add(each)
        refuse(plan.selection.problems(summary.schema))
        return summary

    def _placed(self, plan: Partitioner, wave: int, start: int, summary: Summary) -> _Placed:
        """Over all workers, each row of the wave once. `start` is the wave's first place."""
        spool = self._spool(plan.dataset, wave)
        del self._spools[plan.dataset, wave]
        if plan.seed is None:
            in_source = _positions(summary)
            yield from ((rows, in_source(rows.origins)) for rows in spool.read_rows())
        elif _row_bytes(summary) <= _NARROW_BYTES:
            yield from self._ranked(plan, wave, start, spool.read_rows())
        else:
            sorter = plan.dataset, wave, _Hop.PLACES
            for tickets, places in self._ranked(plan, wave, start, self._tickets(plan, spool)):
                numbers, holders = np.divmod(tickets.column("ticket"), plan.workers)
                self._scatter(sorter, Rows.of_words(numbers, places), holders)
            self._meet(plan, wave, "ranked", None)
            by_page = cut(self._take_sorter(*sorter).sorted(), spool.sizes)
            yield from ((rows, next(by_page).origins) for rows in spool.read_rows())

    def _tickets(self, plan: Partitioner, spool: Spool) -> Iterator[Rows]:
        first = 0
        for part in spool.read_keys():
            numbers = np.arange(first, first := first + len(part)) * plan.workers + self._position
            yield Rows.of_words(part.keys, part.origins, ticket=numbers)

    def _ranked(self, plan: Partitioner, wave: int, start: int, parts: Iterable[Rows]) -> _Placed:
        """Takes this worker's rows or tickets, and gives those in its range of keys."""
        own, sorter = np.zeros(plan.workers, np.int64), (plan.dataset, wave, _Hop.TICKETS)
        for rows in parts:
            self._scatter(sorter, rows, rankers := plan.sorters_of(rows.keys))
            own += np.bincount(rankers, minlength=plan.workers)
        counts = np.sum(self._meet(plan, wave, "counted", own), 0)
        first, total = int(counts[: self._position].sum()), int(counts.sum())
        for rows in self._take_sorter(*sorter).sorted():
            ranks = np.arange(first, first := first + len(rows))
            yield rows, start + permuted(ranks, total, "places", plan.seed, wave)

    def _deal(self, plan: Partitioner, wave: int, placed: _Placed) -> tuple[int, int]:
        """Returns the number of those rows, and their `order_sum`."""
        dealt = total = 0
        for rows, places in placed:
            dealt, total = dealt + len(rows), total + order_sum(rows.keys, places)
            self._to_owners(plan, wave, rows.with_keys(places))
        return dealt, total

    def _to_owners(self, plan: Partitioner, wave: int, placed: Rows) -> None:
        sorter = plan.dataset, wave, _Hop.ROWS
        self._scatter(sorter, placed, plan.lanes_at(0).owners(placed.keys.view(np.int64)))
        if plan.copy_to:
            self._scatter(sorter, placed, np.full(len(placed), plan.copy_to))

    def _scatter(self, sorter: tuple[str, int, _Hop], rows: Rows, positions: Array) -> None:
        for position, indices in grouped(positions):
            for piece in rows.pieces(_MESSAGE_BYTES, indices):
                self._deliver(position, ToSort(sorter, piece))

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

    def _spool(self, dataset: str, wave: int) -> Spool:
        with self._arrived:
            if (key := (dataset, wave)) not in self._spools:
                self._spools[key] = Spool(self._cache, f"{dataset}-{self._attempt}-wave{wave}")
            return self._spools[key]

    def _sorter(self, dataset: str, wave: int, hop: _Hop) -> Sorter:
        with self._arrived:
            if (key := (dataset, wave, hop)) not in self._sorters:
                name = f"{dataset}-{self._attempt}-wave{wave}-{hop.name.lower()}"
                self._sorters[key] = Sorter(self._cache, name)
            return self._sorters[key]

    def _take_sorter(self, dataset: str, wave: int, hop: _Hop) -> Sorter:
        self._sorter(dataset, wave, hop)
        return self._sorters.pop((dataset, wave, hop))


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
        raise TfosError(_LOST)


def _checked(pages: Pages, lanes: Lanes, rows: int) -> Pages:
    if pages.starts[-1] != lanes.rows_before(rows):
        raise TfosError(_LOST)
    return pages
