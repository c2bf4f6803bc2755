"""Converts MNIST's IDX files to TFRecords, or another format, under OUTPUT/train and OUTPUT/test.

spark-submit data_prep/mnist_data_setup.py --input mnist --output hdfs:///mnist/tfr --format tfr
"""

import argparse
import sys

from pyspark.sql import SparkSession

import tfos_app as tfos
from tfos_app.mnist import data, reading, writing


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--input", default="mnist", help="folder of IDX files, or a zip of them (default: mnist)")
    add("--output", required=True, help="folder that gets train and test")
    add("--format", choices=writing.FORMATS, default="tfr", help="tfr is TFRecord")
    add("--num-partitions", "--num_partitions", type=int, default=10, help="files for each split")
    add("--verify", action="store_true", help="read the output back, and compare every digit")
    add("--overwrite", action="store_true", help="replace earlier output")
    args = parser.parse_args()
    if args.num_partitions < 1:
        parser.error("--num-partitions must be 1 or more")
    return args


def convert(spark: SparkSession, args: argparse.Namespace) -> None:
    uris = writing.output_uris(spark, args.output, args.format, overwrite=args.overwrite)
    for split, digits in data.load_source(spark, args.input).items():
        uri = uris[split]
        writing.write_split(
            spark,
            digits,
            uri,
            args.format,
            partitions=args.num_partitions,
            overwrite=args.overwrite,
        )
        print(f"Wrote {len(digits[1]):,} digits to {uri}")
        if args.verify:
            reading.verify(spark, digits, uri, args.format)
            print(f"Verified {uri}")


def main() -> None:
    args = parse_args()
    with SparkSession.builder.appName("mnist_data_setup").getOrCreate() as spark:
        spark.sparkContext.setLogLevel("WARN")
        convert(spark, args)


if __name__ == "__main__":
    try:
        main()
    except tfos.TfosError as error:
        sys.exit(f"Error: {error}")
