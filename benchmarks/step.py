"""Where the time of one worker's step goes, on one core and with no exchange.

Usage: python -m benchmarks.step
"""

import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import tf_setup, workload
from benchmarks.trial import BATCH_SIZE, WORKERS
from tfos_app.training.steps import StepLoop
from tfos_app.training.updates import compiled, intercepting

ROWS = BATCH_SIZE // WORKERS
STEPS = 200
PASSES = 7


def parts_of_a_step() -> dict[str, Any]:
    model = workload.build_model(keras)
    model.optimizer.build(model.trainable_variables)
    # A gradient that went nowhere would be pruned from the graph.
    kept = tf.Variable(tf.zeros([model.count_params()]))

    def whole(columns: dict[str, Any], share: object) -> dict[str, Any]:
        model.train_step((tf.cast(columns["image"], tf.float32), columns["label"]))
        return {}

    def gradient(columns: dict[str, Any], share: object) -> dict[str, Any]:
        with intercepting(model, lambda _, packed: kept.assign(packed[0])):
            return whole(columns, share)

    return {"Gradient and metrics": gradient, "The same, and Adam's update": whole}


def microseconds(step: Any, xla: bool) -> float:
    random = np.random.default_rng(0)
    block = {
        "image": random.integers(256, size=(STEPS * ROWS, workload.PIXELS), dtype=np.uint8),
        "label": random.integers(10, size=STEPS * ROWS, dtype=np.int32),
    }
    loop = StepLoop(compiled(step) if xla else step, block)
    starts, passes = np.arange(STEPS) * ROWS, []
    for _ in range(PASSES):
        began = time.perf_counter()
        loop(block, starts, starts + ROWS, np.ones(STEPS))
        passes.append(time.perf_counter() - began)
    return 1e6 * float(np.median(passes[1:])) / STEPS


def main() -> None:
    tf_setup.pin_to_core(0)
    tf_setup.size_thread_pools(intra_op=1, inter_op=1)
    print(f"| µs for {ROWS} rows | XLA on | XLA off |\n|---|---|---|")
    for name, step in parts_of_a_step().items():
        print(f"| {name} | {microseconds(step, True):.0f} | {microseconds(step, False):.0f} |")


if __name__ == "__main__":
    main()
