"""Trains a network on MNIST's TFRecords without Spark. The same --model again resumes.

python jobs/mnist_files.py --images mnist/tfr/train --model URI [--slurm | --hosts FILE]
"""

import argparse
import sys
from typing import Any

import tfos_app as tfos


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains on this machine, Slurm or a host list.")
    add = parser.add_argument
    add("--images", required=True, help="TFRecord or Parquet files with `image` and `label`")
    add("--model", required=True, help="run folder, which gets checkpoints and model.keras")
    add("--workers", type=int, default=2)
    add("--ps", type=int, default=1, help="parameter servers; 0 trains by all-reduce")
    add("--epochs", type=int, default=5)
    add("--batch_size", type=int, default=100, help="rows behind one weight update")
    add("--dry-run", action="store_true", help="print the plan, and start nothing")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--slurm", action="store_true", help="run on Slurm")
    where.add_argument("--hosts", metavar="FILE", help="run over ssh on these hosts")
    return parser.parse_args()


def build_model() -> Any:
    import keras

    hidden, output = keras.layers.Dense(100, "relu"), keras.layers.Dense(10, "softmax")
    model = keras.Sequential([keras.Input((784,)), keras.layers.Rescaling(1 / 255), hidden, output])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main(args: argparse.Namespace) -> None:
    here = tfos.Slurm() if args.slurm else tfos.Local()
    launcher = tfos.Hosts(args.hosts) if args.hosts else here
    cluster = tfos.Cluster(args.workers, args.ps, launcher=launcher)
    if args.dry_run:
        print(tfos.plan(cluster))
        return
    result = tfos.fit(
        build_model,
        args.images,
        x="image",
        y="label",
        cluster=cluster,
        run_dir=args.model,
        epochs=args.epochs,
        batch_size=args.batch_size,
    )
    print(f"Model: {result.model_path}")


if __name__ == "__main__":
    try:
        main(parse_args())
    except tfos.TfosError as error:
        sys.exit(f"{type(error).__name__}: {error}")
