"""Dealing the rows of one piece of a data set (a partition or a file split) to the nodes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tfos_app.feed.columns import Array, Batch, Schema, bytes_per_row, schema_of
from tfos_app.feed.keys import row_keys
from tfos_app.topology import EVALUATOR, Node

PIECE_SHIFT = 40
_PARCEL_BYTES = 1 << 20


@dataclass(frozen=True)
class Parcel:
    """Some rows for one node."""

    dataset: str
    schema: Schema
    batch: Batch
    """Integers may be narrower here than the schema says."""
    keys: Array
    origins: Array
    """For each row, its piece in the high bits and its offset there in the low ones."""


@dataclass(frozen=True)
class Dealer:
    dataset: str
    columns: tuple[str, ...] | None
    """None stands for all of them."""
    workers: tuple[Node, ...]
    copy_to_evaluator: bool = False

    def deal(self, piece: int, batches: Iterable[Batch]) -> Iterator[tuple[Node, Parcel]]:
        first = piece << PIECE_SHIFT
        for batch in batches:
            keys = row_keys(batch)
            schema, packed = schema_of(batch), narrowed(batch)
            owners = keys % np.uint64(len(self.workers))
            for rank, worker in enumerate(self.workers):
                for rows in _parcel_sized(np.flatnonzero(owners == rank), packed):
                    part = {name: array[rows] for name, array in packed.items()}
                    parcel = Parcel(self.dataset, schema, part, keys[rows], first + rows)
                    yield worker, parcel
                    if self.copy_to_evaluator:
                        yield EVALUATOR, parcel
            first += len(keys)


def narrowed(batch: Batch) -> Batch:
    """Integer columns in the smallest type that holds them: pixels often arrive as int64."""
    return {name: _narrow(array) for name, array in batch.items()}


def _narrow(array: Array) -> Array:
    if array.dtype.kind not in "iu" or not array.size:
        return array
    low, high = array.min(), array.max()
    for dtype in (np.uint8, np.int16, np.int32):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return array.astype(dtype) if np.dtype(dtype).itemsize < array.itemsize else array
    return array


def _parcel_sized(rows: Array, batch: Batch) -> list[Array]:
    stride = max(1, _PARCEL_BYTES // bytes_per_row(batch))
    return [rows[start : start + stride] for start in range(0, len(rows), stride)]
