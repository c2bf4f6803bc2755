"""Which rows of a batch go into one call of a model that scores them.

Where padding changes the answer, rows are scored among those of their own length.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import pyarrow as pa

from tfos_app.data.columns import Array, Batch, rows_in, take
from tfos_app.data.formats.arrow import is_list, unnest

# A model's activations are many times its input, so by default large rows come in smaller batches.
_MOST_BATCH_BYTES = 16 << 20
_MOST_BATCH_TOKENS = 1 << 16
_TRIED_ROWS = 8


@dataclass(frozen=True)
class Calls:
    outputs_of: Callable[[Batch], Any]
    padded: Sequence[str]
    """The columns that are padded, if they hold lists."""
    pad_to: Mapping[str, int]
    evaluates: bool
    is_sized: bool
    """Whether the user chose the size of a batch."""

    def parts(self, batch: Batch) -> Iterator[tuple[Array, Batch]]:
        """The numbers of each call's rows, in their order, and those rows."""
        for rows in self._rows(batch):
            # Lists stay lists, which alone are padded, even if these have one length.
            yield rows, batch if len(rows) == rows_in(batch) else take(batch, rows)

    def _rows(self, batch: Batch) -> Iterator[Array]:
        lengths, count = self._lengths(batch), rows_in(batch)
        groups = self._groups(batch, lengths)
        if self.is_sized:
            yield from groups
            return
        dense = sum(values.nbytes for values in batch.values() if isinstance(values, np.ndarray))
        most = np.full(count, count * _MOST_BATCH_BYTES // max(1, dense))
        # A loss may count the padding, so there lists stay beside their neighbours.
        for each in () if self.evaluates else lengths:
            most = np.minimum(most, _MOST_BATCH_TOKENS // each)
        for group in groups:
            longest_first = group[np.argsort(most[group], kind="stable")]
            while len(longest_first):
                rows, longest_first = np.split(longest_first, [max(1, most[longest_first[0]])])
                yield np.sort(rows)

    def _lengths(self, batch: Batch) -> list[Array]:
        """For each depth of each column that is padded, the least length that a row will have."""
        found = []
        for name in self.padded:
            if isinstance(lists := batch[name], pa.Array) and is_list(lists.type):
                row_of, least = np.arange(len(lists)), self.pad_to.get(name, 1)
                for level in unnest(lists)[0]:
                    found.append(np.full(len(lists), least))
                    np.maximum.at(found[-1], row_of, lengths := level.fill_null(0).to_numpy())
                    row_of, least = np.repeat(row_of, lengths), 1
        return found

    def _groups(self, batch: Batch, lengths: list[Array]) -> Sequence[Array]:
        """The rows that may be padded together."""
        every = [np.arange(rows_in(batch))]
        if not lengths:
            return every
        group_of = np.unique(np.column_stack(lengths), axis=0, return_inverse=True)[1].ravel()
        groups = [np.flatnonzero(group_of == n) for n in range(group_of.max() + 1)]
        if self.pad_to or not groups[1:]:
            return groups
        # The shortest rows show it best.
        for group in groups[: min(2, len(groups) - 1)]:
            beside = np.append(short := group[:_TRIED_ROWS], np.unique(np.argmax(lengths, 1)))
            alone, padded = (self.outputs_of(take(batch, rows)) for rows in (short, beside))
            if not are_alike(alone, keras.tree.map_structure(self._part_like, padded, alone)):
                return groups
        return every

    def _part_like(self, padded: Array, alone: Array) -> Array:
        """An output for each step must end with its list. A loss is Keras's, on padded lists."""
        return padded[(*map(slice, alone.shape[: None if self.evaluates else 1]),)]


def are_alike(one: Any, other: Any) -> bool:
    """Two structures of arrays, up to rounding."""

    def is_alike(a: Array, b: Array) -> bool:
        if a.shape != b.shape or a.dtype.kind != "f":
            return np.array_equal(a, b)
        return np.allclose(a, b, 2e-6, 2e-6, equal_nan=True)

    flat = (map(np.asarray, keras.tree.flatten(each)) for each in (one, other))
    return all(is_alike(*pair) for pair in zip(*flat, strict=True))
