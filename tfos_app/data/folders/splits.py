"""Divides TFRecord and Parquet files into splits, and streams a split's rows as Arrow.

`read_split` is the one reader of both. `records.RecordFiles` casts what it gives to a schema.
"""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from tfos_app import storage
from tfos_app.data.folders.layout import PartitionValue, partition_values
from tfos_app.data.folders.listing import base_of, data_files_of, is_finished_output
from tfos_app.data.formats.arrow import batch_of, bounded_slices, in_batches, rows_per_batch
from tfos_app.data.formats.tfrecord.example import ListDecoder, is_example
from tfos_app.data.formats.tfrecord.framing import OnDamage, is_tfrecord, read_records
from tfos_app.errors import SpecError, TfosError

_MAX_SPLIT_BYTES = 128 << 20
_SPLITS_PER_READER = 8
_LISTING_THREADS = 8
_ALWAYS_OPENED = 64
# Rows of unknown size are read one at first, and then so many times more.
_GROWTH = 16

_logger = logging.getLogger("tfos_app")


@dataclass(frozen=True)
class Split:
    """A whole TFRecord file, or adjacent row groups of a Parquet file. `size` is in bytes."""

    uri: str
    size: int
    format: Literal["TFRecord", "Parquet"] = "TFRecord"
    row_groups: tuple[int, ...] = ()
    rows: int = 0
    """Of those row groups."""
    folders: tuple[PartitionValue, ...] = ()
    is_unopened: bool = False
    """Then it is a whole file, which is taken to have the format of the others."""

    @property
    def lists_only(self) -> bool:
        """Whether every column comes as a list, as one file cannot say which are scalars."""
        return self.format == "TFRecord"


def plan_splits(
    uris: str | Sequence[str],
    parts: int,
    *,
    may_be_damaged: bool = False,
    may_be_empty: bool = False,
    lazily: bool = False,
) -> list[Split]:
    """The splits under resolved URIs, in data order, for about `parts` readers.

    `may_be_empty` accepts what a DataFrame with no rows writes. `lazily` opens only the files
    that may need dividing and the smallest few, where strays are, so that many take no longer.
    """
    uris, started = [uris] if isinstance(uris, str) else uris, time.monotonic()
    files, paths = [], []
    for uri, found in zip(uris, data_files_of(uris), strict=True):
        if not found and not (may_be_empty and is_finished_output(uri)):
            raise SpecError(
                f"{uri} holds no data files (empty files and names that start with '_' or '.' do "
                "not count). Point at a folder of TFRecord or Parquet files."
            )
        base = base_of(uri)
        files += found
        paths += [file.uri.removeprefix(base) for file in found]
    total = sum(file.size for file in files)
    target = min(total // (max(parts, 1) * _SPLITS_PER_READER), _MAX_SPLIT_BYTES)
    by_size = sorted(files, key=lambda file: file.size)
    opened = {
        f.uri: f
        for n, f in enumerate(by_size)
        if not lazily or n < _ALWAYS_OPENED or f.size > target
    }
    with ThreadPoolExecutor(_LISTING_THREADS) as pool:
        plans = pool.map(
            lambda f: _plan_file(f.uri, f.size, target, may_be_damaged), opened.values()
        )
        planned = dict(zip(opened, plans, strict=True))
    examples = {each[0].format: each[0].uri for each in planned.values()}
    splits = [
        replace(split, folders=folders)
        for file, folders in zip(files, partition_values(paths), strict=True)
        for split in planned.get(file.uri)
        or [Split(file.uri, file.size, min(examples), is_unopened=True)]
    ]
    if len(examples) > 1:
        raise SpecError(
            f"{', '.join(uris)} mixes TFRecord ({examples['TFRecord']}) and Parquet "
            f"({examples['Parquet']}). Point at a folder that holds one format."
        )
    seconds = time.monotonic() - started
    _logger.debug("Listed %d files (%d bytes) in %.1f s", len(files), total, seconds)
    return splits


def first_schema(splits: Sequence[Split]) -> pa.Schema:
    """That of the first batch of rows. Later TFRecords may have more columns."""
    for split in splits:
        if split.format == "Parquet" and (split.row_groups or split.is_unopened):
            return parquet_schema(split)
        for batch in read_split(split, None):
            return batch.schema
    return pa.schema([])


def parquet_schema(split: Split) -> pa.Schema:
    with storage.open_read(split.uri) as stream, _parquet_errors(split.uri):
        file = pq.ParquetFile(stream)
        stored = (column.physical_type for column in file.schema)
        fields = [_with_zones(field, stored) for field in file.schema_arrow]
    return with_folders(pa.schema(fields), split.folders)


def _with_zones(field: pa.Field, stored: Iterator[str]) -> pa.Field:
    """Spark writes its timestamps as INT96, in UTC, and Arrow gives those no zone.

    `stored` has the physical type of each leaf, from this field's first on.
    """
    kind = getattr(field.type, "storage_type", field.type)
    if not (before := [kind.field(n) for n in range(kind.num_fields)]):
        return field.with_type(pa.timestamp("us", "UTC")) if next(stored) == "INT96" else field
    if (parts := [_with_zones(each, stored) for each in before]) == before:
        return field
    if pa.types.is_map(kind):
        return field.with_type(pa.map_(*parts[0].type))
    return field.with_type(pa.struct(parts) if pa.types.is_struct(kind) else pa.list_(*parts))


def with_folders(stored: pa.Schema, folders: Sequence[PartitionValue]) -> pa.Schema:
    """Partition folders come last, and win over a stored column."""
    types = {folder.column: folder.type for folder in folders}
    return pa.schema([*(field for field in stored if field.name not in types), *types.items()])


def read_split(
    split: Split,
    columns: Sequence[str] | None,
    *,
    raw: bool = False,
    on_damage: OnDamage | None = None,
) -> Iterator[pa.RecordBatch]:
    """The rows in order, in bounded batches with these columns (None for all).

    An absent column comes as nulls, of Arrow's null type until the file has shown another. With
    `raw`, each column holds the whole record. With `on_damage`, damaged records are left out.
    """
    split = _opened(split) if split.is_unopened else split
    folders = [each for each in split.folders if columns is None or each.column in columns]
    if split.format == "Parquet":
        batches = _read_parquet(split, columns)
    else:
        batches = _read_records(split.uri, columns, raw, on_damage)
    for batch in batches:
        if folders:
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            arrays |= {folder.column: folder.repeated(len(batch)) for folder in folders}
            batch = pa.record_batch(arrays)
        yield batch


def record_batches(uri: str, raw: bool, on_damage: OnDamage | None) -> Iterator[list[bytes]]:
    """Unless records are `raw`, `on_damage` is also told of those that are no Example."""
    with storage.open_read(uri) as stream:
        for records in in_batches(read_records(stream, uri, on_damage), len):
            if on_damage and not raw:
                count, records = len(records), list(filter(is_example, records))
                for _ in range(count - len(records)):
                    on_damage(f"{uri}: a record is not a tf.train.Example")
            if records:
                yield records


@contextmanager
def naming_file(uri: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{uri}: {error}") from None


def _opened(split: Split) -> Split:
    (found,) = _plan_file(split.uri, split.size, sys.maxsize, may_be_damaged=False)
    if found.format != split.format:
        raise SpecError(
            f"{split.uri} is {found.format}, and the files beside it are {split.format}. Point at "
            "a folder that holds one format."
        )
    return replace(found, folders=split.folders)


def _plan_file(uri: str, size: int, target_bytes: int, may_be_damaged: bool) -> list[Split]:
    with storage.open_read(uri) as stream:
        is_parquet = stream.read(4) == b"PAR1"
        stream.seek(0)
        if is_tfrecord(stream) or (may_be_damaged and not is_parquet):
            return [Split(uri, size)]
        if is_parquet:
            return _plan_parquet(uri, size, stream, target_bytes)
    raise SpecError(
        f"{uri} is neither TFRecord nor Parquet, or is damaged at offset 0. Point at a folder "
        "that holds only data files (such as a train subfolder), or load it with Spark and pass "
        "the DataFrame."
    )


def _plan_parquet(uri: str, file_size: int, stream: IO[bytes], target_bytes: int) -> list[Split]:
    with _parquet_errors(uri):
        metadata = pq.read_metadata(stream)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    # A group's size is its fraction of the file: on a damaged footer, asking pyarrow for the
    # sizes of its columns aborts the process.
    weights = {i: max(group.total_byte_size, 1) for i, group in enumerate(groups) if group.num_rows}
    total, empty = sum(weights.values()), Split(uri, 0, "Parquet")
    splits: list[Split] = []
    for index, weight in weights.items():
        size = max(file_size * weight // total, 1)
        start = splits.pop() if splits and splits[-1].size + size <= target_bytes else empty
        indexes, rows = (*start.row_groups, index), start.rows + groups[index].num_rows
        splits.append(replace(start, size=start.size + size, row_groups=indexes, rows=rows))
    return splits or [empty]


def _read_records(
    uri: str, columns: Sequence[str] | None, raw: bool, on_damage: OnDamage | None
) -> Iterator[pa.RecordBatch]:
    decoder, names = ListDecoder(columns), columns or ()
    for records in record_batches(uri, raw, on_damage):
        with naming_file(uri):
            if raw:
                lists = pa.array([[record] for record in records], pa.list_(pa.binary()))
                batch = batch_of([lists] * len(names), names, len(records))
            else:
                batch = decoder.decode(records)
        yield batch


def _read_parquet(split: Split, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    with storage.open_read(split.uri) as stream, _parquet_errors(split.uri):
        file = pq.ParquetFile(
            stream, pre_buffer=False, buffer_size=1 << 20, coerce_int96_timestamp_unit="us"
        )
        stored = file.schema_arrow.names
        names = stored if columns is None else columns
        wanted = set(names)
        present = [name for name in stored if name in wanted]
        is_fixed = all(pa.types.is_primitive(f.type) for f in file.schema_arrow if f.name in wanted)
        rows = rows_per_batch(1, 8 * len(present)) if is_fixed else 1
        for index in split.row_groups:
            # Arrow's threads would call back into the Python stream, and take the task's cores.
            for batch in file.iter_batches(rows, [index], present, use_threads=False):
                # The footer's sizes are of encoded values, which a dictionary makes tiny.
                rows = min(
                    rows_per_batch(len(batch), batch.nbytes), _GROWTH * max(rows, len(batch))
                )
                file.reader.set_batch_size(rows)
                found = dict(zip(batch.schema.names, batch.columns, strict=True))
                arrays = [found[n] if n in found else pa.nulls(len(batch)) for n in names]
                yield from bounded_slices(batch_of(arrays, names, len(batch)))


@contextmanager
def _parquet_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except (TfosError, MemoryError):
        raise
    except (pa.ArrowException, OSError, KeyError, UnicodeDecodeError) as error:
        raise SpecError(
            f"{uri} cannot be read as Parquet ({str(error).strip()}). Copy or write it again."
        ) from error
