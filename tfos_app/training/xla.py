"""Deciding whether XLA pays for this model on this machine."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src.trainers.trainer import model_supports_jit

from tfos_app.feed.columns import Batch, rows_in
from tfos_app.feed.schedule import Schedule
from tfos_app.training.anatomy import Anatomy
from tfos_app.training.steps import StepLoop

# XLA compiles once for each number of rows in a step.
_MOST_BATCH_SHAPES = 12
_FEWEST_STEPS = 200
# Under this much training, the trial itself would cost more than XLA could save.
_SHORTEST_RUN_S = 8.0
_TRIAL_S = 0.1


def obstacle(model: Any, anatomy: Anatomy) -> str | None:
    if not anatomy.is_stock_step:
        return "it has a custom train_step"
    if anatomy.needs_totals:
        return "its loss is a mean over a mask or over weights"
    if anatomy.updates[0].sparse:
        return "it has an embedding"
    return None if model_supports_jit(model) else "one of its layers does not support it"


def pays(
    make_loop: Callable[[bool], StepLoop], batch: Batch, schedule: Schedule, steps: int
) -> bool:
    """Times both ways on `batch`, and counts the time to compile. It changes the model's state."""
    shapes = np.count_nonzero(np.unique(np.diff(schedule.offsets)))
    if steps < _FEWEST_STEPS or shapes > _MOST_BATCH_SHAPES:
        return False
    _, plain_s = _time(make_loop(False), batch)
    if plain_s * steps < _SHORTEST_RUN_S:
        return False
    try:
        compile_s, xla_s = _time(make_loop(True), batch)
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
        return False  # an operation that XLA lacks
    return bool((plain_s - xla_s) * steps > compile_s * (shapes - 1))


def _time(loop: StepLoop, batch: Batch) -> tuple[float, float]:
    """The seconds of the first step, and of a step after it."""
    rows = rows_in(batch)

    def seconds(steps: int) -> float:
        began = time.perf_counter()
        loop(batch, np.zeros(steps), np.full(steps, rows), np.ones(steps))
        return (time.perf_counter() - began) / steps

    first_s = seconds(1)
    steps = max(1, int(_TRIAL_S / seconds(1)))
    # The best of a few, since other processes are still starting.
    return first_s, min(seconds(steps) for _ in range(3))
