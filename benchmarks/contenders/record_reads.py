"""TFRecords on a store: through `TFRecordDataset`, and through the storage layer by itself."""

import contextlib
import random
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice

from benchmarks.contenders.frames import seconds_of
from benchmarks.trial import Job, Outcome
from tfos_app import storage
from tfos_app.data.formats.tfrecord.framing import frame_records, read_records
from tfos_app.storage.files import CHUNK_BYTES
from tfos_app.system import malloc

# A JPEG of ImageNet, and a digit of MNIST.
RECORD_BYTES = {"large": 110_000, "small": 850}
FILES, FILE_BYTES = 4, 100_000_000
# At first the files are still being written to the disk.
SPAN_S = 8
BATCH_BYTES = 4_000_000


def dataset(job: Job) -> Outcome:
    import tensorflow as tf

    import tfos_app as tfos

    # One that goes on from pass to pass, as in training. Ending one can wait out a pause of
    # tf.data's autotuner, which takes longer than a pass.
    @lru_cache(maxsize=1)
    def batches_of(files: tuple[str, ...], size: int) -> Iterator[tf.Tensor]:
        return iter(tf.data.TFRecordDataset(list(files)).batch(BATCH_BYTES // size).repeat())

    def count(files: tuple[str, ...], size: int) -> int:
        in_a_pass = -(-FILES * (FILE_BYTES // size) // (BATCH_BYTES // size))
        return sum(map(len, islice(batches_of(files, size), in_a_pass)))

    tfos.register_filesystems()
    return measure(job, count)


def dataset_on_disk(job: Job) -> Outcome:
    """TensorFlow by itself, from the page cache: no store can make it faster than this."""
    return dataset(replace(job, store=str(job.scratch)))


def records(job: Job) -> Outcome:
    def count_in(uri: str) -> int:
        with storage.open_read(uri) as stream:
            return sum(1 for _ in read_records(stream, uri))

    return measure(job, lambda files, _: sum(map(count_in, files)))


def plain_bytes(job: Job) -> Outcome:
    def bytes_in(uri: str) -> int:
        with storage.open_read(uri) as stream:
            return sum(map(len, iter(lambda: stream.read(CHUNK_BYTES), b"")))

    return measure(job, lambda files, size: sum(map(bytes_in, files)) // (size + 16))


def measure(job: Job, count: Callable[[tuple[str, ...], int], int]) -> Outcome:
    # As on a node. Otherwise each read may fault its buffer in again, at half the rate.
    malloc.keep_freed(32 << 20)
    rates = {}
    for name, size in RECORD_BYTES.items():
        with written(job, size) as (files, expected):
            if count(files, size) != expected:
                raise RuntimeError("another number of records was read than was written")
            rates[name] = expected / seconds_of(partial(count, files, size), SPAN_S)
    return Outcome(rates=rates)


@contextlib.contextmanager
def written(job: Job, size: int) -> Iterator[tuple[tuple[str, ...], int]]:
    if not job.store:
        raise RuntimeError("this suite needs --store, with a folder on HDFS or S3")
    folder, each, chance = (
        storage.join(job.store, uuid.uuid4().hex),
        FILE_BYTES // size,
        random.Random(0),
    )
    content = frame_records(chance.randbytes(size) for _ in range(each))
    try:
        for uri in (files := tuple(storage.join(folder, f"part-{n}") for n in range(FILES))):
            storage.write_bytes(uri, content)
        yield files, FILES * each
    finally:
        storage.remove(folder)
