"""tf.train.Example records, to and from Arrow, a batch at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.message import DecodeError

from tfos_app.errors import SpecError
from tfos_app.formats import wire
from tfos_app.formats.feature import FeatureColumn, encode_feature, only_kind
from tfos_app.formats.messages import Example, Kind

_NOT_AN_EXAMPLE = "A record is not a tf.train.Example. Only files of Examples can be read."


@dataclass(frozen=True)
class FeatureType:
    """What the records seen so far say about a feature."""

    kind: Kind | None = None
    scalar: bool = True

    @property
    def arrow_type(self) -> pa.DataType:
        item = (self.kind or Kind.BYTES).arrow_type
        return item if self.scalar else pa.list_(item)


class Survey:
    """Infers a schema from batches of records, and from the surveys of other files."""

    def __init__(self) -> None:
        self.features: dict[str, FeatureType] = {}

    def add_records(self, records: Sequence[bytes]) -> None:
        for name, cells in _cells_by_feature(records).items():
            column = FeatureColumn(name, cells)
            # Once a feature is known to be a list, its values need no decoding.
            scalar = self.features.get(name, FeatureType()).scalar and _all_single(column)
            self.add_features({name: FeatureType(column.kind, scalar)})

    def add_features(self, features: Mapping[str, FeatureType]) -> None:
        for name, new in features.items():
            old = self.features.get(name, new)
            kind = only_kind(name, [old.kind, new.kind])
            self.features[name] = FeatureType(kind, old.scalar and new.scalar)

    def schema(self) -> pa.Schema:
        """Columns sorted by name, since the order of features in a record is free."""
        return pa.schema([(name, self.features[name].arrow_type) for name in sorted(self.features)])


class ListDecoder:
    """Decodes the batches of one file, with every feature as a list column.

    `columns=None` means every feature seen so far. A column has the null type until a record
    has shown its kind.
    """

    def __init__(self, columns: Sequence[str] | None = None) -> None:
        self._columns = columns
        self._kinds: dict[str, Kind | None] = {}

    def decode(self, records: Sequence[bytes]) -> pa.RecordBatch:
        cells = _cells_by_feature(records)
        names = sorted({*cells, *self._kinds}) if self._columns is None else self._columns
        arrays = [self._decode(name, cells.get(name) or [b""] * len(records)) for name in names]
        return batch_of(arrays, names, len(records))

    def _decode(self, name: str, cells: Sequence[bytes]) -> pa.Array:
        column = FeatureColumn(name, cells)
        kind = self._kinds[name] = only_kind(name, [self._kinds.get(name), column.kind])
        if kind and not column.kind:
            return pa.nulls(len(cells), pa.list_(kind.arrow_type))
        return column.to_lists()


def conform(lists: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """A batch from `ListDecoder`, with the scalars and lists of an inferred schema."""
    arrays = [_conform(lists.column(i), field) for i, field in enumerate(schema)]
    return batch_of(arrays, schema.names, lists.num_rows)


def batch_of(arrays: Sequence[pa.Array], names: Sequence[str], rows: int) -> pa.RecordBatch:
    """A batch that keeps its row count even with no columns."""
    if not arrays:
        return pa.record_batch([pa.nulls(rows)], names=["rows"]).select([])
    return pa.record_batch(list(arrays), names=list(names))


def check_names(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise SpecError(f"{count} columns are named {name!r}. Rename or drop all but one.")


def encode_examples(batch: pa.RecordBatch) -> list[bytes]:
    """A serialized Example for each row. A null is a missing feature."""
    check_names(batch.schema.names)
    if not batch.num_rows or not batch.num_columns:
        return [b""] * int(batch.num_rows)
    entries = map(_encode_entry, batch.schema.names, batch.columns)
    records: list[bytes] = wire.wrap_field(1, wire.concatenate(*entries)).to_pylist()
    return records


def _encode_entry(name: str, column: pa.Array) -> pa.Array:
    key = wire.wrap_field(1, pa.array([name.encode()], pa.large_binary()))[0].as_py()
    entry = wire.concatenate(key, wire.wrap_field(2, encode_feature(name, column)))
    return wire.wrap_field(1, entry).fill_null(b"")


def _cells_by_feature(records: Sequence[bytes]) -> dict[str, list[bytes]]:
    cells: dict[bytes, list[bytes]] = defaultdict(lambda: [b""] * len(records))
    try:
        for row, record in enumerate(records):
            example = Example.FromString(record)
            if example.feature_lists:
                raise SpecError("A record is a SequenceExample. Only Examples can be read.")
            if record and not example.HasField("features"):
                raise SpecError(_NOT_AN_EXAMPLE)
            for entry in example.features.entries[:]:  # a slice iterates faster
                cells[entry.key][row] = entry.value
        return {key.decode(): column for key, column in cells.items()}
    except (DecodeError, UnicodeDecodeError):
        raise SpecError(_NOT_AN_EXAMPLE) from None


def _all_single(column: FeatureColumn) -> bool:
    return column.kind is None or _has_one_value_each(column.to_lists())


def _has_one_value_each(lists: pa.Array) -> bool:
    return bool(pc.all(pc.equal(pc.list_value_length(lists), 1), min_count=0).as_py())


def _conform(lists: pa.Array, field: pa.Field) -> pa.Array:
    if lists.null_count == len(lists):
        return pa.nulls(len(lists), field.type)
    if lists.type == field.type:
        return lists
    if lists.type.value_type == field.type and _has_one_value_each(lists):
        return pc.list_element(lists, 0) if lists.null_count else lists.flatten()
    raise SpecError(
        f"Feature {field.name!r} changed after its type was inferred. Read the files again."
    )
