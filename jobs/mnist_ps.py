"""One process of an MNIST job with parameter servers. `run.sh` starts it for a job file.

It leaves checkpoints, event files and model.keras in --train_dir, and resumes from there.
"""

import argparse
import json
import os
import sys
from functools import partial
from typing import Any

import tfos_app as tfos
from tfos_app.mnist import data


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--job_name", choices=["ps", "worker"], required=True)
    add("--task_index", type=int, default=0, help="within the job name, from 0")
    add("--ps_hosts", default="", help="host:port,host:port,...")
    add("--worker_hosts", required=True, help="host:port,host:port,...")
    add("--data_dir", help="folder or zip of MNIST's IDX files (default: a packaged sample)")
    add("--train_dir", default="mnist_model", help="run folder, which all processes must share")
    add("--hidden_units", type=int, default=100)
    add("--train_steps", type=int, default=3000, help="weight updates")
    add("--batch_size", type=int, default=100, help="rows behind one weight update")
    add("--learning_rate", type=float, default=0.001)
    add("--issync", type=int, choices=[0, 1], default=0, help="1 makes updates synchronous")
    return parser.parse_args()


def build_model(hidden_units: int, learning_rate: float) -> Any:
    import keras

    layers = [keras.layers.Dense(hidden_units, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((784,)), keras.layers.Rescaling(1 / 255), *layers])
    loss = "sparse_categorical_crossentropy"
    model.compile(keras.optimizers.Adam(learning_rate), loss, metrics=["accuracy"])
    return model


def tf_config(args: argparse.Namespace) -> str:
    hosts = {"ps": args.ps_hosts, "worker": args.worker_hosts}
    cluster = {role: listed.split(",") for role, listed in hosts.items() if listed}
    return json.dumps(
        {"cluster": cluster, "task": {"type": args.job_name, "index": args.task_index}}
    )


def main(args: argparse.Namespace) -> None:
    # With no cluster given, `fit` joins the one that this variable describes.
    os.environ["TF_CONFIG"] = tf_config(args)
    is_first = (args.job_name, args.task_index) == ("worker", 0)
    digits = f"{args.train_dir}/digits.parquet"
    if is_first:
        data.write_parquet(args.data_dir or data.SAMPLE_DIR, digits)
    result = tfos.fit(
        partial(build_model, args.hidden_units, args.learning_rate),
        digits,
        x="image",
        y="label",
        run_dir=args.train_dir,
        # An epoch has at least one step, so that many epochs are enough.
        epochs=args.train_steps,
        max_steps=args.train_steps,
        batch_size=args.batch_size,
        sync=bool(args.issync) or None,
    )
    if is_first:
        print(f"Training accuracy: {result.history['accuracy'][-1]:.2%}")
        print(f"Model: {result.model_path}")


if __name__ == "__main__":
    try:
        main(parse_args())
    except tfos.TfosError as error:
        sys.exit(f"{type(error).__name__}: {error}")
