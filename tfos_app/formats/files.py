"""Finds the data files under a URI, divides them into splits and streams them as Arrow."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from tfos_app import storage
from tfos_app.errors import SpecError, TfosError
from tfos_app.formats.example import ListDecoder, Survey, batch_of
from tfos_app.formats.tfrecord import is_tfrecord, read_records

BATCH_ROWS = 2048
BATCH_BYTES = 8 << 20
# Present in a folder only while a write swaps its files.
COMMIT_MARKER = "_COMMITTING"

_MAX_SPLIT_BYTES = 128 << 20
_SPLITS_PER_READER = 8
_LISTING_THREADS = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """A whole TFRecord file, or adjacent row groups of a Parquet file. `size` is in bytes."""

    uri: str
    size: int
    format: Literal["TFRecord", "Parquet"] = "TFRecord"
    row_groups: tuple[int, ...] = ()

    @property
    def lists_only(self) -> bool:
        """Whether every column comes as a list, as one file cannot say which are scalars."""
        return self.format == "TFRecord"


def plan_splits(uri: str, parts: int) -> list[Split]:
    """The splits under a resolved URI, in data order, for about `parts` readers."""
    files = data_files(uri)
    if not files:
        raise SpecError(
            f"{uri} holds no data files (empty files and names that start with '_' or '.' do not "
            "count). Point at a folder of TFRecord or Parquet files."
        )
    share = sum(file.size for file in files) // (max(parts, 1) * _SPLITS_PER_READER)
    target = min(share, _MAX_SPLIT_BYTES)
    with ThreadPoolExecutor(_LISTING_THREADS) as pool:
        per_file = pool.map(lambda file: _plan_file(file, target), files)
        splits = [split for file_splits in per_file for split in file_splits]
    _require_one_format(uri, splits)
    return splits


def data_files(uri: str) -> list[storage.Entry]:
    """The files under a resolved URI that are neither hidden nor empty, sorted by path."""
    if not storage.exists(uri):
        raise SpecError(
            f"{uri} does not exist. Check the path; one with no scheme is on Spark's default "
            "file system, and a local one starts with file://."
        )
    if storage.is_dir(uri):
        files: Iterable[storage.Entry] = _walk(uri)
    else:
        files = storage.list_files(uri)
    return sorted((file for file in files if file.size), key=lambda file: file.uri)


def column_names(splits: Sequence[Split]) -> list[str]:
    """The columns of the first batch of rows. Later TFRecords may have more."""
    for split in splits:
        if split.row_groups:
            with storage.open_read(split.uri) as stream, _parquet_errors(split.uri):
                return list(pq.ParquetFile(stream).schema_arrow.names)
        for batch in read_split(split, None):
            return list(batch.schema.names)
    return []


def read_split(split: Split, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    """The rows in order, in bounded batches with these columns (None for all).

    An absent column comes as nulls, of Arrow's null type until the file has shown another.
    """
    if split.format == "Parquet":
        yield from _read_parquet(split, columns)
        return
    decoder = ListDecoder(columns)
    for records in _record_batches(split.uri):
        with naming_file(split.uri):
            batch = decoder.decode(records)
        yield batch


def survey_split(split: Split, survey: Survey) -> None:
    """Adds every record of a TFRecord split to `survey`."""
    for records in _record_batches(split.uri):
        with naming_file(split.uri):
            survey.add_records(records)


def bounded_slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """The batch in slices of at most `BATCH_ROWS` rows and about `BATCH_BYTES`."""
    step = _rows_per_batch(batch.num_rows, batch.nbytes)
    return (batch.slice(at, min(step, len(batch) - at)) for at in range(0, len(batch), step))


@contextmanager
def naming_file(uri: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{uri}: {error}") from None


def _walk(folder: str) -> Iterator[storage.Entry]:
    entries = storage.list_dir(folder)
    names = {entry.name for entry in entries}
    if COMMIT_MARKER in names:
        raise SpecError(
            f"{folder} is being written, or its write was interrupted ({COMMIT_MARKER} is there). "
            "Wait for the write, or run it again with overwrite."
        )
    if {"train", "test"} <= names:
        log.warning("Reading both train and test in %s; add /train for one of them", folder)
    for entry in entries:
        if not entry.name.startswith(("_", ".")):
            yield from _walk(entry.uri) if entry.is_dir else [entry]


def _plan_file(file: storage.Entry, target_bytes: int) -> list[Split]:
    with storage.open_read(file.uri) as stream:
        head = stream.read(4)
        stream.seek(0)
        if is_tfrecord(stream):
            return [Split(file.uri, file.size)]
        if head == b"PAR1":
            return _plan_parquet(file, stream, target_bytes)
    raise SpecError(
        f"{file.uri} is neither TFRecord nor Parquet, or is damaged at offset 0. Point at a folder "
        "that holds only data files (such as a train subfolder), or load it with Spark and pass "
        "the DataFrame."
    )


def _plan_parquet(file: storage.Entry, stream: IO[bytes], target_bytes: int) -> list[Split]:
    with _parquet_errors(file.uri):
        metadata = pq.read_metadata(stream)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    # A group's size is its share of the file: on a damaged footer, asking pyarrow for the sizes
    # of its columns aborts the process.
    weights = {i: max(group.total_byte_size, 1) for i, group in enumerate(groups) if group.num_rows}
    total = sum(weights.values())
    splits: list[Split] = []
    for index, weight in weights.items():
        size = max(file.size * weight // total, 1)
        fits = splits and splits[-1].size + size <= target_bytes
        start = splits.pop() if fits else Split(file.uri, 0)
        splits.append(Split(file.uri, start.size + size, "Parquet", (*start.row_groups, index)))
    return splits or [Split(file.uri, 0, "Parquet")]


def _require_one_format(uri: str, splits: Sequence[Split]) -> None:
    examples = {split.format: split.uri for split in splits}
    if len(examples) > 1:
        raise SpecError(
            f"{uri} mixes TFRecord ({examples['TFRecord']}) and Parquet ({examples['Parquet']}). "
            "Point at a folder that holds one format."
        )


def _record_batches(uri: str) -> Iterator[list[bytes]]:
    records: list[bytes] = []
    size = 0
    with storage.open_read(uri) as stream:
        for record in read_records(stream, uri):
            records.append(record)
            size += len(record)
            if len(records) == BATCH_ROWS or size >= BATCH_BYTES:
                yield records
                records, size = [], 0
    if records:
        yield records


def _read_parquet(split: Split, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    with storage.open_read(split.uri) as stream, _parquet_errors(split.uri):
        file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        stored = file.schema_arrow.names
        names = stored if columns is None else columns
        present = [name for name in stored if name in names]
        for index in split.row_groups:
            group = file.metadata.row_group(index)
            rows = _rows_per_batch(group.num_rows, group.total_byte_size)
            # Arrow's threads would call back into the Python stream, and take the task's cores.
            for batch in file.iter_batches(rows, [index], present, use_threads=False):
                arrays = [batch[n] if n in present else pa.nulls(len(batch)) for n in names]
                yield from bounded_slices(batch_of(arrays, names, len(batch)))


def _rows_per_batch(rows: int, size: int) -> int:
    return max(1, min(BATCH_ROWS, rows * BATCH_BYTES // max(size, 1)))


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
