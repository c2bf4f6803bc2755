"""Where a data set comes from: Spark, or files that the workers read themselves, in waves."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import pyarrow as pa

from tfos_app.data.columns import Batch, refuse, schema_of
from tfos_app.data.feed.partition import PIECE_SHIFT, Part, Partitioner, with_origins
from tfos_app.data.feed.shard import Dataset
from tfos_app.data.folders.splits import Split, first_schema, naming_file, plan_splits, read_split
from tfos_app.data.selection import Selection, source_of

# Not the number of workers, since the waves, and so the order, follow from the splits.
_PLANNED_READERS = 64
FIRST_WAVE_SPLITS = 16
FIRST_WAVE_BYTES = 32 << 20
# Of one worker's bytes to the mean.
_UNEVEN = 1.25
_GOLDEN_RATIO = (5**0.5 - 1) / 2

Pieces = dict[int, Split]


@dataclass(frozen=True)
class Assignment:
    """One node's part in one data set."""

    partitioner: Partitioner
    waves: list[tuple[Pieces, float, bool]]
    """For each: what this node reads, and the `fraction` and `is_uneven` of a `Wave`."""
    keep: bool = False
    """Whether to put its rows on the run's store, for a restart."""
    kept: Dataset | None = None
    """If the rows are to be had from an earlier attempt: on the store, or on survivors' disks."""
    uses_own: bool = False
    """Whether this node is such a survivor."""
    kept_in: list[str] | None = None
    """If that attempt had another size: the folders whose rows this worker passes on too."""


@dataclass(frozen=True)
class Source:
    partitioner: Partitioner
    data: Any
    """The URI of files, a DataFrame or an RDD."""
    starts_early: bool = False
    """Whether work may start before all of its files have been read."""
    splits: Sequence[Split] = ()
    types: pa.Schema | None = None
    """Of its own columns, where it declares them. An RDD and TFRecords do not."""

    @property
    def is_files(self) -> bool:
        return isinstance(self.data, str)

    def listed(self) -> "Source":
        splits = file_splits(self.data, self.partitioner.selection, _PLANNED_READERS)
        types = None if splits[0].lists_only else first_schema(splits)
        return replace(self, splits=splits, types=types)

    def assignments(self) -> dict[int, Assignment]:
        """By the node's position."""
        plan, waves = self.partitioner, self.waves()
        sizes = list(accumulate(sum(split.size for split in wave.values()) for wave in waves))
        fractions = [(size + 1) / (sizes[-1] + 1) for size in sizes]
        assigned = [assign(wave, plan.workers) for wave in waves]
        uneven, pieces = [*map(_is_uneven, assigned)], dict(enumerate(zip(*assigned, strict=True)))
        if plan.copy_to:
            pieces[plan.copy_to] = ({},) * len(waves)
        return {
            n: Assignment(plan, [*zip(own, fractions, uneven, strict=True)])
            for n, own in pieces.items()
        }

    def waves(self) -> list[Pieces]:
        """Each early one has twice the splits of the last, and together they have at most half."""
        pieces = list(range(len(self.splits)))
        if self.partitioner.seed is not None:
            # Any first few are then spread evenly over the source, which may be sorted by label.
            pieces.sort(key=lambda n: (n + 1) * _GOLDEN_RATIO % 1)
        sizes = list(accumulate(self.splits[n].size for n in pieces))
        enough = (n + 1 for n, size in enumerate(sizes) if size >= FIRST_WAVE_BYTES)
        count, ends = max(FIRST_WAVE_SPLITS, next(enough, len(sizes))), [0]
        while (
            self.starts_early
            and (end := ends[-1] + count) < len(sizes)
            and 2 * sizes[end - 1] <= sizes[-1]
        ):
            ends, count = [*ends, end], 2 * count
        spans = zip(ends, [*ends[1:], len(pieces)], strict=True)
        return [{n: self.splits[n] for n in pieces[start:end]} for start, end in spans]

    def place_of(self, origin: int) -> str:
        """In words, for an error. Rows count from 1."""
        piece, offset = divmod(origin, 1 << PIECE_SHIFT)
        if not self.is_files:
            return f"row {offset + 1:,} of partition {piece} of the {self.partitioner.dataset} data"
        uri = self.splits[piece].uri
        before = sum(split.rows for split in self.splits[:piece] if split.uri == uri)
        return f"row {before + offset + 1:,} of {uri}"


def file_splits(uri: str, selection: Selection, readers: int) -> list[Split]:
    """It refuses what the first file's types show to be unfit."""
    splits = plan_splits(uri, readers, lazily=True)
    schema = first_schema(splits)
    empty = {n: pa.nulls(0, schema.field(n).type) for n in selection.sources_in(schema.names)}
    selection.check_types(empty, splits[0].lists_only)
    return splits


def file_batches(split: Split, selection: Selection) -> Iterator[Batch]:
    for batch in read_split(split, _sources(split, selection)):
        if batch.num_rows:
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            absent = [n for n in selection.names if not source_of(n, columns)]
            columns |= dict.fromkeys(absent, pa.nulls(batch.num_rows))
            yield selection.read(columns, split.lists_only)


def checked_batches(split: Split, selection: Selection) -> Iterator[Batch]:
    """For a reader that stops at the first unfit one."""
    for batch in file_batches(split, selection):
        with naming_file(split.uri):
            refuse(selection.problems(schema_of(batch)))
        yield batch


def _sources(split: Split, selection: Selection) -> list[str] | None:
    """None reads them all. A name may be a column's, or that of a part of one."""
    names = [*dict.fromkeys((*selection.names, *selection.optional))]
    if selection.everything:
        return None
    if split.lists_only or not any("." in name or "[" in name for name in names):
        return names
    present = set(first_schema([split]).names)
    return [*dict.fromkeys(source_of(name, present) or name for name in names)]


def read_pieces(
    partitioner: Partitioner, pieces: Pieces, wave: int, last_wave: int
) -> Iterator[Part]:
    batches = (
        batch
        for piece, split in pieces.items()
        for batch in with_origins(piece, file_batches(split, partitioner.reading))
    )
    return partitioner.split(batches, wave, last_wave, lambda piece: pieces[piece].uri)


def assign(pieces: Pieces, workers: int) -> list[Pieces]:
    """Gives the workers about the same number of bytes to read."""
    assigned: list[Pieces] = [{} for _ in range(workers)]
    loads = [(0, rank) for rank in range(workers)]
    for piece, split in sorted(pieces.items(), key=lambda item: -item[1].size):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + split.size, rank))
        assigned[rank][piece] = split
    return assigned


def _is_uneven(assigned: Sequence[Pieces]) -> bool:
    loads = [sum(split.size for split in pieces.values()) for pieces in assigned]
    return max(loads) * len(loads) > _UNEVEN * sum(loads)
