"""One owner's share of every table, and what it answers.

In synchronous training an update is applied once every worker's part of it is there, in the order
of their ranks. Whatever a worker asks next waits for that, so a push needs no answer.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from tfos_app.data.columns import Array
from tfos_app.models.embeddings import loops
from tfos_app.models.embeddings.ids import first_values, found_rows
from tfos_app.models.embeddings.rows import Keyed, Numbered, Rows, Spec, groups_of, keys_of

Wanted = tuple[int, int, bool, Array]
"""A group, its part, whether an unknown key gets its first values, and keys."""


@dataclass(frozen=True)
class Push:
    rank: int
    rate: float
    step: int
    tables: list[int]
    """Those whose clocks move on, which the tables of their sightings do too."""
    sums: Mapping[int, tuple[Array, Array]]
    """By group, distinct keys and a row for each: the sums that the rule needs, and sightings."""


class Owner:
    def __init__(
        self,
        specs: Sequence[Spec],
        index: int = 0,
        owners: int = 1,
        *,
        together: int = 1,
        folder: Path | None = None,
    ) -> None:
        """`together` pushes make one update. With a `folder`, the rows are mapped from it."""
        self.specs, self.index, self.owners = specs, index, owners
        self._together, self._folder = together, folder
        self._applied = threading.Condition()
        self._pending: dict[int, Push] = {}
        self._group_of = groups_of(specs)
        self._seeds = np.array([spec.seed for spec in specs])
        self._min_counts = np.array([spec.min_count for spec in specs])
        self.clear()

    def answer(self, rank: int, method: str, *arguments: Any) -> Any:
        with self._applied:
            self._applied.wait_for(lambda: rank not in self._pending)
            return getattr(self, method)(*arguments)

    def clear(self) -> None:
        self.groups = {group: self._no_rows(group) for group in set(self._group_of)}
        self.clocks = np.zeros(len(self.specs), np.int64)
        """The updates that each table has had."""

    def rows_of(self, table: int) -> Rows:
        return self.groups[self._group_of[table]]

    def take(self, wanted: Sequence[Wanted]) -> list[Array]:
        return [self._take(*each) for each in wanted]

    def push(self, push: Push) -> None:
        self._pending[push.rank] = push
        if len(self._pending) == self._together:
            pushes = [self._pending[rank] for rank in sorted(self._pending)]
            self.clocks[push.tables] += 1
            # A diverged run is ended by those who look at its loss and its rows.
            with np.errstate(all="ignore"):
                for group in push.sums:
                    self._update(group, pushes)
            self._pending.clear()
            self._applied.notify_all()

    def put(self, table: int, part: int, ids: Array, used: Array, values: Array) -> None:
        """Only the values themselves, part 0, can give an id a row."""
        rows, keys = self.rows_of(table), keys_of([table], [ids])
        places = rows.find(keys) if part else rows.place(keys, used)
        rows.put(part, places[places >= 0], values[places >= 0])

    def advance(self, table: int, clock: int) -> None:
        self.clocks[table] = max(self.clocks[table], clock)

    def sizes(self) -> list[int]:
        return [self.rows_of(table).size(table) for table in range(len(self.specs))]

    def ids(self, table: int) -> tuple[Array, Array]:
        rows = self.rows_of(table)
        return rows.ids_at(table, np.concatenate([np.zeros(0, int), *rows.blocks(table, False)]))

    def oldest(self, counts: Mapping[int, int]) -> list[tuple[int, Array, Array]]:
        """For each table its size too, as of the same moment."""
        return [(self._keyed(n).size(n), *self._keyed(n).oldest(n, k)) for n, k in counts.items()]

    def remove(self, ids: Mapping[int, Array]) -> None:
        for table, gone in ids.items():
            self._keyed(table).remove(keys_of([table], [gone]))

    def spoiled(self) -> int | None:
        """A table with NaN or infinity in a row that has changed."""
        for table, rows in enumerate(map(self.rows_of, range(len(self.specs)))):
            for places in rows.blocks(table, only_changed=True):
                if not all(np.isfinite(part.take(places, 0)).all() for part in rows.parts):
                    return table
        return None

    def _no_rows(self, group: int) -> Rows:
        if (spec := self.specs[group]).rows is None:
            return Keyed(spec, self._folder)
        pairs = zip(self.specs, self._group_of, strict=True)
        counts = [(each.rows or 0) * (own == group) for each, own in pairs]
        return Numbered(spec, counts, self.index, self.owners, self._folder)

    def _keyed(self, table: int) -> Keyed:
        return cast(Keyed, self.rows_of(table))

    def _take(self, group: int, part: int, draws: bool, keys: Array) -> Array:
        values, places = self.groups[group].parts[part], self.groups[group].find(keys)
        if self.specs[group].rows is not None:
            return values.take(places, 0)
        return found_rows(values, places, keys[:, 1], self._seeds[keys[:, 0]] if draws else None)

    def _update(self, group: int, pushes: Sequence[Push]) -> None:
        rows, (keys, sums) = self.groups[group], _merged([push.sums[group] for push in pushes])
        places, rule = rows.find(keys), rows.spec.rule
        assert rule
        if isinstance(rows, Keyed):
            self._admit(rows, keys, places, sums)
        step = rule.for_loops(rows.spec.has_squares), pushes[0].rate, pushes[0].step
        loops.update(*step, rows.parts, places, sums)
        if rows.spec.min_count > 1:
            keys, places = keys[places >= 0], places[places >= 0]
        if isinstance(rows, Keyed):
            rows.used[places] = self.clocks[keys[:, 0]]
        rows.changed[slice(None) if rule.moves_all else places] = True

    def _admit(self, rows: Keyed, keys: Array, places: Array, sums: Array) -> None:
        """Puts in `places` those of the keys that get their rows now."""
        new = np.flatnonzero(places < 0)
        if rows.spec.min_count > 1 and len(new):
            new = new[self._count(keys[new], sums[new, -1])]
        if len(due := keys[new]):
            values = first_values(due[:, 1], self._seeds[due[:, 0]], rows.spec.width)
            places[new] = rows.add(due, values)

    def _count(self, keys: Array, sightings: Array) -> Array:
        """Which of `keys` have now been seen often enough. They are counted no more."""
        counted = keys + np.array([1, 0])
        counts = self._keyed(int(counted[0, 0]))
        places = counts.find(counted)
        places[places < 0] = counts.add(counted[places < 0], 0)
        counts.parts[0][places, 0] += sightings
        counts.used[places], counts.changed[places] = self.clocks[counted[:, 0]], True
        is_enough = counts.parts[0][places, 0] >= self._min_counts[keys[:, 0]]
        counts.remove(counted[is_enough])
        return np.asarray(is_enough)


def _merged(parts: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    if len(parts := [part for part in parts if len(part[0])] or parts[:1]) == 1:
        return parts[0]
    keys, copies, _ = loops.distinct(np.concatenate([own for own, _ in parts]))
    return keys, loops.summed(len(keys), copies, [sums for _, sums in parts])
