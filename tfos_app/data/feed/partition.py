"""Batches from Spark or from files, as packed rows with keys, and a summary of what was seen."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tfos_app.data.columns import (
    Array,
    Batch,
    Schema,
    merge_schemas,
    numbers_in,
    rows_in,
    schema_of,
)
from tfos_app.data.feed.keys import row_keys, scramble
from tfos_app.data.feed.order import Lanes
from tfos_app.data.feed.packed import Rows
from tfos_app.data.selection import Selection

PIECE_SHIFT = 33
"""An origin is a partition or a split, and an offset, as in `monotonically_increasing_id`."""

# An early wave has only some splits, and so perhaps only some labels. It trains on this small a
# part of their rows, so that the last wave is still a fair sample of all.
ONE_ROW_IN = 8


@dataclass(frozen=True)
class RowChunk:
    dataset: str
    wave: int
    rows: Rows


@dataclass
class Summary:
    """What is known of some pieces of a source."""

    dataset: str
    schema: Schema = field(default_factory=dict)
    rows_by_piece: Counter[int] = field(default_factory=Counter)
    key_sum: int = 0
    text_bytes: int = 0
    numbers: Counter[str] = field(default_factory=Counter)
    """How many each column of lists holds."""

    def add(self, other: "Summary") -> None:
        self.schema = merge_schemas([self.schema, other.schema])
        self.rows_by_piece.update(other.rows_by_piece)
        self.key_sum = (self.key_sum + other.key_sum) % 2**64
        self.text_bytes += other.text_bytes
        self.numbers.update(other.numbers)


Part = RowChunk | Summary
"""Any worker may take it, since that has no bearing on the places of rows."""


@dataclass(frozen=True)
class Partitioner:
    dataset: str
    selection: Selection
    workers: int
    seed: int | None = None
    """None keeps the order of the source."""
    batch_size: int | None = None
    """Of the batches that the workers share. None if each has batches of its own."""
    copy_to: int | None = None
    """A node that gets every row too."""

    @cached_property
    def reading(self) -> Selection:
        """How to read the batches for `split`, which has no use for Python's strings."""
        return replace(self.selection, keeps_text=True)

    def lanes_at(self, position: int) -> Lanes:
        count = self.batch_size or self.workers
        return Lanes(count, self.workers, position) if position < self.workers else Lanes(count)

    def sorters_of(self, keys: Array) -> Array:
        """Each worker sorts a range of keys, so that together they give one order."""
        half = np.uint64(32)
        return ((keys >> half) * np.uint64(self.workers) >> half).astype(np.int64)

    def split(
        self,
        batches: Iterable[tuple[Batch, Array]],
        wave: int = 0,
        last_wave: int = 0,
        file_of: Callable[[int], str] = lambda piece: "",
    ) -> Iterator[Part]:
        """Each batch comes with its rows' origins. The last part, if any, is their summary."""
        summary, is_refused = Summary(self.dataset), False
        for batch, origins in batches:
            schema = schema_of(batch)
            pieces, counts = np.unique(origins >> PIECE_SHIFT, return_counts=True)
            by_piece = Counter(dict(zip(pieces.tolist(), counts.tolist(), strict=True)))
            odd = {n: kind for n, kind in schema.items() if kind.has_nulls or kind.problem}
            schema |= {n: replace(k, found_in=file_of(int(pieces[0]))) for n, k in odd.items()}
            part = Summary(self.dataset, schema, by_piece)
            # From then on it only looks for more columns to name in the error.
            if is_refused := is_refused or bool(self.selection.problems(odd)):
                summary.add(part)
                continue
            rows = Rows.of(batch, schema, row_keys(batch), origins)
            lists = Counter({n: numbers_in(batch[n]).size for n, k in schema.items() if k.shape})
            summary.add(
                replace(
                    part, key_sum=int(rows.keys.sum()), text_bytes=rows.text_bytes, numbers=lists
                )
            )
            if self.seed is not None and wave != last_wave:
                is_early = scramble(origins.astype(np.uint64)) % np.uint64(ONE_ROW_IN) == 0
                for early, indices in grouped(is_early.view(np.uint8)):
                    yield RowChunk(self.dataset, wave if early else last_wave, rows.take(indices))
            else:
                yield RowChunk(self.dataset, wave, rows)
        if summary.rows_by_piece:
            yield summary


def with_origins(piece: int, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Array]]:
    first = piece << PIECE_SHIFT
    for batch in batches:
        yield batch, np.arange(first, first := first + rows_in(batch))


def grouped(groups: Array) -> Iterator[tuple[int, Array]]:
    """`groups` has a small number for each row. Gives each number with the indices that have it."""
    # NumPy sorts numbers of up to 16 bits in linear time.
    order = np.argsort(groups.astype(np.min_scalar_type(groups.max(initial=0))), kind="stable")
    parts = np.split(order, np.cumsum(np.bincount(groups)[:-1]))
    return ((group, indices) for group, indices in enumerate(parts) if len(indices))
