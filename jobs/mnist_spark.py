"""Trains a network on MNIST's TFRecords, or scores it. The same --model again resumes.

spark-submit jobs/mnist_spark.py --images mnist/tfr/train --format tfr --mode train --model URI
spark-submit jobs/mnist_spark.py --images mnist/tfr/test --mode evaluate --model URI
"""

import argparse
import sys
from functools import partial
from typing import Any

from pyspark.sql import SparkSession

import tfos_app as tfos


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains or scores a network on MNIST's TFRecords.")
    add = parser.add_argument
    add("--images", required=True, help="folder of TFRecords with `image` and `label`")
    add("--format", choices=["tfr"], default="tfr")
    add("--mode", choices=["train", "evaluate"], default="train")
    add("--model", required=True, help="run folder, which gets checkpoints and model.keras")
    add("--workers", type=int, help="default: the task slots left after the ps, or 2")
    add("--ps", type=int, default=1, help="parameter servers; 0 trains by all-reduce")
    add("--sync", action="store_true", help="synchronous updates on the parameter servers")
    add("--epochs", type=int, help="default: 5, or as many as --train_steps takes")
    add("--batch_size", type=int, default=100, help="rows behind one weight update")
    add("--hidden_units", type=int, default=100)
    add("--learning_rate", type=float, default=0.001)
    add("--train_steps", type=int, help="stop after this many updates")
    add("--input_mode", choices=["spark", "files"], default="spark", help="who reads the files")
    add("--min_accuracy", type=float, help="with --mode evaluate, fail below this, such as 0.965")
    args = parser.parse_args()
    if args.min_accuracy is not None and args.mode != "evaluate":
        parser.error("--min_accuracy needs --mode evaluate")
    if not 0 <= (args.min_accuracy or 0) <= 1:
        parser.error("--min_accuracy must be from 0 to 1: write 0.965 for 96.5%")
    return args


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
    if not executors or str(spark.sparkContext.master).startswith("local"):
        return 2
    cores, each = (spark.conf.get(f"spark.{key}", "1") for key in ("executor.cores", "task.cpus"))
    return max(1, int(executors) * (int(cores or 1) // int(each or 1)) - int(args.ps))


def read_images(spark: SparkSession, args: argparse.Namespace) -> Any:
    return tfos.read_tfrecords(spark, args.images) if args.input_mode == "spark" else args.images


def train(spark: SparkSession, args: argparse.Namespace) -> None:
    result = tfos.fit(
        partial(build_model, args.hidden_units, args.learning_rate),
        read_images(spark, args),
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


def evaluate(spark: SparkSession, args: argparse.Namespace) -> None:
    accuracy = tfos.evaluate(args.model, read_images(spark, args), x="image", y="label")["accuracy"]
    print(f"Accuracy: {accuracy:.2%}")
    # Keras's metrics are float32, in which 9,650 of 10,000 falls just short of 0.965.
    if args.min_accuracy is not None and not round(accuracy, 6) >= args.min_accuracy:
        sys.exit(f"The accuracy, {accuracy:.6g}, is below --min_accuracy {args.min_accuracy:g}")


def main() -> None:
    args = parse_args()
    with SparkSession.builder.appName("mnist_spark").getOrCreate() as spark:
        spark.sparkContext.setLogLevel("WARN")
        (train if args.mode == "train" else evaluate)(spark, args)


if __name__ == "__main__":
    try:
        main()
    except tfos.TfosError as error:
        sys.exit(f"{type(error).__name__}: {error}")
