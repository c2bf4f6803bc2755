"""Rounds, and all else that the workers agree on through the controller.

A round is the steps between two looks at the outside. After each, every worker sends a
`RoundReport`, and all get the chief's `RoundDecision`, so all take the same path. No result depends
on the length of a round.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfos_app.cluster.node.client import ControllerClient
from tfos_app.data.columns import Array
from tfos_app.models.metrics import Metrics
from tfos_app.models.state import ModelState, assign, values_held, values_of
from tfos_app.training.step.timing import StepTimings

_ROUND_S = 1.0
_FASTEST_GROWTH = 16


def next_length(current: int, steps_run: int, seconds: float) -> int:
    """Steps for about a second."""
    return max(1, min(int(_ROUND_S * steps_run / max(seconds, 1e-6)), current * _FASTEST_GROWTH))


@dataclass(frozen=True)
class Scores:
    """One worker's part of the logs."""

    metric_values: list[Array]
    last_logs: dict[str, float]
    """What a custom step returned besides its metrics, the last time."""
    rows: int
    """Behind `last_logs`."""


def combined(
    metrics: Metrics, names: Mapping[str, str | None], parts: Sequence[Scores]
) -> dict[str, Any]:
    """`names` are those of the logs, each with the metric whose result it is, if any."""
    results = metrics.results([part.metric_values for part in parts])
    reporting = [part for part in parts if part.last_logs]
    rows = sum(part.rows for part in reporting)
    for name in reporting[0].last_logs if reporting else ():
        # A metric that the step never updated stays at zero.
        results[name] = (
            results.get(name) or sum(part.last_logs[name] * part.rows for part in reporting) / rows
        )
    return {
        name: results[metric or name]
        for name, metric in names.items()
        if (metric or name) in results
    }


@dataclass(frozen=True)
class RoundReport:
    """What a worker tells the chief after a round."""

    scores: Scores
    timings: StepTimings
    round_length: int
    terminating: bool


@dataclass(frozen=True)
class RoundDecision:
    logs: dict[str, Any]
    round_length: int
    checkpoint_due: bool
    snapshot_due: bool
    terminating: bool


def agree_on_weights(state: ModelState, controller: ControllerClient) -> None:
    """Seeding usually makes the workers' models equal, and then no weights travel."""
    values = values_held(state.weights)
    checksum = [zlib.crc32(value.tobytes()) for value in values if value is not None]
    checksums = controller.gather(checksum)
    if any(other != checksums[0] for other in checksums):
        state.load_weights(controller.gather(values if checksum == checksums[0] else [])[0])


def average_statistics(
    state: ModelState, controller: ControllerClient, rows: Sequence[int]
) -> None:
    """BatchNormalization's and the like, weighted by each worker's `rows`."""

    def averages(by_worker: list[list[Array]]) -> list[Array]:
        return [_average(values, rows) for values in zip(*by_worker, strict=True)]

    if state.statistics and len(rows) > 1:
        assign(state.statistics, controller.decide(values_of(state.statistics), averages))


def _average(values: Sequence[Array], weights: Sequence[int]) -> Array:
    # As offsets from the first, so that equal values come out unchanged.
    offsets = np.array(values, np.float64) - values[0]
    return np.asarray(values[0] + np.average(offsets, 0, weights), values[0].dtype)
