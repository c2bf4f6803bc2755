"""The source of batches: a worker's rows from any step of any epoch on, as the step takes them.

Its cursor is the epoch and the step, which a checkpoint holds. One background thread prepares the
next few batches, and no result depends on how many.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, repeat, tee

import numpy as np

from tfos_app.cluster.node.runtime import TRAINING_DATA
from tfos_app.data.columns import (
    Array,
    Batch,
    Schema,
    aligned_empty,
    bytes_per_row,
    conformed,
    require_columns,
)
from tfos_app.data.feed.order import Schedule
from tfos_app.data.feed.packed import Layout, Rows, cut
from tfos_app.data.feed.shard import Shard, ahead
from tfos_app.models.inputs import JOINED, Inputs
from tfos_app.training.preparation import Preparation, stacked

_CHUNK_BYTES = 8 << 20
_MOST_CHUNK_ROWS = 1 << 16
# So that the user's code still has work while this worker waits for a slower one.
_COSTLY_CHUNKS_AHEAD = 3


@dataclass(frozen=True)
class Chunk:
    """This worker's rows for the steps from `first` up to `last`."""

    first: int
    last: int
    block: Batch


@dataclass(frozen=True)
class BatchSource:
    preparation: Preparation
    inputs: Inputs
    in_background: bool = True

    @property
    def shard(self) -> Shard:
        return self.preparation.shard

    def on(self, shard: Shard) -> "BatchSource":
        """The same, with more waves."""
        source = replace(self, preparation=replace(self.preparation, shard=shard))
        source.check_integers()
        return source

    def check_integers(self) -> None:
        """Those that the user's functions give are checked as they come."""
        if not (self.preparation.preprocessed or self.preparation.augmented):
            self.inputs.check_integers(self.shard.dataset.schema)

    @cached_property
    def schedule(self) -> Schedule:
        """While waves are to come, it has only the steps whose rows are all there."""
        config, dataset, lanes = self.preparation.config, self.shard.dataset, self.shard.held.lanes
        in_lockstep = config.sync or dataset.name != TRAINING_DATA
        turn = config.batch_size * (1 if in_lockstep else lanes.workers)
        rows = dataset.rows if dataset.is_complete else dataset.rows // turn * turn
        return Schedule(rows, config.batch_size, lanes, in_lockstep)

    @property
    def expected(self) -> Schedule:
        return replace(
            self.schedule, rows=max(self.shard.dataset.expected_rows, self.schedule.rows)
        )

    @cached_property
    def samples(self) -> Batch:
        """A few rows, or one, in the types of every block. Every node has the same."""
        made = self.preparation
        if given := made.augmented or made.preprocessed:
            return self.joining(given.sample)
        return self._unpacked(made.first_rows)

    @cached_property
    def sample(self) -> Batch:
        return {name: values[:1] for name, values in self.samples.items()}

    def first(self, count: int) -> Batch | None:
        """Up to that many of this worker's rows, as one batch."""
        rows = self.preparation.first(count)
        return self._block(rows, np.array([0, len(rows)]), 0, 0) if rows else None

    def chunks(self, schedule: Schedule, epoch: int, first: int) -> Generator[Chunk, None, None]:
        """Once it is closed, none of the user's code is running."""
        made = self._chunks(schedule, epoch, first)
        is_costly = self.preparation.runs_preprocess or self.preparation.augmented
        count = _COSTLY_CHUNKS_AHEAD if is_costly else 1
        return ahead(made, count, joining=True) if self.in_background else made

    def joining(self, batch: Batch) -> Batch:
        """The columns that the step reads. Those that it would join are joined here, far faster."""
        uses, (names, dtype) = self.preparation.config.uses, self.inputs.joined
        require_columns(uses.columns, list(batch))
        if not _can_join(names, dtype, batch):
            return {name: batch[name] for name in uses.columns}
        flat = [batch[name].reshape(len(batch[name]), -1) for name in names]
        joined = aligned_empty((len(flat[0]), sum(f.shape[1] for f in flat)), np.dtype(dtype))
        np.concatenate(flat, 1, out=joined, casting="unsafe")
        return {name: batch[name] for name in uses.targets} | {JOINED: joined}

    def _unpacked(self, rows: Rows) -> Batch:
        """The same for rows that no function changes, with integers as narrow as they can be."""
        uses = self.preparation.config.uses
        block = {JOINED: rows.joined(*self.inputs.joined)} if self._joins else {}
        names = uses.targets if block else uses.columns
        return block | {name: conformed(rows.column(name), self._types[name]) for name in names}

    def _chunks(self, schedule: Schedule, epoch: int, first: int) -> Generator[Chunk, None, None]:
        config, start = self.preparation.config, int(schedule.offsets(first))
        # The rows' places are a shuffle already, which the first epoch can follow as they arrive.
        if epoch and config.shuffle:
            stream = self.shard.shuffled(config.seed, epoch, start=start)
        else:
            stream = self.shard.stored(start)
        made = self.preparation
        # Where the user's code makes them, the first step does not wait for many batches.
        growing = bool(made.preprocessed or made.augmented)
        spans, measured = tee(schedule.spans(first, chunk_rows(made), growing))
        parts = cut(stream, filter(None, (int(np.diff(schedule.offsets(s))[0]) for s in measured)))
        for begin, end in spans:
            offsets = schedule.offsets(np.arange(begin, end + 1))
            has_rows = offsets[-1] > offsets[0]
            block = self._block(next(parts), offsets - offsets[0], epoch, begin) if has_rows else {}
            yield Chunk(begin, end, block)

    def _block(self, rows: Rows, offsets: Array, epoch: int, first: int) -> Batch:
        made = self.preparation
        if not (made.preprocessed or made.augmented):
            return self._unpacked(rows)
        batch = made.plain(rows)
        if made.augmented:
            spans = [slice(*span) for span in pairwise(offsets)]
            batch = stacked(
                [
                    made.augment(
                        {n: v[span] for n, v in batch.items()}, rows.origins[span], epoch, step
                    )
                    for step, span in enumerate(spans, first)
                    if span.stop > span.start
                ]
            )
        self.inputs.check_integers(batch)
        return self.joining(batch)

    @cached_property
    def _types(self) -> Schema:
        schema = self.shard.dataset.schema
        regular = (group for group in Layout.of(schema).groups if not group.is_arrow)
        return schema | {n: replace(schema[n], dtype=g.stored) for g in regular for n in g.names}

    @cached_property
    def _joins(self) -> bool:
        return _can_join(*self.inputs.joined, self.preparation.plain_sample)


def _can_join(names: list[str], dtype: str, batch: Batch) -> bool:
    """Otherwise the graph does it, which can refuse a column, and has more types than NumPy."""
    is_numeric = all(isinstance(v, np.ndarray) and v.dtype != object for v in map(batch.get, names))
    return bool(names) and is_numeric and dtype not in ("string", "bfloat16")


def chunk_rows(made: Preparation) -> int:
    """As many as make a few megabytes, at their largest."""
    sizes = [bytes_per_row(each.first) for each in (made.preprocessed, made.augmented) if each]
    if sizes and not made.shard.convert:
        sizes.append(bytes_per_row(made.first_rows.batch()))
    largest = max([made.shard.dataset.row_bytes, *sizes])
    return max(1, min(_MOST_CHUNK_ROWS, _CHUNK_BYTES // largest))


def plain_batches(
    made: Preparation, most_rows: int = _MOST_CHUNK_ROWS, only: str | None = None
) -> Iterator[Batch]:
    """All of a node's rows, before `augment`."""
    size = min(
        most_rows, chunk_rows(made), max(1, _CHUNK_BYTES // bytes_per_row(made.plain_sample))
    )
    for rows in cut(made.shard.stored(), repeat(size)):
        made.runtime.controller.note_progress()
        yield made.plain(rows, only)
