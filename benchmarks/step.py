"""Where the time of one worker's step goes, on one core and with no peer to wait for.

Usage: python -m benchmarks.step
"""

import mmap
from array import array
from statistics import median
from typing import Any

import numpy as np

from benchmarks import bare_steps, workload
from benchmarks.bare_steps import ROWS

STEPS = 100
PASSES = 21


def parts_of_a_step(block: dict[str, np.ndarray]) -> dict[str, Any]:
    import keras
    import tensorflow as tf

    from tfos_app.training.step.updates import intercepting

    model = workload.build_model(keras)
    model.optimizer.build(model.trainable_variables)
    whole, kernel = bare_steps.training_step(model), model.trainable_variables[0].value
    # A result that went nowhere would be pruned from the graph.
    product, flat = tf.Variable(tf.zeros_like(kernel)), tf.Variable(tf.zeros(model.count_params()))

    def products(columns: dict[str, Any], _: object) -> dict[str, Any]:
        pixels = tf.cast(columns["image"], tf.float32)
        product.assign(tf.matmul(pixels, pixels @ kernel, transpose_a=True))
        return {}

    def gradient(columns: dict[str, Any], share: object) -> dict[str, Any]:
        with intercepting(model, lambda _, packed, __: flat.assign(packed[0])):
            return whole(columns, share)

    return {
        "The first layer's two matrix products": bare_steps.loops(products, block),
        "The whole gradient, and the metrics": bare_steps.loops(gradient, block),
        "The same, and Keras's update for Adam": bare_steps.loops(whole, block),
        "The gradient, with the kernel's sum and update": workers_loops(model, block),
    }


def workers_loops(model: Any, block: dict[str, np.ndarray]) -> dict[str, Any]:
    from tfos_app.models.columns import ColumnUses
    from tfos_app.models.inputs import Inputs
    from tfos_app.training.exchange import kernel, shared_memory
    from tfos_app.training.exchange.all_reduce import AllReduce
    from tfos_app.training.step import tracing
    from tfos_app.training.step.loop import StepLoop, step_function

    region = memoryview(mmap.mmap(-1, kernel.load().tfos_region_bytes(2)))
    # The header of a peer that is always ready, with as many zeros.
    region.cast("q")[8:11] = memoryview(array("q", [2**62, 0, 8 * model.count_params()]))
    memory = shared_memory.SharedMemory(region, 0, 2)
    inputs = Inputs(model, ColumnUses("image", "label"))
    facts = tracing.examine(model, inputs, block)
    return {
        way: StepLoop(step_function(facts, AllReduce(memory), xla), block)
        for way, xla in (("XLA on", True), ("XLA off", False))
    }


def table(_: int) -> str:
    random = np.random.default_rng(0)
    block = {
        "image": random.integers(256, size=(STEPS * ROWS, workload.PIXELS), dtype=np.uint8),
        "label": random.integers(10, size=STEPS * ROWS, dtype=np.int32),
    }
    parts = parts_of_a_step(block)
    passes: dict[Any, list[float]] = {loop: [] for ways in parts.values() for loop in ways.values()}
    # In turn, so that a slow spell falls on all of them.
    for _ in range(PASSES):
        for loop, seconds in passes.items():
            seconds.append(bare_steps.seconds_per_step(loop, block))
    lines = [f"| µs for {ROWS} rows | XLA on | XLA off |", "|---|---|---|"]
    for name, ways in parts.items():
        on, off = (1e6 * median(passes[ways[way]]) for way in ("XLA on", "XLA off"))
        lines.append(f"| {name} | {on:,.0f} | {off:,.0f} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(*bare_steps.on_own_cores(table, 1))
