"""Which columns are read from a source, by their dotted names, and what stands in for nulls."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.types import is_map

from tfos_app.data.arrow_columns import as_trained, column_of, fill_value, in_unit_of
from tfos_app.data.columns import (
    Batch,
    ColumnType,
    Schema,
    Unfit,
    Values,
    missing_column,
    refuse,
    schema_of,
)
from tfos_app.data.formats import vectors
from tfos_app.data.formats.arrow import leaf_type, nest, unnest
from tfos_app.errors import SpecError

KEYS, VALUES = "[keys]", "[values]"
"""The endings of the two columns of lists that a whole map becomes."""


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...] = ()
    """The source must have these."""
    optional: tuple[str, ...] = ()
    """These are read if it has them."""
    everything: bool = False
    """Whether to read all its other columns too, with structs and maps in their parts."""
    fill: Mapping[str, Any] = field(default_factory=dict)
    is_lenient: bool = False
    """Whether nulls and unfit columns are left for `preprocess` to judge."""
    times: Mapping[str, pa.DataType] = field(default_factory=dict)
    """The types that the source's dates and timestamps had when the model was trained."""
    trained: Schema = field(default_factory=dict)
    """Its columns as they were then."""
    keeps_text: bool = False
    """As for `column_of`. It is for rows that are only passed on."""

    def sources_in(self, present: Sequence[str]) -> list[str]:
        """The source's own columns that these come from."""
        known = set(present)
        found = {name: source_of(name, known) for name in self._named}
        refuse([missing_column(name, present) for name in self.names if found[name] is None])
        return [*dict.fromkeys(present if self.everything else filter(None, found.values()))]

    def read(self, columns: Mapping[str, pa.Array | Values], is_record: bool = False) -> Batch:
        """`is_record` as for `column_of`."""
        found = self._parts_in(columns)
        for name, kind in self.times.items():
            if isinstance(found.get(name), pa.Array):
                found[name] = in_unit_of(name, found[name], kind)
        for name, own in () if is_record else self.trained.items():
            if isinstance(found.get(name), pa.Array):
                found[name] = as_trained(name, found[name], own)
        return {
            name: column_of(name, values, self.fill.get(name), is_record, self.keeps_text)
            if isinstance(values, pa.Array)
            else values
            for name, values in found.items()
        }

    def times_in(self, types: Mapping[str, pa.DataType]) -> dict[str, pa.DataType]:
        """For a source of those types: what `times` holds."""
        parts = self._parts_in({name: pa.nulls(0, kind) for name, kind in types.items()})
        leaves = {
            n: leaf_type(part.type) for n, part in parts.items() if isinstance(part, pa.Array)
        }
        return {name: kind for name, kind in leaves.items() if pa.types.is_temporal(kind)}

    def _parts_in(self, columns: Mapping[str, pa.Array | Values]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, values in columns.items() if self.everything else ():
            # A column of exactly a field's name wins.
            found |= {n: v for n, v in _parts(name, values) if n == name or n not in columns}
        for name in self._named:
            if name not in found and (source := source_of(name, columns)):
                part = columns[name] if source == name else _named_part(name, source, columns)
                if name in self.names or not isinstance(part, Unfit):
                    found[name] = part
        return found

    def check_types(self, columns: Mapping[str, pa.Array | Unfit], is_record: bool = False) -> None:
        """Refuses what is wrong whatever the rows. The columns may have none."""
        schema = schema_of(self.read(columns, is_record))
        checked = self.names if self.is_lenient else schema
        refuse([schema[name].problem for name in checked if schema[name].problem])

    def problems(self, schema: Schema) -> list[str]:
        judged = {n: schema[n] for n in self.names if n in schema} if self.is_lenient else schema
        found = (problem_with(n, kind, self.is_lenient) for n, kind in judged.items())
        return [*filter(None, found)]

    @cached_property
    def _named(self) -> list[str]:
        return [*dict.fromkeys((*self.names, *self.optional))]


def checked_fill(fill: Mapping[str, Any] | None) -> dict[str, Any]:
    if fill is not None and not (
        isinstance(fill, Mapping) and all(isinstance(name, str) for name in fill)
    ):
        raise SpecError(f"fill must be a dict such as {{'age': 0, 'city': '?'}}; got {fill!r}")
    return {name: fill_value(name, value) for name, value in (fill or {}).items()}


def problem_with(name: str, kind: ColumnType, takes_nulls: bool = False) -> str | None:
    place = f"{kind.found_in}: " if kind.found_in else ""
    if kind.problem:
        return place + kind.problem
    if takes_nulls or not kind.has_nulls:
        return None
    value: Any = {"string": "?", "bytes": b"", "bool": False}.get(kind.dtype, 0)
    is_one_length = len(kind.shape) == 1 and kind.is_rectangular and not kind.is_text
    or_list = f", or [0] * {kind.shape[0]} where a whole list is null" if is_one_length else ""
    return (
        f"{place}column {name!r} has a null or missing value. Drop those rows, or give fit or run "
        f"a value for it, as in fill={{{name!r}: {value!r}}}{or_list}."
    )


def source_of(name: str, present: Collection[str]) -> str | None:
    """The longest start of a name that is among those, and ends before a dot or a bracket."""
    if name in present:
        return name
    ends = (n for n in reversed(range(len(name))) if name[n] in ".[")
    return next((name[:end] for end in ends if name[:end] in present), None)


def _parts(name: str, values: Any) -> Iterator[tuple[str, Any]]:
    kind = leaf_type(values.type) if isinstance(values, pa.Array) else None
    if kind is None or vectors.is_vector(kind) or not (is_map(kind) or pa.types.is_struct(kind)):
        yield name, values
        return
    levels, leaves = unnest(values)
    if is_map(kind):
        (lengths,), entries = unnest(_entries(leaves))
        levels, names = [*levels, lengths], [name + KEYS, name + VALUES]
    else:
        entries, names = leaves, [f"{name}.{each.name}" for each in kind]
    for part_name, part in zip(names, entries.flatten(), strict=True):
        yield from _parts(part_name, nest(levels, part))


def _named_part(name: str, source: str, columns: Mapping[str, Any]) -> Any:
    if not isinstance(values := columns[source], pa.Array):
        return values if isinstance(values, Unfit) else _no_such_part(name, values, "an array")
    whole = dict(_parts(source, values)) if KEYS in name or VALUES in name else {}
    return whole[name] if name in whole else _part(name, values, name[len(source) + 1 :])


def _part(name: str, values: pa.Array, path: str) -> Any:
    """The field or key at `path` inside `values`, through any lists around it."""
    if not path:
        return values
    levels, leaves = unnest(values)
    kind = leaves.type
    if kind == pa.null():
        return values
    if is_map(kind):
        try:
            return nest(levels, _looked_up(leaves, path))
        except pa.ArrowException:
            return _no_such_part(name, values, f"a map with keys of type {kind.key_type}")
    fields = [each.name for each in kind] if pa.types.is_struct(kind) else []
    if (head := source_of(path, fields)) is None:
        return _no_such_part(name, values, f"a struct of {fields}" if fields else f"of type {kind}")
    inner = _part(name, leaves.flatten()[fields.index(head)], path[len(head) + 1 :])
    return Unfit(inner.problem, len(values)) if isinstance(inner, Unfit) else nest(levels, inner)


def _looked_up(maps: pa.Array, path: str) -> pa.Array:
    """Where the values have parts of their own, the key ends at the first dot."""
    item = leaf_type(maps.type.item_type)
    has_parts = is_map(item) or (pa.types.is_struct(item) and not vectors.is_vector(item))
    key, _, rest = path.partition(".") if has_parts else (path, "", "")
    (lengths,), entries = unnest(_entries(maps))
    keys, items = entries.flatten()
    hits = np.flatnonzero(pc.equal(keys, pa.scalar(key).cast(keys.type)).to_numpy(False))
    places = np.full(len(maps), -1)
    places[np.repeat(np.arange(len(maps)), lengths.fill_null(0).to_numpy())[hits]] = hits
    found = _part(path, items.take(pa.array(places, mask=places < 0)), rest)
    if isinstance(found, Unfit):
        raise pa.ArrowInvalid(found.problem)
    return found


def _entries(maps: pa.Array) -> pa.Array:
    """As lists of structs."""
    return pa.ListArray.from_buffers(
        pa.list_(maps.values.type), len(maps), maps.buffers()[:2], -1, maps.offset, [maps.values]
    )


def _no_such_part(name: str, values: Any, what: str) -> Unfit:
    problem = f"the data has no column {name!r}: that name leads into what is {what}."
    return Unfit(problem, len(values))
