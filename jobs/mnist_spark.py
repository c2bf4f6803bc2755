"""Trains a network on MNIST's TFRecords. Run it again with the same --model to resume.

spark-submit jobs/mnist_spark.py --images mnist/tfr/train --format tfr --mode train --model URI
"""

import argparse
import sys
from functools import partial
from typing import Any

from pyspark.sql import SparkSession

import tfos_app as tfos


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a network on MNIST's TFRecords.")
    add = parser.add_argument
    add("--images", required=True, help="folder of TFRecords with `image` and `label`")
    add("--format", choices=["tfr"], default="tfr")
    add("--mode", choices=["train"], default="train")
    add("--model", required=True, help="run folder, which gets checkpoints and model.keras")
    add("--workers", type=int, help="default: the executors left after the ps, or 2")
    add("--ps", type=int, default=1, help="parameter servers; 0 trains by all-reduce")
    add("--sync", action="store_true", help="synchronous updates on the parameter servers")
    add("--epochs", type=int, help="default: 5, or as many as --train_steps takes")
    add("--batch_size", type=int, default=100, help="rows behind one weight update")
    add("--hidden_units", type=int, default=100)
    add("--learning_rate", type=float, default=0.001)
    add("--train_steps", type=int, help="stop after this many updates")
    add("--input_mode", choices=["spark", "files"], default="spark", help="who reads the files")
    return parser.parse_args()


def build_model(hidden_units: int, learning_rate: float) -> Any:
    import keras

    model = keras.Sequential([keras.Input((784,)), keras.layers.Rescaling(1 / 255)])
    model.add(keras.layers.Dense(hidden_units, "relu"))
    model.add(keras.layers.Dense(10, "softmax"))
    optimizer = keras.optimizers.Adam(learning_rate)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def count_workers(spark: SparkSession, args: argparse.Namespace) -> int:
    if args.workers is not None:
        return int(args.workers)
    executors = spark.conf.get("spark.executor.instances", None)
    if not executors or spark.sparkContext.master.startswith("local"):
        return 2
    return max(1, int(executors) - int(args.ps))


def train(spark: SparkSession, args: argparse.Namespace) -> None:
    result = tfos.fit(
        partial(build_model, args.hidden_units, args.learning_rate),
        tfos.read_tfrecords(spark, args.images) if args.input_mode == "spark" else args.images,
        x="image",
        y="label",
        cluster=tfos.Cluster(workers=count_workers(spark, args), ps=args.ps),
        run_dir=args.model,
        # An epoch has at least one step, so that many epochs are enough.
        epochs=(args.train_steps or 5) if args.epochs is None else args.epochs,
        batch_size=args.batch_size,
        sync=args.sync or None,
        max_steps=args.train_steps,
    )
    print(f"Model: {result.model_path}")


def main() -> None:
    args = parse_args()
    with SparkSession.builder.appName("mnist_spark").getOrCreate() as spark:
        spark.sparkContext.setLogLevel("WARN")
        train(spark, args)


if __name__ == "__main__":
    try:
        main()
    except tfos.TfosError as error:
        sys.exit(f"{type(error).__name__}: {error}")
