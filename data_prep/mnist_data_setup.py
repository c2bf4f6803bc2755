"""Converts MNIST's IDX files to TFRecords under OUTPUT/train and OUTPUT/test.

spark-submit data_prep/mnist_data_setup.py --input mnist --output hdfs:///mnist/tfr --format tfr
"""

import argparse
import sys

from pyspark.sql import SparkSession

import tfos_app as tfos
from tfos_app.mnist import data


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--input", default="mnist", help="folder of IDX files, or a zip of them (default: mnist)"
    )
    parser.add_argument("--output", required=True, help="folder that gets train and test")
    parser.add_argument("--format", choices=["tfr"], default="tfr", help="tfr is TFRecord")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier output")
    return parser.parse_args()


def convert(spark: SparkSession, args: argparse.Namespace) -> None:
    uris = data.output_uris(spark, args.output, overwrite=args.overwrite)
    for split, (images, labels) in data.load_source(spark, args.input).items():
        df = data.to_dataframe(spark, (images, labels))
        tfos.write_tfrecords(df, uris[split], overwrite=args.overwrite)
        print(f"Wrote {len(labels):,} digits to {uris[split]}")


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
