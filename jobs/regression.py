"""Fits y = 2x + 10 to a million noisy points, as a client of standing servers.

tfos cluster up --hosts conf/hosts.txt
python jobs/regression.py --hosts conf/hosts.txt
tfos cluster down --hosts conf/hosts.txt
"""

import argparse
import sys
from typing import Any

import numpy as np

import tfos_app as tfos

POINTS = 1_000_000
STEPS = 100
LEARNING_RATE = 0.2


def fit_line(devices: dict[str, list[str]]) -> Any:
    """The line lives on the ps, and each worker keeps a share of the points."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    x = random.normal(size=POINTS)
    points = np.stack([x, 2 * x + 10 + random.normal(size=POINTS)]).astype("float32")
    workers, shares = devices["worker"], []
    for worker, share in zip(workers, np.array_split(points, len(workers), axis=1), strict=True):
        with tf.device(worker):
            shares.append(tf.Variable(share, trainable=False))
    with tf.device(devices.get("ps", workers)[0]):
        line = tf.Variable([0.0, 0.0])

    def step() -> None:
        gradients = []
        for worker, share in zip(workers, shares, strict=True):
            with tf.device(worker):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum((line[0] * share[0] + line[1] - share[1]) ** 2) / POINTS
                gradients.append(tape.gradient(loss, line))
        with tf.device(line.device):
            line.assign_sub(LEARNING_RATE * tf.add_n(gradients))

    compiled = tf.function(step)
    for _ in range(STEPS):
        compiled()
    return line.numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fits a line on standing servers.")
    parser.add_argument("--hosts", required=True, help="the file that `tfos cluster up` was given")
    try:
        slope, intercept = fit_line(tfos.connect(parser.parse_args().hosts))
    except tfos.TfosError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    print(f"y = {slope:.4f} x + {intercept:.4f}")
