"""MNIST in each format of `mnist_data_setup.py`. The layouts are TensorFlowOnSpark's."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from pyspark.sql import SparkSession

from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.formats.output import Mode, Part, StagedOutput, check_output
from tfos_app.mnist import data, text_files
from tfos_app.mnist.data import Digits, SplitName
from tfos_app.session import collect, for_spark, resolve
from tfos_app.storage.settings import carried
from tfos_app.task_errors import marking_errors, unmarking_errors
from tfos_app.tfrecords.writing import write_tfrecords

FORMATS = ("tfr", "csv", "csv2", "pickle", "parquet")
PAIRED_FORMATS = ("csv", "pickle")
PAIR = ("images", "labels")

_Encoder = Callable[[Digits], Iterable[bytes]]


def output_uris(
    spark: SparkSession, output: str, file_format: str = "tfr", *, overwrite: bool
) -> dict[SplitName, str]:
    """Where each split goes under `output`, once both places are known to be free."""
    root = resolve(spark, output)
    uris = {split: storage.join(root, split) for split in data.SPLITS}
    for uri in uris.values():
        for folder in _folders(uri, file_format):
            check_output(folder, Mode.of(overwrite=overwrite))
        names = {entry.name for entry in storage.list_dir(uri) if entry.name[0] != "."}
        if file_format in PAIRED_FORMATS and names - set(PAIR):
            raise SpecError(f"{uri} holds data in another format. Choose another path.")
    return uris


def write_split(
    spark: SparkSession,
    digits: Digits,
    uri: str,
    file_format: str = "tfr",
    *,
    partitions: int = 10,
    overwrite: bool = False,
) -> None:
    """`uri` is resolved."""
    if partitions < 1:
        raise SpecError(f"The number of partitions must be 1 or more, not {partitions}.")
    if file_format == "tfr":
        frame = data.to_dataframe(spark, digits, partitions)
        write_tfrecords(frame, for_spark(uri), overwrite=overwrite)
        return
    count = min(partitions, len(digits[1])) or 1
    pieces = list(zip(*(np.array_split(array, count) for array in digits), strict=True))
    mode = Mode.of(overwrite=overwrite)
    with contextlib.ExitStack() as stack, unmarking_errors():
        outputs = [stack.enter_context(StagedOutput(f, mode)) for f in _folders(uri, file_format)]
        stage = _stage_pickles if file_format == "pickle" else partial(_stage_files, file_format)
        for output, parts in zip(outputs, stage(spark, pieces, outputs), strict=True):
            output.commit(parts)


def convert(
    spark: SparkSession, source: str, output: str, *, partitions: int = 10, overwrite: bool = False
) -> dict[str, int]:
    """Writes `output`/train and `output`/test as TFRecords, and returns their row counts."""
    uris = output_uris(spark, output, overwrite=overwrite)
    splits = data.load_source(spark, source)
    for split, digits in splits.items():
        write_split(spark, digits, uris[split], partitions=partitions, overwrite=overwrite)
    return {split: len(labels) for split, (_, labels) in splits.items()}


def _folders(uri: str, file_format: str) -> list[str]:
    return [storage.join(uri, name) for name in PAIR] if file_format in PAIRED_FORMATS else [uri]


def _stage_files(
    file_format: str, spark: SparkSession, pieces: list[Digits], outputs: list[StagedOutput]
) -> list[list[Part]]:
    encoders, suffix = _ENCODERS[file_format], ".parquet" if file_format == "parquet" else ".csv"

    def stage(piece: Digits) -> list[Part]:
        with marking_errors():
            pairs = zip(outputs, encoders, strict=True)
            return [output.write_part(encode(piece), suffix) for output, encode in pairs]

    staged = collect(spark.sparkContext.parallelize(pieces, len(pieces)).map(carried(stage)))
    return [list(parts) for parts in zip(*staged, strict=True)]


def _stage_pickles(
    spark: SparkSession, pieces: list[Digits], outputs: list[StagedOutput]
) -> list[list[Part]]:
    """These are Hadoop's sequence files, which only Spark writes."""
    rdd = spark.sparkContext.parallelize(pieces, len(pieces))
    halves = rdd.flatMap(lambda d: d[0]), rdd.flatMap(lambda d: np.eye(data.CLASSES)[d[1]])
    for half, output in zip(halves, outputs, strict=True):
        half.saveAsPickleFile(for_spark(storage.join(output.staging, "spark")))
    return [[Part(f"spark/part-{n:05}", ".pickle") for n in range(len(pieces))]] * len(outputs)


def _as_lines(texts: Iterable[str]) -> Iterator[bytes]:
    return (f"{text}\n".encode() for text in texts)


def _labelled_lines(digits: Digits) -> Iterator[bytes]:
    pairs = zip(digits[1].tolist(), text_files.format_images(digits[0]), strict=True)
    return _as_lines(f"{label}|{image}" for label, image in pairs)


_ENCODERS: dict[str, list[_Encoder]] = {
    "csv": [
        lambda digits: _as_lines(text_files.format_images(digits[0])),
        lambda digits: _as_lines(text_files.format_one_hot(digits[1])),
    ],
    "csv2": [_labelled_lines],
    "parquet": [lambda digits: [data.parquet_bytes(digits)]],
}
