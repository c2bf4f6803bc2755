"""Finding out which raw columns `preprocess` makes the model's inputs from, by trying it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tfos_app.data import objects
from tfos_app.data.columns import Batch, Schema, rows_in
from tfos_app.data.feed.keys import row_keys
from tfos_app.data.feed.packed import Rows
from tfos_app.models.columns import BatchFunction, ColumnUses, names_in

_FAR = 10**6
_FIRST_ROWS = 256
_MOST_VALUES = 4096
_MOST_BYTES_TRIED = 64 << 20


@dataclass(frozen=True)
class Trial:
    function: BatchFunction
    sample: Callable[[], Batch]
    """A fresh copy each time, since the function may write to it."""
    schema: Schema
    uses: ColumnUses

    def needs_and_targets(self) -> tuple[list[str], list[str]]:
        """The columns that scoring needs, and those that are read only to make targets."""
        x, targets = names_in("x", self.uses.x), self.uses.targets
        made = objects.applied(
            "preprocess", self.function, self.sample(), self.schema, [*x, *targets]
        )
        whole = _digest(made.batch, x), _digest(made.batch, targets)
        read = [name for name in self.schema if name in made.read]
        if self._outcome(read) != whole:
            # It copies its argument, or goes through all columns.
            read = list(self.schema)
            for name in (name for name in self.schema if name not in made.read):
                fewer = [each for each in read if each != name]
                read = fewer if fewer and self._outcome(fewer) == whole else read
        suspects = {*self._behind_targets(read, read, whole[1]), *{*targets}.intersection(read)}
        spare = [
            n for n in read if n in suspects and self._leaves_x(read, n, whole[0], n in targets)
        ]
        return [name for name in read if name not in spare], spare

    def needed_after_all(
        self, read: list[str], spare: list[str], pages: Iterable[Rows], row_bytes: int, at_once: int
    ) -> set[str]:
        """Those of `spare` that change the inputs of other rows, as a rare category may.

        It tries the first rows, and then one for each new value of such a column.
        """
        most = int(np.clip(_MOST_BYTES_TRIED // row_bytes, _FIRST_ROWS, _MOST_VALUES))
        seen, needed = {name: np.zeros(0, np.uint64) for name in spare}, set()
        for number, page in enumerate(pages):
            for name in [*seen]:
                keys = row_keys(page.batch({name: self.schema[name]}))
                distinct, firsts = np.unique(keys, return_index=True)
                new = firsts[~np.isin(distinct, seen[name])][: most - len(seen[name])]
                seen[name] = np.append(seen[name], keys[new])
                rows = np.union1d(new, np.arange(0 if number else min(len(page), _FIRST_ROWS)))
                parts = (page.take(rows[n : n + at_once]) for n in range(0, len(rows), at_once))
                if any(self._on(part)._blank_changes_x(read, name) for part in parts):
                    needed.add(name)
                if name in needed or len(seen[name]) == most:
                    del seen[name]
            if not seen:
                break
        return needed

    def _on(self, rows: Rows) -> "Trial":
        return replace(self, sample=partial(rows.batch, self.schema))

    def _blank_changes_x(self, read: list[str], name: str) -> bool:
        real, blank = self._outcome(read), self._outcome(read, [name])
        return bool(real and (not blank or blank[0] != real[0]))

    def _behind_targets(self, read: list[str], names: list[str], targets: int) -> Iterator[str]:
        """By halving, since a table may have thousands of columns."""
        outcomes = [self._outcome(read, names, value) for value in (0, _FAR, -_FAR)]
        if any(outcome and outcome[1] != targets for outcome in outcomes) and not names[1:]:
            yield from names
        elif names[1:] and any(not outcome or outcome[1] != targets for outcome in outcomes):
            for half in (names[: len(names) // 2], names[len(names) // 2 :]):
                yield from self._behind_targets(read, half, targets)

    def _leaves_x(self, read: list[str], name: str, x: int, is_target: bool) -> bool:
        """A label may be an index, and so fail when it is far out."""
        blank, *others = (self._outcome(read, [name], value) for value in (0, _FAR, -_FAR))
        outcomes = [blank, *(filter(None, others) if is_target else others)]
        return all(outcome and outcome[0] == x for outcome in outcomes)

    def _outcome(
        self, given: Sequence[str], changed: Sequence[str] = (), value: int = 0
    ) -> tuple[int, int] | None:
        """Digests of the inputs and of the targets. None if the function fails."""
        sample = self.sample()
        batch = {name: sample[name] for name in given}
        for name in changed:
            batch[name] = objects.blank(rows_in(sample), self.schema[name], value)
        try:
            with np.errstate(all="ignore"):
                made = objects.applied(
                    "preprocess", self.function, batch, self.schema, self.uses.columns
                ).batch
        except Exception:
            return None
        return _digest(made, names_in("x", self.uses.x)), _digest(made, self.uses.targets)


def _digest(batch: Batch, names: Sequence[str]) -> int:
    return hash(row_keys({name: batch[name] for name in names}).tobytes()) if names else 0
