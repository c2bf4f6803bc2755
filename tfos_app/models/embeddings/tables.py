"""A worker's view of the tables, whose rows are divided among their owners."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from tfos_app.data.columns import Array, aligned_empty
from tfos_app.models.embeddings import ids as raw_ids
from tfos_app.models.embeddings import loops
from tfos_app.models.embeddings.owner import Owner, Push
from tfos_app.models.embeddings.rows import Spec, groups_of, keys_of
from tfos_app.models.embeddings.sources import Source, block_rows

Arguments = Sequence[tuple[Any, ...]]
"""For each owner."""
Divided = tuple[Array, Array, list[slice]]


class Owners(Protocol):
    """Each answers one worker's calls in their order."""

    @property
    def count(self) -> int: ...

    def ask(self, method: str, arguments: Arguments) -> list[Any]: ...

    def tell(self, method: str, arguments: Arguments) -> object:
        """It need not wait."""


@dataclass(frozen=True)
class Here:
    owner: Owner
    count: int = 1

    def ask(self, method: str, arguments: Arguments) -> list[Any]:
        return [self.owner.answer(0, method, *arguments[0])]

    tell = ask


@dataclass(frozen=True, eq=False)
class Tables:
    specs: Sequence[Spec]
    owners: Owners
    rank: int = 0
    _last: dict[int, tuple[Array, Divided]] = field(default_factory=dict)

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return self.owners.ask(method, [arguments] * self.owners.count)

    @cached_property
    def _group_of(self) -> list[int]:
        return groups_of(self.specs)

    def take(self, lookups: Sequence[tuple[int, int, Array, bool]]) -> list[Array]:
        """With one call of each owner.

        Each is a table, its part, ids, and whether an unknown one gets its first values.
        """
        alike: dict[tuple[int, int, bool], list[int]] = {}
        for n, (table, part, _, draws) in enumerate(lookups):
            alike.setdefault((self._group_of[table], part, draws), []).append(n)
        divided = [
            self._divided(kind[0], [lookups[n][0] for n in own], [lookups[n][2] for n in own])
            for kind, own in alike.items()
        ]
        asked = [
            (
                [
                    (*kind, keys[spans[n]])
                    for kind, (keys, _, spans) in zip(alike, divided, strict=True)
                ],
            )
            for n in range(self.owners.count)
        ]
        answers, found = zip(*self.owners.ask("take", asked), strict=True), {}
        for own, (_, copies, _), parts in zip(alike.values(), divided, answers, strict=True):
            rows, done = _spread(parts, copies), 0
            for n in own:
                found[n] = rows[done : (done := done + len(lookups[n][2]))]
        return [found[n] for n in range(len(lookups))]

    def push(self, rate: float, step: int, gradients: Mapping[int, tuple[Array, Array]]) -> None:
        """By table, the id of each lookup and its gradient. Each id travels once.

        Every owner gets a push, even of no rows, and so all have the same clocks.
        """
        groups: dict[int, list[int]] = {}
        for table in gradients:
            groups.setdefault(self._group_of[table], []).append(table)
        moved = [*gradients, *(table + 1 for table in gradients if self.specs[table].min_count > 1)]
        by_owner: list[dict[int, tuple[Array, Array]]] = [{} for _ in range(self.owners.count)]
        for group, tables in groups.items():
            spec, (ids, parts) = (
                self.specs[group],
                zip(*map(gradients.__getitem__, tables), strict=True),
            )
            keys, copies, spans = self._divided(group, tables, ids)
            if spec.is_whole and len(spans) == 1:
                sums = parts[0]
            else:
                sums = loops.summed(len(keys), copies, parts, spec.has_squares, spec.min_count > 1)
            for own, span in zip(by_owner, spans, strict=True):
                own[group] = keys[span], sums[span]
        self.owners.tell("push", [(Push(self.rank, rate, step, moved, own),) for own in by_owner])
        if any(self.specs[table].limit for table in gradients):
            self._evict()

    def _divided(self, group: int, tables: Sequence[int], ids: Sequence[Array]) -> Divided:
        """A step pushes the keys that it has just taken, and they are not sorted out again."""
        keys, last = keys_of(tables, ids), self._last.get(group)
        if last and np.array_equal(keys, last[0]):
            return last[1]
        divided = loops.distinct(keys, self.owners.count, self.specs[group].rows is None)
        self._last[group] = keys, divided
        return divided

    def _evict(self) -> None:
        """The oldest over all owners, so that their number changes nothing.

        Every worker does this. One that finds it half done chooses the rest of the same rows.
        """
        sizes = np.sum(self.ask_all("sizes"), 0).tolist()
        limits = {n: spec.limit for n, spec in enumerate(self.specs) if spec.limit}
        if not (over := {n: sizes[n] - limit for n, limit in limits.items() if sizes[n] > limit}):
            return
        gone = {}
        for table, *found in zip(over, *self.ask_all("oldest", over), strict=True):
            counts, *keys = zip(*found, strict=True)
            ids, used = map(np.concatenate, keys)
            gone[table] = ids[np.lexsort((ids, used))[: max(0, sum(counts) - limits[table])]]
        self.owners.tell("remove", [(gone,)] * self.owners.count)


@dataclass(frozen=True, eq=False)
class Part(Source):
    """A table's values, or one of its slots."""

    tables: Tables
    table: int
    part: int

    @property
    def spec(self) -> Spec:
        return self.tables.specs[self.table]

    @property
    def shape(self) -> tuple[int, int]:
        if self.spec.rows is not None:
            return self.spec.rows, self.spec.width
        count = sum(sizes[self.table] for sizes in self.tables.ask_all("sizes"))
        return count, self.spec.width + raw_ids.KEY_COLUMNS

    def take(self, ids: Array, seed: int | None = None) -> Array:
        return self.tables.take([(self.table, self.part, ids, seed is not None)])[0]

    def blocks(self) -> Iterator[Array]:
        stride, count = block_rows(self.spec.width), self.spec.rows
        if count is not None:
            for start in range(0, count, stride):
                yield self.take(np.arange(start, min(count, start + stride)))
            return
        ids, used = self._keys()
        order = np.argsort(ids)
        for chosen in (order[start : start + stride] for start in range(0, len(ids), stride)):
            yield raw_ids.packed(self.take(ids[chosen]), ids[chosen], used[chosen])

    def write(self, source: Source, on_block: Callable[[], None] = lambda: None) -> None:
        """A dynamic table then has the ids of `source`, and no others."""
        tables, count = self.tables, self.tables.owners.count
        given, clock = [np.zeros(0, np.int64)], 0
        for values, ids, used in keyed_blocks(source, self.spec):
            owners = self.spec.owners_of(ids, count)
            shares = [owners == n for n in range(count)]
            tables.owners.ask(
                "put", [(self.table, self.part, ids[n], used[n], values[n]) for n in shares]
            )
            if self.spec.rows is None:
                given, clock = [*given, ids], int(used.max(initial=clock))
            on_block()
        if self.spec.rows is None and not self.part:
            gone = np.setdiff1d(self._keys()[0], np.concatenate(given), assume_unique=True)
            tables.owners.ask("remove", [({self.table: gone},)] * count)
            tables.ask_all("advance", self.table, clock)

    def _keys(self) -> tuple[Array, Array]:
        ids, used = map(np.concatenate, zip(*self.tables.ask_all("ids", self.table), strict=True))
        return ids, used


def _spread(parts: Sequence[Array], copies: Array) -> Array:
    if len(parts) == 1 and len(parts[0]) == len(copies):
        return parts[0]
    rows = aligned_empty((len(copies), parts[0].shape[1]), parts[0].dtype)
    return np.concatenate(parts).take(copies, 0, rows, "clip")


def keyed_blocks(source: Source, spec: Spec) -> Iterator[tuple[Array, Array, Array]]:
    """Values, their ids, and the clock at their last use."""
    done = 0
    for block in source.blocks():
        ids = np.arange(done, done := done + len(block))
        yield raw_ids.unpacked(block) if spec.rows is None else (block, ids, np.zeros_like(ids))
